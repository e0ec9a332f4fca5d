use crate::backend::ops::{Append, HeadNorm, Heads, Op, PAGE_TOKENS, Pairing, Rotate, Rotations};
use crate::backend::{DType, Tensor};
use anyhow::Result;

use super::stage::{Normal, Stage};
use super::{Case, Vectors};

#[derive(Clone, Debug)]
pub struct RotationsCase {
    pub rows: usize,
    pub pairs: usize,
    pub positions: std::ops::Range<i32>,
}

impl Case for RotationsCase {
    fn build(&self, stage: &mut Stage) -> Result<Op> {
        let rates: Vec<_> = (0..self.pairs).map(|pair| 1e4f32.powf(-(pair as f32) / self.pairs as f32)).collect();
        Ok(Op::Rotations(Rotations {
            positions: stage.random_integers([self.rows, 3], self.positions.clone())?,
            rates: stage.device.floats(DType::F32, self.pairs, &rates)?,
            axes: stage.random_integers([1, self.pairs], 0..3)?,
            output: stage.output("rotations", DType::F32, [self.rows, 2 * self.pairs], false)?,
        }))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stored {
    EveryRow,
    /// The others have negative slots.
    SomeRows,
}

#[derive(Clone, Debug)]
pub struct RotateCase {
    pub rows: usize,
    pub heads: Heads,
    pub pairing: Pairing,
    pub norm: Option<Vectors>,
    pub append: Option<Stored>,
}

impl RotateCase {
    fn append(&self, stage: &mut Stage, stored: Stored) -> Result<Append> {
        let cache_rows = (self.rows + 1).next_multiple_of(PAGE_TOKENS);
        let slot = |(row, slot)| if stored == Stored::SomeRows && row % 3 == 1 { -1 } else { slot as i32 };
        let slots: Vec<_> = (0..self.rows).zip(stage.shuffled(cache_rows)).map(slot).collect();
        let cache = stage.output("cache", stage.activations(), [cache_rows, self.heads.kv_width()], false)?;
        Ok(Append { cache, slots: stage.integers(1, &slots)? })
    }
}

/// `turn` makes a cosine and a sine of a random number.
pub fn rotations(stage: &mut Stage, shape: [usize; 2], turn: fn(f32) -> [f32; 2]) -> Result<Tensor> {
    let table = stage.input(DType::F32, shape, Normal { mean: 0.0, deviation: 0.7 })?;
    stage.edit(&table, |_, row| row.as_chunks_mut().0.iter_mut().for_each(|pair| *pair = turn(pair[0])))?;
    Ok(table)
}

pub fn any_turn(sample: f32) -> [f32; 2] {
    [(4.0 * sample).cos(), (4.0 * sample).sin()]
}

/// Its epsilon is large enough to show if it is left out.
pub fn head_norm(stage: &mut Stage, vectors: Vectors, rows: usize, heads: Heads) -> Result<HeadNorm> {
    Ok(HeadNorm { weights: stage.lookup(vectors, [rows, 2 * heads.size], Normal::NEAR_ONE)?, epsilon: 0.125 })
}

impl Case for RotateCase {
    fn build(&self, stage: &mut Stage) -> Result<Op> {
        let Self { rows, heads, pairing, .. } = *self;
        let qkv = stage.output("qkv", stage.activations(), [rows, heads.width()], true)?;
        if let (Some(_), Some(output)) = (self.append, stage.outputs.last_mut()) {
            output.unspecified = heads.query_width()..heads.width();
        }
        let rotations = rotations(stage, [rows, heads.size], any_turn)?;
        let norm = self.norm.map(|vectors| head_norm(stage, vectors, rows, heads)).transpose()?;
        let append = self.append.map(|stored| self.append(stage, stored)).transpose()?;
        Ok(Op::Rotate(Rotate { qkv, heads, norm, pairing, rotations, append, codes: None }))
    }

    /// The other element of a pair may be several times the typical one, and rounded after the norm.
    fn slack(&self) -> f32 {
        4.0
    }
}
