//! `specflow batch` and `specflow merge`.

use std::path::PathBuf;

use crate::batch::{self, Batch, Options, Tally};
use crate::weights::Hub;
use anyhow::Result;

use super::model::{AdapterArguments, ModelArguments, ServiceArguments};
use super::{printable, tell};

#[derive(clap::Args)]
pub struct Arguments {
    /// Check the rows, their pictures, the output and the memory, and print the bad rows; load and write nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    options: Options,
    #[command(flatten)]
    model: ModelArguments,
    #[command(flatten)]
    adapters: AdapterArguments,
    #[command(flatten)]
    service: ServiceArguments,
}

#[derive(clap::Args)]
pub struct MergeArguments {
    /// The rows that the shards were run on
    #[arg(short, long, value_name = "FILE")]
    input: PathBuf,
    /// Where relative paths of pictures start [default: the input's folder]
    #[arg(long, value_name = "DIR")]
    pictures: Option<PathBuf>,
    /// A new file for all the results
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// The results of each shard
    #[arg(required = true, value_name = "FILE")]
    shards: Vec<PathBuf>,
}

pub fn run(arguments: &Arguments) -> Result<bool> {
    let Arguments { dry_run, options, model, adapters, service } = arguments;
    service.refuse_idle_gpu()?;
    let (devices, limits) = service.choose()?;
    // A branch that has moved on would be another model than the one that made the results so far.
    let hub = if options.resumes() { Hub::from_environment().without_updates() } else { Hub::from_environment() };
    let (model_name, model) = (model.name().into(), adapters.add_to(model.open_from(&hub, options.overrides.mode)?));
    let job =
        Batch { options: options.clone(), model, model_name, devices, limits, tell: |line| tell(printable(line)) };
    if *dry_run { job.dry_run() } else { job.run(batch::stop_on_signals) }.map(conclude)
}

pub fn merge(arguments: &MergeArguments) -> Result<bool> {
    batch::merge(&arguments.input, arguments.pictures.as_deref(), &arguments.shards, &arguments.output).map(conclude)
}

fn conclude(tally: Tally) -> bool {
    tell(tally);
    tally.errors == 0
}
