//! Continuous batching: which jobs share the next pass.
//!
//! The controller and the flow take turns, each until it runs out of work or of its quota. Jobs thus fall into step, and
//! decodes share their launches instead of trickling in between long flow steps.

use std::collections::VecDeque;
use std::time::Instant;

use anyhow::{Context, Error, Result};

use super::adapters::{Network, Turns};
use super::decode_state::DecodeState;
use super::flow_runner::FlowState;
use super::job::{Job, Phase, QueuedRequest};
use super::model_runner::ModelRunner;
use super::preprocessor::Preprocessor;
use super::{Cost, Event, Limits, RequestId};
use crate::backend::Device;

/// The most passes in a turn while the other network has work.
const CONTROLLER_QUOTA: usize = 256;
const FLOW_QUOTA: usize = 16;

impl Network {
    fn of(phase: Phase) -> Option<Self> {
        match phase {
            Phase::TokenisePrompt | Phase::Reserve | Phase::Prefill | Phase::Decode => Some(Self::Controller),
            Phase::TokeniseConditions | Phase::Encode | Phase::Step | Phase::View => Some(Self::Flow),
            Phase::Upload | Phase::Finished => None,
        }
    }
}

pub(super) struct Scheduler {
    pub runner: ModelRunner,
    pub device: Device,
    pub busy_seconds: Cost,
    limits: Limits,
    pub turns: Turns,
    pub waiting: VecDeque<QueuedRequest>,
    /// The running jobs, oldest first.
    pub running: Vec<Job>,
    /// The events that the next step will return, oldest first.
    pub events: Vec<(RequestId, Event)>,
    /// The jobs that have started since the device last held nothing of any.
    started: usize,
    network: Network,
    passes_in_turn: usize,
}

impl Scheduler {
    pub fn new(device: &Device, runner: ModelRunner, limits: Limits) -> Self {
        Self {
            runner,
            device: device.clone(),
            busy_seconds: Cost::default(),
            limits,
            turns: Turns::new(),
            waiting: VecDeque::new(),
            running: Vec::new(),
            events: Vec::new(),
            started: 0,
            network: Network::Controller,
            passes_in_turn: 0,
        }
    }

    pub fn step(&mut self) -> Result<Vec<(RequestId, Event)>> {
        self.admit()?;
        self.pass(Phase::Upload, usize::MAX, |runner, jobs| Ok(vec![jobs[0].upload(runner.flow_runner()?)?]))?;
        if self.take_turn() == Network::Controller {
            self.host_pass(Phase::TokenisePrompt, Job::tokenise_prompts)?;
            self.reserve_pages();
            self.prefill()?;
            self.decode()?;
        } else {
            self.host_pass(Phase::TokeniseConditions, Job::tokenise_conditions)?;
            self.encode()?;
            self.draw()?;
            self.view()?;
        }
        self.gather_events();
        let finished = self.running.extract_if(.., |job| job.phase == Phase::Finished);
        self.events.extend(finished.map(|job| (job.request.id, Event::Finished(job.into_output()))));
        Ok(std::mem::take(&mut self.events))
    }

    pub fn requests(&self) -> impl Iterator<Item = &QueuedRequest> {
        self.running.iter().map(|job| &job.request).chain(&self.waiting)
    }

    /// Whether another job would add throughput. One that `draws` would not once the flow's passes are always full.
    pub fn has_room(&self, draws: bool) -> bool {
        let shares = self
            .requests()
            .filter_map(|request| Some(self.runner.flow_runner.as_ref()?.pass_share(request.prepared.inputs.drawn()?)));
        self.requests().count() < self.limits.max_num_seqs && !(draws && shares.sum::<f64>() >= 1.0)
    }

