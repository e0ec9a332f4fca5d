//! The settings that results were made with, in a file beside them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Shard;
use crate::backend::Quantization;
use crate::digest::Digest;
use crate::engine::Model;
use crate::solver::{Overrides, ReplyOverrides};
use crate::staging;
use crate::weights::{Folder, Lora};

/// Version 1 differs only in that it knew the model and the LoRAs by samples of their files.
const VERSION: u64 = 2;

#[derive(Clone, Serialize, Deserialize)]
pub struct Fingerprint {
    version: u64,
    #[serde(flatten)]
    pub shard: Shard,
    /// Those that are not set are left out, so that a release with a new flag resumes older results.
    settings: BTreeMap<String, Value>,
    /// To check results of version 1 against. One that was read from a file has none.
    #[serde(skip)]
    model: Option<Model>,
}

impl Fingerprint {
    pub fn new(
        model: &Model,
        (overrides, reply): (&Overrides, &ReplyOverrides),
        max_model_len: usize,
        shard: Shard,
    ) -> Result<Self> {
        let mut settings: BTreeMap<String, Value> = serde_json::from_value(serde_json::to_value(overrides)?)?;
        settings.extend(serde_json::from_value::<BTreeMap<_, _>>(serde_json::to_value(reply)?)?);
        let own = [
            ("quantization", json!((model.quantization != Quantization::None).then_some(model.quantization))),
            ("max_model_len", json!(max_model_len)),
        ];
        settings.extend(own.map(|(name, value)| (name.into(), value)));
        settings.retain(|_, value| !matches!(value, Value::Null | Value::Bool(false)));
        settings.extend(identities(model, model.identity()?, Lora::identity)?);
        Ok(Self { version: VERSION, shard, settings, model: Some(model.clone()) })
    }

    fn in_version_1(&self, model: &Model) -> Result<Self> {
        let (manifest, mut identity) = (&model.manifest, model.folder.sampled_identity()?);
        let transformer =
            model.transformer.as_ref().map_or(manifest.transformer.clone(), |path| path.to_string_lossy().into());
        let flow_parts = [&transformer, &manifest.text_encoder]
            .into_iter()
            .chain([&manifest.processor, &manifest.vae, &manifest.scheduler].into_iter().flatten());
        for name in flow_parts.filter(|_| model.draws).chain(&manifest.controller).filter(|name| !name.is_empty()) {
            identity = identity.and(model.folder.part(name)?.sampled_identity()?);
        }
        let mut settings = self.settings.clone();
        settings.extend(identities(model, identity, |lora| Folder::new(&lora.path).sampled_identity())?);
        Ok(Self { version: 1, shard: self.shard, settings, model: None })
    }

    pub fn has_version_of(&self, results: &Path) -> Result<bool> {
        Ok(Self::read(results)?.version == self.version)
    }

    pub fn read(results: &Path) -> Result<Self> {
        let path = Self::path(results);
        let read = || -> Result<Self> {
            let fields: Value = serde_json::from_slice(&std::fs::read(&path)?)?;
            let version = &fields["version"];
            let is_known = version.as_u64().is_some_and(|version| (1..=VERSION).contains(&version));
            ensure!(is_known, "its version is {version}, and this build reads versions 1 to {VERSION}");
            Ok(Self::deserialize(fields)?)
        };
        read()
            .with_context(|| format!("cannot tell how {} was made: cannot read {}", results.display(), path.display()))
    }

    pub fn write(&self, results: &Path) -> Result<()> {
        let (path, text) = (Self::path(results), serde_json::to_string_pretty(self)? + "\n");
        staging::write(&path, text.as_bytes()).with_context(|| format!("cannot write {}", path.display()))
    }

    fn path(results: &Path) -> PathBuf {
        results.with_added_extension("settings")
    }

    #[must_use]
    pub fn with_shard(&self, shard: Shard) -> Self {
        Self { shard, ..self.clone() }
    }

    /// Fails with each flag that differs, unless `results` was made as `self` says.
    pub fn check(&self, results: &Path) -> Result<()> {
        let theirs = Self::read(results)?;
        let ours = match &self.model {
            _ if theirs.version == self.version => self.flags(),
            Some(model) => self.in_version_1(model)?.flags(),
            None => bail!(
                "{} and the first shard have settings of different versions: run the batch command of each older \
                 shard once more, which upgrades them",
                results.display()
            ),
        };
        let theirs = theirs.flags();
        let spell = |flags: &BTreeMap<String, Value>, name| flags.get(name).map_or("unset".into(), Value::to_string);
        let differences: Vec<_> = (theirs.keys().chain(ours.keys().filter(|name| !theirs.contains_key(*name))))
            .filter(|name| theirs.get(*name) != ours.get(*name))
            .map(|name| format!("--{} {}, not {}", name.replace('_', "-"), spell(&theirs, name), spell(&ours, name)))
            .collect();
        ensure!(
            differences.is_empty(),
            "{} was made with other settings: {}",
            results.display(),
            differences.join("; ")
        );
        Ok(())
    }

    fn flags(&self) -> BTreeMap<String, Value> {
        let shard = [("shard_index", self.shard.shard_index), ("num_shards", self.shard.num_shards)];
        self.settings.clone().into_iter().chain(shard.map(|(name, value)| (name.into(), value.into()))).collect()
    }
}

/// The settings that stand for files.
fn identities(model: &Model, own: Digest, identify: fn(&Lora) -> Result<Digest>) -> Result<Vec<(String, Value)>> {
    let describe = |lora: &Lora| Ok(format!("{}:{}", identify(lora)?, lora.strength));
    let modules = model.lora_modules.iter().sorted_by_key(|module| &module.name);
    let lists: [(_, Result<Vec<_>>); 3] = [
        ("lora", model.loras.iter().map(describe).collect()),
        ("controller_lora", model.controller_loras.iter().map(describe).collect()),
        ("lora_modules", modules.map(|module| Ok(format!("{}={}", module.name, describe(&module.lora)?))).collect()),
    ];
    let mut settings = vec![("model".into(), json!(own))];
    for (name, list) in lists {
        settings.extend(Some(list?).filter(|list| !list.is_empty()).map(|list| (name.into(), list.into())));
    }
    Ok(settings)
}
