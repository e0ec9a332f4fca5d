//! The fused ops that every graph is made of, as plain data. They are the contract of both backends.
//!
//! Tensors hold activations (bf16 on CUDA, f32 on the CPU) unless a field names another type. Shapes are capacities:
//! lengths and indices are read from i32 tables when the op runs, so one program serves every batch that fits it.
//! Rows that no table names may hold anything, NaN included, and never affect the others.
//! An e4m3 tensor holds [quantised rows](super::fp8), and is wider than the shape that its field states, except in
//! [`Fp8Qk`].
//! No op writes a table, a weight or a [`Lookup`] that its own program reads: kernels fetch those ahead of their turn.

mod attention;
mod fused;
mod sampling;
mod spectral;

use super::Tensor;
pub use attention::*;
pub use fused::*;
pub use sampling::*;
pub use spectral::*;

/// A [`Activation::SwiGlu`] weight alternates this many gate rows with as many up rows.
pub const GATED_GROUP: usize = 8;

#[derive(Clone, Debug)]
pub enum Op {
    Linear(Linear),
    Norm(Norm),
    Quantise(Quantise),
    Gather(Gather),
    Rotations(Rotations),
    Rotate(Rotate),
    Attention(Attention),
    PagedAttention(PagedAttention),
    Argmax(Argmax),
    TopK(TopK),
    Difference(Difference),
    Levels(Levels),
    BlockDct(BlockDct),
    BandToTokens(BandToTokens),
    EulerStep(EulerStep),
    Fused(Box<Fused>),
}

/// A vector of f32 for each row of an op: row `r` uses `table[index[r]]`, or `table[0]` without an index.
#[derive(Clone, Debug)]
pub struct Lookup {
    pub table: Tensor,
    /// i32 `[rows, 1]`.
    pub index: Option<Tensor>,
}

impl From<Tensor> for Lookup {
    fn from(table: Tensor) -> Self {
        Self { table, index: None }
    }
}

/// A matrix `[outputs, inputs]` in the layout that its backend prefers.
#[derive(Clone, Debug)]
pub struct Weight {
    pub outputs: usize,
    pub inputs: usize,
    pub packed: Tensor,
    /// Whether its values are e4m3, and not bf16. It then has a scale.
    pub quantised: bool,
    /// f32 `[1, outputs]`, applied before the bias.
    pub scale: Option<Tensor>,
    /// f32 `[1, outputs]`.
    pub bias: Option<Tensor>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Activation {
    #[default]
    None,
    GeluTanh,
    GeluErf,
    Silu,
    /// `silu(gate) * up`, over outputs interleaved by [`GATED_GROUP`]. The result has half as many columns.
    SwiGlu,
}

/// One problem of a [`Linear`].
#[derive(Clone, Debug)]
pub struct Gemm {
    /// `[rows, weight.inputs]`. Quantised exactly if the weight is and is not streamed.
    pub input: Tensor,
    pub weight: Weight,
    /// `[rows, weight.outputs]`, or half as wide after SwiGLU; activations or f32. With a quantised input it is
    /// activations, or quantised after a GELU.
    pub output: Tensor,
    pub gate: Option<Lookup>,
}

/// `output (+)= gate * activation(scale * (input x weight^T) + bias)`, for one or two GEMMs of one weight shape.
#[derive(Clone, Debug)]
pub struct Linear {
    pub gemms: Vec<Gemm>,
    pub activation: Activation,
    pub accumulate: bool,
    /// Makes the one GEMM a convolution.
    pub window: Option<Window>,
    /// Whether it usually has so few rows that reading the weights takes the time. The kernel follows from this and
    /// from the weight's shape, never from the rows, so a row's bits do not depend on its batch.
    pub streams_weights: bool,
    /// Whether its inputs are quantised rows that the op just before it, a [`Norm`], writes. A backend may then have
    /// the norm give all blocks of a row the same scale, and rely on that.
    pub reads_norm: bool,
}

impl Linear {
    pub fn new(input: &Tensor, weight: &Weight, activation: Activation, output: &Tensor) -> Self {
        let gemm = Gemm { input: input.clone(), weight: weight.clone(), output: output.clone(), gate: None };
        Self {
            gemms: vec![gemm],
            activation,
            accumulate: false,
            window: None,
            streams_weights: false,
            reads_norm: false,
        }
    }

    /// See [`Window::phases`].
    pub fn phases(&self) -> usize {
        self.window.map_or(1, Window::phases)
    }
}

/// What a [`Window`] does to the picture's size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resample {
    /// Zero padding all round.
    Same,
    /// A stride of 2, with zero padding on the right and at the bottom.
    Halve,
    /// Each pixel is repeated 2 x 2 times first, and then it is `Same`. Taps that meet copies of one pixel are
    /// added up beforehand, by [`Device::upsampling_weight`](super::Device::upsampling_weight), which leaves 2 x 2.
    Double,
}

