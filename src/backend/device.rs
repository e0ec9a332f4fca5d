//! The handle through which everything above the backends allocates, copies and runs.

use std::cell::Cell;
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytemuck::{Pod, cast_slice, cast_slice_mut};
use half::bf16;
use half::slice::HalfFloatSliceExt;

use super::check::check;
use super::instruments::Label;
use super::ops::{Op, Quantise};
use super::tuning::OpLog;
use super::{
    Backend, DType, KernelChoice, KernelSet, Precision, Program, Quantization, Tensor, Variant, cpu, cuda, dry_run,
};

/// Rows of floats start this many elements apart, or a multiple, so that kernels can move 16 bytes at a time.
pub const ROW_ALIGNMENT: usize = 8;

/// Names a device, for the thread that is to open it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceId {
    Cpu,
    /// Among the visible cards.
    Cuda(usize),
}

impl DeviceId {
    /// The first use of a card, driver and build checks the kernels on it, in a child process.
    pub fn open(self) -> Result<Device> {
        self.open_with(&KernelChoice::installed())
    }

    pub fn open_with(self, choice: &KernelChoice) -> Result<Device> {
        match self {
            Self::Cpu => {
                let plain = KernelChoice { dtype: choice.dtype, ..KernelChoice::default() };
                ensure!(*choice == plain, "CUDA kernels were chosen, but the device is the CPU");
                Ok(Device::cpu_in(choice.dtype.for_cpu()?))
            }
            Self::Cuda(ordinal) => Ok(Device::new(cuda::open(ordinal, choice)?)),
        }
    }
}

/// A CPU or one CUDA card. It belongs to the thread that opened it; clones share it.
#[derive(Clone)]
pub struct Device {
    pub(super) backend: Rc<dyn Backend>,
    pub(super) quantization: Quantization,
    /// Hears of every op that is compiled, while tuning.
    pub(super) log: Option<Rc<OpLog>>,
}

impl Device {
    pub(super) fn new(backend: impl Backend + 'static) -> Self {
        Self { backend: Rc::new(backend), quantization: Quantization::None, log: None }
    }

    pub(super) fn with_backend(&self, backend: impl Backend + 'static) -> Self {
        Self { backend: Rc::new(backend), ..self.clone() }
    }

    /// The CPU in f32, which is the oracle.
    pub fn cpu() -> Self {
        Self::cpu_in(Precision::Float32)
    }

    pub fn cpu_in(precision: Precision) -> Self {
        Self::new(cpu::Cpu::new(cpu::Dot::choose(precision)))
    }

    /// The first visible card, with the fastest kernels that it can run.
    pub fn cuda() -> Result<Self> {
        DeviceId::Cuda(0).open()
    }

    /// The first visible card, with only the kernels that every card from sm_80 up can run.
    pub fn cuda_portable() -> Result<Self> {
        DeviceId::Cuda(0).open_with(&KernelChoice { kernels: KernelSet::Portable, ..KernelChoice::default() })
    }

    /// The variants that may run this op here. The first is the one that does. The CPU has none.
    pub fn variants(&self, op: &Op) -> Vec<Variant> {
        self.backend.as_cuda().map_or_else(Vec::new, |cuda| cuda.candidates(op).variants)
    }

    /// The same device, on which this variant runs wherever it applies.
    pub fn preferring(&self, variant: &Variant) -> Self {
        self.backend.as_cuda().map_or_else(|| self.clone(), |cuda| self.with_backend(cuda.preferring(variant)))
    }

