//! The controller: chunks of prompts, then a token at a time, for any number of sequences at once.

use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use itertools::izip;
use rayon::prelude::*;

use super::chat::Chat;
use super::decode_state::DecodeState;
use super::text::Text;
use super::{KvBytes, Limits, NotFinite};
use crate::backend::Device;
use crate::backend::ops::PAGE_TOKENS;
use crate::models::decoder::{Chunk, Output, Purpose};
use crate::models::language::{LanguageModel, Prefill};
use crate::models::top_k::{Ranker, Ranking, Scoring};
use crate::weights::{Folder, Lora};

/// Reading the weights bounds a decoding pass, so it takes about this many rows for the price of one.
const FREE_ROWS: usize = 8;

/// A text's rows in the output of a pass: one for its next token, and one after each draft token.
struct LogitRows<'a> {
    text: &'a mut Text,
    first: usize,
    draft_tokens: Vec<u32>,
    /// One for each row that a token may be drawn from, unless the text needs none.
    scorings: Vec<Scoring>,
    used: usize,
}

impl<'a> LogitRows<'a> {
    fn new(text: &'a mut Text, first: usize, draft_tokens: Vec<u32>) -> Self {
        Self { text, first, draft_tokens, scorings: Vec::new(), used: 0 }
    }

    /// A row counts only if all draft tokens before it were right.
    fn next(&self) -> Option<usize> {
        let is_right = |draft_token: &u32| self.text.tokens.last() == Some(draft_token);
        let counts = self.used == 0 || self.draft_tokens.get(self.used - 1).is_some_and(is_right);
        (counts && self.text.ending.is_none()).then_some(self.first + self.used)
    }

    fn plan_scorings(&mut self, chat: &Chat) {
        match self.text.scorings(&self.draft_tokens, chat) {
            Ok(scorings) => {
                self.draft_tokens.truncate(scorings.len() - 1);
                self.scorings = scorings;
            }
            Err(error) => self.text.ending = Some(Err(error.context("the structured output failed"))),
        }
    }
}

/// Runs `pass` on this thread, while others compute the texts' masks and penalties.
fn with_scorings<T>(texts: &mut [LogitRows], chat: &Chat, pass: impl FnOnce() -> T) -> T {
    rayon::in_place_scope(|scope| {
        for rows in texts.iter_mut().filter(|rows| rows.text.is_scored()) {
            scope.spawn(|_| rows.plan_scorings(chat));
        }
        pass()
    })
}

/// A pass that fails leaves its sequences fit for another try.
pub(super) struct ControllerRunner {
    device: Device,
    pub model: LanguageModel,
    pub chat: Arc<Chat>,
    ranker: Ranker,
}

impl ControllerRunner {
    pub fn load(
        device: &Device,
        [folder, processor]: [&Folder; 2],
        loras: &[Lora],
        limits: Limits,
        pages: usize,
    ) -> Result<Self> {
        let model = LanguageModel::load(device, folder, processor, loras, Purpose::Generate, pages)?;
        let chat = Chat::read(&model, folder, processor, limits.max_model_len)?.into();
        Ok(Self { device: device.clone(), model, chat, ranker: Ranker::new(device) })
    }

    pub fn release_buffers(&mut self) {
        self.model.release_buffers();
        self.ranker.release_buffers();
    }

    pub fn kv_bytes(&self, decode_state: &DecodeState) -> KvBytes {
        let pictures = decode_state.sequence.keys().iter().filter(|key| key.text().is_none()).count();
        let token_bytes = self.model.decoder.kv_bytes_per_token();
        KvBytes {
            pictures: pictures * token_bytes,
            total: decode_state.sequence.block_table().len() * PAGE_TOKENS * token_bytes,
        }
    }

    /// Caches each prompt up to its token in `ends`. Those that are then whole get their first token.
    /// Returns each one's FLOPs.
    pub fn prefill(&mut self, decode_states: &mut [&mut DecodeState], ends: &[usize]) -> Result<Vec<f64>> {
        rewound_on_error(decode_states, |decode_states| {
            let prompts: Vec<_> = decode_states.iter().map(|state| state.text.inputs.prompt.clone()).collect();
            let (mut prefills, mut texts) = (Vec::new(), Vec::new());
            for (row, (DecodeState { sequence, text }, prompt, &end)) in
                izip!(decode_states, &prompts, ends).enumerate()
            {
                prefills.push(Prefill { sequence, prompt, end });
                texts.extend((end == prompt.keys.len()).then(|| LogitRows::new(text, row, Vec::new())));
            }
            let (output, flops) = with_scorings(&mut texts, &self.chat, || self.model.prefill(prefills))?;
            self.take_tokens(&output, &mut texts).map(|()| flops)
        })
    }

