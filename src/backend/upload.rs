//! Bringing weights to a device: as they are, quantised on the way, or made up there.

use anyhow::Result;
use half::bf16;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rand_distr::StandardNormal;
use rayon::prelude::*;

use super::ops::{Weight, Window};
use super::{DType, Device, Precision, Tensor, fp8};

/// Four phases of 2 x 2.
const FOLDED_TAPS: usize = 16;
const ROWS_PER_TASK: usize = 16;
const BYTES_PER_TASK: usize = 128 << 10;

fn values(row: &[u8]) -> impl Iterator<Item = f32> {
    row.as_chunks().0.iter().map(|&bytes| f32::from_bits(u32::from(u16::from_le_bytes(bytes)) << 16))
}

/// As f32, or else as bf16.
fn to_bytes(values: impl Iterator<Item = f32>, dtype: DType) -> Vec<u8> {
    match dtype {
        DType::F32 => values.flat_map(f32::to_le_bytes).collect(),
        _ => values.flat_map(|value| bf16::from_f32(value).to_le_bytes()).collect(),
    }
}

/// One output's 2 x 2 taps for each phase of an upsampling, from its 3 x 3. A row without bytes stays so.
fn fold_taps(row: &[u8], channels: usize) -> Vec<f32> {
    let mut folded = vec![0.0; if row.is_empty() { 0 } else { FOLDED_TAPS * channels }];
    for (phase, own) in folded.chunks_mut(4 * channels).enumerate() {
        for (tap, weights) in row.chunks(size_of::<bf16>() * channels).enumerate() {
            // The first phase's taps meet the input's pixels 0, 1 and 1 along an axis, and the second's 0, 0 and 1.
            let [y, x] = [(tap / 3, phase / 2), (tap % 3, phase % 2)].map(|(tap, phase)| (tap + 1 - phase) / 2);
            own[(2 * y + x) * channels..].iter_mut().zip(values(weights)).for_each(|(sum, weight)| *sum += weight);
        }
    }
    folded
}

impl Device {
    /// Lets threads write each row of `target`, and the gap after it, straight to where the device takes it from.
    pub fn fill_rows(&self, target: &Tensor, fill: impl Fn(usize, &mut [u8]) + Sync) -> Result<()> {
        let row_bytes = target.dtype().bytes() * target.stride();
        self.backend.write(target, target.bytes(), row_bytes, &|offset, piece| {
            let rows = piece.par_chunks_mut(row_bytes).enumerate().with_min_len(BYTES_PER_TASK.div_ceil(row_bytes));
            rows.for_each(|(index, row)| fill(offset / row_bytes + index, row));
        })
    }

    /// `convert` gets each row's number and its place, and fills the start of that. Without any bytes all stays zero.
    fn upload(
        &self,
        dtype: DType,
        rows: &[&[u8]],
        cols: usize,
        convert: impl Fn(usize, &mut [u8]) + Sync,
    ) -> Result<Tensor> {
        let tensor = self.zeros(dtype, rows.len(), cols)?;
        // Most of the time goes to faulting a mapped file's pages in, which threads do side by side.
        let fill = |row: usize, target: &mut [u8]| {
            let (start, rest) = target.split_at_mut(rows[row].len() / size_of::<bf16>() * dtype.bytes());
            convert(row, start);
            rest.fill(0);
        };
        if rows.iter().any(|row| !row.is_empty()) {
            self.fill_rows(&tensor, fill)?;
        }
        Ok(tensor)
    }

    /// A row-major bf16 matrix, from rows of little-endian bytes at any alignment. Short rows are filled with zeros.
    pub fn matrix(&self, rows: &[&[u8]], cols: usize) -> Result<Tensor> {
        self.upload(DType::Bf16, rows, cols, |row, target| target.copy_from_slice(rows[row]))
    }

    fn vector(&self, values: Option<&[f32]>) -> Result<Option<Tensor>> {
        values.map(|values| self.floats(DType::F32, values.len(), values)).transpose()
    }

    /// A weight for [`super::ops::Linear`], from `rows` as [`Self::matrix`] takes them.
    pub fn weight(&self, rows: &[&[u8]], inputs: usize, bias: Option<&[f32]>) -> Result<Weight> {
        let (packed, bias) = (self.backend.pack(self, rows, inputs, DType::Bf16)?, self.vector(bias)?);
        Ok(Weight { outputs: rows.len(), inputs, packed, quantised: false, scale: None, bias })
    }

