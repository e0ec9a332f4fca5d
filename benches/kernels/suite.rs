//! The cases that are timed, at the models' shapes.

use specflow::backend::Quantization;
use specflow::backend::fp8::quantised_cols;
use specflow::backend::ops::{Activation, Direction, Heads, NormKind, Pairing, Resample, VAE_HEAD_SIZE, Window};

use crate::benchmark::Benchmark;
use crate::cublaslt::Gemm;
use specflow::backend::cases::attention::{AttentionCase, PagedCase};
use specflow::backend::cases::fp8::{Fp8Case, Inputs};
use specflow::backend::cases::fused::{DecodeCase, NormedCase, RotatedCase};
use specflow::backend::cases::head_codes::Coded;
use specflow::backend::cases::linear::{ConvolutionCase, Epilogue, LinearCase};
use specflow::backend::cases::rope::{RotateCase, RotationsCase, Stored};
use specflow::backend::cases::rowwise::{ArgmaxCase, GatherCase, NormCase};
use specflow::backend::cases::spectral::{SpectralCase, SpectralOp, Workspace};
use specflow::backend::cases::{Case, Vectors};

const QWEN_8B_HEADS: Heads = Heads { query: 32, kv: 8, size: 128 };
const MMDIT_HEADS: Heads = Heads { query: 24, kv: 24, size: 128 };
/// Guidance runs a sequence with the condition and one without.
const BRANCHES: usize = 2;
/// Leaves out nano's GEMMs, whose time is mostly their launch.
const FEWEST_PEER_INPUTS: usize = 1024;

/// Outputs, inputs and epilogue.
type Layer = (usize, usize, Epilogue);

fn timed_and_checked(rows: &[usize], (outputs, inputs, epilogue): Layer) -> [LinearCase; 2] {
    let few = rows.iter().map(|&rows| rows.min(384)).collect();
    [rows.to_vec(), few].map(|rows| LinearCase { rows, outputs, inputs, epilogue })
}

fn in_fp8(linear: LinearCase) -> Fp8Case {
    Fp8Case { linear, inputs: Inputs::Centred }
}

/// Lists benchmarks for a device whose activations have this many bytes.
pub struct Suite {
    pub activation: usize,
}

impl Suite {
    /// Latents of 16 x 128 x 128.
    pub fn spectral(&self, latents: usize) -> Vec<Benchmark> {
        const SIDE: usize = 128;
        const CHANNELS: usize = 16;
        let mut benchmarks = Vec::new();
        for (block, side) in [(8, 2), (8, 4), (8, 8), (4, 4), (16, 16)] {
            let pixels = latents * CHANNELS * SIDE * SIDE;
            let active = pixels / (block * block) * side * side;
            let (dct_flops, band_flops) = (2 * side * (pixels + pixels / block * side), 4 * side * active);
            let ops = [
                ("forward_dct", SpectralOp::Dct(Direction::Forward), dct_flops, 4 * (pixels + active)),
                ("inverse_dct", SpectralOp::Dct(Direction::Inverse), dct_flops, 4 * (pixels + active)),
                ("band_to_tokens", SpectralOp::BandToTokens, band_flops, (4 + 2 * self.activation) * active),
                ("euler_step", SpectralOp::EulerStep, band_flops, 16 * active),
            ];
            let workspace = Workspace { blocks: [SIDE / block; 2], padding: [0; 2], null_branch: true, rescale: false };
            benchmarks.extend(ops.map(|(name, op, flops, bytes)| {
                let case =
                    |count| SpectralCase { op, block, side, channels: CHANNELS, workspaces: vec![workspace; count] };
                Benchmark::new(format!("{name}/block{block}_side{side}"), [latents, 2].map(case), flops, bytes)
            }));
        }
        benchmarks
    }

