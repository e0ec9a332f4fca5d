//! `specflow chat`.

use std::path::PathBuf;

use anyhow::{Context, Result};

use super::model::{DeviceArguments, QuantizationArguments};
use super::{print, print_json, print_piece_or_exit, printable};
use crate::digest::random_seed;
use crate::engine::{Conversation, DecodingOverrides, Ending, FlowOverrides, Model, Overrides, Sampling, user_message};
use crate::openai::read_conversation;
use crate::picture;
use crate::solver::{ReplyOverrides, ReplyReport};
use crate::weights::{Folder, Lora};

#[derive(clap::Args)]
pub struct Arguments {
    /// A transformers folder, a hub id such as Qwen/Qwen3-VL-8B-Instruct, or a SpecFlow model, for its controller
    #[arg(long)]
    model: String,
    /// A picture to show before the text; may be repeated
    #[arg(long, value_name = "FILE")]
    image: Vec<PathBuf>,
    /// What to ask
    #[arg(short, long, allow_hyphen_values = true, required_unless_present = "messages")]
    prompt: Option<String>,
    /// A whole conversation in place of that, as a list of OpenAI's messages; pictures may be files under this folder
    #[arg(long, value_name = "JSON", conflicts_with_all = ["prompt", "image"])]
    messages: Option<String>,
    /// Adapts the model; may be repeated
    #[arg(long, value_name = "FILE[:STRENGTH]")]
    lora: Vec<Lora>,
    /// 0 is greedy [default: the checkpoint's]
    #[arg(long, allow_negative_numbers = true)]
    temperature: Option<f32>,
    /// Seeds the draws [default: another at each run]
    #[arg(long)]
    seed: Option<u64>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    precision: QuantizationArguments,
    #[command(flatten)]
    decoding: DecodingOverrides,
    #[command(flatten)]
    reply: ReplyOverrides,
    #[command(flatten)]
    device: DeviceArguments,
}

impl Arguments {
    fn conversation(&self) -> Result<Conversation> {
        let Some(messages) = &self.messages else {
            return Ok(user_message(picture::open_all(&self.image)?, self.prompt.clone().unwrap_or_default()));
        };
        let messages: Vec<_> = serde_json::from_str(messages).context("--messages is no JSON list")?;
        read_conversation(&messages, Some(".".as_ref()))
    }
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let Arguments { model, lora, seed, json, decoding, reply, device, .. } = arguments;
    let flow = FlowOverrides { seed: seed.unwrap_or_else(random_seed), ..FlowOverrides::default() };
    let shared =
        Overrides { temperature: arguments.temperature, decoding: decoding.clone(), flow, ..Overrides::default() };
    // A bad flag shows before the model is loaded.
    let messages = reply.request(arguments.conversation()?, &shared, Sampling::default())?.messages;
    let mut model = Model::open(Folder::locate(model)?)?.without_flow();
    model.controller_loras.extend_from_slice(lora);
    model.quantization = arguments.precision.quantization;
    let mut engine = device.load(&model)?;
    let output = engine.generate(reply.request(messages, &shared, engine.sampling())?, |piece| {
        if !json {
            print_piece_or_exit(printable(piece), 0);
        }
    })?;
    if *json {
        return print_json(&ReplyReport { output: &output, platform: engine.platform() });
    }
    print("")?;
    if output.finish_reason == Ending::Length {
        let place =
            if output.text.is_empty() && output.reasoning.is_some() { " of reasoning, which --json shows" } else { "" };
        super::tell(format_args!("note: the reply was cut off after {} tokens{place}", output.token_ids.len()));
    }
    Ok(())
}
