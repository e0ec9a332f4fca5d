//! A language model with its tokenizer and vision tower: from prompts with pictures to passes of the decoder.

use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::Result;
use itertools::Itertools;

use super::arena::{Arena, Lease};
use super::config::LanguageConfig;
use super::decoder::{Chunk, Decoder, Output, Purpose};
use super::patches::Preprocessor;
use super::prompt::{Picture, Prompt, Prompter};
use super::tokenizer::Tokenizer;
use super::vision::VisionTower;
use crate::backend::Device;
use crate::kv::Sequence;
use crate::lru::Lru;
use crate::weights::{Checkpoint, Folder, Loader, Lora, Resident};

/// A sequence that holds the start of a prompt, and has room for it up to `end`.
pub struct Prefill<'a> {
    pub sequence: &'a mut Sequence,
    pub prompt: &'a Prompt,
    pub end: usize,
}

/// What the vision tower made of a picture.
struct PictureFeatures {
    lease: Lease,
    /// For each token in reading order, its row within the lease.
    rows: Vec<i32>,
}

pub struct LanguageModel {
    pub config: LanguageConfig,
    pub prompter: Arc<Prompter>,
    pub decoder: Decoder,
    device: Device,
    resident: Resident,
    vision: Option<VisionTower>,
    /// There is none until the first picture.
    features: Option<Arena>,
    encoder_cache: Lru<Rc<PictureFeatures>>,
}

fn load_vision(loader: &Loader, config: &LanguageConfig, patches: Option<Preprocessor>) -> Result<Option<VisionTower>> {
    let parts = config.vision_config.as_ref().zip(patches);
    parts.map(|(vision, patches)| VisionTower::load(loader, vision, config.family, patches)).transpose()
}

impl LanguageModel {
    pub fn checkpoint(folder: &Folder, config: &LanguageConfig, loras: &[Lora]) -> Result<Checkpoint> {
        if config.tie_word_embeddings {
            Checkpoint::open_tied(folder, loras)
        } else {
            Checkpoint::open_with(folder, loras)
        }
    }

    /// `processor` holds the tokenizer and the picture settings, and is often `folder` itself.
    pub fn load(
        device: &Device,
        folder: &Folder,
        processor: &Folder,
        loras: &[Lora],
        purpose: Purpose,
        pages: usize,
    ) -> Result<Self> {
        let (config, resident) = (LanguageConfig::read(folder)?, Resident::default());
        let checkpoint = Self::checkpoint(folder, &config, loras)?;
        let loader = Loader::new(device, &checkpoint).with_resident(&resident);
        let patches = config.vision_config.as_ref().map(|vision| Preprocessor::read(processor, vision)).transpose()?;
        let vision = load_vision(&loader, &config, patches.clone())?;
        let decoder = Decoder::load(&loader, &config, purpose, pages)?;
        checkpoint.ensure_all_used(&["lm_head.weight"])?;
        let prompter = Prompter::new(&config, Tokenizer::read(processor, config.vocab_size)?, patches).into();
        let (device, encoder_cache) = (device.clone(), Lru::default());
        Ok(Self { config, prompter, decoder, device, resident, vision, features: None, encoder_cache })
    }

    /// Takes the weights of its own checkpoint under another adapter. If it fails, they are a mixture.
    pub fn swap_weights(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        self.release_buffers();
        let loader = Loader::new(&self.device, checkpoint).with_resident(&self.resident);
        self.vision = load_vision(&loader, &self.config, self.vision.as_ref().map(|tower| tower.preprocessor.clone()))?;
        self.decoder.reload(&loader, &self.config)?;
        checkpoint.ensure_all_used(&[])
    }

    /// Frees the activations, which the next passes allocate anew, and the encoder cache.
    pub fn release_buffers(&mut self) {
        self.decoder.release_buffers();
        self.vision.iter_mut().for_each(VisionTower::release_buffers);
        self.encoder_cache.clear();
        self.features = None;
    }

    /// Runs the vision tower once on each picture that the encoder cache lacks. The FLOPs go with each result.
    fn encode_pictures(&mut self, pictures: Vec<&Picture>) -> Result<HashMap<u64, (Rc<PictureFeatures>, f64)>> {
        let (mut encoded, mut missing) = (HashMap::new(), Vec::new());
        for picture in pictures.into_iter().unique_by(|picture| picture.identity) {
            match self.encoder_cache.get(picture.identity) {
                Some(features) => _ = encoded.insert(picture.identity, (features, 0.0)),
                None => missing.push(picture),
            }
        }
        let Some(tower) = self.vision.as_mut().filter(|_| !missing.is_empty()) else { return Ok(encoded) };
        let output = tower.forward(&missing.iter().map(|picture| (&*picture.pixels, picture.grid)).collect_vec())?;
        let arena = match &mut self.features {
            Some(arena) => arena,
            none => none.insert(Arena::new(
                &self.device,
                output.tensor.dtype(),
                output.tensor.rows(),
                output.tensor.cols(),
            )?),
        };
        let mut start = 0;
        for (picture, rows) in missing.into_iter().zip(output.rows) {
            let own = output.tensor.slice_rows(start..start + rows.len());
            let rows = rows.iter().map(|row| row - start as i32).collect();
            let features = Rc::new(PictureFeatures { lease: arena.keep(&own)?, rows });
            if picture.is_shared {
                self.encoder_cache.insert(picture.identity, features.clone(), own.bytes());
            }
            encoded.insert(picture.identity, (features, tower.flops(picture.grid)));
            start += own.rows();
        }
        Ok(encoded)
    }

    /// Extends the sequences in one pass. Returns each one's FLOPs too.
    pub fn prefill(&mut self, mut batch: Vec<Prefill>) -> Result<(Output, Vec<f64>)> {
        let seen = batch.iter().map(|prefill| prefill.prompt.pictures_in(prefill.sequence.keys().len()..prefill.end));
        let seen = seen.collect_vec();
        let mut encoded = self.encode_pictures(seen.iter().flatten().map(|placed| &placed.picture).collect())?;

        let (mut inputs, mut flops) = (Vec::new(), Vec::new());
        for (Prefill { sequence, prompt, end }, seen) in batch.iter_mut().zip(&seen) {
            let start = sequence.keys().len();
            let (mut tokens, mut cost) = (prompt.tokens[start..*end].to_vec(), self.decoder.flops(*end - start, *end));
            for placed in seen {
                let Some((features, tower_flops)) = encoded.get_mut(&placed.picture.identity) else { continue };
                let inside = placed.tokens.clone().zip(&features.rows).filter(|(at, _)| (start..*end).contains(at));
                inside.for_each(|(at, row)| tokens[at - start].feature = features.lease.rows().start as i32 + row);
                cost += std::mem::take(tower_flops);
            }
            sequence.extend(&prompt.keys[start..*end]);
            inputs.push(tokens);
            flops.push(cost);
        }
        let chunks = batch.iter().zip(&inputs).map(|(prefill, tokens)| Chunk { sequence: prefill.sequence, tokens });
        let features = self.features.as_ref().filter(|_| !encoded.is_empty()).map(Arena::tensor);
        Ok((self.decoder.prefill(&chunks.collect_vec(), features)?, flops))
    }
}
