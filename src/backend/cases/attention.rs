use std::iter::repeat;

use crate::backend::ops::{Attention, Heads, JointSequence, Op, PAGE_TOKENS, PagedAttention, PagedSequence, Span};
use anyhow::Result;

use super::Case;
use super::stage::{Normal, Stage};

/// A GPU rounds every probability to bf16. Over millions of outputs the worst sum of those errors is about three
/// roundings of a typical output.
pub const ATTENTION_SLACK: f32 = 5.0;

/// Queries and keys whose scaled scores have this deviation.
pub fn scoring(deviation: f32) -> Normal {
    Normal { mean: 0.0, deviation: deviation.sqrt() }
}

/// A score's absolute error, which grows with it, is its probability's relative error.
pub fn sensitivity(score_deviation: f32) -> f32 {
    (score_deviation / 2.0).max(1.0)
}

#[derive(Clone, Debug)]
pub struct AttentionCase {
    pub heads: usize,
    pub size: usize,
    /// The lengths of each sequence's spans.
    pub sequences: Vec<[usize; 2]>,
    pub score_deviation: f32,
}

impl Case for AttentionCase {
    fn build(&self, stage: &mut Stage) -> Result<Op> {
        let heads = Heads { query: self.heads, kv: self.heads, size: self.size };
        let (spans, rows) = stage.scatter(self.sequences.as_flattened(), 1);
        let qkv = stage.input(stage.activations(), [rows, heads.width()], scoring(self.score_deviation))?;
        stage.spoil(&qkv, f32::NAN, spans.iter().copied())?;
        Ok(Op::Attention(Attention {
            qkv,
            codes: None,
            heads,
            sequences: stage.device.table::<JointSequence>(spans.as_chunks().0)?,
            longest: self.sequences.iter().map(|[first, second]| first + second).max().unwrap_or(0) + 50 * stage.gap(),
            output: stage.output("attended", stage.activations(), [rows, heads.query_width()], false)?,
        }))
    }

    fn slack(&self) -> f32 {
        ATTENTION_SLACK
    }

    fn sensitivity(&self) -> f32 {
        sensitivity(self.score_deviation)
    }
}

/// Shuffled pages for some contexts.
pub struct Pages {
    /// All of one width. One page belongs to no context, and pads them.
    pub tables: Vec<Vec<i32>>,
    pub cache_rows: usize,
}

impl Pages {
    pub fn new(stage: &mut Stage, contexts: impl Iterator<Item = usize> + Clone) -> Self {
        let counts = contexts.map(|context| context.div_ceil(PAGE_TOKENS));
        let width = counts.clone().fold(1, usize::max) + 9 * stage.gap();
        let pages = stage.shuffled(counts.clone().sum::<usize>() + 1);
        let mut free = pages[1..].iter();
        let table =
            |count| free.by_ref().take(count).chain(repeat(&pages[0])).take(width).map(|&page| page as i32).collect();
        Self { tables: counts.map(table).collect(), cache_rows: pages.len() * PAGE_TOKENS }
    }

    pub fn slot(&self, context: usize, token: usize) -> i32 {
        self.tables[context][token / PAGE_TOKENS] * PAGE_TOKENS as i32 + (token % PAGE_TOKENS) as i32
    }

    /// The cache rows of the first so many tokens of each context.
    pub fn spans(&self, lengths: impl Iterator<Item = usize>) -> impl Iterator<Item = Span> {
        let slots = lengths.enumerate().flat_map(move |(context, len)| (0..len).map(move |at| self.slot(context, at)));
        slots.map(|start| Span { start, len: 1 })
    }
}

#[derive(Clone, Debug)]
pub struct PagedCase {
    pub heads: Heads,
    /// The queries and the context of each sequence.
    pub sequences: Vec<[usize; 2]>,
    pub score_deviation: f32,
}

impl Case for PagedCase {
    fn build(&self, stage: &mut Stage) -> Result<Op> {
        let (heads, normal) = (self.heads, scoring(self.score_deviation));
        let (spans, rows) = stage.scatter(&self.sequences.iter().map(|[queries, _]| *queries).collect::<Vec<_>>(), 1);
        let queries = stage.input(stage.activations(), [rows, heads.query_width()], normal)?;
        stage.spoil(&queries, f32::NAN, spans.iter().copied())?;

        let contexts = self.sequences.iter().map(|[_, context]| *context);
        let pages = Pages::new(stage, contexts.clone());
        let cache = stage.input(stage.activations(), [pages.cache_rows, heads.kv_width()], normal)?;
        stage.spoil(&cache, f32::NAN, pages.spans(contexts.clone()))?;
        let sequence = |(queries, context)| PagedSequence { queries, context: context as i32 };
        let sequences: Vec<_> = spans.into_iter().zip(contexts).map(sequence).collect();

        Ok(Op::PagedAttention(PagedAttention {
            queries,
            heads,
            cache,
            sequences: stage.device.table(&sequences)?,
            block_tables: stage.integers(pages.tables[0].len(), &pages.tables.concat())?,
            most_queries: self.sequences.iter().map(|[queries, _]| *queries).fold(1, usize::max),
            output: stage.output("attended", stage.activations(), [rows, heads.query_width()], false)?,
        }))
    }

    fn slack(&self) -> f32 {
        ATTENTION_SLACK
    }

    fn sensitivity(&self) -> f32 {
        sensitivity(self.score_deviation)
    }
}
