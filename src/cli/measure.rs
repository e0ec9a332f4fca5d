//! `specflow bench`, `specflow profile` and `specflow tune`.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use crate::backend::{TunedShape, instruments};
use crate::engine::{FlowSettings, Model};
use crate::flow::Schedule;
use crate::measure::{
    Benchmark, Ceilings, Comparison, MIN_ROUNDS, Profile, Target, Workload, roofline_svg, write_trace,
};
use crate::solver::{FlowOverrides, prepare_folder};
use crate::staging;
use crate::weights::Folder;
use anyhow::{Context, Result, ensure};

use super::model::{DeviceArguments, ModelArguments};
use super::{Overwrite, print, print_json, tell};

#[derive(Clone, Copy, clap::ValueEnum)]
enum Shape {
    /// Qwen-Image-Edit and Qwen3-VL-8B
    Paper,
    /// With the 2B controller
    #[value(name = "paper-2b")]
    Paper2b,
    /// With the 32B controller
    #[value(name = "paper-32b")]
    Paper32b,
}

#[derive(clap::Args)]
struct Subject {
    /// Random weights of a published shape, made on the device, in place of a model
    #[arg(long, conflicts_with = "model")]
    shape: Option<Shape>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    workload: Workload,
    #[command(flatten)]
    model: ModelArguments,
    #[command(flatten)]
    overrides: FlowOverrides,
    #[command(flatten)]
    device: DeviceArguments,
}

impl Subject {
    fn open(&self, target: Target) -> Result<(Model, FlowSettings)> {
        let mut model = self.shape.map_or_else(|| self.model.open(None), |_| Model::open(Folder::built_in("paper")))?;
        model.quantization = self.model.quantization();
        match self.shape {
            Some(Shape::Paper2b) => model.manifest.controller = Some("controller-2b".into()),
            Some(Shape::Paper32b) => model.manifest.controller = Some("controller-32b".into()),
            _ => {}
        }
        let mut defaults = model.manifest.settings().flow;
        match target {
            Target::Edit => (defaults.schedule, defaults.steps, defaults.rescale) = (Schedule::Dense, 2, true),
            Target::Vae => (defaults.schedule, defaults.steps) = (Schedule::Fixed, 1),
            _ => {}
        }
        Ok((model, self.overrides.apply(defaults)?))
    }
}

#[derive(clap::Args)]
pub struct BenchArguments {
    target: Target,
    /// Timed runs, after three that warm up
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..))]
    runs: u16,
    /// The --json output of an earlier run of the same workload, to compare with
    #[arg(long, value_name = "FILE", group = "baseline")]
    compare: Option<PathBuf>,
    /// Another bench command for the same workload, as with other kernels or another binary, to time in turns with this
    #[arg(long, value_name = "COMMAND", group = "baseline")]
    against: Option<String>,
    /// How often this command and that of --against each run
    #[arg(long, default_value_t = 10, requires = "against", value_parser = clap::value_parser!(u16).range(i64::from(MIN_ROUNDS)..=1000))]
    rounds: u16,
    /// Exit 1 if the target takes more than this many percent longer: by its median with --compare, and over its whole
    /// interval with --against
    #[arg(long, value_name = "PERCENT", requires = "baseline")]
    fail_if_slower: Option<f32>,
    #[command(flatten)]
    subject: Subject,
}

