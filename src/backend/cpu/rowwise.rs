//! Norm, gather, difference and levels. An item is a row.

use anyhow::Result;
use half::bf16;
use pulp::Simd;

use super::kernel::{Kernel, Work};
use super::memory::{Lookup, Matrix};
use super::vector::{add_scaled, load, rms_normalise, silu, starts, store};
use crate::backend::DType;
use crate::backend::ops::{self, NormKind};

pub struct Norm {
    kind: NormKind,
    epsilon: f32,
    input: Matrix<f32>,
    scale: Lookup,
    shift: Option<Lookup>,
    silu: bool,
    output: Matrix<f32>,
}

impl Norm {
    pub fn new(op: &ops::Norm) -> Self {
        Self {
            kind: op.kind,
            epsilon: op.epsilon,
            input: Matrix::new(&op.input),
            scale: Lookup::new(&op.scale),
            shift: op.shift.as_ref().map(Lookup::new),
            silu: op.silu,
            output: Matrix::new(&op.output),
        }
    }
}

#[inline(always)]
fn mean<S: Simd>(simd: S, values: &[f32]) -> f32 {
    let mut sum = simd.splat_f32s(0.0);
    for at in starts::<S>(values.len()) {
        sum = simd.add_f32s(sum, load(simd, values, at));
    }
    simd.reduce_sum_f32s(sum) / values.len() as f32
}

impl Kernel for Norm {
    fn work(&self) -> Work {
        Work::rows(self.input.rows(), self.input.cols())
    }

    #[inline(always)]
    fn run<S: Simd>(&self, simd: S, row: usize, _: &mut [f32]) -> Result<()> {
        let centre = if self.kind == NormKind::Layer { mean(simd, self.input.row(row)) } else { 0.0 };
        let input = (!self.input.is(&self.output)).then(|| self.input.row(row));
        let output = self.output.row_mut(row);
        for at in starts::<S>(output.len()) {
            let centred = simd.sub_f32s(load(simd, input.unwrap_or(output), at), simd.splat_f32s(centre));
            store(simd, output, at, centred);
        }
        let shift = self.shift.as_ref().map(|shift| shift.vector(row)).transpose()?;
        rms_normalise(simd, output, self.epsilon, self.scale.vector(row)?, shift);
        if self.silu {
            for at in starts::<S>(output.len()) {
                store(simd, output, at, silu(simd, load(simd, output, at)));
            }
        }
        Ok(())
    }
}

enum Source {
    Bf16(Matrix<bf16>),
    F32(Matrix<f32>),
}

pub struct Gather {
    source: Source,
    indices: Matrix<i32>,
    weights: Option<Matrix<f32>>,
    output: Matrix<f32>,
    accumulate: bool,
}

impl Gather {
    pub fn new(op: &ops::Gather) -> Self {
        Self {
            source: match op.source.dtype() {
                DType::Bf16 => Source::Bf16(Matrix::new(&op.source)),
                _ => Source::F32(Matrix::new(&op.source)),
            },
            indices: Matrix::new(&op.indices),
            weights: op.weights.as_ref().map(Matrix::new),
            output: Matrix::new(&op.output),
            accumulate: op.accumulate,
        }
    }
}

impl Kernel for Gather {
    fn work(&self) -> Work {
        let width = self.output.cols();
        Work { scratch: width, ..Work::rows(self.output.rows(), width * self.indices.cols()) }
    }

    #[inline(always)]
    fn run<S: Simd>(&self, simd: S, row: usize, scratch: &mut [f32]) -> Result<()> {
        // Summed apart from the output, which may be one of the taps.
        let sum = &mut scratch[..self.output.cols()];
        sum.fill(0.0);
        for (tap, &index) in self.indices.row(row).iter().enumerate().filter(|(_, index)| **index >= 0) {
            let weight = self.weights.as_ref().map_or(1.0, |weights| weights.row(row)[tap]);
            match &self.source {
                Source::F32(source) => add_scaled(simd, sum, weight, source.row(source.named_row(index)?)),
                Source::Bf16(source) => {
                    for (sum, value) in sum.iter_mut().zip(source.row(source.named_row(index)?)) {
                        *sum += weight * value.to_f32();
                    }
                }
            }
        }
        if self.accumulate {
            add_scaled(simd, self.output.row_mut(row), 1.0, sum);
        } else {
            self.output.row_mut(row).copy_from_slice(sum);
        }
        Ok(())
    }
}

pub struct Difference {
    minuend: Matrix<f32>,
    subtrahend: Matrix<f32>,
    output: Matrix<f32>,
    norms: Matrix<f32>,
}

impl Difference {
    pub fn new(op: &ops::Difference) -> Self {
        let [minuend, subtrahend, output, norms] =
            [&op.minuend, &op.subtrahend, &op.output, &op.norms].map(Matrix::new);
        Self { minuend, subtrahend, output, norms }
    }
}

impl Kernel for Difference {
    fn work(&self) -> Work {
        Work::rows(self.output.rows(), self.output.cols())
    }

    #[inline(always)]
    fn run<S: Simd>(&self, simd: S, row: usize, _: &mut [f32]) -> Result<()> {
        let minuend = (!self.minuend.is(&self.output)).then(|| self.minuend.row(row));
        let (output, mut norm) = (self.output.row_mut(row), simd.splat_f32s(0.0));
        for at in starts::<S>(output.len()) {
            let subtrahend = load(simd, self.subtrahend.row(row), at);
            let difference = simd.sub_f32s(load(simd, minuend.unwrap_or(output), at), subtrahend);
            norm = simd.add_f32s(norm, simd.abs_f32s(difference));
            store(simd, output, at, difference);
        }
        self.norms.row_mut(row)[0] = simd.reduce_sum_f32s(norm);
        Ok(())
    }
}

pub struct Levels {
    pixels: Matrix<f32>,
    output: Matrix<i32>,
}

impl Levels {
    pub fn new(op: &ops::Levels) -> Self {
        Self { pixels: Matrix::new(&op.pixels), output: Matrix::new(&op.output) }
    }
}

impl Kernel for Levels {
    fn work(&self) -> Work {
        Work::rows(self.pixels.rows(), self.pixels.cols())
    }

    #[inline(always)]
    fn run<S: Simd>(&self, _: S, row: usize, _: &mut [f32]) -> Result<()> {
        let colours = self.pixels.row(row);
        let word = colours.iter().rfold(0, |word, &colour| word << 8 | i32::from(ops::Levels::of(colour)));
        self.output.row_mut(row)[0] = if colours.iter().sum::<f32>().is_finite() { word } else { -1 };
        Ok(())
    }
}
