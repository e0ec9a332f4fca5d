//! Repeated timings of a workload, with what is needed to compare them later.

use std::time::Instant;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Target, Workload, median};
use crate::backend::{DeviceId, Diagnosis, Precision, Quantization};
use crate::engine::{FlowSettings, Model};

/// Buffers grow in the first run, a pass may be planned again in the second, and it is captured in the third.
const WARM_UP_RUNS: usize = 3;

/// In milliseconds.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Figure {
    pub name: String,
    pub median: f64,
    pub min: f64,
    pub max: f64,
}

impl Figure {
    pub(super) fn of(name: &str, times: impl Iterator<Item = f64> + Clone) -> Self {
        let (min, max) = (times.clone().fold(f64::INFINITY, f64::min), times.clone().fold(0.0, f64::max));
        Self { name: name.into(), median: median(times), min, max }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Benchmark {
    pub target: Target,
    pub workload: Workload,
    pub model: String,
    /// The folder of the model's controller, which the shapes of the paper differ in.
    #[serde(default)]
    pub controller: Option<String>,
    pub random_weights: bool,
    #[serde(default)]
    pub quantization: Quantization,
    /// What the GEMMs multiplied. Older files do not say.
    #[serde(default)]
    pub dtype: Option<Precision>,
    pub settings: Value,
    pub runs: usize,
    /// The target's own comes first.
    pub figures: Vec<Figure>,
    /// The CUDA kernels that ran.
    #[serde(default)]
    pub kernels: Vec<String>,
    pub device: String,
    /// The highest, of the cores and of the memory.
    pub clocks_mhz: Option<[u32; 2]>,
    pub driver: Option<String>,
    pub version: String,
    pub commit: Option<String>,
}

impl Benchmark {
    /// Fails unless it timed this work. A comparison may vary the device, the kernels and the precision.
    pub fn check_same_work(
        &self,
        target: Target,
        workload: &Workload,
        model: &Model,
        flow: &FlowSettings,
    ) -> Result<()> {
        ensure!((self.target, &self.workload) == (target, workload), "it timed another target or other sizes");
        ensure!(self.figures.first().is_some_and(|figure| figure.median > 0.0), "it has no time");
        ensure!(self.model == model.folder.to_string(), "it timed another model, {}", self.model);
        let has_same_controller = self.controller.is_none() || self.controller == model.manifest.controller;
        ensure!(has_same_controller, "it timed another controller");
        let settings = serde_json::to_value(flow)?;
        let names = [&self.settings, &settings].into_iter().filter_map(Value::as_object).flat_map(|all| all.keys());
        for name in names.filter(|name| *name != "seed") {
            // A build that lacks a setting works as if it were off.
            let is_off = |value: &Value| matches!(value, Value::Null | Value::Bool(false));
            let (theirs, ours) = (&self.settings[name], &settings[name]);
            ensure!(
                theirs == ours || is_off(theirs) && is_off(ours),
                "its `{name}` is {theirs}, and this run's is {ours}"
            );
        }
        Ok(())
    }

    pub fn run(
        target: Target,
        workload: &Workload,
        model: &Model,
        flow: &FlowSettings,
        device: DeviceId,
        runs: usize,
    ) -> Result<Self> {
        let (mut samples, mut kernels) = (Vec::new(), Vec::new());
        for _ in 0..if target == Target::Load { runs } else { 1 } {
            let (began, device) = (Instant::now(), device.open()?);
            let mut run = workload.load(target, &device, model, flow)?;
            if target == Target::Load {
                run(|| {})?;
                samples.push(vec![("first token", 1e3 * began.elapsed().as_secs_f64())]);
            } else {
                samples =
                    (0..WARM_UP_RUNS + runs).map(|_| run(|| {})).collect::<Result<Vec<_>>>()?.split_off(WARM_UP_RUNS);
            }
            kernels = device.kernels_used();
        }
        ensure!(!samples.is_empty(), "a benchmark needs at least one run");
        let figure =
            |(index, (name, _)): (usize, &(&str, f64))| Figure::of(name, samples.iter().map(|sample| sample[index].1));
        let machine = Diagnosis::of(&device.open()?)?;
        Ok(Self {
            target,
            workload: workload.clone(),
            model: model.folder.to_string(),
            controller: model.manifest.controller.clone(),
            random_weights: model.manifest.random_weights,
            quantization: model.quantization,
            dtype: Some(machine.dtype),
            settings: serde_json::to_value(flow)?,
            runs,
            figures: samples[0].iter().enumerate().map(figure).collect(),
            kernels: kernels.into_iter().map(String::from).collect(),
            device: machine.device_name,
            clocks_mhz: machine.clocks_mhz,
            driver: machine.driver,
            version: machine.version.into(),
            commit: machine.commit.map(String::from),
        })
    }
}
