//! How much an engine takes on at once.

use anyhow::{Result, ensure};

pub(super) const MAX_CACHED_TOKENS: usize = 1 << 28;
const MAX_NUM_SEQS: usize = 4096;

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The most tokens in one context.
    pub max_model_len: usize,
    /// The most jobs under way at once. More wait their turn.
    pub max_num_seqs: usize,
    /// The tokens of one prefill pass. A picture is never split, and may pass it.
    pub max_num_batched_tokens: usize,
    /// The share of the free memory that the cache may grow into, beyond the one context that it always holds.
    pub memory_utilization: f64,
    /// Whether a prompt uses what is cached of its start, and requests share what is encoded for a picture or a text.
    pub prefix_caching: bool,
    /// The most draft tokens in a pass of speculative decoding by prompt lookup. It changes no result.
    pub num_speculative_tokens: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            max_model_len: 32_768,
            max_num_seqs: 1,
            max_num_batched_tokens: 8192,
            memory_utilization: 0.9,
            prefix_caching: true,
            num_speculative_tokens: 7,
        }
    }
}

impl Limits {
    pub fn check(&self) -> Result<()> {
        ensure!(
            (1..=MAX_CACHED_TOKENS).contains(&self.max_model_len),
            "the KV cache must hold from 1 to {MAX_CACHED_TOKENS} tokens: see `max_model_len`"
        );
        ensure!((1..=MAX_NUM_SEQS).contains(&self.max_num_seqs), "`max_num_seqs` must be from 1 to {MAX_NUM_SEQS}");
        ensure!(self.max_num_batched_tokens > 0, "`max_num_batched_tokens` must be at least 1");
        ensure!(
            self.memory_utilization > 0.0 && self.memory_utilization <= 1.0,
            "`gpu_memory_utilization` must be above 0 and at most 1"
        );
        Ok(())
    }
}
