//! A request in a [`Service`](super::Service), as its caller and its engine each hold it.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result};
use crossbeam_channel::Receiver;

use super::{EngineLost, Event};

#[derive(Default)]
struct Link {
    has_started: AtomicBool,
    is_closed: AtomicBool,
    busy_microseconds: AtomicU64,
}

/// Where one request's events go. It always gets a last one, even if its engine is lost.
pub(super) struct Listener {
    on_event: Box<dyn FnMut(Event) + Send>,
    link: Arc<Link>,
    /// Why an engine has stopped, if one has.
    failure: Arc<OnceLock<String>>,
}

impl Listener {
    pub fn new(on_event: Box<dyn FnMut(Event) + Send>, failure: Arc<OnceLock<String>>) -> (Self, Submission) {
        let link = Arc::<Link>::default();
        (Self { on_event, link: link.clone(), failure }, Submission(link))
    }

    pub fn is_closed(&self) -> bool {
        self.link.is_closed.load(Ordering::Relaxed)
    }

    pub fn set_busy_time(&self, seconds: f64) {
        self.link.busy_microseconds.store((seconds * 1e6) as u64, Ordering::Relaxed);
    }

    pub fn send(&mut self, event: Event) {
        self.link.has_started.fetch_or(matches!(event, Event::Started), Ordering::Relaxed);
        if !self.link.is_closed.fetch_or(matches!(event, Event::Finished(_)), Ordering::Relaxed) {
            (self.on_event)(event);
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if !self.is_closed() {
            let cause = self.failure.get().map_or("it has stopped", String::as_str);
            self.send(Event::Finished(Err(EngineLost(cause.into()).into())));
        }
    }
}

/// Dropping it cancels the work and frees its pages.
#[must_use = "dropping a submission cancels it"]
pub struct Submission(Arc<Link>);

impl Submission {
    /// Whether the work has left the queue.
    pub fn has_started(&self) -> bool {
        self.0.has_started.load(Ordering::Relaxed)
    }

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
    pub(super) output: Receiver<Result<T>>,
    pub(super) _submission: Submission,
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
