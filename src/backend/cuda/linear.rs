//! Sends a linear to its kernel, and launches those of `kernels/linear_{stream,mma}.cu`.

use anyhow::{Result, ensure};

use super::Cuda;
use super::convolution::Window;
use super::launch::{Launch, Lookup, Matrix, optional};
use super::tiles::{Choice, Problem};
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

impl Cuda {
    pub(super) fn linear(&self, op: &Linear) -> Result<Launch> {
        if let Some(window) = op.window {
            return self.convolution(op, window);
        }
        if op.streams_weights {
            return self.stream_weights(op, None);
        }
        let (problem, epilogue) = (Problem::from(op), self.wgmma_epilogue(op));
        ensure!(epilogue.is_some() || !problem.quantised_input, "no FP8 kernel of this card has such an epilogue");
        match problem.choose(epilogue.is_some(), self.multiprocessors) {
            Choice::Mma([tile_rows, tile_cols]) => {
                let kernel = self.library.kernel("linear_mma", &format!("linear_mma_{tile_rows}x{tile_cols}"))?;
                let grid = [
                    problem.rows.iter().map(|&rows| kernel.row_tiles(rows)).sum(),
                    kernel.col_tiles(problem.outputs),
                    1,
                ];
                Launch::new(kernel, grid, LinearParams::from(op))
            }
            Choice::Wgmma(tile) => self.linear_wgmma(op, tile, epilogue.unwrap_or_default()),
        }
    }

    pub(super) fn normed_linear(&self, norm: &Norm, op: &Linear) -> Result<Launch> {
        let products = vec![ops::Product { input: norm.input.clone(), ..op.products[0].clone() }];
        self.stream_weights(&Linear { products, ..op.clone() }, Some(norm))
    }

    fn stream_weights(&self, op: &Linear, norm: Option<&Norm>) -> Result<Launch> {
        let weight = &op.products[0].weight;
        let most_rows = op.products.iter().map(|product| product.output.rows()).max().unwrap_or(0);
        let capacity = if most_rows <= 8 { 8 } else { 16 };
        let (format, normed) =
            (if weight.quantised { "_fp8" } else { "" }, if norm.is_some() { "_normed" } else { "" });
        let kernel = self.library.kernel("linear_stream", &format!("linear_stream_{capacity}{format}{normed}"))?;
        let grid = [kernel.row_tiles(most_rows) * kernel.col_tiles(weight.outputs), op.products.len(), 1];
        let params = StreamParams {
            op: op.into(),
            norm_weights: optional(norm.map(|norm| &norm.scale.table)),
            epsilon: norm.map_or(0.0, |norm| norm.epsilon),
        };
        Launch::new(kernel, grid, params)
    }
}
