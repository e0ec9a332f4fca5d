//! The controller's texts on the host: conversations to prompts, and tokens back to text.

use std::sync::Arc;

use anyhow::{Context, Result};

use super::{Sampling, generation_config};
use crate::models::chat_template::{ChatTemplate, Part};
use crate::models::language::LanguageModel;
use crate::models::prompt::{Picture, Prompt, Prompter};
use crate::models::tokenizer::Role;
use crate::weights::Folder;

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
        let (mut stop_tokens, sampling) = generation_config::read(folder)?;
        let template = ChatTemplate::read(processor, prompter.sees_pictures())?;
        // Fine-tuning a base model often changes the tokenizer's stop token, and leaves the config's as it was.
        if let Some(token) = template.special_tokens.get("eos_token")
            && let [id] = prompter.tokenizer.encode(token)?[..]
        {
            stop_tokens.push(id);
        }
        stop_tokens.retain(|&id| (id as usize) < config.vocab_size);
        Ok(Self { prompter: prompter.clone(), template, stop_tokens, sampling, max_model_len })
    }

    pub fn prompt(&self, messages: &[(Role, Vec<Part>)], pictures: &[Picture]) -> Result<Prompt> {
        self.prompter.prompt(&self.template.encode(&self.prompter.tokenizer, messages)?, pictures)
    }

    /// The tokens of each text as a whole reply.
    pub fn replies(&self, texts: impl IntoIterator<Item: AsRef<str>>) -> Result<Vec<Vec<u32>>> {
        let reply = |text: &str| {
            let stop = self.stop_tokens.first().context("the model has no stop token, so it cannot pick a choice")?;
            Ok([self.prompter.tokenizer.encode_text(text)?, vec![*stop]].concat())
        };
        texts.into_iter().map(|text| reply(text.as_ref())).collect()
    }

    pub fn text(&self, tokens: &[u32]) -> Result<String> {
        let has_stop_token = tokens.last().is_some_and(|last| self.stop_tokens.contains(last));
        self.prompter.tokenizer.decode(&tokens[..tokens.len() - usize::from(has_stop_token)])
    }
}
