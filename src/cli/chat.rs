//! `specflow chat`.

use std::path::PathBuf;

use crate::digest::random_seed;
use crate::engine::{Ending, GenerateRequest, Model, Sampling};
use crate::picture;
use crate::weights::{Folder, Lora};
use anyhow::Result;

use super::model::{DeviceArguments, QuantizationArguments};
use super::{print, print_json, print_piece_or_exit, printable};

#[derive(clap::Args)]
pub struct Arguments {
    /// A transformers folder, a hub id such as Qwen/Qwen3-VL-8B-Instruct, or a SpecFlow model, for its controller
    #[arg(long)]
    model: String,
    /// A picture to show before the text; may be repeated
    #[arg(long, value_name = "FILE")]
    image: Vec<PathBuf>,
    /// What to ask
    #[arg(short, long, allow_hyphen_values = true)]
    prompt: String,
    /// Adapts the model; may be repeated
    #[arg(long, value_name = "FILE[:STRENGTH]")]
    lora: Vec<Lora>,
    /// The most tokens in the reply [default: the checkpoint's max_new_tokens, or 1024]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    max_tokens: Option<u32>,
    /// 0 is greedy [default, as for the next four: the checkpoint's generation_config.json]
    #[arg(long, allow_negative_numbers = true)]
    temperature: Option<f32>,
    /// Draw from this many of the likeliest tokens; 0 is all
    #[arg(long)]
    top_k: Option<usize>,
    /// Draw from the likeliest tokens that make up this share
    #[arg(long)]
    top_p: Option<f32>,
    /// Draw from the tokens that have at least this share of the likeliest one's probability
    #[arg(long)]
    min_p: Option<f32>,
    /// Above 1, makes tokens of the context less likely
    #[arg(long)]
    repetition_penalty: Option<f32>,
    /// Seeds the draws [default: another at each run]
    #[arg(long)]
    seed: Option<u64>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    precision: QuantizationArguments,
    #[command(flatten)]
    device: DeviceArguments,
}

impl Arguments {
    fn sampling(&self, defaults: Sampling) -> Sampling {
        Sampling {
            temperature: self.temperature.unwrap_or(defaults.temperature),
            top_k: self.top_k.unwrap_or(defaults.top_k),
            top_p: self.top_p.unwrap_or(defaults.top_p),
            repetition_penalty: self.repetition_penalty.unwrap_or(defaults.repetition_penalty),
            min_p: self.min_p.unwrap_or(defaults.min_p),
            max_new_tokens: self.max_tokens.map(|count| count as usize).or(defaults.max_new_tokens),
        }
    }
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let Arguments { model, image, prompt, lora, seed, json, device, .. } = arguments;
    let pictures = picture::open_all(image)?;
    arguments.sampling(Sampling::default()).check()?;
    let mut model = Model::open(Folder::locate(model)?)?.without_flow();
    model.controller_loras.extend_from_slice(lora);
    model.quantization = arguments.precision.quantization;
    let mut engine = device.load(&model)?;
    let (sampling, seed) = (arguments.sampling(engine.sampling()), seed.unwrap_or_else(random_seed));
    let turn = GenerateRequest { seed, ..GenerateRequest::new(pictures, prompt, sampling, sampling.max_tokens()) };
    let reply = engine.generate(turn, |piece| {
        if !json {
            print_piece_or_exit(printable(piece), 0);
        }
    })?;
    if *json {
        let mut fields = serde_json::to_value(&reply)?;
        fields["quantization"] = serde_json::to_value(model.quantization)?;
        fields["seed"] = seed.into();
        return print_json(&fields);
    }
    print("")?;
    if reply.finish_reason == Ending::Length {
        super::tell(format_args!("note: the reply was cut off after {} tokens", reply.token_ids.len()));
    }
    Ok(())
}
