//! The vision towers of Qwen3-VL and Qwen2.5-VL.
//!
//! `x` is `[patches, hidden_size]`: picture after picture, window after window, with each token's patches together.

use anyhow::Result;
use bytemuck::{Pod, Zeroable, cast_slice};
use image::RgbImage;

use super::config::{Family, VisionConfig};
use super::graph::{Graph, Passes, capacity, columns};
use super::layers::{LearnedNorm, Mlp, Rope, attention_flops, flops, rope_rates};
use super::patches::Preprocessor;
use crate::backend::ops::*;
use crate::backend::{Device, Tensor};
use crate::weights::{Bias, Loader};

const EPSILON: f32 = 1e-6;
const ROPE_THETA: f64 = 1e4;

#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
struct PatchEntry {
    position: [i32; 3],
    /// The four learned positions around the patch, and their bilinear weights.
    corners: [i32; 4],
    weights: [f32; 4],
}

#[derive(Clone, Hash, PartialEq, Eq)]
struct Shape {
    tokens: usize,
    pictures: usize,
    windows: usize,
    most_tokens: usize,
}

struct Ports {
    patches: Tensor,
    features: Tensor,
}

struct Block {
    attention_norm: LearnedNorm,
    qkv: Weight,
    out: Weight,
    mlp_norm: LearnedNorm,
    mlp: Mlp,
}

impl Block {
    fn load(loader: &Loader, config: &VisionConfig, family: Family) -> Result<Self> {
        let (width, hidden, mlp) = (config.hidden_size, config.intermediate_size, loader.at("mlp"));
        let (norm, mlp) = if family == Family::Qwen3Vl {
            (
                NormKind::Layer,
                Mlp::plain(&mlp, ["linear_fc1", "linear_fc2"], [width, hidden, width], Activation::GeluTanh)?,
            )
        } else {
            (NormKind::Rms, Mlp::gated(&mlp, width, hidden, Bias::With)?)
        };
        Ok(Self {
            attention_norm: LearnedNorm::load(&loader.at("norm1"), norm, width, EPSILON)?,
            qkv: loader.linear("attn.qkv", 3 * width, width, Bias::With)?,
            out: loader.linear("attn.proj", width, width, Bias::With)?,
            mlp_norm: LearnedNorm::load(&loader.at("norm2"), norm, width, EPSILON)?,
            mlp,
        })
    }
}

/// Joins the patches of each token and brings them to the decoder's width.
struct Merger {
    norm: LearnedNorm,
    mlp: Mlp,
}

impl Merger {
    fn load(loader: &Loader, config: &VisionConfig, family: Family, norm_width: usize) -> Result<Self> {
        let joined = config.hidden_size * config.spatial_merge_size.pow(2);
        let (norm, kind, linears) = match family {
            Family::Qwen3Vl => ("norm", NormKind::Layer, ["linear_fc1", "linear_fc2"]),
            _ => ("ln_q", NormKind::Rms, ["mlp.0", "mlp.2"]),
        };
        let mlp = Mlp::plain(loader, linears, [joined, joined, config.out_hidden_size], Activation::GeluErf)?;
        Ok(Self { norm: LearnedNorm::load(&loader.at(norm), kind, norm_width, EPSILON)?, mlp })
    }

    fn record(&self, graph: &mut Graph, x: &Tensor, normed: &Tensor, output: &Tensor) -> Result<()> {
        let as_rows_of = |tensor: &Tensor, width| tensor.reshape(tensor.extent() / width, width, width);
        self.norm.record(graph, &as_rows_of(x, self.norm.width()), &as_rows_of(normed, self.norm.width()));
        let hidden = self.mlp.expand(graph, &as_rows_of(normed, self.mlp.up.inputs))?;
        graph.linear(&hidden, &self.mlp.down, Activation::None, output);
        Ok(())
    }
}

/// A still picture fills every frame of the patch convolution, so each frame's slice is a linear of the same input.
/// Summing the slices would round them a second time.
fn load_patch_slices(loader: &Loader, config: &VisionConfig, bias: Bias) -> Result<Vec<Weight>> {
    let (width, frames, side) = (config.hidden_size, config.temporal_patch_size, config.patch_size);
    let bytes = loader.weight_bytes("proj", &[width, 3, frames, side, side])?;
    let mut bias = loader.bias("proj", width, bias)?;
    let slice = |frame| bytes.chunks(2 * side * side).skip(frame).step_by(frames).collect::<Vec<_>>().concat();
    (0..frames).map(|frame| loader.assemble(&slice(frame), width, 3 * side * side, bias.take().as_deref())).collect()
}

struct Network {
    config: VisionConfig,
    patch_slices: Vec<Weight>,
    learned_positions: Option<Tensor>,
    rope: Rope,
    blocks: Vec<Block>,
    merger: Merger,
    deepstack: Vec<Merger>,
}

impl Network {
    fn is_windowed(&self, block: usize) -> bool {
        self.config.window_size.is_some() && !self.config.fullatt_block_indexes.contains(&block)
    }

