//! What a sweep's settings are measured on: generated levels, a folder of them, or a benchmark.

use anyhow::Result;
use clap::ValueEnum;
use itertools::{Itertools, iproduct};
use serde::Serialize;

use super::Axes;
use crate::engine::Service;
use crate::evaluation::benchmark::{Results, Source};
use crate::evaluation::levels::{Case, read_cases};
use crate::evaluation::{Costs, LeftOut, Levels, Pace, Progress, Proportion, Summary};
use crate::solver::Overrides;
use crate::tasks::{Ends, Family};

/// The items of one row.
pub(super) struct Subject {
    /// A task's name, or a benchmark's.
    pub task: String,
    /// The levels' longer side.
    pub size: Option<usize>,
    pub count: usize,
    items: Items,
}

enum Items {
    Generated(Family),
    Read(Vec<Case>, LeftOut),
    Questions(Source),
}

impl Subject {
    /// By task, and then by rising size.
    pub fn all(axes: &Axes) -> Result<Vec<Self>> {
        if let Some(source) = axes.benchmark.source(axes.seed) {
            let task = source.benchmark.to_possible_value().map(|value| value.get_name().into()).unwrap_or_default();
            return Ok(vec![Self { task, size: None, count: source.check()?, items: Items::Questions(source) }]);
        }
        if let Some(path) = &axes.levels {
            let (cases, left_out) = read_cases(path, Ends::default())?;
            let kind = |Case { level, .. }: &Case| (level.task(), level.rows().max(level.cols()));
            let subject = |((task, size), cases): ((_, _), Vec<_>)| Self {
                task: format!("{task}"),
                size: Some(size),
                count: cases.len(),
                items: Items::Read(cases, left_out.clone()),
            };
            let groups = cases.into_iter().into_group_map_by(kind);
            return Ok(groups.into_iter().sorted_by_key(|group| group.0).map(subject).collect());
        }
        let (count, sizes) = (axes.count as usize, axes.size.iter().sorted().dedup());
        let generated = iproduct!(axes.task.iter().unique(), sizes).map(|(&task, &size)| {
            let family = Family::new(task, size);
            Levels::generate(family, axes.seed, count)?;
            Ok(Self { task: task.to_string(), size: Some(size), count, items: Items::Generated(family) })
        });
        generated.collect()
    }

    pub fn measure(
        &self,
        service: &Service,
        overrides: &Overrides,
        prompt: Option<&String>,
        progress: &dyn Progress,
    ) -> Result<Measured> {
        let mut levels = match &self.items {
            Items::Generated(family) => Levels::generate(*family, overrides.flow.seed, self.count)?,
            Items::Read(cases, left_out) => Levels::of(cases.clone(), left_out.clone()),
            Items::Questions(source) => return source.evaluate(service, overrides, progress).map(Measured::Benchmark),
        };
        levels.prompt = prompt.cloned();
        levels.evaluate(service, overrides, progress).map(Measured::Levels)
    }
}

/// What `eval` would print.
#[derive(Clone, Debug, Serialize)]
#[serde(untagged)]
pub enum Measured {
    Levels(Summary),
    Benchmark(Results),
}

impl Measured {
    pub fn successes(&self) -> Proportion {
        match self {
            Self::Levels(summary) => Proportion::new(summary.solved, summary.count),
            Self::Benchmark(results) => results.scores.overall.proportion,
        }
    }

    pub fn costs(&self) -> Option<&Costs> {
        let (Self::Levels(Summary { costs, .. }) | Self::Benchmark(Results { costs, .. })) = self;
        costs.as_ref()
    }

    pub fn pace(&self) -> &Pace {
        let (Self::Levels(Summary { pace, .. }) | Self::Benchmark(Results { pace, .. })) = self;
        pace
    }

    pub fn error_messages(&self) -> Vec<String> {
        match self {
            Self::Levels(summary) => summary.error_messages().collect(),
            Self::Benchmark(results) => results.error_messages().collect(),
        }
    }

    /// Files that may hold levels which the score leaves out.
    pub fn unread(&self) -> &[String] {
        if let Self::Levels(summary) = self { &summary.left_out.unread } else { &[] }
    }
}
