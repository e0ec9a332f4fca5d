//! `specflow bench`, `specflow profile` and `specflow tune`.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use specflow::backend::{TunedShape, instruments};
use specflow::engine::{Engine, FlowSettings, Model};
use specflow::flow::Schedule;
use specflow::measure::{Benchmark, Ceilings, Profile, Target, Workload, roofline_svg, write_trace};
use specflow::solver::{FlowOverrides, prepare_folder};
use specflow::staging;
use specflow::weights::Folder;

use super::model::{DeviceArguments, ModelArguments};
use super::{Overwrite, print, print_json};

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
    #[arg(long, value_name = "FILE")]
    compare: Option<PathBuf>,
    #[command(flatten)]
    subject: Subject,
}

pub fn bench(arguments: &BenchArguments) -> Result<()> {
    let BenchArguments { target, runs, compare, subject } = arguments;
    let read = |path: &PathBuf| -> Result<Benchmark> {
        let saved: Benchmark = serde_json::from_str(&encoding_rs::UTF_8.decode(&fs::read(path)?).0)?;
        ensure!(
            (saved.target, &saved.workload) == (*target, &subject.workload),
            "it timed another target or other sizes"
        );
        Ok(saved)
    };
    let saved = compare
        .as_ref()
        .map(|path| read(path).with_context(|| format!("cannot compare with {}", path.display())))
        .transpose()?;
    let (model, flow) = subject.open(*target)?;
    let result = Benchmark::run(*target, &subject.workload, model, &flow, subject.device.choose(), usize::from(*runs))?;
    let speed_up = |index: usize| Some(saved.as_ref()?.figures.get(index)?.median / result.figures[index].median);
    if subject.json {
        let mut fields = serde_json::to_value(&result)?;
        fields["speed_up"] = speed_up(0).into();
        return print_json(&fields);
    }
    let weights = if result.random_weights { ", random weights" } else { "" };
    print(format_args!(
        "{}{}{weights}, batch {}, {runs} runs\n{:<14}{:>10}{:>10}{:>10}",
        result.device,
        result.quantization.remark(),
        subject.workload.batch,
        "ms",
        "median",
        "min",
        "max"
    ))?;
    for (index, figure) in result.figures.iter().enumerate() {
        let against = speed_up(index).map_or(String::new(), |ratio| format!("  {ratio:.2}x the saved run's speed"));
        print(format_args!(
            "{:<14}{:>10.3}{:>10.3}{:>10.3}{against}",
            figure.name, figure.median, figure.min, figure.max
        ))?;
    }
    match target {
        Target::Hop => print(format_args!(
            "{:.2} hops a second",
            1e3 * f64::from(subject.workload.batch) / result.figures[0].median
        )),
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
    #[command(flatten)]
    subject: Subject,
}

pub fn profile(arguments: &ProfileArguments) -> Result<()> {
    let ProfileArguments { target, out, overwrite, top, subject } = arguments;
    let files = out.as_ref().map(|out| ["trace.json", "roofline.svg"].map(|name| out.join(name)));
    overwrite.check(files.iter().flatten().find(|file| file.exists()).cloned())?;
    out.as_deref().map(prepare_folder).transpose()?;
    let (model, flow) = subject.open(*target)?;
    let ((model, limits), device) = (subject.workload.prepare(*target, model), subject.device.choose().open()?);
    let mut engine = Engine::load(&device, &model, limits)?;
    subject.workload.run(*target, &mut engine, &flow, || {})?;
    subject.workload.run(*target, &mut engine, &flow, instruments::start_recording)?;
    let records = instruments::stop_recording();
    let profile = Profile::new(&records, device.name(), model.quantization, Ceilings::measure(engine.device())?);
    if let Some([trace, roofline]) = &files {
        let staged = staging::stage(trace)?;
        write_trace(staged.as_file(), &records)?;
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
    print(format_args!(
        "{:<40}{:<28}{:>6}{:>9}{:>9}{:>9}{:>7}",
        "kernel", "shape", "calls", "ms", "lost ms", "TFLOP/s", "GB/s"
    ))?;
    profile.kernels.iter().take(*top).try_for_each(|row| {
        print(format_args!(
            "{:<40}{:<28}{:>6}{:>9.3}{:>9.3}{:>9.2}{:>7.0}",
            row.kernel,
            row.shape,
            row.calls,
            row.milliseconds,
            row.lost_milliseconds,
            row.tflops,
            row.gigabytes_per_second
        ))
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
    let (model, limits) = subject.workload.prepare(*target, model);
    let tuning = subject.device.choose().open()?.tune(usize::from(*runs), |device| {
        subject.workload.run(*target, &mut Engine::load(device, &model, limits)?, &flow, || {}).map(drop)
    })?;
    if subject.json {
        return print_json(&tuning);
    }
    print(format_args!(
        "{}\n{:<52}{:>8}  {:<14}{:>9}  {:<14}{:>9}",
        tuning.device, "op", "rows", "default", "us", "chosen", "us"
    ))?;
    for TunedShape { problem, rows, times, chosen, .. } in &tuning.shapes {
        let [default, chosen] =
            [&times[0], chosen].map(|time| format!("{:<14}{:>9.1}", time.variant, time.microseconds));
        print(format_args!("{problem:<52}{rows:>8}  {default}  {chosen}"))?;
    }
    print(format_args!("saved to {}", tuning.path.display()))
}
