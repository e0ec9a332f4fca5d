//! The causal decoder of Qwen3-VL and its relatives, over a paged KV cache.
//!
//! A pass takes ragged chunks of several sequences: `x` is `[rows, hidden_size]`, with the chunks end to end.

use anyhow::{Context, Result};
use bytemuck::{Pod, Zeroable, cast_slice};

use super::config::{Family, LanguageConfig};
use super::graph::{Graph, Passes, capacity, columns};
use super::layers::{LearnedNorm, Mlp, Rope, attention_flops, flops, rope_rates};
use crate::backend::ops::*;
use crate::backend::{DType, Tensor};
use crate::kv::{PagePool, Sequence};
use crate::weights::{Bias, Loader};

/// Block tables are at least this wide, so that short contexts share one pass.
const MIN_TABLE_PAGES: usize = 64;

/// What a decoder is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// It gives next tokens, and its cache lasts from pass to pass.
    Generate,
    /// It gives the final hidden states of whole sequences, so all layers can share one layer's cache.
    Encode,
}

/// One input row.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Token {
    /// Negative for a picture's token.
    pub id: i32,
    /// A row of the pass's picture features; negative for text.
    pub feature: i32,
    /// Time, row and column, for M-RoPE.
    pub position: [i32; 3],
}

impl Token {
    pub fn text(id: u32, position: i32) -> Self {
        Self { id: id as i32, feature: -1, position: [position; 3] }
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct PositionEntry {
    token: Token,
    slot: i32,
}

const PADDING: PositionEntry = PositionEntry { token: Token { id: -1, feature: -1, position: [0; 3] }, slot: -1 };

/// The last `tokens.len()` tokens of a sequence, which has room for them but has not cached them yet.
#[derive(Clone, Copy)]
pub struct Chunk<'a> {
    pub sequence: &'a Sequence,
    pub tokens: &'a [Token],
}

/// The results of a pass, valid until the next one.
#[derive(Clone)]
pub enum Output {
    /// A row for each input row.
    Hidden(Tensor),
    /// A row for each prefilled chunk or decoded token: f32 logits, and the i32 index of the largest.
    Next { logits: Tensor, greedy: Tensor },
}

#[derive(Clone, Hash, PartialEq, Eq)]
struct Shape {
    rows: usize,
    sequences: usize,
    most_queries: usize,
    table_pages: usize,
    /// The address and the rows of the picture features.
    features: Option<(u64, usize)>,
}

struct Layer {
    attention_norm: LearnedNorm,
    qkv: Weight,
    head_norm: Option<HeadNorm>,
    out: Weight,
    mlp_norm: LearnedNorm,
    mlp: Mlp,
    cache: Tensor,
}

impl Layer {
    fn load(loader: &Loader, config: &LanguageConfig, cache: Tensor) -> Result<Self> {
        let (width, heads, epsilon) = (config.hidden_size, config.heads(), config.rms_norm_eps);
        let attention = loader.at("self_attn");
        let projections =
            [("q_proj", heads.query_width()), ("k_proj", heads.kv_width() / 2), ("v_proj", heads.kv_width() / 2)];
        let bias = if matches!(config.family, Family::Qwen2 | Family::Qwen25Vl) { Bias::With } else { Bias::Without };
        let load_head_norm = || -> Result<HeadNorm> {
            let [query, key] = ["q_norm.weight", "k_norm.weight"].map(|name| attention.floats(name, &[heads.size]));
            let weights = loader.device.floats(DType::F32, 2 * heads.size, &[query?, key?].concat())?;
            Ok(HeadNorm { weights: weights.into(), epsilon })
        };
        Ok(Self {
            attention_norm: LearnedNorm::load(&loader.at("input_layernorm"), NormKind::Rms, width, epsilon)?,
            qkv: attention.fused(&projections, width, bias)?,
            head_norm: matches!(config.family, Family::Qwen3 | Family::Qwen3Vl).then(load_head_norm).transpose()?,
            out: attention.linear("o_proj", width, heads.query_width(), Bias::Without)?,
            mlp_norm: LearnedNorm::load(&loader.at("post_attention_layernorm"), NormKind::Rms, width, epsilon)?,
            mlp: Mlp::gated(&loader.at("mlp"), width, config.intermediate_size, Bias::Without)?,
            cache,
        })
    }
}

struct Network {
    heads: Heads,
    embedding: Tensor,
    rope: Rope,
    layers: Vec<Layer>,
    norm: LearnedNorm,
    head: Option<Weight>,
}

impl Network {
    /// `cache` gives that of a layer, by its index.
    fn load(
        root: &Loader,
        config: &LanguageConfig,
        purpose: Purpose,
        mut cache: impl FnMut(usize) -> Result<Tensor>,
    ) -> Result<Self> {
        let (width, heads) = (config.hidden_size, config.heads());
        let model = root.find(&["model.language_model", "model", "language_model"], "embed_tokens.weight");
        let layer = |index| Layer::load(&model.at("layers").at(index).quantisable(), config, cache(index)?);
        let pairs = rope_rates(heads.size, config.rope_theta()).enumerate();
        Ok(Self {
            heads,
            layers: (0..config.num_hidden_layers).map(layer).collect::<Result<_>>()?,
            embedding: model.embedding("embed_tokens", config.vocab_size, width)?,
            rope: Rope::new(root.device, pairs.map(|(pair, rate)| (rate, config.rope_axis(pair))))?,
            norm: LearnedNorm::load(&model.at("norm"), NormKind::Rms, width, config.rms_norm_eps)?,
            // It stays bf16: in FP8 it would cost more accuracy than all the layers together.
            head: (purpose == Purpose::Generate)
                .then(|| root.linear("lm_head", config.vocab_size, width, Bias::Without))
                .transpose()?,
        })
    }

