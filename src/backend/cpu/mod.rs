//! The CPU backend: f32 activations, vectorised and threaded. With f32 GEMMs it is the oracle for every
//! CUDA kernel.
//!
//! Every sum runs in an order that the shape of one row decides, so a result depends on neither the rest of the batch
//! nor the number of threads.

mod attention;
mod dot;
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

use std::cell::RefCell;
use std::hint::black_box;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use anyhow::Result;
use pulp::Arch;
use rayon::prelude::*;
use sysinfo::{CpuRefreshKind, System};

use super::ops::{self, Op};
use super::tensor::Memory;
use super::{Backend, DType, Device, Executable, Precision, Tensor};
pub(super) use dot::Dot;
use kernel::AnyKernel;
use quantised::{Conversion, Direction, StandIns};

pub(super) struct Cpu {
    arch: Arch,
    /// Without one, GEMMs multiply in f32.
    dot: Option<Dot>,
    /// The memory that holds a GEMM's rounded inputs, and its elements. Ops take turns, so all programs share it.
    rounded: RefCell<Option<(Weak<dyn Memory + Send + Sync>, usize)>>,
}

impl Cpu {
    pub(super) fn new(dot: Option<Dot>) -> Self {
        Self { arch: Arch::new(), dot, rounded: RefCell::default() }
    }

    /// A bf16 column of at least this length. It lasts for as long as a program uses it.
    fn rounding_buffer(&self, len: usize) -> Result<Tensor> {
        let held = self.rounded.take().filter(|&(_, held)| held >= len);
        let (memory, len) = match held.and_then(|(memory, held)| Some((memory.upgrade()?, held))) {
            Some(held) => held,
            None => (self.allocate(len.next_power_of_two() * DType::Bf16.bytes())?, len.next_power_of_two()),
        };
        self.rounded.replace(Some((Arc::downgrade(&memory), len)));
        Ok(Tensor::new(memory, DType::Bf16, len, 1, 1))
    }

    /// The kernels that do the work of an op without quantised rows, in order.
    fn kernels(&self, op: Op) -> Result<Vec<Box<dyn AnyKernel>>> {
        let mut linear = match op {
            Op::Linear(linear) if self.dot.is_some() => linear,
            op => return Ok(vec![kernel(&op)]),
        };
        let cols = linear.gemms[0].input.cols().next_multiple_of(2);
        let rows: usize = linear.gemms.iter().map(|gemm| gemm.input.rows()).sum();
        let (all, mut end) = (self.rounding_buffer(rows * cols)?.reshape(rows, cols, cols), 0);
        let mut kernels: Vec<Box<dyn AnyKernel>> = Vec::new();
        for ops::Gemm { input, .. } in &mut linear.gemms {
            let rounded = all.slice_rows(end..end + input.rows());
            end += input.rows();
            kernels.push(Box::new(dot::Rounding::new(input, &rounded)));
            *input = rounded;
        }
        kernels.push(Box::new(linear::Linear::new(&linear, self.dot)));
        Ok(kernels)
    }
}

fn kernel(op: &Op) -> Box<dyn AnyKernel> {
    match op {
        Op::Linear(op) => Box::new(linear::Linear::new(op, None)),
        Op::Norm(op) => Box::new(rowwise::Norm::new(op)),
        Op::Quantise(op) => Box::new(Conversion::new(Direction::Quantise, &op.input, &op.output)),
        Op::Gather(op) => Box::new(rowwise::Gather::new(op)),
        Op::Argmax(op) => Box::new(sampling::Argmax::new(op)),
        Op::TopK(op) => Box::new(sampling::TopK::new(op)),
        Op::Difference(op) => Box::new(rowwise::Difference::new(op)),
        Op::Levels(op) => Box::new(rowwise::Levels::new(op)),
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

    fn precision(&self) -> Precision {
        if self.dot.is_some() { Precision::Bfloat16 } else { Precision::Float32 }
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

    fn pack(&self, device: &Device, rows: &[&[u8]], inputs: usize, dtype: DType) -> Result<Tensor> {
        panels::pack(self.arch, device, rows, inputs, dtype, self.dot.is_some() || dtype == DType::F32)
    }

    fn compile(&self, ops: &[Op]) -> Result<Box<dyn Executable>> {
        let mut stand_ins = StandIns::default();
        let kernels = ops.iter().map(|op| stand_ins.lower(op.clone(), |op| self.kernels(op))).collect::<Result<_>>()?;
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
