//! The tensors of one network, from one safetensors file or many shards.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

use super::file::{RawTensor, TensorFile};
use super::folder::Folder;
use super::stored::Stored;
use super::{Lora, fp8};
use crate::paths::stays_inside;

/// What transformers and diffusers call their weights.
const WEIGHT_FILES: [&str; 4] = [
    "model.safetensors",
    "model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.safetensors.index.json",
];
/// ComfyUI's single files may put the transformer under this, and other networks beside it.
const TRANSFORMER_PREFIX: &str = "model.diffusion_model.";
const OTHER_NETWORKS: [&str; 2] = ["vae.", "text_encoders."];
/// An empty tensor by which ComfyUI marks Qwen-Image-Edit-2511.
pub const VERSION_MARKER: &str = "__index_timestep_zero__";
const HEAD: &str = "lm_head.weight";

#[derive(Deserialize)]
struct ShardIndex {
    weight_map: BTreeMap<String, String>,
}

#[derive(Clone)]
struct Entry {
    stored: Stored,
    used: Cell<bool>,
    /// The named adapter that changes it, if one does.
    adapter: Option<String>,
}

#[derive(Clone)]
pub struct Checkpoint {
    folder: Folder,
    entries: BTreeMap<String, Entry>,
}

impl Checkpoint {
    /// Maps the folder's weight files and reads their headers.
    pub fn open(folder: &Folder) -> Result<Self> {
        Self::open_with(folder, &[])
    }

    /// Also matches every key of `loras` to a weight. Each weight is merged when it is read.
    pub fn open_with(folder: &Folder, loras: &[Lora]) -> Result<Self> {
        Self::adapt(folder, read_tensors(folder)?, loras)
    }

    /// For a language model whose config ties its head to its embedding. As in transformers, either stands in for the
    /// other only if that is missing. As in PEFT, an adapter of one leaves the other alone.
    pub fn open_tied(folder: &Folder, loras: &[Lora]) -> Result<Self> {
        let mut tensors = read_tensors(folder)?;
        let embedding = tensors.keys().find(|name| name.ends_with("embed_tokens.weight")).cloned();
        let embedding = embedding.unwrap_or_else(|| "model.embed_tokens.weight".into());
        for [source, target] in [[&embedding, HEAD], [HEAD, &embedding]] {
            if let Some(tensor) = tensors.get(source).cloned() {
                tensors.entry(target.into()).or_insert(tensor);
            }
        }
        Self::adapt(folder, tensors, loras)
    }

    /// Whether opening the folder would download weights.
    pub fn needs_download(folder: &Folder) -> Result<bool> {
        Ok(!folder.random_weights && folder.is_on_hub() && !shards(folder)?.iter().all(Folder::is_at_hand))
    }

    fn adapt(folder: &Folder, mut tensors: BTreeMap<String, RawTensor>, loras: &[Lora]) -> Result<Self> {
        let mut scales = fp8::take_scales(&mut tensors, folder).with_context(|| format!("cannot use {folder}"))?;
        let entries = tensors.into_iter().map(|(name, raw)| {
            let (stored, used) =
                (Stored { raw, scale: scales.remove(&name), updates: Vec::new() }, name == VERSION_MARKER);
            (name, Entry { stored, used: Cell::new(used), adapter: None })
        });
        let mut checkpoint = Self { folder: folder.clone(), entries: entries.collect() };
        loras.iter().try_for_each(|lora| checkpoint.apply(lora, None))?;
        Ok(checkpoint)
    }

    /// Adds a LoRA to the weights that it names. The `adapter` is one that can be swapped for others.
    pub fn apply(&mut self, lora: &Lora, adapter: Option<&str>) -> Result<()> {
        let tensors = self.entries.iter().map(|(name, entry)| (name.clone(), entry.stored.raw.clone())).collect();
        let describe = || format!("cannot apply the LoRA {} to {}", lora.path.display(), self.folder);
        for (name, update) in lora.updates(&tensors).with_context(describe)? {
            self.entries.entry(name).and_modify(|entry| {
                entry.stored.updates.push(update);
                entry.adapter = adapter.map(String::from);
            });
        }
        Ok(())
    }

