//! One request's work in the engine. When a client hangs up its call is dropped, and that cancels the work.

use std::marker::PhantomData;
use std::sync::Arc;

use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use super::state::{Place, Shared};
use crate::engine::{EpisodeRequest, Event, GenerateRequest, GeneratedToken, Request, Submission, Watch, Work};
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
        mut place: Place,
        prepare: impl FnOnce(&Shared, &mut Place) -> Result<(R, T), ApiError> + Send + 'static,
    ) -> Result<(Self, T), ApiError> {
        off_async_threads(move || {
            let ((request, kept), (sender, events)) = (prepare(&shared, &mut place)?, unbounded_channel());
            let mut time_token = shared.metrics.token_timer(place.taken);
            let submission = shared.service.submit(with_tokens(request.into_work()), move |event| {
                time_token(&event);
                _ = sender.send(event);
            });
            Ok((Self { shared, events, place, has_finished: false, _submission: submission, kind: PhantomData }, kept))
        })
        .await
    }

    pub async fn next(&mut self) -> Result<Progress<R::Output>, ApiError> {
        let result = loop {
            match self.events.recv().await.ok_or_else(|| ApiError::new(500, "the engine lost the request"))? {
                Event::Token(token) => return Ok(Progress::Token(token)),
                Event::Thought(thought) => return Ok(Progress::Thought(thought)),
                Event::Finished(result) => break result,
                Event::Started | Event::Preempted | Event::Step => {}
            }
        };
        self.has_finished = true;
        let output = result?;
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

/// The metrics time every request's tokens, streamed or not.
fn with_tokens(mut work: Work) -> Work {
    if let Work::Episode(EpisodeRequest { watch, .. }) | Work::Generate(GenerateRequest { watch, .. }) = &mut work
        && *watch == Watch::Nothing
    {
        *watch = Watch::Text;
    }
    work
}

async fn off_async_threads<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    tokio::task::spawn_blocking(work).await.map_err(|error| ApiError::new(500, error))?
}
