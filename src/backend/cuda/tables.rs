//! Every op's kernel variants, best first. A new variant is a kernel in `kernels/` and an entry here.

use super::attention::{self, Carveout};
use super::variants::{Candidates, Entry, Family, Launcher, Listing, NO_CARVEOUT, ROW_SCALE, Table, UNFUSED};
use super::{convolution, linear, rowwise, spectral, wgmma};
use crate::backend::ops::*;
use crate::backend::{DType, Tensor};

/// Below this many inputs or outputs, wgmma's set-up costs more than it saves.
const WGMMA_WIDTH: usize = 256;
/// With fewer channels or outputs than this, a convolution's wgmma tile would be mostly padding.
const WGMMA_CHANNELS: usize = 64;
/// Costs that are only ranks. A variant that does not suit an op goes after the one that is good for any.
const SUITS: f64 = 0.0;
const GENERAL: f64 = 1.0;
const UNSUITED: f64 = 2.0;
/// A variant that no one has timed goes last, so it runs only if it is asked for or `tune` finds it faster.
const UNTIMED: f64 = f64::INFINITY;
/// The widest row that a norm can give one scale.
const ROW_SCALE_WIDTH: usize = 3072;

fn rank(suits: bool) -> f64 {
    if suits { SUITS } else { UNSUITED }
}

fn suffix(condition: bool, suffix: &str) -> String {
    if condition { suffix.into() } else { String::new() }
}

fn quantised(output: &Tensor) -> String {
    suffix(output.dtype() == DType::E4m3, "_quantised")
}

fn gemm_problem(op: &Linear) -> (String, usize) {
    let Gemm { weight, output, gate, .. } = &op.gemms[0];
    let traits = [
        suffix(weight.quantised, " e4m3"),
        suffix(op.activation != Activation::None, &format!(" {:?}", op.activation)),
        suffix(op.reads_norm, " after a norm"),
        suffix(gate.is_some(), " gated"),
        suffix(output.dtype() != DType::Bf16, &format!(" to {:?}", output.dtype())),
        op.window.map_or(String::new(), |window| format!(" {:?}", window.resample)),
    ];
    let rows = op.gemms.iter().map(|gemm| gemm.output.rows()).sum();
    (format!("{}x{}{}", weight.outputs, weight.inputs, traits.concat()), rows)
}

/// All tiles of a wave take as long, so what counts is how evenly the last wave fills the card. `efficiency` is the share
/// of the best tile's rate that this one sustains on an H100.
fn waves(op: &Linear, multiprocessors: usize, [cols, cluster]: [usize; 2], efficiency: f64) -> f64 {
    let waves = linear::tiles(op, [wgmma::TILE_ROWS * cluster, cols]).div_ceil(multiprocessors / cluster);
    (waves * cols) as f64 / efficiency
}

const GEMM_WGMMA: Family<Linear> = Family {
    name: "wgmma",
    when: "Hopper, rows of whole 16 bytes, no f32 output; by default from 256 inputs and outputs on",
    instance: |op| wgmma::epilogue(op).map(Into::into),
    is_default: |op| op.gemms[0].weight.inputs.min(op.gemms[0].weight.outputs) >= WGMMA_WIDTH,
    launch: |context, kernel, op| wgmma::gemm_wgmma(context, kernel, op, None),
    variants: &[
        Entry("wgmma_192x2", "linear_wgmma_192x2_{}", |op, sms| waves(op, sms, [192, 2], 1.0)),
        Entry("wgmma_256x2", "linear_wgmma_256x2_{}", |op, sms| waves(op, sms, [256, 2], 0.98)),
        Entry("wgmma_192x1", "linear_wgmma_192x1_{}", |op, sms| waves(op, sms, [192, 1], 0.95)),
        Entry("wgmma_128x1", "linear_wgmma_128x1_{}", |op, sms| waves(op, sms, [128, 1], 0.82)),
        Entry("wgmma_96x2", "linear_wgmma_96x2_{}", |op, sms| waves(op, sms, [96, 2], 0.85)),
    ],
};

