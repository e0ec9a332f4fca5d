//! The controller's texts on the host: conversations to prompts, and tokens back to text.

use std::sync::Arc;

use anyhow::{Result, ensure};
use serde::Deserialize;

use super::{Ending, Sampling};
use crate::models::language::LanguageModel;
use crate::models::prompt::{Picture, Prompt, Prompter};
use crate::models::tokenizer::{ChatTemplate, Part, Role};
use crate::weights::Folder;

#[derive(Deserialize)]
#[serde(untagged)]
enum OneOrMany {
    One(u32),
    Many(Vec<u32>),
}

#[derive(Deserialize)]
struct GenerationConfig {
    eos_token_id: OneOrMany,
    #[serde(default)]
    do_sample: bool,
    #[serde(flatten)]
    sampling: Sampling,
}

pub(super) struct Chat {
    pub prompter: Arc<Prompter>,
    template: ChatTemplate,
    pub stop_tokens: Vec<u32>,
    /// The checkpoint's own.
    pub sampling: Sampling,
    pub max_model_len: usize,
}

impl Chat {
    pub fn read(model: &LanguageModel, folder: &Folder, processor: &Folder, max_model_len: usize) -> Result<Self> {
        let LanguageModel { config, prompter, .. } = model;
        let name = if folder.contains("generation_config.json") { "generation_config.json" } else { "config.json" };
        let GenerationConfig { eos_token_id, do_sample, sampling } = folder.json(name)?;
        let mut stop_tokens = match eos_token_id {
            OneOrMany::One(id) => vec![id],
            OneOrMany::Many(ids) => ids,
        };
        stop_tokens.retain(|&id| (id as usize) < config.vocab_size);
        ensure!(!stop_tokens.is_empty(), "{} has no eos_token_id within the vocabulary", folder.join(name));
        let sampling = Sampling { temperature: if do_sample { sampling.temperature } else { 0.0 }, ..sampling };
        let template = ChatTemplate::read(processor)?;
        Ok(Self { prompter: prompter.clone(), template, stop_tokens, sampling, max_model_len })
    }

    pub fn prompt(&self, messages: &[(Role, Vec<Part>)], pictures: &[Picture]) -> Result<Prompt> {
        self.prompter.prompt(&self.template.encode(&self.prompter.tokenizer, messages)?, pictures)
    }

    /// The tokens of each text as a whole reply.
    pub fn replies(&self, texts: impl IntoIterator<Item: AsRef<str>>) -> Result<Vec<Vec<u32>>> {
        texts
            .into_iter()
            .map(|text| Ok([self.prompter.tokenizer.encode_text(text.as_ref())?, vec![self.stop_tokens[0]]].concat()))
            .collect()
    }

    pub fn text(&self, tokens: &[u32], ending: Ending) -> Result<String> {
        self.prompter.tokenizer.decode(&tokens[..tokens.len() - usize::from(ending == Ending::Stop)])
    }
}
