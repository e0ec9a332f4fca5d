use crate::backend::ops::*;
use crate::backend::{DType, Quantization};
use anyhow::{Result, bail};

use super::attention::{ATTENTION_SLACK, Pages, scoring, sensitivity};
use super::linear::LinearCase;
use super::rope::{any_turn, head_norm, rotations};
use super::stage::{Normal, POISON, Stage};
use super::{Case, Vectors};

/// An RMS norm, then a linear of one product.
#[derive(Clone, Debug)]
pub struct NormedCase {
    pub linear: LinearCase,
    pub quantization: Quantization,
}

impl Case for NormedCase {
    fn build(&self, stage: &mut Stage) -> Result<Op> {
        let LinearCase { outputs, inputs, .. } = self.linear;
        let shape = [self.linear.rows[0], inputs];
        let input = stage.input(stage.activations(), shape, Normal::UNIT)?;
        // Neighbouring rows have unlike divisors, and the epsilon shows in the smallest.
        stage.edit(&input, |row, values| values.iter_mut().for_each(|value| *value *= [0.25, 64.0, 2.0][row % 3]))?;
        let (scale, output) = (
            stage.input(DType::F32, [1, inputs], Normal::NEAR_ONE)?.into(),
            stage.scratch("normed", shape, Normal::UNIT)?,
        );
        let linear = self.linear.build_with(stage, |stage, _| {
            let weight = match self.quantization {
                Quantization::None => stage.weight(outputs, inputs),
                Quantization::Fp8 | Quantization::Fp8Attention => stage.quantised_weight(outputs, inputs, 0.0),
            };
            Ok((output.clone(), weight?))
        })?;
        let norm = Norm { kind: NormKind::Rms, epsilon: 0.125, input, scale, shift: None, silu: false, output };
        Ok(Fused::NormLinear(norm, linear).into())
    }

    /// A GPU rounds every weighted input, and SwiGLU multiplies that error by another sum.
    fn slack(&self) -> f32 {
        if self.linear.epilogue.activation == Activation::SwiGlu { 10.0 } else { 4.0 }
    }
}

/// A QKV product of either precision, then QK norm and RoPE.
#[derive(Clone, Debug)]
pub struct RotatedCase<C> {
    pub linear: C,
    pub heads: Heads,
    pub pairing: Pairing,
    pub norm: Vectors,
}

impl<C: Case> Case for RotatedCase<C> {
    fn build(&self, stage: &mut Stage) -> Result<Op> {
        let Self { heads, pairing, .. } = *self;
        let Op::Linear(mut linear) = self.linear.build(stage)? else { bail!("{:?} is no linear", self.linear) };
        let rows = linear.products.iter().map(|product| product.output.rows()).sum();
        let (qkv, mut end) = (stage.output("qkv", stage.activations(), [rows, heads.width()], false)?, 0);
        for Product { input, output, .. } in &mut linear.products {
            *output = qkv.slice_rows(end..end + input.rows());
            end += input.rows();
        }
        let norm = Some(head_norm(stage, self.norm, rows, heads)?);
        let rotations = rotations(stage, [rows, heads.size], any_turn)?;
        Ok(Fused::LinearRotate(linear, Rotate { qkv, heads, norm, pairing, rotations, append: None, codes: None })
            .into())
    }

    /// Where the two are not fused, a pair is rounded between them.
    fn slack(&self) -> f32 {
        4.0
    }
}

/// Rotation, the KV append and attention. Every new token is a sequence of its own, as in a decoding pass.
#[derive(Clone, Debug)]
pub struct DecodeCase {
    pub heads: Heads,
    /// The new tokens of each text, and its context with them. A text with none is an empty sequence.
    pub texts: Vec<[usize; 2]>,
    pub pairing: Pairing,
    /// Without one, the rotations are quarter turns. Nothing is then rounded before the scores, which may be sharp.
    pub norm: Option<Vectors>,
    pub score_deviation: f32,
}

fn quarter_turn(sample: f32) -> [f32; 2] {
    [[1.0, 0.0], [0.0, 1.0], [-1.0, 0.0], [0.0, -1.0]][(64.0 * sample.abs()) as usize % 4]
}

impl Case for DecodeCase {
    fn build(&self, stage: &mut Stage) -> Result<Op> {
        let (heads, normal) = (self.heads, scoring(self.score_deviation));
        let (spans, rows) = stage.scatter(&self.texts.iter().map(|[new, _]| *new).collect::<Vec<_>>(), 1);
        let qkv = stage.scratch("qkv", [rows, heads.width()], normal)?;
        stage.spoil(&qkv, f32::NAN, spans.iter().copied())?;
        let pages = Pages::new(stage, self.texts.iter().map(|[_, context]| *context));
        let cache = stage.updated("cache", [pages.cache_rows, heads.kv_width()], normal)?;
        stage.spoil(&cache, POISON, pages.spans(self.texts.iter().map(|[new, context]| context - new)))?;

        let (mut slots, mut sequences, mut tables) = (vec![-1; rows], Vec::new(), Vec::new());
        for (text, (&[new, context], span)) in self.texts.iter().zip(spans).enumerate() {
            for (start, token) in (span.start..).zip(context - new..context) {
                slots[start as usize] = pages.slot(text, token);
                sequences.push(PagedSequence { queries: Span { start, len: 1 }, context: token as i32 + 1 });
            }
            sequences.extend((new == 0).then_some(PagedSequence { queries: span, context: context as i32 }));
            tables.extend(pages.tables[text].repeat(new.max(1)));
        }
        let attention = PagedAttention {
            queries: qkv.slice_cols(0..heads.query_width()),
            heads,
            cache: cache.clone(),
            sequences: stage.device.table(&sequences)?,
            block_tables: stage.integers(pages.tables[0].len(), &tables)?,
            most_queries: 1,
            output: stage.output("attended", stage.activations(), [rows, heads.query_width()], false)?,
        };
        let rotate = Rotate {
            qkv,
            heads,
            norm: self.norm.map(|vectors| head_norm(stage, vectors, rows, heads)).transpose()?,
            pairing: self.pairing,
            rotations: rotations(stage, [rows, heads.size], if self.norm.is_some() { any_turn } else { quarter_turn })?,
            append: Some(Append { cache, slots: stage.integers(1, &slots)? }),
            codes: None,
        };
        Ok(Fused::RotateAttention(rotate, attention).into())
    }

    /// After a norm, a GPU rounds the queries and the new keys too.
    fn slack(&self) -> f32 {
        ATTENTION_SLACK * if self.norm.is_some() { 2.0 } else { 1.0 }
    }

    fn sensitivity(&self) -> f32 {
        sensitivity(self.score_deviation)
    }

    fn runs(&self) -> usize {
        2
    }
}
