//! The Qwen-Image transformer: an image stream and a text stream with their own weights, which attend jointly.
//!
//! `x` is `[image rows + text rows, width]`: the image tokens of every sequence, then the text tokens of every
//! sequence.
//! So each linear is one launch of two GEMMs, and a sequence is two spans.

use std::ops::Range;
use std::rc::Rc;

use anyhow::{Result, ensure};
use bytemuck::{Pod, Zeroable};

use super::config::MmditConfig;
use super::graph::{Graph, capacity};
use super::layers::{LearnedNorm, Mlp, Rope, attention_flops, flops, rope_rates};
use super::modulation::{Modulation, Stream};
use crate::backend::fp8::SCALE_BLOCK;
use crate::backend::ops::*;
use crate::backend::{DType, Device, Quantization, Tensor};
use crate::weights::{Bias, Checkpoint, Folder, Loader, Lora, Resident, VERSION_MARKER};

const EPSILON: f32 = 1e-6;
const ROPE_THETA: f64 = 1e4;

/// One guidance branch of one episode.
#[derive(Clone)]
pub struct Branch {
    /// The rows and columns of tokens of the picture being drawn, then of each reference picture.
    pub grids: Vec<[usize; 2]>,
    /// Its rows of the text features.
    pub text: Range<usize>,
    pub sigma: f32,
}

impl Branch {
    pub fn image_tokens(&self) -> usize {
        self.grids.iter().map(|[rows, cols]| rows * cols).sum()
    }

    /// Those of the picture being drawn, which come first.
    pub fn drawn_tokens(&self) -> usize {
        self.grids[0][0] * self.grids[0][1]
    }
}

#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct TokenEntry {
    position: [i32; 3],
    modulation: i32,
    stream: i32,
    /// For a text token, its row of the text features. For a drawn token's second entry, its row of `x`.
    source: i32,
}

#[derive(Clone, Hash, PartialEq, Eq)]
pub struct Shape {
    pub image_rows: usize,
    pub text_rows: usize,
    /// If it is not zero, only the tokens being drawn go on after the last attention, end to end in this many rows.
    pub drawn_rows: usize,
    pub sequences: usize,
    longest: usize,
    modulation_address: u64,
}

impl Shape {
    /// Those of `x`.
    pub fn rows(&self) -> usize {
        self.image_rows + self.text_rows
    }
}

/// The tables of a pass, at full capacity. Each sequence is its image span, then its text span.
pub struct Layout {
    pub shape: Shape,
    /// An entry for each row of `x`, then one for each of the drawn rows.
    pub rows: Vec<TokenEntry>,
    pub sequences: Vec<JointSequence>,
}

/// The hidden states of a pass, and the tables that describe them.
pub struct Hidden {
    pub x: Tensor,
    /// [`Layout::rows`] and [`Layout::sequences`].
    pub rows: Tensor,
    pub sequences: Tensor,
}

/// One stream's half of a block.
struct Half {
    qkv: Weight,
    out: Weight,
    mlp: Mlp,
}

struct Block {
    /// By [`Stream`], as are the rows of `head_norms`.
    halves: [Half; 2],
    head_norms: Tensor,
    /// [`Fp8Qk::scales`], if attention is quantised.
    code_scales: Option<[f32; 2]>,
}

fn quantises_attention(device: &Device, size: usize) -> Result<bool> {
    let wanted = device.quantization() == Quantization::Fp8Attention;
    let (on_gpu, on_cpu) = (Fp8Qk::GPU_HEAD_SIZE, Fp8Qk::GROUP);
    let suits = if device.kind() == "cuda" { size == on_gpu } else { size.is_multiple_of(on_cpu) };
    ensure!(
        suits || !wanted,
        "the quantization fp8-attention needs heads of {on_gpu}, or on the CPU of a multiple of {on_cpu}, and this flow \
         model's are of {size}; use fp8"
    );
    Ok(wanted)
}

impl Block {
    fn load(loader: &Loader, config: &MmditConfig) -> Result<Self> {
        let (width, size, attention) = (config.width(), config.heads().size, loader.at("attn"));
        let half = |qkv: [&str; 3], out: &str, mlp: &str| -> Result<Half> {
            Ok(Half {
                qkv: attention.fused(&qkv.map(|name| (name, width)), width, Bias::With)?,
                out: attention.linear(out, width, width, Bias::With)?,
                mlp: Mlp::plain(
                    &loader.at(mlp),
                    ["net.0.proj", "net.2"],
                    [width, 4 * width, width],
                    Activation::GeluTanh,
                )?,
            })
        };
        let norms = ["norm_q", "norm_k", "norm_added_q", "norm_added_k"]
            .map(|name| attention.at(name).floats("weight", &[size]));
        let norms = norms.into_iter().collect::<Result<Vec<_>>>()?;
        let code_scale = |first| Fp8Qk::scale_after_norm(size, norms[first..].iter().step_by(2).flatten());
        Ok(Self {
            halves: [
                half(["to_q", "to_k", "to_v"], "to_out.0", "img_mlp")?,
                half(["add_q_proj", "add_k_proj", "add_v_proj"], "to_add_out", "txt_mlp")?,
            ],
            head_norms: loader.device.floats(DType::F32, 2 * size, &norms.concat())?,
            code_scales: quantises_attention(loader.device, size)?.then(|| [0, 1].map(code_scale)),
        })
    }
}

