//! GEMMs with their epilogues. An item is a block of rows times one panel of the weight.

use std::f32::consts::FRAC_1_SQRT_2;
use std::ops::Range;

use anyhow::Result;
use bytemuck::cast_slice_mut;
use pulp::Simd;

use super::dot::Dot;
use super::kernel::{Kernel, MULTIPLY_ADDS_PER_NANO, Work};
use super::memory::{Lookup, Matrix};
use super::panels::{PANEL, Plain, Sums, Tile, Widened};
use super::vector::{TILE_ROWS, gelu_tanh, load, silu, starts, store};
use crate::backend::DType;
use crate::backend::ops::{self, Activation, GATED_GROUP, Window};

/// A block's rows and a panel, over this many inputs, fit in the second-level cache together.
const BLOCK_INPUTS: usize = 1024;
const BLOCK_ROWS: usize = 16 * TILE_ROWS;
/// Fewer rows than this cost as much, because loading the weights takes the time.
const STREAMING_ROWS: usize = 2;

struct Gemm {
    input: Matrix<f32>,
    panels: Matrix<u32>,
    scale: Option<Matrix<f32>>,
    bias: Option<Matrix<f32>>,
    gate: Option<Lookup>,
    output: Matrix<f32>,
}

struct Block {
    gemm: usize,
    /// See [`Window::phases`].
    phase: usize,
    rows: Range<usize>,
}

/// Which [`Step`](super::panels::Step) reads the panels.
#[derive(Clone, Copy)]
enum Product {
    Widened,
    Plain,
    Dot(Dot),
}

pub struct Linear {
    gemms: Vec<Gemm>,
    blocks: Vec<Block>,
    product: Product,
    outputs: usize,
    /// The words of input that an output sums over.
    inputs: usize,
    phases: usize,
    activation: Activation,
    accumulate: bool,
    window: Option<Window>,
    /// A pixel of zeros.
    padding: Vec<f32>,
}

impl Linear {
    /// With `dot`, the inputs have been rounded to bf16.
    pub fn new(op: &ops::Linear, dot: Option<Dot>) -> Self {
        let gemm = |gemm: &ops::Gemm| Gemm {
            input: Matrix::new(&gemm.input),
            panels: Matrix::new(&gemm.weight.packed),
            scale: gemm.weight.scale.as_ref().map(Matrix::new),
            bias: gemm.weight.bias.as_ref().map(Matrix::new),
            gate: gemm.gate.as_ref().map(Lookup::new),
            output: Matrix::new(&gemm.output),
        };
        let mut blocks = Vec::new();
        for (index, gemm) in op.gemms.iter().enumerate() {
            let rows = gemm.output.rows() / op.phases();
            // Blocks of one size make items of one cost.
            let height = rows.div_ceil(rows.div_ceil(BLOCK_ROWS).max(1)).max(1).next_multiple_of(TILE_ROWS);
            let starts = itertools::iproduct!((0..rows).step_by(height), 0..op.phases());
            blocks.extend(starts.map(|(first, phase)| Block {
                gemm: index,
                phase,
                rows: first..rows.min(first + height),
            }));
        }
        let (gemms, weight): (Vec<_>, _) = (op.gemms.iter().map(gemm).collect(), &op.gemms[0].weight);
        let words = gemms[0].input.cols();
        let in_f32 = if weight.packed.dtype() == DType::F32 { Product::Plain } else { Product::Widened };
        Self {
            gemms,
            blocks,
            product: dot.map_or(in_f32, Product::Dot),
            outputs: weight.outputs,
            inputs: words * op.window.map_or(1, Window::taps),
            phases: op.phases(),
            activation: op.activation,
            accumulate: op.accumulate,
            window: op.window,
            padding: vec![0.0; op.window.map_or(0, |_| words)],
        }
    }

    /// After SwiGLU, the results are the first half of each row.
    #[inline(always)]
    fn activate<S: Simd>(&self, simd: S, sums: &mut [Sums]) {
        match self.activation {
            Activation::None => {}
            Activation::GeluTanh => {
                for vector in cast_slice_mut(sums) {
                    *vector = gelu_tanh(simd, *vector);
                }
            }
            Activation::Silu => {
                for vector in cast_slice_mut(sums) {
                    *vector = silu(simd, *vector);
                }
            }
            Activation::GeluErf => {
                for value in sums.as_flattened_mut() {
                    *value *= 0.5 * libm::erfcf(-*value * FRAC_1_SQRT_2);
                }
            }
            Activation::SwiGlu => {
                for row in sums {
                    let (groups, _) = row.as_chunks::<GATED_GROUP>();
                    let gates: [_; PANEL / GATED_GROUP / 2] = std::array::from_fn(|pair| groups[2 * pair]);
                    let ups: [_; PANEL / GATED_GROUP / 2] = std::array::from_fn(|pair| groups[2 * pair + 1]);
                    for at in starts::<S>(PANEL / 2) {
                        let gate = silu(simd, load(simd, gates.as_flattened(), at));
                        store(simd, row, at, simd.mul_f32s(gate, load(simd, ups.as_flattened(), at)));
                    }
                }
            }
        }
    }

