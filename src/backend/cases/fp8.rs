use crate::backend::ops::{Linear, Op};
use crate::backend::{DType, Tensor, fp8};
use anyhow::Result;

use super::Case;
use super::linear::LinearCase;
use super::stage::{Normal, Stage};

/// Exact in bf16, and as large as the published MMDiT's activations get.
const OUTLIER: f32 = 19_922_944.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Inputs {
    Centred,
    /// Inputs and weights have a mean of one deviation, which a short accumulator turns into sums that are too low.
    Offset,
    /// Rows take turns to have an outlier, a block of zeros, nothing but zeros, blocks of unlike size, and none of it.
    Awkward,
    /// Rows of unlike size, each with one scale, as a norm may write them.
    RowScaled,
}

impl Inputs {
    fn mean(self) -> f32 {
        if self == Self::Offset { 1.0 } else { 0.0 }
    }

    pub fn make(self, stage: &mut Stage, shape: [usize; 2]) -> Result<Tensor> {
        let input = stage.input(stage.activations(), shape, Normal { mean: self.mean(), deviation: 1.0 })?;
        stage.edit(&input, |row, values| match (self, row % 5) {
            (Self::Awkward, 0) => values[37 * row % shape[1]] = OUTLIER,
            (Self::Awkward, 1) => values.iter_mut().take(fp8::SCALE_BLOCK).for_each(|value| *value = 0.0),
            (Self::Awkward, 2) => values.fill(0.0),
            (Self::Awkward, 3) => values.iter_mut().skip(fp8::SCALE_BLOCK).for_each(|value| *value /= 8.0),
            (Self::RowScaled, 1 | 3) => values.iter_mut().for_each(|value| *value /= 4.0),
            _ => {}
        })?;
        Ok(input)
    }
}

/// Quantised on the host, so that every device gets the same codes.
pub fn quantised_copy(stage: &Stage, plain: &Tensor, kind: Inputs) -> Result<Tensor> {
    let cols = fp8::quantised_cols(plain.cols());
    // The padding is NaN, as codes and as scales.
    let mut bytes = vec![0xff; plain.rows() * cols];
    let values = stage.device.read_floats(plain)?;
    for (values, row) in values.chunks(plain.cols()).zip(bytes.chunks_mut(cols)) {
        let row_scale = (kind == Inputs::RowScaled).then(|| fp8::scale_of(values.iter().copied()));
        fp8::quantise_row_with(values, row, |block| row_scale.unwrap_or_else(|| fp8::scale_of(block.iter().copied())));
    }
    let quantised = stage.device.zeros(DType::E4m3, plain.rows(), cols)?;
    stage.device.write(&quantised, &bytes).map(|()| quantised)
}

/// A linear with e4m3 weights, and with quantised inputs unless it streams them.
#[derive(Clone, Debug)]
pub struct Fp8Case {
    pub linear: LinearCase,
    pub inputs: Inputs,
}

impl Case for Fp8Case {
    fn build(&self, stage: &mut Stage) -> Result<Op> {
        let LinearCase { outputs, inputs, epilogue, .. } = self.linear;
        self.linear
            .build_with(stage, |stage, rows| {
                let input = self.inputs.make(stage, [rows, inputs])?;
                let input = if epilogue.streams_weights { input } else { quantised_copy(stage, &input, self.inputs)? };
                Ok((input, stage.quantised_weight(outputs, inputs, self.inputs.mean())?))
            })
            .map(|linear| Op::Linear(Linear { reads_norm: self.inputs == Inputs::RowScaled, ..linear }))
    }
}
