//! Launches the convolutions of `kernels/convolution_wgmma.cu`.

use std::rc::Rc;

use anyhow::Result;

use super::launch::{Context, Launch};
use super::modules::Kernel;
use super::tensor_map::TensorMap;
use super::wgmma::{self, STAGE_BYTES, STORE_ROWS, WgmmaParams};
use crate::backend::ops::{Gemm, Linear, Resample, Window};

pub(super) fn convolution_wgmma(
    context: &Context,
    kernel: Rc<Kernel>,
    (op, window): &(Linear, Window),
) -> Result<Launch> {
    let Gemm { input, weight, output, .. } = &op.gemms[0];
    let (geometry, channels) = (kernel.geometry, STAGE_BYTES / input.dtype().bytes() as u32);
    let (patch, cell) =
        ([geometry.tile_rows / STORE_ROWS, STORE_ROWS], if window.resample == Resample::Double { 2 } else { 1 });
    let maps = [
        TensorMap::picture(input, window.size, 1, [patch[0], patch[1], channels])?,
        TensorMap::tiled(&weight.packed, [geometry.weight_rows, channels])?,
        TensorMap::picture(output, window.output_size(), cell, [1, patch[1], geometry.store_cols])?,
    ];
    let patches = window.size[0].div_ceil(patch[0] as usize) * window.size[1].div_ceil(patch[1] as usize);
    let tiles = patches.div_ceil(geometry.cluster as usize) * window.phases() * kernel.col_tiles(weight.outputs);
    wgmma::launch(
        context,
        kernel,
        tiles,
        WgmmaParams {
            maps: [maps, Default::default()],
            op: op.into(),
            rotate: Default::default(),
            head_codes: Default::default(),
        },
    )
}