const GEMM: Table<Linear> = Table {
    op: "gemm",
    problem: gemm_problem,
    families: &[
        GEMM_WGMMA,
        Family {
            variants: &[
                // The largest tile has few blocks to an SM, which only a long GEMM keeps busy.
                Entry("mma_128x64", "linear_mma_128x64", |op, sms| {
                    rank(op.gemms[0].weight.inputs >= 1024 && linear::tiles(op, [128, 64]) >= sms)
                }),
                Entry("mma_64x64", "linear_mma_64x64", |op, sms| rank(linear::tiles(op, [64, 64]) >= sms)),
                Entry("mma_32x32", "linear_mma_32x32", |_, _| GENERAL),
            ],
            ..always("mma", linear::gemm_mma)
        },
    ],
};

fn takes_row_scales(op: &Linear) -> bool {
    op.reads_norm && op.gemms[0].weight.inputs <= ROW_SCALE_WIDTH
}

const GEMM_FP8: Table<Linear> = Table {
    op: "gemm_fp8",
    problem: gemm_problem,
    families: &[
        Family {
            when: "Hopper",
            is_default: |_| true,
            variants: &[
                Entry("wgmma_192x2", "linear_fp8_wgmma_192x2_{}", |op, sms| waves(op, sms, [192, 2], 1.0)),
                Entry("wgmma_256x2", "linear_fp8_wgmma_256x2_{}", |op, sms| waves(op, sms, [256, 2], 0.98)),
                Entry("wgmma_192x1", "linear_fp8_wgmma_192x1_{}", |op, sms| waves(op, sms, [192, 1], 0.95)),
                Entry("wgmma_128x1", "linear_fp8_wgmma_128x1_{}", |op, sms| waves(op, sms, [128, 1], 0.82)),
                Entry("wgmma_96x2", "linear_fp8_wgmma_96x2_{}", |op, sms| waves(op, sms, [96, 2], 0.85)),
            ],
            ..GEMM_WGMMA
        },
        Family {
            name: ROW_SCALE,
            when: "Hopper, after a norm of up to 3,072; never by default",
            instance: |op| wgmma::epilogue(op).filter(|_| takes_row_scales(op)).map(Into::into),
            is_default: |_| false,
            variants: &[
                Entry("row_scale_128x2", "linear_fp8_wgmma_row_scale_128x2_{}", |_, _| UNTIMED),
                Entry("row_scale_256x2", "linear_fp8_wgmma_row_scale_256x2_{}", |_, _| UNTIMED),
            ],
            ..GEMM_WGMMA
        },
    ],
};

const GEMV: Table<Linear> = Table {
    op: "gemv",
    problem: gemm_problem,
    families: &[Family {
        instance: |op| Some(suffix(op.gemms[0].weight.quantised, "_fp8")),
        variants: &[
            Entry("stream_8", "linear_stream_8{}", |op, _| rank(linear::most_rows(op) <= 8)),
            Entry("stream_16", "linear_stream_16{}", |_, _| GENERAL),
            Entry("stream_8_lines", "linear_stream_8_lines{}", |_, _| UNTIMED),
            Entry("stream_8_sweep", "linear_stream_8_sweep{}", |_, _| UNTIMED),
            Entry("stream_8_next", "linear_stream_8_next{}", |_, _| UNTIMED),
        ],
        ..always("stream", |context, kernel, op| linear::gemv(context, kernel, op, None))
    }],
};

