//! Measuring a model: on levels, on question-answering benchmarks, and across settings. See `docs/evaluation.md`.

pub mod benchmark;
mod costs;
mod failed;
mod levels;
mod proportion;
mod run;
mod summary;
#[cfg(feature = "plots")]
pub mod sweep;

use std::fmt;

pub use costs::{Costs, HopKvBytes, Pace};
pub use failed::FailedLevels;
pub use levels::Levels;
pub use proportion::Proportion;
pub use run::Run;
pub use summary::{Failure, LeftOut, Summary};

/// Hears how an evaluation is going. `()` is one that does not listen.
pub trait Progress {
    /// The same warning may come many times.
    fn warn(&self, _warning: &str) {}
    fn item_finished(&self, _succeeded: bool) {}
}

impl Progress for () {}

/// From the item's name, so that its place in a run does not matter.
pub fn item_seed(seed: u64, name: &str) -> u64 {
    crate::digest::Digest::of(name).seed(seed)
}

/// One line of a result as text.
fn write_measure(out: &mut fmt::Formatter, label: &str, value: impl fmt::Display) -> fmt::Result {
    writeln!(out, "{label:<14} {value}")
}

/// The first few of a list that the JSON has in full.
fn write_first_few(out: &mut fmt::Formatter, label: &str, mut lines: impl Iterator<Item = String>) -> fmt::Result {
    const LISTED: usize = 10;
    lines.by_ref().take(LISTED).try_for_each(|line| write_measure(out, label, line))?;
    match lines.count() {
        0 => Ok(()),
        more => write_measure(out, "", format_args!("and {more} more, which --json lists")),
    }
}
