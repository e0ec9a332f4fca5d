//! `specflow eval`.

use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use std::fmt::Display;
use std::num::NonZeroU32;
use std::path::PathBuf;

use crate::engine::Model;
use crate::engine::Service;
use crate::evaluation::benchmark::{BenchmarkFlags, Source, question_settings};
use crate::evaluation::{FailedLevels, Levels, Progress};
use crate::solver::Overrides;
use crate::tasks::{Family, Size, Task};
use anyhow::{Context, Result, bail};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;

use super::model::{ModelArguments, ServiceArguments};
use super::{print_json, print_piece, printable, tell};

#[derive(clap::Args)]
#[command(mut_arg("max_num_seqs", one_at_a_time))]
pub struct Arguments {
    /// A folder or a file of levels
    #[arg(conflicts_with_all = ["task", "size", "count", "unsolvable"])]
    levels: Option<PathBuf>,
    /// Generate levels of this task
    #[arg(long, ignore_case = true)]
    task: Option<Task>,
    /// The side of a generated level, or its rows and columns: 2x20
    #[arg(long, default_value = "8")]
    size: Size,
    /// The share of generated mazes and lakes that have no solution
    #[arg(long, value_name = "SHARE", default_value_t = 0.0, conflicts_with_all = ["benchmark", "data", "images", "limit"])]
    unsolvable: f64,
    /// Ask for each level's solution in these words
    #[arg(long)]
    prompt: Option<String>,
    /// How many levels to generate
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    count: u32,
    /// Keep each level that the model gets wrong in DIR/levels, and its film strip in DIR/film-strips
    #[arg(long, value_name = "DIR", conflicts_with_all = ["benchmark", "data"])]
    out: Option<PathBuf>,
    #[command(flatten)]
    benchmark: BenchmarkFlags,
    /// The most pixels of a picture that the controller sees, with hops or without [default: the model's view_area]
    #[arg(long, value_name = "PIXELS", requires = "data", conflicts_with_all = LEVEL_FLAGS)]
    view_area: Option<NonZeroU32>,
    /// Exit 1 if the success rate or the accuracy is below this, from 0 to 1
    #[arg(long, value_name = "SHARE", default_value_t = 0.0, value_parser = share)]
    min_score: f64,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelArguments,
    #[command(flatten)]
    overrides: Overrides,
    #[command(flatten)]
    service: ServiceArguments,
}

const LEVEL_FLAGS: [&str; 6] = ["levels", "task", "size", "count", "unsolvable", "prompt"];

fn share(text: &str) -> Result<f64> {
    text.parse().ok().filter(|share| (0.0..=1.0).contains(share)).context("it must be from 0 to 1, such as 0.9")
}

pub fn one_at_a_time(max_num_seqs: clap::Arg) -> clap::Arg {
    max_num_seqs.default_value("1").help("The most episodes at once on a device; more is faster, but inflates latency")
}

/// Whether every item was read, and ran without an error, and the score is high enough.
pub fn run(arguments: &Arguments) -> Result<bool> {
    match arguments.benchmark.source(arguments.overrides.flow.seed) {
        Some(source) => arguments.run_benchmark(&source),
        None => arguments.run_levels(),
    }
}

impl Arguments {
    fn run_levels(&self) -> Result<bool> {
        let mut levels = match &self.levels {
            Some(path) => Levels::read(path, self.overrides.ends)?,
            None => {
                let task =
                    self.task.context("give a folder of levels, --task to generate them, or questions as --data")?;
                let family = Family { unsolvable: self.unsolvable, ..Family::new(task, self.size) };
                Levels::generate(family, self.overrides.flow.seed, self.count as usize)?
            }
        };
        levels.prompt.clone_from(&self.prompt);
        let model = self.model.open(self.overrides.mode)?;
        self.overrides.apply(model.manifest.settings())?;
        levels.failed = self.out.as_deref().map(FailedLevels::new).transpose()?;
        let (service, count) = (self.start(&model)?, levels.count());
        let summary = levels.evaluate(&service, &self.overrides, &Bar::new(count, "solved")?)?;
        let (ran, unread) = (self.report(&summary, summary.count, summary.error_messages())?, &summary.left_out.unread);
        if let Some(first) = unread.first() {
            let (count, first) = (unread.len(), printable(first));
            tell(format_args!(
                "warning: the score leaves out files that are not read as levels ({count}), such as {first}"
            ));
        }
        Ok(self.passes(summary.success_rate) && ran && unread.is_empty())
    }

    fn run_benchmark(&self, source: &Source) -> Result<bool> {
        let mut model = self.model.open(self.overrides.mode)?;
        model.manifest.view_area = self.view_area.map(NonZeroU32::get).or(model.manifest.view_area);
        question_settings(&model, &self.overrides)?;
        let count = source.check()?;
        let results = source.evaluate(&self.start(&model)?, &self.overrides, &Bar::new(count, "right")?)?;
        let ran = self.report(&results, count, results.error_messages())?;
        Ok(self.passes(results.scores.overall.proportion.accuracy) && ran)
    }

    fn passes(&self, score: f64) -> bool {
        let passes = score >= self.min_score;
        if !passes {
            tell(format_args!("the score {score:.4} is below --min-score {}", self.min_score));
        }
        passes
    }

    fn start(&self, model: &Model) -> Result<Service> {
        let (devices, limits) = self.service.choose()?;
        Service::start(&devices, model, limits)
    }

    /// A run with nothing but errors has measured nothing, and must not pass for a score of zero.
    fn report(
        &self,
        result: &(impl Serialize + Display),
        count: usize,
        mut errors: impl Iterator<Item = String>,
    ) -> Result<bool> {
        let first = errors.next().map(|first| printable(&first));
        match first.as_ref().map(|first| (first, 1 + errors.count())) {
            Some((first, failed)) if failed == count => bail!("every item ended in an error, such as {first}"),
            Some((first, failed)) => {
                tell(format_args!("warning: {failed} of {count} ended in an error, such as {first}"))
            }
            None => {}
        }
        if self.json { print_json(result) } else { print_piece(printable(&result.to_string())) }?;
        Ok(first.is_none())
    }
}

/// A progress bar that gives each warning once.
pub struct Bar {
    bar: ProgressBar,
    succeeded: Cell<usize>,
    warned: RefCell<HashSet<String>>,
}

impl Bar {
    pub fn new(count: usize, success: &str) -> Result<Self> {
        let style =
            ProgressStyle::with_template(&format!("{{wide_bar}} {{pos}}/{{len}}, {{msg}} {success}, {{eta}} left"))?;
        let bar =
            ProgressBar::new(count as u64).with_style(style).with_message("0").with_finish(ProgressFinish::AndClear);
        Ok(Self { bar, succeeded: Cell::default(), warned: RefCell::default() })
    }
}

impl Progress for Bar {
    fn warn(&self, warning: &str) {
        if self.warned.borrow_mut().insert(warning.into()) {
            self.bar.suspend(|| super::warn([&warning.into()]));
        }
    }

    fn item_finished(&self, succeeded: bool) {
        self.succeeded.update(|count| count + usize::from(succeeded));
        self.bar.set_message(self.succeeded.get().to_string());
        self.bar.inc(1);
    }
}
