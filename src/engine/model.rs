//! What `--model` names, before anything is loaded.

use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Context, Error, Result, ensure};
use serde::Deserialize;

use super::Manifest;
use super::manifest::FILE_NAME;
use crate::backend::Quantization;
use crate::models::config::MmditConfig;
use crate::weights::{Checkpoint, Folder, Lora};

const PIPELINE_INDEX: &str = "model_index.json";
const PIPELINE_CLASS: &str = "QwenImageEditPlusPipeline";

#[derive(Deserialize)]
struct PipelineIndex {
    _class_name: String,
}

/// It adapts the flow's transformer if its keys fit that, and else the controller.
#[derive(Clone, Debug)]
pub struct LoraModule {
    pub name: String,
    pub lora: Lora,
}

/// `NAME=FILE[:STRENGTH]`.
impl FromStr for LoraModule {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let named = text.split_once('=').filter(|(name, _)| !name.is_empty());
        let (name, lora) = named.context("a named adapter is NAME=FILE or NAME=FILE:STRENGTH")?;
        Ok(Self { name: name.into(), lora: lora.parse()? })
    }
}

#[derive(Clone)]
pub struct Model {
    pub folder: Folder,
    pub manifest: Manifest,
    /// An absolute path of a folder or a single file, to use in place of the manifest's transformer.
    pub transformer: Option<PathBuf>,
    /// For the flow's transformer.
    pub loras: Vec<Lora>,
    pub controller_loras: Vec<Lora>,
    /// Adapters that a request chooses by name, on top of the LoRAs above. Those of one name are applied together.
    pub lora_modules: Vec<LoraModule>,
    /// Without its flow a model is only a language model.
    pub draws: bool,
    pub quantization: Quantization,
}

impl Model {
    pub fn nano() -> Result<Self> {
        Self::open(Folder::nano())
    }

    /// A folder with a `specflow.json`; or a diffusers pipeline or a transformers language model, which get the
    /// settings of the built-in `qwen`.
    pub fn open(folder: Folder) -> Result<Self> {
        let (manifest, draws) = if folder.contains(FILE_NAME) {
            (Manifest::read(&folder)?, true)
        } else if folder.contains(PIPELINE_INDEX) {
            (pipeline_manifest(&folder)?, true)
        } else {
            ensure!(
                folder.contains("config.json"),
                "{folder} is not a model: it has no {FILE_NAME}, {PIPELINE_INDEX} or config.json"
            );
            let mut manifest = Manifest::read(&Folder::built_in("qwen"))?;
            manifest.controller = Some(String::new());
            (manifest, false)
        };
        let folder = if manifest.random_weights { folder.with_random_weights() } else { folder };
        let locate = |name: &String| -> Result<Lora> {
            let lora: Lora = name.parse()?;
            Ok(Lora { path: folder.local_path(&lora.path.to_string_lossy())?, ..lora })
        };
        let module = |(task, name): (&String, _)| locate(name).map(|lora| LoraModule { name: task.clone(), lora });
        Ok(Self {
            loras: manifest.loras.iter().map(locate).collect::<Result<_>>()?,
            controller_loras: manifest.controller_loras.iter().map(locate).collect::<Result<_>>()?,
            lora_modules: manifest.task_loras.iter().map(module).collect::<Result<_>>()?,
            draws,
            ..Self::new(folder, manifest)
        })
    }

    /// The manifest's LoRAs are left out.
    pub(crate) fn new(folder: Folder, manifest: Manifest) -> Self {
        let (loras, controller_loras, lora_modules, transformer) = Default::default();
        Self {
            folder,
            manifest,
            transformer,
            loras,
            controller_loras,
            lora_modules,
            draws: true,
            quantization: Quantization::None,
        }
    }

    /// For edits and image mode, which have no use for its weights.
    pub fn without_controller(mut self) -> Self {
        self.manifest.controller = None;
        self
    }

    /// For replies.
    pub fn without_flow(self) -> Self {
        Self { draws: false, lora_modules: Vec::new(), ..self }
    }

    /// Where the transformer's weights lie, and their config. A single file has none, and takes that of the manifest's
    /// transformer. If that is a single file too, the config is the published one.
    pub(crate) fn transformer(&self) -> Result<(Folder, MmditConfig)> {
        let own = || self.folder.part(&self.manifest.transformer);
        let weights = self.transformer.as_ref().map_or_else(own, |path| self.folder.part(&path.to_string_lossy()))?;
        let read = |folder: Folder| {
            if folder.is_single_file() { Ok(MmditConfig::published()) } else { MmditConfig::read(&folder) }
        };
        let config = if weights.is_single_file() {
            own().and_then(read).with_context(|| format!("{weights} needs the config of the model's own transformer"))
        } else {
            MmditConfig::read(&weights)
        };
        Ok((weights, config?))
    }

    /// Whether loading it would download weights.
    pub fn needs_download(&self) -> Result<bool> {
        let mut networks = Vec::from_iter(self.controller()?);
        if self.draws {
            networks.push(self.transformer()?.0);
            for name in self.manifest.vae.iter().chain([&self.manifest.text_encoder]) {
                networks.push(self.folder.part(name)?);
            }
        }
        networks.iter().try_fold(false, |needs, network| Ok(needs || Checkpoint::needs_download(network)?))
    }

    pub(super) fn without_loras(&self) -> Self {
        Self { loras: Vec::new(), controller_loras: Vec::new(), lora_modules: Vec::new(), ..self.clone() }
    }

    /// Each name once, in the order in which they were given.
    pub fn adapter_names(&self) -> impl Iterator<Item = &str> {
        itertools::Itertools::unique(self.lora_modules.iter().map(|module| module.name.as_str()))
    }

    pub(super) fn controller(&self) -> Result<Option<Folder>> {
        let locate = |name: &String| if name.is_empty() { Ok(self.folder.clone()) } else { self.folder.part(name) };
        self.manifest.controller.as_ref().map(locate).transpose()
    }
}

fn pipeline_manifest(folder: &Folder) -> Result<Manifest> {
    let class = folder.json::<PipelineIndex>(PIPELINE_INDEX)?._class_name;
    ensure!(class == PIPELINE_CLASS, "{folder} is a {class}, and only {PIPELINE_CLASS} is supported");
    let mut manifest = Manifest::read(&Folder::built_in("qwen"))?;
    manifest.controller = None;
    [manifest.transformer, manifest.text_encoder] = ["transformer", "text_encoder"].map(String::from);
    [manifest.processor, manifest.vae, manifest.scheduler] =
        ["processor", "vae", "scheduler"].map(|name| Some(name.into()));
    Ok(manifest)
}
