//! A short list of fused [ops], and the two backends that run them.

#[doc(hidden)]
pub mod cases;
mod check;
mod cost;
mod cpu;
mod cuda;
mod device;
mod diagnosis;
mod dry_run;
#[cfg(test)]
pub(crate) mod faulty;
pub mod fp8;
pub mod instruments;
pub mod ops;
mod precision;
mod program;
mod tensor;
mod tuning;
mod upload;

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;

pub use cuda::{Availability, KernelChoice, KernelSet, Variant};
pub use device::{Device, DeviceId, ROW_ALIGNMENT};
pub use diagnosis::Diagnosis;
pub use fp8::Quantization;
use ops::Op;
pub use precision::Precision;
pub use program::Program;
use tensor::Memory;
pub use tensor::{DType, Tensor};
pub use tuning::{TunedShape, Tuning};

/// One op's run. The CPU has no kernel names.
struct OpTiming {
    op: usize,
    kernel: Option<String>,
    /// The file that its kernel is in.
    source: String,
    start: Instant,
    duration: Duration,
}

/// A backend's side of a [`Program`].
trait Executable {
    fn run(&self) -> Result<()>;

    /// Runs the ops one by one, and waits for them.
    fn run_timed(&self) -> Result<Vec<OpTiming>>;

    fn time(&self, runs: u64) -> Result<Duration>;
}

/// What [`Device`] needs from a backend. Ops reach it checked.
trait Backend {
    /// `cpu` or `cuda`.
    fn kind(&self) -> &'static str;

    /// The processor's or the card's own name.
    fn name(&self) -> String;

    fn activation_type(&self) -> DType;

    /// Never [`Precision::Auto`].
    fn precision(&self) -> Precision {
        if self.activation_type() == DType::F32 { Precision::Float32 } else { Precision::Bfloat16 }
    }

    /// What holds a quantised weight: e4m3, or bf16, in which those values are exact. Fails if it cannot run them.
    fn quantised_weight_type(&self) -> Result<DType>;

    fn free_bytes(&self) -> Result<usize>;

    /// Zeroed, and aligned to at least 64 bytes. Fails without aborting when there is too little memory.
    fn allocate(&self, bytes: usize) -> Result<Arc<dyn Memory + Send + Sync>>;

    /// Sets the first `len` bytes of `target`, whose extent holds them. `fill` gets pieces of them with their offsets,
    /// each a multiple of `grain` long but the last.
    fn write(&self, target: &Tensor, len: usize, grain: usize, fill: &dyn Fn(usize, &mut [u8])) -> Result<()>;

    /// Shows `take` the extent of `source`, in aligned pieces like those of `write`.
    fn read(&self, source: &Tensor, grain: usize, take: &mut dyn FnMut(usize, &[u8])) -> Result<()>;

    /// Returns when all queued work is done.
    fn synchronise(&self) -> Result<()> {
        Ok(())
    }

    /// Copies the extent of `source` to `target`, which is as long and lies apart from it.
    fn copy(&self, source: &Tensor, target: &Tensor) -> Result<()>;

    /// Makes [`ops::Weight::packed`] from `rows` as [`Device::matrix`] takes them. They are f32 only for a backend
    /// of that precision, and else bf16.
    fn pack(&self, device: &Device, rows: &[&[u8]], inputs: usize, dtype: DType) -> Result<Tensor>;

    /// Only CUDA has kernel variants, and so only CUDA fuses ops. Any other backend's `compile` gets the parts.
    fn as_cuda(&self) -> Option<&cuda::Cuda> {
        None
    }

    fn compile(&self, ops: &[Op]) -> Result<Box<dyn Executable>>;

    /// The device time of `runs` device-to-device copies of `bytes`, one after the other.
    fn time_copy(&self, bytes: usize, runs: u64) -> Result<Duration>;
}
