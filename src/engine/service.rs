//! Engines on threads of their own, one for each device, fed from shared queues by threads that prepare the work.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use crossbeam_channel::{Receiver, Sender, bounded, select, unbounded};
use rayon::{ThreadPool, ThreadPoolBuilder};

use super::preprocessor::{Prepared, Preprocessor};
use super::{EditRequest, Engine, Event, Limits, Load, Model, Platform, Request, RequestId, Sampling, Work};
use crate::backend::DeviceId;
use crate::panics::contained;

/// What a submission and its listener share.
#[derive(Default)]
struct Link {
    is_closed: AtomicBool,
    busy_microseconds: AtomicU64,
}

/// Where one piece of work's events go. It always gets a last one, even if its engine is lost.
struct Listener {
    on_event: Box<dyn FnMut(Event) + Send>,
    link: Arc<Link>,
}

impl Listener {
    fn is_closed(&self) -> bool {
        self.link.is_closed.load(Ordering::Relaxed)
    }

    fn send(&mut self, event: Event) {
        if !self.link.is_closed.fetch_or(matches!(event, Event::Finished(_)), Ordering::Relaxed) {
            (self.on_event)(event);
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.send(Event::Finished(Err(anyhow!("the engine has stopped"))));
    }
}

type Queued = (Prepared, Listener);

/// Work that draws waits apart from the rest, so that a reply need not wait for room in the flow's passes.
#[derive(Clone)]
struct Queues<End> {
    drawing: End,
    writing: End,
}

impl<End> Queues<End> {
    fn of(&self, draws: bool) -> &End {
        if draws { &self.drawing } else { &self.writing }
    }
}

fn queues() -> (Queues<Sender<Queued>>, Queues<Receiver<Queued>>) {
    let (drawing, writing) = (unbounded(), unbounded());
    (Queues { drawing: drawing.0, writing: writing.0 }, Queues { drawing: drawing.1, writing: writing.1 })
}

/// Dropping it cancels the work and frees its pages.
#[must_use = "dropping a submission cancels it"]
pub struct Submission(Arc<Link>);

impl Submission {
    /// The time of the passes that the work has taken part in so far.
    pub fn busy_time(&self) -> Duration {
        Duration::from_micros(self.0.busy_microseconds.load(Ordering::Relaxed))
    }
}

impl Drop for Submission {
    fn drop(&mut self) {
        self.0.is_closed.store(true, Ordering::Relaxed);
    }
}

/// A request's output, once it is there. Dropping it cancels the request.
#[must_use = "dropping a handle cancels its request"]
pub struct Handle<T> {
    output: Receiver<Result<T>>,
    _submission: Submission,
}

impl<T> Handle<T> {
    pub fn wait(self) -> Result<T> {
        self.output.recv().context("the output has already been taken")?
    }

