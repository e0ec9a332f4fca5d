//! What an op has to do at the least, for rooflines. Ragged ops are sized by reading their tables back.

use anyhow::Result;

use super::ops::*;
use super::{Device, Tensor};

pub(super) struct OpCost {
    pub name: &'static str,
    pub shape: String,
    pub flops: f64,
    pub bytes: f64,
}

fn bytes(tensor: &Tensor) -> usize {
    tensor.rows() * tensor.cols() * tensor.dtype().bytes()
}

fn matrix(tensor: &Tensor) -> String {
    format!("{} x {}", tensor.rows(), tensor.cols())
}

fn linear(op: &Linear) -> (String, usize, usize) {
    let Weight { outputs, inputs, .. } = op.gemms[0].weight;
    let rows: Vec<_> = op.gemms.iter().map(|gemm| gemm.output.rows()).collect();
    let moved = |gemm: &Gemm| {
        gemm.weight.packed.dtype().bytes() * outputs * inputs
            + bytes(&gemm.input)
            + bytes(&gemm.output) * (1 + usize::from(op.accumulate))
    };
    let shape = format!("{} x {outputs} x {inputs}", rows.iter().map(usize::to_string).collect::<Vec<_>>().join("+"));
    (shape, 2 * rows.iter().sum::<usize>() * outputs * inputs / op.phases(), op.gemms.iter().map(moved).sum())
}

/// `per_coefficient` and `per_pixel` are bytes; `points` is the size of the transform.
fn spectral(
    spectra: &Spectra,
    workspaces: impl Iterator<Item = Spectrum>,
    points: usize,
    [per_coefficient, per_pixel]: [usize; 2],
) -> (String, usize, usize) {
    let cells = workspaces.map(|spectrum| (spectrum.block_rows * spectrum.block_cols) as usize).sum::<usize>()
        * spectra.channels;
    let moved = cells * (spectra.side.pow(2) * per_coefficient + points.pow(2) * per_pixel);
    (format!("{cells} blocks, side {}", spectra.side), 4 * cells * points.pow(3), moved)
}

/// The larger part, and the bytes that the other adds to it: what passes between them never reaches memory.
fn fused(pair: &Fused, device: &Device) -> Result<OpCost> {
    let (larger, added) = match pair.clone() {
        Fused::NormLinear(norm, linear) => (Op::Linear(linear), bytes(&norm.scale.table)),
        Fused::LinearRotate(linear, rotate) => (Op::Linear(linear), bytes(&rotate.rotations)),
        Fused::RotateAttention(Rotate { qkv, heads, rotations, .. }, attention) => {
            let appended = qkv.slice_cols(heads.query_width()..heads.width());
            (Op::PagedAttention(attention), bytes(&appended) + bytes(&rotations))
        }
    };
    cost(&larger, device).map(|cost| OpCost { bytes: cost.bytes + added as f64, ..cost })
}

pub(super) fn cost(op: &Op, device: &Device) -> Result<OpCost> {
    let element = device.activation_type().bytes();
    let steps = |jobs| Ok::<_, anyhow::Error>(device.read::<StepJob>(jobs)?.into_iter().map(|job| job.spectrum));
    let (name, (shape, flops, bytes)) = match op {
        Op::Linear(op) => (if op.window.is_some() { "convolution" } else { "linear" }, linear(op)),
        Op::Norm(op) => ("norm", (matrix(&op.input), 0, bytes(&op.input) + bytes(&op.output))),
        Op::Quantise(op) => ("quantise", (matrix(&op.input), 0, bytes(&op.input) + bytes(&op.output))),
        Op::Gather(op) => ("gather", (matrix(&op.output), 0, 2 * bytes(&op.output))),
        Op::Rotations(op) => ("rotations", (matrix(&op.output), 0, bytes(&op.output))),
        Op::Argmax(op) => ("argmax", (matrix(&op.logits), 0, bytes(&op.logits))),
        Op::TopK(op) => ("top_k", (matrix(&op.logits), 0, 2 * bytes(&op.logits))),
        Op::Difference(op) => ("difference", (matrix(&op.output), 0, 3 * bytes(&op.output))),
        Op::Levels(op) => ("levels", (matrix(&op.pixels), 0, bytes(&op.pixels) + bytes(&op.output))),
        Op::Rotate(op) => {
            let moved = op.heads.query_width() + op.heads.kv_width() / if op.append.is_some() { 1 } else { 2 };
            ("rotate", (matrix(&op.qkv), 0, 2 * op.qkv.rows() * moved * element + bytes(&op.rotations)))
        }
        Op::Attention(op) => {
            let lengths: Vec<_> = device
                .read::<JointSequence>(&op.sequences)?
                .iter()
                .map(|[one, other]| (one.len + other.len) as usize)
                .collect();
            let (rows, pairs) = (lengths.iter().sum::<usize>(), lengths.iter().map(|len| len * len).sum::<usize>());
            let (shape, width) = (
                format!("{} rows, {} heads of {}", op.qkv.rows(), op.heads.query, op.heads.size),
                op.heads.query_width(),
            );
            let operand = if op.codes.is_some() { 1 } else { element };
            (
                "attention",
                (shape, 4 * pairs * width, rows * width * (2 * operand + element + op.output.dtype().bytes())),
            )
        }
        Op::PagedAttention(op) => {
            let (mut pairs, mut elements) = (0, 0);
            for PagedSequence { queries, context } in device.read(&op.sequences)? {
                let (queries, context) = (queries.len as usize, context as usize);
                pairs += queries * (2 * context + 1 - queries) / 2;
                elements += 2 * queries * op.heads.query_width() + context * op.heads.kv_width();
            }
            let shape = format!("{} rows, {} heads of {}", op.queries.rows(), op.heads.query, op.heads.size);
            ("paged_attention", (shape, 4 * pairs * op.heads.query_width(), elements * element))
        }
        Op::BlockDct(op) => {
            let workspaces = device.read::<PictureJob>(&op.jobs)?.into_iter().map(|job| job.spectrum);
            ("block_dct", spectral(&op.spectra, workspaces, op.spectra.block, [4, 4]))
        }
        Op::BandToTokens(op) => {
            ("band_to_tokens", spectral(&op.spectra, steps(&op.jobs)?, op.spectra.side, [4, 2 * element]))
        }
        Op::EulerStep(op) => ("euler_step", spectral(&op.spectra, steps(&op.jobs)?, op.spectra.side, [8, 8])),
        Op::Fused(pair) => return fused(pair, device),
    };
    Ok(OpCost { name, shape, flops: flops as f64, bytes: bytes as f64 })
}
