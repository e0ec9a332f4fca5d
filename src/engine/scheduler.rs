//! Continuous batching: which jobs share the next pass.
//!
//! Writing and drawing take turns, each until it runs out of work or of its quota. Jobs thus fall into step, and
//! decodes share their launches instead of trickling in between long flow steps.

use std::collections::VecDeque;
use std::time::Instant;

use anyhow::{Error, Result};

use super::draft::Draft;
use super::intake::Intake;
use super::job::{Crew, Job, Order, Phase};
use super::{Cost, Event, Limits, Ticket};
use crate::backend::Device;

/// The most passes in a turn while the other side has work.
const WRITING_QUOTA: usize = 256;
const DRAWING_QUOTA: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Side {
    Writing,
    Drawing,
}

impl Side {
    fn of(phase: Phase) -> Option<Self> {
        match phase {
            Phase::Compose | Phase::Reserve | Phase::Prefill | Phase::Decode => Some(Self::Writing),
            Phase::Commission | Phase::Encode | Phase::Step | Phase::View => Some(Self::Drawing),
            Phase::Upload | Phase::Finished => None,
        }
    }
}

pub(super) struct Scheduler {
    pub crew: Crew,
    pub device: Device,
    pub busy_seconds: Cost,
    limits: Limits,
    pub waiting: VecDeque<Order>,
    /// Oldest first.
    pub running: Vec<Job>,
    /// Those that have not been told yet, oldest first.
    pub events: Vec<(Ticket, Event)>,
    /// The jobs that have started since the device last held nothing of any.
    started: usize,
    side: Side,
    passes_in_turn: usize,
}

impl Scheduler {
    pub fn new(device: &Device, crew: Crew, limits: Limits) -> Self {
        Self {
            crew,
            device: device.clone(),
            busy_seconds: Cost::default(),
            limits,
            waiting: VecDeque::new(),
            running: Vec::new(),
            events: Vec::new(),
            started: 0,
            side: Side::Writing,
            passes_in_turn: 0,
        }
    }

    pub fn step(&mut self) -> Result<Vec<(Ticket, Event)>> {
        self.admit();
        self.pass(Phase::Upload, usize::MAX, |crew, jobs| Ok(vec![jobs[0].upload(crew.painter()?)?]))?;
        if self.take_turn() == Side::Writing {
            self.host_pass(Phase::Compose, Job::compose_all)?;
            self.reserve_pages();
            self.prefill()?;
            self.decode()?;
        } else {
            self.host_pass(Phase::Commission, Job::commission_all)?;
            self.encode()?;
            self.draw()?;
            self.view()?;
        }
        self.gather_events();
        let finished = self.running.extract_if(.., |job| job.phase == Phase::Finished);
        self.events.extend(finished.map(|job| (job.order.ticket, Event::Finished(job.into_output()))));
        Ok(std::mem::take(&mut self.events))
    }

    pub fn orders(&self) -> impl Iterator<Item = &Order> {
        self.running.iter().map(|job| &job.order).chain(&self.waiting)
    }

    /// Whether another job would add throughput. One that `draws` would not once the flow's passes are always full.
    pub fn has_room(&self, draws: bool) -> bool {
        let shares =
            self.orders().filter_map(|order| Some(self.crew.painter.as_ref()?.pass_share(order.prepared.drawn()?)));
        self.orders().count() < self.limits.max_num_seqs && !(draws && shares.sum::<f64>() >= 1.0)
    }

    /// A job that was deferred gets the device to itself, and none overtakes it.
    fn admit(&mut self) {
        let is_alone = |order: &Order| order.told.is_some();
        while self.running.len() < self.limits.max_num_seqs
            && let Some(order) = self.waiting.pop_front_if(|next| {
                self.running.first().is_none_or(|first| !is_alone(&first.order) && !is_alone(next))
            })
        {
            if is_alone(&order) {
                self.crew.release_buffers();
                self.started = 0;
            }
            self.started += 1;
            self.events.push((order.ticket, Event::Started));
            self.running.push(Job::new(order, &self.crew));
        }
    }

