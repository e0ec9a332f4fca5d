//! The engine on the embedded model, on every device, and the parts of it that need none.

#[macro_use]
#[path = "../support/mod.rs"]
mod support;

mod batches;
mod endings;
mod golden;
mod pages;
mod prompts;
mod quantization;
mod thoughts;

use specflow::backend::Device;
use specflow::engine::{Engine, EpisodeOutput, EpisodeRequest, Limits, Model};
use specflow::solver::{Overrides, Problem};
use specflow::tasks::Level;

fn nano(device: &Device) -> Engine {
    Engine::load(device, &Model::nano().unwrap(), Limits { max_model_len: 4096, ..Limits::default() }).unwrap()
}

fn request(engine: &Engine, level: &Level, overrides: &Overrides) -> EpisodeRequest {
    Problem::level(level.clone(), None, engine.manifest(), overrides).unwrap().request()
}

fn level(text: &str) -> Level {
    Level::parse_all(text).unwrap().remove(0)
}

fn thoughts(outcome: &EpisodeOutput) -> Vec<String> {
    outcome.hops.iter().map(|hop| hop.thought.clone()).collect()
}
