//! The layout of a packed weight, and the GEMM that reads it.
//!
//! A row of the packed tensor is a panel of [`PANEL`] outputs, cut into strips as wide as a register tile. A strip is
//! stored input by input. Each u32 lane holds two bf16 weights, of outputs that lie one vector apart, so a shift and a
//! mask widen it into two vectors of consecutive outputs.

use std::ops::Range;

use anyhow::Result;
use bytemuck::{cast_slice, cast_slice_mut};
use pulp::{Arch, Simd, WithSimd};
use rayon::prelude::*;

use super::memory::Matrix;
use super::vector::{TILE_ROWS, add_outer_product, tile_vectors};
use crate::backend::{DType, Device, Tensor};

pub const PANEL: usize = 64;

/// The sums of one input row with one panel.
pub type Sums = [f32; PANEL];

struct StripShape;

impl WithSimd for StripShape {
    /// Lanes to a vector, and outputs to a strip.
    type Output = (usize, usize);

    fn with_simd<S: Simd>(self, _: S) -> Self::Output {
        (S::F32_LANES, S::F32_LANES * tile_vectors::<S>())
    }
}

pub fn pack(arch: Arch, device: &Device, rows: &[&[u8]], inputs: usize) -> Result<Tensor> {
    /// Inputs transposed at a time, so that the scattered writes stay in the first-level cache.
    const RUN: usize = 128;
    let (lanes, strip_width) = arch.dispatch(StripShape);
    let packed = device.zeros(DType::Bf16, rows.len().div_ceil(PANEL), inputs * PANEL)?;
    let panels = Matrix::<u16>::new(&packed);
    rows.par_chunks(PANEL).enumerate().for_each(|(panel, rows)| {
        for (strip, rows) in panels.row_mut(panel).chunks_mut(inputs * strip_width).zip(rows.chunks(strip_width)) {
            for (first, run) in (0..).step_by(RUN).zip(strip.chunks_mut(RUN * strip_width)) {
                for (output, row) in rows.iter().enumerate() {
                    let (vector, lane) = (output / lanes, output % lanes);
                    let place = 2 * (vector / 2 * lanes + lane) + vector % 2;
                    let (weights, _) = row.get(2 * first..).unwrap_or_default().as_chunks();
                    for (step, weight) in run.chunks_exact_mut(strip_width).zip(weights) {
                        step[place] = u16::from_le_bytes(*weight);
                    }
                }
            }
        }
    });
    Ok(packed)
}

/// The part of a GEMM that one register tile covers.
pub struct Tile<'a> {
    /// The values of `inputs` in each row.
    pub rows: [&'a [f32]; TILE_ROWS],
    pub panel: &'a [u32],
    pub inputs: Range<usize>,
    pub all_inputs: usize,
}

impl Tile<'_> {
    /// Carries on the sums of up to [`TILE_ROWS`] rows, or starts them if these are the first inputs.
    #[inline(always)]
    pub fn multiply<S: Simd>(&self, simd: S, sums: &mut [Sums]) {
        if const { tile_vectors::<S>() == 4 } {
            self.multiply_strips::<S, 4>(simd, sums)
        } else {
            self.multiply_strips::<S, 2>(simd, sums)
        }
    }

    #[inline(always)]
    fn multiply_strips<S: Simd, const VECTORS: usize>(&self, simd: S, sums: &mut [Sums]) {
        for strip in 0..PANEL / (VECTORS * S::F32_LANES) {
            match sums.len() {
                1 => self.multiply_strip::<S, 1, VECTORS>(simd, strip, sums),
                2 => self.multiply_strip::<S, 2, VECTORS>(simd, strip, sums),
                3 => self.multiply_strip::<S, 3, VECTORS>(simd, strip, sums),
                4 => self.multiply_strip::<S, 4, VECTORS>(simd, strip, sums),
                5 => self.multiply_strip::<S, 5, VECTORS>(simd, strip, sums),
                _ => self.multiply_strip::<S, TILE_ROWS, VECTORS>(simd, strip, sums),
            }
        }
    }

    #[inline(always)]
    fn multiply_strip<S: Simd, const ROWS: usize, const VECTORS: usize>(
        &self,
        simd: S,
        strip: usize,
        sums: &mut [Sums],
    ) {
        let depth = self.inputs.len();
        // A step is `VECTORS / 2` vectors of pairs, which cannot be written as an array length.
        let first_step = strip * self.all_inputs + self.inputs.start;
        let pairs = &cast_slice::<_, S::u32s>(self.panel)[first_step * VECTORS / 2..][..depth * VECTORS / 2];
        let mut rows: [&[f32]; ROWS] = [&[]; ROWS];
        let mut tile = [[simd.splat_f32s(0.0); VECTORS]; ROWS];
        for row in 0..ROWS {
            rows[row] = &self.rows[row][..depth];
            if self.inputs.start > 0 {
                tile[row] = cast_slice(&sums[row])[strip];
            }
        }
        for (input, step) in (0..depth).zip(pairs.chunks_exact(VECTORS / 2)) {
            let mut weights = [simd.splat_f32s(0.0); VECTORS];
            for (pair, weights) in step.iter().zip(weights.chunks_exact_mut(2)) {
                weights[0] = simd.transmute_f32s_u32s(simd.wrapping_dyn_shl_u32s(*pair, simd.splat_u32s(16)));
                weights[1] = simd.transmute_f32s_u32s(simd.and_u32s(*pair, simd.splat_u32s(0xffff_0000)));
            }
            add_outer_product(simd, &mut tile, std::array::from_fn(|row| rows[row][input]), weights);
        }
        for row in 0..ROWS {
            cast_slice_mut(&mut sums[row])[strip] = tile[row];
        }
    }
}