    fn gather_events(&mut self) {
        for job in &mut self.running {
            let ticket = job.order.ticket;
            self.events.extend(job.take_events().map(|event| (ticket, event)));
        }
    }

    fn take_turn(&mut self) -> Side {
        let (other, quota) =
            if self.side == Side::Writing { (Side::Drawing, WRITING_QUOTA) } else { (Side::Writing, DRAWING_QUOTA) };
        let has_work = |side| self.running.iter().any(|job| Side::of(job.phase) == Some(side));
        if has_work(other) && (self.passes_in_turn >= quota || !has_work(self.side)) {
            (self.side, self.passes_in_turn) = (other, 0);
        }
        self.passes_in_turn += 1;
        self.side
    }

    /// Oldest first, and none overtakes one that must wait. Jobs between two texts give up their cached trace to make
    /// room, youngest first, and prefill it again later. So the oldest always fits once those that write have finished.
    fn reserve_pages(&mut self) {
        for index in 0..self.running.len() {
            if self.running[index].phase != Phase::Reserve {
                continue;
            }
            if !self.limits.prefix_caching {
                self.running[index].drop_cache();
            }
            let mut victims = (0..self.running.len()).rev().filter(|&other| other != index);
            while !self.running[index].draft.as_mut().is_some_and(|draft| draft.reserve()) {
                let is_idle = |&other: &usize| !matches!(self.running[other].phase, Phase::Prefill | Phase::Decode);
                let Some(victim) = victims.find(is_idle) else { return };
                self.running[victim].drop_cache();
            }
            self.running[index].phase = Phase::Prefill;
        }
    }

    fn prefill(&mut self) -> Result<()> {
        let Limits { max_num_batched_tokens: budget, prefix_caching, .. } = self.limits;
        let waiting = self.running.iter().filter(|job| job.phase == Phase::Prefill).flat_map(|job| &job.draft);
        self.pass(Phase::Prefill, chunk_ends(waiting, budget).len(), |crew, jobs| {
            let (writer, ends) = (crew.writer()?, chunk_ends(jobs.iter().flat_map(|job| &job.draft), budget));
            let jobs = &mut jobs[..ends.len()];
            let flops =
                writer.prefill(&mut jobs.iter_mut().flat_map(|job| &mut job.draft).collect::<Vec<_>>(), &ends)?;
            jobs.iter()
                .flat_map(|job| &job.draft)
                .filter(|_| prefix_caching)
                .for_each(|draft| draft.sequence.publish());
            jobs.iter_mut().for_each(|job| job.follow_draft(writer));
            Ok(flops)
        })
    }

    fn decode(&mut self) -> Result<()> {
        let guesses = self.limits.num_speculative_tokens;
        self.pass(Phase::Decode, usize::MAX, |crew, jobs| {
            let writer = crew.writer()?;
            let flops =
                writer.decode(&mut jobs.iter_mut().flat_map(|job| &mut job.draft).collect::<Vec<_>>(), guesses)?;
            jobs.iter_mut().for_each(|job| job.follow_draft(writer));
            Ok(flops)
        })
    }

    fn encode(&mut self) -> Result<()> {
        self.pass(Phase::Encode, usize::MAX, |crew, jobs| {
            let flops =
                crew.painter()?.encode(&mut jobs.iter_mut().flat_map(|job| &mut job.canvas).collect::<Vec<_>>())?;
            jobs.iter_mut().for_each(|job| job.phase = Phase::Step);
            Ok(flops)
        })
    }

    /// Only the oldest jobs that fill one pass take a step. Taking turns with the rest would make all of them late.
    fn draw(&mut self) -> Result<()> {
        let stepping = self.running.iter().filter(|job| job.phase == Phase::Step);
        let drawings: Vec<_> = stepping.filter_map(|job| job.canvas.as_ref()?.drawing()).collect();
        let count = self.crew.painter.as_ref().map_or(0, |painter| painter.sampler.sharing(&drawings));
        self.pass(Phase::Step, count, |crew, jobs| {
            let flops =
                crew.painter()?.step(&mut jobs.iter_mut().flat_map(|job| &mut job.canvas).collect::<Vec<_>>())?;
            jobs[..flops.len()].iter_mut().for_each(|job| job.follow_step());
            Ok(flops)
        })
    }

