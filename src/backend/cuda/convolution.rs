//! Launches the 3 x 3 convolutions of `kernels/convolution_wgmma.cu` and `kernels/linear_mma.cu`.

use anyhow::Result;

use super::Cuda;
use super::launch::Launch;
use super::linear::LinearParams;
use super::tensor_map::TensorMap;
use super::wgmma::{STAGE_BYTES, STORE_ROWS, WgmmaParams};
use crate::backend::ops::{self, Linear, Product, Resample};

/// With fewer channels or outputs than this, a wgmma tile would be mostly padding.
const WGMMA_WIDTH: usize = 64;

#[repr(C)]
#[derive(Default)]
pub(super) struct Window {
    channels: i32,
    height: i32,
    width: i32,
    output_width: i32,
    stride: i32,
    padding: i32,
    shift: i32,
}

impl Window {
    pub fn new(window: ops::Window, channels: usize) -> Self {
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

impl Cuda {
    pub(super) fn convolution(&self, op: &Linear, window: ops::Window) -> Result<Launch> {
        let Product { input, weight, output, .. } = &op.products[0];
        // Halving would need boxes that skip pixels, and only the VAE's encoder does it.
        let suits = input.cols().min(weight.outputs) >= WGMMA_WIDTH && window.resample != Resample::Halve;
        if suits && self.wgmma_epilogue(op) == Some("plain") {
            return self.convolution_wgmma(op, window);
        }
        let cols = if weight.outputs <= 32 { 32 } else { 64 };
        let kernel = self.library.kernel("linear_mma", &format!("convolution_mma_128x{cols}"))?;
        let grid = [kernel.row_tiles(output.rows()), kernel.col_tiles(weight.outputs), 1];
        Launch::new(kernel, grid, LinearParams::from(op))
    }

    fn convolution_wgmma(&self, op: &Linear, window: ops::Window) -> Result<Launch> {
        let Product { input, weight, output, .. } = &op.products[0];
        let cols = if weight.outputs.next_multiple_of(96) < weight.outputs.next_multiple_of(192) { 96 } else { 192 };
        let kernel = self.library.kernel("convolution_wgmma", &format!("convolution_wgmma_{cols}"))?;
        let (geometry, channels) = (kernel.geometry, STAGE_BYTES / input.dtype().bytes() as u32);
        let (patch, cell) =
            ([geometry.tile_rows / STORE_ROWS, STORE_ROWS], if window.resample == Resample::Double { 2 } else { 1 });
        let maps = [
            TensorMap::picture(input, window.size, 1, [patch[0], patch[1], channels])?,
            TensorMap::tiled(&weight.packed, [geometry.weight_rows, channels])?,
            TensorMap::picture(output, window.output_size(), cell, [1, patch[1], geometry.store_cols])?,
        ];
        let patches = window.size[0].div_ceil(patch[0] as usize) * window.size[1].div_ceil(patch[1] as usize);
        let tiles = (patches * cell * cell).div_ceil(geometry.cluster as usize) * kernel.col_tiles(weight.outputs);
        self.launch_wgmma(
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
}
