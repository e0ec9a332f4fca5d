//! The layout of a packed weight, and the GEMM that reads it.
//!
//! A row of the packed tensor is a panel of [`PANEL`] outputs, cut into strips as wide as a register tile. A strip is
//! stored step by step, in words of 32 bits. What a word holds follows from the [`Step`] that reads it:
//!
//! - [`Widened`]: two bf16 weights of one input, for outputs that lie one vector apart.
//! - [`Plain`]: one f32 weight.
//! - A dot product: two bf16 weights of one output, for neighbouring inputs.

use std::ops::Range;

use anyhow::Result;
use bytemuck::{cast_slice, cast_slice_mut};
use pulp::{Arch, Simd, WithSimd};
use rayon::prelude::*;

use super::memory::Matrix;
use super::vector::{TILE_ROWS, tile_vectors};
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

/// With `whole_words` a word is four neighbouring bytes of a row, and without it is as [`Widened`] needs it.
pub fn pack(
    arch: Arch,
    device: &Device,
    rows: &[&[u8]],
    inputs: usize,
    dtype: DType,
    whole_words: bool,
) -> Result<Tensor> {
    let cols = if whole_words { inputs.next_multiple_of(4 / dtype.bytes()) } else { inputs };
    let packed = device.zeros(dtype, rows.len().div_ceil(PANEL), cols * PANEL)?;
    let (lanes, strip_width) = arch.dispatch(StripShape);
    if whole_words {
        transpose::<4>(&packed, rows, strip_width, |output| output);
    } else {
        let place = |output: usize| 2 * (output / lanes / 2 * lanes + output % lanes) + output / lanes % 2;
        transpose::<2>(&packed, rows, strip_width, place);
    }
    Ok(packed)
}

/// Moves runs of `BYTES` from each row to its `place` in the steps of its strip.
fn transpose<const BYTES: usize>(
    packed: &Tensor,
    rows: &[&[u8]],
    strip_width: usize,
    place: impl Fn(usize) -> usize + Sync,
) {
    /// Steps transposed at a time, so that the scattered writes stay in the first-level cache.
    const RUN: usize = 128;
    let panels = Matrix::<[u8; BYTES]>::new(packed);
    let strip_len = panels.cols() / PANEL * strip_width;
    rows.par_chunks(PANEL).enumerate().for_each(|(panel, rows)| {
        for (strip, rows) in panels.row_mut(panel).chunks_mut(strip_len).zip(rows.chunks(strip_width)) {
            for (first, run) in (0..).step_by(RUN).zip(strip.chunks_mut(RUN * strip_width)) {
                for (output, row) in rows.iter().enumerate() {
                    let (place, mut steps) = (place(output), run.chunks_exact_mut(strip_width));
                    let (weights, rest) = row.get(BYTES * first..).unwrap_or_default().as_chunks();
                    weights.iter().zip(&mut steps).for_each(|(weight, step)| step[place] = *weight);
                    steps.take(1).for_each(|step| step[place][..rest.len()].copy_from_slice(rest));
                }
            }
        }
    });
}

/// The two bf16 halves of each word, the lower first.
#[inline(always)]
pub fn widen<S: Simd>(simd: S, words: S::f32s) -> [S::f32s; 2] {
    let words = simd.transmute_u32s_f32s(words);
    [
        simd.transmute_f32s_u32s(simd.wrapping_dyn_shl_u32s(words, simd.splat_u32s(16))),
        simd.transmute_f32s_u32s(simd.and_u32s(words, simd.splat_u32s(0xffff_0000))),
    ]
}

/// How a GEMM multiplies a word of its inputs by the words of a strip.
pub trait Step<S: Simd> {
    /// Whether a vector of words becomes two vectors of weights.
    const WIDENS: bool = false;

    #[inline(always)]
    fn add_product(simd: S, sums: S::f32s, inputs: S::f32s, weights: S::f32s) -> S::f32s {
        simd.mul_add_e_f32s(inputs, weights, sums)
    }
}

pub struct Plain;

impl<S: Simd> Step<S> for Plain {}

