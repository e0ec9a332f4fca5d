//! The controller's texts on the host: conversations to prompts, and constraints to grammars.

use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, anyhow};
use llguidance::Matcher;

use super::constraint::{Constraint, Grammars};
use super::{Sampling, generation_config};
use crate::models::chat_template::{ChatTemplate, Part, TemplateOptions};
use crate::models::language::LanguageModel;
use crate::models::prompt::{Picture, Prompt, Prompter};
use crate::models::tokenizer::Role;
use crate::panics::contained;
use crate::weights::Folder;

/// A template that opens the reasoning puts no more than a few line ends after that.
const OPENING_TOKENS: usize = 4;

pub(super) struct Chat {
    pub prompter: Arc<Prompter>,
    template: ChatTemplate,
    pub stop_tokens: Vec<u32>,
    /// `<think>` and `</think>`, if the tokenizer has them.
    pub reasoning_tokens: Option<(u32, u32)>,
    /// The checkpoint's own.
    pub sampling: Sampling,
    pub max_model_len: usize,
    pub vocabulary: usize,
    processor: Folder,
    /// Making them takes a second for a large vocabulary, so it waits for the first constraint.
    grammars: OnceLock<Result<Grammars>>,
}

impl Chat {
    pub fn read(model: &LanguageModel, folder: &Folder, processor: &Folder, max_model_len: usize) -> Result<Self> {
        let LanguageModel { config, prompter, .. } = model;
        let ((mut stop_tokens, sampling), tokenizer) = (generation_config::read(folder)?, &prompter.tokenizer);
        let template = ChatTemplate::read(processor, prompter.sees_pictures())?;
        // Fine-tuning a base model often changes the tokenizer's stop token, and leaves the config's as it was.
        if let Some(token) = template.special_tokens.get("eos_token") {
            stop_tokens.extend(tokenizer.single_token(token)?);
        }
        stop_tokens.retain(|&id| (id as usize) < config.vocab_size);
        Ok(Self {
            prompter: prompter.clone(),
            template,
            stop_tokens,
            reasoning_tokens: tokenizer.single_token("<think>")?.zip(tokenizer.single_token("</think>")?),
            sampling,
            max_model_len,
            vocabulary: config.vocab_size,
            processor: processor.clone(),
            grammars: OnceLock::new(),
        })
    }

    pub fn prompt(
        &self,
        messages: &[(Role, Vec<Part>)],
        pictures: &[Picture],
        options: &TemplateOptions,
    ) -> Result<Prompt> {
        self.prompter.prompt(&self.template.encode_with(&self.prompter.tokenizer, messages, options)?, pictures)
    }

    /// Whether the template has opened the model's reasoning, as those of Thinking models do.
    pub fn opens_reasoning(&self, prompt: &Prompt) -> Result<bool> {
        let end = &prompt.keys[prompt.keys.len().saturating_sub(OPENING_TOKENS)..];
        let end: Vec<_> = end.iter().filter_map(|key| key.text()).collect();
        let opening = self.reasoning_tokens.and_then(|(open, _)| end.iter().rposition(|&id| id == open));
        opening
            .map_or(Ok(false), |at| Ok(self.prompter.tokenizer.decode_with(&end[at + 1..], false)?.trim().is_empty()))
    }

    /// The tokens of a text as a whole reply.
    pub fn whole_reply(&self, text: &str) -> Result<Vec<u32>> {
        let stop = self.stop_tokens.first().context("the model has no stop token to end a given text with")?;
        Ok([self.prompter.tokenizer.encode_text(text)?, vec![*stop]].concat())
    }

    pub fn matcher(&self, prefix: &str, constraint: &Constraint) -> Result<Matcher> {
        let make = || contained(|| Grammars::new(&self.processor, self.vocabulary, &self.stop_tokens));
        let grammars = self.grammars.get_or_init(make).as_ref().map_err(|error| anyhow!("{error:#}"));
        grammars.and_then(|grammars| grammars.matcher(prefix, constraint)).context("cannot use the structured output")
    }
}
