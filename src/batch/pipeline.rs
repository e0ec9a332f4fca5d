//! Rows in flight: read on one thread, prepared and finished on a pool, run by the engines, and recorded here.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Error, Result};
use crossbeam_channel::{Receiver, Sender, bounded, never, select_biased, unbounded};
use rayon::{ThreadPool, ThreadPoolBuilder};
use serde_json::Value;

use super::answer::{Answer, Failure};
use super::pictures::PictureHashes;
use super::prepare::{Finish, Preparer};
use super::row::{Label, Row};
use crate::engine::{EngineLost, GeneratedToken, Output, Service, Submission, Work};
use crate::panics::contained;
use crate::staging::is_out_of_space;

/// For each row that the engines can run, one more is made ready.
const ROWS_PER_PLACE: usize = 2;
/// How soon a stop or a timeout is noticed.
const TICK: Duration = Duration::from_millis(50);

pub struct Pipeline<'a> {
    pub service: &'a Service,
    pub preparer: Preparer,
    pub timeout: Duration,
    /// Once set, the rows that an engine has started finish and no other starts.
    pub stop: &'a AtomicBool,
}

enum Stage {
    Hashed(PictureHashes),
    Prepared(Result<(Work, Finish)>),
    Ran(Result<Output>, Vec<GeneratedToken>, Finish),
    Finished(Result<Value>),
}

struct Flight {
    label: Label,
    has_run: bool,
    /// Since when its files are being read or written.
    on_host: Option<Instant>,
    /// Set while the engines have it.
    submission: Option<Submission>,
}

impl Flight {
    fn has_started(&self) -> bool {
        self.has_run || self.submission.as_ref().is_some_and(Submission::has_started)
    }

    /// Neither the wait for a turn nor the passes of other rows count.
    fn time(&self) -> Duration {
        let on_host = self.on_host.map(|since| since.elapsed());
        self.submission.as_ref().map(Submission::busy_time).or(on_host).unwrap_or_default()
    }
}

impl Pipeline<'_> {
    /// Returns whether every row was answered. An error of `record` ends the run at once.
    pub fn run(
        self,
        rows: impl Iterator<Item = Result<Row>> + Send + 'static,
        mut record: impl FnMut(Answer) -> Result<()>,
    ) -> Result<bool> {
        let Self { service, preparer, timeout, stop } = self;
        let (preparer, (report, reports), mut rows) = (Arc::new(preparer), unbounded(), Some(read_ahead(rows)?));
        // The CPU backend computes on the global pool, where a slow disk must not hold it up.
        let pool = ThreadPoolBuilder::new().thread_name(|index| format!("rows {index}")).build()?;
        let mut flights = Flights { service, pool, report, by_line: BTreeMap::new(), fault: None };
        let (mut is_whole, no_rows) = (true, never());
        while rows.is_some() || !flights.by_line.is_empty() {
            let has_room = flights.by_line.len() < ROWS_PER_PLACE * service.places();
            select_biased! {
                recv(reports) -> report => {
                    let (line, stage) = report?;
                    flights.advance(line, stage).map(&mut record).transpose()?;
                }
                recv(rows.as_ref().filter(|_| has_room).unwrap_or(&no_rows)) -> row => match row {
                    Ok(Ok(row)) => flights.admit(row, preparer.clone()),
                    Ok(Err(error)) => flights.fault = Some(error),
                    Err(_) => rows = None,
                },
                default(TICK) => {}
            }
            if stop.load(Ordering::Relaxed) || flights.fault.is_some() {
                let unstarted = flights.by_line.extract_if(.., |_, flight| !flight.has_started()).count();
                is_whole &= rows.take().is_none() && unstarted == 0;
            }
            flights.overdue(timeout).into_iter().try_for_each(&mut record)?;
        }
        flights.fault.map_or(Ok(is_whole), Err)
    }
}

/// The thread is not joined: it may be waiting on a pipe.
fn read_ahead(mut rows: impl Iterator<Item = Result<Row>> + Send + 'static) -> Result<Receiver<Result<Row>>> {
    let (sender, receiver) = bounded(1);
    thread::Builder::new().name("input".into()).spawn(move || _ = rows.try_for_each(|row| sender.send(row).ok()))?;
    Ok(receiver)
}

struct Flights<'a> {
    service: &'a Service,
    pool: ThreadPool,
    report: Sender<(u64, Stage)>,
    by_line: BTreeMap<u64, Flight>,
    /// What ends the job through no fault of any row. The rows that it hits get no line, and so run again.
    fault: Option<Error>,
}

impl Flights<'_> {
    fn admit(&mut self, row: Row, preparer: Arc<Preparer>) {
        let line = row.label.line;
        self.by_line.insert(line, Flight { label: row.label.clone(), has_run: false, on_host: None, submission: None });
        let report = self.report.clone();
        self.spawn(line, Stage::Prepared, move || {
            _ = report.send((line, Stage::Hashed(PictureHashes::of(row.pictures(), &preparer.folders.pictures))));
            preparer.prepare(row)
        });
    }

    fn spawn<T: 'static>(
        &self,
        line: u64,
        stage: fn(Result<T>) -> Stage,
        task: impl FnOnce() -> Result<T> + Send + 'static,
    ) {
        let report = self.report.clone();
        self.pool.spawn(move || _ = report.send((line, stage(contained(task)))));
    }

    /// A row that has timed out or was dropped is no longer here, and its late reports are ignored.
    fn advance(&mut self, line: u64, stage: Stage) -> Option<Answer> {
        let flight = self.by_line.get_mut(&line)?;
        let result = match stage {
            Stage::Hashed(hashes) => {
                flight.label.picture_hashes = hashes;
                return None;
            }
            Stage::Prepared(Ok((work, finish))) => {
                let report = self.report.clone();
                let then = move |output, tokens| _ = report.send((line, Stage::Ran(output, tokens, finish)));
                flight.submission = Some(self.service.submit_then(work, then));
                return None;
            }
            Stage::Ran(Ok(output), tokens, finish) => {
                (flight.submission, flight.on_host, flight.has_run) = (None, Some(Instant::now()), true);
                self.spawn(line, Stage::Finished, move || finish(output, &tokens));
                return None;
            }
            Stage::Ran(Err(error), ..) if error.is::<EngineLost>() => return self.abandon(line, error),
            Stage::Ran(Err(error), ..) => Err(Failure::Failed(error)),
            Stage::Finished(Err(error)) if is_out_of_space(&error) => return self.abandon(line, error),
            Stage::Finished(result) => result.map_err(Failure::Failed),
            Stage::Prepared(Err(error)) => Err(Failure::Invalid(error)),
        };
        Some(Answer { label: self.by_line.remove(&line)?.label, result })
    }

    fn abandon(&mut self, line: u64, cause: Error) -> Option<Answer> {
        let label = self.by_line.remove(&line)?.label;
        self.fault.get_or_insert(cause.context(format!("stopped at {label}")));
        None
    }

    /// The oldest rows are timed even before an engine takes them, so that a read which hangs comes to an end.
    fn overdue(&mut self, timeout: Duration) -> Vec<Answer> {
        self.by_line
            .values_mut()
            .take(self.service.places())
            .for_each(|flight| _ = flight.on_host.get_or_insert_with(Instant::now));
        let late = self.by_line.extract_if(.., |_, flight| flight.time() >= timeout);
        let seconds = timeout.as_secs_f64();
        late.map(|(_, flight)| Answer { label: flight.label, result: Err(Failure::TimedOut { seconds }) }).collect()
    }
}
