//! A checkpoint's `generation_config.json`. What transformers would act on is applied or refused.

use anyhow::{Context, Result, bail};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::Sampling;
use super::declare::take;
use crate::weights::Folder;

const FILE_NAME: &str = "generation_config.json";

#[derive(Deserialize)]
#[serde(untagged)]
enum OneOrMany {
    One(u32),
    Many(Vec<u32>),
}

/// The checkpoint's stop tokens and its way of sampling.
pub(super) fn read(folder: &Folder) -> Result<(Vec<u32>, Sampling)> {
    let name = if folder.contains(FILE_NAME) { FILE_NAME } else { "config.json" };
    let mut fields = folder.optional_fields(name)?;
    if let Some(Value::Object(text_fields)) = fields.remove("text_config") {
        text_fields.into_iter().for_each(|(name, value)| _ = fields.entry(name).or_insert(value));
        fields.retain(|_, value| !value.is_null());
    }
    parse(fields).with_context(|| format!("cannot use {}", folder.join(name)))
}

fn parse(mut fields: Map<String, Value>) -> Result<(Vec<u32>, Sampling)> {
    if let Some((name, value)) = fields.iter().find(|(name, value)| is_unsupported(name, value)) {
        bail!("it sets {name} to {value}, which is not supported: remove that setting");
    }
    let stop_tokens = match take(&mut fields, "eos_token_id")? {
        None => Vec::new(),
        Some(OneOrMany::One(id)) => vec![id],
        Some(OneOrMany::Many(ids)) => ids,
    };
    let (samples, temperature) = (take(&mut fields, "do_sample")?, take(&mut fields, "temperature")?);
    let temperature = if samples == Some(true) { temperature.unwrap_or(1.0) } else { 0.0 };
    let max_new_tokens = take(&mut fields, "max_new_tokens")?;
    Ok((stop_tokens, Sampling::take(&mut fields, temperature, max_new_tokens)?))
}

/// Whether the setting changes what transformers generates, and is not implemented here.
fn is_unsupported(name: &str, value: &Value) -> bool {
    match name {
        "num_beams" | "num_return_sequences" | "typical_p" | "encoder_repetition_penalty" | "guidance_scale" => {
            value.as_f64() != Some(1.0)
        }
        "min_length"
        | "min_new_tokens"
        | "no_repeat_ngram_size"
        | "encoder_no_repeat_ngram_size"
        | "epsilon_cutoff"
        | "eta_cutoff"
        | "penalty_alpha" => value.as_f64() != Some(0.0),
        "bad_words_ids"
        | "force_words_ids"
        | "suppress_tokens"
        | "begin_suppress_tokens"
        | "sequence_bias"
        | "stop_strings"
        | "constraints" => *value != json!([]),
        "token_healing" => value == true,
        "top_h"
        | "forced_bos_token_id"
        | "forced_eos_token_id"
        | "exponential_decay_length_penalty"
        | "max_time"
        | "watermarking_config"
        | "dola_layers" => true,
        _ => false,
    }
}
