//! Runs any number of items on the scheduler, a few at a time, and hands back their results in input order.

use std::collections::HashMap;
use std::time::Instant;

use anyhow::{Context, Result};
use crossbeam_channel::{Receiver, Sender, unbounded};

use super::Pace;
use crate::engine::{EngineLost, Request, Service, Submission};

/// Items that hold a picture, for each place in the engines: one runs, and one is ready to follow it.
const UNFINISHED_PER_PLACE: usize = 2;
/// Verdicts are small, so many may wait behind one long episode before the engines run dry.
const UNCOLLECTED_PER_PLACE: usize = 256;

type NumberedOutput<R> = (usize, Result<<R as Request>::Output>);

/// Its methods fail only if an engine is lost. Dropping it cancels what is left.
pub struct Run<'a, R: Request, Item, Verdict> {
    service: &'a Service,
    judge: Box<dyn FnMut(Item, Result<R::Output>) -> Verdict + 'a>,
    collect: Box<dyn FnMut(Verdict) + 'a>,
    outputs: (Sender<NumberedOutput<R>>, Receiver<NumberedOutput<R>>),
    unfinished: HashMap<usize, (Item, Option<Submission>)>,
    judged: HashMap<usize, Verdict>,
    submitted: usize,
    collected: usize,
    /// Those that ended without an error.
    completed: usize,
    began: Instant,
}

impl<'a, R: Request, Item, Verdict> Run<'a, R, Item, Verdict> {
    /// `judge` shrinks each output as soon as it is there. `collect` then gets the verdicts in the order of submission.
    pub fn new(
        service: &'a Service,
        judge: impl FnMut(Item, Result<R::Output>) -> Verdict + 'a,
        collect: impl FnMut(Verdict) + 'a,
    ) -> Self {
        Self {
            service,
            judge: Box::new(judge),
            collect: Box::new(collect),
            outputs: unbounded(),
            unfinished: HashMap::new(),
            judged: HashMap::new(),
            submitted: 0,
            collected: 0,
            completed: 0,
            began: Instant::now(),
        }
    }

    /// Returns when there is room for another. Work that could not be made is judged like work that failed.
    pub fn submit(&mut self, item: Item, work: Result<R>) -> Result<()> {
        let (number, sender) = (self.submitted, self.outputs.0.clone());
        let submission = work
            .map(|work| self.service.submit_then(work, move |output, _| _ = sender.send((number, output))))
            .map_err(|error| _ = self.outputs.0.send((number, Err(error))));
        self.unfinished.insert(number, (item, submission.ok()));
        self.submitted += 1;
        while self.unfinished.len() >= UNFINISHED_PER_PLACE * self.service.places()
            || self.submitted - self.collected >= UNCOLLECTED_PER_PLACE * self.service.places()
        {
            self.receive()?;
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<Pace> {
        while !self.unfinished.is_empty() {
            self.receive()?;
        }
        let (max_num_seqs, wall_seconds) = (self.service.limits().max_num_seqs, self.began.elapsed().as_secs_f64());
        Ok(Pace {
            platform: self.service.platform(),
            wall_seconds,
            episodes_per_second: self.completed as f64 / wall_seconds,
            max_num_seqs,
            shared_passes: max_num_seqs > 1 && self.submitted > 1,
        })
    }

    fn receive(&mut self) -> Result<()> {
        let (number, output) = self.outputs.1.recv()?;
        if output.as_ref().is_err_and(|error| error.is::<EngineLost>()) {
            return output.map(drop).with_context(|| format!("stopped after {} items", self.collected));
        }
        let (item, _) = self.unfinished.remove(&number).context("an item finished twice")?;
        self.completed += usize::from(output.is_ok());
        self.judged.insert(number, (self.judge)(item, output));
        while let Some(verdict) = self.judged.remove(&self.collected) {
            (self.collect)(verdict);
            self.collected += 1;
        }
        Ok(())
    }
}
