//! A set of levels, and a model's attempt at each of them.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Result, bail, ensure};

use super::summary::{Attempt, Tally};
use super::{Progress, Runner, Summary, item_seed};
use crate::engine::{Output, Platform, Work};
use crate::solver::{Overrides, Problem, Report};
use crate::tasks::{self, Family, Level, Split, says_no_path};

/// Levels with their names. Generated ones are made only as they are needed.
pub struct Levels {
    levels: Box<dyn ExactSizeIterator<Item = Result<(String, Level)>>>,
    /// Files in the folder that are not levels.
    pub skipped: Vec<String>,
    /// What is asked of each, in place of the model's own query.
    pub prompt: Option<String>,
}

impl Levels {
    pub fn read(path: &Path) -> Result<Self> {
        let tasks::Folder { levels, skipped } = tasks::read_some(path)?;
        Ok(Self { levels: Box::new(levels.into_iter().map(Ok)), skipped, prompt: None })
    }

    /// Test levels, which `specflow dataset` does not train on.
    pub fn generate(family: Family, seed: u64, count: usize) -> Result<Self> {
        ensure!(count > 0, "there must be at least one level");
        let generate = move |index| {
            let level = family.generate(seed, index as u64, |level| level.split() == Split::Test)?;
            Ok((format!("{} {index}", family.task), level))
        };
        generate(0)?;
        Ok(Self { levels: Box::new((0..count).map(generate)), skipped: Vec::new(), prompt: None })
    }

    pub fn count(&self) -> usize {
        self.levels.len()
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
            ensure!(problem.level.is_some(), "the prompt must ask for a solution, since only a plan can be judged");
            problem.settings.flow.seed = item_seed(overrides.flow.seed, &name);
            problem.warnings.iter().for_each(|warning| progress.warn(warning));
            warnings.extend(problem.warnings.iter().cloned());
            let work = Work::Episode(problem.request());
            run.submit((name, problem), Ok(work))?;
        }
        let pace = run.finish()?;
        Ok(tally.finish(pace, warnings))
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
