//! Launches the products that are built on `kernels/linear_wgmma.cuh`.

use std::rc::Rc;

use anyhow::Result;

use super::Cuda;
use super::launch::{Launch, Matrix, optional};
use super::linear::LinearParams;
use super::modules::Kernel;
use super::rowwise::RotateParams;
use super::tensor_map::TensorMap;
use super::tiles::{Problem, WgmmaTile};
use crate::backend::ops::{self, Activation, Linear, Pairing, Rotate};
use crate::backend::{DType, ROW_ALIGNMENT};

/// The bytes of a row in one pipeline stage, and the rows of one warp's store box.
pub(super) const STAGE_BYTES: u32 = 128;
pub(super) const STORE_ROWS: u32 = 16;
/// As in `kernels/qkv_wgmma.cu`, whose tiles hold a head and a half.
const ROTATED_HEAD_SIZE: usize = 128;

#[repr(C)]
#[derive(Default)]
pub(super) struct HeadCodes {
    codes: Matrix,
    gains: [f32; 2],
}

impl From<&ops::HeadCodes> for HeadCodes {
    fn from(codes: &ops::HeadCodes) -> Self {
        Self { codes: (&codes.codes).into(), gains: codes.gains() }
    }
}

#[repr(C)]
pub(super) struct WgmmaParams {
    /// The input, the weight and the output of each product.
    pub maps: [[TensorMap; 3]; 2],
    pub op: LinearParams,
    pub rotate: RotateParams,
    pub head_codes: HeadCodes,
}

/// What marks the kernels for an op's inputs.
fn format_of(op: &Linear) -> &'static str {
    if op.products[0].input.dtype() == DType::E4m3 { "_fp8" } else { "" }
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

    pub(super) fn linear_wgmma(&self, op: &Linear, tile: WgmmaTile, epilogue: &str) -> Result<Launch> {
        let module = format!("linear{}_wgmma", format_of(op));
        let kernel = self.library.kernel(&module, &format!("{module}_{}x{}_{epilogue}", tile.cols, tile.cluster))?;
        self.launch_matrices(kernel, op, tile, None)
    }

    pub(super) fn takes_rotation(&self, op: &Linear, Rotate { heads, norm, pairing, append, .. }: &Rotate) -> bool {
        let plain =
            self.wgmma_epilogue(op) == Some("plain") && !op.accumulate && !op.streams_weights && op.window.is_none();
        let fits = heads.size == ROTATED_HEAD_SIZE && heads.query == heads.kv && *pairing == Pairing::Adjacent;
        plain && fits && norm.is_some() && append.is_none()
    }

    pub(super) fn rotated_linear(&self, op: &Linear, rotate: &Rotate) -> Result<Launch> {
        let tile = Problem::from(op).best_wgmma_tile(self.multiprocessors, |cols| cols == ROTATED_HEAD_SIZE * 3 / 2);
        let suffix = if rotate.codes.is_some() { "_codes" } else { "" };
        let name = format!("qkv{}_wgmma_{}x{}{suffix}", format_of(op), tile.cols, tile.cluster);
        self.launch_matrices(self.library.kernel("qkv_wgmma", &name)?, op, tile, Some(rotate))
    }

    fn launch_matrices(
        &self,
        kernel: Rc<Kernel>,
        op: &Linear,
        tile: WgmmaTile,
        rotate: Option<&Rotate>,
    ) -> Result<Launch> {
        let (geometry, problem) = (kernel.geometry, Problem::from(op));
        let stage_inputs = STAGE_BYTES / op.products[0].input.dtype().bytes() as u32;
        let mut maps = [[TensorMap::default(); 3]; 2];
        for (maps, product) in maps.iter_mut().zip(&op.products).filter(|(_, product)| product.input.rows() > 0) {
            // The maps end before the scales of quantised rows.
            let input = product.input.slice_cols(0..problem.inputs);
            let output = product.output.slice_cols(0..problem.outputs.min(product.output.cols()));
            *maps = [
                TensorMap::tiled(&input, [geometry.tile_rows, stage_inputs])?,
                TensorMap::tiled(&product.weight.packed, [geometry.weight_rows, stage_inputs])?,
                TensorMap::tiled(&output, [STORE_ROWS, geometry.store_cols])?,
            ];
        }
        let head_codes = optional(rotate.and_then(|rotate| rotate.codes.as_ref()));
        self.launch_wgmma(
            kernel,
            problem.wgmma_tiles(tile),
            WgmmaParams { maps, op: op.into(), rotate: optional(rotate), head_codes },
        )
    }

    /// As many clusters as the card holds share the `tiles`.
    pub(super) fn launch_wgmma(&self, kernel: Rc<Kernel>, tiles: usize, params: WgmmaParams) -> Result<Launch> {
        let cluster = kernel.geometry.cluster as usize;
        Launch::new(kernel, [tiles.min(self.multiprocessors / cluster) * cluster, 1, 1], params)
    }
}