/// A 3 x 3 convolution. Input and output rows are pixels in reading order, the input has a multiple of 8 channels,
/// and the weight's inputs are ordered by phase, tap row, tap column and channel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    /// The height and width of the input.
    pub size: [usize; 2],
    pub resample: Resample,
}

impl Window {
    /// As a checkpoint has them.
    pub const TAPS: usize = 9;

    /// The side of a cell of output pixels whose weights all differ.
    fn cell(self) -> usize {
        if self.resample == Resample::Double { 2 } else { 1 }
    }

    /// A phase is one pixel of every cell, and is a GEMM with weights of its own.
    pub fn phases(self) -> usize {
        self.cell().pow(2)
    }

    fn taps_across(self) -> usize {
        if self.resample == Resample::Double { 2 } else { 3 }
    }

    /// Of each phase.
    pub fn taps(self) -> usize {
        self.taps_across().pow(2)
    }

    pub fn stride_and_padding(self) -> [usize; 2] {
        if self.resample == Resample::Halve { [2, 0] } else { [1, 1] }
    }

    /// The height and width of the picture that one phase makes.
    pub fn phase_size(self) -> [usize; 2] {
        self.size.map(|side| side / self.stride_and_padding()[0])
    }

    pub fn output_size(self) -> [usize; 2] {
        self.phase_size().map(|side| side * self.cell())
    }

    /// The input pixel that a phase's pixel at `[y, x]` meets at a tap, unless that is padding.
    #[inline]
    pub fn source(self, phase: usize, [y, x]: [usize; 2], tap: usize) -> Option<usize> {
        let ([stride, padding], [height, width], across) = (self.stride_and_padding(), self.size, self.taps_across());
        let along =
            |at: usize, offset: usize, side| (at * stride + offset).checked_sub(padding).filter(|&at| at < side);
        Some(along(y, tap / across + phase / 2, height)? * width + along(x, tap % across + phase % 2, width)?)
    }

    /// The output pixel that a phase's pixel at `[y, x]` is.
    #[inline]
    pub fn target(self, phase: usize, [y, x]: [usize; 2]) -> usize {
        (y * self.cell() + phase / 2) * self.output_size()[1] + x * self.cell() + phase % 2
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NormKind {
    Layer,
    Rms,
}

/// `output = normalise(input) * scale + shift`, row by row. The width is a multiple of 8.
#[derive(Clone, Debug)]
pub struct Norm {
    pub kind: NormKind,
    pub epsilon: f32,
    pub input: Tensor,
    pub scale: Lookup,
    pub shift: Option<Lookup>,
    /// Whether a SiLU follows.
    pub silu: bool,
    /// Activations, or quantised.
    pub output: Tensor,
}

/// Turns activations into quantised rows, for a producer that cannot write them itself.
#[derive(Clone, Debug)]
pub struct Quantise {
    pub input: Tensor,
    pub output: Tensor,
}

/// `output[r] (+)= sum over taps t of weights[r, t] * source[indices[r, t]]`. A negative index adds nothing.
#[derive(Clone, Debug)]
pub struct Gather {
    /// bf16 or activations. The width is a multiple of 8.
    pub source: Tensor,
    /// i32 `[rows, taps]`.
    pub indices: Tensor,
    /// f32 `[rows, taps]`; ones if absent.
    pub weights: Option<Tensor>,
    pub output: Tensor,
    pub accumulate: bool,
}

/// `output = minuend - subtrahend`. The output may be the minuend, and the width is a multiple of 8.
#[derive(Clone, Debug)]
pub struct Difference {
    pub minuend: Tensor,
    pub subtrahend: Tensor,
    pub output: Tensor,
    /// f32 `[rows, 1]`: the L1 norm of each row of the output, before it is rounded.
    pub norms: Tensor,
}

/// Pixels to 8 bits a colour, so that a quarter as much crosses to the host.
#[derive(Clone, Debug)]
pub struct Levels {
    /// f32 `[pixels, 3]`.
    pub pixels: Tensor,
    /// i32 `[pixels, 1]`: the three levels from the lowest byte up, or -1 if the sum of the colours is not finite.
    pub output: Tensor,
}

impl Levels {
    /// A colour in [-1, 1] in 8 bits.
    #[inline(always)]
    pub fn of(value: f32) -> u8 {
        // Adding 2^23 leaves the nearest integer in the low bits, ties to even, and vectorises where rounding does not.
        ((value.clamp(-1.0, 1.0) + 1.0) * 127.5 + 8_388_608.0).to_bits() as u8
    }
}
