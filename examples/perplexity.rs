//! A language model's perplexity on the start of a text, in bf16 and in both forms of FP8.
//!
//! `cargo run --release --example perplexity HuggingFaceTB/SmolLM2-135M-Instruct docs/levels.md`

use anyhow::{Context, Result, bail, ensure};
use specflow::backend::ops::PAGE_TOKENS;
use specflow::backend::{Device, Quantization};
use specflow::kv::Key;
use specflow::models::decoder::{Chunk, Output, Purpose, Token};
use specflow::models::language::LanguageModel;
use specflow::weights::Folder;

const MOST_TOKENS: usize = 1024;

/// Token by token, because a prefill gives only its last logits. A row's bits do not depend on how a text is cut.
fn perplexity(device: &Device, folder: &Folder, text: &str, prefills: bool) -> Result<f64> {
    let mut model = LanguageModel::load(device, folder, folder, &[], Purpose::Generate, MOST_TOKENS / PAGE_TOKENS)?;
    let mut ids = model.prompter.tokenizer.encode_text(text)?;
    ids.truncate(MOST_TOKENS);
    let (mut sequence, mut surprise) = (model.decoder.pool().sequence(), 0.0);
    ensure!(ids.len() > 1 && sequence.reserve(ids.len()), "the text is too short");
    for (position, pair) in (0..).zip(ids.windows(2)) {
        sequence.extend(&[Key::Text(pair[0])]);
        let chunks = [Chunk { sequence: &sequence, tokens: &[Token::text(pair[0], position)] }];
        let output = if prefills { model.decoder.prefill(&chunks, None) } else { model.decoder.decode(&chunks) }?;
        let Output::Next { logits, .. } = output else { bail!("the model gave no logits") };
        let logits = device.read_floats(&logits)?;
        surprise += logits.iter().map(|logit| f64::from(logit - logits[pair[1] as usize]).exp()).sum::<f64>().ln();
    }
    Ok((surprise / (ids.len() - 1) as f64).exp())
}

fn main() -> Result<()> {
    let argument = |index| std::env::args().nth(index).context("give a model and a text file");
    let (folder, text) = (Folder::locate(&argument(1)?)?, std::fs::read_to_string(argument(2)?)?);
    let device = Device::cuda().unwrap_or_else(|_| Device::cpu());
    for (name, quantization, prefills) in [
        ("bf16", Quantization::None, true),
        ("FP8 weights, as in decoding", Quantization::Fp8, false),
        ("FP8 weights and inputs, as in a prefill", Quantization::Fp8, true),
    ] {
        println!("{name}: {:.2}", perplexity(&device.with_quantization(quantization)?, &folder, &text, prefills)?);
    }
    Ok(())
}
