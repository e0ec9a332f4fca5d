//! The model that requests are put to, and their defaults.

use std::path::PathBuf;
use std::time::{SystemTime, UNIX_EPOCH};

use itertools::Itertools;

use super::ApiError;
use crate::engine::{Model, Platform, Sampling};
use crate::solver::{Overrides, ReplyOverrides};

/// A reply holds pages for all of its limit from the start, so a whole context for each would let few run at once.
pub const DEFAULT_MAX_TOKENS: usize = 4096;

/// More would let one request hold a device for a long time, and gain nothing.
pub(super) const MAX_STEPS: usize = 100;

pub struct Deployment {
    pub name: String,
    /// Whether a request must use that name. It always must if there are named adapters to tell it from.
    pub checks_name: bool,
    pub model: Model,
    pub overrides: Overrides,
    /// A request's limit of tokens is clamped to the one here.
    pub reply: ReplyOverrides,
    /// The controller checkpoint's own settings.
    pub sampling: Sampling,
    pub platform: Platform,
    /// The folder whose files a request may name as its pictures. A server has none.
    pub pictures: Option<PathBuf>,
}

impl Deployment {
    pub fn new(name: &str, model: Model, overrides: Overrides, sampling: Sampling, platform: Platform) -> Self {
        let (name, reply) = (name.into(), ReplyOverrides::default());
        Self { name, checks_name: false, model, overrides, reply, sampling, platform, pictures: None }
    }

    /// The model's own, then those of its adapters.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        [self.name.as_str()].into_iter().chain(self.model.adapter_names())
    }

    /// The adapter that a request chooses by its `model`, or by its `lora`.
    pub fn adapter(&self, model: Option<&str>, lora: Option<String>) -> Result<Option<String>, ApiError> {
        let Some(model) = model.filter(|&model| model != self.name) else { return Ok(lora) };
        if self.model.adapter_names().contains(&model) {
            let agrees = lora.is_none_or(|lora| lora == model);
            return agrees
                .then(|| Some(model.into()))
                .ok_or(ApiError::invalid("lora", "`model` names another adapter"));
        }
        if self.checks_name || !self.model.lora_modules.is_empty() {
            let cause = format!("there is no model {model:?}, only {:?}", self.names().format(", "));
            return Err(ApiError::new(404, cause).with_code("model_not_found"));
        }
        Ok(lora)
    }
}

pub fn unix_time() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |elapsed| elapsed.as_secs())
}