pub struct Widened;

impl<S: Simd> Step<S> for Widened {
    const WIDENS: bool = true;
}

/// The part of a GEMM that one register tile covers.
pub struct Tile<'a> {
    /// The words of `inputs` in each row.
    pub rows: [&'a [f32]; TILE_ROWS],
    pub panel: &'a [u32],
    /// How many of the panel's outputs exist. The sums of the others may be left as they are.
    pub outputs: usize,
    pub inputs: Range<usize>,
    pub all_inputs: usize,
    /// Whether these inputs start the sums.
    pub starts: bool,
}

impl Tile<'_> {
    /// Starts or carries on the sums of up to [`TILE_ROWS`] rows.
    #[inline(always)]
    pub fn multiply<S: Simd, T: Step<S>>(&self, simd: S, sums: &mut [Sums]) {
        let (vectors, needed) = (tile_vectors::<S>(), self.outputs.div_ceil(S::F32_LANES));
        for strip in 0..needed.div_ceil(vectors) {
            // The panel's padding is skipped by halves of a strip.
            let is_whole = needed - strip * vectors > vectors / 2;
            match (const { tile_vectors::<S>() }, is_whole) {
                (4, true) => self.multiply_rows::<S, T, 4>(simd, strip, sums),
                (4, false) | (_, true) => self.multiply_rows::<S, T, 2>(simd, strip, sums),
                (_, false) => self.multiply_rows::<S, T, 1>(simd, strip, sums),
            }
        }
    }

    #[inline(always)]
    fn multiply_rows<S: Simd, T: Step<S>, const VECTORS: usize>(&self, simd: S, strip: usize, sums: &mut [Sums]) {
        match sums.len() {
            1 => self.multiply_strip::<S, T, 1, VECTORS>(simd, strip, sums),
            2 => self.multiply_strip::<S, T, 2, VECTORS>(simd, strip, sums),
            3 => self.multiply_strip::<S, T, 3, VECTORS>(simd, strip, sums),
            4 => self.multiply_strip::<S, T, 4, VECTORS>(simd, strip, sums),
            5 => self.multiply_strip::<S, T, 5, VECTORS>(simd, strip, sums),
            _ => self.multiply_strip::<S, T, TILE_ROWS, VECTORS>(simd, strip, sums),
        }
    }

    /// Takes the first `VECTORS` vectors of the strip's outputs.
    #[inline(always)]
    fn multiply_strip<S: Simd, T: Step<S>, const ROWS: usize, const VECTORS: usize>(
        &self,
        simd: S,
        strip: usize,
        sums: &mut [Sums],
    ) {
        let (depth, vectors) = (self.inputs.len(), tile_vectors::<S>() / if T::WIDENS { 2 } else { 1 });
        let place = strip * tile_vectors::<S>() / VECTORS;
        let first_step = strip * self.all_inputs + self.inputs.start;
        let words = &cast_slice::<_, S::f32s>(self.panel)[first_step * vectors..][..depth * vectors];
        let mut rows: [&[f32]; ROWS] = [&[]; ROWS];
        let mut tile = [[simd.splat_f32s(0.0); VECTORS]; ROWS];
        for row in 0..ROWS {
            rows[row] = &self.rows[row][..depth];
            if !self.starts {
                tile[row] = cast_slice(&sums[row])[place];
            }
        }
        for (input, step) in (0..depth).zip(words.chunks_exact(vectors)) {
            let mut weights = [simd.splat_f32s(0.0); VECTORS];
            for vector in 0..VECTORS {
                weights[vector] = if T::WIDENS { widen(simd, step[vector / 2])[vector % 2] } else { step[vector] };
            }
            for row in 0..ROWS {
                let inputs = simd.splat_f32s(rows[row][input]);
                for vector in 0..VECTORS {
                    tile[row][vector] = T::add_product(simd, tile[row][vector], inputs, weights[vector]);
                }
            }
        }
        for row in 0..ROWS {
            cast_slice_mut(&mut sums[row])[place] = tile[row];
        }
    }
}
