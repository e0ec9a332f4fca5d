//! A backend that only counts. Loading a model onto it checks every shape and sizes the model, and reads no weights.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};

use super::ops::Op;
use super::{Backend, DType, Device, Executable, Memory, Tensor};

pub(super) const KIND: &str = "dry run";

pub(super) struct DryRun {
    pub activation_type: DType,
    pub quantised_weight_type: Option<DType>,
    pub allocated: Rc<Cell<usize>>,
}

struct Nothing;

impl Memory for Nothing {
    fn address(&self) -> u64 {
        0
    }
}

impl Backend for DryRun {
    fn kind(&self) -> &'static str {
        KIND
    }

    fn name(&self) -> String {
        KIND.into()
    }

    fn activation_type(&self) -> DType {
        self.activation_type
    }

    fn quantised_weight_type(&self) -> Result<DType> {
        self.quantised_weight_type.context("the device cannot run FP8")
    }

    fn free_bytes(&self) -> Result<usize> {
        Ok(usize::MAX)
    }

    fn allocate(&self, bytes: usize) -> Result<Arc<dyn Memory + Send + Sync>> {
        self.allocated.update(|allocated| allocated.saturating_add(bytes));
        Ok(Arc::new(Nothing))
    }

    fn write(&self, _: &Tensor, _: usize, _: usize, _: &dyn Fn(usize, &mut [u8])) -> Result<()> {
        Ok(())
    }

    fn read(&self, _: &Tensor, _: usize, _: &mut dyn FnMut(usize, &[u8])) -> Result<()> {
        bail!("a dry run holds no data")
    }

    fn copy(&self, _: &Tensor, _: &Tensor) -> Result<()> {
        Ok(())
    }

    fn pack(&self, device: &Device, rows: &[&[u8]], inputs: usize, dtype: DType) -> Result<Tensor> {
        device.zeros(dtype, rows.len(), inputs)
    }

    fn compile(&self, _: &[Op]) -> Result<Box<dyn Executable>> {
        bail!("a dry run runs no ops")
    }

    fn time_copy(&self, _: usize, _: u64) -> Result<Duration> {
        bail!("a dry run holds no data")
    }
}
