//! `specflow dataset`.

use std::io;
use std::path::PathBuf;

use crate::dataset::{Dataset, Options};
use anyhow::Result;
use indicatif::{ProgressBar, ProgressFinish};

use super::unless_reader_left;

#[derive(clap::Args)]
pub struct Arguments {
    /// A new or empty folder for hops.jsonl and its pictures. Without it, rows with inline pictures are printed
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    #[command(flatten)]
    options: Options,
}

pub fn run(Arguments { out, options }: Arguments) -> Result<()> {
    let dataset = Dataset::new(options)?;
    let bar = ProgressBar::new(dataset.episodes()).with_finish(ProgressFinish::AndClear);
    match out {
        Some(folder) => dataset.save(&folder, |done| bar.set_position(done)),
        None => unless_reader_left(dataset.stream(io::stdout().lock(), |_| {})),
    }
}
