//! Repeated timings of a workload, with what is needed to compare them later.

use std::time::Instant;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::{Target, Workload};
use crate::backend::{DeviceId, Diagnosis, Quantization};
use crate::engine::{Engine, FlowSettings, Model};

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

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Benchmark {
    pub target: Target,
    pub workload: Workload,
    pub model: String,
    pub random_weights: bool,
    #[serde(default)]
    pub quantization: Quantization,
    pub settings: serde_json::Value,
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
    pub fn run(
        target: Target,
        workload: &Workload,
        model: Model,
        flow: &FlowSettings,
        device: DeviceId,
        runs: usize,
    ) -> Result<Self> {
        let (model, limits) = workload.prepare(target, model);
        let load = || Engine::load(&device.open()?, &model, limits);
        let mut kernels = Vec::new();
        let samples = if target == Target::Load {
            let start = |_| {
                let began = Instant::now();
                let mut engine = load()?;
                workload.run(target, &mut engine, flow, || {})?;
                let milliseconds = 1e3 * began.elapsed().as_secs_f64();
                kernels = engine.device().kernels_used();
                Ok(vec![("first token", milliseconds)])
            };
            (0..runs).map(start).collect::<Result<Vec<_>>>()?
        } else {
            let mut engine = load()?;
            let samples = (0..WARM_UP_RUNS + runs).map(|_| workload.run(target, &mut engine, flow, || {}));
            let samples = samples.collect::<Result<Vec<_>>>()?.split_off(WARM_UP_RUNS);
            kernels = engine.device().kernels_used();
            samples
        };
        ensure!(!samples.is_empty(), "a benchmark needs at least one run");
        let figure = |(index, (name, _)): (usize, &(&str, f64))| {
            let mut values: Vec<f64> = samples.iter().map(|sample| sample[index].1).collect();
            values.sort_by(f64::total_cmp);
            Figure {
                name: (*name).into(),
                median: (values[(runs - 1) / 2] + values[runs / 2]) / 2.0,
                min: values[0],
                max: values[runs - 1],
            }
        };
        let machine = Diagnosis::of(&device.open()?)?;
        Ok(Self {
            target,
            workload: workload.clone(),
            model: model.folder.to_string(),
            random_weights: model.manifest.random_weights,
            quantization: model.quantization,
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