    fn view(&mut self) -> Result<()> {
        self.pass(Phase::View, usize::MAX, |crew, jobs| {
            let (drawn, flops) =
                crew.painter()?.read(&jobs.iter().flat_map(|job| &job.canvas).collect::<Vec<_>>())?.into_iter().unzip();
            Job::follow_canvases(jobs, drawn, &crew.intake);
            Ok(flops)
        })
    }

    fn host_pass(&mut self, phase: Phase, work: fn(&mut [&mut Job], &Intake)) -> Result<()> {
        self.pass(phase, usize::MAX, |crew, jobs| {
            work(jobs, &crew.intake);
            Ok(vec![0.0; jobs.len()])
        })
    }

    /// Runs the oldest `count` jobs of a phase. `work` either fails and leaves its jobs fit for another try, or moves
    /// on one or more from the start, and returns the FLOPs of each of those.
    fn pass(
        &mut self,
        phase: Phase,
        count: usize,
        mut work: impl FnMut(&mut Crew, &mut [&mut Job]) -> Result<Vec<f64>>,
    ) -> Result<()> {
        let mut jobs: Vec<&mut Job> = self.running.iter_mut().filter(|job| job.phase == phase).take(count).collect();
        if jobs.is_empty() {
            return Ok(());
        }
        let (began, _range) = (Instant::now(), nvtx::range!("{phase:?}"));
        let (mut flops, mut failures) = (Vec::new(), Vec::new());
        // Halving a share that fails finds the job at fault, or a size that fits.
        let (mut share, mut has_released) = (jobs.len(), false);
        while flops.len() < jobs.len() {
            let rest = &mut jobs[flops.len()..];
            share = share.min(rest.len());
            match work(&mut self.crew, &mut rest[..share]) {
                Ok(done) => {
                    flops.extend(done);
                    has_released = false;
                }
                Err(error) => {
                    // A device that is lost fails every call from then on.
                    if self.device.synchronise().is_err() {
                        return Err(error);
                    }
                    self.crew.release_buffers();
                    if share == 1 && has_released {
                        failures.push((rest[0].order.ticket, error));
                        flops.push(0.0);
                        share = usize::MAX;
                    } else {
                        share = share.div_ceil(2);
                    }
                    has_released = true;
                }
            }
        }
        // These are queued without waiting for them, but their time must not be charged to the next phase.
        if matches!(phase, Phase::Encode | Phase::Step) && jobs.iter().any(|job| job.phase != phase) {
            self.device.synchronise()?;
        }
        let seconds = began.elapsed().as_secs_f64();
        if phase != Phase::Upload {
            phase.charge(&mut self.busy_seconds, seconds);
        }
        jobs.iter_mut().zip(flops).for_each(|(job, flops)| job.charge(phase, seconds, flops));
        failures.into_iter().rev().for_each(|(ticket, error)| self.fail_or_defer(ticket, error));
        Ok(())
    }

    /// For a job that could not run in a pass of its own. Canvases hold memory between passes, so the fault may still
    /// be another job's.
    fn fail_or_defer(&mut self, ticket: Ticket, error: Error) {
        let Some(index) = self.running.iter().position(|job| job.order.ticket == ticket) else { return };
        if self.started == 1 || self.running.iter().all(|job| job.canvas.is_none()) {
            return self.running[index].fail(error.context("the device cannot run this, even by itself"));
        }
        self.gather_events();
        self.events.push((ticket, Event::Deferred));
        self.waiting.push_front(self.running.remove(index).defer());
    }
}

/// Where the chunks end of as many prompts as share `budget` tokens.
fn chunk_ends<'a>(drafts: impl Iterator<Item = &'a Draft>, mut budget: usize) -> Vec<usize> {
    let end = |draft: &Draft| {
        let start = draft.sequence.keys().len();
        let end = (budget > 0).then(|| draft.text.assignment.prompt.chunk_end(start, budget))?;
        budget = budget.saturating_sub(end - start);
        Some(end)
    };
    drafts.map_while(end).collect()
}