    /// A job that was preempted gets the device to itself, and none overtakes it.
    fn next_to_admit(&self) -> Option<usize> {
        let is_alone = |request: &QueuedRequest| request.events_sent.is_some();
        if self.running.len() >= self.limits.max_num_seqs
            || self.running.first().is_some_and(|job| is_alone(&job.request))
        {
            return None;
        }
        if is_alone(self.waiting.front()?) {
            return self.running.is_empty().then_some(0);
        }
        let under_way = self.running.iter().map(|job| job.request.prepared.needs);
        self.turns.choose(under_way, self.waiting.iter().map(|request| (request.prepared.needs, true)))
    }

    fn admit(&mut self) -> Result<()> {
        while let Some(request) = self.next_to_admit().and_then(|place| self.waiting.remove(place)) {
            if request.events_sent.is_some() {
                self.runner.release_buffers();
                self.started = 0;
            }
            self.started += 1;
            let (id, runner, device) = (request.id, &mut self.runner, &self.device);
            self.events.push((id, Event::Started));
            let swap = |network, number| {
                // A swap needs room for one weight, which the activations may have taken.
                runner.swap_weights(network, number).or_else(|_| {
                    runner.release_buffers();
                    runner.swap_weights(network, number).context("cannot swap the adapter in")
                })?;
                device.synchronise()
            };
            match self.turns.provide(request.prepared.needs, swap).and_then(|()| Job::new(request, runner)) {
                Ok(job) => self.running.push(job),
                Err(error) if device.synchronise().is_err() => return Err(error),
                Err(error) => self.events.push((id, Event::Finished(Err(error)))),
            }
        }
        Ok(())
    }

    fn gather_events(&mut self) {
        for job in &mut self.running {
            let id = job.request.id;
            self.events.extend(job.take_events().map(|event| (id, event)));
        }
    }

