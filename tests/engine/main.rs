//! The engine on the embedded model, on every device, and the parts of it that need none.

#[macro_use]
#[path = "../support/mod.rs"]
mod support;

mod adapters;
mod batches;
mod endings;
mod golden;
mod pages;
mod prompts;
mod quantization;
mod savings;
mod structured;
mod thoughts;

use specflow::backend::Device;
use specflow::engine::{
    EditRequest, Engine, EpisodeOutput, EpisodeRequest, Event, FlowSettings, Limits, Model, Request,
};
use specflow::solver::{Overrides, Problem};
use specflow::tasks::Level;
use specflow::weights::Folder;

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

/// Room for a few small jobs at once.
const SMALL: Limits = Limits {
    max_model_len: 1024,
    max_num_seqs: 4,
    max_num_batched_tokens: 8192,
    memory_utilization: 0.9,
    prefix_caching: true,
    num_speculative_tokens: 7,
};

fn fixture(name: &str) -> Model {
    Model::open(Folder::new(support::test_file("fixtures").join(name))).unwrap()
}

fn picture(shade: u32) -> image::RgbImage {
    image::RgbImage::from_fn(32, 32, |x, y| image::Rgb([x * 7 + shade, x * y, x ^ y].map(|level| level as u8)))
}

/// Two steps, for the fixture `edit`.
fn edit(prompt: &str, change: impl FnOnce(&mut FlowSettings)) -> EditRequest {
    let mut settings = FlowSettings { steps: 2, resize: false, ..fixture("edit").manifest.settings().flow };
    change(&mut settings);
    EditRequest::new(vec![picture(0)], prompt, settings)
}

/// Submits all at once, and returns their outputs in order.
fn together<R: Request>(engine: &mut Engine, requests: impl IntoIterator<Item = R>) -> Vec<R::Output> {
    requests.into_iter().for_each(|request| _ = engine.submit(request));
    let mut outputs = std::collections::BTreeMap::new();
    while !engine.is_idle() {
        for (id, event) in engine.step().unwrap() {
            if let Event::Finished(output) = event {
                outputs.insert(id, output.and_then(R::downcast).unwrap());
            }
        }
    }
    outputs.into_values().collect()
}
