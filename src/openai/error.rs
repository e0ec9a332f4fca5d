//! Errors in OpenAI's shape.

use std::fmt::{self, Display};

use serde_json::{Value, json};

use crate::engine::{EngineLost, NotFinite};
use crate::models::prompt::TooLong;
use crate::solver::BadField;

#[derive(Clone, Debug)]
pub struct ApiError {
    /// As in HTTP.
    pub status: u16,
    pub message: String,
    pub param: Option<String>,
    pub code: Option<&'static str>,
}

impl ApiError {
    pub fn new(status: u16, message: impl Display) -> Self {
        Self { status, message: format!("{message:#}"), param: None, code: None }
    }

    /// A 400 that names the parameter at fault.
    pub fn invalid(param: &str, message: impl Display) -> Self {
        Self { param: Some(param.into()), ..Self::new(400, message) }
    }

    pub fn with_code(self, code: &'static str) -> Self {
        Self { code: Some(code), ..self }
    }

    pub fn body(&self) -> Value {
        let kind = match self.status {
            401 => "authentication_error",
            403 => "permission_error",
            429 => "rate_limit_error",
            500.. => "server_error",
            _ => "invalid_request_error",
        };
        json!({"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}})
    }
}

impl From<anyhow::Error> for ApiError {
    fn from(error: anyhow::Error) -> Self {
        let status = if error.is::<EngineLost>() {
            503
        } else if error.is::<NotFinite>() {
            500
        } else {
            400
        };
        let param = error.downcast_ref().map(|BadField(name)| name.clone());
        Self { param, code: error.is::<TooLong>().then_some("context_length_exceeded"), ..Self::new(status, error) }
    }
}

impl Display for ApiError {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for ApiError {}
