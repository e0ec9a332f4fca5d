//! One model on one device, stepped by its caller's thread.

use anyhow::{Result, ensure};

use super::job::QueuedRequest;
use super::model_runner::ModelRunner;
use super::preprocessor::Prepared;
use super::requests::*;
use super::scheduler::Scheduler;
use super::{Limits, Manifest, MemoryPlan, Model, Platform, Sampling};
use crate::backend::Device;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Load {
    pub running: usize,
    pub waiting: usize,
    pub kv_pages_in_use: usize,
    pub kv_pages: usize,
    /// How often a network has changed its named adapter.
    pub adapter_swaps: usize,
}

pub struct Engine {
    manifest: Manifest,
    pub(super) scheduler: Scheduler,
    last_id: u64,
}

impl Engine {
    /// Fails before it reads any weights if they are mismatched or do not fit.
    pub fn load(device: &Device, model: &Model, limits: Limits) -> Result<Self> {
        let device = &device.with_quantization(model.quantization)?;
        let runner = ModelRunner::load(device, model, limits, MemoryPlan::new(device, model, limits)?.kv_pages)?;
        Ok(Self { manifest: model.manifest.clone(), scheduler: Scheduler::new(device, runner, limits), last_id: 0 })
    }

    pub fn device(&self) -> &Device {
        &self.scheduler.device
    }

    pub fn platform(&self) -> Platform {
        Platform { device: self.device().kind(), quantization: self.device().quantization() }
    }

    pub fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    /// The controller checkpoint's own settings.
    pub fn sampling(&self) -> Sampling {
        self.scheduler.runner.preprocessor.sampling()
    }

    pub fn current_load(&self) -> Load {
        let Scheduler { runner, running, waiting, turns, .. } = &self.scheduler;
        let pool = runner.controller.as_ref().map(|controller| controller.model.decoder.pool());
        let (kv_pages_in_use, kv_pages) = pool.map_or((0, 0), |pool| (pool.pages_in_use(), pool.capacity()));
        Load { running: running.len(), waiting: waiting.len(), kv_pages_in_use, kv_pages, adapter_swaps: turns.swaps }
    }

    /// The time of all passes so far, but for those that bring a new job's pictures to the device.
    pub fn busy_seconds(&self) -> Cost {
        self.scheduler.busy_seconds
    }

    pub fn is_idle(&self) -> bool {
        self.scheduler.running.is_empty() && self.scheduler.waiting.is_empty() && self.scheduler.events.is_empty()
    }

    /// Resizes and tokenises the work on this thread. Bad work ends at the next step.
    pub fn submit(&mut self, request: impl Request) -> RequestId {
        self.enqueue(self.scheduler.runner.preprocessor.prepare(request.into_work()))
    }

    pub(super) fn enqueue(&mut self, prepared: Result<Prepared>) -> RequestId {
        self.last_id += 1;
        let id = RequestId(self.last_id);
        match prepared {
            Ok(prepared) => self.scheduler.waiting.push_back(QueuedRequest { id, prepared, events_sent: None }),
            Err(error) => self.scheduler.events.push((id, Event::Finished(Err(error)))),
        }
        id
    }

    /// Frees all that the work holds. It has no further events.
    pub fn cancel(&mut self, id: RequestId) {
        self.scheduler.waiting.retain(|request| request.id != id);
        self.scheduler.running.retain(|job| job.request.id != id);
        self.scheduler.events.retain(|(other, _)| *other != id);
    }

    /// Runs the next passes. An error here means that the device is lost, and the engine is of no further use.
    pub fn step(&mut self) -> Result<Vec<(RequestId, Event)>> {
        self.scheduler.step()
    }

    /// Runs one request to its end on an idle engine. `on_event` sees all events but the last.
    pub fn finish<R: Request>(&mut self, request: R, mut on_event: impl FnMut(Event)) -> Result<R::Output> {
        ensure!(self.is_idle(), "the engine has other work");
        self.submit(request);
        loop {
            for (_, event) in self.step()? {
                match event {
                    Event::Finished(output) => return output.and_then(R::downcast),
                    event => on_event(event),
                }
            }
        }
    }

    /// [`Self::finish`] for an episode. `on_thought` sees each thought as soon as it is written.
    pub fn run(&mut self, request: EpisodeRequest, mut on_thought: impl FnMut(&str)) -> Result<EpisodeOutput> {
        let on_event = |event| {
            if let Event::Thought(thought) = event {
                on_thought(&thought);
            }
        };
        self.finish(request, on_event)
    }

    /// [`Self::finish`] for an edit. `on_step` is called as each step ends.
    pub fn edit(&mut self, edit: EditRequest, mut on_step: impl FnMut()) -> Result<EditOutput> {
        let device = self.device().clone();
        // Without the wait all steps would be queued at once. A failure shows again when the picture is read.
        let on_event = |event| {
            if matches!(event, Event::Step) && device.synchronise().is_ok() {
                on_step();
            }
        };
        self.finish(edit, on_event)
    }

    /// [`Self::finish`] for a text. `on_text` gets each new piece of it, but none of the reasoning.
    pub fn generate(&mut self, request: GenerateRequest, mut on_text: impl FnMut(&str)) -> Result<GenerateOutput> {
        let mut shown = 0;
        let on_event = |event| {
            if let Event::Token(token @ GeneratedToken { is_reasoning: false, .. }) = event {
                shown += token.piece.len();
                on_text(&token.piece);
            }
        };
        let reply = self.finish(GenerateRequest { watch: Watch::Text, ..request }, on_event)?;
        on_text(reply.text.get(shown..).unwrap_or_default());
        Ok(reply)
    }
}
