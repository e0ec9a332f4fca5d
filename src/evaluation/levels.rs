//! A set of levels, and a model's attempt at each of them.

use std::collections::{BTreeSet, HashSet};
use std::path::Path;

use anyhow::{Result, bail, ensure};

use super::summary::{Attempt, LeftOut, Tally};
use super::{Progress, Runner, Summary, item_seed};
use crate::engine::{Output, Platform, Work};
use crate::solver::{Overrides, Problem, Report};
use crate::tasks::{self, Family, Level, Split, says_no_path};

/// After this many repeats in a row, a family is taken to have no more levels.
const MAX_REPEATS: usize = 1000;

/// Levels with their names. Generated ones are made only as they are needed.
///
/// No level comes twice, since a repeat would narrow a score's interval without adding to its evidence.
pub struct Levels {
    levels: Box<dyn Iterator<Item = Result<(String, Level)>>>,
    count: usize,
    left_out: LeftOut,
    /// What is asked of each, in place of the model's own query.
    pub prompt: Option<String>,
}

impl Levels {
    pub fn read(path: &Path) -> Result<Self> {
        let (tasks::Folder { levels, skipped, unread }, mut seen) = (tasks::read_some(path)?, HashSet::new());
        let (levels, repeats): (Vec<_>, Vec<_>) =
            levels.into_iter().partition(|(_, level)| seen.insert(level.digest()));
        let left_out = LeftOut { skipped, unread, repeated: repeats.into_iter().map(|(name, _)| name).collect() };
        Ok(Self { count: levels.len(), levels: Box::new(levels.into_iter().map(Ok)), left_out, prompt: None })
    }

    /// Test levels, which `specflow dataset` does not train on.
    pub fn generate(family: Family, seed: u64, count: usize) -> Result<Self> {
        ensure!(count > 0, "there must be at least one level");
        let generate = move |index| {
            let level = family.generate(seed, index, |level| level.split() == Split::Test)?;
            Ok((format!("{} {index}", family.task), level))
        };
        generate(0)?;
        let (mut drawn, mut seen) = ((0..).map(generate), HashSet::new());
        let mut is_new = move |level: &Result<(String, Level)>| {
            level.as_ref().map_or(true, |(_, level)| seen.insert(level.digest()))
        };
        let levels = std::iter::from_fn(move || drawn.by_ref().take(MAX_REPEATS).find(&mut is_new)).take(count);
        Ok(Self { levels: Box::new(levels), count, left_out: LeftOut::default(), prompt: None })
    }

    /// A small family may have fewer.
    pub fn count(&self) -> usize {
        self.count
    }

    pub fn evaluate(self, runner: &Runner, overrides: &Overrides, progress: &dyn Progress) -> Result<Summary> {
        let (mut tally, mut warnings) = (Tally::default(), BTreeSet::new());
        let judge = |(name, problem), output| {
            let attempt = judge(&problem, output);
            progress.item_finished(attempt.as_ref().is_ok_and(|attempt| attempt.solved));
            (name, attempt)
        };
        let mut run = runner.begin(judge, |(name, attempt)| tally.add(name, attempt));
        for level in self.levels {
            let (name, level) = level?;
            let mut problem = Problem::level(level, self.prompt.as_deref(), &runner.model().manifest, overrides)?;
            ensure!(problem.level.is_some(), "only a plan can be judged, and not the answer to a question");
            problem.settings.flow.seed = item_seed(overrides.flow.seed, &name);
            problem.warnings.iter().for_each(|warning| progress.warn(warning));
            warnings.extend(problem.warnings.iter().cloned());
            let work = Work::Episode(problem.request());
            run.submit((name, problem), Ok(work))?;
        }
        let pace = run.finish()?;
        let mut summary = tally.finish(pace, warnings, self.left_out);
        if summary.count < self.count {
            let warning =
                format!("only {} distinct test levels of this kind were found, not {}", summary.count, self.count);
            progress.warn(&warning);
            summary.warnings.insert(warning);
        }
        Ok(summary)
    }
}

fn judge(problem: &Problem, output: Result<Output>) -> Result<Attempt> {
    let Output::Episode(outcome) = output? else { bail!("not an episode's output") };
    // The summary names the device once.
    let report = Report::new(problem, &outcome, Platform::default());
    Ok(Attempt {
        solved: report.succeeded(),
        has_solution: report.succeeded() || problem.level.as_ref().is_some_and(Level::has_solution),
        says_no_path: report.answer.as_deref().is_some_and(says_no_path),
        prefix_credit: report.prefix_credit.unwrap_or(0.0),
        verdict: report.verdict,
        finish_reason: report.finish_reason,
        usage: (&outcome).into(),
    })
}
