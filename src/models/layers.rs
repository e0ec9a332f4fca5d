//! The small layers that the networks share.

use anyhow::Result;

use super::graph::Graph;
use crate::backend::ops::{Activation, Norm, NormKind, Op, Rotations, Weight};
use crate::backend::{DType, Device, Tensor};
use crate::weights::{Bias, Loader};

/// Per row: a multiply-add is two.
pub fn flops(weight: &Weight) -> f64 {
    2.0 * weight.outputs as f64 * weight.inputs as f64
}

/// Both GEMMs of attention, for `pairs` of a query and a key.
pub fn attention_flops(pairs: usize, query_width: usize) -> f64 {
    4.0 * pairs as f64 * query_width as f64
}

/// A norm with learned weights.
pub struct LearnedNorm {
    kind: NormKind,
    epsilon: f32,
    scale: Tensor,
    shift: Option<Tensor>,
}

impl LearnedNorm {
    pub fn load(loader: &Loader, kind: NormKind, width: usize, epsilon: f32) -> Result<Self> {
        let shift = (kind == NormKind::Layer).then(|| loader.vector("bias", width)).transpose()?;
        Ok(Self { kind, epsilon, scale: loader.vector("weight", width)?, shift })
    }

    pub fn width(&self) -> usize {
        self.scale.cols()
    }

    pub fn record(&self, graph: &mut Graph, input: &Tensor, output: &Tensor) {
        let (scale, shift) = (self.scale.clone().into(), self.shift.clone().map(Into::into));
        let (input, output) = (input.clone(), output.clone());
        graph.push(Op::Norm(Norm { kind: self.kind, epsilon: self.epsilon, input, scale, shift, silu: false, output }));
    }
}

/// Two linears around an activation.
pub struct Mlp {
    pub up: Weight,
    pub activation: Activation,
    pub down: Weight,
}

impl Mlp {
    /// `widths`: of the input, the hidden layer and the output.
    pub fn plain(loader: &Loader, [up, down]: [&str; 2], widths: [usize; 3], activation: Activation) -> Result<Self> {
        let up = loader.linear(up, widths[1], widths[0], Bias::With)?;
        Ok(Self { up, activation, down: loader.linear(down, widths[2], widths[1], Bias::With)? })
    }

    pub fn gated(loader: &Loader, width: usize, hidden: usize, bias: Bias) -> Result<Self> {
        let up = loader.gated(["gate_proj", "up_proj"], hidden, width, bias)?;
        Ok(Self { up, activation: Activation::SwiGlu, down: loader.linear("down_proj", width, hidden, bias)? })
    }

    /// Records the first half, and returns the input of [`Self::down`].
    pub fn expand(&self, graph: &mut Graph, input: &Tensor) -> Result<Tensor> {
        let padded = self.up.outputs / if self.activation == Activation::SwiGlu { 2 } else { 1 };
        let hidden = graph.activations("hidden", input.rows(), padded)?;
        graph.linear(input, &self.up, self.activation, &hidden);
        graph.convert_for(&self.down, &hidden.slice_cols(0..self.down.inputs))
    }

    pub fn flops(&self) -> f64 {
        flops(&self.up) + flops(&self.down)
    }
}

/// `theta^(-2i / dims)`, for each pair of `dims` dimensions.
pub fn rope_rates(dims: usize, theta: f64) -> impl Iterator<Item = f32> + Clone {
    (0..dims / 2).map(move |pair| theta.powf(-2.0 * pair as f64 / dims as f64) as f32)
}

/// How fast each pair of a head turns, and along which of a token's three positions.
pub struct Rope {
    rates: Tensor,
    axes: Tensor,
}

impl Rope {
    pub fn new(device: &Device, pairs: impl Iterator<Item = (f32, i32)>) -> Result<Self> {
        let (rates, axes): (Vec<f32>, Vec<i32>) = pairs.unzip();
        let axes = device.table(&axes)?.reshape(1, rates.len(), rates.len());
        Ok(Self { rates: device.floats(DType::F32, rates.len(), &rates)?, axes })
    }

    /// Records the table that every layer of a pass reads.
    pub fn record(&self, graph: &mut Graph, positions: Tensor) -> Result<Tensor> {
        let output = graph.buffer("rotations", DType::F32, positions.rows(), 2 * self.rates.cols())?;
        let (rates, axes) = (self.rates.clone(), self.axes.clone());
        graph.push(Op::Rotations(Rotations { positions, rates, axes, output: output.clone() }));
        Ok(output)
    }
}
