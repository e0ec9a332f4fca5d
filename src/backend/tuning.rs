//! Times the kernel variants of the ops that a model really runs, and saves the winners.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::rc::Rc;

use anyhow::{Context, Result};
use serde::Serialize;

use super::cuda::{Candidates, Cuda, NO_CARVEOUT, Winner};
use super::ops::Op;
use super::{Device, Program};

/// A shape is timed on this many of its uses in a row. Each layer has its own weights, so they find L2 cold.
const SAMPLED_USES: usize = 8;
/// A variant replaces the default only if it takes less than this share of the time, since timings wander.
const MARGIN: f64 = 0.98;

#[derive(Default)]
struct Uses {
    count: usize,
    samples: Vec<Op>,
}

/// The ops that a device has compiled and has several variants for, by problem and by rows.
#[derive(Default)]
pub(super) struct OpLog(RefCell<BTreeMap<String, BTreeMap<usize, Uses>>>);

impl OpLog {
    pub fn note(&self, op: &Op, Candidates { problem, rows, variants }: Candidates) {
        if variants.len() > 1 {
            let mut problems = self.0.borrow_mut();
            let uses = problems.entry(problem).or_default().entry(rows).or_default();
            uses.count += 1;
            uses.samples.extend((uses.count <= SAMPLED_USES).then(|| op.clone()));
        }
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct VariantTime {
    pub family: &'static str,
    pub variant: &'static str,
    /// The median, for one use.
    pub microseconds: f64,
}

#[derive(Clone, Debug, Serialize)]
pub struct TunedShape {
    /// The op and its shape.
    pub problem: String,
    pub rows: usize,
    /// In the passes that were compiled.
    pub uses: usize,
    /// The default comes first.
    pub times: Vec<VariantTime>,
    pub chosen: VariantTime,
}

#[derive(Debug, Serialize)]
pub struct Tuning {
    pub device: String,
    pub shapes: Vec<TunedShape>,
    /// Where the winners are saved.
    pub path: PathBuf,
}

/// The first of `options`, which is the default, unless another is clearly faster.
fn fastest<T: Copy>(options: &[T], time: impl Fn(T) -> f64) -> T {
    let best = options.iter().copied().min_by(|&one, &other| time(one).total_cmp(&time(other)));
    best.filter(|&best| time(best) < MARGIN * time(options[0])).unwrap_or(options[0])
}

/// One family must serve all row counts of a problem, or a row's bits would depend on its batch.
fn choose(shapes: &mut [TunedShape]) -> Winner {
    let best_of = |shape: &TunedShape, family: &str| {
        let own: Vec<_> = shape.times.iter().filter(|time| time.family == family).collect();
        fastest(&own, |time| time.microseconds).clone()
    };
    let families: Vec<_> = shapes[0].times.iter().map(|time| time.family).collect();
    let total = |family| shapes.iter().map(|shape| shape.uses as f64 * best_of(shape, family).microseconds).sum();
    let family = fastest(&families, total);
    shapes.iter_mut().for_each(|shape| shape.chosen = best_of(shape, family));
    let by_rows = shapes.iter().map(|shape| (shape.rows, shape.chosen.variant.into())).collect();
    Winner { family: family.into(), by_rows }
}

/// The variants take turns, so that a card which slows as it warms up favours none.
fn time_variants(device: &Device, samples: &[Op], rounds: usize) -> Result<Vec<VariantTime>> {
    let mut variants = device.variants(&samples[0]);
    variants.retain(|variant| variant.family != NO_CARVEOUT);
    let programs = variants.iter().map(|variant| device.preferring(variant).compile(samples.to_vec()));
    let programs: Vec<Program> = programs.collect::<Result<_>>()?;
    let mut seconds = vec![Vec::new(); programs.len()];
    for _ in 0..rounds {
        for (program, seconds) in programs.iter().zip(&mut seconds) {
            seconds.push(program.time(1)?.as_secs_f64());
        }
    }
    let times = variants.iter().zip(seconds).map(|(variant, mut seconds)| {
        seconds.sort_by(f64::total_cmp);
        let microseconds = 1e6 * seconds[rounds / 2] / samples.len() as f64;
        VariantTime { family: variant.family, variant: variant.name, microseconds }
    });
    Ok(times.collect())
}

impl Device {
    /// Tunes the ops that `run` compiles on the device that it is given. Devices opened later use the winners.
    pub fn tune(&self, rounds: usize, run: impl FnOnce(&Self) -> Result<()>) -> Result<Tuning> {
        let cuda: &Cuda = self.backend.as_cuda().context("only a GPU has kernel variants to tune")?;
        let (untuned, log) = (self.with_backend(cuda.untuned()), Rc::new(OpLog::default()));
        run(&Self { log: Some(log.clone()), ..untuned.clone() })?;
        let (mut shapes, mut winners) = (Vec::new(), BTreeMap::new());
        for (problem, by_rows) in log.0.take() {
            let first = shapes.len();
            for (rows, Uses { count, samples }) in by_rows {
                let times = time_variants(&untuned, &samples, rounds.max(1))?;
                shapes.push(TunedShape {
                    problem: problem.clone(),
                    rows,
                    uses: count,
                    chosen: times[0].clone(),
                    times,
                });
            }
            winners.insert(problem, choose(&mut shapes[first..]));
        }
        Ok(Tuning { device: self.name(), shapes, path: cuda.save_winners(winners)? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Times for the variants `a1`, `a2` and `b1`, of the families `a` and `b`.
    fn chosen(shapes: &[(usize, [f64; 3])]) -> Vec<&'static str> {
        let shape = |(rows, &(uses, times)): (usize, &(usize, [f64; 3]))| {
            let time = |(variant, microseconds): (&'static str, _)| VariantTime {
                family: &variant[..1],
                variant,
                microseconds,
            };
            let times: Vec<_> = ["a1", "a2", "b1"].into_iter().zip(times).map(time).collect();
            TunedShape { problem: String::new(), rows, uses, chosen: times[0].clone(), times }
        };
        let mut shapes: Vec<_> = shapes.iter().enumerate().map(shape).collect();
        choose(&mut shapes);
        shapes.iter().map(|shape| shape.chosen.variant).collect()
    }

    #[test]
    fn the_default_stays_unless_another_is_clearly_faster() {
        assert_eq!(chosen(&[(1, [100.0, 99.0, 99.0])]), ["a1"]);
        assert_eq!(chosen(&[(1, [100.0, 90.0, 95.0])]), ["a2"]);
    }

    #[test]
    fn one_family_serves_all_row_counts() {
        assert_eq!(chosen(&[(1, [10.0, 8.0, 2.0]), (1, [100.0, 120.0, 150.0])]), ["a2", "a1"]);
        assert_eq!(chosen(&[(20, [10.0, 8.0, 2.0]), (1, [100.0, 120.0, 150.0])]), ["b1", "b1"]);
    }
}
