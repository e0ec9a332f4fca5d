//! The CUDA backend: bf16 activations on one stream, with programs replayed as graphs.
//!
//! Every op becomes one [`launch::Launch`]. The files here choose the kernel and fill its parameters; the kernels are
//! in `kernels/`.

mod attention;
mod availability;
mod convolution;
mod launch;
mod linear;
mod memory;
mod modules;
mod program;
mod rowwise;
mod spectral;
mod tensor_map;
mod tiles;
mod wgmma;

use std::cell::RefCell;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use cudarc::driver::sys::CUdevice_attribute;
use cudarc::driver::{CudaContext, CudaStream, result};

use super::ops::{Fused, Op};
use super::{Backend, DType, Device, Executable, Memory, Tensor};
pub use availability::Availability;
pub(super) use availability::{clocks_mhz, describe_card, driver_version};
use launch::Launch;
use memory::{Allocation, Staging};
use modules::Library;
pub(super) use modules::{MODULES, Module, NVCC_VERSION};

const HOPPER: (i32, i32) = (9, 0);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kernels {
    Fastest,
    Portable,
}

pub(super) struct Cuda {
    stream: Arc<CudaStream>,
    library: Library,
    staging: RefCell<Staging>,
    /// Whether wgmma, TMA and dependent launches are used.
    hopper: bool,
    multiprocessors: usize,
}

impl Cuda {
    pub(super) fn open(ordinal: usize, kernels: Kernels) -> Result<Self> {
        if let Availability::NoGpu(reason) | Availability::Unusable(reason) = Availability::probe() {
            bail!("cannot use CUDA: {reason}");
        }
        let context = CudaContext::new(ordinal).with_context(|| format!("cannot open GPU {ordinal}"))?;
        // SAFETY: all work goes to one stream, whose order makes per-buffer events needless. They would break capture.
        unsafe { context.disable_event_tracking() };
        let stream = context.new_stream()?;
        Ok(Self {
            hopper: kernels == Kernels::Fastest && context.compute_capability()? == HOPPER,
            multiprocessors: context.attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
            staging: RefCell::new(Staging::new(&stream)?),
            library: Library::new(&stream),
            stream,
        })
    }

    fn plan(&self, ops: &[Op]) -> Result<Vec<(usize, Launch)>> {
        let mut split_scratch = None;
        let mut plan = |op: &Op| match op {
            Op::Linear(op) => self.linear(op),
            Op::Norm(op) => self.norm(op),
            Op::Quantise(op) => self.quantise(op),
            Op::Gather(op) => self.gather(op),
            Op::Rotations(op) => self.rotations(op),
            Op::Rotate(op) => self.rotate(op),
            Op::Attention(op) => self.attention(op),
            Op::PagedAttention(op) => self.prefill_attention(op),
            Op::Argmax(op) => self.argmax(op),
            Op::BlockDct(op) => self.block_dct(op),
            Op::BandToTokens(op) => self.band_to_tokens(op),
            Op::EulerStep(op) => self.euler_step(op),
            Op::Fused(pair) => match &**pair {
                Fused::NormLinear(norm, linear) => self.normed_linear(norm, linear),
                Fused::LinearRotate(linear, rotate) => self.rotated_linear(linear, rotate),
                Fused::RotateAttention(rotate, attention) => {
                    self.decode_attention(rotate, attention, &mut split_scratch)
                }
            },
        };
        let launches = ops.iter().map(|op| plan(op).with_context(|| format!("cannot launch {op:?}")));
        Ok(launches
            .collect::<Result<Vec<_>>>()?
            .into_iter()
            .enumerate()
            .filter(|(_, launch)| !launch.is_empty())
            .collect())
    }

    fn copy_bytes(&self, source: u64, target: u64, bytes: usize) -> Result<()> {
        // SAFETY: callers pass live allocations of this length, and those are freed in stream order.
        Ok(unsafe { result::memcpy_dtod_async(target, source, bytes, self.stream.cu_stream()) }?)
    }
}

impl Backend for Cuda {
    fn kind(&self) -> &'static str {
        "cuda"
    }

    fn name(&self) -> String {
        self.stream.context().name().unwrap_or_else(|_| "unnamed GPU".into())
    }

    fn activation_type(&self) -> DType {
        DType::Bf16
    }

    fn quantised_weight_type(&self) -> Result<DType> {
        ensure!(self.hopper, "--quantization fp8 needs the kernels of a Hopper GPU (H100, H200), not {}", self.name());
        Ok(DType::E4m3)
    }

    fn free_bytes(&self) -> Result<usize> {
        Ok(self.stream.context().mem_get_info()?.0)
    }

    fn allocate(&self, bytes: usize) -> Result<Arc<dyn Memory + Send + Sync>> {
        Ok(Arc::new(Allocation::zeroed(&self.stream, bytes)?))
    }

    fn write(&self, target: &Tensor, len: usize, grain: usize, fill: &dyn Fn(usize, &mut [u8])) -> Result<()> {
        self.staging.borrow_mut().write(target, len, grain, fill)
    }

    fn read(&self, source: &Tensor, grain: usize, take: &mut dyn FnMut(usize, &[u8])) -> Result<()> {
        self.staging.borrow_mut().read(source, grain, take)
    }

    fn synchronise(&self) -> Result<()> {
        self.staging.borrow_mut().drain()
    }

    fn copy(&self, source: &Tensor, target: &Tensor) -> Result<()> {
        self.copy_bytes(source.address(), target.address(), source.bytes())
    }

    fn pack(&self, device: &Device, rows: &[&[u8]], inputs: usize) -> Result<Tensor> {
        device.matrix(rows, inputs)
    }

    fn fuses(&self, pair: &Fused) -> bool {
        match pair {
            Fused::NormLinear(norm, linear) => linear::takes_norm(linear, norm),
            Fused::LinearRotate(linear, rotate) => self.takes_rotation(linear, rotate),
            Fused::RotateAttention(..) => true,
        }
    }

    fn compile(&self, ops: &[Op]) -> Result<Box<dyn Executable>> {
        Ok(Box::new(program::Launches::new(&self.stream, self.plan(ops)?, self.hopper)))
    }

    fn time_copy(&self, bytes: usize, runs: u64) -> Result<Duration> {
        let (source, target) = (self.allocate(bytes)?, self.allocate(bytes)?);
        program::time(&self.stream, runs, || self.copy_bytes(source.address(), target.address(), bytes))
    }
}
