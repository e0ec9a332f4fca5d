//! A set of levels, and a model's attempt at each of them.

use std::collections::{BTreeSet, HashSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::summary::{Attempt, LeftOut, Tally};
use super::{FailedLevels, Progress, Run, Summary, item_seed};
use crate::engine::Service;
use crate::engine::{EpisodeOutput, EpisodeRequest, Manifest, Platform};
use crate::picture;
use crate::solver::{Overrides, Problem, Report, View};
use crate::tasks::{self, Ends, Family, Level, Split, says_no_path};

/// After this many repeats in a row, a family is taken to have no more levels.
const MAX_REPEATS: usize = 1000;

#[derive(Clone)]
pub(super) struct Case {
    name: String,
    pub level: Level,
    picture: Option<PathBuf>,
}

impl Case {
    /// The outer error is one of the settings, and so of every level. The inner one is this picture's alone.
    fn pose(&self, prompt: Option<&str>, manifest: &Manifest, overrides: &Overrides) -> Result<Result<Problem>> {
        let level = self.level.clone();
        let Some(path) = &self.picture else { return Problem::level(level, prompt, manifest, overrides).map(Ok) };
        Ok(picture::open(path).and_then(|picture| Problem::known_picture(level, picture, prompt, manifest, overrides)))
    }
}

/// The distinct levels of a folder or a file.
pub(super) fn read_cases(path: &Path, ends: Ends) -> Result<(Vec<Case>, LeftOut)> {
    let tasks::Folder { levels, mut pictures, skipped, unread } = tasks::read_some(path, ends)?;
    let mut seen = HashSet::new();
    let (levels, repeats): (Vec<_>, Vec<_>) = levels.into_iter().partition(|(_, level)| seen.insert(level.digest()));
    let cases = levels.into_iter().map(|(name, level)| Case { picture: pictures.remove(&name), name, level }).collect();
    Ok((cases, LeftOut { skipped, unread, repeated: repeats.into_iter().map(|(name, _)| name).collect() }))
}

/// Levels with their names. Generated ones are made only as they are needed.
///
/// No level comes twice, since a repeat would narrow a score's interval without adding to its evidence.
pub struct Levels {
    levels: Box<dyn Iterator<Item = Result<Case>>>,
    count: usize,
    left_out: LeftOut,
    /// What is asked of each, in place of the model's own query.
    pub prompt: Option<String>,
    /// Where to keep those that the model gets wrong.
    pub failed: Option<FailedLevels>,
}

impl Levels {
    pub fn read(path: &Path, ends: Ends) -> Result<Self> {
        read_cases(path, ends).map(|(cases, left_out)| Self::of(cases, left_out))
    }

    pub(super) fn of(cases: Vec<Case>, left_out: LeftOut) -> Self {
        Self { count: cases.len(), levels: Box::new(cases.into_iter().map(Ok)), left_out, prompt: None, failed: None }
    }

    /// Test levels, which `specflow dataset` does not train on.
    pub fn generate(family: Family, seed: u64, count: usize) -> Result<Self> {
        ensure!(count > 0, "there must be at least one level");
        let generate = move |index| {
            let level = family.generate(seed, index, |level| level.split() == Split::Test)?;
            Ok(Case { name: format!("{} {index}", family.task), level, picture: None })
        };
        generate(0)?;
        let (mut drawn, mut seen) = ((0..).map(generate), HashSet::new());
        let mut is_new = move |case: &Result<Case>| case.as_ref().map_or(true, |case| seen.insert(case.level.digest()));
        let levels = std::iter::from_fn(move || drawn.by_ref().take(MAX_REPEATS).find(&mut is_new)).take(count);
        Ok(Self { levels: Box::new(levels), count, left_out: LeftOut::default(), prompt: None, failed: None })
    }

    /// A small family may have fewer.
    pub fn count(&self) -> usize {
        self.count
    }

    pub fn evaluate(self, service: &Service, overrides: &Overrides, progress: &dyn Progress) -> Result<Summary> {
        ensure!(!overrides.question, "only a plan can be judged, and not the answer to a question");
        let (mut tally, mut warnings, mut kept) = (Tally::default(), BTreeSet::new(), Ok(()));
        let judge = |(number, case, problem): (usize, Case, Option<Problem>), outcome: Result<EpisodeOutput>| {
            let attempt = problem.zip(outcome.as_ref().ok()).map(|(problem, outcome)| judge(&problem, outcome));
            progress.item_finished(attempt.as_ref().is_some_and(|attempt| attempt.solved));
            let is_right = attempt.as_ref().is_some_and(|it| it.solved || it.says_no_path && !it.has_solution);
            if let Some(failed) = self.failed.as_ref().filter(|_| !is_right && kept.is_ok()) {
                kept = failed.keep(number, &case.name, &case.level, outcome.as_ref().ok());
            }
            (case.name, outcome.and_then(|_| attempt.context("the level was not posed")))
        };
        let mut run = Run::new(service, judge, |(name, attempt)| tally.add(name, attempt));
        for (number, case) in self.levels.enumerate() {
            let case = case?;
            let mut problem = match case.pose(self.prompt.as_deref(), &service.model().manifest, overrides)? {
                Ok(problem) => problem,
                Err(error) => {
                    run.submit((number, case, None), Err(error))?;
                    continue;
                }
            };
            problem.settings.flow.seed = item_seed(overrides.flow.seed, &case.name);
            problem.warnings.iter().for_each(|warning| progress.warn(warning));
            warnings.extend(problem.warnings.iter().cloned());
            let work = EpisodeRequest { record_pictures: self.failed.is_some(), ..problem.request() };
            run.submit((number, case, Some(problem)), Ok(work))?;
        }
        let pace = run.finish()?;
        kept?;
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

fn judge(problem: &Problem, outcome: &EpisodeOutput) -> Attempt {
    // The summary names the device once.
    let report = Report::new(problem, outcome, Platform::default());
    Attempt {
        read_by_code: report.reading.as_ref().is_some_and(|reading| reading.read_by_code),
        saw_picture: report.reading.as_ref().is_some_and(|reading| reading.model_saw == View::Picture),
        solved: report.succeeded(),
        has_solution: report.succeeded() || problem.level.as_ref().is_some_and(Level::has_solution),
        says_no_path: report.answer.as_deref().is_some_and(says_no_path),
        prefix_credit: report.prefix_credit.unwrap_or(0.0),
        verdict: report.verdict,
        finish_reason: report.finish_reason,
        usage: outcome.into(),
    }
}
