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
    places: Arc<Semaphore>,
    capacity: usize,
    /// For the requests that may take much memory while they wait.
    large_places: Arc<Semaphore>,
    /// An upload that has stalled must give its place back.
    upload_time: Duration,
    requests: AtomicU64,
}

/// A request holds one from before its body is read until its response is made, which bounds the memory of all.
pub(super) struct Place {
    pub taken: Instant,
    _permit: OwnedSemaphorePermit,
    large_permit: Option<OwnedSemaphorePermit>,
}

fn take_permit(places: &Arc<Semaphore>) -> Result<OwnedSemaphorePermit, ApiError> {
    let full = |_| ApiError::new(429, "the queue is full: try again later").with_code("queue_full");
    places.clone().try_acquire_owned().map_err(full)
}

impl Shared {
    pub fn new(service: Service, deployment: Deployment, options: &Options) -> Self {
        let capacity = service.places() + usize::from(options.max_queue);
        let large_places = Arc::new(Semaphore::new(service.places() + usize::from(options.max_picture_queue)));
        Self {
            requests: AtomicU64::new(0),
            service,
            deployment,
            metrics: Metrics::new(),
            started: unix_time(),
            large_places,
            places: Arc::new(Semaphore::new(capacity)),
            capacity,
            upload_time: options.client_timeout(),
        }
    }

    pub fn check_health(&self) -> Result<(), ApiError> {
        self.service.failure().map_or(Ok(()), |lost| Err(anyhow::Error::new(lost).into()))
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// For a request that has pictures or a large body.
    pub fn enlarge(&self, place: &mut Place) -> Result<(), ApiError> {
        place.large_permit = Some(place.large_permit.take().map_or_else(|| take_permit(&self.large_places), Ok)?);
        Ok(())
    }

    /// Takes a place, and only then reads the body.
    pub async fn admit<T>(
        &self,
        is_large: bool,
        upload: impl Future<Output = Result<T, ApiError>>,
    ) -> Result<(Place, T), ApiError> {
        self.check_health()?;
        let mut place = Place { taken: Instant::now(), _permit: take_permit(&self.places)?, large_permit: None };
        if is_large {
            self.enlarge(&mut place)?;
        }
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
