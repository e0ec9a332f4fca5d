//! Small cases that between them reach every kernel. Each has ragged edges, and wraps its kernel's ring of stages.

use super::attention::{AttentionCase, PagedCase};
use super::fp8::{Fp8Case, Inputs};
use super::fused::{DecodeCase, NormedCase, RotatedCase};
use super::head_codes::Coded;
use super::linear::{ConvolutionCase, Epilogue, LinearCase};
use super::quantised::{QuantiseCase, Quantised};
use super::rope::{RotateCase, RotationsCase, Stored};
use super::rowwise::{ArgmaxCase, DifferenceCase, GatherCase, LevelsCase, NormCase, TopKCase};
use super::spectral::{SpectralCase, SpectralOp, Workspace};
use super::{Case, Vectors};
use crate::backend::ops::*;
use crate::backend::{Device, Quantization};

type Cases = Vec<Box<dyn Case>>;

fn boxed<C: Case + 'static>(cases: impl IntoIterator<Item = C>) -> Cases {
    cases.into_iter().map(|case| Box::new(case) as _).collect()
}

/// Those in FP8 are left out if the device cannot run it.
pub fn representative(device: &Device) -> Cases {
    let fp8 = device.with_quantization(Quantization::Fp8).map_or_else(|_| Vec::new(), |_| in_fp8());
    [in_bf16(), spectral(), fp8].into_iter().flatten().collect()
}

fn linear(rows: &[usize], [outputs, inputs]: [usize; 2], epilogue: Epilogue) -> LinearCase {
    LinearCase { rows: rows.to_vec(), outputs, inputs, epilogue }
}

fn gemms() -> [LinearCase; 4] {
    let epilogues = [Activation::None, Activation::GeluTanh, Activation::SwiGlu].map(Epilogue::biased);
    let [plain, gelu, swiglu] = epilogues;
    [plain, gelu, swiglu, Epilogue::gated_residual()].map(|epilogue| linear(&[140, 17], [272, 400], epilogue))
}

fn gemv() -> LinearCase {
    linear(&[11], [48, 2320], Epilogue { streams_weights: true, ..Epilogue::biased(Activation::None) })
}

fn qkv<C>(wrap: impl Fn(LinearCase) -> C) -> RotatedCase<C> {
    let heads = Heads { query: 1, kv: 1, size: Fp8Qk::GPU_HEAD_SIZE };
    let linear = wrap(linear(&[140, 17], [heads.width(), 400], Epilogue::biased(Activation::None)));
    RotatedCase { linear, heads, pairing: Pairing::Adjacent, norm: Vectors::Indexed }
}

fn attention(size: usize) -> AttentionCase {
    AttentionCase { heads: 1, size, sequences: vec![[7, 290], [0, 0], [20, 1]], score_deviation: 4.0 }
}

fn norm(width: usize) -> NormCase {
    let (kind, scale, shift) = (NormKind::Layer, Vectors::Indexed, Some(Vectors::Indexed));
    NormCase { kind, shape: [37, width], scale, shift, mean: 0.5, silu: false }
}

const PADDED_NORM_WIDTHS: [usize; 4] = [112, 400, 1168, 5120];

fn in_bf16() -> Cases {
    let heads = HEAD_SIZES.map(|size| Heads { query: 4, kv: 2, size });
    let (pairing, one) = (Pairing::Halves, Some(Vectors::One));
    let convolution = |(resample, channels, accumulate)| ConvolutionCase {
        window: Window { size: [7, 34], resample },
        channels,
        outputs: 104,
        accumulate,
    };
    let decode =
        |heads| DecodeCase { heads, texts: vec![[1, 1040], [0, 0], [3, 34]], pairing, norm: one, score_deviation: 1.0 };
    let gather =
        GatherCase { shape: [37, 136], source_rows: 19, bf16_source: true, taps: 2, weighted: true, accumulate: true };
    let groups = [
        boxed(gemms()),
        boxed([gemv()]),
        boxed([NormedCase { linear: gemv(), quantization: Quantization::None }]),
        boxed([qkv(|linear| linear)]),
        boxed(
            [(Resample::Same, 72, true), (Resample::Double, 104, false), (Resample::Halve, 72, false)].map(convolution),
        ),
        boxed(HEAD_SIZES.into_iter().chain([VAE_HEAD_SIZE]).map(attention)),
        boxed(heads.map(|heads| PagedCase { heads, sequences: vec![[70, 270], [0, 0], [1, 9]], score_deviation: 4.0 })),
        boxed(heads.map(decode)),
        boxed(heads.map(|heads| RotateCase { rows: 9, heads, pairing, norm: one, append: Some(Stored::SomeRows) })),
        boxed([96, 192, 384].into_iter().chain(PADDED_NORM_WIDTHS).map(norm)),
        boxed([RotationsCase { rows: 37, pairs: 16, positions: -64..4096 }]),
        boxed([gather]),
        boxed([LevelsCase { pixels: 300 }]),
        boxed([ArgmaxCase { shape: [11, 5003] }]),
        boxed([TopKCase { shape: [5, 5003], count: 9 }]),
        boxed([DifferenceCase { shape: [37, 392], in_place: true }]),
    ];
    groups.into_iter().flatten().collect()
}

fn spectral() -> Cases {
    let case = |op, block, side| {
        let workspace = |blocks, padding, rescale| Workspace { blocks, padding, null_branch: true, rescale };
        let workspaces = vec![workspace([2, 6], [1, 1], true), workspace([2, 2], [0, 0], false)];
        SpectralCase { op, block, side, channels: 3, workspaces }
    };
    let directions = [Direction::Forward, Direction::Inverse].map(SpectralOp::Dct);
    let transforms = BLOCK_SIDES.into_iter().flat_map(|block| directions.map(|op| case(op, block, block)));
    let steps =
        (1..=16).flat_map(|side| [SpectralOp::BandToTokens, SpectralOp::EulerStep].map(|op| case(op, 16, side)));
    boxed(transforms.chain(steps))
}

fn in_fp8() -> Cases {
    let fp8 = |linear| Fp8Case { linear, inputs: Inputs::Centred };
    let row_scaled = |linear| Fp8Case { linear, inputs: Inputs::RowScaled };
    let attention = AttentionCase { score_deviation: 2.0, ..attention(Fp8Qk::GPU_HEAD_SIZE) };
    let groups = [
        boxed(gemms().into_iter().chain([gemv()]).map(fp8)),
        boxed([row_scaled(linear(&[140], [144, 400], Epilogue::default()))]),
        boxed([Quantised(fp8(linear(&[270], [272, 400], Epilogue::biased(Activation::GeluTanh))))]),
        boxed([Quantised(row_scaled(linear(&[270], [272, 400], Epilogue::biased(Activation::GeluTanh))))]),
        boxed([NormedCase { linear: gemv(), quantization: Quantization::Fp8 }]),
        boxed([qkv(fp8), qkv(row_scaled)]),
        boxed([Quantised(Coded(qkv(row_scaled)))]),
        boxed([Quantised(attention.clone())]),
        boxed([Coded(attention.clone())]),
        boxed([Quantised(Coded(attention))]),
        boxed(PADDED_NORM_WIDTHS.map(norm).map(Quantised)),
        boxed([QuantiseCase { shape: [37, 1168] }]),
    ];
    groups.into_iter().flatten().collect()
}
