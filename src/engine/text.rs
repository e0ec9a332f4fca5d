//! A text being generated: how each of its tokens is scored and taken. It has no device state, so any thread can do that.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use llguidance::Matcher;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::chat::Chat;
use super::sampling::log_probabilities;
use super::{Ending, GeneratedToken, Logprob, Sampling, StopFilter, Watch};
use crate::backend::ops::{Penalty, TopKJob};
use crate::models::prompt::Prompt;
use crate::models::tokenizer::TextStream;
use crate::models::top_k::Scoring;

/// Keeps a text's random numbers apart from the noise that the same seed draws.
const TOKEN_STREAM: u64 = 1;

/// How tokens are chosen, and what is kept and streamed beside them.
#[derive(Clone, Default)]
pub(super) struct SamplingParams {
    pub sampling: Sampling,
    pub seed: u64,
    pub watch: Watch,
    pub record: bool,
    pub stop: StopFilter,
    pub ignore_eos: bool,
    pub keep_special_tokens: bool,
}

/// What the tokens must follow.
#[derive(Clone)]
pub(super) enum Guide {
    Free,
    Forced(Vec<u32>),
    Grammar(Box<Matcher>),
}

/// Where a Thinking model is in its reply.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Reasoning {
    /// Its first token may open the reasoning.
    Possible,
    /// From this token on. A grammar waits for its end.
    Open(usize),
    /// The tokens of the reasoning, if there was any. The content starts after the one that closed it.
    Closed(Option<(usize, usize)>),
}

/// The prompt and the limits of one text.
#[derive(Clone)]
pub(super) struct TextInputs {
    pub prompt: Arc<Prompt>,
    /// At least one.
    pub max_tokens: usize,
    pub guide: Guide,
    pub reasoning: Reasoning,
}

pub(super) struct Text {
    pub inputs: TextInputs,
    /// The closing token included.
    pub tokens: Vec<u32>,
    /// It is an error if the logits had a NaN, or the grammar outgrew its limits.
    pub ending: Option<Result<Ending>>,
    pub logits: Vec<f32>,
    /// The tokens that have not been sent as events yet.
    pub written: Vec<GeneratedToken>,
    pub params: SamplingParams,
    /// For each token that is penalised, how often it has been generated.
    counts: BTreeMap<u32, u32>,
    random: ChaCha8Rng,
    stream: Option<TextStream>,
    /// The stop sequences, and how much of one the text ends in.
    stop: StopFilter,
}

impl Text {
    pub fn new(params: SamplingParams, inputs: TextInputs) -> Self {
        let mut random = ChaCha8Rng::seed_from_u64(params.seed);
        random.set_stream(TOKEN_STREAM);
        let ((tokens, logits, written, counts), stop) = (Default::default(), params.stop.clone());
        Self { inputs, tokens, ending: None, logits, written, params, counts, random, stream: None, stop }
    }

    /// Starts the next text. The random numbers go on.
    pub fn begin(&mut self, inputs: TextInputs) {
        (self.inputs, self.ending, self.stream) = (inputs, None, None);
        self.tokens.clear();
        self.counts.clear();
    }

    pub fn prompt_tokens(&self) -> usize {
        self.inputs.prompt.keys.len()
    }

    fn stops_at(&self, id: u32, chat: &Chat) -> bool {
        chat.stop_tokens.contains(&id) && !(self.params.ignore_eos && matches!(self.inputs.guide, Guide::Free))
    }

    /// The reasoning, and the content up to the first stop sequence.
    pub fn whole(&self, chat: &Chat) -> Result<(Option<String>, String)> {
        let end = self.tokens.len() - usize::from(self.tokens.last().is_some_and(|&last| self.stops_at(last, chat)));
        let decode = |(start, end)| {
            chat.prompter.tokenizer.decode_with(&self.tokens[start..end], !self.params.keep_special_tokens)
        };
        let (reasoning, content) = match self.inputs.reasoning {
            Reasoning::Open(start) => (Some((start, end)), end),
            Reasoning::Closed(Some((start, close))) => (Some((start, close)), close + 1),
            Reasoning::Possible | Reasoning::Closed(None) => (None, 0),
        };
        Ok((reasoning.map(decode).transpose()?, self.params.stop.clone().finish(&decode((content, end))?)))
    }

    /// Whether the host needs whole rows of logits.
    pub fn keeps_logits(&self) -> bool {
        self.params.record || matches!(self.params.watch, Watch::Logprobs(_))
    }

    /// Whether the device's argmax is not enough.
    pub fn is_scored(&self) -> bool {
        match self.inputs.guide {
            Guide::Free => self.params.sampling.temperature > 0.0 || self.params.sampling.has_penalties(),
            Guide::Forced(_) => false,
            Guide::Grammar(_) => true,
        }
    }

    pub fn forced_token(&self) -> Option<u32> {
        if let Guide::Forced(tokens) = &self.inputs.guide { tokens.get(self.tokens.len()).copied() } else { None }
    }

    pub fn draw_uniform(&mut self) -> f64 {
        self.random.random()
    }

