use anyhow::{Result, bail};

use super::Case;
use super::fp8::Inputs;
use super::stage::Stage;
use crate::backend::ops::{Fused, Op, Quantise};

/// The inner case, writing e4m3. Two devices may round a value to neighbouring codes, which the comparison allows.
#[derive(Clone, Debug)]
pub struct Quantised<C>(pub C);

impl<C: Case> Case for Quantised<C> {
    fn build(&self, stage: &mut Stage) -> Result<Op> {
        let mut op = self.0.build(stage)?;
        let output = match &mut op {
            Op::Norm(op) => &mut op.output,
            Op::Attention(op) => &mut op.output,
            Op::Linear(op) => &mut op.products[0].output,
            Op::Fused(pair)
                if let Fused::LinearRotate(_, rotate) = &**pair
                    && let Some(codes) = &rotate.codes =>
            {
                stage.watch_codes(&codes.codes, None);
                return Ok(op);
            }
            _ => bail!("{self:?} writes no codes"),
        };
        *output = stage.quantised_output([output.rows(), output.cols()])?;
        Ok(op)
    }

    fn slack(&self) -> f32 {
        QUANTISED_SLACK
    }
}

/// These are roundings to e4m3, each of which is sixteen roundings to bf16.
const QUANTISED_SLACK: f32 = 1.0;

#[derive(Clone, Debug)]
pub struct QuantiseCase {
    pub shape: [usize; 2],
}

impl Case for QuantiseCase {
    fn build(&self, stage: &mut Stage) -> Result<Op> {
        let input = Inputs::Centred.make(stage, self.shape)?;
        Ok(Op::Quantise(Quantise { input, output: stage.quantised_output(self.shape)? }))
    }

    fn slack(&self) -> f32 {
        QUANTISED_SLACK
    }
}
