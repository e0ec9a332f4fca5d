//! Launches the GEMVs and GEMMs of `kernels/linear_{stream,mma}.cu`.

use std::rc::Rc;

use anyhow::Result;

use super::launch::{Context, Launch, Lookup, Matrix, optional};
use super::modules::Kernel;
use crate::backend::ops::{self, Fused, Linear, Norm, NormKind, Op, Resample};
use crate::backend::{DType, Tensor};

#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Gemm {
    input: Matrix,
    weight: Matrix,
    output: Matrix,
    scale: Matrix,
    bias: Matrix,
    gate: Lookup,
}

impl From<&ops::Gemm> for Gemm {
    fn from(ops::Gemm { input, weight, output, gate }: &ops::Gemm) -> Self {
        let (scale, bias) = (optional(weight.scale.as_ref()), optional(weight.bias.as_ref()));
        Self {
            input: input.into(),
            weight: (&weight.packed).into(),
            output: output.into(),
            scale,
            bias,
            gate: optional(gate.as_ref()),
        }
    }
}

#[repr(C)]
#[derive(Default)]
struct Window {
    channels: i32,
    height: i32,
    width: i32,
    row_width: i32,
    stride: i32,
    padding: i32,
    doubles: i32,
}

impl Window {
    fn new(window: ops::Window, channels: usize) -> Self {
        let [channels, height, width, row_width] =
            [channels, window.size[0], window.size[1], window.phase_size()[1]].map(|size| size as i32);
        let [stride, padding] = window.stride_and_padding().map(|pixels| pixels as i32);
        Self {
            channels,
            height,
            width,
            row_width,
            stride,
            padding,
            doubles: (window.resample == Resample::Double).into(),
        }
    }
}

#[repr(C)]
pub(super) struct LinearParams {
    gemms: [Gemm; 2],
    outputs: i32,
    inputs: i32,
    activation: i32,
    accumulate: i32,
    f32_output: i32,
    window: Window,
}

impl From<&Linear> for LinearParams {
    fn from(op: &Linear) -> Self {
        let first = &op.gemms[0];
        Self {
            gemms: [0, 1].map(|index| optional(op.gemms.get(index))),
            outputs: first.weight.outputs as i32,
            inputs: (first.weight.inputs / op.phases()) as i32,
            activation: op.activation as i32,
            accumulate: op.accumulate.into(),
            f32_output: (first.output.dtype() == DType::F32).into(),
            window: op.window.map(|window| Window::new(window, first.input.cols())).unwrap_or_default(),
        }
    }
}

#[repr(C)]
struct StreamParams {
    op: LinearParams,
    norm_weights: Matrix,
    next_weights: Matrix,
    epsilon: f32,
    resident_blocks: i32,
}

/// The blocks of `kernels/linear_stream.cu` that an SM holds.
const STREAM_BLOCKS: usize = 2;

/// The weights that an op streams, as rows of bytes.
fn streamed_bytes(op: &Op) -> Option<Tensor> {
    let linear = match op {
        Op::Linear(linear) => linear,
        Op::Fused(pair) if let Fused::NormLinear(_, linear) = &**pair => linear,
        _ => return None,
    };
    linear.streams_weights.then(|| linear.gemms[0].weight.packed.as_bytes())
}

/// Whether the GEMM can apply the norm itself. Its blocks then read the norm's input while others write.
pub(super) fn takes_norm(op: &Linear, norm: &Norm) -> bool {
    let plain = norm.kind == NormKind::Rms && norm.scale.index.is_none() && norm.shift.is_none() && !norm.silu;
    plain && op.streams_weights && op.window.is_none() && op.gemms[0].output.address() != norm.input.address()
}

/// The tiles of this many rows and columns that cover the op's outputs.
pub(super) fn tiles(op: &Linear, [rows, cols]: [usize; 2]) -> usize {
    let row_tiles: usize = op.gemms.iter().map(|gemm| gemm.output.rows().div_ceil(rows)).sum();
    row_tiles * op.gemms[0].weight.outputs.div_ceil(cols)
}

pub(super) fn most_rows(op: &Linear) -> usize {
    op.gemms.iter().map(|gemm| gemm.output.rows()).max().unwrap_or(0)
}

pub(super) fn gemm_mma(_: &Context, kernel: Rc<Kernel>, op: &Linear) -> Result<Launch> {
    let row_tiles = op.gemms.iter().map(|gemm| kernel.row_tiles(gemm.output.rows() / op.phases())).sum();
    let grid = [row_tiles, kernel.col_tiles(op.gemms[0].weight.outputs), op.phases()];
    Launch::new(kernel, grid, LinearParams::from(op))
}

pub(super) fn gemv(context: &Context, kernel: Rc<Kernel>, op: &Linear, norm: Option<&Norm>) -> Result<Launch> {
    let tiles = kernel.row_tiles(most_rows(op)) * kernel.col_tiles(op.gemms[0].weight.outputs);
    let mut params = StreamParams {
        op: op.into(),
        norm_weights: Matrix::default(),
        next_weights: optional(context.later_ops.iter().find_map(streamed_bytes).as_ref()),
        epsilon: 0.0,
        resident_blocks: (STREAM_BLOCKS * context.multiprocessors) as i32,
    };
    if let Some(Norm { input, scale, epsilon, .. }) = norm {
        params.op.gemms[0].input = input.into();
        (params.norm_weights, params.epsilon) = ((&scale.table).into(), *epsilon);
    }
    Launch::new(kernel, [tiles, op.gemms.len(), 1], params)
}
