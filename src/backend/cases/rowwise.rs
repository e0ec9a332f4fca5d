use crate::backend::DType;
use crate::backend::ops::{Argmax, Difference, Gather, Norm, NormKind, Op, Penalty, Span, TopK, TopKJob};
use anyhow::Result;

use super::stage::{Normal, Stage};
use super::{Case, Vectors};

#[derive(Clone, Debug)]
pub struct NormCase {
    pub kind: NormKind,
    pub shape: [usize; 2],
    pub scale: Vectors,
    pub shift: Option<Vectors>,
    pub mean: f32,
    pub silu: bool,
}

impl Case for NormCase {
    fn build(&self, stage: &mut Stage) -> Result<Op> {
        Ok(Op::Norm(Norm {
            kind: self.kind,
            // Large enough to show if it is left out.
            epsilon: 0.125,
            input: stage.input(stage.activations(), self.shape, Normal { mean: self.mean, deviation: 1.0 })?,
            scale: stage.lookup(self.scale, self.shape, Normal::NEAR_ONE)?,
            shift: self.shift.map(|shift| stage.lookup(shift, self.shape, Normal::UNIT)).transpose()?,
            silu: self.silu,
            output: stage.output("normalised", stage.activations(), self.shape, false)?,
        }))
    }
}

#[derive(Clone, Debug)]
pub struct GatherCase {
    pub shape: [usize; 2],
    pub source_rows: usize,
    pub bf16_source: bool,
    pub taps: usize,
    pub weighted: bool,
    pub accumulate: bool,
}

impl Case for GatherCase {
    fn build(&self, stage: &mut Stage) -> Result<Op> {
        let [rows, width] = self.shape;
        let source_type = if self.bf16_source { DType::Bf16 } else { stage.activations() };
        Ok(Op::Gather(Gather {
            source: stage.input(source_type, [self.source_rows, width], Normal::UNIT)?,
            indices: stage.random_integers([rows, self.taps], -2..self.source_rows as i32)?,
            weights: self.weighted.then(|| stage.input(DType::F32, [rows, self.taps], Normal::UNIT)).transpose()?,
            output: stage.output("gathered", stage.activations(), self.shape, self.accumulate)?,
            accumulate: self.accumulate,
        }))
    }
}

/// When checking, rows take turns to be random, tied, spoilt by NaN, and so on.
#[derive(Clone, Debug)]
pub struct ArgmaxCase {
    pub shape: [usize; 2],
}

impl Case for ArgmaxCase {
    fn build(&self, stage: &mut Stage) -> Result<Op> {
        let logits = stage.input(DType::F32, self.shape, Normal::UNIT)?;
        let (middle, last) = (self.shape[1] / 2, self.shape[1] - 1);
        stage.edit(&logits, |row, logits| match row % 10 {
            1 => [middle - 1, middle, last].into_iter().for_each(|col| logits[col] = 9.0),
            2 => logits[last] = 9.0,
            3 => logits[0] = 9.0,
            4 => logits[last] = f32::NAN,
            5 => (logits[0], logits[middle]) = (f32::NAN, f32::INFINITY),
            6 => logits.fill(f32::NEG_INFINITY),
            7 => logits.iter_mut().for_each(|logit| *logit -= 100.0),
            8 => logits[middle..].fill(f32::INFINITY),
            _ => {}
        })?;
        Ok(Op::Argmax(Argmax { logits, output: stage.output("columns", DType::I32, [self.shape[0], 1], false)? }))
    }

    fn runs(&self) -> usize {
        2
    }
}

/// Rows take turns to be plain, masked, penalised, skipped and so on. Samples repeat, so every row has ties.
#[derive(Clone, Debug)]
pub struct TopKCase {
    pub shape: [usize; 2],
    pub count: usize,
}

impl Case for TopKCase {
    fn build(&self, stage: &mut Stage) -> Result<Op> {
        let ([rows, width], words) = (self.shape, self.shape[1].div_ceil(32));
        let penalise = |token| Penalty { token: token as i32, amount: (token % 5) as f32 / 2.0 - 0.5 };
        let penalties: Vec<_> = stage.shuffled(width).into_iter().take(1500).map(penalise).collect();
        let job = |row: usize| TopKJob {
            count: [self.count, self.count, 1, self.count, 0][row % 5] as i32,
            inverse_temperature: [1.25, 0.5, 0.0][row % 3],
            repetition_penalty: 1.3,
            penalties: Span { start: 1, len: if row.is_multiple_of(2) { penalties.len() as i32 - 1 } else { 0 } },
            mask: (row as i32 + 1) % 3 - 1,
        };
        // The second mask allows fewer tokens than are listed.
        let dense: Vec<_> = (0..words).map(|_| stage.pick(i32::MIN..i32::MAX) | 1).collect();
        let masks = [dense, (0..words).map(|word| if word == 0 { 0b1001 } else { 0 }).collect()].concat();
        Ok(Op::TopK(TopK {
            logits: stage.input(DType::F32, self.shape, Normal::UNIT)?,
            jobs: stage.device.table(&(0..rows).map(job).collect::<Vec<_>>())?,
            penalties: stage.device.table(&penalties)?,
            masks: stage.integers(words, &masks)?,
            scores: stage.output("scores", DType::F32, self.shape, false)?,
            best_tokens: stage.output("best tokens", DType::I32, [rows, self.count], false)?,
            best_scores: stage.output("best scores", DType::F32, [rows, self.count], false)?,
            totals: stage.output("totals", DType::F32, [rows, 1], false)?,
        }))
    }
}

#[derive(Clone, Debug)]
pub struct DifferenceCase {
    pub shape: [usize; 2],
    pub in_place: bool,
}

impl Case for DifferenceCase {
    fn build(&self, stage: &mut Stage) -> Result<Op> {
        let output = stage.output("difference", stage.activations(), self.shape, self.in_place)?;
        let mut input = || stage.input(stage.activations(), self.shape, Normal::UNIT);
        let (minuend, subtrahend) = (if self.in_place { output.clone() } else { input()? }, input()?);
        let norms = stage.output("norms", DType::F32, [self.shape[0], 1], false)?;
        Ok(Op::Difference(Difference { minuend, subtrahend, output, norms }))
    }
}
