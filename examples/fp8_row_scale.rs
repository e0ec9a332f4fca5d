//! The error of a modulated norm and the FP8 GEMM after it, by default and with `--kernel gemm_fp8=row_scale`.
//!
//! `cargo run --release --example fp8_row_scale` needs a Hopper GPU, or `tools/emulate` before it.

use anyhow::{Context, Result};
use specflow::backend::cases::stage::{Normal, Purpose, Stage};
use specflow::backend::ops::{Activation, Linear, Norm, NormKind, Op};
use specflow::backend::{DType, Device, fp8};

const ROWS: usize = 64;
const WIDTH: usize = 3072;
const OUTPUTS: usize = 128;

/// An outlier in each row of the norm's input, a factor on one channel of its scale, the mean of its shift, and the
/// weights' mean in deviations.
const CASES: [(&str, [f32; 4]); 6] = [
    ("unit normal", [1.0, 1.0, 0.0, 0.0]),
    ("an input of 2e7", [2e7, 1.0, 0.0, 0.0]),
    ("one scale of 1,000", [1.0, 1e3, 0.0, 0.0]),
    ("inputs with a mean", [1.0, 1.0, 1.0, 0.0]),
    ("that, and a weights' mean of 0.1", [1.0, 1.0, 1.0, 0.1]),
    ("that, and a weights' mean of 1", [1.0, 1.0, 1.0, 1.0]),
];

/// Without a family the inputs stay in f32. The weights are the same codes for all, so their rounding does not count.
fn outputs(device: &Device, family: Option<&str>, [outlier, factor, mean, weight_mean]: [f32; 4]) -> Result<Vec<f32>> {
    let mut stage = Stage::new(device, Purpose::Checking);
    let input = stage.input(stage.activations(), [ROWS, WIDTH], Normal::UNIT)?;
    stage.edit(&input, |_, values| values[0] = half::bf16::from_f32(outlier).to_f32())?;
    let scale = stage.input(DType::F32, [1, WIDTH], Normal::NEAR_ONE)?;
    stage.edit(&scale, |_, values| values[1] *= factor)?;
    let shift = Some(stage.input(DType::F32, [1, WIDTH], Normal { mean, deviation: 0.25 })?.into());
    let weight = stage.quantised_weight(OUTPUTS, WIDTH, weight_mean)?;
    let (dtype, cols) = if family.is_some() { (DType::E4m3, fp8::quantised_cols(WIDTH)) } else { (DType::F32, WIDTH) };
    let (normed, output) = (device.zeros(dtype, ROWS, cols)?, device.zeros(stage.activations(), ROWS, OUTPUTS)?);
    let plain = Linear::new(&normed, &weight, Activation::None, &output);
    let gemm = Op::Linear(Linear { streams_weights: family.is_none(), reads_norm: family.is_some(), ..plain });
    let norm =
        Norm { kind: NormKind::Layer, epsilon: 1e-6, input, scale: scale.into(), shift, silu: false, output: normed };
    let find =
        |family| device.variants(&gemm).into_iter().find(|variant| variant.family == family).context("it needs Hopper");
    let device = family.map(find).transpose()?.map_or(device.clone(), |variant| device.preferring(&variant));
    device.compile(vec![Op::Norm(norm), gemm])?.run()?;
    device.read_floats(&output)
}

fn main() -> Result<()> {
    let gpu = Device::cuda()?;
    println!("{}: relative rms error\n{:<34}{:>9}{:>11}", gpu.name(), "", "default", "row_scale");
    for (name, case) in CASES {
        let expected = outputs(&Device::cpu(), None, case)?;
        let error = |family| -> Result<f32> {
            let found = outputs(&gpu, Some(family), case)?;
            let squares: f32 = found.iter().zip(&expected).map(|(found, expected)| (found - expected).powi(2)).sum();
            Ok(100.0 * (squares / expected.iter().map(|value| value * value).sum::<f32>()).sqrt())
        };
        println!("{name:<34}{:>8.1}%{:>10.1}%", error("wgmma")?, error("row_scale")?);
    }
    Ok(())
}