/// Returns what a bench command prints with `--json`.
fn output_of(command: &str) -> Result<Vec<u8>> {
    let words = shell_words::split(command)?;
    let (program, arguments) = words.split_first().context("it is empty")?;
    let json = (!arguments.iter().any(|word| word == "--json")).then_some("--json");
    let output = Command::new(program).args(arguments).args(json).output()?;
    ensure!(
        output.status.success(),
        "it failed ({}): {}",
        output.status,
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(output.stdout)
}

/// The baseline's time over this run's for one figure, and its interval if they were timed in turns.
type SpeedUp = (f64, Option<[f64; 2]>);

/// Returns whether the run is as fast as it must be.
pub fn bench(arguments: &BenchArguments) -> Result<bool> {
    let BenchArguments { target, runs, compare, against, rounds, fail_if_slower, subject } = arguments;
    let ((model, flow), device) = (subject.open(*target)?, subject.device.choose());
    let ours = || Benchmark::run(*target, &subject.workload, &model, &flow, device, usize::from(*runs));
    let parse = |json: Vec<u8>| -> Result<Benchmark> {
        let other: Benchmark = serde_json::from_str(&encoding_rs::UTF_8.decode(&json).0)?;
        other.check_same_work(*target, &subject.workload, &model, &flow).map(|()| other)
    };
    let (result, baseline, speed_ups): (_, _, Vec<SpeedUp>) = if let Some(command) = against {
        let theirs = || output_of(command).and_then(parse).with_context(|| format!("cannot compare with `{command}`"));
        let Comparison { ours, theirs, speed_ups } = Comparison::run(*rounds, [&ours, &theirs])?;
        (ours, Some(theirs), speed_ups.iter().map(|speed_up| (speed_up.median, Some(speed_up.interval))).collect())
    } else if let Some(path) = compare {
        let saved = fs::read(path).map_err(Into::into).and_then(parse);
        let (saved, result) = (saved.with_context(|| format!("cannot compare with {}", path.display()))?, ours()?);
        let pairs = saved.figures.iter().zip(&result.figures);
        let speed_ups = pairs.map(|(saved, own)| (saved.median / own.median, None)).collect();
        (result, Some(saved), speed_ups)
    } else {
        (ours()?, None, Vec::new())
    };
    if subject.json {
        let mut fields = serde_json::to_value(&result)?;
        fields["speed_up"] = speed_ups.first().map(|speed_up| speed_up.0).into();
        fields["speed_up_interval"] = serde_json::to_value(speed_ups.first().map(|speed_up| speed_up.1))?;
        fields["baseline"] = serde_json::to_value(baseline)?;
        print_json(&fields)?;
    } else {
        print_benchmark(&result, &speed_ups)?;
    }
    let Some((&(median, interval), percent)) = speed_ups.first().zip(*fail_if_slower) else { return Ok(true) };
    let slowdown = 100.0 * (interval.map_or(median, |[_, most]| most).recip() - 1.0);
    let is_fast_enough = slowdown <= f64::from(percent);
    if !is_fast_enough {
        let bound = if interval.is_some() { "at least " } else { "" };
        tell(format_args!("it takes {bound}{slowdown:.1}% longer than the other run, and {percent}% is allowed"));
    }
    Ok(is_fast_enough)
}

fn print_benchmark(result: &Benchmark, speed_ups: &[SpeedUp]) -> Result<()> {
    let Benchmark { target, workload, runs, .. } = result;
    let weights = if result.random_weights { ", random weights" } else { "" };
    print(format_args!(
        "{}{}{weights}, batch {}, {runs} runs\n{:<14}{:>10}{:>10}{:>10}",
        result.device,
        result.quantization.remark(),
        workload.batch,
        "ms",
        "median",
        "min",
        "max"
    ))?;
    for (index, figure) in result.figures.iter().enumerate() {
        let against = match speed_ups.get(index) {
            Some((ratio, Some([least, most]))) => {
                format!("  {ratio:.3}x the other's speed (95%: {least:.3} to {most:.3})")
            }
            Some((ratio, None)) => format!("  {ratio:.2}x the saved run's speed"),
            None => String::new(),
        };
        print(format_args!(
            "{:<14}{:>10.3}{:>10.3}{:>10.3}{against}",
            figure.name, figure.median, figure.min, figure.max
        ))?;
    }
    match target {
        Target::Hop => {
            print(format_args!("{:.2} hops a second", 1e3 * f64::from(workload.batch) / result.figures[0].median))
        }
        _ => Ok(()),
    }
}

#[derive(clap::Args)]
pub struct ProfileArguments {
    #[arg(default_value = "hop")]
    target: Target,
    /// Write trace.json and roofline.svg into this folder
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    #[command(flatten)]
    overwrite: Overwrite,
    /// The rows of the table
    #[arg(long, default_value_t = 30)]
    top: usize,
    /// Recorded runs, after one that warms up. Each op gets its median time
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..=100))]
    runs: u16,
    #[command(flatten)]
    subject: Subject,
}

