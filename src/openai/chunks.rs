//! The response to a chat request, as the chunks of a stream.

use serde_json::{Value, json};

use super::completion::{Answer, THOUGHT_SEPARATOR};
use super::{ApiError, Completion};
use crate::engine::{Ending, GeneratedToken, Output};
use crate::solver::Report;

const OBJECT: &str = "chat.completion.chunk";

/// Joined, its deltas are the message of [`Completion::respond`].
pub struct Chunks {
    completion: Completion,
    /// The bytes sent of the reply, or of the thought being written.
    sent: usize,
    owes_separator: bool,
}

impl Chunks {
    pub fn new(completion: Completion) -> Self {
        Self { completion, sent: 0, owes_separator: false }
    }

    pub fn opening(&self) -> Value {
        self.chunk(json!({"role": "assistant", "content": ""}), Value::Null, None, None)
    }

    pub fn token(&mut self, token: GeneratedToken) -> Option<Value> {
        let logprobs = self.completion.logprobs(std::slice::from_ref(&token));
        let field = if self.completion.problem.is_some() { "reasoning_content" } else { "content" };
        let text = self.separated(&token.piece);
        self.sent += token.piece.len();
        (!text.is_empty() || !logprobs.is_null()).then(|| self.chunk(json!({field: text}), logprobs, None, None))
    }

    /// Sends what the thought's tokens have not.
    pub fn thought(&mut self, thought: &str) -> Option<Value> {
        let rest = self.separated(thought.get(self.sent..).unwrap_or_default());
        (self.sent, self.owes_separator) = (0, true);
        (!rest.is_empty()).then(|| self.chunk(json!({"reasoning_content": rest}), Value::Null, None, None))
    }

    pub fn closing(&self, output: &Output) -> Result<Vec<Value>, ApiError> {
        let Answer { content, ending, usage, report } = self.completion.answer(output)?;
        let rest = content.get(self.sent..).filter(|rest| !rest.is_empty());
        let mut chunks = Vec::from_iter(rest.map(|rest| self.chunk(json!({"content": rest}), Value::Null, None, None)));
        chunks.push(self.chunk(json!({}), Value::Null, Some(ending), report.as_ref()));
        if self.completion.streams_usage {
            let mut last = self.completion.envelope(OBJECT, json!([]), None);
            last["usage"] = usage;
            chunks.push(last);
        }
        Ok(chunks)
    }

    fn separated(&mut self, text: &str) -> String {
        [if std::mem::take(&mut self.owes_separator) { THOUGHT_SEPARATOR } else { "" }, text].concat()
    }

    fn chunk(&self, delta: Value, logprobs: Value, ending: Option<Ending>, report: Option<&Report>) -> Value {
        let choice = json!({"index": 0, "delta": delta, "logprobs": logprobs, "finish_reason": ending});
        self.completion.envelope(OBJECT, json!([choice]), report)
    }
}
