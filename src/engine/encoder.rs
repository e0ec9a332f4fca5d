//! The text encoder: from the prompts of conditions to the features that the flow reads.

use std::sync::Arc;

use anyhow::{Result, bail, ensure};

use super::{Conditioner, Limits, Model};
use crate::backend::Device;
use crate::backend::Tensor;
use crate::backend::ops::PAGE_TOKENS;
use crate::models::decoder::{Output, Purpose};
use crate::models::language::{LanguageModel, Prefill};
use crate::models::prompt::Prompt;

pub struct TextEncoder {
    pub(super) model: LanguageModel,
    pub conditioner: Arc<Conditioner>,
}

impl TextEncoder {
    pub fn load(device: &Device, model: &Model, limits: Limits) -> Result<Self> {
        let (manifest, folder) = (&model.manifest, model.folder.part(&model.manifest.text_encoder)?);
        let processor =
            manifest.processor.as_ref().map_or_else(|| Ok(folder.clone()), |name| model.folder.part(name))?;
        let pages = 2 * limits.max_model_len.div_ceil(PAGE_TOKENS);
        let model = LanguageModel::load(device, &folder, &processor, &[], Purpose::Encode, pages)?;
        let conditioner = Conditioner::new(model.prompter.clone(), manifest, limits.max_model_len);
        ensure!(
            !conditioner.takes_pictures() || model.prompter.sees_pictures(),
            "the text encoder in {folder} has no vision tower"
        );
        Ok(Self { model, conditioner: conditioner.into() })
    }

    pub fn width(&self) -> usize {
        self.model.config.hidden_size
    }

    /// Hands `take` each prompt's features, which last only for that call, and its FLOPs.
    pub fn encode(&mut self, mut prompts: &[&Prompt], mut take: impl FnMut(&Tensor, f64) -> Result<()>) -> Result<()> {
        while !prompts.is_empty() {
            // As many as the cache has room for share a pass.
            let reserve = |prompt: &&Prompt| {
                let mut sequence = self.model.decoder.pool().sequence();
                sequence.reserve(prompt.keys.len()).then_some(sequence)
            };
            let mut sequences: Vec<_> = prompts.iter().map_while(reserve).collect();
            let prefills = sequences.iter_mut().zip(prompts).map(|(sequence, prompt)| Prefill {
                sequence,
                prompt,
                end: prompt.keys.len(),
            });
            let (output, flops) = self.model.prefill(prefills.collect())?;
            let Output::Hidden(hidden) = output else { bail!("the text encoder gave no hidden states") };
            let mut start = 0;
            for (prompt, flops) in prompts.iter().zip(flops) {
                take(&hidden.slice_rows(start + self.conditioner.skip..start + prompt.keys.len()), flops)?;
                start += prompt.keys.len();
            }
            prompts = &prompts[sequences.len()..];
        }
        Ok(())
    }
}
