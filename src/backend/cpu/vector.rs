//! Vector arithmetic that the kernels share, for any width of register.

use std::f32::consts::{LN_2, LOG2_E};
use std::iter::StepBy;
use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use pulp::Simd;

/// The rows of a register tile. With [`tile_vectors`] columns, its sums and operands fill the registers.
pub const TILE_ROWS: usize = 6;

pub const fn tile_vectors<S: Simd>() -> usize {
    if S::REGISTER_COUNT >= 32 { 4 } else { 2 }
}

/// The step of attention's GEMMs: `sums[r][v] += left[r] * right[v]`.
#[inline(always)]
pub fn add_outer_product<S: Simd, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    sums: &mut [[S::f32s; VECTORS]; ROWS],
    left: [f32; ROWS],
    right: [S::f32s; VECTORS],
) {
    for row in 0..ROWS {
        let factor = simd.splat_f32s(left[row]);
        for vector in 0..VECTORS {
            sums[row][vector] = simd.mul_add_e_f32s(factor, right[vector], sums[row][vector]);
        }
    }
}

/// Where each vector of a slice starts.
#[inline(always)]
pub fn starts<S: Simd>(len: usize) -> StepBy<Range<usize>> {
    (0..len).step_by(S::F32_LANES)
}

/// Lanes past the end are zero.
#[inline(always)]
pub fn load<S: Simd>(simd: S, values: &[f32], at: usize) -> S::f32s {
    match values.get(at..at + S::F32_LANES) {
        Some(whole) => cast_slice(whole)[0],
        None => simd.partial_load_f32s(&values[at..]),
    }
}

/// Lanes past the end are dropped.
#[inline(always)]
pub fn store<S: Simd>(simd: S, values: &mut [f32], at: usize, vector: S::f32s) {
    match values.get_mut(at..at + S::F32_LANES) {
        Some(whole) => cast_slice_mut(whole)[0] = vector,
        None => simd.partial_store_f32s(&mut values[at..], vector),
    }
}

/// `target += factor * source`.
#[inline(always)]
pub fn add_scaled<S: Simd>(simd: S, target: &mut [f32], factor: f32, source: &[f32]) {
    for at in starts::<S>(target.len()) {
        let sum = simd.mul_add_e_f32s(simd.splat_f32s(factor), load(simd, source, at), load(simd, target, at));
        store(simd, target, at, sum);
    }
}

#[inline(always)]
pub fn sum_of_squares<S: Simd>(simd: S, values: &[f32]) -> f32 {
    // In runs, because one long sum of positive terms loses digits where there are few lanes.
    const RUN_VECTORS: usize = 64;
    let mut total = simd.splat_f32s(0.0);
    for run in values.chunks(RUN_VECTORS * S::F32_LANES) {
        let mut sum = simd.splat_f32s(0.0);
        for at in starts::<S>(run.len()) {
            let vector = load(simd, run, at);
            sum = simd.mul_add_e_f32s(vector, vector, sum);
        }
        total = simd.add_f32s(total, sum);
    }
    simd.reduce_sum_f32s(total)
}

/// `values = values / rms(values) * scale + shift`.
#[inline(always)]
pub fn rms_normalise<S: Simd>(simd: S, values: &mut [f32], epsilon: f32, scale: &[f32], shift: Option<&[f32]>) {
    let factor = simd.splat_f32s((sum_of_squares(simd, values) / values.len() as f32 + epsilon).sqrt().recip());
    for at in starts::<S>(values.len()) {
        let mut vector = simd.mul_f32s(simd.mul_f32s(load(simd, values, at), factor), load(simd, scale, at));
        if let Some(shift) = shift {
            vector = simd.add_f32s(vector, load(simd, shift, at));
        }
        store(simd, values, at, vector);
    }
}

/// `2^x` for `x` up to 127, within 4e-7 of its value. It is exactly one at zero, and exactly zero from -127 down.
#[inline(always)]
pub fn exp2<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    /// A fit of `2^x` on [-0.5, 0.5], highest power first.
    const POLYNOMIAL: [f32; 6] = [1.326_472_7e-3, 9.671_513e-3, 5.550_733_6e-2, 0.240_222_42, LN_2, 1.0];
    /// Adding this rounds to an integer and leaves it, with the exponent's bias, in the lowest bits.
    const ROUNDER: f32 = (3 << 22) as f32 + 127.0;
    let x = simd.max_f32s(simd.splat_f32s(-127.0), x);
    let rounded = simd.add_f32s(x, simd.splat_f32s(ROUNDER));
    let fraction = simd.sub_f32s(x, simd.sub_f32s(rounded, simd.splat_f32s(ROUNDER)));
    let mut power = simd.splat_f32s(POLYNOMIAL[0]);
    for &coefficient in &POLYNOMIAL[1..] {
        power = simd.mul_add_e_f32s(power, fraction, simd.splat_f32s(coefficient));
    }
    let exponent = simd.wrapping_dyn_shl_u32s(simd.transmute_u32s_f32s(rounded), simd.splat_u32s(23));
    simd.mul_f32s(power, simd.transmute_f32s_u32s(exponent))
}

/// `x / (1 + 2^exponent)`.
#[inline(always)]
fn damp<S: Simd>(simd: S, x: S::f32s, exponent: S::f32s) -> S::f32s {
    // The cap keeps the quotient clear of subnormals, which are slow.
    let power = exp2(simd, simd.min_f32s(simd.splat_f32s(100.0), exponent));
    simd.div_f32s(x, simd.add_f32s(simd.splat_f32s(1.0), power))
}

#[inline(always)]
pub fn silu<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    damp(simd, x, simd.mul_f32s(x, simd.splat_f32s(-LOG2_E)))
}

/// Uses `(1 + tanh(y)) / 2 = 1 / (1 + exp(-2y))`.
#[inline(always)]
pub fn gelu_tanh<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    const SQRT_2_OVER_PI: f32 = 0.797_884_6;
    const LINEAR: f32 = -2.0 * LOG2_E * SQRT_2_OVER_PI;
    let slope = simd.mul_add_e_f32s(simd.mul_f32s(x, x), simd.splat_f32s(0.044_715 * LINEAR), simd.splat_f32s(LINEAR));
    damp(simd, x, simd.mul_f32s(x, slope))
}
