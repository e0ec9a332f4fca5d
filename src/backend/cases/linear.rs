use crate::backend::ops::{Activation, Gemm, Linear, Op, Resample, Weight, Window};
use crate::backend::{DType, Tensor};
use anyhow::Result;

use super::stage::{Normal, Stage};
use super::{Case, Vectors};

#[derive(Clone, Copy, Debug, Default)]
pub struct Epilogue {
    pub scale: bool,
    pub bias: bool,
    pub activation: Activation,
    pub gate: Option<Vectors>,
    pub accumulate: bool,
    pub f32_output: bool,
    pub streams_weights: bool,
}

impl Epilogue {
    pub fn biased(activation: Activation) -> Self {
        Self { bias: true, activation, ..Self::default() }
    }

    /// The end of an MMDiT sublayer.
    pub fn gated_residual() -> Self {
        Self { bias: true, gate: Some(Vectors::Indexed), accumulate: true, ..Self::default() }
    }
}

#[derive(Clone, Debug)]
pub struct LinearCase {
    /// Of each GEMM.
    pub rows: Vec<usize>,
    pub outputs: usize,
    pub inputs: usize,
    pub epilogue: Epilogue,
}

impl LinearCase {
    pub fn output_width(&self) -> usize {
        if self.epilogue.activation == Activation::SwiGlu { self.outputs / 2 } else { self.outputs }
    }

    fn gemm(&self, stage: &mut Stage, (input, mut weight): (Tensor, Weight)) -> Result<Gemm> {
        let rows = input.rows();
        let Epilogue { scale, bias, gate, accumulate, f32_output, .. } = self.epilogue;
        if scale {
            weight.scale = Some(stage.input(DType::F32, [1, self.outputs], Normal::NEAR_ONE)?);
        }
        weight.bias = bias.then(|| stage.input(DType::F32, [1, self.outputs], Normal::UNIT)).transpose()?;
        let output_type = if f32_output { DType::F32 } else { stage.activations() };
        Ok(Gemm {
            input,
            weight,
            output: stage.output("GEMM", output_type, [rows, self.output_width()], accumulate)?,
            gate: gate.map(|gate| stage.lookup(gate, [rows, self.output_width()], Normal::UNIT)).transpose()?,
        })
    }

    /// `operands` makes the input and the weight of a GEMM with so many rows.
    pub fn build_with(
        &self,
        stage: &mut Stage,
        operands: impl Fn(&mut Stage, usize) -> Result<(Tensor, Weight)>,
    ) -> Result<Linear> {
        let gemm = |&rows: &usize| operands(stage, rows).and_then(|operands| self.gemm(stage, operands));
        let gemms = self.rows.iter().map(gemm).collect::<Result<_>>()?;
        let Epilogue { activation, accumulate, streams_weights, .. } = self.epilogue;
        Ok(Linear { gemms, activation, accumulate, window: None, streams_weights, reads_norm: false })
    }
}

impl Case for LinearCase {
    fn build(&self, stage: &mut Stage) -> Result<Op> {
        self.build_with(stage, |stage, rows| {
            let input = stage.input(stage.activations(), [rows, self.inputs], Normal::UNIT)?;
            Ok((input, stage.weight(self.outputs, self.inputs)?))
        })
        .map(Op::Linear)
    }
}

#[derive(Clone, Debug)]
pub struct ConvolutionCase {
    pub window: Window,
    pub channels: usize,
    pub outputs: usize,
    pub accumulate: bool,
}

impl Case for ConvolutionCase {
    fn build(&self, stage: &mut Stage) -> Result<Op> {
        let &Self { window, channels, outputs, accumulate } = self;
        let [pixels, results] = [window.size, window.output_size()].map(|[height, width]| height * width);
        let make = if window.resample == Resample::Double { Stage::upsampling_weight } else { Stage::weight };
        let mut weight = make(stage, outputs, Window::TAPS * channels)?;
        weight.bias = Some(stage.input(DType::F32, [1, outputs], Normal::UNIT)?);
        let input = stage.input(stage.activations(), [pixels, channels], Normal::UNIT)?;
        let output = stage.output("picture", stage.activations(), [results, outputs], accumulate)?;
        Ok(Op::Linear(Linear {
            accumulate,
            window: Some(window),
            ..Linear::new(&input, &weight, Activation::None, &output)
        }))
    }

    fn rounds_weights(&self) -> bool {
        self.window.resample == Resample::Double
    }
}
