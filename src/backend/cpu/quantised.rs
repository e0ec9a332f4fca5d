//! Ops on quantised rows, as plain ops between conversions. They round as a GPU does, and gain no speed.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use anyhow::Result;
use pulp::Simd;

use super::head_codes::{Decode, Encode};
use super::kernel::{AnyKernel, Kernel, Work};
use super::memory::Matrix;
use crate::backend::ops::{Attention, Op, Rotate};
use crate::backend::{DType, Device, Tensor, fp8};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    Quantise,
    Dequantise,
}

/// An item is a row.
pub struct Conversion {
    direction: Direction,
    plain: Matrix<f32>,
    quantised: Matrix<u8>,
}

impl Conversion {
    pub fn new(direction: Direction, plain: &Tensor, quantised: &Tensor) -> Self {
        Self { direction, plain: Matrix::new(plain), quantised: Matrix::new(quantised) }
    }
}

impl Kernel for Conversion {
    fn work(&self) -> Work {
        Work::rows(self.plain.rows(), self.plain.cols())
    }

    #[inline(always)]
    fn run<S: Simd>(&self, _: S, row: usize, _: &mut [f32]) -> Result<()> {
        match self.direction {
            Direction::Quantise => fp8::quantise_row(self.plain.row(row), self.quantised.row_mut(row)),
            Direction::Dequantise => fp8::dequantise_row(self.quantised.row(row), self.plain.row_mut(row)),
        }
        Ok(())
    }
}

/// The f32 tensors that stand in for quantised ones, by place in their op and by shape. A program's ops share them.
#[derive(Default)]
pub struct StandIns(HashMap<(usize, [usize; 2]), Tensor>);

impl StandIns {
    fn get(&mut self, place: usize, rows: usize, width: usize) -> Result<&Tensor> {
        Ok(match self.0.entry((place, [rows, width])) {
            Entry::Occupied(held) => held.into_mut(),
            Entry::Vacant(slot) => slot.insert(Device::cpu().zeros(DType::F32, rows, width)?),
        })
    }

    /// The kernels that do the work of `op`, in order. `plain` gives those of an op that has no quantised rows.
    pub fn lower(
        &mut self,
        mut op: Op,
        plain: impl FnOnce(Op) -> Result<Vec<Box<dyn AnyKernel>>>,
    ) -> Result<Vec<Box<dyn AnyKernel>>> {
        let (mut before, mut after) = (Vec::<Box<dyn AnyKernel>>::new(), Vec::new());
        for (place, (tensor, width, direction)) in operands(&mut op).into_iter().enumerate() {
            if tensor.dtype() != DType::E4m3 {
                continue;
            }
            let plain = self.get(place, tensor.rows(), width)?;
            let kernels = if direction == Direction::Dequantise { &mut before } else { &mut after };
            kernels.push(Box::new(Conversion::new(direction, plain, tensor)));
            *tensor = plain.clone();
        }
        match &mut op {
            Op::Rotate(Rotate { qkv, heads, codes: Some(codes), .. }) => {
                after.push(Box::new(Encode::new(qkv, codes, *heads)));
            }
            Op::Attention(Attention { qkv, heads, codes: Some(codes), .. }) => {
                // The first place is the output's.
                let plain = self.get(1, qkv.rows(), qkv.cols())?;
                before.push(Box::new(Decode::new(qkv, codes, *heads, plain)));
                *qkv = plain.clone();
            }
            _ => {}
        }
        Ok(before.into_iter().chain(plain(op)?).chain(after).collect())
    }
}

/// The tensors that may be quantised, each with the values in a row and the conversion that it then needs.
fn operands(op: &mut Op) -> Vec<(&mut Tensor, usize, Direction)> {
    match op {
        Op::Norm(op) => vec![(&mut op.output, op.input.cols(), Direction::Quantise)],
        Op::Attention(op) => vec![(&mut op.output, op.heads.query_width(), Direction::Quantise)],
        Op::Linear(op) => (op.gemms.iter_mut())
            .flat_map(|gemm| {
                [
                    (&mut gemm.input, gemm.weight.inputs, Direction::Dequantise),
                    (&mut gemm.output, gemm.weight.outputs, Direction::Quantise),
                ]
            })
            .collect(),
        _ => Vec::new(),
    }
}
