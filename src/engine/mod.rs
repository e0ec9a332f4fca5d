//! The hop: look at the workspace, write a thought, redraw the workspace. Edits and plain replies are its two halves.
//!
//! [`Engine::submit`] queues work and [`Engine::step`] moves all of it on together, as ragged batches.
//! A [`Service`] does that on threads of its own.

mod chat;
mod conditions;
mod draft;
mod encoder;
mod episode;
mod generation_config;
mod intake;
mod job;
mod loading;
mod manifest;
mod model;
mod painter;
mod platform;
mod sampling;
mod scheduler;
mod service;
mod settings;
mod sizing;
mod stop;
#[cfg(test)]
mod tests;
mod thought;
mod work;
mod writer;

use anyhow::{Result, bail, ensure};

use crate::backend::Device;
pub use conditions::Conditioner;
pub use encoder::TextEncoder;
use intake::Prepared;
use job::Order;
pub use loading::{Inspector, Limits, MemoryPlan};
pub use manifest::{Manifest, Pictures, Start};
pub use model::Model;
pub use platform::Platform;
pub use sampling::Sampling;
use scheduler::Scheduler;
pub use service::{Service, Submission};
pub use settings::{Condition, FlowSettings, Mode, Settings};
pub use sizing::{fit, view_size};
pub use stop::StopFilter;
pub use thought::Thought;
pub use work::*;

/// Names a piece of work within its engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Ticket(u64);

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
    tickets: u64,
}

impl Engine {
    /// Fails before it reads any weights if they are mismatched or do not fit.
    pub fn load(device: &Device, model: &Model, limits: Limits) -> Result<Self> {
        let device = &device.with_quantization(model.quantization)?;
        let crew = loading::load_crew(device, model, limits, MemoryPlan::new(device, model, limits)?.kv_pages)?;
        Ok(Self { manifest: model.manifest.clone(), scheduler: Scheduler::new(device, crew, limits), tickets: 0 })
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
        self.scheduler.crew.intake.sampling()
    }

    pub fn current_load(&self) -> Load {
        let Scheduler { crew, running, waiting, .. } = &self.scheduler;
        let pool = crew.writer.as_ref().map(|writer| writer.model.decoder.pool());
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
    pub fn submit(&mut self, work: Work) -> Ticket {
        self.enqueue(self.scheduler.crew.intake.prepare(work))
    }

    fn enqueue(&mut self, prepared: Result<Prepared>) -> Ticket {
        self.tickets += 1;
        let ticket = Ticket(self.tickets);
        match prepared {
            Ok(prepared) => self.scheduler.waiting.push_back(Order { ticket, prepared, told: None }),
            Err(error) => self.scheduler.events.push((ticket, Event::Finished(Err(error)))),
        }
        ticket
    }

    /// Frees all that the work holds. It has no further events.
    pub fn cancel(&mut self, ticket: Ticket) {
        self.scheduler.waiting.retain(|order| order.ticket != ticket);
        self.scheduler.running.retain(|job| job.order.ticket != ticket);
        self.scheduler.events.retain(|(told, _)| *told != ticket);
    }

    /// Runs the next passes. An error here means that the device is lost, and the engine is of no further use.
    pub fn step(&mut self) -> Result<Vec<(Ticket, Event)>> {
        self.scheduler.step()
    }

    /// Runs one piece of work to its end on an idle engine. `on_event` sees all events but the last.
    pub fn finish(&mut self, work: Work, mut on_event: impl FnMut(Event)) -> Result<Output> {
        ensure!(self.is_idle(), "the engine has other work");
        self.submit(work);
        loop {
            for (_, event) in self.step()? {
                match event {
                    Event::Finished(output) => return output,
                    event => on_event(event),
                }
            }
        }
    }

    /// [`Self::finish`] for an episode. `on_thought` sees each thought as soon as it is written.
    pub fn run(&mut self, request: Request, mut on_thought: impl FnMut(&str)) -> Result<Outcome> {
        let on_event = |event| {
            if let Event::Thought(thought) = event {
                on_thought(&thought);
            }
        };
        let Output::Episode(outcome) = self.finish(Work::Episode(request), on_event)? else {
            bail!("not an episode's output")
        };
        Ok(outcome)
    }

    /// [`Self::finish`] for an edit. `on_step` is called as each step ends.
    pub fn edit(&mut self, edit: Edit, mut on_step: impl FnMut()) -> Result<Edited> {
        let device = self.device().clone();
        // Without the wait all steps would be queued at once. A failure shows again when the picture is read.
        let on_event = |event| {
            if matches!(event, Event::Step) && device.synchronise().is_ok() {
                on_step();
            }
        };
        let Output::Edit(edited) = self.finish(Work::Edit(edit), on_event)? else { bail!("not an edit's output") };
        Ok(edited)
    }

    /// [`Self::finish`] for a reply. `on_text` gets each new piece of it.
    pub fn reply(&mut self, turn: Turn, mut on_text: impl FnMut(&str)) -> Result<Reply> {
        let mut shown = 0;
        let on_event = |event| {
            if let Event::Token(token) = event {
                shown += token.piece.len();
                on_text(&token.piece);
            }
        };
        let Output::Reply(reply) = self.finish(Work::Reply(Turn { watch: Watch::Text, ..turn }), on_event)? else {
            bail!("not a reply's output")
        };
        on_text(reply.text.get(shown..).unwrap_or_default());
        Ok(reply)
    }
}
