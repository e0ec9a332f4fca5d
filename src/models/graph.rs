//! Recording a pass as ops over planned buffers, and keeping the compiled passes by capacity.

use std::collections::HashMap;
use std::hash::Hash;

use anyhow::{Context, Result, ensure};

use crate::backend::instruments::Label;
use crate::backend::ops::{Activation, Fused, Gather, Linear, Op, Quantise, Weight};
use crate::backend::{DType, Device, Program, ROW_ALIGNMENT, Tensor, fp8};

/// A cache starts again when it holds this many passes, so that odd sizes cannot grow it without end.
const MAX_PASSES: usize = 128;
/// A cache also starts again when this much has been replaced by larger buffers, since its older passes keep it alive.
const MAX_OUTGROWN_BYTES: usize = 64 << 20;

/// The capacity that serves `count` rows. Few sizes exist, and large ones waste at most an eighth.
pub fn capacity(count: usize) -> usize {
    let power = count.next_power_of_two();
    if count <= 16 { power } else { count.next_multiple_of((power / 16).max(8)) }
}

type Scratch = HashMap<(&'static str, DType), Tensor>;

/// A pass being recorded.
pub struct Graph<'a> {
    /// For the linears that are recorded next: see [`Linear::streams_weights`].
    pub streams_weights: bool,
    device: &'a Device,
    scratch: &'a mut Scratch,
    ops: Vec<(Op, Label)>,
    label: Label,
    tables: Option<Tensor>,
    outgrown_bytes: usize,
}

impl Graph<'_> {
    /// The memory of this name and type, which every pass of a cache shares. It holds leftovers.
    pub fn buffer(&mut self, name: &'static str, dtype: DType, rows: usize, cols: usize) -> Result<Tensor> {
        let stride = cols.next_multiple_of(ROW_ALIGNMENT);
        let held = self.scratch.get(&(name, dtype)).map_or(0, Tensor::rows);
        if held < (rows * stride).max(1) {
            self.outgrown_bytes += held * dtype.bytes();
            self.scratch.insert((name, dtype), self.device.column(dtype, (rows * stride).max(held + held / 2).max(1))?);
        }
        Ok(self.scratch[&(name, dtype)].reshape(rows, cols, stride))
    }

    pub fn activations(&mut self, name: &'static str, rows: usize, cols: usize) -> Result<Tensor> {
        self.buffer(name, self.device.activation_type(), rows, cols)
    }

    fn quantises(&self, weight: &Weight) -> bool {
        weight.quantised && !self.streams_weights
    }

    /// A buffer in the form in which `weight` takes its input, for a producer that can write quantised rows.
    pub fn input_of(&mut self, weight: &Weight, name: &'static str, rows: usize) -> Result<Tensor> {
        if self.quantises(weight) {
            self.buffer(name, DType::E4m3, rows, fp8::quantised_cols(weight.inputs))
        } else {
            self.activations(name, rows, weight.inputs)
        }
    }

    /// `input` in the form in which `weight` takes it. That may record an op.
    pub fn convert_for(&mut self, weight: &Weight, input: &Tensor) -> Result<Tensor> {
        if !self.quantises(weight) || input.dtype() == DType::E4m3 {
            return Ok(input.clone());
        }
        let output = self.input_of(weight, "quantised", input.rows())?;
        self.push(Op::Quantise(Quantise { input: input.clone(), output: output.clone() }));
        Ok(output)
    }

    /// The pass's i32 tables, by rows and columns. They lie end to end, so that one copy fills them all.
    pub fn tables<const N: usize>(&mut self, shapes: [(usize, usize); N]) -> Result<[Tensor; N]> {
        let all = self.device.column(DType::I32, shapes.iter().map(|(rows, cols)| rows * cols).sum())?;
        let mut end = 0;
        let tables = shapes.map(|(rows, cols)| {
            end += rows * cols;
            all.slice_rows(end - rows * cols..end).reshape(rows, cols, cols)
        });
        self.tables = Some(all);
        Ok(tables)
    }

    /// Says where the ops that are recorded next lie, for profiles.
    pub fn label(&mut self, module: &'static str, layer: Option<usize>) {
        self.label = Label { module, layer };
    }

    pub fn push(&mut self, mut op: Op) {
        if let (Op::Linear(linear), Some((Op::Norm(norm), _))) = (&mut op, self.ops.last()) {
            let written = norm.output.address()..norm.output.address() + norm.output.bytes() as u64;
            let reads_it = linear.gemms.iter().all(|gemm| written.contains(&gemm.input.address()));
            linear.reads_norm = reads_it && norm.output.dtype() == DType::E4m3;
        }
        self.ops.push((op, self.label));
    }

    /// Makes a [`Fused`] pair of the last two ops.
    pub fn fuse(&mut self) -> Result<()> {
        let (second, first) = (self.ops.pop(), self.ops.pop());
        let pair = first.zip(second).and_then(|((first, _), (second, _))| Fused::of(first, second));
        pair.map(|pair| self.push(pair.into())).context("the last two ops make no pair")
    }

    /// `output = activation(weight(input))`.
    pub fn linear(&mut self, input: &Tensor, weight: &Weight, activation: Activation, output: &Tensor) {
        self.push(Op::Linear(Linear {
            streams_weights: self.streams_weights,
            ..Linear::new(input, weight, activation, output)
        }));
    }

    /// `output += weight(input)`.
    pub fn add_linear(&mut self, input: &Tensor, weight: &Weight, output: &Tensor) {
        let plain = Linear::new(input, weight, Activation::None, output);
        self.push(Op::Linear(Linear { accumulate: true, streams_weights: self.streams_weights, ..plain }));
    }

    /// `output = source[indices]`.
    pub fn gather(&mut self, source: &Tensor, indices: &Tensor, output: &Tensor) {
        self.push(gather(source, indices, output, false));
    }

    /// `output += source[indices]`.
    pub fn add_gather(&mut self, source: &Tensor, indices: &Tensor, output: &Tensor) {
        self.push(gather(source, indices, output, true));
    }
}

