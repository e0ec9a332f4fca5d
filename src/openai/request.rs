//! The body of `/v1/chat/completions`, and the work that it asks for.

use anyhow::Context;
use serde::Deserialize;
use serde_json::{Map, Number, Value};

use super::episode::pose_episode;
use super::messages::read_conversation;
use super::unsupported::{refuse_others, refuse_unsupported};
use super::{ApiError, Completion, Deployment, MAX_STEPS};
use crate::engine::{GenerateRequest, Sampling, StopFilter, Watch, Work};
use crate::json::check_value_count;
use crate::solver::{Overrides, set_field};

/// Several times as many as the longest conversation has.
const MAX_JSON_VALUES: usize = 100_000;
const MAX_TOP_LOGPROBS: usize = 20;

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string or a list of strings")]
enum Stop {
    One(String),
    Many(Vec<String>),
}

/// Null means the same as leaving a parameter out.
#[derive(Deserialize)]
pub struct ChatRequest {
    pub model: Option<String>,
    messages: Vec<Value>,
    temperature: Option<f32>,
    top_p: Option<f32>,
    top_k: Option<i64>,
    min_p: Option<f32>,
    repetition_penalty: Option<f32>,
    seed: Option<Number>,
    stop: Option<Stop>,
    max_tokens: Option<usize>,
    max_completion_tokens: Option<usize>,
    logprobs: Option<bool>,
    top_logprobs: Option<usize>,
    stream: Option<bool>,
    #[serde(default)]
    stream_options: Value,
    /// An episode's settings, and whatever is not supported.
    #[serde(flatten)]
    others: Map<String, Value>,
}

impl ChatRequest {
    pub fn parse(body: &[u8]) -> Result<Self, ApiError> {
        let text = encoding_rs::UTF_8.decode(body).0;
        check_value_count(&text, MAX_JSON_VALUES).context("cannot read the body")?;
        Self::new(serde_json::from_str(&text).context("the body is not valid JSON")?)
    }

    pub fn new(body: Value) -> Result<Self, ApiError> {
        if !body.is_object() {
            return Err(ApiError::new(400, "the body must be a JSON object"));
        }
        serde_path_to_error::deserialize(body).map_err(|error| match error.path().iter().next() {
            Some(_) => ApiError::invalid(&error.path().to_string(), error),
            None => ApiError::new(400, error),
        })
    }

    pub fn streams(&self) -> bool {
        self.stream == Some(true)
    }

    /// Decodes the pictures, so it may take a while. `default_seed` serves a request that has none.
    pub fn prepare(mut self, deployment: &Deployment, default_seed: u64) -> Result<(Work, Completion), ApiError> {
        let (seed, max_tokens) = (self.seed(default_seed)?, self.max_tokens(deployment)?);
        let (stop, mut overrides) = (self.stop()?, deployment.overrides.clone());
        let (watch, episode_setting) = (self.watch()?, self.take_settings(&mut overrides)?);
        refuse_unsupported(&self.others)?;
        refuse_others(&self.stream_options, &["include_usage"])
            .map_err(|error| ApiError::invalid("stream_options", error.context("bad `stream_options`")))?;
        (overrides.temperature, overrides.flow.seed) = (self.temperature.or(overrides.temperature), seed);
        let sampling = self.sampling(deployment.sampling, overrides.temperature)?;

        let bad_messages = |error| ApiError::invalid("messages", error);
        let messages = read_conversation(&self.messages).map_err(bad_messages)?;
        let (work, problem) = match pose_episode(&messages, &deployment.model, &overrides).map_err(bad_messages)? {
            Some((mut problem, mut request)) => {
                problem.settings.max_thought_tokens = problem.settings.max_thought_tokens.min(max_tokens);
                (request.settings, request.sampling, request.watch) = (problem.settings.clone(), Some(sampling), watch);
                (Work::Episode(request), Some(problem))
            }
            None => {
                if let Some(name) = episode_setting {
                    let cause = format!("`{name}` is a setting of episodes, and this request starts none");
                    return Err(ApiError::invalid(&name, cause));
                }
                let (choices, stop) = (Vec::new(), stop.clone());
                let turn =
                    GenerateRequest { messages, sampling, max_tokens, seed, choices, stop, watch, record: false };
                (Work::Generate(turn), None)
            }
        };
        let streams_usage = self.stream_options["include_usage"] == true;
        Ok((work, Completion::new(deployment, problem, stop, watch, streams_usage)))
    }

