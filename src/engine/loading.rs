//! Bringing a model to a device, and sizing its KV cache.

use std::sync::Arc;

use anyhow::{Result, ensure};

use super::adapters::NETWORKS;
use super::limits::MAX_CACHED_TOKENS;
use super::model_runner::ModelRunner;
use super::preprocessor::Preprocessor;
use super::{Limits, Model, Work};
use crate::backend::Device;
use crate::backend::ops::PAGE_TOKENS;
use crate::digest::Digest;

/// Of the memory that may be used, this share is kept from the KV cache for activations.
const ACTIVATION_SHARE: f64 = 0.125;

/// What a model will take of a device.
#[derive(Clone, Copy, Debug, serde::Serialize)]
pub struct MemoryPlan {
    pub free_bytes: usize,
    pub weight_bytes: usize,
    pub kv_bytes: usize,
    pub kv_pages: usize,
}

impl MemoryPlan {
    /// Checks every tensor's shape and the device's free memory, and reads no weights.
    pub fn new(device: &Device, model: &Model, limits: Limits) -> Result<Self> {
        if model.needs_download()? {
            Self::from_configs(device, model, limits)?;
        }
        Self::count(device, model, limits)
    }

    /// Checks the memory alone, and downloads no weights.
    pub fn from_configs(device: &Device, model: &Model, limits: Limits) -> Result<Self> {
        let folder = model.folder.clone().with_random_weights();
        Self::count(device, &Model { folder, ..model.without_loras() }, limits)
    }

    fn count(device: &Device, model: &Model, limits: Limits) -> Result<Self> {
        limits.check()?;
        let mut page_bytes = 0;
        let weight_bytes = device.with_quantization(model.quantization)?.dry_run(|dry| {
            let controller = ModelRunner::load(dry, model, limits, 0)?.controller;
            page_bytes = controller.map_or(0, |controller| controller.model.decoder.kv_bytes_per_token() * PAGE_TOKENS);
            Ok(())
        })?;
        if !model.lora_modules.is_empty() {
            device.dry_run(|dry| check_adapters(dry, model, limits))?;
        }
        let (free_bytes, context) = (device.free_bytes()?, limits.max_model_len.div_ceil(PAGE_TOKENS));
        let spare = (free_bytes as f64 * limits.memory_utilization * (1.0 - ACTIVATION_SHARE)) as usize;
        let wanted = (context * limits.max_num_seqs).min(MAX_CACHED_TOKENS / PAGE_TOKENS);
        let kv_pages = (spare.saturating_sub(weight_bytes) / page_bytes.max(1)).clamp(context, wanted);
        let (kv_bytes, tokens) = (kv_pages * page_bytes, limits.max_model_len);
        let [needed, free] = [weight_bytes.saturating_add(kv_bytes), free_bytes].map(|bytes| bytes as f64 / 1e9);
        ensure!(
            needed <= free,
            "too little {} memory: the weights and a KV cache of {tokens} tokens (`max_model_len`) need {needed:.2} GB, and {free:.2} GB is free",
            device.kind()
        );
        Ok(Self { free_bytes, weight_bytes, kv_bytes, kv_pages })
    }
}

/// Finds the work that an engine would refuse at once, and reads no weights.
pub struct Inspector(pub(super) Arc<Preprocessor>);

impl Inspector {
    pub fn new(model: &Model, limits: Limits) -> Result<Self> {
        let mut preprocessor = Arc::default();
        Device::cpu()
            .dry_run(|dry| ModelRunner::load(dry, model, limits, 0).map(|runner| preprocessor = runner.preprocessor))?;
        Ok(Self(preprocessor))
    }

    pub fn check(&self, work: Work) -> Result<()> {
        self.0.prepare(work).map(drop)
    }
}

impl Model {
    /// Covers the whole of every file that loading reads, but for those of the LoRAs.
    pub fn identity(&self) -> Result<Digest> {
        Inspector::new(&self.without_loras(), Limits::default())?;
        self.folder.identity()
    }
}

/// Finds an adapter that the networks cannot take before any request does.
fn check_adapters(device: &Device, model: &Model, limits: Limits) -> Result<()> {
    let mut runner = ModelRunner::load(device, model, limits, 0)?;
    NETWORKS.into_iter().try_for_each(|network| {
        (1..runner.checkpoints[network as usize].len()).try_for_each(|number| runner.swap_weights(network, number))
    })
}
