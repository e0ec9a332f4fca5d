//! How far a job has come: a bar on a terminal, and a line now and then in a log.

use std::fmt;
use std::time::{Duration, Instant};

use anyhow::Result;
use indicatif::{HumanDuration, ProgressBar, ProgressStyle};

use super::answer::Answer;

/// Takes a line for whoever watches the job.
pub type Tell = fn(&str);

const LOG_INTERVAL: Duration = Duration::from_secs(30);
const LISTED_ERRORS: u64 = 10;

/// The rows of a shard, by what they have.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub results: u64,
    pub errors: u64,
    /// Zero for a stream, whose length is not known.
    pub left: u64,
}

impl fmt::Display for Tally {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} done, {} failed", self.results, self.errors)?;
        if self.left > 0 { write!(formatter, ", {} to run", self.left) } else { Ok(()) }
    }
}

pub struct Progress {
    pub tally: Tally,
    bar: ProgressBar,
    logged: Instant,
    new_errors: u64,
    tell: Tell,
}

impl Progress {
    pub fn new(tally: Tally, planned: Option<u64>, tell: Tell) -> Result<Self> {
        let style = ProgressStyle::with_template("{wide_bar} {msg}")?;
        let bar = planned.map_or_else(ProgressBar::hidden, ProgressBar::new).with_style(style);
        Ok(Self { tally, bar, logged: Instant::now(), new_errors: 0, tell })
    }

    pub fn count(&mut self, answer: &Answer) {
        self.tally.left = self.tally.left.saturating_sub(1);
        self.bar.inc(1);
        match &answer.result {
            Ok(_) => self.tally.results += 1,
            Err(failure) => {
                self.tally.errors += 1;
                self.new_errors += 1;
                if self.new_errors <= LISTED_ERRORS {
                    self.bar.suspend(|| (self.tell)(&format!("warning: {}: {}", answer.label, failure.message())));
                }
            }
        }
        if !self.bar.is_hidden() {
            self.bar.set_message(self.status());
        } else if self.logged.elapsed() >= LOG_INTERVAL {
            self.logged = Instant::now();
            (self.tell)(&self.status());
        }
    }

    /// The rate is that of the whole run, since rows finish in bursts.
    fn status(&self) -> String {
        let rate = self.bar.position() as f64 / self.bar.elapsed().as_secs_f64();
        let rows_left = self.bar.length().map(|length| length.saturating_sub(self.bar.position()));
        let time_left = rows_left.and_then(|rows| Duration::try_from_secs_f64(rows as f64 / rate).ok());
        let estimate = time_left.map(|time| format!(", {} left", HumanDuration(time))).unwrap_or_default();
        format!("{}; {rate:.2} rows a second{estimate}", self.tally)
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
