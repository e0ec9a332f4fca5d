//! `specflow serve`.

use crate::digest::random_seed;
use crate::server::{Options, Server};
use crate::solver::Overrides;
use anyhow::Result;

use super::model::{ModelArguments, ServiceArguments};
use super::{print, warn};

#[derive(clap::Args)]
#[command(mut_arg("seed", random_by_default))]
pub struct Arguments {
    #[command(flatten)]
    options: Options,
    #[command(flatten)]
    model: ModelArguments,
    #[command(flatten)]
    overrides: Overrides,
    #[command(flatten)]
    service: ServiceArguments,
}

fn random_by_default(seed: clap::Arg) -> clap::Arg {
    let help = "A request without a seed gets this plus the number of earlier ones [default: another at each start]";
    seed.default_value(&*random_seed().to_string().leak()).hide_default_value(true).help(help)
}

pub fn run(Arguments { options, model, overrides, service }: Arguments) -> Result<()> {
    let (server, devices) = (Server::bind(options)?, service.choose()?);
    warn(&server.warning());
    let on_ready = |address| print(format_args!("listening on http://{address}"));
    server.run(model.open(overrides.mode)?, overrides, devices, on_ready)
}
