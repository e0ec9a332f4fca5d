//! Errors as HTTP responses, and as lines of the log.

use std::io::Write;

use axum::Json;
use axum::http::StatusCode;
use axum::http::header::{RETRY_AFTER, WWW_AUTHENTICATE};
use axum::response::{IntoResponse, Response};

use crate::openai::ApiError;

/// No parameter that the server knows has a longer name.
const MAX_LOGGED_NAME: usize = 32;

pub(super) fn unreadable_body(status: StatusCode, cause: String) -> ApiError {
    match status {
        StatusCode::PAYLOAD_TOO_LARGE => ApiError::new(413, "the body is too large: see --max-body-mib"),
        _ => ApiError::new(400, format!("cannot read the body: {}", cause.to_lowercase())),
    }
}

/// `route` is one of the server's own. A refusal's message may quote the request, so only a failure's is logged.
pub(super) fn log(route: &str, ApiError { status, message, param, code }: &ApiError) {
    let is_name = |name: &&String| {
        name.len() <= MAX_LOGGED_NAME && name.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'_')
    };
    let mut line = format!("{:.0} route={route} status={status}", jiff::Timestamp::now());
    line.extend(code.map(|code| format!(" code={code}")));
    line.extend(param.as_ref().filter(is_name).map(|param| format!(" param={param}")));
    line.extend((*status >= 500).then(|| format!(" cause={message:?}")));
    // If standard error is closed there is no one to tell.
    _ = writeln!(std::io::stderr(), "{line}");
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let status = StatusCode::from_u16(self.status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        let advice = match status {
            StatusCode::UNAUTHORIZED => Some([(WWW_AUTHENTICATE, "Bearer")]),
            StatusCode::TOO_MANY_REQUESTS => Some([(RETRY_AFTER, "1")]),
            _ => None,
        };
        let mut response = (status, advice, Json(self.body())).into_response();
        response.extensions_mut().insert(self);
        response
    }
}
