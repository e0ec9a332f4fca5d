//! The networks on one device, which run the passes that the scheduler chooses.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use super::adapters::{AdapterNames, Network};
use super::controller_runner::ControllerRunner;
use super::flow_runner::FlowRunner;
use super::preprocessor::{NO_CONTROLLER, NO_FLOW, Preprocessor};
use super::{Limits, Model};
use crate::backend::Device;
use crate::models::language::LanguageModel;
use crate::weights::Checkpoint;

/// A model may lack the controller or the flow.
pub(super) struct ModelRunner {
    pub controller: Option<ControllerRunner>,
    pub flow_runner: Option<FlowRunner>,
    pub preprocessor: Arc<Preprocessor>,
    /// If there are named adapters: for each network its base, and then that under each adapter which changes it.
    pub checkpoints: [Vec<Checkpoint>; 2],
}

impl ModelRunner {
    pub fn load(device: &Device, model: &Model, limits: Limits, kv_pages: usize) -> Result<Self> {
        let (mut controller, mut flow_runner, mut checkpoints) = (None, None, [Vec::new(), Vec::new()]);
        let swaps = !model.lora_modules.is_empty();
        if let Some(folder) = model.controller()? {
            let processor =
                model.manifest.controller_processor.as_ref().map(|name| model.folder.part(name)).transpose()?;
            let (folders, loras) = ([&folder, processor.as_ref().unwrap_or(&folder)], &model.controller_loras);
            let language = &controller.insert(ControllerRunner::load(device, folders, loras, limits, kv_pages)?).model;
            ensure!(
                !model.draws || language.prompter.sees_pictures(),
                "the controller in {folder} has no vision tower"
            );
            let base = swaps.then(|| LanguageModel::checkpoint(&folder, &language.config, loras)).transpose()?;
            checkpoints[Network::Controller as usize].extend(base);
        }
        if model.draws {
            flow_runner = Some(FlowRunner::load(device, model, limits)?);
            let base = swaps.then(|| Checkpoint::open_with(&model.transformer()?.0, &model.loras)).transpose()?;
            checkpoints[Network::Flow as usize].extend(base);
        }
        let preprocessor = Preprocessor {
            chat: controller.as_ref().map(|controller| controller.chat.clone()),
            flow: flow_runner.as_ref().map(|runner| (runner.geometry, runner.encoder.conditioner.clone())),
            adapters: AdapterNames::new(&model.lora_modules, &mut checkpoints)?,
            shares: limits.prefix_caching,
        };
        Ok(Self { controller, flow_runner, preprocessor: preprocessor.into(), checkpoints })
    }

    /// No job may be running that network.
    pub fn swap_weights(&mut self, network: Network, number: usize) -> Result<()> {
        let checkpoint = &self.checkpoints[network as usize][number];
        match network {
            Network::Controller => self.controller.as_mut().context(NO_CONTROLLER)?.model.swap_weights(checkpoint),
            Network::Flow => self.flow_runner.as_mut().context(NO_FLOW)?.sampler.swap_weights(checkpoint),
        }
    }

    pub fn controller(&mut self) -> Result<&mut ControllerRunner> {
        self.controller.as_mut().context(NO_CONTROLLER)
    }

    pub fn flow_runner(&mut self) -> Result<&mut FlowRunner> {
        self.flow_runner.as_mut().context(NO_FLOW)
    }

    /// Frees the device memory that earlier passes have left, and that no job holds.
    pub fn release_buffers(&mut self) {
        self.controller.iter_mut().for_each(ControllerRunner::release_buffers);
        self.flow_runner.iter_mut().for_each(FlowRunner::release_buffers);
    }
}
