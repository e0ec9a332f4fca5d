//! Taking a row's fields one by one, so that an error names its field and what is left over is unknown.

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::row::Fields;
use crate::solver::set_field;

/// Readers of JSON that hold numbers as doubles keep this many bits.
const EXACT_BITS: u32 = f64::MANTISSA_DIGITS;

pub struct Taker {
    left: Fields,
    known: Vec<String>,
}

impl Taker {
    pub fn new(fields: Fields) -> Self {
        Self { left: fields, known: vec!["custom_id".into(), "metadata".into()] }
    }

    pub fn has(&self, name: &str) -> bool {
        self.left.contains_key(name)
    }

    pub fn optional<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        self.known.push(name.into());
        self.left
            .shift_remove(name)
            .map(without_point)
            .map(serde_json::from_value)
            .transpose()
            .with_context(|| bad_field(name))
    }

    pub fn required<T: DeserializeOwned>(&mut self, name: &str) -> Result<T> {
        self.optional(name)?.with_context(|| format!("the row has no {name}"))
    }

    /// Each field of `flags` that the row has too takes the row's value.
    pub fn overlay<T: Serialize + DeserializeOwned>(&mut self, mut flags: T) -> Result<T> {
        for name in serde_json::from_value::<Fields>(serde_json::to_value(&flags)?)?.keys() {
            if let Some(value) = self.optional(name)? {
                set_field(&mut flags, name, value).with_context(|| bad_field(name))?;
            }
        }
        Ok(flags)
    }

    pub fn finish(self) -> Result<()> {
        let unknown: Vec<_> = self.left.keys().collect();
        ensure!(unknown.is_empty(), "unknown fields {unknown:?}; this kind of row takes {}", self.known.join(", "));
        Ok(())
    }
}

/// pandas writes 5 as 5.0 in a column that has gaps.
fn without_point(value: Value) -> Value {
    let is_whole = |number: &f64| number.fract() == 0.0 && number.abs() < (1u64 << EXACT_BITS) as f64;
    value.as_f64().filter(is_whole).map_or(value, |number| (number as i64).into())
}

fn bad_field(name: &str) -> String {
    format!("bad {name}")
}