    fn record(&self, graph: &mut Graph, shape: &Shape) -> Result<Ports> {
        let config = &self.config;
        let (heads, width, out_width) = (config.heads(), config.hidden_size, config.out_hidden_size);
        let per_token = config.spatial_merge_size.pow(2);
        let count = shape.tokens * per_token;
        let [rows, pictures, windows] = graph.tables([
            (count, columns::<PatchEntry>()),
            (shape.pictures, columns::<JointSequence>()),
            (shape.windows, columns::<JointSequence>()),
        ])?;
        let patches = graph.activations("patches", count, self.patch_slices[0].inputs)?;
        let x = graph.activations("x", count, width)?;
        let normed = graph.activations("normed", count, width)?;
        let qkv = graph.activations("qkv", count, heads.width())?;
        let features = graph.activations("features", shape.tokens, (1 + self.deepstack.len()) * out_width)?;
        let level = |level: usize| features.slice_cols(level * out_width..(level + 1) * out_width);

        graph.label("vision.input", None);
        let rotations = self.rope.record(graph, rows.slice_cols(0..3))?;
        graph.linear(&patches, &self.patch_slices[0], Activation::None, &x);
        self.patch_slices[1..].iter().for_each(|slice| graph.add_linear(&patches, slice, &x));
        if let Some(source) = self.learned_positions.clone() {
            let (indices, weights) = (rows.slice_cols(3..7), Some(rows.slice_cols(7..11).bits_as_f32()));
            graph.push(Op::Gather(Gather { source, indices, weights, output: x.clone(), accumulate: true }));
        }
        for (index, block) in self.blocks.iter().enumerate() {
            graph.label("vision.blocks", Some(index));
            let (sequences, longest) = match config.window_size.filter(|_| self.is_windowed(index)) {
                Some(window) => (windows.clone(), (window / config.patch_size).pow(2)),
                None => (pictures.clone(), shape.most_tokens * per_token),
            };
            block.attention_norm.record(graph, &x, &normed);
            graph.linear(&normed, &block.qkv, Activation::None, &qkv);
            let (pairing, rotations) = (Pairing::Halves, rotations.clone());
            graph.push(Op::Rotate(Rotate {
                qkv: qkv.clone(),
                heads,
                norm: None,
                pairing,
                rotations,
                append: None,
                codes: None,
            }));
            graph.push(Op::Attention(Attention {
                qkv: qkv.clone(),
                codes: None,
                heads,
                sequences,
                longest,
                output: normed.clone(),
            }));
            graph.add_linear(&normed, &block.out, &x);
            block.mlp_norm.record(graph, &x, &normed);
            let hidden = block.mlp.expand(graph, &normed)?;
            graph.add_linear(&hidden, &block.mlp.down, &x);
            if let Some(depth) = config.deepstack_visual_indexes.iter().position(|&tapped| tapped == index) {
                self.deepstack[depth].record(graph, &x, &normed, &level(1 + depth))?;
            }
        }
        graph.label("vision.merger", None);
        self.merger.record(graph, &x, &normed, &level(0))?;
        Ok(Ports { patches, features })
    }

    /// The tokens of each attention window, as `[row, column]`. Without windows a picture is one.
    fn windows(&self, [rows, cols]: [usize; 2]) -> Vec<Vec<[usize; 2]>> {
        let side = self.config.window_size.map_or(rows.max(cols), |pixels| pixels / self.config.token_side());
        let window = |top: usize, left: usize| {
            (top..rows.min(top + side))
                .flat_map(|row| (left..cols.min(left + side)).map(move |col| [row, col]))
                .collect()
        };
        (0..rows).step_by(side).flat_map(|top| (0..cols).step_by(side).map(move |left| window(top, left))).collect()
    }

    /// `patch` and `patches` are a position and a size. The learned table is stretched with its corners aligned.
    fn row(&self, patch: [usize; 2], patches: [usize; 2]) -> PatchEntry {
        let side = self.config.num_position_embeddings.map_or(1, usize::isqrt);
        let [ys, xs] = [0, 1].map(|axis| {
            let at = (patch[axis] * (side - 1)) as f32 / (patches[axis] - 1).max(1) as f32;
            [(at as usize, 1.0 - at.fract()), ((at as usize + 1).min(side - 1), at.fract())]
        });
        PatchEntry {
            position: [0, patch[0] as i32, patch[1] as i32],
            corners: std::array::from_fn(|corner| (ys[corner / 2].0 * side + xs[corner % 2].0) as i32),
            weights: std::array::from_fn(|corner| ys[corner / 2].1 * xs[corner % 2].1),
        }
    }
}

/// What the tower saw, valid until its next pass.
pub struct Features {
    /// `[tokens, levels * out_hidden_size]`: each token's embedding, then its DeepStack levels.
    pub tensor: Tensor,
    /// For each picture, the row of each of its tokens in reading order.
    pub rows: Vec<Vec<i32>>,
}

pub struct VisionTower {
    device: Device,
    pub preprocessor: Preprocessor,
    network: Network,
    passes: Passes<Shape, Ports>,
}