    /// Gives nothing if the request has not ended in time. It then goes on.
    pub fn wait_for(&self, timeout: Duration) -> Option<Result<T>> {
        self.output.recv_timeout(timeout).ok()
    }
}

struct Status {
    loads: Vec<Load>,
    preparing: usize,
    failure: Option<String>,
}

#[derive(Clone)]
struct SharedStatus(Arc<Mutex<Status>>);

impl SharedStatus {
    fn with<T>(&self, access: impl FnOnce(&mut Status) -> T) -> T {
        access(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

/// Dropping it waits for the work that has not been cancelled.
pub struct Service {
    /// Apart from the global pool, where a large picture would hold up the engines.
    preparers: ThreadPool,
    preprocessor: Arc<Preprocessor>,
    queues: Option<Queues<Sender<Queued>>>,
    workers: Vec<JoinHandle<()>>,
    status: SharedStatus,
    platform: Platform,
}

impl Service {
    /// Returns when every device has loaded the model.
    pub fn start(devices: &[DeviceId], model: &Model, limits: Limits) -> Result<Self> {
        let ((queues, work), (report, reports)) = (queues(), bounded(devices.len()));
        let loads = vec![Load::default(); devices.len()];
        let status = SharedStatus(Arc::new(Mutex::new(Status { loads, preparing: 0, failure: None })));
        let preparers = ThreadPoolBuilder::new().thread_name(|index| format!("preprocessor {index}")).build()?;
        let spawn = |(index, &device): (usize, &DeviceId)| {
            let (model, work, report, status) = (model.clone(), work.clone(), report.clone(), status.clone());
            thread::Builder::new().name(format!("engine {index}")).spawn(move || {
                match device.open().and_then(|device| Engine::load(&device, &model, limits)) {
                    Ok(engine) => {
                        let worker = Worker { index, engine, listeners: HashMap::new(), status };
                        worker.report_load();
                        _ = report
                            .send(Ok((worker.engine.scheduler.runner.preprocessor.clone(), worker.engine.platform())));
                        drop(report);
                        worker.serve(&work);
                    }
                    Err(error) => _ = report.send(Err(error)),
                }
            })
        };
        let workers = devices.iter().enumerate().map(spawn).collect::<Result<_, _>>()?;
        drop(report);
        let (preprocessor, platform) = Default::default();
        let mut service = Self { preparers, preprocessor, queues: Some(queues), workers, status, platform };
        for _ in devices {
            (service.preprocessor, service.platform) =
                reports.recv().context("an engine was lost while it loaded")??;
        }
        Ok(service)
    }

    /// Returns at once. Work joins a queue, which has no bound of its own, when it has been prepared. `on_event` runs
    /// on the service's threads, so it must not block.
    pub fn submit<R: Request>(
        &self,
        request: R,
        mut on_event: impl FnMut(Event<R::Output>) + Send + 'static,
    ) -> Submission {
        self.submit_work(request.into_work(), Box::new(move |event| on_event(event.downcast::<R>())))
    }

    /// [`Self::submit`] for a caller that wants only the output.
    pub fn spawn<R: Request>(&self, request: R) -> Handle<R::Output> {
        let (sender, output) = bounded(1);
        let on_event = move |event| {
            if let Event::Finished(output) = event {
                _ = sender.send(output);
            }
        };
        Handle { output, _submission: self.submit(request, on_event) }
    }

    /// The `[height, width]` of the latent that this edit would draw.
    pub fn latent_size(&self, edit: &EditRequest) -> Result<[usize; 2]> {
        self.preprocessor.latent_size(edit)
    }

    fn submit_work(&self, work: Work, on_event: Box<dyn FnMut(Event) + Send>) -> Submission {
        let link = Arc::<Link>::default();
        let mut listener = Listener { on_event, link: link.clone() };
        let (preprocessor, queues, status) = (self.preprocessor.clone(), self.queues.clone(), self.status.clone());
        status.with(|status| status.preparing += 1);
        self.preparers.spawn_fifo(move || {
            let prepared = (!listener.is_closed()).then(|| contained(|| preprocessor.prepare(work)));
            status.with(|status| status.preparing -= 1);
            match prepared.zip(queues) {
                // With no engine left the listener is dropped, and says so.
                Some((Ok(prepared), queues)) => _ = queues.of(prepared.drawn().is_some()).send((prepared, listener)),
                Some((Err(error), _)) => listener.send(Event::Finished(Err(error))),
                None => {}
            }
        });
        Submission(link)
    }

    /// Over all devices, as of their last steps.
    pub fn current_load(&self) -> Load {
        self.status.with(|status| {
            let waiting = self.queues.as_ref().map_or(0, |queues| queues.drawing.len() + queues.writing.len());
            let queued = Load { waiting: status.preparing + waiting, ..Load::default() };
            status.loads.iter().fold(queued, |sum, load| Load {
                running: sum.running + load.running,
                waiting: sum.waiting + load.waiting,
                kv_pages_in_use: sum.kv_pages_in_use + load.kv_pages_in_use,
                kv_pages: sum.kv_pages + load.kv_pages,
            })
        })
    }

    /// Why an engine has stopped, if one has. It is set before that engine's requests end: those errors are not the
    /// work's own.
    pub fn failure(&self) -> Option<String> {
        self.status.with(|status| status.failure.clone())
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
        self.queues = None;
        self.workers.drain(..).for_each(|worker| _ = worker.join());
    }
}

struct Worker {
    index: usize,
    engine: Engine,
    listeners: HashMap<RequestId, Listener>,
    status: SharedStatus,
}

impl Worker {
    fn report_load(&self) {
        self.status.with(|status| status.loads[self.index] = self.engine.current_load());
        for job in &self.engine.scheduler.running {
            if let Some(Listener { link, .. }) = self.listeners.get(&job.request.id) {
                link.busy_microseconds.store((job.seconds.total * 1e6) as u64, Ordering::Relaxed);
            }
        }
    }

    fn fail(&self, cause: String) {
        self.status.with(|status| _ = status.failure.get_or_insert(cause));
    }

    fn take(&mut self, (work, listener): Queued) {
        if !listener.is_closed() {
            self.listeners.insert(self.engine.enqueue(Ok(work)), listener);
        }
    }

    /// Takes only as much as keeps the device busy, so that work ends soon after it starts, and the rest
    /// stays free for another device.
    fn fill(&mut self, queues: &Queues<Receiver<Queued>>) {
        loop {
            // The kind that has fewer places goes first, so that neither can starve the other.
            let drawing = self.engine.scheduler.requests().filter(|request| request.prepared.drawn().is_some()).count();
            let draws_first = 2 * drawing <= self.listeners.len();
            let mut kinds =
                [draws_first, !draws_first].into_iter().filter(|&draws| self.engine.scheduler.has_room(draws));
            let Some(work) = kinds.find_map(|draws| queues.of(draws).try_recv().ok()) else { return };
            self.take(work);
        }
    }

    fn serve(mut self, queues @ Queues { drawing, writing }: &Queues<Receiver<Queued>>) {
        loop {
            self.listeners.extract_if(|_, listener| listener.is_closed()).for_each(|(id, _)| self.engine.cancel(id));
            self.report_load();
            if self.listeners.is_empty() {
                // One queue may still hold work when the other is found to be closed.
                let first = select! {
                    recv(drawing) -> work => work.or_else(|_| writing.recv()),
                    recv(writing) -> work => work.or_else(|_| drawing.recv()),
                };
                let Ok(work) = first else { return };
                self.take(work);
            }
            self.fill(queues);
            match self.engine.step() {
                Ok(events) => {
                    self.report_load();
                    events
                        .into_iter()
                        .for_each(|(id, event)| _ = self.listeners.get_mut(&id).map(|listener| listener.send(event)));
                }
                Err(error) => return self.fail(format!("{error:#}")),
            }
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if thread::panicking() {
            self.fail("an engine panicked".into());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::tests::{episode, load, reply};

    #[test]
    fn a_reply_does_not_wait_behind_drawings_for_which_there_is_no_room() {
        let ((senders, receivers), (mut engine, _)) = (queues(), load(&Model::nano().unwrap()));
        engine.scheduler.runner.flow_runner().unwrap().sampler.pass_rows = 1;
        for work in [episode(3), episode(3), reply(32)] {
            let prepared = engine.scheduler.runner.preprocessor.prepare(work).unwrap();
            let listener = Listener { on_event: Box::new(drop), link: Arc::default() };
            assert!(senders.of(prepared.drawn().is_some()).send((prepared, listener)).is_ok());
        }
        let status = SharedStatus(Arc::new(Mutex::new(Status { loads: Vec::new(), preparing: 0, failure: None })));
        let mut worker = Worker { index: 0, engine, listeners: HashMap::new(), status };
        worker.fill(&receivers);
        assert_eq!([worker.listeners.len(), receivers.drawing.len(), receivers.writing.len()], [2, 1, 0]);
    }
}
