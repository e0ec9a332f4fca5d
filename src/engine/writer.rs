//! The controller: chunks of prompts, then a token at a time, for any number of drafts at once.

use std::sync::Arc;

use anyhow::{Result, bail};
use rayon::prelude::*;

use super::chat::Chat;
use super::draft::{Draft, Text};
use super::{KvBytes, Limits, NotFinite};
use crate::backend::Device;
use crate::backend::ops::PAGE_TOKENS;
use crate::models::decoder::{Chunk, Output, Purpose, Token};
use crate::models::language::{LanguageModel, Prefill};
use crate::weights::{Folder, Lora};

/// Reading the weights bounds a decoding pass, so it takes about this many rows for the price of one.
const FREE_ROWS: usize = 8;
/// Texts whose logits lie this near are read in one go, with the rows between them, and are then drawn side by side.
const MAX_SKIPPED_ROWS: usize = 8;

/// A text's rows in the output of a pass: one for its next token, and one after each guess.
struct Rows<'a> {
    text: &'a mut Text,
    first: usize,
    guesses: &'a [Token],
    used: usize,
}

impl Rows<'_> {
    /// A row counts only if all guesses before it were right.
    fn next(&self) -> Option<usize> {
        let is_right =
            |guess: &Token| self.text.ending.is_none() && self.text.tokens.last() == Some(&(guess.id as u32));
        (self.used == 0 || self.guesses.get(self.used - 1).is_some_and(is_right)).then_some(self.first + self.used)
    }

    fn take(&mut self, greedy: i32, logits: &[f32], chat: &Chat) {
        let id = u32::try_from(greedy).map_err(|_| NotFinite("the controller's logits").into());
        if let Err(error) = id.and_then(|id| self.text.take_token(id, logits, chat)) {
            self.text.ending = Some(Err(error));
        }
        self.used += 1;
    }
}

/// A pass that fails leaves its drafts fit for another try.
pub(super) struct Writer {
    device: Device,
    pub model: LanguageModel,
    pub chat: Arc<Chat>,
}

impl Writer {
    pub fn load(
        device: &Device,
        [folder, processor]: [&Folder; 2],
        loras: &[Lora],
        limits: Limits,
        pages: usize,
    ) -> Result<Self> {
        let model = LanguageModel::load(device, folder, processor, loras, Purpose::Generate, pages)?;
        let chat = Chat::read(&model, folder, processor, limits.max_model_len)?.into();
        Ok(Self { device: device.clone(), model, chat })
    }

    pub fn kv_bytes(&self, draft: &Draft) -> KvBytes {
        let pictures = draft.sequence.keys().iter().filter(|key| key.text().is_none()).count();
        let token_bytes = self.model.decoder.kv_bytes_per_token();
        KvBytes {
            pictures: pictures * token_bytes,
            total: draft.sequence.block_table().len() * PAGE_TOKENS * token_bytes,
        }
    }

    /// Caches each prompt up to its token in `ends`. Those that are then whole get their first token.
    /// Returns each one's FLOPs.
    pub fn prefill(&mut self, drafts: &mut [&mut Draft], ends: &[usize]) -> Result<Vec<f64>> {
        rewound_on_error(drafts, |drafts| {
            let prefills = drafts.iter_mut().zip(ends).map(|(draft, &end)| Prefill {
                sequence: &mut draft.sequence,
                prompt: &draft.text.assignment.prompt,
                end,
            });
            let (output, flops) = self.model.prefill(prefills.collect())?;
            let whole = drafts.iter_mut().enumerate().filter(|(row, draft)| ends[*row] == draft.text.prompt_tokens());
            let rows = whole.map(|(first, draft)| Rows { text: &mut draft.text, first, guesses: &[], used: 0 });
            self.take_tokens(&output, &mut rows.collect::<Vec<_>>())?;
            Ok(flops)
        })
    }

    /// Writes the next token of each draft, and those that follow for as long as up to `most_guesses` guessed tokens
    /// turn out right. Returns each one's FLOPs, without those of wrong guesses.
    pub fn decode(&mut self, drafts: &mut [&mut Draft], most_guesses: usize) -> Result<Vec<f64>> {
        let most_guesses = most_guesses.min((FREE_ROWS / drafts.len()).saturating_sub(1));
        rewound_on_error(drafts, |drafts| {
            let inputs: Vec<_> = drafts.iter_mut().map(|draft| draft.next_inputs(most_guesses)).collect();
            let chunks: Vec<_> =
                drafts.iter().zip(&inputs).map(|(draft, tokens)| Chunk { sequence: &draft.sequence, tokens }).collect();
            let output = self.model.decoder.decode(&chunks)?;
            let rows = drafts.iter_mut().zip(&inputs).scan(0, |end, (draft, tokens)| {
                *end += tokens.len();
                Some(Rows { text: &mut draft.text, first: *end - tokens.len(), guesses: &tokens[1..], used: 0 })
            });
            let mut rows: Vec<_> = rows.collect();
            self.take_tokens(&output, &mut rows)?;
            let used: Vec<_> = rows.iter().map(|rows| rows.used).collect();
            let settle = |(draft, tokens, used): (&mut &mut Draft, &Vec<Token>, usize)| {
                let cached = draft.sequence.keys().len() - tokens.len();
                draft.sequence.rewind(cached + used);
                (1..=used).map(|count| self.model.decoder.flops(1, cached + count)).sum()
            };
            Ok(itertools::izip!(drafts, &inputs, used).map(settle).collect())
        })
    }

    fn take_tokens(&self, output: &Output, texts: &mut [Rows]) -> Result<()> {
        let Output::Next { logits, greedy } = output else { bail!("the model has no output head") };
        let (greedy, chat): (Vec<i32>, _) = (self.device.read(greedy)?, &*self.chat);
        let (mut sampled, plain): (Vec<_>, Vec<_>) = texts.iter_mut().partition(|rows| rows.text.needs_logits());
        for near in sampled.chunk_by_mut(|one, next| next.first - one.first <= MAX_SKIPPED_ROWS) {
            let (start, last) = (near[0].first, &near[near.len() - 1]);
            let wanted = logits.slice_rows(start..last.first + last.guesses.len() + 1);
            // Drawing from a large vocabulary takes longer than a text's share of the pass, so threads do it.
            self.device.visit_rows(&wanted, |offset, piece| {
                let logits_of = |row: usize| piece.chunks(wanted.stride()).nth(row.checked_sub(start + offset)?);
                near.par_iter_mut().for_each(|rows| {
                    while let Some((row, logits)) = rows.next().and_then(|row| Some((row, logits_of(row)?))) {
                        rows.take(greedy[row], &logits[..wanted.cols()], chat);
                    }
                });
            })?;
        }
        for rows in plain {
            while let Some(row) = rows.next() {
                rows.take(greedy[row], &[], chat);
            }
        }
        Ok(())
    }
}

fn rewound_on_error<T>(drafts: &mut [&mut Draft], pass: impl FnOnce(&mut [&mut Draft]) -> Result<T>) -> Result<T> {
    let lengths: Vec<_> = drafts.iter().map(|draft| draft.sequence.keys().len()).collect();
    pass(drafts).inspect_err(|_| drafts.iter_mut().zip(lengths).for_each(|(draft, len)| draft.sequence.rewind(len)))
}