fn gather(source: &Tensor, indices: &Tensor, output: &Tensor, accumulate: bool) -> Op {
    let (source, indices, output) = (source.clone(), indices.clone(), output.clone());
    Op::Gather(Gather { source, indices, weights: None, output, accumulate })
}

/// A compiled pass, and the tensors through which its owner feeds and reads it.
pub struct Pass<Ports> {
    device: Device,
    program: Program,
    tables: Option<Tensor>,
    pub ports: Ports,
}

impl<Ports> Pass<Ports> {
    /// `tables` are those of [`Graph::tables`], in order and at full capacity.
    pub fn run(&self, tables: &[&[i32]]) -> Result<()> {
        if let Some(target) = &self.tables {
            let values = tables.concat();
            ensure!(values.len() == target.rows(), "{} table entries for a pass with {}", values.len(), target.rows());
            self.device.write(target, &values)?;
        }
        self.program.run()
    }
}

/// The passes of one network, by whatever fixes their shapes and addresses.
pub struct Passes<Key, Ports> {
    device: Device,
    scratch: Scratch,
    compiled: HashMap<Key, Pass<Ports>>,
}

impl<Key: Hash + Eq + Clone, Ports> Passes<Key, Ports> {
    pub fn new(device: &Device) -> Self {
        Self { device: device.clone(), scratch: HashMap::new(), compiled: HashMap::new() }
    }

    /// Frees every pass and buffer.
    pub fn release(&mut self) {
        *self = Self::new(&self.device);
    }

    pub fn get(&mut self, key: &Key, record: impl FnOnce(&mut Graph) -> Result<Ports>) -> Result<&Pass<Ports>> {
        if !self.compiled.contains_key(key) {
            let mut graph = Graph {
                streams_weights: false,
                device: &self.device,
                scratch: &mut self.scratch,
                ops: Vec::new(),
                label: Label::default(),
                tables: None,
                outgrown_bytes: 0,
            };
            let ports = record(&mut graph)?;
            if self.compiled.len() == MAX_PASSES || graph.outgrown_bytes > MAX_OUTGROWN_BYTES {
                self.compiled.clear();
            }
            let program = self.device.compile_labelled(graph.ops)?;
            self.compiled
                .insert(key.clone(), Pass { device: self.device.clone(), program, tables: graph.tables, ports });
        }
        Ok(&self.compiled[key])
    }
}

/// The columns of a table whose rows are `Row`.
pub const fn columns<Row>() -> usize {
    size_of::<Row>() / size_of::<i32>()
}