impl VisionTower {
    /// `root` is the top of the checkpoint.
    pub fn load(root: &Loader, config: &VisionConfig, family: Family, preprocessor: Preprocessor) -> Result<Self> {
        let loader = root.find(&["model.visual", "visual"], "patch_embed.proj.weight");
        let (width, joined) = (config.hidden_size, config.hidden_size * config.spatial_merge_size.pow(2));
        let patch_bias = if family == Family::Qwen3Vl { Bias::With } else { Bias::Without };
        let rates = rope_rates(config.heads().size / 2, ROPE_THETA);
        let block = |index| Block::load(&loader.at("blocks").at(index), config, family);
        let deep_merger = |index| Merger::load(&loader.at("deepstack_merger_list").at(index), config, family, joined);
        let learned_positions =
            config.num_position_embeddings.map(|entries| loader.embedding("pos_embed", entries, width));
        let network = Network {
            config: config.clone(),
            patch_slices: load_patch_slices(&loader.at("patch_embed"), config, patch_bias)?,
            learned_positions: learned_positions.transpose()?,
            rope: Rope::new(
                root.device,
                [1, 2].into_iter().flat_map(|axis| rates.clone().map(move |rate| (rate, axis))),
            )?,
            blocks: (0..config.depth).map(block).collect::<Result<_>>()?,
            merger: Merger::load(&loader.at("merger"), config, family, width)?,
            deepstack: (0..config.deepstack_visual_indexes.len()).map(deep_merger).collect::<Result<_>>()?,
        };
        Ok(Self { device: root.device.clone(), preprocessor, network, passes: Passes::new(root.device) })
    }

    pub fn flops(&self, grid: [usize; 2]) -> f64 {
        let network = &self.network;
        let (tokens, per_token) = (grid[0] * grid[1], network.config.spatial_merge_size.pow(2));
        let window_pairs: usize = network.windows(grid).iter().map(|window| window.len().pow(2)).sum();
        let block = |(index, block): (usize, &Block)| {
            let pairs = if network.is_windowed(index) { window_pairs } else { tokens.pow(2) } * per_token.pow(2);
            let linears = flops(&block.qkv) + flops(&block.out) + block.mlp.flops();
            (tokens * per_token) as f64 * linears + attention_flops(pairs, network.config.hidden_size)
        };
        let mergers: f64 = network.deepstack.iter().chain([&network.merger]).map(|merger| merger.mlp.flops()).sum();
        let embedding = per_token as f64 * network.patch_slices.iter().map(flops).sum::<f64>();
        network.blocks.iter().enumerate().map(block).sum::<f64>() + tokens as f64 * (mergers + embedding)
    }

    pub fn release_buffers(&mut self) {
        self.passes.release();
    }

    /// Each picture has been fitted to its [`Preprocessor::grid`].
    pub fn forward(&mut self, pictures: &[(&RgbImage, [usize; 2])]) -> Result<Features> {
        let network = &self.network;
        let (merge, patch_side) = (network.config.spatial_merge_size, network.config.patch_size);
        let (mut rows, mut patches, mut feature_rows) = (Vec::new(), Vec::new(), Vec::new());
        let (mut whole, mut windows) = (Vec::new(), Vec::new());
        let sequence =
            |start: usize, end: usize| [Span { start: start as i32, len: (end - start) as i32 }, Span::default()];
        for &(picture, grid) in pictures {
            let picture_start = rows.len();
            let mut token_rows = vec![0; grid[0] * grid[1]];
            for window in network.windows(grid) {
                let window_start = rows.len();
                for [row, col] in window {
                    token_rows[row * grid[1] + col] = (rows.len() / merge.pow(2)) as i32;
                    for patch in
                        (0..merge * merge).map(|index| [row * merge + index / merge, col * merge + index % merge])
                    {
                        rows.push(network.row(patch, grid.map(|tokens| tokens * merge)));
                        patches.push((picture, patch));
                    }
                }
                windows.push(sequence(window_start, rows.len()));
            }
            whole.push(sequence(picture_start, rows.len()));
            feature_rows.push(token_rows);
        }
        let shape = Shape {
            tokens: capacity(rows.len() / merge.pow(2)),
            pictures: capacity(whole.len()),
            windows: capacity(windows.len()),
            most_tokens: capacity(feature_rows.iter().map(Vec::len).max().unwrap_or(0)),
        };
        rows.resize(shape.tokens * merge.pow(2), PatchEntry::default());
        whole.resize(shape.pictures, JointSequence::default());
        windows.resize(shape.windows, JointSequence::default());

        let pass = self.passes.get(&shape, |graph| network.record(graph, &shape))?;
        let (preprocessor, dtype) = (&self.preprocessor, pass.ports.patches.dtype());
        self.device.fill_rows(&pass.ports.patches.slice_rows(0..patches.len()), |row, target| {
            preprocessor.cut(patches[row].0, patches[row].1, patch_side, dtype, target);
        })?;
        pass.run(&[cast_slice(&rows), cast_slice(&whole), cast_slice(&windows)])?;
        Ok(Features { tensor: pass.ports.features.clone(), rows: feature_rows })
    }
}