    #[inline(always)]
    fn write<S: Simd>(&self, simd: S, gemm: &Gemm, row: usize, cols: Range<usize>, sums: &Sums) -> Result<()> {
        let output = gemm.output.part_mut(row, cols.clone());
        let gate = match &gemm.gate {
            Some(gate) => Some(&gate.vector(row)?[cols]),
            None => None,
        };
        for at in starts::<S>(output.len()) {
            let mut vector = load(simd, sums, at);
            if let Some(gate) = gate {
                vector = simd.mul_f32s(vector, load(simd, gate, at));
            }
            if self.accumulate {
                vector = simd.add_f32s(vector, load(simd, output, at));
            }
            store(simd, output, at, vector);
        }
        Ok(())
    }
}

/// One panel's part of a vector over the outputs, with `neutral` wherever it has none.
#[inline(always)]
fn panel_of(vector: &Option<Matrix<f32>>, outputs: Range<usize>, neutral: f32) -> Sums {
    let mut values = [neutral; PANEL];
    if let Some(vector) = vector {
        values[..outputs.len()].copy_from_slice(vector.part(0, outputs));
    }
    values
}

impl Kernel for Linear {
    fn work(&self) -> Work {
        let panels = self.outputs.div_ceil(PANEL);
        let rows: usize = self.gemms.iter().map(|gemm| gemm.output.rows().max(STREAMING_ROWS)).sum();
        let nanos = rows * self.outputs * self.inputs / MULTIPLY_ADDS_PER_NANO;
        Work { items: self.blocks.len() * panels, nanos, scratch: BLOCK_ROWS * PANEL }
    }

    #[inline(always)]
    fn run<S: Simd>(&self, simd: S, item: usize, scratch: &mut [f32]) -> Result<()> {
        let panels = self.outputs.div_ceil(PANEL);
        let (&Block { gemm, phase, ref rows }, panel) = (&self.blocks[item / panels], item % panels);
        let gemm = &self.gemms[gemm];
        let outputs = panel * PANEL..self.outputs.min((panel + 1) * PANEL);
        let (scale, bias) = (panel_of(&gemm.scale, outputs.clone(), 1.0), panel_of(&gemm.bias, outputs.clone(), 0.0));
        let cols =
            if self.activation == Activation::SwiGlu { outputs.start / 2..outputs.end / 2 } else { outputs.clone() };
        let block = &mut scratch.as_chunks_mut::<PANEL>().0[..rows.len()];
        // Leftovers in sums that are skipped could be subnormal, which is slow.
        if outputs.len() < PANEL {
            block.fill([0.0; PANEL]);
        }
        let (input, panel) = (&gemm.input, gemm.panels.row(panel));
        // A convolution takes its inputs tap by tap.
        let run = if self.window.is_some() { input.cols() } else { BLOCK_INPUTS };
        let across = self.window.map_or(1, |window| window.phase_size()[1]);
        let (offset, all_inputs) = (phase * self.inputs, self.phases * self.inputs);
        for (tap, first_input) in (0..self.inputs).step_by(run).enumerate() {
            let inputs = first_input..self.inputs.min(first_input + run);
            for (first_row, sums) in rows.clone().step_by(TILE_ROWS).zip(block.chunks_mut(TILE_ROWS)) {
                let mut rows: [&[f32]; TILE_ROWS] = [&[]; TILE_ROWS];
                for (values, row) in rows.iter_mut().zip(first_row..first_row + sums.len()) {
                    *values = match self.window.map(|window| window.source(phase, [row / across, row % across], tap)) {
                        None => input.part(row, inputs.clone()),
                        Some(source) => source.map_or(&self.padding, |row| input.row(row)),
                    };
                }
                let steps = offset + inputs.start..offset + inputs.end;
                let tile =
                    Tile { rows, panel, outputs: outputs.len(), inputs: steps, all_inputs, starts: first_input == 0 };
                match self.product {
                    Product::Widened => tile.multiply::<S, Widened>(simd, sums),
                    Product::Plain => tile.multiply::<S, Plain>(simd, sums),
                    Product::Dot(dot) => dot.multiply(simd, &tile, sums),
                }
                if inputs.end < self.inputs {
                    continue;
                }
                for row in &mut *sums {
                    for at in starts::<S>(PANEL) {
                        let sum = load(simd, row, at);
                        store(simd, row, at, simd.mul_add_e_f32s(sum, load(simd, &scale, at), load(simd, &bias, at)));
                    }
                }
                self.activate(simd, sums);
                for (row, sums) in (first_row..).zip(&*sums) {
                    let row = self.window.map_or(row, |window| window.target(phase, [row / across, row % across]));
                    self.write(simd, gemm, row, cols.clone(), sums)?;
                }
            }
        }
        Ok(())
    }
}
