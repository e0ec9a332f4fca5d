//! `POST /v1/chat/completions`, whole or as server-sent events.

use std::convert::Infallible;
use std::sync::Arc;

use axum::Json;
use axum::body::{Bytes, HttpBody};
use axum::extract::{FromRequest, Request, State};
use axum::response::sse::{Event, KeepAlive};
use axum::response::{IntoResponse, Response, Sse};
use futures_util::{StreamExt, stream};
use serde_json::Value;

use super::call::{Call, Progress};
use super::errors::{log, unreadable_body};
use super::state::Shared;
use crate::engine::Work;
use crate::openai::{ApiError, ChatRequest, Chunks};

pub(super) const ROUTE: &str = "/v1/chat/completions";
/// A prompt of this much text takes about a megabyte while it waits.
const SMALL_BODY_BYTES: u64 = 128 << 10;

pub(super) async fn complete(State(shared): State<Arc<Shared>>, request: Request) -> Result<Response, ApiError> {
    let is_large = request.body().size_hint().upper().is_none_or(|bytes| bytes > SMALL_BODY_BYTES);
    let upload = async {
        Bytes::from_request(request, &()).await.map_err(|error| unreadable_body(error.status(), error.body_text()))
    };
    let (place, body) = shared.admit(is_large, upload).await?;
    let (call, (completion, streams)) = Call::start(shared, place, move |shared, place| {
        let request = ChatRequest::parse(&body)?;
        // An episode has a picture, even if its level came as text.
        if request.has_pictures() || shared.deployment.model.draws {
            shared.enlarge(place)?;
        }
        let streams = request.streams();
        let (work, completion) = request.prepare(&shared.deployment, shared.next_seed())?;
        Ok((work, (completion, streams)))
    })
    .await?;
    if streams {
        return stream_events(Relay { call, chunks: Chunks::new(completion) }).await;
    }
    Ok(Json(call.finish(move |output, tokens| completion.respond(output, tokens)).await?).into_response())
}

struct Relay {
    call: Call<Work>,
    chunks: Chunks,
}

impl Relay {
    /// The chunks of the call's next event, and the relay if more will follow.
    async fn advance(mut self) -> Result<(Vec<Value>, Option<Self>), ApiError> {
        let chunk = match self.call.next().await? {
            Progress::Token(token) => self.chunks.token(token),
            Progress::Thought(thought) => self.chunks.thought(&thought),
            Progress::Finished(output) => return Ok((self.chunks.closing(&output)?, None)),
        };
        Ok((Vec::from_iter(chunk), Some(self)))
    }
}

/// The headers wait for the first event, so that work which the engine refuses gets its own status.
async fn stream_events(relay: Relay) -> Result<Response, ApiError> {
    let opening = relay.chunks.opening();
    let (first, relay) = relay.advance().await?;
    let rest = stream::unfold(relay, |relay| async {
        let advanced = relay?.advance().await.inspect_err(|error| log(ROUTE, error));
        Some(advanced.unwrap_or_else(|error| (vec![error.body()], None)))
    });
    let chunks = stream::iter([vec![opening], first]).chain(rest).flat_map(stream::iter);
    let lines = chunks.map(|chunk| chunk.to_string()).chain(stream::iter(["[DONE]".into()]));
    let events = lines.map(|line| Ok::<_, Infallible>(Event::default().data(line)));
    Ok(Sse::new(events).keep_alive(KeepAlive::default()).into_response())
}
