//! The response to a chat request, as the chunks of a stream.

use serde_json::{Value, json};

use super::completion::{Answer, THOUGHT_SEPARATOR, reasoning_fields};
use super::{ApiError, Completion};
use crate::engine::{Ending, GeneratedToken, Output};
use crate::solver::Report;

const OBJECT: &str = "chat.completion.chunk";

/// Joined, its deltas are the message of [`Completion::respond`].
pub struct Chunks {
    completion: Completion,
    /// The bytes sent of the reply, or of the thought being written.
    sent: usize,
    sent_of_reasoning: usize,
    owes_separator: bool,
}

impl Chunks {
    pub fn new(completion: Completion) -> Self {
        Self { completion, sent: 0, sent_of_reasoning: 0, owes_separator: false }
    }

    pub fn opening(&self) -> Value {
        self.chunk(json!({"role": "assistant", "content": ""}), Value::Null, None, None)
    }

    pub fn token(&mut self, token: GeneratedToken) -> Option<Value> {
        let logprobs = self.completion.logprobs(std::slice::from_ref(&token));
        let text = self.separated(&token.piece);
        let (delta, sent) = match (&self.completion.problem, token.is_reasoning) {
            (Some(_), _) => (json!({"reasoning_content": text}), &mut self.sent),
            (None, true) => (reasoning_fields(&text), &mut self.sent_of_reasoning),
            (None, false) => (json!({"content": text}), &mut self.sent),
        };
        *sent += token.piece.len();
        (!text.is_empty() || !logprobs.is_null()).then(|| self.chunk(delta, logprobs, None, None))
    }

    /// Sends what the thought's tokens have not.
    pub fn thought(&mut self, thought: &str) -> Option<Value> {
        let rest = self.separated(thought.get(self.sent..).unwrap_or_default());
        (self.sent, self.owes_separator) = (0, true);
        (!rest.is_empty()).then(|| self.chunk(json!({"reasoning_content": rest}), Value::Null, None, None))
    }

    pub fn closing(&self, output: &Output) -> Result<Vec<Value>, ApiError> {
        let Answer { content, reasoning, ending, usage, report } = self.completion.answer(output)?;
        let rest = |text: &str, sent: usize| text.get(sent..).filter(|rest| !rest.is_empty()).map(String::from);
        let reasoning = reasoning.and_then(|text| rest(&text, self.sent_of_reasoning)).as_deref().map(reasoning_fields);
        let deltas = reasoning.into_iter().chain(rest(&content, self.sent).map(|rest| json!({"content": rest})));
        let mut chunks: Vec<_> = deltas.map(|delta| self.chunk(delta, Value::Null, None, None)).collect();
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
