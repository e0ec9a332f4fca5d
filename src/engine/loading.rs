//! Bringing a model to a device, and sizing its KV cache.

use std::sync::Arc;

use anyhow::{Result, ensure};

use super::controller_runner::ControllerRunner;
use super::flow_runner::FlowRunner;
use super::model_runner::ModelRunner;
use super::preprocessor::Preprocessor;
use super::{Model, Work};
use crate::backend::Device;
use crate::backend::ops::PAGE_TOKENS;
use crate::digest::Digest;

const MAX_CACHED_TOKENS: usize = 1 << 28;
const MAX_NUM_SEQS: usize = 4096;
/// Of the memory that may be used, this share is kept from the KV cache for activations.
const ACTIVATION_SHARE: f64 = 0.125;

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The most tokens in one context.
    pub max_model_len: usize,
    /// The most jobs under way at once. More wait their turn.
    pub max_num_seqs: usize,
    /// The tokens of one prefill pass. A picture is never split, and may pass it.
    pub max_num_batched_tokens: usize,
    /// The share of the free memory that the cache may grow into, beyond the one context that it always holds.
    pub memory_utilization: f64,
    /// Whether a prompt uses what is cached of its start.
    pub prefix_caching: bool,
    /// The most draft tokens in a pass of speculative decoding by prompt lookup. It changes no result.
    pub num_speculative_tokens: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            max_model_len: 32_768,
            max_num_seqs: 1,
            max_num_batched_tokens: 8192,
            memory_utilization: 0.9,
            prefix_caching: true,
            num_speculative_tokens: 7,
        }
    }
}

impl Limits {
    pub fn check(&self) -> Result<()> {
        ensure!(
            (1..=MAX_CACHED_TOKENS).contains(&self.max_model_len),
            "the KV cache must hold from 1 to {MAX_CACHED_TOKENS} tokens: see --max-model-len"
        );
        ensure!((1..=MAX_NUM_SEQS).contains(&self.max_num_seqs), "--max-num-seqs must be from 1 to {MAX_NUM_SEQS}");
        ensure!(self.max_num_batched_tokens > 0, "--max-num-batched-tokens must be at least 1");
        ensure!(
            self.memory_utilization > 0.0 && self.memory_utilization <= 1.0,
            "--gpu-memory-utilization must be above 0 and at most 1"
        );
        Ok(())
    }
}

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
            let controller = load_runner(dry, model, limits, 0)?.controller;
            page_bytes = controller.map_or(0, |controller| controller.model.decoder.kv_bytes_per_token() * PAGE_TOKENS);
            Ok(())
        })?;
        let (free_bytes, context) = (device.free_bytes()?, limits.max_model_len.div_ceil(PAGE_TOKENS));
        let spare = (free_bytes as f64 * limits.memory_utilization * (1.0 - ACTIVATION_SHARE)) as usize;
        let wanted = (context * limits.max_num_seqs).min(MAX_CACHED_TOKENS / PAGE_TOKENS);
        let kv_pages = (spare.saturating_sub(weight_bytes) / page_bytes.max(1)).clamp(context, wanted);
        let (kv_bytes, tokens) = (kv_pages * page_bytes, limits.max_model_len);
        let [needed, free] = [weight_bytes.saturating_add(kv_bytes), free_bytes].map(|bytes| bytes as f64 / 1e9);
        ensure!(
            needed <= free,
            "too little {} memory: the weights and a KV cache of {tokens} tokens (--max-model-len) need {needed:.2} GB, and {free:.2} GB is free",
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
            .dry_run(|dry| load_runner(dry, model, limits, 0).map(|runner| preprocessor = runner.preprocessor))?;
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

pub(super) fn load_runner(device: &Device, model: &Model, limits: Limits, kv_pages: usize) -> Result<ModelRunner> {
    let load_controller = |folder| -> Result<ControllerRunner> {
        let processor = model.manifest.controller_processor.as_ref().map(|name| model.folder.part(name)).transpose()?;
        let folders = [&folder, processor.as_ref().unwrap_or(&folder)];
        let controller = ControllerRunner::load(device, folders, &model.controller_loras, limits, kv_pages)?;
        ensure!(
            !model.draws || controller.model.prompter.sees_pictures(),
            "the controller in {folder} has no vision tower"
        );
        Ok(controller)
    };
    let controller = model.controller()?.map(load_controller).transpose()?;
    Ok(ModelRunner::new(controller, model.draws.then(|| FlowRunner::load(device, model, limits)).transpose()?))
}
