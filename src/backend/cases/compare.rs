//! Runs a case and bounds the error of every element that it wrote, or should have left alone.

use crate::backend::ops::Op;
use crate::backend::{DType, Device, Precision};
use anyhow::{Result, bail, ensure};

use super::Case;
use super::stage::{Output, POISON, Purpose, Stage, write_extent};

/// The largest relative error of rounding to bf16, and to e4m3.
const BF16_ROUNDING: f32 = 1.0 / 256.0;
const E4M3_ROUNDING: f32 = 1.0 / 16.0;
/// What a long sum in f32 gathers on the CPU.
const CPU_F32_ROUNDING: f32 = 4e-6;
/// Tensor cores truncate as they add.
const GPU_F32_ROUNDING: f32 = 2e-5;
/// A result is rounded, and a GEMM may be rounded before it is added to a residual.
const OWN_ROUNDINGS: f32 = 2.5;
/// Rows with fewer columns say too little about their typical size, so the whole tensor's is used.
const TYPICAL_ROW: usize = 48;

/// The contents of every output's frame.
pub struct Frames(Vec<Vec<f32>>);

impl Frames {
    fn read(stage: &Stage) -> Result<Self> {
        stage.outputs.iter().map(|output| output.read(&stage.device)).collect::<Result<_>>().map(Self)
    }

    /// What the outputs hold after `evaluate` has had its turn with the case on the CPU device.
    pub fn after(case: &dyn Case, evaluate: impl FnOnce(&Stage, Op) -> Result<()>) -> Result<Self> {
        let mut stage = Stage::new(&Device::cpu(), Purpose::Checking);
        let op = case.build(&mut stage)?;
        evaluate(&stage, op)?;
        Self::read(&stage)
    }

    pub fn from_device(device: &Device, case: &dyn Case) -> Result<Self> {
        let mut stage = Stage::new(device, Purpose::Checking);
        device.compile(vec![case.build(&mut stage)?])?.run()?;
        Self::read(&stage)
    }

    pub fn from_cpu_backend(case: &dyn Case) -> Result<Self> {
        Self::from_device(&Device::cpu(), case)
    }

    pub fn bits(&self) -> Vec<u32> {
        self.0.iter().flatten().map(|value| value.to_bits()).collect()
    }
}

pub fn check(device: &Device, case: &dyn Case, expected: &Frames) -> Result<()> {
    let mut stage = Stage::new(device, Purpose::Checking);
    let program = device.compile(vec![case.build(&mut stage)?])?;
    let initial = Frames::read(&stage)?;
    for run in 1..=case.runs() {
        program.run()?;
        let found = Frames::read(&stage)?;
        for (index, output) in stage.outputs.iter().enumerate() {
            let rounding = match (output.frame.dtype(), device.kind()) {
                (DType::I32, _) => 0.0,
                (DType::E4m3, _) => E4M3_ROUNDING,
                (DType::Bf16, _) => BF16_ROUNDING,
                (DType::F32, "cpu") if case.rounds_weights() && device.precision() == Precision::Bfloat16 => {
                    BF16_ROUNDING
                }
                (DType::F32, "cpu") => CPU_F32_ROUNDING * case.sensitivity(),
                (DType::F32, _) => GPU_F32_ROUNDING,
            };
            let [initial, expected, found] = [&initial, expected, &found].map(|frames| &frames.0[index][..]);
            if let Err(error) = (Comparison { output, initial, expected, rounding, slack: case.slack() }).judge(found) {
                bail!("run {run}, output {index} ({}): {error}", output.name);
            }
            if run < case.runs() {
                write_extent(device, &output.frame, initial)?;
            }
        }
    }
    Ok(())
}

fn root_mean_square(values: &[f32]) -> f32 {
    let finite = values.iter().filter(|value| value.is_finite());
    let (count, sum) = finite.fold((0, 0.0), |(count, sum), &value| (count + 1, sum + f64::from(value).powi(2)));
    (sum / f64::from(count.max(1))).sqrt() as f32
}

fn is_poison(value: f32) -> bool {
    value.to_bits() == POISON.to_bits()
}

fn describe(value: f32) -> String {
    if is_poison(value) { "untouched".to_owned() } else { value.to_string() }
}

struct Comparison<'a> {
    output: &'a Output,
    initial: &'a [f32],
    expected: &'a [f32],
    rounding: f32,
    slack: f32,
}

impl Comparison<'_> {
    /// The error as a multiple of the one allowed. A NaN, on either side, is infinitely wrong.
    fn excess(&self, index: usize, found: f32, typical: f32) -> f32 {
        let (initial, expected) = (self.initial[index], self.expected[index]);
        if found == expected || is_poison(found) && is_poison(expected) {
            return 0.0;
        }
        let magnitude = expected.abs() + if initial.is_nan() { 0.0 } else { initial.abs() };
        let excess = (found - expected).abs() / (self.rounding * (OWN_ROUNDINGS * magnitude + self.slack * typical));
        if excess.is_nan() { f32::INFINITY } else { excess }
    }

    fn judge(&self, found: &[f32]) -> Result<()> {
        let (stride, [top, left]) = (self.output.frame.stride(), self.output.origin);
        ensure!(found.len() == self.expected.len(), "the frames differ in size");
        let overall = (stride < TYPICAL_ROW).then(|| root_mean_square(self.expected));
        let mut wrong = Vec::new();
        for (row, expected) in self.expected.chunks(stride).enumerate() {
            let typical = overall.unwrap_or_else(|| root_mean_square(expected));
            for (col, index) in (row * stride..(row + 1) * stride).enumerate() {
                let excess = self.excess(index, found[index], typical);
                let is_guard = is_poison(self.initial[index]);
                if excess > 1.0 && (is_guard || !self.output.unspecified.contains(&col.wrapping_sub(left))) {
                    wrong.push((excess, index));
                }
            }
        }
        let Some(&(excess, worst)) = wrong.iter().rev().max_by(|a, b| a.0.total_cmp(&b.0)) else { return Ok(()) };
        let place =
            |index: usize| [(index / stride) as isize - top as isize, (index % stride) as isize - left as isize];
        let ([row, col], first, last) = (place(worst), place(wrong[0].1), place(wrong[wrong.len() - 1].1));
        bail!(
            "{} of {} elements are wrong, from {first:?} to {last:?}; the worst, at row {row}, column {col}, is {} and \
             should be {} ({excess:.1} times the tolerance)",
            wrong.len(),
            found.len(),
            describe(found[worst]),
            describe(self.expected[worst]),
        )
    }
}