const NORM_STREAM: Family<(Norm, Linear)> = Family {
    when: "a plain RMS norm",
    instance: |(norm, op)| linear::takes_norm(op, norm).then(|| suffix(op.gemms[0].weight.quantised, "_fp8")),
    variants: &[
        Entry("stream_8", "linear_stream_8{}_normed", |(_, op), _| rank(linear::most_rows(op) <= 8)),
        Entry("stream_16", "linear_stream_16{}_normed", |_, _| GENERAL),
        Entry("stream_8_lines", "linear_stream_8_lines{}_normed", |_, _| UNTIMED),
        Entry("stream_8_sweep", "linear_stream_8_sweep{}_normed", |_, _| UNTIMED),
        Entry("stream_8_next", "linear_stream_8_next{}_normed", |_, _| UNTIMED),
    ],
    ..always("stream", |context, kernel, (norm, op)| linear::gemv(context, kernel, op, Some(norm)))
};

const NORM_GEMV: Table<(Norm, Linear)> = Table {
    op: "norm_gemv",
    problem: |(_, op)| gemm_problem(op),
    families: &[
        NORM_STREAM,
        Family {
            name: "squares",
            when: "a plain RMS norm and e4m3 weights; never by default",
            is_default: |_| false,
            variants: &[
                Entry("squares_8", "linear_stream_8_squares{}_normed", |(_, op), _| rank(linear::most_rows(op) <= 8)),
                Entry("squares_16", "linear_stream_16_squares{}_normed", |_, _| GENERAL),
            ],
            ..NORM_STREAM
        },
        Family::UNFUSED,
    ],
};

const QKV_WGMMA: Family<(Linear, Rotate)> = Family {
    when: "Hopper, normed heads of 128 with adjacent pairs and no groups",
    instance: |(op, rotate)| wgmma::takes_rotation(op, rotate).then(|| suffix(rotate.codes.is_some(), "_codes")),
    variants: &[
        Entry("wgmma_192x2", "qkv_wgmma_192x2{}", |(op, _), sms| waves(op, sms, [192, 2], 1.0)),
        Entry("wgmma_192x1", "qkv_wgmma_192x1{}", |(op, _), sms| waves(op, sms, [192, 1], 0.95)),
    ],
    ..always("wgmma", |context, kernel, (op, rotate)| wgmma::gemm_wgmma(context, kernel, op, Some(rotate)))
};

const QKV: Table<(Linear, Rotate)> = Table {
    op: "qkv",
    problem: |(op, rotate)| (format!("{} heads of {}", gemm_problem(op).0, rotate.heads.size), rotate.qkv.rows()),
    families: &[QKV_WGMMA, Family::UNFUSED],
};

const QKV_FP8: Table<(Linear, Rotate)> = Table {
    op: "qkv_fp8",
    families: &[
        Family {
            variants: &[
                Entry("wgmma_192x2", "qkv_fp8_wgmma_192x2{}", |(op, _), sms| waves(op, sms, [192, 2], 1.0)),
                Entry("wgmma_192x1", "qkv_fp8_wgmma_192x1{}", |(op, _), sms| waves(op, sms, [192, 1], 0.95)),
                Entry("wgmma_192x2_prefetch", "qkv_fp8_wgmma_192x2_prefetch{}", |_, _| UNTIMED),
            ],
            ..QKV_WGMMA
        },
        Family {
            name: ROW_SCALE,
            when: "as wgmma, after a norm of up to 3,072; never by default",
            instance: |pair| (QKV_WGMMA.instance)(pair).filter(|_| takes_row_scales(&pair.0)),
            is_default: |_| false,
            variants: &[Entry("row_scale_192x2", "qkv_fp8_wgmma_row_scale_192x2{}", |_, _| UNTIMED)],
            ..QKV_WGMMA
        },
        Family {
            when: "bf16 Q/K",
            instance: |(_, rotate)| rotate.codes.is_none().then(String::new),
            ..Family::UNFUSED
        },
    ],
    ..QKV
};

