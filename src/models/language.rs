//! A language model with its tokenizer and vision tower: from prompts with pictures to passes of the decoder.

use std::sync::Arc;

use anyhow::Result;

use super::config::LanguageConfig;
use super::decoder::{Chunk, Decoder, Output, Purpose};
use super::patches::Preprocessor;
use super::prompt::{Placed, Prompt, Prompter};
use super::tokenizer::Tokenizer;
use super::vision::VisionTower;
use crate::backend::Device;
use crate::kv::Sequence;
use crate::weights::{Checkpoint, Folder, Loader, Lora};

/// A sequence that holds the start of a prompt, and has room for it up to `end`.
pub struct Prefill<'a> {
    pub sequence: &'a mut Sequence,
    pub prompt: &'a Prompt,
    pub end: usize,
}

pub struct LanguageModel {
    pub config: LanguageConfig,
    pub prompter: Arc<Prompter>,
    pub decoder: Decoder,
    vision: Option<VisionTower>,
}

impl LanguageModel {
    /// `processor` holds the tokenizer and the picture settings, and is often `folder` itself.
    pub fn load(
        device: &Device,
        folder: &Folder,
        processor: &Folder,
        loras: &[Lora],
        purpose: Purpose,
        pages: usize,
    ) -> Result<Self> {
        let config = LanguageConfig::read(folder)?;
        let open = if config.tie_word_embeddings { Checkpoint::open_tied } else { Checkpoint::open_with };
        let checkpoint = open(folder, loras)?;
        let loader = Loader::new(device, &checkpoint);
        let vision = config
            .vision_config
            .as_ref()
            .map(|vision| VisionTower::load(&loader, vision, config.family, Preprocessor::read(processor, vision)?));
        let (vision, decoder) = (vision.transpose()?, Decoder::load(&loader, &config, purpose, pages)?);
        checkpoint.ensure_all_used(&["lm_head.weight"])?;
        let preprocessor = vision.as_ref().map(|vision| vision.preprocessor.clone());
        let prompter = Prompter::new(&config, Tokenizer::read(processor, config.vocab_size)?, preprocessor).into();
        Ok(Self { config, prompter, decoder, vision })
    }

    /// Frees the activations, which the next passes allocate anew.
    pub fn release_buffers(&mut self) {
        self.decoder.release_buffers();
        self.vision.iter_mut().for_each(VisionTower::release_buffers);
    }

    /// Extends the sequences in one pass. Returns each one's FLOPs too.
    pub fn prefill(&mut self, mut batch: Vec<Prefill>) -> Result<(Output, Vec<f64>)> {
        let seen: Vec<_> = batch
            .iter()
            .map(|prefill| prefill.prompt.pictures_in(prefill.sequence.keys().len()..prefill.end))
            .collect();
        let pictures: Vec<_> =
            seen.iter().flatten().map(|placed| (&*placed.picture.pixels, placed.picture.grid)).collect();
        let features = self
            .vision
            .as_mut()
            .filter(|_| !pictures.is_empty())
            .map(|vision| vision.forward(&pictures))
            .transpose()?;

        let (mut feature_rows, mut inputs) = (features.iter().flat_map(|features| &features.rows), Vec::new());
        for (Prefill { sequence, prompt, end }, seen) in batch.iter_mut().zip(&seen) {
            let start = sequence.keys().len();
            let mut tokens = prompt.tokens[start..*end].to_vec();
            for (placed, rows) in seen.iter().zip(&mut feature_rows) {
                let inside = placed.tokens.clone().zip(rows).filter(|(at, _)| (start..*end).contains(at));
                inside.for_each(|(at, &row)| tokens[at - start].feature = row);
            }
            sequence.extend(&prompt.keys[start..*end]);
            inputs.push(tokens);
        }
        let chunks: Vec<_> =
            batch.iter().zip(&inputs).map(|(prefill, tokens)| Chunk { sequence: prefill.sequence, tokens }).collect();
        let seeing = |placed: &&Placed| self.vision.as_ref().map_or(0.0, |vision| vision.flops(placed.picture.grid));
        let flops = chunks
            .iter()
            .zip(&seen)
            .map(|(chunk, seen)| {
                self.decoder.flops(chunk.tokens.len(), chunk.sequence.keys().len())
                    + seen.iter().map(seeing).sum::<f64>()
            })
            .collect();
        Ok((self.decoder.prefill(&chunks, features.as_ref().map(|features| &features.tensor))?, flops))
    }
}
