//! Engines on threads of their own, one for each device, fed from one queue by threads that prepare the work.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result, anyhow};
use crossbeam_channel::{Receiver, Sender, bounded, unbounded};
use rayon::{ThreadPool, ThreadPoolBuilder};

use super::intake::{Intake, Prepared};
use super::{Engine, Event, Limits, Load, Model, Platform, Sampling, Ticket, Work};
use crate::backend::DeviceId;
use crate::panics::contained;

/// Where one piece of work's events go. It always gets a last one, even if its engine is lost.
struct Listener {
    on_event: Box<dyn FnMut(Event) + Send>,
    closed: Arc<AtomicBool>,
}

impl Listener {
    fn is_closed(&self) -> bool {
        self.closed.load(Ordering::Relaxed)
    }

    fn tell(&mut self, event: Event) {
        if !self.closed.fetch_or(matches!(event, Event::Finished(_)), Ordering::Relaxed) {
            (self.on_event)(event);
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.tell(Event::Finished(Err(anyhow!("the engine has stopped"))));
    }
}

/// Dropping it cancels the work and frees its pages.
#[must_use = "dropping a submission cancels it"]
pub struct Submission(Arc<AtomicBool>);

impl Drop for Submission {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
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
    intake: Arc<Intake>,
    queue: Option<Sender<(Prepared, Listener)>>,
    workers: Vec<JoinHandle<()>>,
    status: SharedStatus,
    platform: Platform,
}

impl Service {
    /// Returns when every device has loaded the model.
    pub fn start(devices: &[DeviceId], model: &Model, limits: Limits) -> Result<Self> {
        let ((queue, work), (report, reports)) = (unbounded(), bounded(devices.len()));
        let loads = vec![Load::default(); devices.len()];
        let status = SharedStatus(Arc::new(Mutex::new(Status { loads, preparing: 0, failure: None })));
        let preparers = ThreadPoolBuilder::new().thread_name(|index| format!("intake {index}")).build()?;
        let spawn = |(index, &device): (usize, &DeviceId)| {
            let (model, work, report, status) = (model.clone(), work.clone(), report.clone(), status.clone());
            thread::Builder::new().name(format!("engine {index}")).spawn(move || {
                match device.open().and_then(|device| Engine::load(&device, &model, limits)) {
                    Ok(engine) => {
                        let worker =
                            Worker { index, engine, room: limits.max_num_seqs, listeners: HashMap::new(), status };
                        worker.report_load();
                        _ = report.send(Ok((worker.engine.scheduler.crew.intake.clone(), worker.engine.platform())));
                        drop(report);
                        worker.serve(&work);
                    }
                    Err(error) => _ = report.send(Err(error)),
                }
            })
        };
        let workers = devices.iter().enumerate().map(spawn).collect::<Result<_, _>>()?;
        drop(report);
        let (intake, platform) = Default::default();
        let mut service = Self { preparers, intake, queue: Some(queue), workers, status, platform };
        for _ in devices {
            (service.intake, service.platform) = reports.recv().context("an engine was lost while it loaded")??;
        }
        Ok(service)
    }

    /// Returns at once. Work joins the queue, which has no bound of its own, when it has been prepared. `on_event` runs
    /// on the service's threads, so it must not block.
    pub fn submit(&self, work: Work, on_event: impl FnMut(Event) + Send + 'static) -> Submission {
        let closed = Arc::new(AtomicBool::new(false));
        let mut listener = Listener { on_event: Box::new(on_event), closed: closed.clone() };
        let (intake, queue, status) = (self.intake.clone(), self.queue.clone(), self.status.clone());
        status.with(|status| status.preparing += 1);
        self.preparers.spawn_fifo(move || {
            let prepared = (!listener.is_closed()).then(|| contained(|| intake.prepare(work)));
            status.with(|status| status.preparing -= 1);
            match prepared.zip(queue) {
                // With no engine left the listener is dropped, and says so.
                Some((Ok(prepared), queue)) => _ = queue.send((prepared, listener)),
                Some((Err(error), _)) => listener.tell(Event::Finished(Err(error))),
                None => {}
            }
        });
        Submission(closed)
    }

    /// Over all devices, as of their last steps.
    pub fn current_load(&self) -> Load {
        self.status.with(|status| {
            let waiting = status.preparing + self.queue.as_ref().map_or(0, Sender::len);
            let queued = Load { waiting, ..Load::default() };
            status.loads.iter().fold(queued, |sum, load| Load {
                running: sum.running + load.running,
                waiting: sum.waiting + load.waiting,
                kv_pages_in_use: sum.kv_pages_in_use + load.kv_pages_in_use,
                kv_pages: sum.kv_pages + load.kv_pages,
            })
        })
    }

    /// Why an engine has stopped, if one has. It is set before that engine's work is told: those errors are not the
    /// work's own.
    pub fn failure(&self) -> Option<String> {
        self.status.with(|status| status.failure.clone())
    }

    /// The controller checkpoint's own settings.
    pub fn sampling(&self) -> Sampling {
        self.intake.sampling()
    }

    pub fn platform(&self) -> Platform {
        self.platform
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        self.queue = None;
        self.workers.drain(..).for_each(|worker| _ = worker.join());
    }
}

struct Worker {
    index: usize,
    engine: Engine,
    room: usize,
    listeners: HashMap<Ticket, Listener>,
    status: SharedStatus,
}

impl Worker {
    fn report_load(&self) {
        self.status.with(|status| status.loads[self.index] = self.engine.current_load());
    }

    fn fail(&self, cause: String) {
        self.status.with(|status| _ = status.failure.get_or_insert(cause));
    }

    /// It takes only as much as it can run, so that the rest stays free for another device.
    fn serve(mut self, queue: &Receiver<(Prepared, Listener)>) {
        loop {
            self.listeners
                .extract_if(|_, listener| listener.is_closed())
                .for_each(|(ticket, _)| self.engine.cancel(ticket));
            self.report_load();
            let first = if self.listeners.is_empty() { queue.recv().ok() } else { None };
            if first.is_none() && self.listeners.is_empty() {
                return;
            }
            let open = first.into_iter().chain(queue.try_iter()).filter(|(_, listener)| !listener.is_closed());
            let room = self.room - self.listeners.len();
            self.listeners.extend(open.take(room).map(|(work, listener)| (self.engine.enqueue(Ok(work)), listener)));
            match self.engine.step() {
                Ok(events) => {
                    self.report_load();
                    events.into_iter().for_each(|(ticket, event)| {
                        _ = self.listeners.get_mut(&ticket).map(|listener| listener.tell(event))
                    });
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
