//! The hop: look at the workspace, write a thought, redraw the workspace. Edits and plain replies are its two halves.
//!
//! [`Engine::submit`] queues work and [`Engine::step`] moves all of it on together, as ragged batches.
//! A [`Service`] does that on threads of its own.

mod chat;
mod conditions;
mod controller_runner;
mod decode_state;
mod encoder;
mod episode;
mod flow_runner;
mod generation_config;
#[cfg(feature = "python")]
mod hop_inputs;
mod job;
mod loading;
mod manifest;
mod model;
mod model_runner;
mod platform;
mod preprocessor;
mod requests;
mod sampling;
mod scheduler;
mod service;
mod settings;
mod sizing;
mod stop;
#[cfg(test)]
mod tests;
mod thought;

use anyhow::{Result, ensure};

use crate::backend::Device;
pub use crate::models::latent::Latent;
pub use conditions::Conditioner;
pub use encoder::TextEncoder;
use job::QueuedRequest;
pub use loading::{Inspector, Limits, MemoryPlan};
pub use manifest::{Manifest, Pictures, Start};
pub use model::Model;
pub use platform::Platform;
use preprocessor::Prepared;
pub use requests::*;
pub use sampling::Sampling;
use scheduler::Scheduler;
pub use service::{Handle, Service, Submission};
pub use settings::{Condition, FlowSettings, Mode, Settings};
pub use sizing::{fit, view_size};
pub use stop::StopFilter;
pub use thought::Thought;

/// Names a request within its engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct RequestId(u64);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Load {
    pub running: usize,
    pub waiting: usize,
    pub kv_pages_in_use: usize,
    pub kv_pages: usize,
}

pub struct Engine {
    manifest: Manifest,
    scheduler: Scheduler,
    last_id: u64,
}

impl Engine {
    /// Fails before it reads any weights if they are mismatched or do not fit.
    pub fn load(device: &Device, model: &Model, limits: Limits) -> Result<Self> {
        let device = &device.with_quantization(model.quantization)?;
        let runner = loading::load_runner(device, model, limits, MemoryPlan::new(device, model, limits)?.kv_pages)?;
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
        let Scheduler { runner, running, waiting, .. } = &self.scheduler;
        let pool = runner.controller.as_ref().map(|controller| controller.model.decoder.pool());
        let (kv_pages_in_use, kv_pages) = pool.map_or((0, 0), |pool| (pool.pages_in_use(), pool.capacity()));
        Load { running: running.len(), waiting: waiting.len(), kv_pages_in_use, kv_pages }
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

    fn enqueue(&mut self, prepared: Result<Prepared>) -> RequestId {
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

    /// [`Self::finish`] for a text. `on_text` gets each new piece of it.
    pub fn generate(&mut self, request: GenerateRequest, mut on_text: impl FnMut(&str)) -> Result<GenerateOutput> {
        let mut shown = 0;
        let on_event = |event| {
            if let Event::Token(token) = event {
                shown += token.piece.len();
                on_text(&token.piece);
            }
        };
        let reply = self.finish(GenerateRequest { watch: Watch::Text, ..request }, on_event)?;
        on_text(reply.text.get(shown..).unwrap_or_default());
        Ok(reply)
    }
}
