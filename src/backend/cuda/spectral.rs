//! Launches `kernels/block_dct.cu` and `kernels/flow_step.cu`.

use std::rc::Rc;

use anyhow::Result;

use super::launch::{Context, Launch, Matrix};
use super::modules::Kernel;
use crate::backend::Tensor;
use crate::backend::ops::{BandToTokens, BlockDct, Direction, EulerStep, Spectra, dct_basis};

#[repr(C)]
struct SpectralParams {
    coefficients: u64,
    jobs: Matrix,
    other: Matrix,
    channels: i32,
    block: i32,
    side: i32,
    basis: [f32; 16 * 16],
}

/// A `side`-point DCT along both axes, whose result is multiplied by `gain`.
struct Transform {
    direction: Direction,
    side: usize,
    gain: f32,
}

impl Transform {
    fn basis(&self) -> [f32; 16 * 16] {
        let (side, forward) = (self.side, dct_basis(self.side));
        std::array::from_fn(|index| match self.direction {
            _ if index >= side * side => 0.0,
            Direction::Forward => forward[index] * self.gain.sqrt(),
            Direction::Inverse => forward[index % side * side + index / side] * self.gain.sqrt(),
        })
    }
}

pub(super) fn block_dct(_: &Context, kernel: Rc<Kernel>, op: &BlockDct) -> Result<Launch> {
    let transform = Transform { direction: op.direction, side: op.spectra.block, gain: 1.0 };
    launch(kernel, &transform, &op.spectra, &op.jobs, &op.pictures)
}

pub(super) fn band_to_tokens(_: &Context, kernel: Rc<Kernel>, op: &BandToTokens) -> Result<Launch> {
    let Spectra { side, block, .. } = op.spectra;
    let transform = Transform { direction: Direction::Inverse, side, gain: side as f32 / block as f32 };
    launch(kernel, &transform, &op.spectra, &op.jobs, &op.tokens)
}

pub(super) fn euler_step(_: &Context, kernel: Rc<Kernel>, op: &EulerStep) -> Result<Launch> {
    let Spectra { side, block, .. } = op.spectra;
    let transform = Transform { direction: Direction::Forward, side, gain: block as f32 / side as f32 };
    launch(kernel, &transform, &op.spectra, &op.jobs, &op.velocity)
}

fn launch(
    kernel: Rc<Kernel>,
    transform: &Transform,
    spectra: &Spectra,
    jobs: &Tensor,
    other: &Tensor,
) -> Result<Launch> {
    let params = SpectralParams {
        coefficients: spectra.coefficients.address(),
        jobs: jobs.into(),
        other: other.into(),
        channels: spectra.channels as i32,
        block: spectra.block as i32,
        side: spectra.side as i32,
        basis: transform.basis(),
    };
    let grid = [kernel.col_tiles(spectra.most_blocks * spectra.channels), jobs.rows(), 1];
    Launch::new(kernel, grid, params)
}
