//! The results of many levels, as `eval` prints them.

use std::collections::BTreeSet;
use std::fmt;

use anyhow::Result;
use serde::Serialize;

use super::costs::{CostTally, Usage};
use super::{Costs, Pace, Proportion, write_first_few, write_measure};
use crate::engine::FinishReason;

/// All that a summary needs of one episode.
pub(super) struct Attempt {
    pub read_by_code: bool,
    pub saw_picture: bool,
    pub solved: bool,
    pub has_solution: bool,
    pub says_no_path: bool,
    pub prefix_credit: f64,
    pub verdict: Option<String>,
    pub finish_reason: FinishReason,
    pub usage: Usage,
}

/// A level that was not solved. It has a verdict and a finish reason, or else an error.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Failure {
    pub level: String,
    pub verdict: Option<String>,
    pub finish_reason: Option<FinishReason>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

/// What a folder holds besides the levels that were scored.
#[derive(Clone, Debug, Default, Serialize)]
pub struct LeftOut {
    /// Files that are not levels.
    pub skipped: Vec<String>,
    /// Those of them that may hold levels in a form that is not read.
    pub unread: Vec<String>,
    /// Levels that equal an earlier one.
    pub repeated: Vec<String>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Summary {
    pub solved: usize,
    pub count: usize,
    /// Levels that ended in an error. They count as not solved.
    pub errors: usize,
    /// Levels without a solution, and those of them that were answered with "no path".
    pub unsolvable: usize,
    pub no_path: usize,
    /// Levels that code read from a picture, and those whose own picture the model saw in place of tiles.
    pub pictures_read: usize,
    pub pictures_seen: usize,
    pub success_rate: f64,
    /// Wilson's, at 95%.
    pub success_interval: [f64; 2],
    pub prefix_credit: f64,
    #[serde(flatten)]
    pub costs: Option<Costs>,
    #[serde(flatten)]
    pub pace: Pace,
    pub failures: Vec<Failure>,
    #[serde(flatten)]
    pub left_out: LeftOut,
    pub warnings: BTreeSet<String>,
}

impl Summary {
    /// Each with its level's name.
    pub fn error_messages(&self) -> impl Iterator<Item = String> {
        self.failures.iter().filter_map(|failure| Some(format!("{}: {}", failure.level, failure.error.as_ref()?)))
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write_measure(out, "solved", Proportion::new(self.solved, self.count))?;
        if self.unsolvable > 0 {
            write_measure(out, "says no path", Proportion::new(self.no_path, self.unsolvable))?;
        }
        if self.pictures_read + self.pictures_seen > 0 {
            let Self { pictures_read: read, pictures_seen: seen, count, .. } = self;
            let tiles = count - self.errors - seen;
            write_measure(
                out,
                "pictures",
                format_args!("code read {read}; the model saw {seen}, and tiles for {tiles}"),
            )?;
        }
        write_measure(out, "prefix credit", format_args!("{:.1}%", 100.0 * self.prefix_credit))?;
        self.costs.iter().try_for_each(|costs| costs.fmt(out))?;
        self.pace.fmt(out)?;
        let verdict = |failure: &Failure| Some(format!("{}: {}", failure.level, failure.verdict.as_ref()?));
        write_first_few(out, "not solved", self.failures.iter().filter_map(verdict))?;
        write_first_few(out, "skipped", self.left_out.skipped.iter().cloned())?;
        write_first_few(out, "repeated", self.left_out.repeated.iter().cloned())?;
        write_first_few(out, "error", self.error_messages())
    }
}

#[derive(Default)]
pub(super) struct Tally {
    count: usize,
    unsolvable: usize,
    no_path: usize,
    pictures_read: usize,
    pictures_seen: usize,
    prefix_credit: f64,
    costs: CostTally,
    failures: Vec<Failure>,
}

impl Tally {
    pub fn add(&mut self, level: String, attempt: Result<Attempt>) {
        self.count += 1;
        match attempt {
            Ok(Attempt {
                read_by_code,
                saw_picture,
                solved,
                has_solution,
                says_no_path,
                prefix_credit,
                verdict,
                finish_reason,
                usage,
            }) => {
                self.pictures_read += usize::from(read_by_code);
                self.pictures_seen += usize::from(saw_picture);
                self.unsolvable += usize::from(!has_solution);
                self.no_path += usize::from(!has_solution && says_no_path);
                self.prefix_credit += prefix_credit;
                self.costs.add(&usage);
                if !solved {
                    self.failures.push(Failure { level, verdict, finish_reason: Some(finish_reason), error: None });
                }
            }
            Err(error) => {
                let error = Some(format!("{error:#}"));
                self.failures.push(Failure { level, verdict: None, finish_reason: None, error });
            }
        }
    }

    pub fn finish(self, pace: Pace, warnings: BTreeSet<String>, left_out: LeftOut) -> Summary {
        let Self { count, unsolvable, no_path, pictures_read, pictures_seen, prefix_credit, costs, failures } = self;
        let success = Proportion::new(count - failures.len(), count);
        Summary {
            solved: success.correct,
            count,
            errors: failures.iter().filter(|failure| failure.error.is_some()).count(),
            unsolvable,
            no_path,
            pictures_read,
            pictures_seen,
            success_rate: success.accuracy,
            success_interval: success.interval,
            prefix_credit: prefix_credit / count as f64,
            costs: costs.finish(),
            pace,
            failures,
            left_out,
            warnings,
        }
    }
}
