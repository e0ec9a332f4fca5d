//! `specflow sweep`.

use std::path::PathBuf;

use crate::evaluation::sweep::{Axes, Plan, Sweep};
use anyhow::Result;

use super::eval::{Bar, one_at_a_time};
use super::model::ServiceArguments;
use super::{Overwrite, print_piece};

#[derive(clap::Args)]
#[command(mut_arg("max_num_seqs", one_at_a_time))]
pub struct Arguments {
    /// The folder for table.md, results.json and the plots
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    #[command(flatten)]
    overwrite: Overwrite,
    #[command(flatten)]
    axes: Axes,
    #[command(flatten)]
    service: ServiceArguments,
}

/// Whether every item was read, and ran without an error.
pub fn run(arguments: &Arguments) -> Result<bool> {
    let plan = Plan::new(&arguments.axes)?;
    arguments.overwrite.check(Sweep::first_file(&arguments.out))?;
    let words: Vec<_> = std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned()).collect();
    let command = format!("specflow {}", shell_words::join(words));
    let sweep =
        plan.run(arguments.service.choose()?, command, &arguments.out, &Bar::new(plan.episodes(), "solved")?)?;
    print_piece(sweep.table())?;
    Ok(sweep.rows.iter().all(|row| row.measured.error_messages().is_empty() && row.measured.unread().is_empty()))
}
