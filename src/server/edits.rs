//! `POST /v1/images/edits`.

use std::sync::Arc;

use axum::Json;
use axum::extract::multipart::MultipartError;
use axum::extract::{FromRequest, Multipart, Request, State};
use serde_json::Value;

use super::call::Call;
use super::errors::unreadable_body;
use super::state::Shared;
use crate::openai::{ApiError, EditForm};

pub(super) async fn edit(State(shared): State<Arc<Shared>>, request: Request) -> Result<Json<Value>, ApiError> {
    let (place, form) = shared.admit(true, read_form(request)).await?;
    let (call, responder) =
        Call::start(shared.clone(), place, |shared, _| form.prepare(&shared.deployment, shared.next_seed())).await?;
    call.finish(move |output, _| responder.respond(output, &shared.deployment)).await.map(Json)
}

async fn read_form(request: Request) -> Result<EditForm, ApiError> {
    let not_a_form = |_| ApiError::new(400, "the body must be multipart/form-data");
    let unreadable = |error: MultipartError| unreadable_body(error.status(), error.body_text());
    let mut fields = Multipart::from_request(request, &()).await.map_err(not_a_form)?;
    let (mut form, mut checked) = (EditForm::default(), Ok(()));
    // A client that is still sending would miss a refusal, so the form is read to its end.
    while let Some(field) = fields.next_field().await.map_err(unreadable)? {
        let name = field.name().unwrap_or_default().to_owned();
        let bytes = field.bytes().await.map_err(unreadable)?;
        checked = checked.and_then(|()| form.set(&name, bytes.into()));
    }
    checked.map(|()| form)
}
