use crate::backend::ops::{Fused, HeadCodes, Op};
use crate::backend::{DType, fp8};
use anyhow::{Result, bail};

use super::Case;
use super::attention::AttentionCase;
use super::fp8::Fp8Case;
use super::fused::RotatedCase;
use super::stage::Stage;

/// They differ, so that one taken for the other shows.
const SCALES: [f32; 2] = [0.05, 0.11];

/// The inner case, with its queries and keys as codes.
#[derive(Clone, Debug)]
pub struct Coded<C>(pub C);

impl Case for Coded<AttentionCase> {
    fn build(&self, stage: &mut Stage) -> Result<Op> {
        let Op::Attention(mut op) = self.0.build(stage)? else { bail!("{self:?} is no attention") };
        let (rows, heads) = (op.qkv.rows(), op.heads);
        let encode = |(at, value): (usize, &f32)| fp8::encode(value / SCALES[at / heads.query_width() % 2]);
        let values = stage.device.read_floats(&op.qkv.slice_cols(0..heads.rotated_width()))?;
        let codes = stage.device.zeros(DType::E4m3, rows, heads.rotated_width())?;
        stage.device.write(&codes, &values.iter().enumerate().map(encode).collect::<Vec<_>>())?;
        stage.edit(&op.qkv, |_, values| values[..heads.rotated_width()].fill(f32::NAN))?;
        op.codes = Some(HeadCodes { codes, scales: SCALES });
        Ok(Op::Attention(op))
    }

    /// The tensor cores truncate the sums of e4m3 products, which the CPU does not.
    fn slack(&self) -> f32 {
        2.0 * self.0.slack()
    }

    fn sensitivity(&self) -> f32 {
        self.0.sensitivity()
    }
}

/// Only the values are watched: a code near a tie may round either way, so a test bounds its error instead.
impl Case for Coded<RotatedCase<Fp8Case>> {
    fn build(&self, stage: &mut Stage) -> Result<Op> {
        let Op::Fused(pair) = self.0.build(stage)? else { bail!("{self:?} is no pair") };
        let Fused::LinearRotate(linear, mut rotate) = *pair else { bail!("{self:?} rotates no product") };
        let width = rotate.heads.rotated_width();
        stage.edit(&rotate.qkv, |_, values| values[..width].fill(0.0))?;
        stage.outputs.last_mut().into_iter().for_each(|qkv| qkv.unspecified = 0..width);
        let codes = stage.device.zeros(DType::E4m3, rotate.qkv.rows(), width)?;
        rotate.codes = Some(HeadCodes { codes, scales: SCALES });
        Ok(Fused::LinearRotate(linear, rotate).into())
    }

    fn slack(&self) -> f32 {
        self.0.slack()
    }
}
