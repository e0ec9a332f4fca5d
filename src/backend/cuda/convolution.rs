//! Launches the 3 x 3 convolutions of `kernels/convolution_wgmma.cu`.

use std::rc::Rc;

use anyhow::Result;

use super::Cuda;
use super::launch::Launch;
use super::modules::Kernel;
use super::tensor_map::TensorMap;
use super::wgmma::{STAGE_BYTES, STORE_ROWS, WgmmaParams};
use crate::backend::ops::{self, Linear, Product, Resample};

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
    pub(super) fn convolution_wgmma(&self, kernel: Rc<Kernel>, op: &Linear, window: ops::Window) -> Result<Launch> {
        let Product { input, weight, output, .. } = &op.products[0];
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
