//! Launches the kernels that work row by row: `kernels/{norm,quantise,gather,difference,rope,argmax,top_k,levels}.cu`.

use std::rc::Rc;

use anyhow::Result;

use super::launch::{Context, Launch, Lookup, Matrix, QuantisedRows, optional};
use super::modules::Kernel;
use crate::backend::ops::{
    Argmax, Difference, Gather, Levels, Norm, NormKind, Pairing, Quantise, Rotate, Rotations, TopK,
};

#[repr(C)]
struct NormParams {
    input: Matrix,
    output: Matrix,
    scale: Lookup,
    shift: Lookup,
    width: i32,
    centred: i32,
    silu: i32,
    epsilon: f32,
}

#[repr(C)]
struct QuantiseParams {
    input: Matrix,
    output: QuantisedRows,
}

#[repr(C)]
struct GatherParams {
    source: Matrix,
    indices: Matrix,
    weights: Matrix,
    output: Matrix,
    width: i32,
    taps: i32,
    accumulate: i32,
}

#[repr(C)]
struct RotationsParams {
    positions: Matrix,
    axes: Matrix,
    rates: Matrix,
    output: Matrix,
    pairs: i32,
}

#[repr(C)]
#[derive(Default)]
pub(super) struct RotateParams {
    qkv: Matrix,
    cache: Matrix,
    slots: Matrix,
    rotations: Matrix,
    norm: Lookup,
    query_heads: i32,
    kv_heads: i32,
    size: i32,
    adjacent: i32,
    epsilon: f32,
}

impl From<&Rotate> for RotateParams {
    fn from(op: &Rotate) -> Self {
        let (append, norm) = (op.append.as_ref(), op.norm.as_ref());
        Self {
            qkv: (&op.qkv).into(),
            cache: optional(append.map(|append| &append.cache)),
            slots: optional(append.map(|append| &append.slots)),
            rotations: (&op.rotations).into(),
            norm: optional(norm.map(|norm| &norm.weights)),
            query_heads: op.heads.query as i32,
            kv_heads: op.heads.kv as i32,
            size: op.heads.size as i32,
            adjacent: (op.pairing == Pairing::Adjacent).into(),
            epsilon: norm.map_or(0.0, |norm| norm.epsilon),
        }
    }
}

#[repr(C)]
struct ArgmaxParams {
    logits: Matrix,
    output: Matrix,
    width: i32,
}

#[repr(C)]
struct TopKParams {
    logits: Matrix,
    jobs: u64,
    penalties: u64,
    masks: Matrix,
    scores: Matrix,
    best_tokens: Matrix,
    best_scores: Matrix,
    totals: Matrix,
    width: i32,
}

#[repr(C)]
struct LevelsParams {
    pixels: Matrix,
    output: Matrix,
}

#[repr(C)]
struct DifferenceParams {
    minuend: Matrix,
    subtrahend: Matrix,
    output: Matrix,
    norms: Matrix,
    width: i32,
}

pub(super) fn top_k(_: &Context, kernel: Rc<Kernel>, op: &TopK) -> Result<Launch> {
    let params = TopKParams {
        logits: (&op.logits).into(),
        jobs: op.jobs.address(),
        penalties: op.penalties.address(),
        masks: (&op.masks).into(),
        scores: (&op.scores).into(),
        best_tokens: (&op.best_tokens).into(),
        best_scores: (&op.best_scores).into(),
        totals: (&op.totals).into(),
        width: op.logits.cols() as i32,
    };
    Launch::new(kernel, [op.logits.rows(), 1, 1], params)
}

pub(super) fn difference(_: &Context, kernel: Rc<Kernel>, op: &Difference) -> Result<Launch> {
    let [minuend, subtrahend, output, norms] = [&op.minuend, &op.subtrahend, &op.output, &op.norms].map(Matrix::from);
    let (grid, width) = ([kernel.row_tiles(op.output.rows()), 1, 1], op.output.cols() as i32);
    Launch::new(kernel, grid, DifferenceParams { minuend, subtrahend, output, norms, width })
}

pub(super) fn norm(_: &Context, kernel: Rc<Kernel>, op: &Norm) -> Result<Launch> {
    let params = NormParams {
        input: (&op.input).into(),
        output: (&op.output).into(),
        scale: (&op.scale).into(),
        shift: optional(op.shift.as_ref()),
        width: op.input.cols() as i32,
        centred: (op.kind == NormKind::Layer).into(),
        silu: op.silu.into(),
        epsilon: op.epsilon,
    };
    let grid = [kernel.row_tiles(op.input.rows()), 1, 1];
    Launch::new(kernel, grid, params)
}

pub(super) fn quantise(_: &Context, kernel: Rc<Kernel>, Quantise { input, output }: &Quantise) -> Result<Launch> {
    let output = QuantisedRows { codes: output.into(), width: input.cols() as i32 };
    let grid = [input.rows(), kernel.col_tiles(input.cols()), 1];
    Launch::new(kernel, grid, QuantiseParams { input: input.into(), output })
}

pub(super) fn gather(_: &Context, kernel: Rc<Kernel>, op: &Gather) -> Result<Launch> {
    let params = GatherParams {
        source: (&op.source).into(),
        indices: (&op.indices).into(),
        weights: optional(op.weights.as_ref()),
        output: (&op.output).into(),
        width: op.output.cols() as i32,
        taps: op.indices.cols() as i32,
        accumulate: op.accumulate.into(),
    };
    let grid = [kernel.col_tiles(op.output.rows() * op.output.cols()), 1, 1];
    Launch::new(kernel, grid, params)
}

pub(super) fn rotations(_: &Context, kernel: Rc<Kernel>, op: &Rotations) -> Result<Launch> {
    let pairs = op.rates.cols();
    let [positions, axes, rates, output] = [&op.positions, &op.axes, &op.rates, &op.output].map(Matrix::from);
    let grid = [(op.output.rows() * pairs).div_ceil(kernel.geometry.threads as usize), 1, 1];
    Launch::new(kernel, grid, RotationsParams { positions, axes, rates, output, pairs: pairs as i32 })
}

pub(super) fn rotate(_: &Context, kernel: Rc<Kernel>, op: &Rotate) -> Result<Launch> {
    let heads = op.heads;
    // Values need a visit only to be moved.
    let visited = heads.query + heads.kv * if op.append.is_some() { 2 } else { 1 };
    let grid = [kernel.row_tiles(op.qkv.rows() * kernel.col_tiles(visited)), 1, 1];
    Launch::new(kernel, grid, RotateParams::from(op))
}

pub(super) fn argmax(_: &Context, kernel: Rc<Kernel>, op: &Argmax) -> Result<Launch> {
    let params =
        ArgmaxParams { logits: (&op.logits).into(), output: (&op.output).into(), width: op.logits.cols() as i32 };
    Launch::new(kernel, [op.logits.rows(), 1, 1], params)
}

pub(super) fn levels(_: &Context, kernel: Rc<Kernel>, op: &Levels) -> Result<Launch> {
    let grid = [kernel.row_tiles(op.output.rows()), 1, 1];
    Launch::new(kernel, grid, LevelsParams { pixels: (&op.pixels).into(), output: (&op.output).into() })
}
