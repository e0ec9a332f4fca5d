//! One request's work in the engine. When a client hangs up its call is dropped, and that cancels the work.

use std::marker::PhantomData;
use std::sync::Arc;

use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use super::state::{Place, Shared};
use crate::engine::{Event, GeneratedToken, Request, Submission};
use crate::openai::ApiError;

pub(super) struct Call<R> {
    shared: Arc<Shared>,
    /// The engine cannot wait for a reader. What piles up is at most this work's output, which its limits bound.
    events: UnboundedReceiver<Event>,
    place: Place,
    has_finished: bool,
    _submission: Submission,
    kind: PhantomData<fn(R)>,
}

/// An [`Event`] that a client is told of.
pub(super) enum Progress<T> {
    Token(GeneratedToken),
    Thought(String),
    Finished(Box<T>),
}

impl<R: Request> Call<R> {
    /// `prepare` keeps the place while it runs, even if the client leaves, because it cannot be stopped.
    pub async fn start<T: Send + 'static>(
        shared: Arc<Shared>,
        place: Place,
        prepare: impl FnOnce(&Shared) -> Result<(R, T), ApiError> + Send + 'static,
    ) -> Result<(Self, T), ApiError> {
        off_async_threads(move || {
            let ((request, kept), (sender, events)) = (prepare(&shared)?, unbounded_channel());
            let submission = shared.service.submit(request.into_work(), move |event| {
                if !matches!(event, Event::Started | Event::Preempted | Event::Step) {
                    _ = sender.send(event);
                }
            });
            Ok((Self { shared, events, place, has_finished: false, _submission: submission, kind: PhantomData }, kept))
        })
        .await
    }

    pub async fn next(&mut self) -> Result<Progress<R::Output>, ApiError> {
        let result = match self.events.recv().await {
            Some(Event::Token(token)) => return Ok(Progress::Token(token)),
            Some(Event::Thought(thought)) => return Ok(Progress::Thought(thought)),
            Some(Event::Finished(result)) => result.map_err(ApiError::from),
            Some(_) | None => Err(ApiError::new(500, "the engine lost the request")),
        };
        self.has_finished = true;
        let output = result.map_err(|error| self.shared.check_health().err().unwrap_or(error))?;
        self.shared.metrics.count_output(&output, self.place.taken.elapsed());
        Ok(Progress::Finished(Box::new(R::downcast(output)?)))
    }

    /// Waits for the end, and makes the response's body off the async threads.
    pub async fn finish<T: Send + 'static>(
        mut self,
        respond: impl FnOnce(&R::Output, &[GeneratedToken]) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let mut tokens = Vec::new();
        loop {
            match self.next().await? {
                Progress::Token(token) => tokens.push(token),
                Progress::Thought(_) => {}
                Progress::Finished(output) => return off_async_threads(move || respond(&output, &tokens)).await,
            }
        }
    }
}

impl<R> Drop for Call<R> {
    fn drop(&mut self) {
        if !self.has_finished {
            self.shared.metrics.count_cancellation();
        }
    }
}

async fn off_async_threads<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    tokio::task::spawn_blocking(work).await.map_err(|error| ApiError::new(500, error))?
}
