//! `specflow solve`.

use std::path::PathBuf;

use crate::engine::{EpisodeRequest, FinishReason};
use crate::solver::{Overrides, Problem, Report, View, first_artifact, prepare_folder, write_artifacts, write_route};
use anyhow::Result;
use indicatif::HumanBytes;

use super::model::{DeviceArguments, ModelArguments};
use super::{Overwrite, print, print_json, print_piece_or_exit, printable, warn};

/// There is no verdict to exit with, so this is what shells report for SIGPIPE.
const READER_LEFT: u8 = 141;

#[derive(clap::Args)]
pub struct Arguments {
    /// A level or a picture
    file: PathBuf,
    /// What to ask about a picture, or in which words to ask for the solution of a level
    #[arg(short, long, allow_hyphen_values = true)]
    prompt: Option<String>,
    /// Write each hop's picture, a film strip, an animation, workspaces.safetensors and the route on your picture into this folder
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Also write the workspace after each Euler step, as steps.png and steps.gif
    #[arg(long, requires = "out")]
    each_step: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    overwrite: Overwrite,
    #[command(flatten)]
    model: ModelArguments,
    #[command(flatten)]
    overrides: Overrides,
    #[command(flatten)]
    device: DeviceArguments,
}

pub fn run(arguments: &Arguments) -> Result<bool> {
    let Arguments { file, prompt, out, each_step, json, overwrite, model, overrides, device } = arguments;
    let model = model.open(overrides.mode)?;
    let problem = Problem::read(file, prompt.as_deref(), &model.manifest, overrides)?;
    overwrite.check(out.as_deref().and_then(first_artifact))?;
    out.as_deref().map(prepare_folder).transpose()?;
    let mut engine = device.load(&model)?;
    warn(&problem.warnings);

    let (mut hops, mut printed) = (0.., Ok(()));
    let request = EpisodeRequest { record_pictures: out.is_some(), record_steps: *each_step, ..problem.request() };
    let outcome = engine.run(request, |thought| {
        let line = format!("{:>3}  {}", hops.next().unwrap_or(0), printable(thought).replace('\n', "\n     "));
        match (json, out) {
            (false, None) => print_piece_or_exit(line + "\n", READER_LEFT),
            (false, Some(_)) if printed.is_ok() => printed = print(line),
            _ => {}
        }
    })?;
    printed?;
    let report = Report::new(&problem, &outcome, engine.platform());
    if *json { print_json(&report) } else { print_result(&problem, &report) }?;
    if let Some(out) = out {
        write_artifacts(out, &outcome)?;
        write_route(out, &problem, &report.plan)?;
    }
    Ok(report.succeeded())
}

fn print_result(problem: &Problem, report: &Report) -> Result<()> {
    if let Some(level) = &problem.level {
        print(format_args!("\n{}\n", level.with_route(&report.plan).trim_end()))?;
    }
    if let Some(reading) = &report.reading {
        let seen = if reading.model_saw == View::Tiles { "its own tiles of it" } else { "the picture itself" };
        print(format_args!("level: code read it from the picture, and the model saw {seen}"))?;
    }
    if !report.plan.is_empty() {
        print(format_args!("plan: {}", report.plan.join(" ")))?;
    }
    if let Some(answer) = &report.answer {
        print(format_args!("answer: {}", printable(answer)))?;
    }
    if let Some(verdict) = &report.verdict {
        print(format_args!("{}: {verdict}", if report.succeeded() { "solved" } else { "not solved" }))?;
    }
    let ending = match report.finish_reason {
        FinishReason::Done => "",
        FinishReason::Stalled => "; stopped because nothing changed any more",
        FinishReason::MaxHops => "; stopped at --max-hops",
        FinishReason::MaxTokens => "; the answer did not fit --max-thought-tokens",
        FinishReason::ContextFull => "; stopped at --max-model-len",
    };
    let (milliseconds, gflop, kv) =
        (report.seconds.total * 1e3, report.flops.total / 1e9, HumanBytes(report.peak_kv_bytes as u64));
    print(format_args!(
        "{} hop{} in {milliseconds:.0} ms on {}, {gflop:.1} GFLOP, peak KV {kv}{ending}",
        report.hops,
        if report.hops == 1 { "" } else { "s" },
        report.platform
    ))
}
