//! One case: checked against the CPU, then timed.

use anyhow::Result;
use criterion::{Criterion, SamplingMode};
use specflow::backend::{Device, Program};

use crate::cublaslt::Gemm;
use crate::sampling::{Rotation, settled_median};
use specflow::backend::cases::Case;
use specflow::backend::cases::compare::{Frames, check};
use specflow::backend::cases::stage::{Purpose, Stage};

pub struct Benchmark {
    pub name: String,
    case: Box<dyn Case>,
    /// The case itself, or a smaller one of its kind that the CPU can check in under a second.
    checked: Box<dyn Case>,
    pub flops: usize,
    /// The least that must be read and written.
    pub bytes: usize,
    /// The product that cuBLASLt is timed on beside this case.
    pub peer: Option<Gemm>,
}

impl Benchmark {
    pub fn new<C: Case + 'static>(name: String, [case, checked]: [C; 2], flops: usize, bytes: usize) -> Self {
        Self { name, case: Box::new(case), checked: Box::new(checked), flops, bytes, peer: None }
    }

    /// A program that goes round enough copies of the op's buffers to find each one cold, and its number of launches.
    fn prepare(&self, device: &Device) -> Result<(Program, usize)> {
        let mut stage = Stage::new(device, Purpose::Timing);
        let Rotation { copies, launches } = Rotation::cold(self.bytes);
        let copies = (0..copies).map(|_| self.case.build(&mut stage)).collect::<Result<Vec<_>>>()?;
        // The smaller case would get another tile by itself.
        let device =
            &device.variants(&copies[0]).first().map_or_else(|| device.clone(), |timed| device.preferring(timed));
        check(device, self.checked.as_ref(), &Frames::from_cpu_backend(self.checked.as_ref())?)?;
        let program = device.compile(copies.into_iter().cycle().take(launches).collect())?;
        program.run()?;
        Ok((program, launches))
    }

    /// The median seconds of a launch, or nothing if the filter leaves this benchmark out.
    pub fn measure(&self, criterion: &mut Criterion, device: &Device) -> Result<Option<f64>> {
        let (kernel, shape) = self.name.split_once('/').unwrap_or((&self.name, "only"));
        let (mut prepared, mut seconds) = (None, Vec::new());
        criterion.benchmark_group(kernel).sampling_mode(SamplingMode::Flat).bench_function(shape, |bencher| {
            match prepared.get_or_insert_with(|| self.prepare(device)) {
                Ok((program, launches)) => bencher.iter_custom(|runs| {
                    let elapsed = program.time(runs).expect("the program has run once") / *launches as u32;
                    seconds.push(elapsed.as_secs_f64() / runs as f64);
                    elapsed
                }),
                // Criterion has no way to give up on a benchmark that it has started.
                Err(_) => bencher.iter(|| ()),
            }
        });
        prepared.transpose()?;
        Ok(settled_median(seconds))
    }
}
