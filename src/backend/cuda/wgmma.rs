//! Launches the GEMMs that are built on `kernels/linear_wgmma.cuh`.

use std::rc::Rc;

use anyhow::Result;

use super::launch::{Context, Launch, Matrix, optional};
use super::linear::{self, LinearParams};
use super::modules::Kernel;
use super::rowwise::RotateParams;
use super::tensor_map::TensorMap;
use crate::backend::ops::{self, Activation, Linear, Pairing, Rotate};
use crate::backend::{DType, ROW_ALIGNMENT};

/// As in `kernels/linear_wgmma.cuh`.
pub(super) const TILE_ROWS: usize = 128;
/// The bytes of a row in one pipeline stage, and the rows of one warp's store box.
pub(super) const STAGE_BYTES: u32 = 128;
pub(super) const STORE_ROWS: u32 = 16;
/// As in `kernels/qkv_wgmma.cu`, whose tiles hold a head and a half.
const ROTATED_HEAD_SIZE: usize = 128;

#[repr(C)]
#[derive(Default)]
pub(super) struct Fp8Qk {
    codes: Matrix,
    gains: [f32; 2],
}

impl From<&ops::Fp8Qk> for Fp8Qk {
    fn from(codes: &ops::Fp8Qk) -> Self {
        Self { codes: (&codes.codes).into(), gains: codes.gains() }
    }
}

#[repr(C)]
pub(super) struct WgmmaParams {
    /// The input, the weight and the output of each GEMM.
    pub maps: [[TensorMap; 3]; 2],
    pub op: LinearParams,
    pub rotate: RotateParams,
    pub head_codes: Fp8Qk,
}

/// The name of the wgmma epilogue that does this op's work, if there is one.
pub(super) fn epilogue(op: &Linear) -> Option<&'static str> {
    // A TMA store would write on to the end of a row's last 16 bytes.
    if !op.gemms[0].output.cols().is_multiple_of(ROW_ALIGNMENT) {
        return None;
    }
    let gates = op.gemms.iter().filter(|gemm| gemm.gate.is_some()).count();
    match (op.activation, op.gemms[0].output.dtype(), gates) {
        (Activation::None, DType::Bf16, 0) => Some("plain"),
        (Activation::None, DType::Bf16, _) if gates == op.gemms.len() => Some("gate"),
        (Activation::GeluTanh, DType::Bf16, 0) => Some("gelu"),
        (Activation::SwiGlu, DType::Bf16, 0) => Some("swiglu"),
        (Activation::GeluTanh, DType::E4m3, 0) => Some("quantised_gelu"),
        _ => None,
    }
}

pub(super) fn takes_rotation(op: &Linear, Rotate { heads, norm, pairing, append, .. }: &Rotate) -> bool {
    let plain = epilogue(op) == Some("plain") && !op.accumulate && !op.streams_weights && op.window.is_none();
    let fits = heads.size == ROTATED_HEAD_SIZE && heads.query == heads.kv && *pairing == Pairing::Adjacent;
    plain && fits && norm.is_some() && append.is_none()
}

pub(super) fn gemm_wgmma(
    context: &Context,
    kernel: Rc<Kernel>,
    op: &Linear,
    rotate: Option<&Rotate>,
) -> Result<Launch> {
    let (geometry, &ops::Weight { outputs, inputs, .. }) = (kernel.geometry, &op.gemms[0].weight);
    let stage_inputs = STAGE_BYTES / op.gemms[0].input.dtype().bytes() as u32;
    let mut maps = [[TensorMap::default(); 3]; 2];
    for (maps, gemm) in maps.iter_mut().zip(&op.gemms).filter(|(_, gemm)| gemm.input.rows() > 0) {
        // The maps end before the scales of quantised rows.
        let input = gemm.input.slice_cols(0..inputs);
        let output = gemm.output.slice_cols(0..outputs.min(gemm.output.cols()));
        *maps = [
            TensorMap::tiled(&input, [geometry.tile_rows, stage_inputs])?,
            TensorMap::tiled(&gemm.weight.packed, [geometry.weight_rows, stage_inputs])?,
            TensorMap::tiled(&output, [STORE_ROWS, geometry.store_cols])?,
        ];
    }
    let head_codes = optional(rotate.and_then(|rotate| rotate.codes.as_ref()));
    launch(
        context,
        kernel,
        linear::tiles(op, [TILE_ROWS * geometry.cluster as usize, geometry.tile_cols as usize]),
        WgmmaParams { maps, op: op.into(), rotate: optional(rotate), head_codes },
    )
}

/// As many clusters as the card holds share the `tiles`.
pub(super) fn launch(context: &Context, kernel: Rc<Kernel>, tiles: usize, params: WgmmaParams) -> Result<Launch> {
    let cluster = kernel.geometry.cluster as usize;
    Launch::new(kernel, [tiles.min(context.multiprocessors / cluster) * cluster, 1, 1], params)
}
