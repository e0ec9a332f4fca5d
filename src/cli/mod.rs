//! The commands. Results go to standard output, and everything else to standard error.

mod batch;
mod chat;
mod dataset;
mod doctor;
mod edit;
mod eval;
mod measure;
mod model;
mod serve;
mod solve;
mod sweep;

use std::fs::File;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use specflow::backend::instruments;
use specflow::measure::write_trace;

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
    /// Launch kernels one by one, with no CUDA graphs and no overlap, for Nsight
    #[arg(long, global = true, help_heading = "Profiling")]
    enforce_eager: bool,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Solve a level, or answer a prompt about a picture. Exits 0 if solved, 1 if not, and 2 on bad input
    Solve(solve::Arguments),
    /// Measure success over generated levels, a folder of levels or a benchmark. Exits 1 if an item had an error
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
    /// Serve an OpenAI-compatible API over HTTP
    Serve(serve::Arguments),
    /// Show the device, the driver, and the kernels in this build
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
        Command::Bench(arguments) => measure::bench(&arguments).map(|()| true),
        Command::Profile(arguments) => measure::profile(&arguments).map(|()| true),
        Command::Serve(arguments) => serve::run(arguments).map(|()| true),
        Command::Doctor(arguments) => doctor::run(&arguments).map(|()| true),
    }
}

fn run(Arguments { command, trace, enforce_eager }: Arguments) -> Result<bool> {
    if enforce_eager {
        instruments::enforce_eager();
    }
    let Some(path) = trace else { return dispatch(command) };
    ensure!(!matches!(command, Command::Profile(_)), "profile writes its own trace: give it --out");
    let cannot_write = || format!("cannot write {}", path.display());
    // An older file stays whole until there is a trace to put in its place.
    File::options().append(true).create(true).open(&path).with_context(cannot_write)?;
    instruments::start_recording();
    let (succeeded, records) = (dispatch(command)?, instruments::stop_recording());
    if records.len() >= instruments::MAX_RECORDED_OPS {
        tell(format_args!("warning: the trace holds only the first {} ops", records.len()));
    }
    File::create(&path).map_err(Into::into).and_then(|file| write_trace(file, &records)).with_context(cannot_write)?;
    Ok(succeeded)
}

pub fn main() -> ExitCode {
    match run(Arguments::parse()) {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => NOT_SOLVED.into(),
        Err(error) => {
            tell(format_args!("error: {error:#}"));
            BAD_INPUT.into()
        }
    }
}

/// A reader that has left, as `head` does, is no error.
fn unless_reader_left(printed: Result<()>) -> Result<()> {
    let has_left = |error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe;
    printed.or_else(|error| if error.downcast_ref().is_some_and(has_left) { Ok(()) } else { Err(error) })
}

/// Prints part of the result.
fn print_piece(piece: impl std::fmt::Display) -> Result<()> {
    unless_reader_left(write!(io::stdout(), "{piece}").and_then(|()| io::stdout().flush()).map_err(Into::into))
}

fn print(line: impl std::fmt::Display) -> Result<()> {
    print_piece(format_args!("{line}\n"))
}

/// A model's text must not steer the terminal.
fn printable(text: &str) -> String {
    text.replace(|character: char| character.is_control() && !matches!(character, '\n' | '\t'), "\u{fffd}")
}

fn print_json(value: &impl serde::Serialize) -> Result<()> {
    print(serde_json::to_string(value)?)
}

/// A line on standard error. If that is closed there is no one to tell.
fn tell(line: impl std::fmt::Display) {
    let _ = writeln!(io::stderr(), "{line}");
}

fn warn<'a>(warnings: impl IntoIterator<Item = &'a String>) {
    warnings.into_iter().for_each(|warning| tell(format_args!("warning: {warning}")));
}
