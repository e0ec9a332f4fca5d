//! What each op means, in plain f64. It shares no code with the backends.

mod attention;
mod linear;
mod rowwise;
mod spectral;

use anyhow::Result;
use specflow::backend::ops::{Lookup, Op};
use specflow::backend::{DType, Device, Tensor};

use specflow::backend::cases::stage::{Stage, read_extent, write_extent};

/// Writes the op's results to its tensors, as a backend would.
pub fn evaluate(stage: &Stage, op: Op) -> Result<()> {
    match op {
        Op::Linear(op) => linear::linear(&op, &stage.weights),
        Op::Norm(op) => rowwise::norm(&op),
        Op::Quantise(_) => anyhow::bail!("a tie may round either way, so its error is bounded instead"),
        Op::Gather(op) => rowwise::gather(&op),
        Op::Rotations(op) => rowwise::rotations(&op),
        Op::Rotate(op) => rowwise::rotate(&op),
        Op::Argmax(op) => rowwise::argmax(&op),
        Op::TopK(op) => rowwise::top_k(&op),
        Op::Difference(op) => rowwise::difference(&op),
        Op::Levels(op) => rowwise::levels(&op),
        Op::Attention(op) => attention::joint(&op),
        Op::PagedAttention(op) => attention::paged(&op),
        Op::BlockDct(op) => spectral::block_dct(&op),
        Op::BandToTokens(op) => spectral::band_to_tokens(&op),
        Op::EulerStep(op) => spectral::euler_step(&op),
        Op::Fused(pair) => pair.parts().into_iter().try_for_each(|part| evaluate(stage, part)),
    }
}

/// A copy of a CPU tensor.
struct Grid {
    tensor: Tensor,
    values: Vec<f32>,
}

impl Grid {
    /// Of e4m3 it holds the bytes, since a quantised row ends in its scales.
    fn read(tensor: &Tensor) -> Result<Self> {
        let values = match tensor.dtype() {
            DType::E4m3 => Device::cpu().read::<u8>(tensor)?.into_iter().map(f32::from).collect(),
            _ => read_extent(&Device::cpu(), tensor)?,
        };
        Ok(Self { tensor: tensor.clone(), values })
    }

    fn read_optional(tensor: &Option<Tensor>) -> Result<Option<Self>> {
        tensor.as_ref().map(Self::read).transpose()
    }

    fn at(&self, row: usize, col: usize) -> f64 {
        self.values[row * self.tensor.stride() + col].into()
    }

    fn row(&self, row: usize) -> Vec<f64> {
        (0..self.tensor.cols()).map(|col| self.at(row, col)).collect()
    }

    fn set(&mut self, row: usize, col: usize, value: f64) {
        self.values[row * self.tensor.stride() + col] = value as f32;
    }

    fn set_from(&mut self, row: usize, first_col: usize, values: &[f64]) {
        (first_col..).zip(values).for_each(|(col, &value)| self.set(row, col, value));
    }

    fn save(self) -> Result<()> {
        write_extent(&Device::cpu(), &self.tensor, &self.values)
    }
}

/// The vector of each row.
fn read_lookup(lookup: &Lookup) -> Result<impl Fn(usize) -> Vec<f64>> {
    let (table, index) = (Grid::read(&lookup.table)?, Grid::read_optional(&lookup.index)?);
    Ok(move |row| table.row(index.as_ref().map_or(0, |index| index.at(row, 0) as usize)))
}

fn dot(left: &[f64], right: &[f64]) -> f64 {
    // Several sums at once, or the largest cases would take a minute.
    let ((left, left_rest), (right, right_rest)) = (left.as_chunks::<8>(), right.as_chunks::<8>());
    let mut sums = [0.0; 8];
    for (left, right) in left.iter().zip(right) {
        sums = std::array::from_fn(|lane| sums[lane] + left[lane] * right[lane]);
    }
    sums.into_iter().chain(left_rest.iter().zip(right_rest).map(|(left, right)| left * right)).sum()
}
