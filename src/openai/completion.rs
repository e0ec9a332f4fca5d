//! The response to a chat request.

use serde_json::{Value, json};

use super::{ApiError, unix_time};
use crate::digest::random_seed;
use crate::engine::{
    Ending, EpisodeOutput, FinishReason, GeneratedToken, Logprob, Output, Platform, StopFilter, Watch,
};
use crate::solver::{Problem, Report};

pub(super) const THOUGHT_SEPARATOR: &str = "\n\n";

/// What is kept of a request while its work runs.
pub struct Completion {
    id: String,
    created: u64,
    model: String,
    platform: Platform,
    pub(super) problem: Option<Problem>,
    /// The engine applies it to a reply. An episode's content is known only at its end.
    stop: StopFilter,
    watch: Watch,
    pub(super) streams_usage: bool,
}

/// What a whole response and the end of a stream both tell.
pub(super) struct Answer {
    pub content: String,
    /// That of a Thinking model's reply.
    pub reasoning: Option<String>,
    pub ending: Ending,
    pub usage: Value,
    pub report: Option<Report>,
}

impl Completion {
    pub(super) fn new(
        model: &str,
        platform: Platform,
        problem: Option<Problem>,
        stop: StopFilter,
        watch: Watch,
        streams_usage: bool,
    ) -> Self {
        let created = unix_time();
        let id = format!("chatcmpl-{:016x}", random_seed());
        Self { id, created, model: model.into(), platform, problem, stop, watch, streams_usage }
    }

    /// The body of the response. `tokens` are those of all of the work's [`Token`](crate::engine::Event::Token) events.
    pub fn respond(&self, output: &Output, tokens: &[GeneratedToken]) -> Result<Value, ApiError> {
        let Answer { content, reasoning, ending, usage, report } = self.answer(output)?;
        let mut message = reasoning.as_deref().map_or(json!({}), reasoning_fields);
        (message["role"], message["content"]) = ("assistant".into(), content.into());
        if let Some(report) = &report {
            message["reasoning_content"] = report.thoughts.join(THOUGHT_SEPARATOR).into();
        }
        let logprobs = self.logprobs(tokens);
        let choice = json!({"index": 0, "message": message, "logprobs": logprobs, "finish_reason": ending});
        let mut body = self.envelope("chat.completion", json!([choice]), report.as_ref());
        body["usage"] = usage;
        Ok(body)
    }

    pub(super) fn envelope(&self, object: &str, choices: Value, report: Option<&Report>) -> Value {
        let Self { id, created, model, .. } = self;
        let mut body = json!({"id": id, "object": object, "created": created, "model": model, "choices": choices});
        if let Some(report) = report {
            body["specflow"] = json!(report);
        }
        body
    }

    pub(super) fn logprobs(&self, tokens: &[GeneratedToken]) -> Value {
        let entry = |token: &GeneratedToken| {
            let (chosen, likeliest) = token.logprobs.split_first()?;
            let mut entry = describe_token(chosen);
            entry["top_logprobs"] = likeliest.iter().map(describe_token).collect();
            Some(entry)
        };
        match self.watch {
            Watch::Logprobs(_) => json!({"content": tokens.iter().filter_map(entry).collect::<Value>()}),
            Watch::Nothing | Watch::Text => Value::Null,
        }
    }

    pub(super) fn answer(&self, output: &Output) -> Result<Answer, ApiError> {
        match (output, &self.problem) {
            (Output::Generate(reply), _) => {
                let usage = usage(reply.prompt_tokens, reply.token_ids.len(), 0);
                Ok(Answer {
                    content: reply.text.clone(),
                    reasoning: reply.reasoning.clone(),
                    ending: reply.finish_reason,
                    usage,
                    report: None,
                })
            }
            (Output::Episode(outcome), Some(problem)) => Ok(self.episode_answer(problem, outcome)),
            _ => Err(ApiError::new(500, "the output is not that of this request")),
        }
    }

    fn episode_answer(&self, problem: &Problem, outcome: &EpisodeOutput) -> Answer {
        let report = Report::new(problem, outcome, self.platform);
        // A level is judged by its plan, whatever else the model says, unless a structured answer was asked for.
        let is_wanted = problem.level.is_none() || report.plan.is_empty() || problem.is_constrained();
        let answer = report.answer.clone().filter(|_| is_wanted);
        let content = self.stop.clone().finish(&answer.unwrap_or_else(|| report.plan.join(" ")));
        let was_cut = outcome.hops.last().is_some_and(|hop| hop.thought_tokens >= problem.settings.max_thought_tokens);
        let ending = match outcome.finish_reason {
            FinishReason::Done | FinishReason::Stalled if !was_cut => Ending::Stop,
            _ => Ending::Length,
        };
        let (prompt_tokens, written) = episode_token_counts(outcome);
        Answer { content, reasoning: None, ending, usage: usage(prompt_tokens, written, written), report: Some(report) }
    }
}

/// vLLM has had two names for the field, and clients know one or the other.
pub(super) fn reasoning_fields(text: &str) -> Value {
    json!({"reasoning": text, "reasoning_content": text})
}

/// The tokens of the prompt, and those that were written.
pub fn token_counts(output: &Output) -> (usize, usize) {
    match output {
        Output::Episode(outcome) => episode_token_counts(outcome),
        Output::Generate(reply) => (reply.prompt_tokens, reply.token_ids.len()),
        Output::Edit(_) => (0, 0),
    }
}

/// Later prompts only repeat the first one and the thoughts.
fn episode_token_counts(EpisodeOutput { hops, .. }: &EpisodeOutput) -> (usize, usize) {
    (hops.first().map_or(0, |hop| hop.prompt_tokens), hops.iter().map(|hop| hop.thought_tokens).sum())
}

fn usage(prompt_tokens: usize, completion_tokens: usize, reasoning_tokens: usize) -> Value {
    json!({
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "completion_tokens_details": {"reasoning_tokens": reasoning_tokens},
    })
}

fn describe_token(Logprob { token, logprob }: &Logprob) -> Value {
    // The bytes of part of a character are lost in its spelling. JSON has no infinity, and OpenAI's floor is -9999.
    let bytes = (!token.contains(char::REPLACEMENT_CHARACTER)).then_some(token.as_bytes());
    json!({"token": token, "logprob": logprob.max(-9999.0), "bytes": bytes})
}