    /// `features` has a picture token's embedding, then what DeepStack adds after each of the first layers.
    fn record(&self, graph: &mut Graph, shape: &Shape, features: Option<&Tensor>) -> Result<Output> {
        let (heads, width) = (self.heads, self.embedding.cols());
        let [rows, sequences, block_tables, last_rows] = graph.tables([
            (shape.rows, columns::<PositionEntry>()),
            (shape.sequences, columns::<PagedSequence>()),
            (shape.sequences, shape.table_pages),
            (shape.sequences, 1),
        ])?;
        let (ids, feature_rows, positions, slots) =
            (rows.column(0), rows.column(1), rows.slice_cols(2..5), rows.column(5));
        let x = graph.activations("x", shape.rows, width)?;
        let normed = graph.activations("normed", shape.rows, width)?;
        let qkv = graph.activations("qkv", shape.rows, heads.width())?;
        let mixed = graph.activations("mixed", shape.rows, heads.query_width())?;

        let decoding = shape.most_queries == 1;
        let fuse_if_decoding = |graph: &mut Graph| if decoding { graph.fuse() } else { Ok(()) };
        graph.streams_weights = decoding;
        let rotations = self.rope.record(graph, positions)?;
        graph.gather(&self.embedding, &ids, &x);
        for (depth, layer) in self.layers.iter().enumerate() {
            if let Some(features) = features.filter(|features| depth < features.cols() / width) {
                graph.add_gather(&features.slice_cols(depth * width..(depth + 1) * width), &feature_rows, &x);
            }
            let normed = graph.input_of(&layer.qkv, "normed", shape.rows)?;
            layer.attention_norm.record(graph, &x, &normed);
            graph.linear(&normed, &layer.qkv, Activation::None, &qkv);
            fuse_if_decoding(graph)?;
            graph.push(Op::Rotate(Rotate {
                qkv: qkv.clone(),
                heads,
                norm: layer.head_norm.clone(),
                pairing: Pairing::Halves,
                rotations: rotations.clone(),
                append: Some(Append { cache: layer.cache.clone(), slots: slots.clone() }),
                codes: None,
            }));
            graph.push(Op::PagedAttention(PagedAttention {
                queries: qkv.slice_cols(0..heads.query_width()),
                heads,
                cache: layer.cache.clone(),
                sequences: sequences.clone(),
                block_tables: block_tables.clone(),
                most_queries: shape.most_queries,
                output: mixed.clone(),
            }));
            fuse_if_decoding(graph)?;
            let mixed = graph.convert_for(&layer.out, &mixed)?;
            graph.add_linear(&mixed, &layer.out, &x);
            let normed = graph.input_of(&layer.mlp.up, "normed", shape.rows)?;
            layer.mlp_norm.record(graph, &x, &normed);
            let hidden = layer.mlp.expand(graph, &normed)?;
            fuse_if_decoding(graph)?;
            graph.add_linear(&hidden, &layer.mlp.down, &x);
        }
        self.norm.record(graph, &x, &normed);
        match &self.head {
            Some(head) if decoding => record_head(graph, head, &normed),
            Some(head) => {
                let last = x.slice_rows(0..shape.sequences);
                graph.gather(&normed, &last_rows, &last);
                record_head(graph, head, &last)
            }
            None => Ok(Output::Hidden(normed)),
        }
    }
}

fn record_head(graph: &mut Graph, head: &Weight, hidden: &Tensor) -> Result<Output> {
    let logits = graph.buffer("logits", DType::F32, hidden.rows(), head.outputs)?;
    let greedy = graph.buffer("greedy", DType::I32, 1, hidden.rows())?.reshape(hidden.rows(), 1, 1);
    graph.streams_weights = true;
    graph.linear(hidden, head, Activation::None, &logits);
    graph.push(Op::Argmax(Argmax { logits: logits.clone(), output: greedy.clone() }));
    Ok(Output::Next { logits, greedy })
}

pub struct Decoder {
    network: Network,
    pool: PagePool,
    passes: Passes<Shape, Output>,
}

impl Decoder {
    /// `root` is the top of the checkpoint. The cache gets room for `pages`.
    pub fn load(root: &Loader, config: &LanguageConfig, purpose: Purpose, pages: usize) -> Result<Self> {
        let (device, mut previous) = (root.device, None::<Tensor>);
        let cache = |_| {
            let new = || device.zeros(device.activation_type(), pages * PAGE_TOKENS, config.heads().kv_width());
            let cache = previous.take().filter(|_| purpose == Purpose::Encode).map_or_else(new, Ok)?;
            Ok(previous.insert(cache).clone())
        };
        let network = Network::load(root, config, purpose, cache)?;
        Ok(Self { network, pool: PagePool::new(pages), passes: Passes::new(device) })
    }