/// Records ops over the rows of both streams, or of the image stream alone.
struct Streams {
    rows: Vec<Range<usize>>,
    modulation_rows: Tensor,
}

impl Streams {
    fn norm(&self, graph: &mut Graph, input: &Tensor, scale: &Tensor, shift: &Tensor, output: &Tensor) {
        let rows = 0..self.rows[self.rows.len() - 1].end;
        let lookup = |table: &Tensor| Lookup {
            table: table.clone(),
            index: Some(self.modulation_rows.slice_rows(rows.clone())),
        };
        let (input, output) = (input.slice_rows(rows.clone()), output.slice_rows(rows.clone()));
        let (scale, shift) = (lookup(scale), Some(lookup(shift)));
        graph.push(Op::Norm(Norm {
            kind: NormKind::Layer,
            epsilon: EPSILON,
            input,
            scale,
            shift,
            silu: false,
            output,
        }));
    }

    /// With a gate, the result is added to `output`.
    fn linear(
        &self,
        input: &Tensor,
        weights: [&Weight; 2],
        activation: Activation,
        gate: Option<&Tensor>,
        output: &Tensor,
    ) -> Op {
        let gemms = self.rows.iter().zip(weights).map(|(rows, weight)| Gemm {
            input: input.slice_rows(rows.clone()),
            weight: weight.clone(),
            output: output.slice_rows(rows.clone()),
            gate: gate.map(|table| Lookup {
                table: table.clone(),
                index: Some(self.modulation_rows.slice_rows(rows.clone())),
            }),
        });
        Op::Linear(Linear {
            gemms: gemms.collect(),
            activation,
            accumulate: gate.is_some(),
            window: None,
            streams_weights: false,
        })
    }
}

pub struct Mmdit {
    pub config: MmditConfig,
    image_in: Weight,
    text_norm: LearnedNorm,
    text_in: Weight,
    rope: Rope,
    blocks: Vec<Block>,
    out: Weight,
    modulation: Modulation,
    resident: Rc<Resident>,
}

impl Mmdit {
    pub fn load(device: &Device, config: MmditConfig, weights: &Folder, loras: &[Lora]) -> Result<Self> {
        Self::load_beside(device, config, Checkpoint::open_with(weights, loras)?, Rc::default())
    }

    /// Takes the weights of its own checkpoint under another adapter. If it fails, they are a mixture.
    pub fn swap_weights(&mut self, device: &Device, checkpoint: &Checkpoint) -> Result<()> {
        *self = Self::load_beside(device, self.config.clone(), checkpoint.clone(), self.resident.clone())?;
        Ok(())
    }

    fn load_beside(
        device: &Device,
        mut config: MmditConfig,
        checkpoint: Checkpoint,
        resident: Rc<Resident>,
    ) -> Result<Self> {
        config.zero_cond_t |= checkpoint.contains(VERSION_MARKER);
        let (loader, width) = (Loader::new(device, &checkpoint).with_resident(&resident), config.width());
        let axes = (0..).zip(config.axes_dims_rope);
        let block = |index| Block::load(&loader.at("transformer_blocks").at(index).quantisable(), &config);
        Ok(Self {
            image_in: loader.linear("img_in", width, config.in_channels, Bias::With)?,
            text_norm: LearnedNorm::load(&loader.at("txt_norm"), NormKind::Rms, config.joint_attention_dim, EPSILON)?,
            text_in: loader.linear("txt_in", width, config.joint_attention_dim, Bias::With)?,
            rope: Rope::new(
                device,
                axes.flat_map(|(axis, dims)| rope_rates(dims, ROPE_THETA).map(move |rate| (rate, axis))),
            )?,
            blocks: (0..config.num_layers).map(block).collect::<Result<_>>()?,
            out: loader.linear("proj_out", config.in_channels, width, Bias::With)?,
            modulation: Modulation::new(device, checkpoint, &config)?,
            config,
            resident,
        })
    }