    /// Generates the next token of each sequence, and verifies up to `most_draft_tokens` more by speculative decoding.
    /// Returns each one's FLOPs, without those of rejected draft tokens.
    pub fn decode(&mut self, decode_states: &mut [&mut DecodeState], most_draft_tokens: usize) -> Result<Vec<f64>> {
        let most_draft_tokens = most_draft_tokens.min((FREE_ROWS / decode_states.len()).saturating_sub(1));
        rewound_on_error(decode_states, |decode_states| {
            let inputs: Vec<_> = decode_states.iter_mut().map(|state| state.next_inputs(most_draft_tokens)).collect();
            let (mut chunks, mut texts, mut first) = (Vec::new(), Vec::new(), 0);
            for (DecodeState { sequence, text }, tokens) in decode_states.iter_mut().zip(&inputs) {
                chunks.push(Chunk { sequence, tokens });
                texts.push(LogitRows::new(text, first, tokens[1..].iter().map(|token| token.id as u32).collect()));
                first += tokens.len();
            }
            let output = with_scorings(&mut texts, &self.chat, || self.model.decoder.decode(&chunks))?;
            self.take_tokens(&output, &mut texts)?;
            let (used, mut flops) = (texts.iter().map(|rows| rows.used).collect::<Vec<_>>(), Vec::new());
            for (decode_state, tokens, used) in izip!(decode_states, &inputs, used) {
                let cached = decode_state.sequence.keys().len() - tokens.len();
                decode_state.sequence.rewind(cached + used);
                flops.push((1..=used).map(|count| self.model.decoder.flops(1, cached + count)).sum());
            }
            Ok(flops)
        })
    }

    fn take_tokens(&mut self, output: &Output, texts: &mut [LogitRows]) -> Result<()> {
        let Output::Next { logits, greedy } = output else { bail!("the model has no output head") };
        let mut scorings = Vec::new();
        for rows in texts.iter_mut().filter(|rows| !rows.scorings.is_empty()) {
            scorings.resize_with(rows.first, Scoring::default);
            scorings.append(&mut rows.scorings);
        }
        let ranking = (!scorings.is_empty()).then(|| self.ranker.rank(logits, &scorings)).transpose()?;
        let (greedy, chat, mut kept_logits) = (self.device.read::<i32>(greedy)?, &*self.chat, Vec::new());
        for rows in texts {
            while let Some(row) = rows.next() {
                let id = self.choose(rows.text, greedy[row], ranking.as_ref(), row);
                if let Err(error) = id.and_then(|id| rows.text.take_token(id, chat)) {
                    rows.text.ending = Some(Err(error));
                }
                rows.used += 1;
            }
            if rows.text.keeps_logits() && !matches!(rows.text.ending, Some(Err(_))) {
                let own = self.device.read_floats(&logits.slice_rows(rows.first..rows.first + rows.used))?;
                kept_logits.push((&mut *rows.text, own));
            }
        }
        // A softmax over a large vocabulary takes longer than a text's share of the pass, so threads do it.
        kept_logits.into_par_iter().for_each(|(text, logits)| {
            if let Err(error) = text.keep_logits(logits, chat) {
                text.ending = Some(Err(error));
            }
        });
        Ok(())
    }

    fn choose(&self, text: &mut Text, greedy: i32, ranking: Option<&Ranking>, row: usize) -> Result<u32> {
        let greedy = u32::try_from(greedy).map_err(|_| NotFinite("the controller's logits"))?;
        let Some(ranking) = ranking.filter(|_| text.is_scored()) else {
            return Ok(text.forced_token().unwrap_or(greedy));
        };
        let (sampling, uniform, vocabulary) = (text.params.sampling, text.draw_uniform(), self.chat.vocabulary);
        let (count, factor) = sampling.listing(vocabulary);
        let best = ranking.best(row, count);
        ensure!(best[0].0.is_finite(), NotFinite("the controller's logits"));
        match sampling.draw(&best, vocabulary, factor.map(|_| ranking.total(row)), uniform) {
            Some(id) => Ok(id),
            None => Ok(sampling.draw_from_all(&self.device.read_floats(&ranking.scores(row))?, uniform)),
        }
    }
}

fn rewound_on_error<T>(
    decode_states: &mut [&mut DecodeState],
    pass: impl FnOnce(&mut [&mut DecodeState]) -> Result<T>,
) -> Result<T> {
    let lengths: Vec<_> = decode_states.iter().map(|decode_state| decode_state.sequence.keys().len()).collect();
    pass(decode_states).inspect_err(|_| {
        decode_states.iter_mut().zip(lengths).for_each(|(decode_state, len)| decode_state.sequence.rewind(len))
    })
}
