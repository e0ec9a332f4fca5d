//! A text being written, and how each of its tokens is chosen.

use std::sync::Arc;

use anyhow::Result;
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

use super::chat::Chat;
use super::sampling::log_probabilities;
use super::{Ending, GeneratedToken, Logprob, Sampling, StopFilter, Watch};
use crate::kv::{Key, Sequence};
use crate::models::decoder::Token;
use crate::models::prompt::Prompt;
use crate::models::tokenizer::TextStream;

/// Keeps a text's random numbers apart from the noise that the same seed draws.
const TOKEN_STREAM: u64 = 1;

/// The longest run of tokens that a draft is looked up by.
const LOOKUP_TOKENS: usize = 3;

/// Prompt lookup. Thoughts repeat their own words, so what followed the latest match of the context's end is a good draft.
fn lookup(context: &[Key], most: usize) -> Vec<Key> {
    let follower = |len: usize| {
        let end = &context[context.len().checked_sub(len)?..];
        context[..context.len() - 1].windows(len).rposition(|window| window == end).map(|at| at + len)
    };
    let start = (1..=LOOKUP_TOKENS).rev().filter(|_| most > 0).find_map(follower).unwrap_or(context.len());
    context[start..].iter().copied().take_while(|key| key.text().is_some()).take(most).collect()
}

/// How tokens are chosen, and what is kept and streamed beside them.
#[derive(Clone)]
pub(super) struct SamplingParams {
    pub sampling: Sampling,
    pub seed: u64,
    pub watch: Watch,
    pub record: bool,
    pub stop: StopFilter,
}

/// The prompt and the limits of one text.
#[derive(Clone)]
pub(super) struct DecodeInputs {
    pub prompt: Arc<Prompt>,
    /// At least one.
    pub max_tokens: usize,
    /// If there are any, the tokens follow one of these.
    pub allowed: Vec<Vec<u32>>,
}

/// Its cache and its random numbers outlive one text, and serve the next.
pub(super) struct DecodeState {
    pub sequence: Sequence,
    pub text: Text,
}

impl DecodeState {
    pub fn new(sequence: Sequence, params: SamplingParams, inputs: DecodeInputs) -> Self {
        let mut random = ChaCha8Rng::seed_from_u64(params.seed);
        random.set_stream(TOKEN_STREAM);
        let ((tokens, logits, written), stop) = (Default::default(), params.stop.clone());
        let text = Text { inputs, tokens, ending: None, logits, written, params, random, stream: None, stop };
        Self { sequence, text }
    }

    pub fn begin(&mut self, inputs: DecodeInputs) {
        let text = &mut self.text;
        (text.inputs, text.ending, text.stream) = (inputs, None, None);
        text.tokens.clear();
    }

    /// Holds pages for the whole text, so that it is never stopped halfway: tokens that were decoded once would not
    /// come out bit for bit the same from a prefill.
    pub fn reserve(&mut self) -> bool {
        let DecodeInputs { prompt, max_tokens, .. } = &self.text.inputs;
        self.sequence.reuse_for(&prompt.keys);
        self.sequence.reserve(prompt.keys.len() + max_tokens)
    }

    /// Adds the last token to the sequence, and up to `most_draft_tokens` that may follow it.
    pub fn next_inputs(&mut self, most_draft_tokens: usize) -> Vec<Token> {
        let Text { inputs, tokens, .. } = &self.text;
        let (index, start) = (tokens.len() - 1, self.sequence.keys().len());
        self.sequence.extend(&[Key::Text(tokens[index])]);
        let draft_tokens = lookup(self.sequence.keys(), most_draft_tokens.min(inputs.max_tokens - tokens.len() - 1));
        self.sequence.extend(&draft_tokens);
        let ids = self.sequence.keys()[start..].iter().filter_map(|key| key.text());
        ids.zip(inputs.prompt.next_position + index as i32..).map(|(id, position)| Token::text(id, position)).collect()
    }
}

/// A decode state without its KV cache, so that other threads can sample its tokens.
pub(super) struct Text {
    pub inputs: DecodeInputs,
    /// The closing token included.
    pub tokens: Vec<u32>,
    /// It is an error if the logits had a NaN.
    pub ending: Option<Result<Ending>>,
    pub logits: Vec<f32>,
    /// The tokens that have not been sent as events yet.
    pub written: Vec<GeneratedToken>,
    params: SamplingParams,
    random: ChaCha8Rng,
    stream: Option<TextStream>,
    /// The stop sequences, and how much of one the text ends in.
    stop: StopFilter,
}

impl Text {
    pub fn prompt_tokens(&self) -> usize {
        self.inputs.prompt.keys.len()
    }

    /// Up to the first stop sequence.
    pub fn whole(&self, chat: &Chat) -> Result<String> {
        Ok(self.params.stop.clone().finish(&chat.text(&self.tokens)?))
    }

    /// Whether the device's argmax is not enough.
    pub fn needs_logits(&self) -> bool {
        let SamplingParams { sampling, watch, record, .. } = self.params;
        record || matches!(watch, Watch::Logprobs(_)) || self.inputs.allowed.len() > 1 || !sampling.is_argmax()
    }

    /// `logits` may be empty unless they are needed.
    pub fn take_token(&mut self, greedy: u32, logits: &[f32], chat: &Chat) -> Result<()> {
        let (DecodeInputs { prompt, max_tokens, allowed }, tokenizer) = (&self.inputs, &chat.prompter.tokenizer);
        let next = |tokens: &Vec<u32>| tokens.strip_prefix(&self.tokens[..])?.first().copied();
        let allowed: Vec<u32> = allowed.iter().filter_map(next).collect();
        let id = match allowed[..] {
            [only] => only,
            _ if logits.is_empty() => greedy,
            _ => {
                let context = prompt.keys.iter().filter_map(|key| key.text()).chain(self.tokens.iter().copied());
                self.params.sampling.draw(logits, &allowed, context, &mut self.random)
            }
        };
        self.tokens.push(id);
        let stops = chat.stop_tokens.contains(&id);
        self.ending = if stops {
            Some(Ok(Ending::Stop))
        } else {
            (self.tokens.len() == *max_tokens).then_some(Ok(Ending::Length))
        };
        if self.params.record {
            self.logits.extend(logits);
        }
        if stops || (self.params.watch == Watch::Nothing && !self.stop.can_stop()) {
            return Ok(());
        }
        let piece = self.stop.push(&self.stream.get_or_insert_with(|| tokenizer.stream()).push(id)?);
        if self.stop.has_stopped {
            self.ending = Some(Ok(Ending::Stop));
        }
        if self.params.watch != Watch::Nothing {
            let likeliest = if let Watch::Logprobs(count) = self.params.watch {
                log_probabilities(logits, id, count)
            } else {
                Vec::new()
            };
            let spell = |(id, logprob)| Ok(Logprob { token: tokenizer.spell(id)?, logprob });
            let logprobs = likeliest.into_iter().map(spell).collect::<Result<_>>()?;
            self.written.push(GeneratedToken { piece, logprobs });
        }
        Ok(())
    }
}
