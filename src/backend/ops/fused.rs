//! Pairs of ops that a GPU can run as one kernel. A backend without such a kernel runs one after the other.

use super::{Linear, Norm, Op, PagedAttention, Rotate};

/// Whether a pair is fused follows from the card and the model, never from the rows, so a row's bits do not
/// depend on its batch.
#[derive(Clone, Debug)]
#[expect(clippy::large_enum_variant, reason = "an op holds it in a box")]
pub enum Fused {
    /// The norm's output is the input of the one GEMM, and is left unspecified. Its scale may be rounded to bf16.
    NormLinear(Norm, Linear),
    /// The outputs of the GEMMs, end to end, are the rows that are rotated.
    LinearRotate(Linear, Rotate),
    /// Decoding. The queries are those that are rotated, and are left unspecified. Each sequence has at most one, and
    /// every appended row is the newest token of a sequence. No other op of the program may write the cache.
    RotateAttention(Rotate, PagedAttention),
}

impl Fused {
    pub fn of(first: Op, second: Op) -> Option<Self> {
        match (first, second) {
            (Op::Norm(norm), Op::Linear(linear)) => Some(Self::NormLinear(norm, linear)),
            (Op::Linear(linear), Op::Rotate(rotate)) => Some(Self::LinearRotate(linear, rotate)),
            (Op::Rotate(rotate), Op::PagedAttention(attention)) => Some(Self::RotateAttention(rotate, attention)),
            _ => None,
        }
    }

    pub fn parts(&self) -> [Op; 2] {
        match self.clone() {
            Self::NormLinear(norm, linear) => [Op::Norm(norm), Op::Linear(linear)],
            Self::LinearRotate(linear, rotate) => [Op::Linear(linear), Op::Rotate(rotate)],
            Self::RotateAttention(rotate, attention) => [Op::Rotate(rotate), Op::PagedAttention(attention)],
        }
    }
}

impl From<Fused> for Op {
    fn from(fused: Fused) -> Self {
        Self::Fused(Box::new(fused))
    }
}
