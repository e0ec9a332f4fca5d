//! `specflow serve`.

use crate::digest::random_seed;
use crate::openai::DEFAULT_MAX_TOKENS;
use crate::server::{Options, Server};
use crate::solver::{Overrides, ReplyOverrides};
use anyhow::Result;

use super::model::{AdapterArguments, ModelArguments, ServiceArguments};
use super::{print, warn};

#[derive(clap::Args)]
#[command(mut_arg("seed", random_by_default), mut_arg("max_tokens", as_a_limit))]
pub struct Arguments {
    #[command(flatten)]
    options: Options,
    #[command(flatten)]
    model: ModelArguments,
    #[command(flatten)]
    adapters: AdapterArguments,
    #[command(flatten)]
    overrides: Overrides,
    #[command(flatten)]
    reply: ReplyOverrides,
    #[command(flatten)]
    service: ServiceArguments,
}

fn random_by_default(seed: clap::Arg) -> clap::Arg {
    let help = "A request without a seed gets this plus the number of earlier ones [default: another at each start]";
    seed.default_value(&*random_seed().to_string().leak()).hide_default_value(true).help(help)
}

fn as_a_limit(max_tokens: clap::Arg) -> clap::Arg {
    max_tokens.help(format!("The most tokens in a reply or a thought; a request that asks for more gets this [default: {DEFAULT_MAX_TOKENS}]"))
}

pub fn run(Arguments { options, model, adapters, overrides, reply, service }: Arguments) -> Result<()> {
    let (server, devices) = (Server::bind(options)?, service.choose()?);
    warn(&server.warning());
    let on_ready = |address| print(format_args!("listening on http://{address}"));
    server.run(adapters.add_to(model.open(overrides.mode)?), (overrides, reply), devices, on_ready)
}
