//! The networks on one device, which run the passes that the scheduler chooses.

use std::sync::Arc;

use anyhow::{Context, Result};

use super::controller_runner::ControllerRunner;
use super::flow_runner::FlowRunner;
use super::preprocessor::{NO_CONTROLLER, NO_FLOW, Preprocessor};

/// A model may lack the controller or the flow.
pub(super) struct ModelRunner {
    pub controller: Option<ControllerRunner>,
    pub flow_runner: Option<FlowRunner>,
    pub preprocessor: Arc<Preprocessor>,
}

impl ModelRunner {
    pub fn new(controller: Option<ControllerRunner>, flow_runner: Option<FlowRunner>) -> Self {
        let chat = controller.as_ref().map(|controller| controller.chat.clone());
        let flow =
            flow_runner.as_ref().map(|flow_runner| (flow_runner.geometry, flow_runner.encoder.conditioner.clone()));
        Self { controller, flow_runner, preprocessor: Preprocessor { chat, flow }.into() }
    }

    pub fn controller(&mut self) -> Result<&mut ControllerRunner> {
        self.controller.as_mut().context(NO_CONTROLLER)
    }

    pub fn flow_runner(&mut self) -> Result<&mut FlowRunner> {
        self.flow_runner.as_mut().context(NO_FLOW)
    }

    /// Frees the device memory that earlier passes have left, and that no job holds.
    pub fn release_buffers(&mut self) {
        self.controller.iter_mut().for_each(|controller| controller.model.release_buffers());
        self.flow_runner.iter_mut().for_each(FlowRunner::release_buffers);
    }
}
