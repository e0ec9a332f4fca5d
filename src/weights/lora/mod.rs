//! LoRA adapters, which are merged into the weights that they change.

mod alpha;
mod keys;
mod parts;
mod targets;
mod update;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Context, Error, Result, bail, ensure};

use super::Folder;
use super::file::{RawTensor, TensorFile};
use crate::digest::Digest;
use alpha::AlphaRule;
pub(super) use alpha::PEFT_CONFIG;
use keys::{Key, PEFT_PREFIX, Role};
use parts::Parts;
use targets::Targets;
use update::Change;
pub(super) use update::Update;

const PEFT_WEIGHTS: &str = "adapter_model.safetensors";
/// What PEFT and diffusers call the file in an adapter folder.
const ADAPTER_FILES: [&str; 2] = [PEFT_WEIGHTS, "pytorch_lora_weights.safetensors"];

#[derive(Clone, Debug, PartialEq)]
pub struct Lora {
    /// A safetensors file, or a PEFT or diffusers adapter folder.
    pub path: PathBuf,
    pub strength: f32,
}

/// `FILE[:STRENGTH]`. What follows the last colon is the strength if it is a number, and else part of the path.
impl FromStr for Lora {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let split = text.rsplit_once(':').and_then(|(path, strength)| Some((path, strength.parse::<f32>().ok()?)));
        let (path, strength) = split.unwrap_or((text, 1.0));
        ensure!(!path.is_empty(), "a LoRA needs a file: write FILE or FILE:STRENGTH");
        ensure!(strength.is_finite(), "the strength in {text} is not a finite number");
        Ok(Self { path: path.into(), strength })
    }
}

impl Lora {
    /// What this adapter adds to each of `weights` that it names.
    pub(super) fn updates(&self, weights: &BTreeMap<String, RawTensor>) -> Result<Vec<(String, Update)>> {
        let (_, tensors, rule) = self.open()?;
        let mut updates = Vec::new();
        for (name, mut parts) in group_by_weight(tensors, &Targets::new(weights.keys()))? {
            let (alpha, changes) = (parts.take(Role::Alpha), parts.into_changes()?);
            if let Some((key, _)) = alpha.as_ref().filter(|_| changes.is_empty()) {
                bail!("{key} has no down matrix to go with it");
            }
            let read = |(key, alpha): (Key, RawTensor)| alpha.scalar().with_context(|| format!("cannot use {key}"));
            let alpha = alpha.map(read).transpose()?;
            for (key, change) in changes {
                change.check(&weights[name].shape).with_context(|| format!("cannot merge {key}"))?;
                let scale = (f64::from(self.strength) * scale(&key, &change, alpha, &rule)?) as f32;
                ensure!(scale.is_finite(), "the alpha and strength of {key} give it the scale {scale}");
                updates.push((name.to_owned(), Update { change, scale }));
            }
        }
        ensure!(!updates.is_empty(), "it has no adapters");
        Ok(updates)
    }

    /// Of all the files that applying it reads.
    pub fn identity(&self) -> Result<Digest> {
        let identify = || self.open()?.0.identity();
        identify().with_context(|| format!("cannot read the LoRA {}", self.path.display()))
    }

    fn open(&self) -> Result<(Folder, BTreeMap<String, RawTensor>, AlphaRule)> {
        ensure!(self.path.exists(), "it does not exist");
        let (mut folder, mut name) = (self.path.as_path(), self.path.file_name().unwrap_or_default());
        if folder.is_dir() {
            name = adapter_file(&Folder::new(folder))?.as_ref();
        } else {
            folder = folder.parent().unwrap_or(folder);
        }
        let folder = Folder::new(folder);
        let TensorFile { tensors, metadata } = TensorFile::open(&folder.join(name))?;
        // A config beside a file of another dialect belongs to some other adapter.
        let is_peft = name == PEFT_WEIGHTS || tensors.keys().any(|name| name.starts_with(PEFT_PREFIX));
        let rule = AlphaRule::find(&metadata, is_peft.then_some(&folder))?;
        Ok((folder, tensors, rule))
    }
}

fn scale(key: &Key, change: &Change, alpha: Option<f64>, rule: &AlphaRule) -> Result<f64> {
    let rank = change.rank().map(|rank| rank as f64);
    match (change, alpha, rule) {
        (Change::Difference(_) | Change::Replacement(_), ..) | (_, None, AlphaRule::Rank) => Ok(1.0),
        (_, Some(alpha), _) => Ok(rank.map_or(1.0, |rank| alpha / rank)),
        (_, None, AlphaRule::Config(config)) => config.scale(&key.module, rank),
        (_, None, AlphaRule::Lost) => bail!("{key} is a PEFT key, whose alpha needs {PEFT_CONFIG} beside the file"),
    }
}

/// The name of the weights in an adapter folder.
pub(super) fn adapter_file(folder: &Folder) -> Result<&'static str> {
    folder.first_of(&ADAPTER_FILES)?.with_context(|| format!("{folder} has neither {}", ADAPTER_FILES.join(" nor ")))
}

fn group_by_weight<'a>(
    tensors: BTreeMap<String, RawTensor>,
    targets: &Targets<'a>,
) -> Result<BTreeMap<&'a str, Parts>> {
    let mut modules = BTreeMap::<_, Parts>::new();
    let mut first_adapter = None;
    for (name, tensor) in tensors {
        let key = Key::parse(name)?;
        if matches!(key.role, Role::Down | Role::Up) {
            let first = first_adapter.get_or_insert_with(|| key.adapter.clone());
            ensure!(*first == key.adapter, "{key} belongs to a second adapter in the file: save each on its own");
        }
        modules.entry(targets.weight_of(&key)?).or_default().insert(key, tensor)?;
    }
    Ok(modules)
}
