//! Work of an exact size, for the same engine that `solve` runs. Its texts are digits, which are a token each.

use std::time::Instant;

use anyhow::{Result, bail, ensure};
use image::{Rgb, RgbImage};
use serde::{Deserialize, Serialize};

use crate::engine::*;

/// What the chat template and the newlines add to a query and one thought.
const TEMPLATE_TOKENS: usize = 11;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Target {
    /// Text encoder, flow, VAE, prefill and a whole thought
    Hop,
    /// The guided steps of one hop
    Flow,
    /// One step of an edit with one reference picture
    Edit,
    /// The controller reading a text and a picture
    Prefill,
    /// One token of the controller
    Decode,
    /// Reading a workspace back as a picture
    Vae,
    /// From nothing to the first token
    Load,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, clap::Args)]
#[command(next_help_heading = "Sizes")]
pub struct Workload {
    /// The width of the picture [default: 1024 with a VAE, else 128]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..=8192))]
    pub width: Option<u32>,
    /// The height of the picture [default: the width]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..=8192))]
    pub height: Option<u32>,
    /// The length of the controller's prompt, and of each of the flow's conditions
    #[arg(long, default_value_t = 256, value_parser = clap::value_parser!(u32).range(1..=1 << 20))]
    pub text_tokens: u32,
    /// The length of a thought
    #[arg(long, default_value_t = 32, value_parser = clap::value_parser!(u32).range(2..=1 << 16))]
    pub new_tokens: u32,
    /// Jobs at once
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=4096))]
    pub batch: u32,
    /// Draft tokens in a pass of speculative decoding. The texts here repeat themselves, so this shows the best case
    #[arg(long, default_value_t = 0)]
    pub num_speculative_tokens: usize,
}

fn digits(count: usize) -> String {
    "0123456789".chars().cycle().take(count).collect()
}

impl Workload {
    /// Leaves out the networks that the target does not need. Pictures keep the size that is asked for.
    pub fn prepare(&self, target: Target, mut model: Model) -> (Model, Limits) {
        model.manifest.workspace_area = None;
        let model = match target {
            Target::Hop | Target::Load => model,
            Target::Prefill | Target::Decode => model.without_flow(),
            Target::Flow | Target::Vae => model.without_controller(),
            Target::Edit => {
                model.manifest.start = Start::Noise;
                model.without_controller()
            }
        };
        let max_model_len = (self.text_tokens + self.new_tokens) as usize + 8192;
        (
            model,
            Limits {
                max_model_len,
                max_num_seqs: self.batch as usize,
                prefix_caching: false,
                num_speculative_tokens: self.num_speculative_tokens,
                ..Limits::default()
            },
        )
    }

    fn picture(&self, manifest: &Manifest) -> RgbImage {
        let width = self.width.unwrap_or(if manifest.vae.is_some() { 1024 } else { 128 });
        RgbImage::from_fn(width, self.height.unwrap_or(width), |x, y| {
            Rgb([x * 7 + y * y, x * y, x ^ y].map(|level| level as u8))
        })
    }

    fn work(&self, target: Target, manifest: &Manifest, flow: &FlowSettings) -> Result<Work> {
        let (picture, [text_tokens, new_tokens]) =
            (self.picture(manifest), [self.text_tokens, self.new_tokens].map(|count| count as usize));
        ensure!(
            text_tokens > new_tokens + TEMPLATE_TOKENS,
            "the text must have room for a thought and {TEMPLATE_TOKENS} more tokens"
        );
        let (thought, query) = (digits(new_tokens - 1), digits(text_tokens - new_tokens - TEMPLATE_TOKENS));
        let condition = format!("{query}\n{thought}\n");
        let flow = FlowSettings { negative_prompt: condition.clone(), ..flow.clone() };
        Ok(match target {
            Target::Hop => {
                let settings = Settings { condition: Condition::Trace, max_hops: 2, flow, ..manifest.settings() };
                Work::Episode(EpisodeRequest {
                    forced_thoughts: vec![thought; 2],
                    ..EpisodeRequest::new(picture, query, settings)
                })
            }
            Target::Flow | Target::Edit | Target::Vae => Work::Edit(EditRequest::new(vec![picture], condition, flow)),
            Target::Prefill | Target::Decode | Target::Load => {
                let shrunk = manifest
                    .view_area
                    .filter(|&area| picture.width() * picture.height() > area)
                    .map(|area| fit(&picture, area));
                let turn = GenerateRequest::new(
                    vec![shrunk.unwrap_or(picture)],
                    condition,
                    Sampling { temperature: 0.0, ..Sampling::default() },
                    1,
                );
                Work::Generate(GenerateRequest { forced_text: (target == Target::Decode).then_some(thought), ..turn })
            }
        })
    }

    /// Runs the batch once, and returns named milliseconds, the target's own first. A hop runs from the end of one
    /// thought to the end of the next. `on_start` is called when the part that is timed begins.
    pub fn run(
        &self,
        target: Target,
        engine: &mut Engine,
        flow: &FlowSettings,
        on_start: impl FnOnce(),
    ) -> Result<Vec<(&'static str, f64)>> {
        for _ in 0..self.batch {
            engine.submit(self.work(target, engine.manifest(), flow)?);
        }
        let (mut thoughts_to_skip, mut on_start) = (if target == Target::Hop { self.batch } else { 0 }, Some(on_start));
        let (mut began, mut before) = (Instant::now(), engine.busy_seconds());
        while !engine.is_idle() {
            if let Some(on_start) = on_start.take_if(|_| thoughts_to_skip == 0) {
                on_start();
                (began, before) = (Instant::now(), engine.busy_seconds());
            }
            for (_, event) in engine.step()? {
                match event {
                    Event::Thought(_) => thoughts_to_skip = thoughts_to_skip.saturating_sub(1),
                    Event::Finished(Ok(Output::Episode(outcome))) if outcome.hops.len() < 2 => {
                        bail!("the second thought does not fit the context")
                    }
                    Event::Finished(output) => drop(output?),
                    _ => {}
                }
            }
        }
        let (wall, after) = (1e3 * began.elapsed().as_secs_f64(), engine.busy_seconds());
        let part = |seconds: fn(&Cost) -> f64| 1e3 * (seconds(&after) - seconds(&before));
        let (encoder, steps) = (("text encoder", part(|cost| cost.text_encoder)), ("flow", part(|cost| cost.flow)));
        let (view, prefill) = (("view", part(|cost| cost.view)), ("prefill", part(|cost| cost.prefill)));
        let token = ("token", part(|cost| cost.decode) / f64::from(self.new_tokens - 1));
        Ok(match target {
            Target::Hop => vec![("hop", wall), encoder, steps, view, prefill, token],
            Target::Flow => vec![steps, encoder],
            Target::Edit => vec![("step", steps.1 / flow.steps as f64), ("edit", wall)],
            Target::Prefill | Target::Load => vec![prefill],
            Target::Decode => vec![token],
            Target::Vae => vec![view],
        })
    }
}
