//! The e4m3 number format, and the quantised rows that FP8 GEMMs read.
//!
//! A quantised row is a code for each value, then an f32 scale for each [`SCALE_BLOCK`] of them, then padding. The last
//! block may be partial. No scale spans rows, so a row's bits do not depend on its batch.

use std::sync::LazyLock;

use serde::{Deserialize, Serialize};

/// The values that share a scale: one step of a GEMM's pipeline, and one head of the MMDiT.
pub const SCALE_BLOCK: usize = 128;
pub(super) const LARGEST: f32 = 448.0;
const NAN_CODE: u32 = 0x7f;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Quantization {
    /// Weights are bf16
    #[default]
    None,
    /// The large layers' weights and inputs are e4m3; needs a Hopper GPU, or the CPU, where it gains nothing
    Fp8,
    /// As fp8, and so are the queries and keys of the flow model's attention; has not run on a GPU
    #[serde(rename = "fp8-attention")]
    Fp8Attention,
}

impl Quantization {
    pub fn has_fp8_layers(self) -> bool {
        self != Self::None
    }

    /// What follows a device's name in a report for people.
    pub fn remark(self) -> &'static str {
        match self {
            Self::None => "",
            Self::Fp8 => " in FP8",
            Self::Fp8Attention => " in FP8 with FP8 attention",
        }
    }
}

/// By code. E4M3 has no infinities, and one NaN of each sign.
pub static VALUES: LazyLock<[f32; 256]> = LazyLock::new(|| {
    std::array::from_fn(|code| {
        let (exponent, mantissa) = (code as i32 >> 3 & 15, (code & 7) as f32);
        let magnitude = match exponent {
            15 if mantissa == 7.0 => f32::NAN,
            0 => libm::ldexpf(mantissa, -9),
            _ => libm::ldexpf(8.0 + mantissa, exponent - 10),
        };
        if code < 128 { magnitude } else { -magnitude }
    })
});

/// Rounds to nearest, ties to even, and saturates. It is all arithmetic, so that loops over it are vectorised.
#[inline(always)]
pub fn encode(value: f32) -> u8 {
    /// Its last place is that of e4m3's subnormals, so adding it rounds to them.
    const ROUNDER: f32 = 16384.0;
    let magnitude = value.abs().min(LARGEST);
    let bits = magnitude.to_bits();
    let normal = ((bits + 0x7_ffff + (bits >> 20 & 1)) >> 20).wrapping_sub((127 - 7) << 3);
    let subnormal = (magnitude + ROUNDER).to_bits() - ROUNDER.to_bits();
    let finite = if magnitude < 1.0 / 64.0 { subnormal } else { normal };
    (if value.is_nan() { NAN_CODE } else { finite } | value.to_bits() >> 24 & 0x80) as u8
}

/// The scale that gives the largest of `values` the largest code. Zeros get one that can be inverted, and NaN gets NaN.
pub fn scale_of(values: impl Iterator<Item = f32>) -> f32 {
    let largest = values.map(|value| value.abs().to_bits()).fold(1e-30f32.to_bits(), u32::max);
    f32::from_bits(largest) * LARGEST.recip()
}

pub fn encode_scaled(values: impl Iterator<Item = f32>, scale: f32, codes: &mut [u8]) {
    let inverse = scale.recip();
    codes.iter_mut().zip(values).for_each(|(code, value)| *code = encode(value * inverse));
}

/// Whether a weight of this shape can be e4m3: kernels move whole runs of 16 bytes.
pub fn suits(outputs: usize, inputs: usize) -> bool {
    outputs.is_multiple_of(16) && inputs.is_multiple_of(16)
}

/// The columns of a tensor whose quantised rows hold `width` values. Rows start on cache lines, as TMA prefers.
pub fn quantised_cols(width: usize) -> usize {
    (width + size_of::<f32>() * width.div_ceil(SCALE_BLOCK)).next_multiple_of(128)
}

pub fn quantise_row(values: &[f32], row: &mut [u8]) {
    quantise_row_with(values, row, |block| scale_of(block.iter().copied()));
}

/// `scale_for` gives the scale of each block.
#[inline(always)]
pub fn quantise_row_with(values: &[f32], row: &mut [u8], scale_for: impl Fn(&[f32]) -> f32) {
    let (codes, scales) = row.split_at_mut(values.len());
    let blocks = values.chunks(SCALE_BLOCK).zip(codes.chunks_mut(SCALE_BLOCK));
    for ((values, codes), stored) in blocks.zip(scales.as_chunks_mut().0) {
        let scale = scale_for(values);
        encode_scaled(values.iter().copied(), scale, codes);
        *stored = scale.to_le_bytes();
    }
}

pub fn dequantise_row(row: &[u8], values: &mut [f32]) {
    let ((codes, scales), table) = (row.split_at(values.len()), &*VALUES);
    let blocks = values.chunks_mut(SCALE_BLOCK).zip(codes.chunks(SCALE_BLOCK));
    for ((values, codes), &scale) in blocks.zip(scales.as_chunks().0) {
        let scale = f32::from_le_bytes(scale);
        values.iter_mut().zip(codes).for_each(|(value, &code)| *value = table[usize::from(code)] * scale);
    }
}