    /// Takes other weights, and keeps the cache.
    pub fn reload(&mut self, root: &Loader, config: &LanguageConfig) -> Result<()> {
        let cache = |index: usize| Ok(self.network.layers[index].cache.clone());
        self.network = Network::load(root, config, Purpose::Generate, cache)?;
        self.passes.release();
        Ok(())
    }

    pub fn pool(&self) -> &PagePool {
        &self.pool
    }

    pub fn release_buffers(&mut self) {
        self.passes.release();
    }

    pub fn kv_bytes_per_token(&self) -> usize {
        self.network.layers.iter().map(|layer| layer.cache.cols() * layer.cache.dtype().bytes()).sum()
    }

    /// Of the last `new` of `context` tokens.
    pub fn flops(&self, new: usize, context: usize) -> f64 {
        let Network { layers, heads, head, .. } = &self.network;
        let attention = attention_flops(new * (2 * context - new + 1) / 2, heads.query_width());
        let layer =
            |layer: &Layer| new as f64 * (flops(&layer.qkv) + flops(&layer.out) + layer.mlp.flops()) + attention;
        layers.iter().map(layer).sum::<f64>() + head.as_ref().map_or(0.0, flops)
    }

    /// Caches the chunks, none of which is empty. `features` come from the vision tower.
    pub fn prefill(&mut self, chunks: &[Chunk], features: Option<&Tensor>) -> Result<Output> {
        let most_queries = chunks.iter().map(|chunk| chunk.tokens.len()).max().context("a pass without tokens")?;
        let chunks: Vec<_> = chunks.iter().map(|chunk| (*chunk, chunk.sequence.keys().len())).collect();
        // Even a single token takes the prefill kernels, so that its bits do not depend on how a prompt was cut.
        self.forward(&chunks, most_queries.max(2), features)
    }

    /// Caches the chunks, and has an output for every token. Each attends as a sequence of its own, so its bits are
    /// those that decoding one token at a time would give.
    pub fn decode(&mut self, chunks: &[Chunk]) -> Result<Output> {
        let singles = chunks.iter().flat_map(|&Chunk { sequence, tokens }| {
            tokens
                .chunks(1)
                .map(move |tokens| Chunk { sequence, tokens })
                .zip(sequence.keys().len() - tokens.len() + 1..)
        });
        self.forward(&singles.collect::<Vec<_>>(), 1, None)
    }

    /// Each chunk comes with the length of its sequence up to its own end.
    fn forward(&mut self, chunks: &[(Chunk, usize)], most_queries: usize, features: Option<&Tensor>) -> Result<Output> {
        let most_pages = chunks.iter().map(|(chunk, _)| chunk.sequence.block_table().len()).max().unwrap_or(0);
        let shape = Shape {
            rows: capacity(chunks.iter().map(|(chunk, _)| chunk.tokens.len()).sum()),
            sequences: capacity(chunks.len()),
            most_queries: capacity(most_queries),
            table_pages: most_pages.next_power_of_two().max(MIN_TABLE_PAGES),
            features: features.map(|features| (features.address(), features.rows())),
        };
        let (mut rows, mut sequences) = (Vec::with_capacity(shape.rows), Vec::with_capacity(shape.sequences));
        let mut block_tables = vec![0; shape.sequences * shape.table_pages];
        let mut last_rows = vec![-1; shape.sequences];
        for (index, &(Chunk { sequence, tokens }, context)) in chunks.iter().enumerate() {
            let pages = sequence.block_table();
            let queries = Span { start: rows.len() as i32, len: tokens.len() as i32 };
            sequences.push(PagedSequence { queries, context: context as i32 });
            rows.extend(
                tokens
                    .iter()
                    .zip(context - tokens.len()..)
                    .map(|(&token, at)| PositionEntry { token, slot: sequence.slot(at) }),
            );
            block_tables[index * shape.table_pages..][..pages.len()].copy_from_slice(pages);
            last_rows[index] = rows.len() as i32 - 1;
        }
        rows.resize(shape.rows, PADDING);
        sequences.resize(shape.sequences, PagedSequence::default());

        let pass = self.passes.get(&shape, |graph| self.network.record(graph, &shape, features))?;
        pass.run(&[cast_slice(&rows), cast_slice(&sequences), &block_tables, &last_rows])?;
        Ok(pass.ports.clone())
    }
}