pub fn profile(arguments: &ProfileArguments) -> Result<()> {
    let ProfileArguments { target, out, overwrite, top, runs, subject } = arguments;
    let files = out.as_ref().map(|out| ["trace.json", "roofline.svg"].map(|name| out.join(name)));
    overwrite.check(files.iter().flatten().find(|file| file.exists()).cloned())?;
    out.as_deref().map(prepare_folder).transpose()?;
    let (model, flow) = subject.open(*target)?;
    let device = subject.device.choose().open()?.with_quantization(model.quantization)?;
    let mut run = subject.workload.load(*target, &device, &model, &flow)?;
    run(|| {})?;
    let record = |_| run(instruments::start_recording).map(|_| instruments::stop_recording());
    let records = (0..*runs).map(record).collect::<Result<Vec<_>>>()?;
    let profile = Profile::new(&records, &device, Ceilings::measure(&device)?)?;
    if let Some([trace, roofline]) = &files {
        let staged = staging::stage(trace)?;
        write_trace(staged.as_file(), &records[records.len() - 1])?;
        staging::publish(staged, trace)?;
        staging::write(roofline, roofline_svg(&profile)?.as_bytes())?;
    }
    if subject.json {
        return print_json(&profile);
    }
    let (Ceilings { tflops, gigabytes_per_second }, total) =
        (profile.ceilings, profile.kernels.iter().map(|row| row.milliseconds).sum::<f64>());
    print(format_args!(
        "{}{}: {total:.2} ms in kernels; ceilings {tflops:.2} TFLOP/s and {gigabytes_per_second:.0} GB/s",
        profile.device,
        profile.quantization.remark()
    ))?;
    let heading = ["phase", "layer", "kernel", "shape", "calls", "ms", "lost ms", "TFLOP/s", "GB/s", "source"];
    let rows = profile.kernels.into_iter().take(*top).map(|row| {
        let [spent, lost] = [row.milliseconds, row.lost_milliseconds].map(|time| format!("{time:.3}"));
        let (tflops, rate) = (format!("{:.2}", row.tflops), format!("{:.0}", row.gigabytes_per_second));
        [row.phase, row.layer, row.kernel, row.shape, row.calls.to_string(), spent, lost, tflops, rate, row.source]
    });
    let table: Vec<_> = [heading.map(String::from)].into_iter().chain(rows).collect();
    table.iter().try_for_each(|cells| {
        let padded = cells.iter().enumerate().map(|(column, cell)| {
            let width = table.iter().map(|cells| cells[column].len()).max().unwrap_or(0);
            if (4..9).contains(&column) { format!("{cell:>width$}") } else { format!("{cell:<width$}") }
        });
        print(padded.collect::<Vec<_>>().join("  ").trim_end())
    })
}

#[derive(clap::Args)]
pub struct TuneArguments {
    #[arg(default_value = "hop")]
    target: Target,
    /// How often each variant is timed
    #[arg(long, default_value_t = 9, value_parser = clap::value_parser!(u16).range(1..))]
    runs: u16,
    #[command(flatten)]
    subject: Subject,
}

pub fn tune(TuneArguments { target, runs, subject }: &TuneArguments) -> Result<()> {
    let (model, flow) = subject.open(*target)?;
    let tuning =
        subject.device.choose().open()?.tune(usize::from(*runs), |device| {
            subject.workload.load(*target, device, &model, &flow)?(|| {}).map(drop)
        })?;
    if subject.json {
        return print_json(&tuning);
    }
    print(format_args!(
        "{}\n{:<64}{:>8}  {:<20}{:>9}  {:<20}{:>9}",
        tuning.device, "op", "rows", "default", "us", "chosen", "us"
    ))?;
    for TunedShape { problem, rows, times, chosen, .. } in &tuning.shapes {
        let [default, chosen] =
            [&times[0], chosen].map(|time| format!("{:<20}{:>9.1}", time.variant, time.microseconds));
        print(format_args!("{problem:<64}{rows:>8}  {default}  {chosen}"))?;
    }
    print(format_args!("saved to {}", tuning.path.display()))
}
