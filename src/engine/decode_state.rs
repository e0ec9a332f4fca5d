//! A sequence that is being generated: its KV cache, and the tokens that its next pass takes.

use super::text::{Text, TextInputs};
use crate::kv::{Key, Sequence};
use crate::models::decoder::Token;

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

/// Its cache and its random numbers outlive one text, and serve the next.
pub(super) struct DecodeState {
    pub sequence: Sequence,
    pub text: Text,
}

impl DecodeState {
    /// Holds pages for the whole text, so that it is never stopped halfway: tokens that were decoded once would not
    /// come out bit for bit the same from a prefill.
    pub fn reserve(&mut self) -> bool {
        let TextInputs { prompt, max_tokens, .. } = &self.text.inputs;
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