    /// Moves the settings of an episode into `overrides`, and returns the name of one if there are any.
    fn take_settings(&mut self, overrides: &mut Overrides) -> Result<Option<String>, ApiError> {
        let mut taken = None;
        for (name, value) in std::mem::take(&mut self.others).into_iter().filter(|(_, value)| !value.is_null()) {
            let invalid = |cause| ApiError::invalid(&name, format!("bad `{name}`: {cause}"));
            if name == "steps" && value.as_u64() > Some(MAX_STEPS as u64) {
                return Err(invalid(format!("it must be from 1 to {MAX_STEPS}")));
            }
            if set_field(overrides, &name, value.clone()).map_err(|error| invalid(error.to_string()))? {
                taken = Some(name);
            } else {
                self.others.insert(name, value);
            }
        }
        Ok(taken)
    }

    fn seed(&self, default: u64) -> Result<u64, ApiError> {
        let Some(seed) = &self.seed else { return Ok(default) };
        let whole = seed.as_u64().or(seed.as_i64().map(i64::cast_unsigned));
        whole.ok_or_else(|| ApiError::invalid("seed", "`seed` must be a whole number of 64 bits"))
    }

    fn max_tokens(&self, deployment: &Deployment) -> Result<usize, ApiError> {
        let most = deployment.max_tokens;
        let (name, asked) = match self.max_completion_tokens {
            Some(asked) => ("max_completion_tokens", asked),
            None => ("max_tokens", self.max_tokens.or(deployment.sampling.max_new_tokens).unwrap_or(most)),
        };
        if asked == 0 {
            Err(ApiError::invalid(name, format!("`{name}` must be at least 1")))
        } else {
            Ok(asked.min(most))
        }
    }

    fn stop(&self) -> Result<StopFilter, ApiError> {
        let sequences = match &self.stop {
            None => Vec::new(),
            Some(Stop::One(sequence)) => vec![sequence.clone()],
            Some(Stop::Many(sequences)) => sequences.clone(),
        };
        StopFilter::new(sequences).map_err(|error| ApiError::invalid("stop", error))
    }

    fn watch(&self) -> Result<Watch, ApiError> {
        match (self.logprobs == Some(true), self.top_logprobs.unwrap_or(0)) {
            (true, count @ ..=MAX_TOP_LOGPROBS) => Ok(Watch::Logprobs(count)),
            (false, 0) if self.streams() => Ok(Watch::Text),
            (false, 0) => Ok(Watch::Nothing),
            _ => Err(ApiError::invalid(
                "top_logprobs",
                format!("`top_logprobs` must be at most {MAX_TOP_LOGPROBS}, and needs `logprobs` to be true"),
            )),
        }
    }

    fn sampling(&self, defaults: Sampling, temperature: Option<f32>) -> Result<Sampling, ApiError> {
        let sampling = Sampling {
            temperature: temperature.unwrap_or(defaults.temperature),
            // vLLM's clients send -1 to keep every token.
            top_k: self.top_k.map_or(defaults.top_k, |count| count.try_into().unwrap_or(0)),
            top_p: self.top_p.unwrap_or(defaults.top_p),
            min_p: self.min_p.unwrap_or(defaults.min_p),
            repetition_penalty: self.repetition_penalty.unwrap_or(defaults.repetition_penalty),
            ..defaults
        };
        sampling.check()?;
        Ok(sampling)
    }
}