    /// A scoring for the next token, and for the token after each draft token that the grammar allows.
    pub fn scorings(&mut self, draft_tokens: &[u32], chat: &Chat) -> Result<Vec<Scoring>> {
        let sampling = self.params.sampling;
        if self.tokens.is_empty() && sampling.repetition_penalty != 1.0 {
            self.counts = self.inputs.prompt.keys.iter().filter_map(|key| Some((key.text()?, 0))).collect();
        }
        let (count, factor) = sampling.listing(chat.vocabulary);
        let (inverse_temperature, repetition_penalty) = (factor.unwrap_or(0.0), sampling.repetition_penalty);
        let job = TopKJob { count: count as i32, inverse_temperature, repetition_penalty, ..TopKJob::default() };
        let (masks, mut counts) = (self.masks(draft_tokens, chat)?, self.counts.clone());
        let drafted = [None].into_iter().chain(draft_tokens.iter().map(Some));
        let scoring = |(mask, draft_token): (_, Option<&u32>)| {
            if let Some(&token) = draft_token.filter(|_| sampling.has_penalties()) {
                *counts.entry(token).or_default() += 1;
            }
            let penalty = |(&token, &count)| Penalty { token: token as i32, amount: sampling.penalty(count) };
            Scoring { job, penalties: counts.iter().map(penalty).collect(), mask }
        };
        Ok(masks.into_iter().zip(drafted).map(scoring).collect())
    }

    fn masks(&mut self, draft_tokens: &[u32], chat: &Chat) -> Result<Vec<Option<Vec<u32>>>> {
        let Guide::Grammar(matcher) = &mut self.inputs.guide else { return Ok(vec![None; 1 + draft_tokens.len()]) };
        if let Some((_, close)) = chat.reasoning_tokens.filter(|_| matches!(self.inputs.reasoning, Reasoning::Open(_)))
        {
            // The reply may not end before its content.
            let mut mask = vec![u32::MAX; chat.vocabulary.div_ceil(32)];
            chat.stop_tokens.iter().for_each(|&id| mask[id as usize / 32] &= !(1 << (id % 32)));
            return Ok(vec![Some(mask); 1 + draft_tokens.iter().take_while(|&&id| id != close).count()]);
        }
        let mut masks = vec![matcher.compute_mask_or_eos()?];
        for &id in draft_tokens {
            if !masks[masks.len() - 1].is_allowed(id) || chat.stop_tokens.contains(&id) {
                break;
            }
            matcher.consume_token(id)?;
            masks.push(matcher.compute_mask_or_eos()?);
        }
        if masks.len() > 1 {
            matcher.rollback(masks.len() - 1)?;
        }
        Ok(masks.iter().map(|mask| Some(mask.as_slice().to_vec())).collect())
    }

    /// Returns whether the token is the reasoning's, or nothing if it opens or closes that.
    fn follow_reasoning(&mut self, id: u32, chat: &Chat) -> Option<bool> {
        let (at, (open, close)) = (self.tokens.len(), chat.reasoning_tokens.unzip());
        let (next, is_reasoning) = match self.inputs.reasoning {
            Reasoning::Possible if open == Some(id) => (Reasoning::Open(at + 1), None),
            Reasoning::Possible => (Reasoning::Closed(None), Some(false)),
            Reasoning::Open(start) if close == Some(id) => (Reasoning::Closed(Some((start, at))), None),
            unchanged => (unchanged, Some(matches!(unchanged, Reasoning::Open(_)))),
        };
        self.inputs.reasoning = next;
        is_reasoning
    }

    pub fn take_token(&mut self, id: u32, chat: &Chat) -> Result<()> {
        let (is_reasoning, stops) = (self.follow_reasoning(id, chat), self.stops_at(id, chat));
        self.tokens.push(id);
        if stops {
            self.ending = Some(Ok(Ending::Stop));
            return Ok(());
        }
        if self.params.sampling.has_penalties() {
            *self.counts.entry(id).or_default() += 1;
        }
        let mut is_complete = false;
        if let (Guide::Grammar(matcher), Some(false)) = (&mut self.inputs.guide, is_reasoning) {
            matcher.consume_token(id).context("the structured output failed")?;
            is_complete = matcher.is_stopped();
        }
        if self.params.watch != Watch::Nothing || self.stop.can_stop() {
            let new_stream = || chat.prompter.tokenizer.stream(!self.params.keep_special_tokens);
            let piece = match is_reasoning {
                Some(true) => self.stream.get_or_insert_with(new_stream).push(id)?,
                Some(false) => self.stop.push(&self.stream.get_or_insert_with(new_stream).push(id)?),
                None => {
                    self.stream = None;
                    String::new()
                }
            };
            let token = GeneratedToken { piece, is_reasoning: is_reasoning != Some(false), logprobs: Vec::new() };
            self.written.extend((self.params.watch != Watch::Nothing).then_some(token));
        }
        if is_complete || self.stop.has_stopped {
            self.ending = Some(Ok(Ending::Stop));
        } else if self.tokens.len() == self.inputs.max_tokens {
            self.ending = Some(Ok(Ending::Length));
        }
        Ok(())
    }

    /// Takes a row of logits for each of the tokens that the last pass gave.
    pub fn keep_logits(&mut self, logits: Vec<f32>, chat: &Chat) -> Result<()> {
        if let Watch::Logprobs(count) = self.params.watch {
            let ids = &self.tokens[self.tokens.len() - logits.len() / chat.vocabulary..];
            let spell = |(id, logprob)| Ok(Logprob { token: chat.prompter.tokenizer.spell(id)?, logprob });
            for (token, &id, row) in itertools::izip!(&mut self.written, ids, logits.chunks(chat.vocabulary)) {
                token.logprobs = log_probabilities(row, id, count).into_iter().map(spell).collect::<Result<_>>()?;
            }
        }
        if self.params.record {
            self.logits.extend(logits);
        }
        Ok(())
    }
}