    fn take_turn(&mut self) -> Network {
        let (other, quota) = if self.network == Network::Controller {
            (Network::Flow, CONTROLLER_QUOTA)
        } else {
            (Network::Controller, FLOW_QUOTA)
        };
        let has_work = |network| self.running.iter().any(|job| Network::of(job.phase) == Some(network));
        if has_work(other) && (self.passes_in_turn >= quota || !has_work(self.network)) {
            (self.network, self.passes_in_turn) = (other, 0);
        }
        self.passes_in_turn += 1;
        self.network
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
            while !self.running[index].decode_state().is_some_and(DecodeState::reserve) {
                let is_idle = |&other: &usize| !matches!(self.running[other].phase, Phase::Prefill | Phase::Decode);
                let Some(victim) = victims.find(is_idle) else { return };
                self.running[victim].drop_cache();
            }
            self.running[index].phase = Phase::Prefill;
        }
    }

    fn prefill(&mut self) -> Result<()> {
        let Limits { max_num_batched_tokens: budget, prefix_caching, .. } = self.limits;
        let waiting = self.running.iter_mut().filter(|job| job.phase == Phase::Prefill).filter_map(Job::decode_state);
        let count = chunk_ends(waiting.map(|state| &*state), budget).len();
        self.pass(Phase::Prefill, count, |runner, jobs| {
            let (controller, mut states) = (runner.controller()?, decode_states(jobs));
            let ends = chunk_ends(states.iter().map(|state| &**state), budget);
            let flops = controller.prefill(&mut states[..ends.len()], &ends)?;
            states[..ends.len()].iter().filter(|_| prefix_caching).for_each(|state| state.sequence.publish());
            let jobs = &mut jobs[..ends.len()];
            jobs.iter_mut().for_each(|job| job.after_controller_pass(controller));
            Ok(flops)
        })
    }

    fn decode(&mut self) -> Result<()> {
        let draft_tokens = self.limits.num_speculative_tokens;
        self.pass(Phase::Decode, usize::MAX, |runner, jobs| {
            let controller = runner.controller()?;
            let flops = controller.decode(&mut decode_states(jobs), draft_tokens)?;
            jobs.iter_mut().for_each(|job| job.after_controller_pass(controller));
            Ok(flops)
        })
    }

    fn encode(&mut self) -> Result<()> {
        self.pass(Phase::Encode, usize::MAX, |runner, jobs| {
            let flops = runner.flow_runner()?.encode(&mut flow_states(jobs))?;
            jobs.iter_mut().for_each(|job| job.phase = Phase::Step);
            Ok(flops)
        })
    }

    /// Only the oldest jobs that fill one pass take a step. Taking turns with the rest would make all of them late.
    fn draw(&mut self) -> Result<()> {
        let stepping = self.running.iter_mut().filter(|job| job.phase == Phase::Step);
        let drawings: Vec<_> = stepping.filter_map(|job| job.flow_state()?.drawing()).collect();
        let count = self.runner.flow_runner.as_ref().map_or(0, |flow_runner| flow_runner.sampler.sharing(&drawings));
        self.pass(Phase::Step, count, |runner, jobs| {
            let flops = runner.flow_runner()?.step(&mut flow_states(jobs))?;
            jobs[..flops.len()].iter_mut().for_each(|job| job.after_step());
            Ok(flops)
        })
    }

    fn view(&mut self) -> Result<()> {
        self.pass(Phase::View, usize::MAX, |runner, jobs| {
            let (drawn, flops) = runner.flow_runner()?.read(&flow_states(jobs))?.into_iter().unzip();
            Job::after_view(jobs, drawn, &runner.preprocessor);
            Ok(flops)
        })
    }

    fn host_pass(&mut self, phase: Phase, work: fn(&mut [&mut Job], &Preprocessor)) -> Result<()> {
        self.pass(phase, usize::MAX, |runner, jobs| {
            work(jobs, &runner.preprocessor);
            Ok(vec![0.0; jobs.len()])
        })
    }

    /// Runs the oldest `count` jobs of a phase. `work` either fails and leaves its jobs fit for another try, or moves
    /// on one or more from the start, and returns the FLOPs of each of those.
    fn pass(
        &mut self,
        phase: Phase,
        count: usize,
        mut work: impl FnMut(&mut ModelRunner, &mut [&mut Job]) -> Result<Vec<f64>>,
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
            match work(&mut self.runner, &mut rest[..share]) {
                Ok(done) => {
                    flops.extend(done);
                    has_released = false;
                }
                Err(error) => {
                    // A device that is lost fails every call from then on.
                    if self.device.synchronise().is_err() {
                        return Err(error);
                    }
                    self.runner.release_buffers();
                    if share == 1 && has_released {
                        failures.push((rest[0].request.id, error));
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
        failures.into_iter().rev().for_each(|(id, error)| self.fail_or_preempt(id, error));
        Ok(())
    }

    /// For a job that could not run in a pass of its own. Flow states hold memory between passes, so the fault may still
    /// be another job's.
    fn fail_or_preempt(&mut self, id: RequestId, error: Error) {
        let Some(index) = self.running.iter().position(|job| job.request.id == id) else { return };
        if self.started == 1 || self.running.iter_mut().all(|job| job.flow_state().is_none()) {
            return self.running[index].fail(error.context("the device cannot run this, even by itself"));
        }
        self.gather_events();
        self.events.push((id, Event::Preempted));
        self.waiting.push_front(self.running.remove(index).preempt());
    }
}

fn decode_states<'a>(jobs: &'a mut [&mut Job]) -> Vec<&'a mut DecodeState> {
    jobs.iter_mut().filter_map(|job| job.decode_state()).collect()
}

fn flow_states<'a>(jobs: &'a mut [&mut Job]) -> Vec<&'a mut FlowState> {
    jobs.iter_mut().filter_map(|job| job.flow_state()).collect()
}

/// Where the chunks end of as many prompts as share `budget` tokens.
fn chunk_ends<'a>(decode_states: impl Iterator<Item = &'a DecodeState>, mut budget: usize) -> Vec<usize> {
    let end = |decode_state: &DecodeState| {
        let start = decode_state.sequence.keys().len();
        let end = (budget > 0).then(|| decode_state.text.inputs.prompt.chunk_end(start, budget))?;
        budget = budget.saturating_sub(end - start);
        Some(end)
    };
    decode_states.map_while(end).collect()
}
