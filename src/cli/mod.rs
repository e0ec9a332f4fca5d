//! The commands.

mod batch;
mod chat;
mod dataset;
mod doctor;
mod edit;
mod eval;
mod measure;
pub(crate) mod model;
mod output;
mod serve;
mod solve;
mod sweep;
mod trace;

use std::ffi::OsString;
use std::path::PathBuf;

use crate::backend::{KernelChoice, instruments};
use anyhow::{Result, ensure};
use clap::Parser;

use self::output::*;

const NOT_SOLVED: u8 = 1;
const BAD_INPUT: u8 = 2;

/// Multimodal reasoning in pictures: a vision-language model thinks while a flow model redraws its workspace.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Write a Chrome trace of every op, for Perfetto. Ops then run one by one, which is slower
    #[arg(long, global = true, value_name = "FILE", help_heading = "Profiling")]
    trace: Option<PathBuf>,
    /// Launch kernels one by one, with no CUDA graphs and no PDL, for Nsight
    #[arg(long, global = true, help_heading = "Profiling")]
    enforce_eager: bool,
    #[command(flatten)]
    kernels: KernelChoice,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Solve a level, or answer a prompt about a picture. Exits 0 if solved, 1 if not, and 2 on bad input
    Solve(solve::Arguments),
    /// Measure success over generated levels, a folder of levels, a benchmark or your own rows. Exits 1 if an item or a file failed, or below --min-score
    Eval(eval::Arguments),
    /// Measure many settings on the same levels, and write a table and plots
    Sweep(sweep::Arguments),
    /// Run a file of JSON lines, and resume it. Exits 0 if every row has a result, 1 if some are errors, 2 if it stops
    Batch(batch::Arguments),
    /// Join the results of a batch's shards, if every row is there exactly once
    Merge(batch::MergeArguments),
    /// Write expert episodes to train a model on
    Dataset(dataset::Arguments),
    /// Edit pictures with Qwen-Image-Edit
    Edit(edit::Arguments),
    /// Ask a language model, about pictures if it can see
    Chat(chat::Arguments),
    /// Time a hop or one of its parts
    Bench(measure::BenchArguments),
    /// Rank the kernels of a hop by the time that they lose against the roofline
    Profile(measure::ProfileArguments),
    /// Time the kernel variants for a model's shapes on this GPU, and save the winners for later runs
    Tune(measure::TuneArguments),
    /// Serve an OpenAI-compatible API over HTTP
    Serve(serve::Arguments),
    /// Show the device, the driver, the kernel variants and how their checks went
    Doctor(doctor::Arguments),
}

/// Returns whether the answer is yes.
fn dispatch(command: Command) -> Result<bool> {
    match command {
        Command::Solve(arguments) => solve::run(&arguments),
        Command::Eval(arguments) => eval::run(&arguments),
        Command::Sweep(arguments) => sweep::run(&arguments),
        Command::Batch(arguments) => batch::run(&arguments),
        Command::Merge(arguments) => batch::merge(&arguments),
        Command::Dataset(arguments) => dataset::run(arguments).map(|()| true),
        Command::Edit(arguments) => edit::run(&arguments).map(|()| true),
        Command::Chat(arguments) => chat::run(&arguments).map(|()| true),
        Command::Bench(arguments) => measure::bench(&arguments),
        Command::Profile(arguments) => measure::profile(&arguments).map(|()| true),
        Command::Tune(arguments) => measure::tune(&arguments).map(|()| true),
        Command::Serve(arguments) => serve::run(arguments).map(|()| true),
        Command::Doctor(arguments) => doctor::run(&arguments).map(|()| true),
    }
}

fn run(Arguments { command, trace, enforce_eager, kernels }: Arguments) -> Result<bool> {
    kernels.install();
    if enforce_eager {
        instruments::enforce_eager();
    }
    let Some(path) = trace else { return dispatch(command) };
    ensure!(!matches!(command, Command::Profile(_)), "profile writes its own trace: give it --out");
    trace::record(&path, || dispatch(command))
}

/// The library's errors name these settings as Python does.
fn with_flags(message: String) -> String {
    let settings = ["max_model_len", "max_num_seqs", "max_num_batched_tokens", "gpu_memory_utilization"];
    settings
        .iter()
        .fold(message, |message, name| message.replace(&format!("`{name}`"), &format!("--{}", name.replace('_', "-"))))
}

/// Runs a command line, whose first word is the program's name. Returns the exit status.
pub fn main(words: impl IntoIterator<Item = OsString>) -> u8 {
    match run(Arguments::parse_from(words)) {
        Ok(true) => 0,
        Ok(false) => NOT_SOLVED,
        Err(error) => {
            tell(format_args!("error: {}", with_flags(format!("{error:#}"))));
            BAD_INPUT
        }
    }
}
