//! Seeded ops that can be built on any device, and the comparison of their results.
//!
//! The tests, the benchmarks and the check on a user's card share them.

pub mod attention;
pub mod compare;
pub mod fp8;
pub mod fused;
pub mod head_codes;
pub mod linear;
pub mod quantised;
mod representative;
pub mod rope;
pub mod rowwise;
pub mod spectral;
pub mod stage;

use std::fmt::Debug;

use crate::backend::ops::Op;
use anyhow::Result;

pub use representative::representative;
use stage::Stage;

pub trait Case: Debug {
    fn build(&self, stage: &mut Stage) -> Result<Op>;

    /// The error allowed on top of an element's own rounding, in roundings of a typical element of its row.
    fn slack(&self) -> f32 {
        2.0
    }

    /// The factor by which the op magnifies the rounding of its sums in f32.
    fn sensitivity(&self) -> f32 {
        1.0
    }

    /// Whether its weights are not exact in bf16, so that a CPU which multiplies in bf16 has that error.
    fn rounds_weights(&self) -> bool {
        false
    }

    /// More than one where a kernel may keep state, such as a counter, that it must leave ready for the next run.
    fn runs(&self) -> usize {
        1
    }
}

/// How many vectors a lookup chooses from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Vectors {
    One,
    Indexed,
}
