//! Two ways to do the same work, timed in turns.

use anyhow::{Result, ensure};
use serde::Serialize;

use super::bench::Figure;
use super::{Benchmark, median};

/// Fewer rounds cannot give an interval of this confidence.
pub const MIN_ROUNDS: u16 = 6;
const CONFIDENCE: f64 = 0.95;

/// The other side's time over ours, so above one is faster.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct SpeedUp {
    pub median: f64,
    /// Holds the true median with at least [`CONFIDENCE`].
    pub interval: [f64; 2],
}

impl SpeedUp {
    /// The interval is the sign test's, which assumes nothing about how timings scatter.
    fn of(mut ratios: Vec<f64>) -> Self {
        ratios.sort_by(f64::total_cmp);
        let rounds = ratios.len();
        // The chance that the true median lies below all ratios but `dropped` is a binomial tail.
        let (mut dropped, mut term) = (0, 0.5f64.powi(rounds as i32));
        let mut tail = term;
        loop {
            term *= (rounds - dropped) as f64 / (dropped + 1) as f64;
            tail += term;
            if 2.0 * tail > 1.0 - CONFIDENCE {
                break;
            }
            dropped += 1;
        }
        Self { median: median(ratios.iter().copied()), interval: [ratios[dropped], ratios[rounds - 1 - dropped]] }
    }
}

pub struct Comparison {
    /// The figures of both are over the medians of their rounds.
    pub ours: Benchmark,
    pub theirs: Benchmark,
    /// For each figure.
    pub speed_ups: Vec<SpeedUp>,
}

fn medians(rounds: &[Benchmark], figure: usize) -> impl Iterator<Item = f64> + Clone {
    rounds.iter().map(move |round| round.figures[figure].median)
}

fn pooled(rounds: &[Benchmark]) -> Benchmark {
    let figure = |(index, figure): (usize, &Figure)| Figure::of(&figure.name, medians(rounds, index));
    let (figures, runs) = (rounds[0].figures.iter().enumerate().map(figure).collect(), rounds[0].runs * rounds.len());
    Benchmark { figures, runs, ..rounds[0].clone() }
}

impl Comparison {
    /// The sides take turns at going first, so that a machine which drifts favours neither.
    pub fn run(rounds: u16, [ours, theirs]: [&dyn Fn() -> Result<Benchmark>; 2]) -> Result<Self> {
        ensure!(rounds >= MIN_ROUNDS, "a comparison needs at least {MIN_ROUNDS} rounds");
        let (mut own, mut other) = (Vec::new(), Vec::new());
        for round in 0..usize::from(rounds) {
            // The other side starts, so that a mistake in it shows at once.
            let mut sides = [(&mut other, theirs), (&mut own, ours)];
            sides.rotate_left(round % 2);
            sides.into_iter().try_for_each(|(results, run)| run().map(|result| results.push(result)))?;
            ensure!(own[round].figures.len() == other[round].figures.len(), "the two sides report different figures");
        }
        let ratios = |figure| medians(&other, figure).zip(medians(&own, figure)).map(|(theirs, ours)| theirs / ours);
        let speed_ups = (0..own[0].figures.len()).map(|figure| SpeedUp::of(ratios(figure).collect())).collect();
        Ok(Self { ours: pooled(&own), theirs: pooled(&other), speed_ups })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_interval_has_the_ranks_of_the_sign_test() {
        for (rounds, interval) in
            [(6, [1.0, 6.0]), (8, [1.0, 8.0]), (10, [2.0, 9.0]), (20, [6.0, 15.0]), (100, [40.0, 61.0])]
        {
            let found = SpeedUp::of((1..=rounds).rev().map(f64::from).collect());
            assert_eq!(found, SpeedUp { median: f64::from(rounds + 1) / 2.0, interval });
        }
    }
}