    fn linear(
        &self,
        quantization: Quantization,
        family: &str,
        rows: &[usize],
        layer @ (outputs, inputs, epilogue): Layer,
    ) -> Benchmark {
        let cases = timed_and_checked(rows, layer);
        let all_rows: usize = rows.iter().sum();
        let output_bytes =
            self.activation * all_rows * cases[0].output_width() * if epilogue.accumulate { 2 } else { 1 };
        let (weights, flops) = (rows.len() * outputs * inputs, 2 * all_rows * outputs * inputs);
        let name = format!("{family}/m{}_n{outputs}_k{inputs}", rows[0]);
        if quantization.has_fp8_layers() {
            let row_bytes = if epilogue.streams_weights { self.activation * inputs } else { quantised_cols(inputs) };
            let cases = cases.map(in_fp8);
            return Benchmark::new(format!("fp8_{name}"), cases, flops, weights + all_rows * row_bytes + output_bytes);
        }
        let bytes = 2 * weights + self.activation * all_rows * inputs + output_bytes;
        let mut benchmark = Benchmark::new(name, cases, flops, bytes);
        benchmark.peer = (inputs >= FEWEST_PEER_INPUTS).then_some(Gemm { rows: all_rows, outputs, inputs });
        benchmark
    }

    fn normed_linear(&self, quantization: Quantization, layer @ (outputs, inputs, epilogue): Layer) -> Benchmark {
        let Benchmark { name, flops, bytes, .. } = self.linear(quantization, "normed_linear", &[1], layer);
        let case = NormedCase { linear: LinearCase { rows: vec![1], outputs, inputs, epilogue }, quantization };
        Benchmark::new(name, [case.clone(), case], flops, bytes + 4 * inputs)
    }

    fn saved_by_codes(&self, rows: usize) -> usize {
        rows * MMDIT_HEADS.rotated_width() * (self.activation - 1)
    }

    fn rotated_linear(&self, quantization: Quantization, rows: [usize; 2], layer: Layer) -> Benchmark {
        fn rotated<C>(linear: C) -> RotatedCase<C> {
            RotatedCase { linear, heads: MMDIT_HEADS, pairing: Pairing::Adjacent, norm: Vectors::Indexed }
        }
        let family = if quantization == Quantization::Fp8Attention { "coded_linear" } else { "rotated_linear" };
        let Benchmark { name, flops, bytes, .. } = self.linear(quantization, family, &rows, layer);
        let (cases, bytes) = (timed_and_checked(&rows, layer), bytes + 4 * MMDIT_HEADS.size * (rows[0] + rows[1]));
        match quantization {
            Quantization::None => Benchmark::new(name, cases.map(rotated), flops, bytes),
            Quantization::Fp8 => Benchmark::new(name, cases.map(in_fp8).map(rotated), flops, bytes),
            Quantization::Fp8Attention => {
                let saved = self.saved_by_codes(rows[0] + rows[1]);
                Benchmark::new(name, cases.map(in_fp8).map(rotated).map(Coded), flops, bytes - saved)
            }
        }
    }

    pub fn linears(&self, quantization: Quantization) -> Vec<Benchmark> {
        let block = |width: usize| {
            [
                (3 * width, width, Epilogue::biased(Activation::None)),
                (width, width, Epilogue::gated_residual()),
                (4 * width, width, Epilogue::biased(Activation::GeluTanh)),
                (width, 4 * width, Epilogue::gated_residual()),
            ]
        };
        let plain = Epilogue { streams_weights: true, ..Epilogue::default() };
        let (residual, gated) =
            (Epilogue { accumulate: true, ..plain }, Epilogue { activation: Activation::SwiGlu, ..plain });
        let decoder = [(6144, 4096, plain), (4096, 4096, residual), (24576, 4096, gated), (4096, 12288, residual)];
        let mmdit = [512, 2048, 8192]
            .map(|rows| block(3072).map(|layer| self.linear(quantization, "linear", &[rows, 512], layer)));
        let nano = [512, 8192]
            .map(|rows| block(128).map(|layer| self.linear(quantization, "nano_linear", &[rows, 16], layer)));
        let decode = decoder.map(|layer| self.linear(quantization, "decode_linear", &[1], layer));
        let normed = [decoder[0], decoder[2]].map(|layer| self.normed_linear(quantization, layer));
        let rotated = [512, 2048, 8192].map(|rows| self.rotated_linear(quantization, [rows, 512], block(3072)[0]));
        mmdit
            .into_iter()
            .flatten()
            .chain(rotated)
            .chain(decode)
            .chain(normed)
            .chain(nano.into_iter().flatten())
            .collect()
    }