const CONVOLUTION: Table<(Linear, Window)> = Table {
    op: "convolution",
    problem: |(op, _)| gemm_problem(op),
    families: &[
        Family {
            name: "wgmma",
            when: "Hopper, no stride; by default from 64 channels and outputs on",
            // Halving would need boxes that skip pixels, and only the VAE's encoder does it.
            instance: |(op, window)| {
                let applies = window.resample != Resample::Halve && wgmma::epilogue(op) == Some("plain");
                applies.then(|| suffix((65..=96).contains(&op.gemms[0].input.cols()), "_from_96"))
            },
            is_default: |(op, _)| op.gemms[0].input.cols().min(op.gemms[0].weight.outputs) >= WGMMA_CHANNELS,
            launch: convolution::convolution_wgmma,
            variants: &[
                Entry("wgmma_192", "convolution_wgmma_192{}", |(op, _), _| {
                    op.gemms[0].weight.outputs.next_multiple_of(192) as f64
                }),
                Entry("wgmma_96", "convolution_wgmma_96{}", |(op, _), _| {
                    op.gemms[0].weight.outputs.next_multiple_of(96) as f64
                }),
            ],
        },
        Family {
            variants: &[
                Entry("mma_128x32", "convolution_mma_128x32", |(op, _), _| rank(op.gemms[0].weight.outputs <= 32)),
                Entry("mma_128x64", "convolution_mma_128x64", |_, _| GENERAL),
            ],
            ..always("mma", |context, kernel, (op, _)| linear::gemm_mma(context, kernel, op))
        },
    ],
};

const ATTENTION_WGMMA: Family<Attention> = Family {
    when: "Hopper, heads of 128",
    instance: |op| Some(format!("{}{}", op.heads.size, quantised(&op.output))),
    variants: &[Entry("wgmma", "attention_wgmma_{}", |_, _| GENERAL)],
    ..always("wgmma", attention::attention_wgmma)
};

const ATTENTION: Table<Attention> = Table {
    op: "attention",
    problem: |op| (format!("{}x{}{}", op.heads.query, op.heads.size, quantised(&op.output)), op.qkv.rows()),
    families: &[
        ATTENTION_WGMMA,
        Family {
            when: "a bf16 output",
            instance: ATTENTION_WGMMA.instance,
            variants: &[
                Entry("mma_128", "attention_joint_{}_long", |op, sms| {
                    rank(op.longest.div_ceil(128) * op.heads.query * op.sequences.rows() >= sms)
                }),
                Entry("mma_64", "attention_joint_{}", |_, _| GENERAL),
            ],
            ..always("mma", attention::attention_mma)
        },
    ],
};

const ATTENTION_FP8: Table<Attention> = Table {
    op: "attention_fp8",
    families: &[Family { variants: &[Entry("wgmma", "attention_fp8_wgmma_{}", |_, _| GENERAL)], ..ATTENTION_WGMMA }],
    ..ATTENTION
};

const SPLIT_KV: Family<(Rotate, PagedAttention)> = Family {
    instance: |(_, op)| Some(op.heads.size.to_string()),
    variants: &[
        Entry("split_kv", "attention_decode_{}", |_, _| GENERAL),
        Entry("wide_merge", "attention_decode_{}_wide_merge", |_, _| UNTIMED),
    ],
    ..always("split_kv", |context, kernel, op| attention::decode_attention(context, kernel, op, Carveout::IfSmall))
};

const DECODE_ATTENTION: Table<(Rotate, PagedAttention)> = Table {
    op: "decode_attention",
    problem: |(_, op)| (format!("{}/{}x{}", op.heads.query, op.heads.kv, op.heads.size), op.sequences.rows()),
    families: &[
        SPLIT_KV,
        Family::UNFUSED,
        Family {
            name: "carveout",
            when: "never by default",
            is_default: |_| false,
            launch: |context, kernel, op| attention::decode_attention(context, kernel, op, Carveout::Always),
            variants: &[Entry("carveout", "attention_decode_{}", |_, _| UNTIMED)],
            ..SPLIT_KV
        },
        Family {
            name: NO_CARVEOUT,
            when: "only if asked for",
            is_default: |_| false,
            launch: |context, kernel, op| attention::decode_attention(context, kernel, op, Carveout::Never),
            variants: &[Entry(NO_CARVEOUT, "attention_decode_{}", |_, _| UNTIMED)],
            ..SPLIT_KV
        },
    ],
};

