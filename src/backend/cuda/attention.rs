//! Launches `kernels/attention_*.cu`.

use std::f32::consts::LOG2_E;
use std::rc::Rc;

use anyhow::Result;

use super::launch::{Context, Launch, Matrix, QuantisedRows};
use super::memory::Allocation;
use super::modules::Kernel;
use super::rowwise::RotateParams;
use super::tensor_map::TensorMap;
use crate::backend::ops::{Attention, Heads, PagedAttention, Rotate};
use crate::backend::{Memory, Tensor};

const WGMMA_HEAD_SIZE: usize = 128;
/// The rows of one warp's store box.
const STORE_ROWS: u32 = 16;
/// An SM overlaps two kernels only if they divide its memory alike between L1 and shared memory. Half suits decoding.
const DECODE_CARVEOUT: u32 = 50;
/// That leaves room for one block of decode attention to an SM, which a larger batch than this would pay for.
const CARVEOUT_WAVES: usize = 2;

#[repr(C)]
#[derive(Default)]
struct AttentionParams {
    queries: Matrix,
    keys: Matrix,
    values: Matrix,
    output: Matrix,
    sequences: Matrix,
    block_tables: Matrix,
    partials: u64,
    arrivals: u64,
    group: i32,
    scale: f32,
}

impl AttentionParams {
    /// `kv` has the key heads, then the value heads.
    fn new(heads: Heads, queries: &Tensor, kv: &Tensor, output: &Tensor, sequences: &Tensor) -> Self {
        Self {
            queries: queries.into(),
            keys: kv.into(),
            values: (&kv.slice_cols(heads.kv_width() / 2..heads.kv_width())).into(),
            output: output.into(),
            sequences: sequences.into(),
            group: (heads.query / heads.kv) as i32,
            scale: scale(heads),
            ..Self::default()
        }
    }

    fn paged(op: &PagedAttention) -> Self {
        let block_tables = (&op.block_tables).into();
        Self { block_tables, ..Self::new(op.heads, &op.queries, &op.cache, &op.output, &op.sequences) }
    }
}

#[repr(C)]
struct DecodeParams {
    attention: AttentionParams,
    rotate: RotateParams,
}

#[repr(C)]
struct WgmmaParams {
    qkv: TensorMap,
    output: TensorMap,
    sequences: Matrix,
    heads: i32,
    scale: f32,
    quantised: QuantisedRows,
    codes: TensorMap,
}

/// The kernels take powers of two.
fn scale(heads: Heads) -> f32 {
    LOG2_E / (heads.size as f32).sqrt()
}

/// When a decoding pass asks for [`DECODE_CARVEOUT`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Carveout {
    IfSmall,
    Always,
    Never,
}

pub(super) fn attention_mma(_: &Context, kernel: Rc<Kernel>, op: &Attention) -> Result<Launch> {
    let Attention { qkv, heads, sequences, longest, output, .. } = op;
    let grid = [kernel.row_tiles(*longest), kernel.col_tiles(heads.query_width()), sequences.rows()];
    let kv = qkv.slice_cols(heads.query_width()..heads.width());
    Launch::new(kernel, grid, AttentionParams::new(*heads, qkv, &kv, output, sequences))
}

pub(super) fn attention_wgmma(context: &Context, kernel: Rc<Kernel>, op: &Attention) -> Result<Launch> {
    let (geometry, codes) = (kernel.geometry, op.codes.as_ref());
    let codes_map = codes.map(|codes| TensorMap::ragged(&codes.codes, [geometry.tile_rows, WGMMA_HEAD_SIZE as u32]));
    let store_cols = geometry.store_cols * (op.qkv.dtype().bytes() / op.output.dtype().bytes()) as u32;
    let params = WgmmaParams {
        qkv: TensorMap::ragged(&op.qkv, [geometry.tile_rows, geometry.store_cols])?,
        output: TensorMap::ragged(&op.output, [STORE_ROWS, store_cols])?,
        sequences: (&op.sequences).into(),
        heads: op.heads.query as i32,
        scale: scale(op.heads) * codes.map_or(1.0, |codes| codes.scales.iter().product()),
        quantised: QuantisedRows { codes: (&op.output).into(), width: op.heads.query_width() as i32 },
        codes: codes_map.transpose()?.unwrap_or_default(),
    };
    let cluster = geometry.cluster as usize;
    Launch::new(kernel, [context.multiprocessors / cluster * cluster, 1, 1], params)
}

pub(super) fn prefill_attention(_: &Context, kernel: Rc<Kernel>, op: &PagedAttention) -> Result<Launch> {
    let grid = [kernel.row_tiles(op.most_queries), op.heads.query, op.sequences.rows()];
    Launch::new(kernel, grid, AttentionParams::paged(op))
}

pub(super) fn decode_attention(
    context: &Context,
    kernel: Rc<Kernel>,
    (rotate, op): &(Rotate, PagedAttention),
    carveout: Carveout,
) -> Result<Launch> {
    let PagedAttention { heads, sequences, block_tables, .. } = op;
    // This kernel's tile is the pages of a split by the floats of a partial result.
    let grid @ [splits, ..] = [kernel.row_tiles(block_tables.cols()), heads.kv, sequences.rows()];
    let words =
        [sequences.rows() * heads.kv, sequences.rows() * heads.query * splits * kernel.geometry.tile_cols as usize];
    let (held, scratch) = context.split_scratch.take();
    let memory = match scratch.upgrade() {
        Some(memory) if held == words => memory,
        _ => Rc::new(Allocation::zeroed(context.stream, 4 * (words[0] + words[1]).max(1))?),
    };
    context.split_scratch.replace((words, Rc::downgrade(&memory)));
    let (arrivals, partials) = (memory.address(), memory.address() + 4 * words[0] as u64);
    let attention = AttentionParams { arrivals, partials, ..AttentionParams::paged(op) };
    let mut launch = Launch::new(kernel, grid, DecodeParams { attention, rotate: rotate.into() })?;
    launch.scratch = Some(memory);
    let is_small = grid.iter().product::<usize>() <= CARVEOUT_WAVES * context.multiprocessors;
    let is_wanted = carveout == Carveout::Always || carveout == Carveout::IfSmall && is_small;
    launch.carveout = (is_wanted && context.card.has_launch_carveout()).then_some(DECODE_CARVEOUT);
    Ok(launch)
}
