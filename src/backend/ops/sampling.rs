//! The ops from logits to the few numbers that the host draws a token from.

use bytemuck::{Pod, Zeroable};

use super::attention::Span;
use crate::backend::Tensor;

/// The first column with each row's largest value, or -1 if the row has a NaN.
#[derive(Clone, Debug)]
pub struct Argmax {
    /// f32.
    pub logits: Tensor,
    /// i32 `[rows, 1]`.
    pub output: Tensor,
}

/// What [`TopK`] does with one row.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct TopKJob {
    /// How many tokens to list. With none, nothing of the row is written.
    pub count: i32,
    /// If it is zero, the row's total is not written.
    pub inverse_temperature: f32,
    /// Divides the positive logits of the penalised tokens, and multiplies the negative ones.
    pub repetition_penalty: f32,
    /// Rows of [`TopK::penalties`], which name no token twice.
    pub penalties: Span,
    /// A row of [`TopK::masks`], or negative to allow every token.
    pub mask: i32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Penalty {
    pub token: i32,
    /// Is subtracted after the repetition penalty.
    pub amount: f32,
}

/// Turns logits into scores, and lists each row's best: the larger first, and of equal ones the lower token.
#[derive(Clone, Debug)]
pub struct TopK {
    /// f32 `[rows, vocabulary]`.
    pub logits: Tensor,
    /// A table with a [`TopKJob`] for each row.
    pub jobs: Tensor,
    /// A table of [`Penalty`].
    pub penalties: Tensor,
    /// i32, with a bit for each token, lowest first. A token whose bit is clear scores minus infinity.
    pub masks: Tensor,
    /// f32, in the shape of the logits.
    pub scores: Tensor,
    /// i32 `[rows, most]`. No job's count is above `most`, nor that above the vocabulary.
    pub best_tokens: Tensor,
    /// f32 `[rows, most]`.
    pub best_scores: Tensor,
    /// f32 `[rows, 1]`: the sum of `exp((score - best score) * inverse_temperature)` over the whole row.
    pub totals: Tensor,
}
