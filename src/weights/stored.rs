//! The real values of a checkpoint's tensor: decoded, scaled and adapted in f32, then rounded once.

use std::borrow::Cow;

use half::bf16;
use rayon::prelude::*;
use safetensors::Dtype;

use super::file::RawTensor;
use super::fp8::Scale;
use super::lora::Update;

/// The rows of one task: enough to pay for packing a LoRA's down matrix, and few enough to stay in the cache.
const BAND_ROWS: usize = 96;
/// Narrow tensors get taller bands.
const MIN_BAND_ELEMENTS: usize = 1 << 16;

/// A tensor, seen as a matrix with a row for each index of its first dimension.
#[derive(Clone)]
pub struct Stored {
    pub raw: RawTensor,
    pub scale: Option<Scale>,
    pub updates: Vec<Update>,
}

impl Stored {
    pub fn floats(&self) -> Vec<f32> {
        let (mut values, fill) = (vec![0.0; self.raw.elements()], self.band_filler());
        values.par_chunks_mut(self.band_elements()).enumerate().for_each(|(band, values)| fill(band, values));
        values
    }

    pub fn bf16_bytes(&self) -> Cow<'_, [u8]> {
        if self.raw.dtype == Dtype::BF16 && self.updates.is_empty() {
            return self.raw.bytes().into();
        }
        let (mut rounded, fill) = (vec![[0; 2]; self.raw.elements()], self.band_filler());
        let bands = rounded.par_chunks_mut(self.band_elements()).enumerate();
        bands.for_each_init(Vec::new, |values, (band, rounded)| {
            values.resize(rounded.len(), 0.0);
            fill(band, values);
            for (rounded, value) in rounded.iter_mut().zip(values) {
                *rounded = bf16::from_f32(*value).to_le_bytes();
            }
        });
        rounded.into_flattened().into()
    }

    fn cols(&self) -> usize {
        self.raw.shape.iter().skip(1).product::<usize>().max(1)
    }

    fn band_elements(&self) -> usize {
        BAND_ROWS.max(MIN_BAND_ELEMENTS / self.cols()) * self.cols()
    }

    /// Decodes what all bands share, and returns what computes one of them.
    fn band_filler(&self) -> impl Fn(usize, &mut [f32]) + Sync {
        let (cols, band_elements) = (self.cols(), self.band_elements());
        let adders: Vec<_> = self.updates.iter().map(|update| update.adder(cols)).collect();
        let kept_share = 1.0 - self.updates.iter().map(Update::replaced_share).sum::<f32>();
        move |band, values| {
            let first = band * band_elements;
            self.raw.decode(first, values);
            if let Some(scale) = &self.scale {
                scale.apply(first / cols, cols, values);
            }
            if kept_share != 1.0 {
                values.iter_mut().for_each(|value| *value *= kept_share);
            }
            adders.iter().for_each(|add| add(first / cols, values));
        }
    }
}
