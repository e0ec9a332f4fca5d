//! One line of the results.

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::pictures::PictureHashes;
use super::row::{Fields, Label};
use crate::digest::Digest;

/// Why a row has no result.
pub enum Failure {
    /// It never reached the engine.
    Invalid(anyhow::Error),
    Failed(anyhow::Error),
    TimedOut {
        seconds: f64,
    },
}

impl Failure {
    fn code(&self) -> &'static str {
        match self {
            Self::Invalid(_) => "invalid_row",
            Self::Failed(_) => "failed",
            Self::TimedOut { .. } => "timeout",
        }
    }

    pub fn message(&self) -> String {
        match self {
            Self::Invalid(error) | Self::Failed(error) => format!("{error:#}"),
            Self::TimedOut { seconds } => format!("the row's own work did not finish in {seconds} s (--row-timeout)"),
        }
    }
}

pub struct Answer {
    pub label: Label,
    /// A plain row's fields, or the body of an OpenAI response.
    pub result: Result<Value, Failure>,
}

#[derive(Serialize)]
struct ResultLine {
    #[serde(flatten)]
    fields: Fields,
    #[serde(skip_serializing_if = "Option::is_none")]
    metadata: Option<Box<RawValue>>,
    line: u64,
    row_hash: Digest,
    #[serde(skip_serializing_if = "PictureHashes::is_empty")]
    picture_hashes: PictureHashes,
}

impl Answer {
    /// With its line end, so that one write appends it.
    pub fn into_line(self) -> serde_json::Result<String> {
        let Label { line, custom_id, hash, picture_hashes, metadata, is_openai } = self.label;
        let mut fields = Fields::new();
        let mut set = |name: &str, value| _ = fields.insert(name.into(), value);
        set("custom_id", custom_id);
        if is_openai {
            set("id", format!("batch_req_{hash}").into());
            set("response", Value::Null);
            set("error", Value::Null);
        }
        match self.result {
            Ok(Value::Object(own)) if !is_openai => own.into_iter().for_each(|(name, value)| set(&name, value)),
            Ok(body) => set("response", json!({"status_code": 200, "request_id": format!("req_{hash}"), "body": body})),
            Err(failure) => set("error", json!({"code": failure.code(), "message": failure.message()})),
        }
        Ok(serde_json::to_string(&ResultLine { fields, metadata, line, row_hash: hash, picture_hashes })? + "\n")
    }
}

/// What resuming and merging need of a line that was written earlier.
#[derive(Deserialize)]
pub struct Recorded {
    pub custom_id: Value,
    pub row_hash: Digest,
    #[serde(default)]
    pub picture_hashes: PictureHashes,
    pub error: Option<IgnoredAny>,
}
