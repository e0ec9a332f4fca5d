//! Argmax and top-k. An item is a row.

use anyhow::Result;
use bytemuck::{cast_slice, pod_read_unaligned};
use pulp::Simd;

use super::kernel::{Kernel, Work};
use super::memory::{Matrix, named_range};
use crate::backend::ops::{self, Penalty, TopKJob};

pub struct Argmax {
    logits: Matrix<f32>,
    output: Matrix<i32>,
}

impl Argmax {
    pub fn new(op: &ops::Argmax) -> Self {
        Self { logits: Matrix::new(&op.logits), output: Matrix::new(&op.output) }
    }
}

impl Kernel for Argmax {
    fn work(&self) -> Work {
        Work::rows(self.logits.rows(), self.logits.cols())
    }

    #[inline(always)]
    fn run<S: Simd>(&self, _: S, row: usize, _: &mut [f32]) -> Result<()> {
        let (mut best, mut largest) = (0, f32::NEG_INFINITY);
        for (col, &logit) in (0..).zip(self.logits.row(row)) {
            if logit > largest {
                (best, largest) = (col, logit);
            } else if logit.is_nan() {
                best = -1;
                break;
            }
        }
        self.output.row_mut(row)[0] = best;
        Ok(())
    }
}

pub struct TopK {
    logits: Matrix<f32>,
    jobs: Matrix<i32>,
    penalties: Matrix<i32>,
    masks: Matrix<i32>,
    scores: Matrix<f32>,
    best_tokens: Matrix<i32>,
    best_scores: Matrix<f32>,
    totals: Matrix<f32>,
}

impl TopK {
    pub fn new(op: &ops::TopK) -> Self {
        let [logits, scores, best_scores, totals] =
            [&op.logits, &op.scores, &op.best_scores, &op.totals].map(Matrix::new);
        let [jobs, penalties, masks, best_tokens] =
            [&op.jobs, &op.penalties, &op.masks, &op.best_tokens].map(Matrix::new);
        Self { logits, jobs, penalties, masks, scores, best_tokens, best_scores, totals }
    }

    #[inline(always)]
    fn write_scores(&self, row: usize, job: TopKJob) -> Result<()> {
        let scores = self.scores.row_mut(row);
        scores.copy_from_slice(self.logits.row(row));
        if job.mask >= 0 {
            for (scores, word) in scores.chunks_mut(32).zip(self.masks.row(self.masks.named_row(job.mask)?)) {
                for (bit, score) in scores.iter_mut().enumerate() {
                    *score = if word >> bit & 1 == 1 { *score } else { f32::NEG_INFINITY };
                }
            }
        }
        for index in named_range(job.penalties.start.into(), job.penalties.len.into(), self.penalties.rows())? {
            let Penalty { token, amount } = pod_read_unaligned(cast_slice(self.penalties.row(index)));
            let score = &mut scores[named_range(token.into(), 1, self.scores.cols())?.start];
            *score =
                if *score < 0.0 { *score * job.repetition_penalty } else { *score / job.repetition_penalty } - amount;
        }
        Ok(())
    }
}

impl Kernel for TopK {
    fn work(&self) -> Work {
        Work::rows(self.logits.rows(), 4 * self.logits.cols())
    }

    #[inline(always)]
    fn run<S: Simd>(&self, _: S, row: usize, _: &mut [f32]) -> Result<()> {
        let job: TopKJob = pod_read_unaligned(cast_slice(self.jobs.row(row)));
        let count = named_range(0, job.count.into(), self.best_tokens.cols())?.end;
        if count == 0 {
            return Ok(());
        }
        self.write_scores(row, job)?;
        let scores = self.scores.row(row);
        let (tokens, best) = (self.best_tokens.part_mut(row, 0..count), self.best_scores.part_mut(row, 0..count));
        for (token, &score) in scores.iter().enumerate() {
            if token < count || score > best[count - 1] {
                let place = best[..token.min(count - 1)].partition_point(|&listed| listed >= score);
                tokens.copy_within(place..count - 1, place + 1);
                best.copy_within(place..count - 1, place + 1);
                (tokens[place], best[place]) = (token as i32, score);
            }
        }
        if job.inverse_temperature > 0.0 {
            let weights = scores.iter().map(|score| f64::from(((score - best[0]) * job.inverse_temperature).exp()));
            self.totals.row_mut(row)[0] = weights.sum::<f64>() as f32;
        }
        Ok(())
    }
}
