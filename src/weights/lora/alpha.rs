//! The scale of a module that has no `.alpha` tensor.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use fancy_regex::Regex;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::weights::Folder;

pub const PEFT_CONFIG: &str = "adapter_config.json";

const DIFFUSERS_HEADER: &str = "lora_adapter_metadata";
/// PEFT's default for both the alpha and the rank.
const PEFT_DEFAULT: f64 = 8.0;
/// These initialisations change the base model, so their adapters do not fit the published weights.
const BASE_CHANGING_INITS: [&str; 6] = ["pissa", "olora", "corda", "astra", "loftq", "lora_ga"];
/// These settings make a variant that cannot be merged as a LoRA.
const VARIANTS: [(&str, &str); 6] = [
    ("alora_invocation_tokens", "aLoRA"),
    ("arrow_config", "Arrow"),
    ("kasa_config", "KaSA"),
    ("layer_replication", "a model with repeated layers"),
    ("use_bdlora", "BD-LoRA"),
    ("use_qalora", "QA-LoRA"),
];

pub enum AlphaRule {
    Config(Config),
    /// Alpha equals the rank.
    Rank,
    /// A PEFT adapter without its config. A guess would be off by 4 for the defaults of ms-swift.
    Lost,
}

impl AlphaRule {
    /// `peft_folder` is where the file lies, if PEFT wrote it.
    pub fn find(metadata: &HashMap<String, String>, peft_folder: Option<&Folder>) -> Result<Self> {
        let (source, text) = match (metadata.get(DIFFUSERS_HEADER), peft_folder) {
            (Some(header), _) => (DIFFUSERS_HEADER, header.clone()),
            (None, Some(folder)) if folder.contains(PEFT_CONFIG) => (PEFT_CONFIG, folder.text(PEFT_CONFIG)?),
            (None, Some(_)) => return Ok(Self::Lost),
            (None, None) => return Ok(Self::Rank),
        };
        Self::parse(&text).with_context(|| format!("cannot use its {source}"))
    }

    fn parse(text: &str) -> Result<Self> {
        let fields: Map<String, Value> = serde_json::from_str(text)?;
        if fields.is_empty() {
            return Ok(Self::Rank);
        }
        let fields = fields.into_iter().map(|(name, value)| (name.trim_start_matches("transformer.").into(), value));
        Config::new(serde_json::from_value(Value::Object(fields.collect()))?).map(Self::Config)
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Fields {
    peft_type: Option<String>,
    /// LoKr calls it `alpha`.
    #[serde(alias = "alpha")]
    lora_alpha: Option<f64>,
    r: Option<f64>,
    rank_pattern: Option<Map<String, Value>>,
    alpha_pattern: Option<Map<String, Value>>,
    use_rslora: bool,
    init_lora_weights: Value,
    #[serde(flatten)]
    others: Map<String, Value>,
}

/// A number that may differ from module to module.
struct ByModule {
    default: f64,
    /// The first that matches a module overrides the default.
    patterns: Vec<(Regex, f64)>,
}

impl ByModule {
    fn new(default: Option<f64>, patterns: Option<Map<String, Value>>) -> Result<Self> {
        let pattern = |(key, value): (&String, &Value)| {
            let regex = Regex::new(&format!(r"^(.*\.)?({key})$"));
            regex.ok().zip(value.as_f64()).with_context(|| format!("the pattern {key} is malformed"))
        };
        let patterns = patterns.iter().flatten().map(pattern).collect::<Result<_>>()?;
        Ok(Self { default: default.unwrap_or(PEFT_DEFAULT), patterns })
    }

    fn get(&self, module: &str) -> Result<f64> {
        for (pattern, value) in &self.patterns {
            if pattern.is_match(module).with_context(|| format!("cannot match {pattern} against {module}"))? {
                return Ok(*value);
            }
        }
        Ok(self.default)
    }
}

pub struct Config {
    alpha: ByModule,
    rank: ByModule,
    is_rank_stabilised: bool,
}

impl Config {
    fn new(fields: Fields) -> Result<Self> {
        let method = fields.peft_type.as_deref().unwrap_or("LORA");
        ensure!(matches!(method, "LORA" | "LOKR"), "peft_type is {method}, and only LORA and LOKR are supported");
        for (name, variant) in VARIANTS {
            let is_unset = fields.others.get(name).is_none_or(|value| value.is_null() || value == false);
            ensure!(is_unset, "{name} is set, and {variant} cannot be merged");
        }
        let init = fields.init_lora_weights.as_str().unwrap_or_default();
        ensure!(
            !BASE_CHANGING_INITS.iter().any(|name| init.starts_with(name)),
            "init_lora_weights is {init}, which changes the base model: convert the adapter to a plain LoRA"
        );
        Ok(Self {
            alpha: ByModule::new(fields.lora_alpha, fields.alpha_pattern)?,
            rank: ByModule::new(fields.r, fields.rank_pattern)?,
            is_rank_stabilised: fields.use_rslora,
        })
    }

    /// `rank` is what the tensors show. Unlike LyCORIS, PEFT also scales whole LoKr factors, by the config's rank.
    pub fn scale(&self, module: &str, rank: Option<f64>) -> Result<f64> {
        let rank = rank.map_or_else(|| self.rank.get(module), Ok)?;
        Ok(self.alpha.get(module)? / if self.is_rank_stabilised { rank.sqrt() } else { rank })
    }
}
