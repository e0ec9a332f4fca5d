//! Finds the checkpoint's weight that a LoRA key means.

use std::collections::HashMap;

use anyhow::{Result, bail};
use itertools::Itertools;

use super::keys::Key;

/// Trainers, and versions of transformers, nest the same modules under different ones of these.
const WRAPPERS: [&str; 4] = ["model", "language_model", "diffusion_model", "transformer"];

/// The names of tensors, by those names with their dots flattened: splitting a kohya name on underscores is ambiguous.
pub struct Targets<'a>(HashMap<String, Vec<&'a str>>);

impl<'a> Targets<'a> {
    pub fn new(tensor_names: impl Iterator<Item = &'a String>) -> Self {
        Self(tensor_names.map(|name| (flattened(name), name.as_str())).into_group_map())
    }

    pub fn weight_of(&self, key: &Key) -> Result<&'a str> {
        let wanted = format!("{}.{}", key.module, key.parameter);
        let is_meant = |name: &&str| key.is_flattened || unwrapped(name, '.') == unwrapped(&wanted, '.');
        let mut weights = self.0.get(&flattened(&wanted)).into_iter().flatten().copied().filter(is_meant);
        match (weights.next(), weights.next()) {
            (Some(weight), None) => Ok(weight),
            (Some(first), Some(second)) => bail!("{key} could mean {first} or {second}"),
            (None, _) => bail!("{key} matches no weight of this model"),
        }
    }
}

fn flattened(name: &str) -> String {
    unwrapped(&name.replace('.', "_"), '_').to_owned()
}

fn unwrapped(mut name: &str, separator: char) -> &str {
    while let Some(inner) = WRAPPERS.iter().find_map(|wrapper| name.strip_prefix(wrapper)?.strip_prefix(separator)) {
        name = inner;
    }
    name
}
