use anyhow::Result;
use specflow::backend::ops::{
    Attention, Fp8Qk, Heads, JointSequence, PAGE_TOKENS, PagedAttention, PagedSequence, Span,
};
use specflow::backend::{Device, Tensor, fp8};

use super::{Grid, dot};

fn rows(span: Span) -> std::ops::Range<usize> {
    span.start as usize..(span.start + span.len) as usize
}

struct Operands {
    heads: Heads,
    queries: Grid,
    keys_and_values: Grid,
    output: Grid,
}

impl Operands {
    fn read(heads: Heads, tensors: [&Tensor; 3]) -> Result<Self> {
        let [queries, keys_and_values, output] = tensors.map(Grid::read);
        Ok(Self { heads, queries: queries?, keys_and_values: keys_and_values?, output: output? })
    }

    /// Each query is a row, and the number of `key_rows` that it sees.
    fn attend(&mut self, queries: &[(usize, usize)], key_rows: &[usize]) {
        let Heads { query: query_heads, kv, size } = self.heads;
        let head_of = |grid: &Grid, row: usize, head: usize| -> Vec<f64> {
            (head * size..(head + 1) * size).map(|col| grid.at(row, col)).collect()
        };
        for head in 0..query_heads {
            let kv_head = head / (query_heads / kv);
            let [keys, values] = [kv_head, kv + kv_head]
                .map(|head| key_rows.iter().map(|&row| head_of(&self.keys_and_values, row, head)).collect::<Vec<_>>());
            for &(row, visible) in queries {
                let query = head_of(&self.queries, row, head);
                // The cases' scores are far too small to overflow an f64.
                let weights: Vec<_> =
                    keys[..visible].iter().map(|key| (dot(&query, key) / (size as f64).sqrt()).exp()).collect();
                let total: f64 = weights.iter().sum();
                let mut mean = vec![0.0; size];
                for (share, value) in weights.iter().map(|weight| weight / total).zip(&values) {
                    mean.iter_mut().zip(value).for_each(|(mean, value)| *mean += share * value);
                }
                self.output.set_from(row, head * size, &mean);
            }
        }
    }
}

pub fn joint(op: &Attention) -> Result<()> {
    let keys_and_values = op.qkv.slice_cols(op.heads.query_width()..op.heads.width());
    let mut operands = Operands::read(op.heads, [&op.qkv, &keys_and_values, &op.output])?;
    if let Some(Fp8Qk { codes, scales }) = &op.codes {
        let (codes, width) = (Grid::read(codes)?, op.heads.query_width());
        for row in 0..op.qkv.rows() {
            for (part, grid) in [&mut operands.queries, &mut operands.keys_and_values].into_iter().enumerate() {
                let value = |col| f64::from(fp8::VALUES[codes.at(row, part * width + col) as usize] * scales[part]);
                grid.set_from(row, 0, &(0..width).map(value).collect::<Vec<_>>());
            }
        }
    }
    for sequence in Device::cpu().read::<JointSequence>(&op.sequences)? {
        let members: Vec<_> = sequence.into_iter().flat_map(rows).collect();
        operands.attend(&members.iter().map(|&row| (row, members.len())).collect::<Vec<_>>(), &members);
    }
    operands.output.save()
}

pub fn paged(op: &PagedAttention) -> Result<()> {
    let mut operands = Operands::read(op.heads, [&op.queries, &op.cache, &op.output])?;
    let tables = Grid::read(&op.block_tables)?;
    for (index, PagedSequence { queries, context }) in Device::cpu().read(&op.sequences)?.into_iter().enumerate() {
        let slot = |token: usize| tables.at(index, token / PAGE_TOKENS) as usize * PAGE_TOKENS + token % PAGE_TOKENS;
        let visible = (context - queries.len) as usize + 1..;
        let slots: Vec<_> = (0..context as usize).map(slot).collect();
        operands.attend(&rows(queries).zip(visible).collect::<Vec<_>>(), &slots);
    }
    operands.output.save()
}
