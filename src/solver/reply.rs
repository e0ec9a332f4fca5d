//! A question for the controller alone: the request that it becomes, and its result as `chat --json` prints it.

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::fields::{BadField, Fields, field_names};
use crate::engine::{
    Conversation, DecodingOverrides, GenerateOutput, GenerateRequest, Overrides, PixelLimits, Platform, Sampling,
    StopFilter, TemplateOptions,
};

/// What only a reply takes. Its temperature, seed, adapter and [`DecodingOverrides`] are those of [`Overrides`].
#[derive(Clone, Debug, Default, Serialize, Deserialize, clap::Args)]
#[command(next_help_heading = "Replies")]
pub struct ReplyOverrides {
    /// The most tokens in a reply [default: the checkpoint's max_new_tokens, or 1024]
    #[arg(long)]
    pub max_tokens: Option<usize>,
    /// End a reply before this text; may be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub stop: Option<Vec<String>>,
    /// Go on past the model's stop token, up to the limit
    #[arg(long)]
    pub ignore_eos: bool,
    /// Whether special tokens are left out of the text [default: true]
    #[arg(long, value_name = "BOOL")]
    pub skip_special_tokens: Option<bool>,
    #[command(flatten)]
    #[serde(flatten)]
    pub template: TemplateOptions,
    #[command(flatten)]
    #[serde(flatten)]
    pub pixels: PixelLimits,
}

impl ReplyOverrides {
    /// Whether a reply takes this field of [`Overrides`].
    pub fn shares(name: &str) -> bool {
        ["temperature", "seed", "lora"].contains(&name)
            || field_names(&DecodingOverrides::default()).iter().any(|own| own == name)
    }

    /// Takes what a reply may set out of `fields`.
    pub fn overlaid(&self, shared: Overrides, fields: &mut Fields) -> Result<(Self, Overrides)> {
        Ok((fields.overlay(self.clone())?, fields.overlay_some(shared, Self::shares)?))
    }

    pub fn stop_filter(&self) -> Result<StopFilter> {
        StopFilter::new(self.stop.clone().unwrap_or_default()).context(BadField("stop".into()))
    }

    pub fn check(&self) -> Result<()> {
        ensure!(
            self.max_tokens != Some(0),
            anyhow::anyhow!("it must be at least 1").context(BadField("max_tokens".into()))
        );
        self.stop_filter().and(self.pixels.check())
    }

    /// `defaults` are the checkpoint's own.
    pub fn request(&self, messages: Conversation, shared: &Overrides, defaults: Sampling) -> Result<GenerateRequest> {
        self.check()?;
        let temperature = shared.temperature.unwrap_or(defaults.temperature);
        Ok(GenerateRequest {
            messages,
            template: self.template.clone(),
            pixels: self.pixels,
            lora: shared.flow.lora.clone(),
            sampling: shared.decoding.sampling.apply(Sampling { temperature, ..defaults })?,
            max_tokens: self.max_tokens.unwrap_or(defaults.max_tokens()),
            seed: shared.flow.seed,
            constraint: shared.decoding.structured_outputs.clone(),
            stop: self.stop_filter()?,
            ignore_eos: self.ignore_eos,
            keep_special_tokens: self.skip_special_tokens == Some(false),
            ..GenerateRequest::default()
        })
    }
}

#[derive(Serialize)]
pub struct ReplyReport<'a> {
    #[serde(flatten)]
    pub output: &'a GenerateOutput,
    #[serde(flatten)]
    pub platform: Platform,
}
