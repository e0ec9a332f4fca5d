//! The routes, the checks in front of them, and errors as HTTP responses.

use std::sync::Arc;

use axum::extract::{DefaultBodyLimit, MatchedPath, Path, Request, State};
use axum::http::header::CONTENT_TYPE;
use axum::http::{Method, Uri};
use axum::middleware::{Next, from_fn_with_state, map_request_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde_json::{Value, json};

use super::access::{Access, refuse_web_pages, require_key};
use super::state::Shared;
use super::{Options, chat, edits, errors, metrics};
use crate::openai::ApiError;

pub(super) fn router(shared: Arc<Shared>, access: Access, options: &Options) -> Router {
    Router::new()
        .route(chat::ROUTE, post(chat::complete))
        .route("/v1/images/edits", post(edits::edit))
        .route("/v1/models", get(list_models))
        .route("/v1/models/{*name}", get(show_model))
        .route("/metrics", get(show_metrics))
        .route_layer(map_request_with_state(access.clone(), require_key))
        .route("/health", get(health))
        .fallback(async |uri: Uri| ApiError::new(404, format!("there is no route {}", uri.path())))
        .method_not_allowed_fallback(async |method: Method| ApiError::new(405, format!("this route takes no {method}")))
        .layer(DefaultBodyLimit::max(usize::from(options.max_body_mib.get()) << 20))
        .layer(map_request_with_state(access, refuse_web_pages))
        .layer(from_fn_with_state(shared.clone(), record_response))
        .with_state(shared)
}

async fn record_response(State(shared): State<Arc<Shared>>, request: Request, next: Next) -> Response {
    let route = request.extensions().get::<MatchedPath>().cloned();
    let response = next.run(request).await;
    let route = route.as_ref().map_or("other", MatchedPath::as_str);
    shared.metrics.count_response(route, response.status().as_u16());
    response.extensions().get().inspect(|error| errors::log(route, error));
    response
}

async fn health(State(shared): State<Arc<Shared>>) -> Result<Json<Value>, ApiError> {
    shared.check_health().map(|()| Json(json!({"status": "ok"})))
}

async fn show_metrics(State(shared): State<Arc<Shared>>) -> Result<impl IntoResponse, ApiError> {
    let text = shared.metrics.render(shared.service.current_load(), shared.places_taken());
    Ok(([(CONTENT_TYPE, metrics::CONTENT_TYPE)], text.map_err(|error| ApiError::new(500, error))?))
}

async fn list_models(State(shared): State<Arc<Shared>>) -> Json<Value> {
    Json(
        json!({"object": "list", "data": shared.deployment.names().map(|name| describe_model(&shared, name)).collect::<Value>()}),
    )
}

async fn show_model(State(shared): State<Arc<Shared>>, Path(name): Path<String>) -> Result<Json<Value>, ApiError> {
    let adapter = shared.deployment.adapter(Some(&name), None)?;
    Ok(Json(describe_model(&shared, adapter.as_ref().unwrap_or(&shared.deployment.name))))
}

/// vLLM's benchmark takes its tokenizer from `root`.
fn describe_model(shared: &Shared, name: &str) -> Value {
    let base = &shared.deployment.name;
    let parent = (name != base).then_some(base);
    json!({"id": name, "object": "model", "created": shared.started, "owned_by": "specflow", "root": base, "parent": parent})
}
