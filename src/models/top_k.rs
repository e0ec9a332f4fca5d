//! Penalties and masks on the device, which then gives the host only each row's best tokens.

use anyhow::Result;
use bytemuck::{cast, cast_slice};

use super::graph::{Passes, columns};
use crate::backend::ops::{Op, Penalty, Span, TopK, TopKJob};
use crate::backend::{DType, Device, Tensor};

/// How one row of logits becomes scores. By default the row is skipped.
#[derive(Default)]
pub struct Scoring {
    /// Its penalties and its mask are filled in from the fields below.
    pub job: TopKJob,
    pub penalties: Vec<Penalty>,
    /// A bit for each token that is allowed.
    pub mask: Option<Vec<u32>>,
}

/// The best tokens of each row, valid until the next pass.
pub struct Ranking {
    /// For each row: its total, its best tokens, then their scores.
    values: Vec<i32>,
    stride: usize,
    most: usize,
    scores: Tensor,
}

impl Ranking {
    /// Scores and tokens, the best first.
    pub fn best(&self, row: usize, count: usize) -> Vec<(f32, u32)> {
        let (tokens, scores) = self.values[row * self.stride + 1..].split_at(self.most);
        scores.iter().zip(tokens).take(count).map(|(&score, &token)| (cast(score), cast(token))).collect()
    }

    /// See [`TopK::totals`].
    pub fn total(&self, row: usize) -> f32 {
        cast(self.values[row * self.stride])
    }

    /// The whole row, which is still on the device.
    pub fn scores(&self, row: usize) -> Tensor {
        self.scores.slice_rows(row..row + 1)
    }
}

#[derive(Clone, Hash, PartialEq, Eq)]
struct Shape {
    logits_address: u64,
    rows: usize,
    penalties: usize,
    masks: usize,
    most: usize,
}

pub struct Ranker {
    device: Device,
    passes: Passes<Shape, [Tensor; 2]>,
}

impl Ranker {
    pub fn new(device: &Device) -> Self {
        Self { device: device.clone(), passes: Passes::new(device) }
    }

    pub fn release_buffers(&mut self) {
        self.passes.release();
    }

    /// `scorings` are those of the first rows.
    pub fn rank(&mut self, logits: &Tensor, scorings: &[Scoring]) -> Result<Ranking> {
        let (rows, vocabulary, words) = (logits.rows(), logits.cols(), logits.cols().div_ceil(32));
        let (mut jobs, mut penalties, mut masks) = (Vec::new(), Vec::new(), Vec::new());
        for Scoring { job, penalties: own, mask } in scorings {
            let span = Span { start: penalties.len() as i32, len: own.len() as i32 };
            jobs.push(TopKJob {
                penalties: span,
                mask: mask.as_ref().map_or(-1, |_| (masks.len() / words) as i32),
                ..*job
            });
            penalties.extend_from_slice(own);
            masks.extend(mask.iter().flat_map(|mask| &mask[..words]).copied());
        }
        let most = jobs.iter().map(|job| job.count as usize).max().unwrap_or(0);
        let shape = Shape {
            logits_address: logits.address(),
            rows,
            penalties: penalties.len().next_power_of_two(),
            masks: (masks.len() / words).next_power_of_two(),
            most: most.next_power_of_two().min(vocabulary),
        };
        jobs.resize(rows, TopKJob::default());
        penalties.resize(shape.penalties, Penalty::default());
        masks.resize(shape.masks * words, 0);

        let most = shape.most;
        let pass = self.passes.get(&shape, |graph| {
            let tables = [(rows, columns::<TopKJob>()), (shape.penalties, columns::<Penalty>()), (shape.masks, words)];
            let ([jobs, penalties, masks], logits) = (graph.tables(tables)?, logits.clone());
            let scores = graph.buffer("scores", DType::F32, rows, vocabulary)?;
            // The results share a buffer, so that one copy reads them.
            let results = graph.buffer("results", DType::I32, rows, 1 + 2 * most)?;
            let (totals, best_tokens) = (results.column(0).bits_as_f32(), results.slice_cols(1..1 + most));
            let best_scores = results.slice_cols(1 + most..1 + 2 * most).bits_as_f32();
            let op = TopK { logits, jobs, penalties, masks, scores: scores.clone(), best_tokens, best_scores, totals };
            graph.push(Op::TopK(op));
            Ok([results, scores])
        })?;
        pass.run(&[cast_slice(&jobs), cast_slice(&penalties), cast_slice(&masks)])?;
        let [results, scores] = pass.ports.clone();
        Ok(Ranking { values: self.device.read(&results)?, stride: results.stride(), most, scores })
    }
}