    /// Records the start of a pass, from `[image rows, in_channels]` tokens and the text encoder's output.
    pub fn embed(&self, graph: &mut Graph, shape: &Shape, [tokens, text]: [&Tensor; 2], hidden: &Hidden) -> Result<()> {
        let text_rows = shape.image_rows..shape.rows();
        let features = graph.activations("features", shape.text_rows, self.text_in.inputs)?;
        let normed = graph.activations("normed features", shape.text_rows, self.text_in.inputs)?;
        graph.gather(text, &hidden.rows.column(5).slice_rows(text_rows.clone()), &features);
        self.text_norm.record(graph, &features, &normed);
        graph.linear(&normed, &self.text_in, Activation::None, &hidden.x.slice_rows(text_rows));
        graph.linear(tokens, &self.image_in, Activation::None, &hidden.x.slice_rows(0..shape.image_rows));
        Ok(())
    }

    /// Records some of the blocks. After the last one, `hidden` has only the rows that the head reads.
    pub fn blocks(&self, graph: &mut Graph, shape: &Shape, layers: Range<usize>, hidden: &mut Hidden) -> Result<()> {
        let (heads, width) = (self.config.heads(), self.config.width());
        let rows = vec![0..shape.image_rows, shape.image_rows..shape.rows()];
        let mut streams = Streams { rows, modulation_rows: hidden.rows.column(3) };
        let normed = graph.activations("normed", shape.rows(), width)?;
        let qkv = graph.activations("qkv", shape.rows(), heads.width())?;
        let entries = hidden.rows.slice_rows(0..shape.rows());
        let rotations = self.rope.record(graph, entries.slice_cols(0..3))?;
        for (layer, block) in layers.clone().zip(&self.blocks[layers]) {
            let (mut x, is_last) = (hidden.x.clone(), layer + 1 == self.blocks.len());
            let drops_references = is_last && shape.drawn_rows > 0;
            let ([attention, mlp], halves) = (self.modulation.block(layer), block.halves.each_ref());
            let weights = Lookup { table: block.head_norms.clone(), index: Some(entries.column(4)) };
            let (norm, rotations) = (Some(HeadNorm { weights, epsilon: EPSILON }), rotations.clone());
            let (sequences, longest) = (hidden.sequences.clone(), shape.longest);
            let input = graph.input_of(&halves[0].qkv, "normed", x.rows())?;
            let expanded = graph.input_of(&halves[0].mlp.down, "hidden", x.rows())?;
            let codes = match block.code_scales {
                Some(scales) => {
                    Some(Fp8Qk { codes: graph.buffer("codes", DType::E4m3, x.rows(), heads.rotated_width())?, scales })
                }
                None => None,
            };
            // Attention can write quantised rows only if a head is one block of scales, and no gather reads them.
            let mut mixed = if heads.size == SCALE_BLOCK && !drops_references { input.clone() } else { normed.clone() };

            streams.norm(graph, &x, &attention.scale, &attention.shift, &input);
            graph.push(streams.linear(&input, halves.map(|half| &half.qkv), Activation::None, None, &qkv));
            graph.push(Op::Rotate(Rotate {
                qkv: qkv.clone(),
                heads,
                norm,
                pairing: Pairing::Adjacent,
                rotations,
                append: None,
                codes: codes.clone(),
            }));
            graph.fuse()?;
            graph.push(Op::Attention(Attention {
                qkv: qkv.clone(),
                codes,
                heads,
                sequences,
                longest,
                output: mixed.clone(),
            }));
            if is_last {
                // Nothing reads the text after the last attention, nor the references.
                streams.rows.pop();
            }
            if drops_references {
                hidden.rows = hidden.rows.slice_rows(shape.rows()..shape.rows() + shape.drawn_rows);
                for (name, tensor) in [("drawn x", &mut x), ("drawn mixed", &mut mixed)] {
                    let drawn = graph.activations(name, shape.drawn_rows, width)?;
                    graph.gather(&std::mem::replace(tensor, drawn.clone()), &hidden.rows.column(5), &drawn);
                }
                (streams.rows[0], streams.modulation_rows) = (0..shape.drawn_rows, hidden.rows.column(3));
                hidden.x = x.clone();
            }
            let mixed = graph.convert_for(&halves[0].out, &mixed)?;
            graph.push(streams.linear(
                &mixed,
                halves.map(|half| &half.out),
                Activation::None,
                Some(&attention.gate),
                &x,
            ));
            streams.norm(graph, &x, &mlp.scale, &mlp.shift, &input);
            graph.push(streams.linear(&input, halves.map(|half| &half.mlp.up), Activation::GeluTanh, None, &expanded));
            graph.push(streams.linear(
                &expanded,
                halves.map(|half| &half.mlp.down),
                Activation::None,
                Some(&mlp.gate),
                &x,
            ));
        }
        Ok(())
    }

