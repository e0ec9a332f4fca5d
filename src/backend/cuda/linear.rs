//! Launches `kernels/linear_*.cu`.

use std::rc::Rc;

use anyhow::{Result, ensure};

use super::Cuda;
use super::convolution::Window;
use super::launch::{Launch, Lookup, Matrix, optional};
use super::modules::Kernel;
use super::tensor_map::TensorMap;
use super::tiles::{Choice, Problem, WgmmaTile};
use crate::backend::ops::{self, Activation, Linear, Norm, NormKind};
use crate::backend::{DType, ROW_ALIGNMENT};

/// The bytes of a row in one pipeline stage, and the rows of one warp's store box.
pub(super) const STAGE_BYTES: u32 = 128;
pub(super) const STORE_ROWS: u32 = 16;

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

#[repr(C)]
pub(super) struct WgmmaParams {
    /// The input, the weight and the output of each product.
    pub maps: [[TensorMap; 3]; 2],
    pub op: LinearParams,
}

/// Whether the product can apply the norm itself. Its blocks then read the norm's input while others write.
pub(super) fn takes_norm(op: &Linear, norm: &Norm) -> bool {
    let plain = norm.kind == NormKind::Rms && norm.scale.index.is_none() && norm.shift.is_none() && !norm.silu;
    plain && op.streams_weights && op.window.is_none() && op.products[0].output.address() != norm.input.address()
}

impl Cuda {
    /// The name of the wgmma epilogue that does this op's work, if the card has one.
    pub(super) fn wgmma_epilogue(&self, op: &Linear) -> Option<&'static str> {
        // A TMA store would write on to the end of a row's last 16 bytes.
        if !self.hopper || !op.products[0].output.cols().is_multiple_of(ROW_ALIGNMENT) {
            return None;
        }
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

    pub(super) fn linear(&self, op: &Linear) -> Result<Launch> {
        if let Some(window) = op.window {
            return self.convolution(op, window);
        }
        if op.streams_weights {
            return self.stream_weights(op, None);
        }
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
        let epilogue = self.wgmma_epilogue(op);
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
        let tiles = problem.tiles([geometry.tile_rows as usize * cluster, cols]);
        self.launch_wgmma(kernel, tiles, WgmmaParams { maps, op: params })
    }

    /// As many clusters as the card holds share the `tiles`.
    pub(super) fn launch_wgmma(&self, kernel: Rc<Kernel>, tiles: usize, params: WgmmaParams) -> Result<Launch> {
        let cluster = kernel.geometry.cluster as usize;
        Launch::new(kernel, [tiles.min(self.multiprocessors / cluster) * cluster, 1, 1], params)
    }
}
