//! Launches `kernels/linear_*.cu`.

use anyhow::{Result, ensure};

use super::Cuda;
use super::launch::{Launch, Lookup, Matrix, optional};
use super::tensor_map::TensorMap;
use super::tiles::{Choice, Problem, WgmmaTile};
use crate::backend::ops::{self, Activation, Linear, Norm, NormKind, Resample};
use crate::backend::{DType, ROW_ALIGNMENT};

/// The bytes of a row in one pipeline stage, and the rows of one warp's store box.
const STAGE_BYTES: u32 = 128;
const STORE_ROWS: u32 = 16;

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
struct LinearParams {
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

#[repr(C)]
#[derive(Default)]
struct Window {
    channels: i32,
    height: i32,
    width: i32,
    output_width: i32,
    stride: i32,
    padding: i32,
    shift: i32,
}

impl Window {
    fn new(window: ops::Window, channels: usize) -> Self {
        let [channels, height, width, output_width] =
            [channels, window.size[0], window.size[1], window.output_size()[1]].map(|size| size as i32);
        let (stride, padding, shift) = match window.resample {
            Resample::Same => (1, 1, 0),
            Resample::Halve => (2, 0, 0),
            Resample::Double => (1, 1, 1),
        };
        Self { channels, height, width, output_width, stride, padding, shift }
    }
}

#[repr(C)]
struct WgmmaParams {
    maps: [[TensorMap; 3]; 2],
    op: LinearParams,
}

/// The name of the wgmma epilogue that does this op's work, if there is one.
fn wgmma_epilogue(op: &Linear) -> Option<&'static str> {
    let gates = op.products.iter().filter(|product| product.gate.is_some()).count();
    match (op.activation, op.products[0].output.dtype(), gates) {
        (Activation::None, DType::Bf16, 0) => Some("plain"),
        (Activation::None, DType::Bf16, _) if gates == op.products.len() => Some("gate"),
        (Activation::GeluTanh, DType::Bf16, 0) => Some("gelu"),
        (Activation::SwiGlu, DType::Bf16, 0) => Some("swiglu"),
        (Activation::GeluTanh, DType::E4m3, 0) => Some("quantised_gelu"),
        _ => None,
    }
}

/// Whether the product can apply the norm itself. Its blocks then read the norm's input while others write.
pub(super) fn takes_norm(op: &Linear, norm: &Norm) -> bool {
    let plain = norm.kind == NormKind::Rms && norm.scale.index.is_none() && norm.shift.is_none() && !norm.silu;
    plain && op.streams_weights && op.window.is_none() && op.products[0].output.address() != norm.input.address()
}

impl Cuda {
    pub(super) fn linear(&self, op: &Linear) -> Result<Launch> {
        let first = &op.products[0];
        let rows: Vec<usize> = op.products.iter().map(|product| product.output.rows()).collect();
        let problem = Problem {
            rows: &rows,
            outputs: first.weight.outputs,
            inputs: first.weight.inputs,
            quantised_input: first.input.dtype() == DType::E4m3,
            quantised_output: first.output.dtype() == DType::E4m3,
        };
        let params = LinearParams::from(op);
        if op.window.is_some() {
            let cols = if problem.outputs <= 32 { 32 } else { 64 };
            let kernel = self.library.kernel("linear_mma", &format!("convolution_mma_128x{cols}"))?;
            let grid = [kernel.row_tiles(rows[0]), kernel.col_tiles(problem.outputs), 1];
            return Launch::new(kernel, grid, params);
        }
        if op.streams_weights {
            return self.stream_weights(op, None);
        }
        // A TMA store would write on to the end of a row's last 16 bytes.
        let epilogue = wgmma_epilogue(op).filter(|_| self.hopper && first.output.cols().is_multiple_of(ROW_ALIGNMENT));
        ensure!(epilogue.is_some() || !problem.quantised_input, "no FP8 kernel of this card has such an epilogue");
        match problem.choose(epilogue.is_some(), self.multiprocessors) {
            Choice::Mma([tile_rows, tile_cols]) => {
                let kernel = self.library.kernel("linear_mma", &format!("linear_mma_{tile_rows}x{tile_cols}"))?;
                let grid =
                    [rows.iter().map(|&rows| kernel.row_tiles(rows)).sum(), kernel.col_tiles(problem.outputs), 1];
                Launch::new(kernel, grid, params)
            }
            Choice::Wgmma(tile) => self.wgmma(op, &problem, tile, epilogue.unwrap_or_default(), params),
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

    fn wgmma(
        &self,
        op: &Linear,
        problem: &Problem,
        tile: WgmmaTile,
        epilogue: &str,
        params: LinearParams,
    ) -> Result<Launch> {
        let WgmmaTile { cols, cluster, .. } = tile;
        let module = if problem.quantised_input { "linear_fp8_wgmma" } else { "linear_wgmma" };
        let kernel = self.library.kernel(module, &format!("{module}_{cols}x{cluster}_{epilogue}"))?;
        let (geometry, stage_inputs) = (kernel.geometry, STAGE_BYTES / op.products[0].input.dtype().bytes() as u32);
        let mut maps = [[TensorMap::default(); 3]; 2];
        for (maps, product) in maps.iter_mut().zip(&op.products).filter(|(_, product)| product.input.rows() > 0) {
            // The maps end before the scales of quantised rows.
            let input = product.input.slice_cols(0..problem.inputs);
            let output = product.output.slice_cols(0..problem.outputs.min(product.output.cols()));
            *maps = [
                TensorMap::tiled(&input, [geometry.tile_rows, stage_inputs])?,
                TensorMap::tiled(&product.weight.packed, [geometry.tile_cols / geometry.cluster, stage_inputs])?,
                TensorMap::tiled(&output, [STORE_ROWS, geometry.store_cols])?,
            ];
        }
        let clusters = problem.tiles([geometry.tile_rows as usize * cluster, cols]).min(self.multiprocessors / cluster);
        Launch::new(kernel, [clusters * cluster, 1, 1], WgmmaParams { maps, op: params })
    }
}
