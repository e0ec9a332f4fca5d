//! Launches the GEMVs and GEMMs of `kernels/linear_{stream,mma}.cu`.

use std::rc::Rc;

use anyhow::Result;

use super::Cuda;
use super::convolution::Window;
use super::launch::{Launch, Lookup, Matrix, optional};
use super::modules::Kernel;
use crate::backend::DType;
use crate::backend::ops::{self, Linear, Norm, NormKind};

#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Product {
    input: Matrix,
    weight: Matrix,
    output: Matrix,
    scale: Matrix,
    bias: Matrix,
    gate: Lookup,
}

impl From<&ops::Product> for Product {
    fn from(ops::Product { input, weight, output, gate }: &ops::Product) -> Self {
        let (scale, bias) = (optional(weight.scale.as_ref()), optional(weight.bias.as_ref()));
        Self {
            input: input.into(),
            weight: (&weight.packed).into(),
            output: output.into(),
            scale,
            bias,
            gate: optional(gate.as_ref()),
        }
    }
}

#[repr(C)]
pub(super) struct LinearParams {
    products: [Product; 2],
    outputs: i32,
    inputs: i32,
    activation: i32,
    accumulate: i32,
    f32_output: i32,
    window: Window,
}

impl From<&Linear> for LinearParams {
    fn from(op: &Linear) -> Self {
        let first = &op.products[0];
        Self {
            products: [0, 1].map(|index| optional(op.products.get(index))),
            outputs: first.weight.outputs as i32,
            inputs: first.weight.inputs as i32,
            activation: op.activation as i32,
            accumulate: op.accumulate.into(),
            f32_output: (first.output.dtype() == DType::F32).into(),
            window: op.window.map(|window| Window::new(window, first.input.cols())).unwrap_or_default(),
        }
    }
}

#[repr(C)]
struct StreamParams {
    op: LinearParams,
    norm_weights: Matrix,
    epsilon: f32,
}

/// Whether the product can apply the norm itself. Its blocks then read the norm's input while others write.
pub(super) fn takes_norm(op: &Linear, norm: &Norm) -> bool {
    let plain = norm.kind == NormKind::Rms && norm.scale.index.is_none() && norm.shift.is_none() && !norm.silu;
    plain && op.streams_weights && op.window.is_none() && op.products[0].output.address() != norm.input.address()
}

/// The tiles of this many rows and columns that cover the op's outputs.
pub(super) fn tiles(op: &Linear, [rows, cols]: [usize; 2]) -> usize {
    let row_tiles: usize = op.products.iter().map(|product| product.output.rows().div_ceil(rows)).sum();
    row_tiles * op.products[0].weight.outputs.div_ceil(cols)
}

pub(super) fn most_rows(op: &Linear) -> usize {
    op.products.iter().map(|product| product.output.rows()).max().unwrap_or(0)
}

impl Cuda {
    pub(super) fn gemm_mma(&self, kernel: Rc<Kernel>, op: &Linear) -> Result<Launch> {
        let row_tiles = op.products.iter().map(|product| kernel.row_tiles(product.output.rows())).sum();
        let grid = [row_tiles, kernel.col_tiles(op.products[0].weight.outputs), 1];
        Launch::new(kernel, grid, LinearParams::from(op))
    }

    pub(super) fn gemv(&self, kernel: Rc<Kernel>, op: &Linear, norm: Option<&Norm>) -> Result<Launch> {
        let tiles = kernel.row_tiles(most_rows(op)) * kernel.col_tiles(op.products[0].weight.outputs);
        let mut params = StreamParams { op: op.into(), norm_weights: Matrix::default(), epsilon: 0.0 };
        if let Some(Norm { input, scale, epsilon, .. }) = norm {
            params.op.products[0].input = input.into();
            (params.norm_weights, params.epsilon) = ((&scale.table).into(), *epsilon);
        }
        Launch::new(kernel, [tiles, op.products.len(), 1], params)
    }
}
