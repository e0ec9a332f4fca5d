//! Engines on threads of their own, one for each device, fed from a shared queue by threads that prepare the work.

use std::sync::Arc;
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result};
use crossbeam_channel::bounded;
use rayon::{ThreadPool, ThreadPoolBuilder};

use super::preprocessor::Preprocessor;
use super::submission::{Handle, Listener, Submission};
use super::worker::{Queue, Worker};
use super::{
    EditRequest, Engine, EngineLost, Event, GeneratedToken, Limits, Load, Model, Platform, Request, Sampling, Work,
};
use crate::backend::DeviceId;
use crate::panics::contained;

/// Dropping it waits for the work that has not been cancelled.
pub struct Service {
    model: Model,
    limits: Limits,
    /// Apart from the global pool, where a large picture would hold up the engines.
    preparers: ThreadPool,
    preprocessor: Arc<Preprocessor>,
    queue: Arc<Queue>,
    workers: Vec<JoinHandle<()>>,
    platform: Platform,
}

impl Service {
    /// Returns when every device has loaded the model.
    pub fn start(devices: &[DeviceId], model: &Model, limits: Limits) -> Result<Self> {
        let (queue, (report, reports)) = (Arc::<Queue>::default(), bounded(devices.len()));
        let preparers = ThreadPoolBuilder::new().thread_name(|index| format!("preprocessor {index}")).build()?;
        let spawn = |(index, &device): (usize, &DeviceId)| {
            let (model, queue, report) = (model.clone(), queue.clone(), report.clone());
            thread::Builder::new().name(format!("engine {index}")).spawn(move || {
                match device.open().and_then(|device| Engine::load(&device, &model, limits)) {
                    Ok(engine) => {
                        let loaded = (engine.scheduler.runner.preprocessor.clone(), engine.platform());
                        let worker = Worker::new(index, engine, queue);
                        _ = report.send(Ok(loaded));
                        drop(report);
                        worker.serve();
                    }
                    Err(error) => _ = report.send(Err(error)),
                }
            })
        };
        let workers = devices.iter().enumerate().map(spawn).collect::<Result<_, _>>()?;
        drop(report);
        let (preprocessor, platform) = Default::default();
        let mut service = Self { model: model.clone(), limits, preparers, preprocessor, queue, workers, platform };
        for _ in devices {
            (service.preprocessor, service.platform) =
                reports.recv().context("an engine was lost while it loaded")??;
        }
        Ok(service)
    }

    /// Returns at once. Work joins a queue, which has no bound of its own, when it has been prepared. `on_event` runs
    /// on the service's threads, so it must not block. An error is the request's own unless it is [`EngineLost`].
    pub fn submit<R: Request>(
        &self,
        request: R,
        mut on_event: impl FnMut(Event<R::Output>) + Send + 'static,
    ) -> Submission {
        self.submit_work(request.into_work(), Box::new(move |event| on_event(event.downcast::<R>())))
    }

    /// [`Self::submit`] for a caller that needs only the end: the output, and the tokens that the request watches.
    pub fn submit_then<R: Request>(
        &self,
        request: R,
        then: impl FnOnce(Result<R::Output>, Vec<GeneratedToken>) + Send + 'static,
    ) -> Submission {
        let (mut then, mut tokens) = (Some(then), Vec::new());
        self.submit(request, move |event| match event {
            Event::Token(token) => tokens.push(token),
            Event::Finished(output) => then.take().map_or((), |then| then(output, std::mem::take(&mut tokens))),
            Event::Started | Event::Preempted | Event::Thought(_) | Event::Step => {}
        })
    }

    /// [`Self::submit`] for a caller that waits for the output.
    pub fn spawn<R: Request>(&self, request: R) -> Handle<R::Output> {
        let (sender, output) = bounded(1);
        Handle { output, _submission: self.submit_then(request, move |output, _| _ = sender.send(output)) }
    }

    /// The `[height, width]` of the latent that this edit would draw.
    pub fn latent_size(&self, edit: &EditRequest) -> Result<[usize; 2]> {
        self.preprocessor.latent_size(edit)
    }

    fn submit_work(&self, work: Work, on_event: Box<dyn FnMut(Event) + Send>) -> Submission {
        let (mut listener, submission) = Listener::new(on_event, self.queue.failure.clone());
        let (preprocessor, queue) = (self.preprocessor.clone(), self.queue.clone());
        queue.lock().preparing += 1;
        self.preparers.spawn_fifo(move || {
            let prepared = (!listener.is_closed()).then(|| contained(|| preprocessor.prepare(work)));
            let prepared =
                prepared.and_then(|prepared| prepared.map_err(|error| listener.send(Event::Finished(Err(error)))).ok());
            queue.change(|state| {
                state.preparing -= 1;
                state.waiting.extend(prepared.map(|prepared| (prepared, listener)));
            });
        });
        submission
    }

    /// Over all devices, as of their last steps.
    pub fn current_load(&self) -> Load {
        let state = self.queue.lock();
        let queued = Load { waiting: state.preparing + state.waiting.len(), ..Load::default() };
        state.loads.values().fold(queued, |sum, load| Load {
            running: sum.running + load.running,
            waiting: sum.waiting + load.waiting,
            kv_pages_in_use: sum.kv_pages_in_use + load.kv_pages_in_use,
            kv_pages: sum.kv_pages + load.kv_pages,
            adapter_swaps: sum.adapter_swaps + load.adapter_swaps,
        })
    }

    /// Why an engine has stopped, if one has.
    pub fn failure(&self) -> Option<EngineLost> {
        self.queue.failure.get().cloned().map(EngineLost)
    }

    pub fn model(&self) -> &Model {
        &self.model
    }

    /// Those of each device.
    pub fn limits(&self) -> Limits {
        self.limits
    }

    /// The most requests that run at once, on all devices together.
    pub fn places(&self) -> usize {
        self.workers.len() * self.limits.max_num_seqs
    }

    /// The controller checkpoint's own settings.
    pub fn sampling(&self) -> Sampling {
        self.preprocessor.sampling()
    }

    pub fn platform(&self) -> Platform {
        self.platform
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        self.queue.change(|state| state.is_closed = true);
        self.workers.drain(..).for_each(|worker| _ = worker.join());
    }
}
