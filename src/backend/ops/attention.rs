//! Attention, and the ops that prepare its queries and keys.

use bytemuck::{Pod, Zeroable};

use super::Lookup;
use crate::backend::{Tensor, fp8};

/// Tokens in one page of the KV cache.
pub const PAGE_TOKENS: usize = 16;
/// The head sizes that attention is built for.
pub const HEAD_SIZES: [usize; 5] = [32, 64, 72, 80, 128];
/// Joint attention also takes the one wide head of the VAE.
pub const VAE_HEAD_SIZE: usize = 384;
/// The most query heads that may share one KV head.
pub const MAX_HEAD_GROUP: usize = 16;

/// The RoPE table of a pass: `output[r, 2p], output[r, 2p + 1] = cos, sin` of `positions[r, axes[p]] * rates[p]`.
#[derive(Clone, Debug)]
pub struct Rotations {
    /// i32 `[rows, 3]`.
    pub positions: Tensor,
    /// f32 `[1, pairs]`.
    pub rates: Tensor,
    /// i32 `[1, pairs]`.
    pub axes: Tensor,
    /// f32 `[rows, 2 * pairs]`.
    pub output: Tensor,
}

/// The columns of a fused projection: all query heads, then all key heads, then all value heads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Heads {
    pub query: usize,
    pub kv: usize,
    pub size: usize,
}

impl Heads {
    pub fn query_width(self) -> usize {
        self.query * self.size
    }

    /// Keys and values together, which is also the width of a cache row.
    pub fn kv_width(self) -> usize {
        2 * self.kv * self.size
    }

    /// Queries and keys together.
    pub fn rotated_width(self) -> usize {
        (self.query + self.kv) * self.size
    }

    pub fn width(self) -> usize {
        self.query_width() + self.kv_width()
    }
}

/// Which two elements of a head make up rotation pair `p`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pairing {
    /// `2p` and `2p + 1`.
    Adjacent,
    /// `p` and `p + size / 2`.
    Halves,
}

/// An RMS norm over each query and key head.
#[derive(Clone, Debug)]
pub struct HeadNorm {
    /// The query weights, then the key weights: `2 * size` wide.
    pub weights: Lookup,
    pub epsilon: f32,
}

/// Where [`Rotate`] stores finished keys and values.
#[derive(Clone, Debug)]
pub struct Append {
    /// `[pages * PAGE_TOKENS, heads.kv_width()]`.
    pub cache: Tensor,
    /// i32 `[rows, 1]`: the cache row of each row. A negative one is not stored.
    pub slots: Tensor,
}

/// Queries and keys in e4m3, for [`Attention`]'s scores.
///
/// A head's adjacent pairs are dealt in turn to groups of [`Self::GROUP`] values, which are stored one after the other.
/// Each group is multiplied by the orthonormal Walsh-Hadamard matrix before it is rounded. That changes no score, and
/// keeps the rounding of a few large channels from deciding it.
#[derive(Clone, Debug)]
pub struct Fp8Qk {
    /// e4m3 `[rows, heads.rotated_width()]`, with no scales in its rows.
    pub codes: Tensor,
    /// What a code of one stands for in a query, and in a key.
    pub scales: [f32; 2],
}

impl Fp8Qk {
    pub const GROUP: usize = 32;
    /// The one head size that a GPU has kernels for.
    pub const GPU_HEAD_SIZE: usize = 128;

    /// The scale at which no head saturates after an RMS norm with these weights. Rotations keep a head's length, which
    /// is at most `sqrt(size)` times the largest weight.
    pub fn scale_after_norm<'a>(size: usize, weights: impl IntoIterator<Item = &'a f32>) -> f32 {
        /// The product of two scales must not underflow.
        const LEAST_WEIGHT: f32 = 1e-12;
        let largest = weights.into_iter().fold(LEAST_WEIGHT, |largest, weight| weight.abs().max(largest));
        (size as f32).sqrt() * largest / fp8::LARGEST
    }

    /// For each scale, the factor that goes with a transform of plain sums and differences.
    pub(in crate::backend) fn gains(&self) -> [f32; 2] {
        self.scales.map(|scale| (scale * (Self::GROUP as f32).sqrt()).recip())
    }
}

/// QK norm, then RoPE, in place. With `append`, keys and values go to the cache and their columns are unspecified.
#[derive(Clone, Debug)]
pub struct Rotate {
    pub qkv: Tensor,
    pub heads: Heads,
    pub norm: Option<HeadNorm>,
    pub pairing: Pairing,
    /// From [`Rotations`].
    pub rotations: Tensor,
    pub append: Option<Append>,
    /// Takes the queries and keys, whose columns are then unspecified. A GPU writes it only after an FP8 GEMM.
    pub codes: Option<Fp8Qk>,
}

/// A run of rows.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Span {
    pub start: i32,
    pub len: i32,
}

/// The rows of one [`Attention`] sequence, such as its text and its image tokens. Either span may be empty.
pub type JointSequence = [Span; 2];

/// Bidirectional attention within each ragged sequence, scaled by `1 / sqrt(size)`. `heads.kv == heads.query`.
#[derive(Clone, Debug)]
pub struct Attention {
    pub qkv: Tensor,
    /// Is read in place of the queries and keys of `qkv`.
    pub codes: Option<Fp8Qk>,
    pub heads: Heads,
    /// A table of [`JointSequence`].
    pub sequences: Tensor,
    /// No sequence has more rows than this.
    pub longest: usize,
    /// `[rows, heads.query_width()]`. Rows outside every sequence are left alone.
    /// It may be quantised if a head is one block of scales, and those rows are then unspecified.
    pub output: Tensor,
}

/// One [`PagedAttention`] sequence. Its queries are the last `queries.len` of its `context` tokens, and may be none.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct PagedSequence {
    pub queries: Span,
    pub context: i32,
}

/// Causal attention over cached keys and values, with grouped heads, scaled by `1 / sqrt(size)`.
#[derive(Clone, Debug)]
pub struct PagedAttention {
    /// `[rows, heads.query_width()]`.
    pub queries: Tensor,
    pub heads: Heads,
    /// As in [`Append`].
    pub cache: Tensor,
    /// A table of [`PagedSequence`].
    pub sequences: Tensor,
    /// i32 `[sequences, pages]`: token `t` of a sequence is row `t % PAGE_TOKENS` of its page `t / PAGE_TOKENS`.
    pub block_tables: Tensor,
    /// No sequence has more queries than this.
    pub most_queries: usize,
    /// Like `queries`. Rows outside every sequence are left alone.
    pub output: Tensor,
}
