//! The CPU backend: f32 activations, vectorised and threaded. It is the oracle for every CUDA kernel.
//!
//! Every sum runs in an order that the shape of one row decides, so a result depends on neither the rest of the batch
//! nor the number of threads.

mod attention;
mod flash;
mod head_codes;
mod kernel;
mod linear;
mod memory;
mod panels;
mod program;
mod quantised;
mod rope;
mod rowwise;
mod sampling;
mod spectral;
mod vector;

use std::hint::black_box;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use pulp::Arch;
use rayon::prelude::*;
use sysinfo::{CpuRefreshKind, System};

use super::ops::Op;
use super::tensor::Memory;
use super::{Backend, DType, Device, Executable, Tensor};
use kernel::AnyKernel;
use quantised::{Conversion, Direction, StandIns};

pub(super) struct Cpu {
    arch: Arch,
}

impl Cpu {
    pub(super) fn new() -> Self {
        Self { arch: Arch::new() }
    }
}

fn kernel(op: &Op) -> Box<dyn AnyKernel> {
    match op {
        Op::Linear(op) => Box::new(linear::Linear::new(op)),
        Op::Norm(op) => Box::new(rowwise::Norm::new(op)),
        Op::Quantise(op) => Box::new(Conversion::new(Direction::Quantise, &op.input, &op.output)),
        Op::Gather(op) => Box::new(rowwise::Gather::new(op)),
        Op::Argmax(op) => Box::new(sampling::Argmax::new(op)),
        Op::TopK(op) => Box::new(sampling::TopK::new(op)),
        Op::Difference(op) => Box::new(rowwise::Difference::new(op)),
        Op::Rotations(op) => Box::new(rope::Rotations::new(op)),
        Op::Rotate(op) => Box::new(rope::Rotate::new(op)),
        Op::Attention(op) => Box::new(attention::Attention::joint(op)),
        Op::PagedAttention(op) => Box::new(attention::Attention::paged(op)),
        Op::BlockDct(op) => Box::new(spectral::block_dct(op)),
        Op::BandToTokens(op) => Box::new(spectral::band_to_tokens(op)),
        Op::EulerStep(op) => Box::new(spectral::euler_step(op)),
        Op::Fused(_) => unreachable!("the CPU gets the parts of a pair"),
    }
}

impl Backend for Cpu {
    fn kind(&self) -> &'static str {
        "cpu"
    }

    fn name(&self) -> String {
        let brand = System::new().ok().and_then(|mut system| {
            system.refresh_cpu_list(CpuRefreshKind::nothing());
            Some(system.cpus().first()?.brand().trim().to_owned())
        });
        brand.filter(|brand| !brand.is_empty()).unwrap_or_else(|| std::env::consts::ARCH.to_owned())
    }

    fn activation_type(&self) -> DType {
        DType::F32
    }

    fn quantised_weight_type(&self) -> Result<DType> {
        Ok(DType::Bf16)
    }

    fn free_bytes(&self) -> Result<usize> {
        let mut system = System::new()?;
        system.refresh_memory();
        // A cgroup's own free figure counts its page cache as used, and mapped checkpoints fill that.
        let allowed = system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory.saturating_sub(limits.rss));
        Ok(usize::try_from(system.available_memory().min(allowed)).unwrap_or(usize::MAX))
    }

    fn allocate(&self, bytes: usize) -> Result<Arc<dyn Memory + Send + Sync>> {
        Ok(Arc::new(memory::Allocation::zeroed(bytes)?))
    }

    fn write(&self, target: &Tensor, len: usize, _: usize, fill: &dyn Fn(usize, &mut [u8])) -> Result<()> {
        fill(0, memory::Matrix::bytes(target).part_mut(0, 0..len));
        Ok(())
    }

    fn read(&self, source: &Tensor, _: usize, take: &mut dyn FnMut(usize, &[u8])) -> Result<()> {
        take(0, memory::Matrix::bytes(source).row(0));
        Ok(())
    }

    fn copy(&self, source: &Tensor, target: &Tensor) -> Result<()> {
        memory::Matrix::bytes(target).row_mut(0).copy_from_slice(memory::Matrix::bytes(source).row(0));
        Ok(())
    }

    fn pack(&self, device: &Device, rows: &[&[u8]], inputs: usize) -> Result<Tensor> {
        panels::pack(self.arch, device, rows, inputs)
    }

    fn compile(&self, ops: &[Op]) -> Result<Box<dyn Executable>> {
        let mut stand_ins = StandIns::default();
        let kernels = ops.iter().map(|op| stand_ins.lower(op.clone())).collect::<Result<_>>()?;
        Ok(Box::new(program::Kernels::new(self.arch, kernels)))
    }

    fn time_copy(&self, bytes: usize, runs: u64) -> Result<Duration> {
        // Not zeros, whose pages would be committed while the clock runs.
        let (source, mut target) = (vec![1u8; bytes], vec![2u8; bytes]);
        let share = bytes.div_ceil(rayon::current_num_threads()).max(1);
        let start = Instant::now();
        for _ in 0..runs {
            let shares = black_box(&mut target).par_chunks_mut(share).zip(source.par_chunks(share));
            shares.for_each(|(target, source)| target.copy_from_slice(source));
        }
        Ok(start.elapsed())
    }
}
