//! Recorded ops, summed by place, kernel and shape and held against the roofline.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use itertools::Itertools;
use serde::Serialize;

use super::median;
use crate::backend::instruments::OpRecord;
use crate::backend::ops::{Activation, Linear, Op, Quantise};
use crate::backend::{DType, Device, Quantization, fp8};

/// The best rates that this device is seen to reach.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Ceilings {
    pub tflops: f64,
    /// Read plus written.
    pub gigabytes_per_second: f64,
}

impl Ceilings {
    /// Times a large copy, and our own largest GEMM on random data, in the device's quantization.
    pub fn measure(device: &Device) -> Result<Self> {
        let (side, copied, runs) = if device.kind() == "cpu" { (1024, 256 << 20, 4) } else { (8192, 1 << 30, 40) };
        let (rows, quantised) = (vec![&[][..]; side], device.quantization().has_fp8_layers());
        let weight =
            if quantised { device.quantised_weight(&rows, side, None) } else { device.weight(&rows, side, None) }?;
        device.scramble_weight(&weight)?;
        let values: Vec<f32> = (0..side + 1).map(|index| (index as f32).sin()).collect();
        let (mut input, output) = (
            device.floats(device.activation_type(), side, &values.repeat(side)[..side * side])?,
            device.zeros(device.activation_type(), side, side)?,
        );
        if quantised {
            let output = device.zeros(DType::E4m3, side, fp8::quantised_cols(side))?;
            let plain = std::mem::replace(&mut input, output.clone());
            device.compile(vec![Op::Quantise(Quantise { input: plain, output })])?.run()?;
        }
        let gemm = device.compile(vec![Op::Linear(Linear::new(&input, &weight, Activation::None, &output))])?;
        gemm.run()?;
        Ok(Self {
            tflops: 2.0 * (side as f64).powi(3) * runs as f64 / gemm.time(runs)?.as_secs_f64() / 1e12,
            gigabytes_per_second: 2.0 * copied as f64 * runs as f64
                / device.time_copy(copied, runs)?.as_secs_f64()
                / 1e9,
        })
    }
}

/// Its counts and times are those of one run.
#[derive(Clone, Debug, Serialize)]
pub struct KernelRow {
    pub phase: String,
    /// A part of a network, with the numbers of its layers: `mmdit.blocks.0-59`.
    pub layer: String,
    pub kernel: String,
    /// The file that the kernel is in.
    pub source: String,
    pub shape: String,
    pub calls: usize,
    pub flops: f64,
    pub bytes: f64,
    pub milliseconds: f64,
    /// Beyond the time that the ceilings allow.
    pub lost_milliseconds: f64,
    pub tflops: f64,
    pub gigabytes_per_second: f64,
}

impl KernelRow {
    /// `calls` are alike, and each comes with its seconds.
    fn new(calls: &[(&OpRecord, f64)]) -> Self {
        let OpRecord { phase, label, kernel, source, shape, .. } = calls[0].0.clone();
        let layers = ranges(calls.iter().filter_map(|(record, _)| record.label.layer).collect());
        let sum = |value: fn(&(&OpRecord, f64)) -> f64| calls.iter().map(value).sum::<f64>();
        let (flops, bytes, seconds) =
            (sum(|call| call.0.flops), sum(|call| call.0.bytes), sum(|call| call.1).max(1e-9));
        Self {
            phase,
            layer: if layers.is_empty() { label.module.into() } else { format!("{}.{layers}", label.module) },
            kernel,
            source,
            shape,
            calls: calls.len(),
            flops,
            bytes,
            milliseconds: 1e3 * seconds,
            lost_milliseconds: 0.0,
            tflops: flops / seconds / 1e12,
            gigabytes_per_second: bytes / seconds / 1e9,
        }
    }
}

/// As in `0-3,7`.
fn ranges(numbers: BTreeSet<usize>) -> String {
    let describe = |run: &[usize]| [run[0], run[run.len() - 1]].iter().dedup().join("-");
    Vec::from_iter(numbers).chunk_by(|one, next| one + 1 == *next).map(describe).join(",")
}

#[derive(Clone, Debug, Serialize)]
pub struct Profile {
    pub device: String,
    pub quantization: Quantization,
    pub runs: usize,
    pub ceilings: Ceilings,
    /// The most time lost comes first.
    pub kernels: Vec<KernelRow>,
}

impl Profile {
    /// Each op gets its median time over the `runs`. A kernel that beats the ceiling of FLOPs raises it.
    pub fn new(runs: &[Vec<OpRecord>], device: &Device, mut ceilings: Ceilings) -> Result<Self> {
        let is_like_first = |run: &Vec<OpRecord>| run.iter().map(|op| &op.shape).eq(runs[0].iter().map(|op| &op.shape));
        ensure!(!runs.is_empty() && runs.iter().all(is_like_first), "the runs did not repeat the same ops");
        let mut groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (index, record @ OpRecord { phase, label, kernel, shape, .. }) in runs[0].iter().enumerate() {
            let seconds = median(runs.iter().map(|run| run[index].duration.as_secs_f64()));
            groups.entry((phase, label.module, kernel, shape)).or_default().push((record, seconds));
        }
        let mut kernels: Vec<_> = groups.values().map(|calls| KernelRow::new(calls)).collect();
        ceilings.tflops = kernels.iter().map(|row| row.tflops).fold(ceilings.tflops, f64::max);
        for row in &mut kernels {
            let share = (row.tflops / ceilings.tflops).max(row.gigabytes_per_second / ceilings.gigabytes_per_second);
            row.lost_milliseconds = row.milliseconds * (1.0 - share).max(0.0);
        }
        kernels.sort_by(|one, other| other.lost_milliseconds.total_cmp(&one.lost_milliseconds));
        Ok(Self { device: device.name(), quantization: device.quantization(), runs: runs.len(), ceilings, kernels })
    }
}