const NORM: Table<Norm> = Table {
    op: "norm",
    problem: |op| (format!("{}{}", op.input.cols(), quantised(&op.output)), op.input.rows()),
    families: &[
        Family {
            when: "the VAE's widths of 96, 192 and 384, in bf16",
            instance: |op| {
                [96, 192, 384]
                    .contains(&op.input.cols())
                    .then(|| format!("{}{}", op.input.cols(), quantised(&op.output)))
            },
            variants: &[Entry("exact", "norm_{}", |_, _| GENERAL)],
            ..always("exact", rowwise::norm)
        },
        Family {
            when: "widths up to 8,192",
            instance: |op| {
                let capacity = [128, 512, 3072, 8192].into_iter().find(|&capacity| capacity >= op.input.cols())?;
                Some(format!("{capacity}{}", quantised(&op.output)))
            },
            variants: &[Entry("padded", "norm_{}", |_, _| GENERAL)],
            ..always("padded", rowwise::norm)
        },
        Family {
            when: "a quantised output of up to 3,072; by default only for the row_scale GEMMs",
            instance: |op| (op.input.cols() <= ROW_SCALE_WIDTH).then(|| quantised(&op.output)),
            is_default: |_| false,
            variants: &[Entry(ROW_SCALE, "norm_3072{}_row_scale", |_, _| UNTIMED)],
            ..always(ROW_SCALE, rowwise::norm)
        },
    ],
};

/// The table of an op that has one variant.
macro_rules! single {
    ($op:literal, $variant:literal, $kernel:literal, $launch:expr $(, $instance:expr)?) => {
        Table {
            op: $op,
            problem: |_| (String::new(), 0),
            families: &[Family {
                $(instance: $instance,)?
                variants: &[Entry($variant, $kernel, |_, _| GENERAL)],
                ..always($variant, $launch)
            }],
        }
    };
}

const PREFILL_ATTENTION: Table<PagedAttention> =
    single!("prefill_attention", "mma", "attention_prefill_{}", attention::prefill_attention, |op| Some(
        op.heads.size.to_string()
    ));
const ROPE: Table<Rotate> = single!("rope", "plain", "rotate_{}", rowwise::rotate, |op| {
    op.codes.is_none().then(|| (op.heads.size / 8).next_power_of_two().to_string())
});
const ROPE_TABLE: Table<Rotations> = single!("rope_table", "plain", "rotations", rowwise::rotations);
const QUANTISE: Table<Quantise> = single!("quantise", "plain", "quantise", rowwise::quantise);
const GATHER: Table<Gather> = single!("gather", "plain", "gather", rowwise::gather);
const ARGMAX: Table<Argmax> = single!("argmax", "plain", "argmax", rowwise::argmax);
const TOP_K: Table<TopK> = single!("top_k", "plain", "top_k", rowwise::top_k);
const DIFFERENCE: Table<Difference> = single!("difference", "plain", "difference", rowwise::difference);
const LEVELS: Table<Levels> = single!("levels", "plain", "levels", rowwise::levels);

/// The table of a spectral op. Only the sizes that fall short of the copy rate have a second kernel.
macro_rules! spectral {
    ($op:ident, $instance:expr) => {
        Table {
            op: stringify!($op),
            problem: |op| {
                let Spectra { side, most_blocks, .. } = op.spectra;
                (format!("{} band {side}", $instance(op)), most_blocks * op.jobs.rows())
            },
            families: &[Family {
                instance: |op| Some($instance(op)),
                variants: &[
                    Entry("plain", concat!(stringify!($op), "_{}"), |_, _| GENERAL),
                    Entry("retiled", concat!(stringify!($op), "_{}_retiled"), |_, _| UNTIMED),
                ],
                ..always("plain", spectral::$op)
            }],
        }
    };
}