    fn attention(&self, family: &str, count: usize, [heads, size]: [usize; 2], spans: [usize; 2]) -> Benchmark {
        self.attention_as(family, count, [heads, size], spans, |case| case)
    }

    fn attention_as<C: Case + 'static>(
        &self,
        family: &str,
        count: usize,
        [heads, size]: [usize; 2],
        [text, image]: [usize; 2],
        wrap: fn(AttentionCase) -> C,
    ) -> Benchmark {
        let case = |heads, spans| AttentionCase { heads, size, sequences: vec![spans; count], score_deviation: 1.0 };
        let (rows, width) = (text + image, heads * size);
        let name = format!("{family}/{heads}x{size}_rows{text}+{image}");
        let cases = [case(heads, [text, image]), case(heads.min(4), [text, image].map(|rows| rows.min(2048)))];
        Benchmark::new(
            name,
            cases.map(wrap),
            count * 4 * rows * rows * width,
            count * 4 * rows * width * self.activation,
        )
    }

    /// The two kernels that `--quantization fp8-attention` adds.
    pub fn head_codes(&self) -> Vec<Benchmark> {
        let qkv = (MMDIT_HEADS.width(), MMDIT_HEADS.query_width(), Epilogue::biased(Activation::None));
        let gemms = [512, 2048, 8192].map(|rows| self.rotated_linear(Quantization::Fp8Attention, [rows, 512], qkv));
        let attentions = [256, 1024, 4096, 8192].map(|image| {
            let mut benchmark = self.attention_as("coded_attention", BRANCHES, [24, 128], [256, image], Coded);
            benchmark.bytes -= self.saved_by_codes(BRANCHES * (256 + image));
            benchmark
        });
        gemms.into_iter().chain(attentions).collect()
    }

    /// `case` gets the queries and the context of each sequence.
    fn paged<C: Case + 'static>(
        &self,
        family: &str,
        [count, queries, context]: [usize; 3],
        case: impl Fn(Vec<[usize; 2]>) -> C,
    ) -> Benchmark {
        let heads = QWEN_8B_HEADS;
        let scores = queries * context - queries * (queries - 1) / 2;
        let elements = 2 * queries * heads.query_width() + context * heads.kv_width();
        let cases = [count, count.min(2)].map(|count| case(vec![[queries, context]; count]));
        let (flops, bytes) = (4 * count * scores * heads.query_width(), count * elements * self.activation);
        Benchmark::new(format!("{family}/{count}x{context}"), cases, flops, bytes)
    }

    pub fn attentions(&self) -> Vec<Benchmark> {
        let mmdit = [256, 1024, 4096, 8192].map(|image| self.attention("attention", BRANCHES, [24, 128], [256, image]));
        let vision = [64, 72, 80].map(|size| self.attention("attention", 2, [16, size], [0, 1024]));
        let nano = [256, 1024, 4096].map(|image| self.attention("nano_attention", BRANCHES, [4, 32], [8, image]));
        let (heads, score_deviation) = (QWEN_8B_HEADS, 1.0);
        let prefill =
            self.paged("paged_prefill", [1, 512, 512], |sequences| PagedCase { heads, sequences, score_deviation });
        let case =
            |texts| DecodeCase { heads, texts, pairing: Pairing::Halves, norm: Some(Vectors::One), score_deviation };
        let decode =
            [("paged_decode", [64, 1, 2048]), ("paged_decode", [1, 1, 512]), ("paged_speculative", [1, 8, 512])]
                .map(|(family, shape)| self.paged(family, shape, case));
        mmdit.into_iter().chain(vision).chain(nano).chain([prefill]).chain(decode).collect()
    }

    /// Decoding a picture of 1024 x 1024.
    pub fn vae(&self) -> Vec<Benchmark> {
        const ROWS: usize = 128 * 128;
        let same = [(96, 1024), (192, 512), (384, 256)].map(|(width, side)| (width, width, side, Resample::Same));
        let doubling = [(192, 512), (384, 256)].map(|(width, side)| (width, width / 2, side, Resample::Double));
        let convolutions = same.into_iter().chain(doubling).map(|(channels, outputs, side, resample)| {
            let window = |side| Window { size: [side; 2], resample };
            let case = |side| ConvolutionCase { window: window(side), channels, outputs, accumulate: false };
            let (pixels, weights) = (window(side).output_size()[0].pow(2), window(side).taps() * channels * outputs);
            let bytes =
                2 * window(side).phases() * weights + (side * side * channels + pixels * outputs) * self.activation;
            let family = if resample == Resample::Double { "vae_upsampling" } else { "vae_convolution" };
            Benchmark::new(
                format!("{family}/{channels}_{side}x{side}"),
                [side, 48].map(case),
                2 * pixels * weights,
                bytes,
            )
        });
        let attention = self.attention("vae_attention", 1, [1, VAE_HEAD_SIZE], [ROWS, 0]);
        let norms = same.map(|(width, _, side, _)| {
            let (kind, scale) = (NormKind::Rms, Vectors::One);
            let case = |rows| NormCase { kind, shape: [rows, width], scale, shift: None, mean: 0.0, silu: true };
            let bytes = 2 * side * side * width * self.activation;
            Benchmark::new(format!("vae_norm/{width}_{side}x{side}"), [side * side, 300].map(case), 0, bytes)
        });
        convolutions.chain(norms).chain([attention]).collect()
    }

    pub fn rowwise(&self) -> Vec<Benchmark> {
        const ROWS: usize = 8704;
        const WIDTH: usize = 3072;
        const VOCABULARY: usize = 151_936;
        fn streaming<C: Case + 'static>(
            name: &str,
            rows: usize,
            row_bytes: usize,
            case: impl Fn(usize) -> C,
        ) -> Benchmark {
            Benchmark::new(format!("{name}_rows{rows}"), [rows, rows.min(300)].map(case), 0, rows * row_bytes)
        }
        let (mmdit, decoder) = (MMDIT_HEADS, QWEN_8B_HEADS);
        let (one, indexed) = (Some(Vectors::One), Some(Vectors::Indexed));
        vec![
            streaming("rotate/in_place", ROWS, 4 * WIDTH * self.activation + 4 * mmdit.size, |rows| RotateCase {
                rows,
                heads: mmdit,
                pairing: Pairing::Adjacent,
                norm: indexed,
                append: None,
            }),
            streaming("rotate/append", 2048, 2 * decoder.width() * self.activation + 4 * decoder.size, |rows| {
                RotateCase { rows, heads: decoder, pairing: Pairing::Halves, norm: one, append: Some(Stored::EveryRow) }
            }),
            streaming("norm/modulated", ROWS, 2 * WIDTH * self.activation, |rows| NormCase {
                kind: NormKind::Layer,
                silu: false,
                shape: [rows, WIDTH],
                scale: Vectors::Indexed,
                shift: indexed,
                mean: 0.0,
            }),
            // The source is much taller than the output, so that few of its rows are read twice.
            streaming("gather/embedding", 1024, 4096 * (2 + self.activation), |rows| GatherCase {
                shape: [rows, 4096],
                source_rows: 8 * rows,
                bf16_source: true,
                taps: 1,
                weighted: false,
                accumulate: false,
            }),
            streaming("rotations/head128", ROWS, 4 * (3 + 128), |rows| RotationsCase {
                rows,
                pairs: 64,
                positions: -64..512,
            }),
            streaming("argmax/vocabulary", 1, 4 * VOCABULARY, |rows| ArgmaxCase { shape: [rows, VOCABULARY] }),
        ]
    }
}
