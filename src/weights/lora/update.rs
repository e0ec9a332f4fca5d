//! What an adapter adds to one tensor.

use anyhow::{Result, bail, ensure};

use crate::weights::file::RawTensor;

/// `scale` times a change that has passed [`Change::check`].
#[derive(Clone)]
pub struct Update {
    pub(super) change: Change,
    pub(super) scale: f32,
}

#[derive(Clone)]
pub enum Change {
    LowRank(Pair),
    /// The transpose of the product.
    Embedding(Pair),
    Kronecker([Factor; 2]),
    Difference(RawTensor),
    /// The difference between this and the checkpoint's tensor.
    Replacement(RawTensor),
}

/// `up x down`. For a convolution, `down` has the kernel's dimensions and `up` has ones.
#[derive(Clone)]
pub struct Pair {
    pub down: RawTensor,
    pub up: RawTensor,
}

#[derive(Clone)]
pub enum Factor {
    Whole(RawTensor),
    LowRank(Pair),
}

impl Pair {
    fn rank(&self) -> usize {
        self.down.shape.first().copied().unwrap_or_default()
    }

    /// That of the product, if there is one.
    fn shape(&self) -> Option<Vec<usize>> {
        let ([rows, rank, ones @ ..], [_, cols @ ..]) = (&self.up.shape[..], &self.down.shape[..]) else { return None };
        let fits = *rank == self.rank() && !cols.is_empty() && ones.iter().all(|&side| side == 1);
        (fits && self.down.elements() > 0).then(|| [&[*rows], cols].concat())
    }
}

impl Factor {
    fn shape(&self) -> Option<[usize; 2]> {
        match self {
            Self::Whole(matrix) => matrix.shape.clone(),
            Self::LowRank(pair) => pair.shape()?,
        }
        .try_into()
        .ok()
    }

    fn rank(&self) -> Option<usize> {
        if let Self::LowRank(pair) = self { Some(pair.rank()) } else { None }
    }

    fn floats(&self) -> Vec<f32> {
        match self {
            Self::Whole(matrix) => matrix.floats(),
            Self::LowRank(pair) => {
                let mut product = vec![0.0; self.shape().unwrap_or_default().iter().product()];
                add_product(&pair.up.floats(), &pair.down.floats(), pair.rank(), 1.0, &mut product);
                product
            }
        }
    }

    fn tensors(&self) -> Vec<&RawTensor> {
        match self {
            Self::Whole(matrix) => vec![matrix],
            Self::LowRank(Pair { down, up }) => vec![down, up],
        }
    }
}

impl Change {
    pub fn check(&self, weight: &[usize]) -> Result<()> {
        let (tensors, shape) = match self {
            Self::LowRank(pair) => (vec![&pair.down, &pair.up], pair.shape()),
            Self::Embedding(pair) => {
                (vec![&pair.down, &pair.up], pair.shape().map(|shape| shape.into_iter().rev().collect()))
            }
            Self::Kronecker([first, second]) => {
                let shapes = first.shape().zip(second.shape());
                let shape = shapes.map(|(a, b)| vec![a[0].saturating_mul(b[0]), a[1].saturating_mul(b[1])]);
                ([first.tensors(), second.tensors()].concat(), shape)
            }
            Self::Difference(tensor) | Self::Replacement(tensor) => (vec![tensor], Some(tensor.shape.clone())),
        };
        if let Some(tensor) = tensors.iter().find(|tensor| !tensor.is_float()) {
            bail!("it has the unsupported type {}", tensor.dtype);
        }
        let shapes: Vec<_> = tensors.iter().map(|tensor| &tensor.shape).collect();
        ensure!(shape.as_deref() == Some(weight), "a change of {shapes:?} does not fit a weight of {weight:?}");
        Ok(())
    }

    /// What alpha is divided by. Without a low-rank pair there is none, and alpha does not apply.
    pub fn rank(&self) -> Option<usize> {
        match self {
            Self::LowRank(pair) | Self::Embedding(pair) => Some(pair.rank()),
            Self::Kronecker([first, second]) => second.rank().or(first.rank()),
            Self::Difference(_) | Self::Replacement(_) => None,
        }
    }
}

/// Adds an update to whole rows of its tensor, given the first one's number.
type Adder<'a> = Box<dyn Fn(usize, &mut [f32]) + Sync + 'a>;

impl Update {
    /// The share of the checkpoint's own values that must be taken away before the update is added.
    pub fn replaced_share(&self) -> f32 {
        if matches!(self.change, Change::Replacement(_)) { self.scale } else { 0.0 }
    }

    /// It works in f32, where the CPU backend's Linear op would round one factor to bf16.
    pub fn adder(&self, cols: usize) -> Adder<'_> {
        let scale = self.scale;
        let low_rank = |up: Vec<f32>, down: Vec<f32>, rank: usize| -> Adder {
            Box::new(move |first_row, values| add_product(&up[first_row * rank..], &down, rank, scale, values))
        };
        match &self.change {
            Change::LowRank(pair) => low_rank(pair.up.floats(), pair.down.floats(), pair.rank()),
            Change::Embedding(pair) => low_rank(transposed(&pair.down), transposed(&pair.up), pair.rank()),
            Change::Kronecker([outer, inner]) => {
                let ([height, width], outer, inner) =
                    (inner.shape().unwrap_or_default(), outer.floats(), inner.floats());
                Box::new(move |first_row, values| {
                    for (row, values) in (first_row..).zip(values.chunks_mut(cols)) {
                        for (block, factor) in values.chunks_mut(width).zip(&outer[row / height * (cols / width)..]) {
                            add_scaled(&inner[row % height * width..], scale * factor, block);
                        }
                    }
                })
            }
            Change::Difference(tensor) | Change::Replacement(tensor) => Box::new(move |first_row, values| {
                let mut decoded = vec![0.0; values.len()];
                tensor.decode(first_row * cols, &mut decoded);
                add_scaled(&decoded, scale, values);
            }),
        }
    }
}

fn transposed(matrix: &RawTensor) -> Vec<f32> {
    let (values, rows) = (matrix.floats(), matrix.shape[0]);
    let cols = values.len() / rows;
    (0..values.len()).map(|index| values[index % rows * cols + index / rows]).collect()
}

fn add_scaled(terms: &[f32], scale: f32, sums: &mut [f32]) {
    sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += scale * term);
}

/// Adds as many rows of `scale * up x down` as `values` has.
fn add_product(up: &[f32], down: &[f32], rank: usize, scale: f32, values: &mut [f32]) {
    let cols = down.len() / rank;
    let rows = values.len() / cols;
    let (up, down) = (up[..rows * rank].as_ptr(), down.as_ptr());
    let (up_stride, stride, sum) = (rank.cast_signed(), cols.cast_signed(), values.as_mut_ptr());
    // SAFETY: the three are row-major and, by the lines above, hold at least `[rows, rank]`, `[rank, cols]` and
    // `[rows, cols]` elements. `values` is borrowed exclusively, so it overlaps neither factor.
    unsafe { matrixmultiply::sgemm(rows, rank, cols, scale, up, up_stride, 1, down, stride, 1, 1.0, sum, stride, 1) }
}