const BLOCK_DCT: Table<BlockDct> = spectral!(block_dct, |op: &BlockDct| {
    format!("{}_{}", if op.direction == Direction::Forward { "forward" } else { "inverse" }, op.spectra.block)
});
const BAND_TO_TOKENS: Table<BandToTokens> = spectral!(band_to_tokens, |op: &BandToTokens| op.spectra.side.to_string());
const EULER_STEP: Table<EulerStep> = spectral!(euler_step, |op: &EulerStep| op.spectra.side.to_string());

/// A default family that applies to every op of its table, before its variants are filled in.
const fn always<Op>(name: &'static str, launch: Launcher<Op>) -> Family<Op> {
    Family { name, when: "always", instance: |_| Some(String::new()), is_default: |_| true, launch, variants: &[] }
}

impl<Op> Family<Op> {
    const UNFUSED: Self = Self {
        variants: &[Entry(UNFUSED, "", |_, _| GENERAL)],
        ..always(UNFUSED, |_, _, _| unreachable!("its parts are launched in its place"))
    };
}

pub(super) fn candidates(op: &Op, sms: usize) -> Candidates {
    let is_fp8 = |op: &Linear| op.gemms[0].input.dtype() == DType::E4m3;
    match op {
        Op::Linear(op) if let Some(window) = op.window => CONVOLUTION.candidates(&(op.clone(), window), sms),
        Op::Linear(op) if op.streams_weights => GEMV.candidates(op, sms),
        Op::Linear(op) => if is_fp8(op) { GEMM_FP8 } else { GEMM }.candidates(op, sms),
        Op::Attention(op) => if op.codes.is_some() { ATTENTION_FP8 } else { ATTENTION }.candidates(op, sms),
        Op::PagedAttention(op) => PREFILL_ATTENTION.candidates(op, sms),
        Op::Norm(op) => NORM.candidates(op, sms),
        Op::Rotate(op) => ROPE.candidates(op, sms),
        Op::Rotations(op) => ROPE_TABLE.candidates(op, sms),
        Op::Quantise(op) => QUANTISE.candidates(op, sms),
        Op::Gather(op) => GATHER.candidates(op, sms),
        Op::Argmax(op) => ARGMAX.candidates(op, sms),
        Op::TopK(op) => TOP_K.candidates(op, sms),
        Op::Difference(op) => DIFFERENCE.candidates(op, sms),
        Op::Levels(op) => LEVELS.candidates(op, sms),
        Op::BlockDct(op) => BLOCK_DCT.candidates(op, sms),
        Op::BandToTokens(op) => BAND_TO_TOKENS.candidates(op, sms),
        Op::EulerStep(op) => EULER_STEP.candidates(op, sms),
        Op::Fused(pair) => match (**pair).clone() {
            Fused::NormLinear(norm, op) => NORM_GEMV.candidates(&(norm, op), sms),
            Fused::LinearRotate(op, rotate) => if is_fp8(&op) { QKV_FP8 } else { QKV }.candidates(&(op, rotate), sms),
            Fused::RotateAttention(rotate, op) => DECODE_ATTENTION.candidates(&(rotate, op), sms),
        },
    }
}

pub fn listings() -> Vec<Listing> {
    macro_rules! all {
        ($($table:ident),+) => { [$($table.listings()),+].into_iter().flatten().collect() };
    }
    all!(
        GEMM,
        GEMM_FP8,
        GEMV,
        NORM_GEMV,
        QKV,
        QKV_FP8,
        CONVOLUTION,
        ATTENTION,
        ATTENTION_FP8,
        PREFILL_ATTENTION,
        DECODE_ATTENTION,
        NORM,
        ROPE,
        ROPE_TABLE,
        QUANTISE,
        GATHER,
        ARGMAX,
        TOP_K,
        DIFFERENCE,
        LEVELS,
        BLOCK_DCT,
        BAND_TO_TOKENS,
        EULER_STEP
    )
}
