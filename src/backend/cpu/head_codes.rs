//! Writes and reads [`Fp8Qk`]. An item is a row.

use anyhow::Result;
use pulp::Simd;

use super::kernel::{Kernel, Work};
use super::memory::Matrix;
use crate::backend::ops::{Fp8Qk, Heads};
use crate::backend::{Tensor, fp8};

const GROUP: usize = Fp8Qk::GROUP;

/// Walsh-Hadamard, unnormalised.
#[inline(always)]
fn hadamard(mut values: [f32; GROUP]) -> [f32; GROUP] {
    for distance in (0..GROUP.ilog2()).map(|stage| 1 << stage) {
        values =
            std::array::from_fn(|at| values[at ^ distance] + if at & distance == 0 { values[at] } else { -values[at] });
    }
    values
}

/// Rounds the queries and keys of rotated rows.
pub struct Encode {
    qkv: Matrix<f32>,
    codes: Matrix<u8>,
    heads: Heads,
    gains: [f32; 2],
}

impl Encode {
    pub fn new(qkv: &Tensor, codes: &Fp8Qk, heads: Heads) -> Self {
        Self { qkv: Matrix::new(qkv), codes: Matrix::new(&codes.codes), heads, gains: codes.gains() }
    }
}

impl Kernel for Encode {
    fn work(&self) -> Work {
        Work::rows(self.qkv.rows(), self.qkv.cols())
    }

    #[inline(always)]
    fn run<S: Simd>(&self, _: S, row: usize, _: &mut [f32]) -> Result<()> {
        let Heads { query, size, .. } = self.heads;
        let heads = self.qkv.row(row).chunks(size).zip(self.codes.row_mut(row).chunks_mut(size));
        for (index, (head, codes)) in heads.enumerate() {
            let gain = self.gains[usize::from(index >= query)];
            for (group, codes) in codes.as_chunks_mut().0.iter_mut().enumerate() {
                let values = std::array::from_fn(|at| head[2 * (at / 2 * (size / GROUP) + group) + at % 2] * gain);
                *codes = hadamard(values).map(fp8::encode);
            }
        }
        Ok(())
    }
}

/// Makes plain rows for attention: the queries and keys that the codes stand for, then the values of `qkv`.
pub struct Decode {
    qkv: Matrix<f32>,
    codes: Matrix<u8>,
    output: Matrix<f32>,
    heads: Heads,
    scales: [f32; 2],
}

impl Decode {
    pub fn new(qkv: &Tensor, Fp8Qk { codes, scales }: &Fp8Qk, heads: Heads, output: &Tensor) -> Self {
        Self { qkv: Matrix::new(qkv), codes: Matrix::new(codes), output: Matrix::new(output), heads, scales: *scales }
    }
}

impl Kernel for Decode {
    fn work(&self) -> Work {
        Work::rows(self.qkv.rows(), self.qkv.cols())
    }

    #[inline(always)]
    fn run<S: Simd>(&self, _: S, row: usize, _: &mut [f32]) -> Result<()> {
        let ((rotated, values), table) = (self.output.row_mut(row).split_at_mut(self.codes.cols()), &*fp8::VALUES);
        for (col, (value, &code)) in rotated.iter_mut().zip(self.codes.row(row)).enumerate() {
            *value = table[usize::from(code)] * self.scales[usize::from(col >= self.heads.query_width())];
        }
        values.copy_from_slice(&self.qkv.row(row)[rotated.len()..]);
        Ok(())
    }
}
