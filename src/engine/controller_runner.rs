//! The controller: chunks of prompts, then a token at a time, for any number of sequences at once.

use std::sync::Arc;

use anyhow::{Result, bail};
use rayon::prelude::*;

use super::chat::Chat;
use super::decode_state::{DecodeState, Text};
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

/// A text's rows in the output of a pass: one for its next token, and one after each draft token.
struct LogitRows<'a> {
    text: &'a mut Text,
    first: usize,
    draft_tokens: &'a [Token],
    used: usize,
}

impl LogitRows<'_> {
    /// A row counts only if all draft tokens before it were right.
    fn next(&self) -> Option<usize> {
        let is_right = |draft_token: &Token| {
            self.text.ending.is_none() && self.text.tokens.last() == Some(&(draft_token.id as u32))
        };
        (self.used == 0 || self.draft_tokens.get(self.used - 1).is_some_and(is_right)).then_some(self.first + self.used)
    }

    fn take(&mut self, greedy: i32, logits: &[f32], chat: &Chat) {
        let id = u32::try_from(greedy).map_err(|_| NotFinite("the controller's logits").into());
        if let Err(error) = id.and_then(|id| self.text.take_token(id, logits, chat)) {
            self.text.ending = Some(Err(error));
        }
        self.used += 1;
    }
}

/// A pass that fails leaves its sequences fit for another try.
pub(super) struct ControllerRunner {
    device: Device,
    pub model: LanguageModel,
    pub chat: Arc<Chat>,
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
        Ok(Self { device: device.clone(), model, chat })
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
            let prefills = decode_states.iter_mut().zip(ends).map(|(decode_state, &end)| Prefill {
                sequence: &mut decode_state.sequence,
                prompt: &decode_state.text.inputs.prompt,
                end,
            });
            let (output, flops) = self.model.prefill(prefills.collect())?;
            let whole = decode_states
                .iter_mut()
                .enumerate()
                .filter(|(row, decode_state)| ends[*row] == decode_state.text.prompt_tokens());
            let rows = whole.map(|(first, decode_state)| LogitRows {
                text: &mut decode_state.text,
                first,
                draft_tokens: &[],
                used: 0,
            });
            self.take_tokens(&output, &mut rows.collect::<Vec<_>>())?;
            Ok(flops)
        })
    }

    /// Generates the next token of each sequence, and verifies up to `most_draft_tokens` more by speculative decoding.
    /// Returns each one's FLOPs, without those of rejected draft tokens.
    pub fn decode(&mut self, decode_states: &mut [&mut DecodeState], most_draft_tokens: usize) -> Result<Vec<f64>> {
        let most_draft_tokens = most_draft_tokens.min((FREE_ROWS / decode_states.len()).saturating_sub(1));
        rewound_on_error(decode_states, |decode_states| {
            let inputs: Vec<_> =
                decode_states.iter_mut().map(|decode_state| decode_state.next_inputs(most_draft_tokens)).collect();
            let chunks: Vec<_> = decode_states
                .iter()
                .zip(&inputs)
                .map(|(decode_state, tokens)| Chunk { sequence: &decode_state.sequence, tokens })
                .collect();
            let output = self.model.decoder.decode(&chunks)?;
            let rows = decode_states.iter_mut().zip(&inputs).scan(0, |end, (decode_state, tokens)| {
                *end += tokens.len();
                Some(LogitRows {
                    text: &mut decode_state.text,
                    first: *end - tokens.len(),
                    draft_tokens: &tokens[1..],
                    used: 0,
                })
            });
            let mut rows: Vec<_> = rows.collect();
            self.take_tokens(&output, &mut rows)?;
            let used: Vec<_> = rows.iter().map(|rows| rows.used).collect();
            let settle = |(decode_state, tokens, used): (&mut &mut DecodeState, &Vec<Token>, usize)| {
                let cached = decode_state.sequence.keys().len() - tokens.len();
                decode_state.sequence.rewind(cached + used);
                (1..=used).map(|count| self.model.decoder.flops(1, cached + count)).sum()
            };
            Ok(itertools::izip!(decode_states, &inputs, used).map(settle).collect())
        })
    }

    fn take_tokens(&self, output: &Output, texts: &mut [LogitRows]) -> Result<()> {
        let Output::Next { logits, greedy } = output else { bail!("the model has no output head") };
        let (greedy, chat): (Vec<i32>, _) = (self.device.read(greedy)?, &*self.chat);
        let (mut sampled, plain): (Vec<_>, Vec<_>) = texts.iter_mut().partition(|rows| rows.text.needs_logits());
        for near in sampled.chunk_by_mut(|one, next| next.first - one.first <= MAX_SKIPPED_ROWS) {
            let (start, last) = (near[0].first, &near[near.len() - 1]);
            let wanted = logits.slice_rows(start..last.first + last.draft_tokens.len() + 1);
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

fn rewound_on_error<T>(
    decode_states: &mut [&mut DecodeState],
    pass: impl FnOnce(&mut [&mut DecodeState]) -> Result<T>,
) -> Result<T> {
    let lengths: Vec<_> = decode_states.iter().map(|decode_state| decode_state.sequence.keys().len()).collect();
    pass(decode_states).inspect_err(|_| {
        decode_states.iter_mut().zip(lengths).for_each(|(decode_state, len)| decode_state.sequence.rewind(len))
    })
}
