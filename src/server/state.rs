//! What all requests share, and the places in the queue.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::Options;
use super::metrics::Metrics;
use crate::engine::Service;
use crate::openai::{ApiError, Deployment, unix_time};

pub(super) struct Shared {
    pub service: Service,
    pub deployment: Deployment,
    pub metrics: Metrics,
    pub started: u64,
    checks_name: bool,
    places: Arc<Semaphore>,
    capacity: usize,
    /// An upload that has stalled must give its place back.
    upload_time: Duration,
    requests: AtomicU64,
}

/// A request holds one from before its body is read until its response is made, which bounds the memory of all.
pub(super) struct Place {
    pub taken: Instant,
    _permit: OwnedSemaphorePermit,
}

impl Shared {
    pub fn new(service: Service, deployment: Deployment, options: &Options, capacity: usize) -> Self {
        Self {
            requests: AtomicU64::new(0),
            service,
            deployment,
            metrics: Metrics::new(),
            started: unix_time(),
            checks_name: options.served_model_name.is_some(),
            places: Arc::new(Semaphore::new(capacity)),
            capacity,
            upload_time: options.client_timeout(),
        }
    }

    pub fn check_health(&self) -> Result<(), ApiError> {
        self.service
            .failure()
            .map_or(Ok(()), |cause| Err(ApiError::new(503, format!("the engine has failed: {cause}"))))
    }

    pub fn check_model(&self, asked: Option<&str>) -> Result<(), ApiError> {
        let served = &self.deployment.name;
        let Some(asked) = asked.filter(|asked| self.checks_name && asked != served) else { return Ok(()) };
        Err(ApiError::new(404, format!("there is no model {asked:?}, only {served:?}")).with_code("model_not_found"))
    }

    /// Takes a place, and only then reads the body.
    pub async fn admit<T>(&self, upload: impl Future<Output = Result<T, ApiError>>) -> Result<(Place, T), ApiError> {
        self.check_health()?;
        let full = |_| ApiError::new(429, "the queue is full: try again later").with_code("queue_full");
        let place = Place { taken: Instant::now(), _permit: self.places.clone().try_acquire_owned().map_err(full)? };
        let seconds = self.upload_time.as_secs();
        let late = |_| ApiError::new(408, format!("the body did not arrive within {seconds} seconds"));
        Ok((place, tokio::time::timeout(self.upload_time, upload).await.map_err(late)??))
    }

    pub fn places_taken(&self) -> usize {
        self.capacity - self.places.available_permits()
    }

    /// Requests without a seed differ from one another, and a server with a given seed can still repeat its run.
    pub fn next_seed(&self) -> u64 {
        self.deployment.overrides.flow.seed.wrapping_add(self.requests.fetch_add(1, Ordering::Relaxed))
    }
}
