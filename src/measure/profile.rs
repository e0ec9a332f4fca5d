//! Recorded ops, summed by kernel and shape and held against the roofline.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::Serialize;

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

#[derive(Clone, Debug, Serialize)]
pub struct KernelRow {
    pub kernel: String,
    pub shape: String,
    pub calls: usize,
    pub milliseconds: f64,
    /// Beyond the time that the ceilings allow.
    pub lost_milliseconds: f64,
    pub tflops: f64,
    pub gigabytes_per_second: f64,
}

#[derive(Clone, Debug, Serialize)]
pub struct Profile {
    pub device: String,
    pub quantization: Quantization,
    pub ceilings: Ceilings,
    /// The most time lost comes first.
    pub kernels: Vec<KernelRow>,
}

impl Profile {
    pub fn new(records: &[OpRecord], device: String, quantization: Quantization, ceilings: Ceilings) -> Self {
        let mut groups: BTreeMap<_, Vec<&OpRecord>> = BTreeMap::new();
        records.iter().for_each(|record| groups.entry((&record.kernel, &record.shape)).or_default().push(record));
        let row = |((kernel, shape), records): ((&String, &String), Vec<&OpRecord>)| {
            let sum = |value: fn(&OpRecord) -> f64| records.iter().map(|record| value(record)).sum::<f64>();
            let (seconds, tflop, gigabytes) =
                (sum(|op| op.duration.as_secs_f64()).max(1e-9), sum(|op| op.flops) / 1e12, sum(|op| op.bytes) / 1e9);
            let floor = (tflop / ceilings.tflops).max(gigabytes / ceilings.gigabytes_per_second);
            KernelRow {
                kernel: kernel.clone(),
                shape: shape.clone(),
                calls: records.len(),
                milliseconds: 1e3 * seconds,
                lost_milliseconds: 1e3 * (seconds - floor).max(0.0),
                tflops: tflop / seconds,
                gigabytes_per_second: gigabytes / seconds,
            }
        };
        let mut kernels: Vec<_> = groups.into_iter().map(row).collect();
        kernels.sort_by(|one, other| other.lost_milliseconds.total_cmp(&one.lost_milliseconds));
        Self { device, quantization, ceilings, kernels }
    }
}