    /// Like [`Self::weight`], for a convolution that doubles the picture. The sums of its taps are rounded to bf16 only
    /// where activations are too.
    pub fn upsampling_weight(&self, rows: &[&[u8]], inputs: usize, bias: Option<&[f32]>) -> Result<Weight> {
        let channels = inputs / Window::TAPS;
        let dtype = if self.precision() == Precision::Float32 { DType::F32 } else { DType::Bf16 };
        let folded: Vec<_> = rows.par_iter().map(|row| to_bytes(fold_taps(row, channels).into_iter(), dtype)).collect();
        let (rows, inputs): (Vec<_>, _) = (folded.iter().map(Vec::as_slice).collect(), FOLDED_TAPS * channels);
        let (packed, bias) = (self.backend.pack(self, &rows, inputs, dtype)?, self.vector(bias)?);
        Ok(Weight { outputs: rows.len(), inputs, packed, quantised: false, scale: None, bias })
    }

    /// Like [`Self::weight`], rounded to e4m3 with a scale for each output.
    pub fn quantised_weight(&self, rows: &[&[u8]], inputs: usize, bias: Option<&[f32]>) -> Result<Weight> {
        let scales: Vec<_> =
            rows.par_iter().with_min_len(ROWS_PER_TASK).map(|row| fp8::scale_of(values(row))).collect();
        let encode = |row: usize, codes: &mut [u8]| fp8::encode_scaled(values(rows[row]), scales[row], codes);
        let packed = if self.backend.quantised_weight_type()? == DType::E4m3 {
            self.upload(DType::E4m3, rows, inputs, encode)?
        } else {
            let widened = fp8::VALUES.map(|value| bf16::from_f32(value).to_le_bytes());
            let round = |row: usize| -> Vec<_> {
                let mut codes = vec![0; values(rows[row]).count()];
                encode(row, &mut codes);
                codes.into_iter().map(|code| widened[usize::from(code)]).collect()
            };
            let rounded: Vec<_> = (0..rows.len()).into_par_iter().map(round).collect();
            self.backend.pack(
                self,
                &rounded.iter().map(|row| row.as_flattened()).collect::<Vec<_>>(),
                inputs,
                DType::Bf16,
            )?
        };
        let (scale, bias) = (self.vector(Some(&scales))?, self.vector(bias)?);
        Ok(Weight { outputs: rows.len(), inputs, packed, quantised: true, scale, bias })
    }

    /// Fills a whole allocation of floats with random values, by drawing a few and copying them on the device.
    pub fn scramble(&self, tensor: &Tensor, deviation: f32) -> Result<()> {
        const DRAWN: usize = 8191;
        let (len, mut random) = (tensor.extent(), ChaCha8Rng::seed_from_u64(tensor.extent() as u64));
        let (flat, mut filled) = (tensor.flatten(), len.min(DRAWN));
        let values = (0..filled).map(|_| deviation * random.sample::<f32, _>(StandardNormal));
        let bytes: Vec<u8> = match tensor.dtype() {
            DType::E4m3 => values.map(fp8::encode).collect(),
            dtype => to_bytes(values, dtype),
        };
        self.write(&flat, &bytes)?;
        while filled < len {
            let count = filled.min(len - filled);
            self.copy(&flat.slice_rows(0..count), &flat.slice_rows(filled..filled + count))?;
            filled += count;
        }
        Ok(())
    }

    /// Makes a weight random, so that it turns unit inputs into unit outputs.
    pub fn scramble_weight(&self, weight: &Weight) -> Result<()> {
        /// As in a real weight, whose largest code is about four deviations out.
        const CODE_DEVIATION: f32 = 100.0;
        let deviation = (weight.inputs as f32).powf(-0.5);
        let Some(scale) = &weight.scale else { return self.scramble(&weight.packed, deviation) };
        self.write_floats(scale, &vec![deviation / CODE_DEVIATION; weight.outputs])?;
        self.scramble(&weight.packed, CODE_DEVIATION)
    }
}