    /// Records the end of a pass, and returns its f32 output: a row for each drawn row, or else for each image row.
    pub fn head(&self, graph: &mut Graph, shape: &Shape, hidden: &Hidden) -> Result<Tensor> {
        let rows = 0..if shape.drawn_rows > 0 { shape.drawn_rows } else { shape.image_rows };
        let normed = graph.activations("normed", rows.len(), self.config.width())?;
        let output = graph.buffer("velocity", DType::F32, rows.len(), self.out.outputs)?;
        let [scale, shift] = self.modulation.output();
        Streams { rows: vec![rows], modulation_rows: hidden.rows.column(3) }
            .norm(graph, &hidden.x, &scale, &shift, &normed);
        graph.linear(&normed, &self.out, Activation::None, &output);
        Ok(output)
    }

    /// Call this before [`Self::layout`], with its sigmas and those to come, soonest first: misses cost less together.
    pub fn prepare(&mut self, mut needed: Vec<f32>, upcoming: impl Iterator<Item = f32>) -> Result<()> {
        needed.extend(self.config.zero_cond_t.then_some(0.0));
        self.modulation.prepare(&needed, upcoming)
    }

    pub fn layout(&self, branches: &[Branch], drops_references: bool) -> Result<Layout> {
        let drops_references = drops_references && branches.iter().any(|branch| branch.grids.len() > 1);
        let shape = Shape {
            image_rows: capacity(branches.iter().map(Branch::image_tokens).sum()),
            text_rows: capacity(branches.iter().map(|branch| branch.text.len()).sum::<usize>().max(16)),
            drawn_rows: if drops_references { capacity(branches.iter().map(Branch::drawn_tokens).sum()) } else { 0 },
            sequences: capacity(branches.len()),
            longest: capacity(
                branches.iter().map(|branch| branch.image_tokens() + branch.text.len()).max().unwrap_or(0),
            ),
            modulation_address: self.modulation.table().address(),
        };
        let mut rows = Vec::with_capacity(shape.image_rows + shape.text_rows);
        let (mut text_rows, mut sequences) = (Vec::new(), Vec::new());
        for branch in branches {
            let image = Span { start: rows.len() as i32, len: branch.image_tokens() as i32 };
            sequences.push([
                image,
                Span { start: (shape.image_rows + text_rows.len()) as i32, len: branch.text.len() as i32 },
            ]);
            for (frame, grid) in (0..).zip(&branch.grids) {
                let sigma = if frame > 0 && self.config.zero_cond_t { 0.0 } else { branch.sigma };
                let token =
                    TokenEntry { modulation: self.modulation.row(sigma, Stream::Image)?, ..TokenEntry::default() };
                let [ys, xs] = grid.map(|side| -(side.div_ceil(2) as i32)..(side / 2) as i32);
                ys.for_each(|y| rows.extend(xs.clone().map(|x| TokenEntry { position: [frame, y, x], ..token })));
            }
            let first = branch.grids.iter().flatten().max().map_or(0, |side| side / 2) as i32;
            let (modulation, stream) = (self.modulation.row(branch.sigma, Stream::Text)?, Stream::Text as i32);
            let token = |(at, source): (i32, usize)| TokenEntry {
                position: [at; 3],
                modulation,
                stream,
                source: source as i32,
            };
            text_rows.extend((first..).zip(branch.text.clone()).map(token));
        }
        rows.resize(shape.image_rows, TokenEntry::default());
        rows.extend(text_rows);
        rows.resize(shape.rows(), TokenEntry::default());
        for (branch, [image, _]) in branches.iter().zip(&sequences).filter(|_| drops_references) {
            let first = rows[image.start as usize];
            rows.extend((image.start..).take(branch.drawn_tokens()).map(|source| TokenEntry { source, ..first }));
        }
        rows.resize(shape.rows() + shape.drawn_rows, TokenEntry::default());
        sequences.resize(shape.sequences, JointSequence::default());
        Ok(Layout { shape, rows, sequences })
    }

    /// Of a pass with the first `layers` blocks.
    pub fn flops(&self, branch: &Branch, layers: usize, drops_references: bool) -> f64 {
        let (image, text) = (branch.image_tokens(), branch.text.len());
        let read = if drops_references { branch.drawn_tokens() } else { image };
        let attention = attention_flops((image + text).pow(2), self.config.width());
        let block = |(layer, Block { halves: [half, _], .. }): (usize, &Block)| {
            let going_on = if layer + 1 == self.blocks.len() { read } else { image + text };
            (image + text) as f64 * flops(&half.qkv)
                + attention
                + going_on as f64 * (flops(&half.out) + half.mlp.flops())
        };
        let ends =
            image as f64 * flops(&self.image_in) + text as f64 * flops(&self.text_in) + read as f64 * flops(&self.out);
        self.blocks[..layers].iter().enumerate().map(block).sum::<f64>() + ends
    }
}
