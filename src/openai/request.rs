//! The body of `/v1/chat/completions`, and the work that it asks for.

use anyhow::Context;
use serde_json::{Map, Value};

use super::deployment::{DEFAULT_MAX_TOKENS, MAX_STEPS};
use super::episode::pose_episode;
use super::messages::read_conversation;
use super::unsupported::{refuse_others, refuse_unsupported};
use super::{ApiError, Completion, Deployment};
use crate::engine::{EpisodeRequest, GenerateRequest, Watch, Work};
use crate::json::check_value_count;
use crate::solver::{Fields, Overrides, ReplyOverrides, field_names};

/// Several times as many as the longest conversation has.
const MAX_JSON_VALUES: usize = 100_000;
const MAX_TOP_LOGPROBS: usize = 20;
/// What an episode takes of a reply's settings.
const ALSO_FOR_EPISODES: [&str; 2] = ["max_tokens", "stop"];

pub struct ChatRequest {
    pub model: Option<String>,
    messages: Vec<Value>,
    streams: bool,
    /// The settings, and whatever is not supported.
    fields: Fields,
}

impl ChatRequest {
    pub fn parse(body: &[u8]) -> Result<Self, ApiError> {
        let text = encoding_rs::UTF_8.decode(body).0;
        check_value_count(&text, MAX_JSON_VALUES).context("cannot read the body")?;
        Self::new(serde_json::from_str(&text).context("the body is not valid JSON")?)
    }

    pub fn new(body: Value) -> Result<Self, ApiError> {
        let Value::Object(body) = body else { return Err(ApiError::new(400, "the body must be a JSON object")) };
        let mut fields = Fields::new(body)?;
        let (model, messages) = (fields.optional("model")?, fields.required("messages")?);
        Ok(Self { model, messages, streams: fields.optional("stream")? == Some(true), fields })
    }

    pub fn streams(&self) -> bool {
        self.streams
    }

    pub fn has_pictures(&self) -> bool {
        let mut parts = self.messages.iter().filter_map(|message| message["content"].as_array()).flatten();
        parts.any(|part| part["type"] != "text")
    }

    /// Decodes the pictures, so it may take a while. `default_seed` serves a request that has none.
    pub fn prepare(mut self, deployment: &Deployment, default_seed: u64) -> Result<(Work, Completion), ApiError> {
        let (watch, streams_usage) = (self.watch()?, self.streams_usage()?);
        let for_episodes = self.given(&deployment.overrides, |name| !ReplyOverrides::shares(name));
        let for_replies = self.given(&deployment.reply, |name| !ALSO_FOR_EPISODES.contains(&name));
        let (overrides, reply) = (self.overrides(deployment, default_seed)?, self.reply(deployment)?);
        refuse_unsupported(&self.fields.left)?;

        let bad_messages = |error| ApiError::invalid("messages", error);
        let messages = read_conversation(&self.messages, deployment.pictures.as_deref()).map_err(bad_messages)?;
        let (work, problem) = match pose_episode(&messages, &deployment.model, &overrides).map_err(bad_messages)? {
            Some((mut problem, request)) => {
                refuse_unsupported(&for_replies)?;
                let limit = &mut problem.settings.max_thought_tokens;
                *limit = reply.max_tokens.map_or(*limit, |most| most.min(*limit));
                (Work::Episode(EpisodeRequest { settings: problem.settings.clone(), watch, ..request }), Some(problem))
            }
            None => {
                if let Some(name) = for_episodes.keys().next() {
                    let cause = format!("`{name}` is a setting of episodes, and this request starts none");
                    return Err(ApiError::invalid(name, cause));
                }
                (
                    Work::Generate(GenerateRequest {
                        watch,
                        ..reply.request(messages, &overrides, deployment.sampling)?
                    }),
                    None,
                )
            }
        };
        let model = overrides.flow.lora.as_ref().unwrap_or(&deployment.name);
        Ok((work, Completion::new(model, deployment.platform, problem, reply.stop_filter()?, watch, streams_usage)))
    }

    /// Those fields of the request that are among `settings`.
    fn given(&self, settings: &impl serde::Serialize, is_wanted: impl Fn(&str) -> bool) -> Map<String, Value> {
        let names = field_names(settings).into_iter().filter(|name| is_wanted(name));
        names.filter_map(|name| Some((name.clone(), self.fields.left.get(&name)?.clone()))).collect()
    }

    fn overrides(&mut self, deployment: &Deployment, default_seed: u64) -> Result<Overrides, ApiError> {
        if self.fields.left.get("steps").and_then(Value::as_u64) > Some(MAX_STEPS as u64) {
            return Err(ApiError::invalid("steps", format!("bad `steps`: it must be from 1 to {MAX_STEPS}")));
        }
        let mut overrides = deployment.overrides.clone();
        overrides.flow.seed = default_seed;
        overrides = self.fields.overlay(overrides)?;
        overrides.flow.lora = deployment.adapter(self.model.as_deref(), overrides.flow.lora)?;
        overrides.decoding.sampling.apply(deployment.sampling)?;
        Ok(overrides)
    }

    fn reply(&mut self, deployment: &Deployment) -> Result<ReplyOverrides, ApiError> {
        let most = deployment.reply.max_tokens.unwrap_or(DEFAULT_MAX_TOKENS);
        let defaults = ReplyOverrides { max_tokens: deployment.sampling.max_new_tokens, ..deployment.reply.clone() };
        let reply = self.fields.overlay(defaults)?;
        reply.check()?;
        Ok(ReplyOverrides { max_tokens: Some(reply.max_tokens.map_or(most, |asked| asked.min(most))), ..reply })
    }

    fn streams_usage(&mut self) -> Result<bool, ApiError> {
        let options: Value = self.fields.optional("stream_options")?.unwrap_or_default();
        refuse_others(&options, &["include_usage"])
            .map_err(|error| ApiError::invalid("stream_options", error.context("bad `stream_options`")))?;
        Ok(options["include_usage"] == true)
    }

    fn watch(&mut self) -> Result<Watch, ApiError> {
        match (self.fields.optional("logprobs")? == Some(true), self.fields.optional("top_logprobs")?.unwrap_or(0)) {
            (true, count @ ..=MAX_TOP_LOGPROBS) => Ok(Watch::Logprobs(count)),
            (false, 0) if self.streams => Ok(Watch::Text),
            (false, 0) => Ok(Watch::Nothing),
            _ => Err(ApiError::invalid(
                "top_logprobs",
                format!("`top_logprobs` must be at most {MAX_TOP_LOGPROBS}, and needs `logprobs` to be true"),
            )),
        }
    }
}