    pub(super) fn adapter_of(&self, name: &str) -> Option<&str> {
        self.entries.get(name)?.adapter.as_deref()
    }

    /// For a tensor that is on the device already.
    pub(super) fn mark_used(&self, name: &str) {
        self.entries.get(name).inspect(|entry| entry.used.set(true));
    }

    pub(super) fn is_random(&self) -> bool {
        self.folder.random_weights
    }

    pub fn contains(&self, name: &str) -> bool {
        self.entries.contains_key(name)
    }

    pub(super) fn tensor(&self, name: &str, shape: &[usize]) -> Result<&Stored> {
        let folder = &self.folder;
        let Some(Entry { stored, used, .. }) = self.entries.get(name) else {
            bail!("the weights in {folder} do not match their config: there is no tensor {name}");
        };
        let found = &stored.raw.shape;
        ensure!(
            found == shape,
            "the weights in {folder} do not match their config: {name} is {found:?}, not {shape:?}"
        );
        ensure!(stored.raw.is_float(), "{name} in {folder} has the unsupported type {}", stored.raw.dtype);
        used.set(true);
        Ok(stored)
    }

    /// A config with too few layers would otherwise load, and run, part of a network.
    /// A tensor may go unread if its name contains one of `optional` and no LoRA changes it.
    pub fn ensure_all_used(&self, optional: &[&str]) -> Result<()> {
        let folder = &self.folder;
        for (name, entry) in self.entries.iter().filter(|(_, entry)| !entry.used.get()) {
            ensure!(
                optional.iter().any(|part| name.contains(part)),
                "the weights in {folder} do not match their config: it has no use for {name}"
            );
            ensure!(entry.stored.updates.is_empty(), "a LoRA changes {name}, which the model in {folder} does not use");
        }
        Ok(())
    }
}

fn read_tensors(folder: &Folder) -> Result<BTreeMap<String, RawTensor>> {
    if folder.random_weights {
        return Ok(BTreeMap::new());
    }
    let (is_single_file, shards) = (folder.is_single_file(), shards(folder)?);
    folder.prefetch(&shards)?;
    let own_name = |name: &str| match name.strip_prefix(TRANSFORMER_PREFIX) {
        _ if !is_single_file => Some(name.to_owned()),
        Some(name) => Some(name.to_owned()),
        None => (!OTHER_NETWORKS.iter().any(|prefix| name.starts_with(prefix))).then(|| name.to_owned()),
    };
    let mut tensors = BTreeMap::new();
    for path in shards {
        let file = TensorFile::open(&path)?;
        fp8::check_header(&file.metadata, |module| own_name(module).is_some())
            .with_context(|| format!("cannot use {path}"))?;
        tensors.extend(file.tensors.into_iter().filter_map(|(name, tensor)| Some((own_name(&name)?, tensor))));
    }
    Ok(tensors)
}

fn shards(folder: &Folder) -> Result<Vec<Folder>> {
    if folder.is_single_file() {
        return Ok(vec![folder.clone()]);
    }
    let name = folder.first_of(&WEIGHT_FILES)?.with_context(|| format!("{folder} has no safetensors weights"))?;
    if !name.ends_with(".json") {
        return Ok(vec![folder.join(name)]);
    }
    let names: BTreeSet<_> = folder.json::<ShardIndex>(name)?.weight_map.into_values().collect();
    if let Some(shard) = names.iter().find(|shard| !stays_inside(shard)) {
        bail!("{} names the shard {shard:?}, which is outside its folder", folder.join(name));
    }
    Ok(names.iter().map(|name| folder.join(name)).collect())
}
