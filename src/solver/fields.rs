//! The fields of a row, an HTTP request or a Python call. They are taken one by one, so that an error names its field
//! and what is left over is unknown.

use std::fmt;

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

/// Readers of JSON that hold numbers as doubles keep this many bits.
const EXACT_BITS: u32 = f64::MANTISSA_DIGITS;

/// The context of an error in one field.
#[derive(Debug)]
pub struct BadField(pub String);

impl fmt::Display for BadField {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "bad `{}`", self.0)
    }
}

pub struct Fields {
    pub left: Map<String, Value>,
    known: Vec<String>,
}

impl Fields {
    /// Null counts as absent, and the spellings of OpenAI and vLLM become ours.
    pub fn new(given: Map<String, Value>) -> Result<Self> {
        let (mut left, has_newer_limit) =
            (Map::new(), given.get("max_completion_tokens").is_some_and(|limit| !limit.is_null()));
        for (name, value) in
            without_nulls(given).into_iter().filter(|(name, _)| !(has_newer_limit && name == "max_tokens"))
        {
            let add = |left: &mut Map<_, _>| -> Result<()> {
                for (ours, value) in respell(&name, without_point(value))? {
                    ensure!(!left.contains_key(&ours), "another field has set `{ours}` already");
                    left.insert(ours, value);
                }
                Ok(())
            };
            add(&mut left).with_context(|| BadField(name.clone()))?;
        }
        Ok(Self { left, known: Vec::new() })
    }

    pub fn has(&self, name: &str) -> bool {
        self.left.contains_key(name)
    }

    pub fn optional<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        self.known.push(name.into());
        self.left.shift_remove(name).map(serde_json::from_value).transpose().with_context(|| BadField(name.into()))
    }

    pub fn required<T: DeserializeOwned>(&mut self, name: &str) -> Result<T> {
        self.optional(name)?.with_context(|| format!("there is no `{name}`"))
    }

    /// Each field of `flags` that is given here too takes the value from here.
    pub fn overlay<T: Serialize + DeserializeOwned>(&mut self, flags: T) -> Result<T> {
        self.overlay_some(flags, |_| true)
    }

    pub fn overlay_some<T: Serialize + DeserializeOwned>(
        &mut self,
        mut flags: T,
        is_taken: impl Fn(&str) -> bool,
    ) -> Result<T> {
        for name in field_names(&flags).into_iter().filter(|name| is_taken(name)) {
            if let Some(value) = self.optional(&name)? {
                set_field(&mut flags, &name, value).context(BadField(name))?;
            }
        }
        Ok(flags)
    }

    pub fn finish(self) -> Result<()> {
        let unknown: Vec<_> = self.left.keys().collect();
        ensure!(unknown.is_empty(), "unknown fields {unknown:?}; this kind of request takes {}", self.known.join(", "));
        Ok(())
    }
}

pub fn field_names(settings: &impl Serialize) -> Vec<String> {
    json!(settings).as_object().into_iter().flat_map(Map::keys).cloned().collect()
}

/// Sets a field of a struct of overrides by its name. Returns whether there is such a field.
pub fn set_field<T: Serialize + DeserializeOwned>(overrides: &mut T, name: &str, value: Value) -> Result<bool> {
    let mut fields = serde_json::to_value(&*overrides)?;
    if fields.get(name).is_none() {
        return Ok(false);
    }
    fields[name] = value;
    // Only the name of a choice can be a bad text, and the flags take those in any letter case.
    if let Some(text) = fields[name].as_str().filter(|_| T::deserialize(&fields).is_err()) {
        fields[name] = text.to_lowercase().into();
    }
    *overrides = T::deserialize(&fields)?;
    Ok(true)
}

fn without_nulls(mut fields: Map<String, Value>) -> Map<String, Value> {
    fields.retain(|_, value| !value.is_null());
    fields
}

/// pandas writes 5 as 5.0 in a column that has gaps.
fn without_point(value: Value) -> Value {
    let is_whole = |number: &f64| number.fract() == 0.0 && number.abs() < (1u64 << EXACT_BITS) as f64;
    value.as_f64().filter(is_whole).map_or(value, |number| (number as i64).into())
}

/// Our fields for one that a client sends.
fn respell(name: &str, value: Value) -> Result<Map<String, Value>> {
    let one = |name: &str, value| Map::from_iter([(name.into(), value)]);
    let structured = |kind: &str, value| one("structured_outputs", one(kind, value).into());
    Ok(match (name, value) {
        ("max_completion_tokens", limit) => one("max_tokens", limit),
        ("top_k", count) if count == -1 => one(name, 0.into()),
        ("seed", seed) => one(name, seed.as_i64().map_or(seed, |seed| seed.cast_unsigned().into())),
        ("stop", sequence @ Value::String(_)) => one(name, json!([sequence])),
        ("guided_json" | "guided_choice" | "guided_regex", rule) => structured(&name["guided_".len()..], rule),
        ("structured_outputs", Value::Object(mut options)) => {
            // vLLM's own objects are sent with all of their options, at their defaults.
            options.retain(|_, value| !value.is_null() && value != false);
            one(name, options.into())
        }
        ("response_format", Value::Object(mut format)) => match format.get("type").and_then(Value::as_str) {
            Some("text") => Map::new(),
            Some("json_object") => structured("json_object", true.into()),
            Some("json_schema") => {
                let schema = format.get_mut("json_schema").and_then(|named| named.get_mut("schema"));
                structured("json", schema.context("it has no `json_schema.schema`")?.take())
            }
            _ => bail!("its type must be text, json_object or json_schema"),
        },
        ("mm_processor_kwargs", Value::Object(options)) => {
            let options = without_nulls(options);
            let is_known = |name: &String| name == "min_pixels" || name == "max_pixels";
            ensure!(options.keys().all(is_known), "it takes only min_pixels and max_pixels");
            options
        }
        (_, value) => one(name, value),
    })
}