    /// The names of the CUDA kernels in the programs that it has compiled.
    pub fn kernels_used(&self) -> Vec<&'static str> {
        self.backend.as_cuda().map_or_else(Vec::new, cuda::Cuda::kernels_used)
    }

    /// The same device, onto which the networks load their large layers in this way. Fails if it cannot run them.
    pub fn with_quantization(&self, quantization: Quantization) -> Result<Self> {
        if quantization.has_fp8_layers() {
            self.backend.quantised_weight_type()?;
        }
        Ok(Self { quantization, ..self.clone() })
    }

    pub fn quantization(&self) -> Quantization {
        self.quantization
    }

    /// Gives `load` a stand-in for this device that holds nothing, and returns the bytes that it asked for.
    pub fn dry_run(&self, load: impl FnOnce(&Self) -> Result<()>) -> Result<usize> {
        let allocated = Rc::new(Cell::new(0));
        let backend = dry_run::DryRun {
            activation_type: self.activation_type(),
            quantised_weight_type: self.backend.quantised_weight_type().ok(),
            allocated: allocated.clone(),
        };
        load(&Self { quantization: self.quantization, ..Self::new(backend) })?;
        Ok(allocated.get())
    }

    pub fn is_dry_run(&self) -> bool {
        self.kind() == dry_run::KIND
    }

    /// `cpu` or `cuda`.
    pub fn kind(&self) -> &'static str {
        self.backend.kind()
    }

    pub fn name(&self) -> String {
        self.backend.name()
    }

    pub fn activation_type(&self) -> DType {
        self.backend.activation_type()
    }

    /// What its GEMMs multiply: never [`Precision::Auto`].
    pub fn precision(&self) -> Precision {
        self.backend.precision()
    }

    pub fn free_bytes(&self) -> Result<usize> {
        self.backend.free_bytes()
    }

    fn allocate(&self, dtype: DType, rows: usize, cols: usize, stride: usize) -> Result<Tensor> {
        let bytes = rows.saturating_mul(stride).saturating_mul(dtype.bytes());
        let memory = self.backend.allocate(bytes.max(1));
        let describe = || format!("too little {} memory for {} MiB more", self.kind(), bytes.div_ceil(1 << 20));
        Ok(Tensor::new(memory.with_context(describe)?, dtype, rows, cols, stride))
    }

    /// Zeros with aligned rows.
    pub fn zeros(&self, dtype: DType, rows: usize, cols: usize) -> Result<Tensor> {
        self.allocate(dtype, rows, cols, cols.next_multiple_of(ROW_ALIGNMENT))
    }

    /// Zeros as one gapless column, for [`Tensor::reshape`] or the spectral ops.
    pub fn column(&self, dtype: DType, len: usize) -> Result<Tensor> {
        self.allocate(dtype, len, 1, 1)
    }

    /// A gapless i32 table with a row for each of `rows`.
    pub fn table<Row: Pod>(&self, rows: &[Row]) -> Result<Tensor> {
        let cols = size_of::<Row>() / 4;
        let table = self.allocate(DType::I32, rows.len(), cols, cols)?;
        self.write(&table, rows)?;
        Ok(table)
    }

    /// A matrix with aligned rows, from row-major values.
    pub fn floats(&self, dtype: DType, cols: usize, values: &[f32]) -> Result<Tensor> {
        let tensor = self.zeros(dtype, values.len() / cols, cols)?;
        self.write_floats(&tensor, values)?;
        Ok(tensor)
    }

    /// Copies raw values to the start of `target`.
    pub fn write<T: Pod>(&self, target: &Tensor, values: &[T]) -> Result<()> {
        ensure!(size_of_val(values) <= target.bytes(), "a write past the end of {target:?}");
        let bytes: &[u8] = cast_slice(values);
        self.backend
            .write(target, bytes.len(), 1, &|offset, piece| piece.copy_from_slice(&bytes[offset..][..piece.len()]))
    }

    /// The raw extent of `source`, once all earlier work is done.
    pub fn read<T: Pod>(&self, source: &Tensor) -> Result<Vec<T>> {
        let mut values = vec![T::zeroed(); source.bytes() / size_of::<T>()];
        let bytes: &mut [u8] = cast_slice_mut(&mut values);
        self.backend.read(source, 1, &mut |offset, piece| bytes[offset..][..piece.len()].copy_from_slice(piece))?;
        Ok(values)
    }

    /// Shows `take` runs of whole rows of an f32 tensor, gaps included, with the number of the first. It spares a copy.
    pub fn visit_rows(&self, source: &Tensor, mut take: impl FnMut(usize, &[f32])) -> Result<()> {
        ensure!(source.dtype() == DType::F32, "{source:?} is not f32");
        let row_bytes = source.stride() * size_of::<f32>();
        self.backend.read(source, row_bytes, &mut |offset, piece| take(offset / row_bytes, cast_slice(piece)))
    }

    /// Returns when all queued work is done.
    pub fn synchronise(&self) -> Result<()> {
        self.backend.synchronise()
    }

    /// Both have the same shape, type and stride. The gaps between rows are copied too.
    pub fn copy(&self, source: &Tensor, target: &Tensor) -> Result<()> {
        let layout = |tensor: &Tensor| (tensor.dtype(), tensor.rows(), tensor.cols(), tensor.stride());
        ensure!(layout(source) == layout(target), "a copy from {source:?} to {target:?}");
        self.backend.copy(source, target)
    }

    /// Fills the first rows of `target` from row-major values. The gaps between those rows become zero.
    pub fn write_floats(&self, target: &Tensor, values: &[f32]) -> Result<()> {
        let target = target.slice_rows(0..values.len() / target.cols());
        let mut spaced = vec![0.0; target.extent()];
        for (row, values) in spaced.chunks_mut(target.stride()).zip(values.chunks(target.cols())) {
            row[..values.len()].copy_from_slice(values);
        }
        if target.dtype() == DType::F32 {
            return self.write(&target, &spaced);
        }
        let mut rounded = vec![bf16::ZERO; spaced.len()];
        rounded.convert_from_f32_slice(&spaced);
        self.write(&target, &rounded)
    }

    /// The row-major values of `source`, once all earlier work is done.
    pub fn read_floats(&self, source: &Tensor) -> Result<Vec<f32>> {
        let spaced = match source.dtype() {
            DType::Bf16 => self.read::<bf16>(source)?.to_f32_vec(),
            _ => self.read(source)?,
        };
        if source.stride() == source.cols() {
            return Ok(spaced);
        }
        Ok(spaced.chunks(source.stride()).flat_map(|row| &row[..source.cols()]).copied().collect())
    }

    pub fn compile(&self, ops: Vec<Op>) -> Result<Program> {
        self.compile_labelled(ops.into_iter().map(|op| (op, Label::default())).collect())
    }

    /// Profiles show each op's label.
    pub fn compile_labelled(&self, labelled: Vec<(Op, Label)>) -> Result<Program> {
        let (mut ops, mut labels, mut scratch) = (Vec::new(), Vec::new(), HashMap::new());
        for (op, label) in labelled {
            check(&op, self.activation_type())?;
            if let Some((log, cuda)) = self.log.as_ref().zip(self.backend.as_cuda()) {
                log.note(&op, cuda.candidates(&op));
            }
            match (&op, self.variants(&op).first().and_then(|variant| variant.kernel)) {
                (Op::Fused(pair), None) => ops.extend(pair.parts()),
                (_, None) if self.backend.as_cuda().is_some() => ops.extend(self.quantising_apart(op, &mut scratch)?),
                _ => ops.push(op),
            }
            labels.resize(ops.len(), label);
        }
        Ok(Program { device: self.clone(), executable: self.backend.compile(&ops)?, ops, labels })
    }

    /// For an op whose kernels that write quantised rows are all missing: it writes plain rows, which are then quantised.
    /// The ops of a program run in order, so they can share `scratch`.
    fn quantising_apart(&self, mut op: Op, scratch: &mut HashMap<[usize; 3], Tensor>) -> Result<Vec<Op>> {
        let mut outputs = match &mut op {
            Op::Norm(norm) => vec![(norm.input.cols(), &mut norm.output)],
            Op::Attention(attention) => vec![(attention.heads.query_width(), &mut attention.output)],
            Op::Linear(op) => op.gemms.iter_mut().map(|gemm| (gemm.weight.outputs, &mut gemm.output)).collect(),
            _ => Vec::new(),
        };
        outputs.retain(|(_, output)| output.dtype() == DType::E4m3);
        let mut quantisers = Vec::new();
        for (index, (cols, output)) in outputs.into_iter().enumerate() {
            let plain = match scratch.entry([index, output.rows(), cols]) {
                Entry::Occupied(known) => known.get().clone(),
                Entry::Vacant(slot) => slot.insert(self.zeros(self.activation_type(), output.rows(), cols)?).clone(),
            };
            quantisers.push(Op::Quantise(Quantise { input: plain.clone(), output: std::mem::replace(output, plain) }));
        }
        Ok([op].into_iter().chain(quantisers).collect())
    }

    /// The device time of `runs` device-to-device copies of `bytes`: the yardstick for memory-bound kernels.
    pub fn time_copy(&self, bytes: usize, runs: u64) -> Result<Duration> {
        self.backend.time_copy(bytes, runs)
    }
}
