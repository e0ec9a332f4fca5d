//! The shapes that each op needs, checked once for both backends when a program is compiled.

use anyhow::{Context, Result, ensure};

use super::ops::*;
use super::{DType, Tensor, fp8};

/// `activation` is the backend's activation type.
pub(super) fn check(op: &Op, activation: DType) -> Result<()> {
    Checker { activation }.check(op).with_context(|| format!("malformed op {op:?}"))
}

fn shape(tensor: &Tensor, dtype: DType, rows: usize, cols: usize) -> Result<()> {
    let found = (tensor.dtype(), tensor.rows(), tensor.cols());
    ensure!(found == (dtype, rows, cols), "expected {dtype:?}[{rows}, {cols}], found {tensor:?}");
    Ok(())
}

/// Kernels move 16 bytes at a time.
fn aligned(tensor: &Tensor, dtype: DType, rows: usize, cols: usize) -> Result<()> {
    let row_bytes = tensor.stride() * dtype.bytes();
    ensure!(tensor.address().is_multiple_of(16) && row_bytes.is_multiple_of(16), "{tensor:?} has unaligned rows");
    shape(tensor, dtype, rows, cols)
}

fn quantised(tensor: &Tensor, rows: usize, width: usize) -> Result<()> {
    ensure!(width.is_multiple_of(16), "the width of quantised rows must be a multiple of 16");
    aligned(tensor, DType::E4m3, rows, fp8::quantised_cols(width))
}

/// FP8 GEMMs exist for the epilogues that the large layers have.
fn quantised_gemm(op: &Linear, Gemm { weight, output, gate, .. }: &Gemm) -> Result<()> {
    let suits = fp8::suits(weight.outputs, weight.inputs) && weight.scale.is_some() && op.window.is_none();
    ensure!(suits, "a quantised weight needs a scale and sides that are multiples of 16, and is no convolution's");
    let exists = match (op.activation, output.dtype()) {
        (Activation::GeluTanh, DType::E4m3) => gate.is_none() && !op.accumulate && !op.streams_weights,
        (_, DType::E4m3) => false,
        (Activation::None, _) => true,
        (Activation::GeluTanh | Activation::SwiGlu, _) => gate.is_none() || op.streams_weights,
        (Activation::GeluErf | Activation::Silu, _) => op.streams_weights,
    };
    ensure!(exists, "FP8 GEMMs have no such epilogue");
    Ok(())
}

fn table<Row>(tensor: &Tensor) -> Result<()> {
    ensure!(tensor.stride() == tensor.cols(), "the table {tensor:?} has gaps");
    shape(tensor, DType::I32, tensor.rows(), size_of::<Row>() / 4)
}

fn lookup(lookup: &Lookup, rows: usize, cols: usize) -> Result<()> {
    aligned(&lookup.table, DType::F32, lookup.table.rows().max(1), cols)?;
    lookup.index.iter().try_for_each(|index| shape(index, DType::I32, rows, 1))
}

fn heads(heads: Heads) -> Result<()> {
    ensure!(HEAD_SIZES.contains(&heads.size), "the head size must be one of {HEAD_SIZES:?}");
    ensure!(heads.kv > 0 && heads.query.is_multiple_of(heads.kv), "KV heads must divide the query heads");
    ensure!(heads.query / heads.kv <= MAX_HEAD_GROUP, "at most {MAX_HEAD_GROUP} query heads may share a KV head");
    Ok(())
}

fn head_codes(codes: &Fp8Qk, rows: usize, heads: Heads) -> Result<()> {
    ensure!(heads.size.is_multiple_of(Fp8Qk::GROUP), "codes need heads of whole groups");
    aligned(&codes.codes, DType::E4m3, rows, heads.rotated_width())
}

fn same(written: &Tensor, read: &Tensor) -> Result<()> {
    let place = |tensor: &Tensor| (tensor.address(), tensor.stride());
    ensure!(place(written) == place(read), "the second op must read what the first writes");
    shape(read, written.dtype(), written.rows(), written.cols())
}

fn linked(pair: &Fused) -> Result<()> {
    match pair {
        Fused::NormLinear(norm, linear) => {
            ensure!(linear.gemms.len() == 1, "a norm feeds one GEMM");
            same(&norm.output, &linear.gemms[0].input)
        }
        Fused::LinearRotate(Linear { gemms, .. }, Rotate { qkv, .. }) => {
            let split = if gemms.len() == 1 { qkv.rows() } else { gemms[0].output.rows().min(qkv.rows()) };
            let mut shares = gemms.iter().zip([0..split, split..qkv.rows()]);
            shares.try_for_each(|(gemm, rows)| same(&gemm.output, &qkv.slice_rows(rows)))
        }
        Fused::RotateAttention(rotate, attention) => {
            ensure!(attention.most_queries == 1 && attention.heads == rotate.heads, "they must decode the same heads");
            same(&rotate.append.as_ref().context("the keys must be appended")?.cache, &attention.cache)?;
            same(&rotate.qkv.slice_cols(0..rotate.heads.query_width()), &attention.queries)
        }
    }
}

fn spectra(spectra: &Spectra) -> Result<()> {
    ensure!(BLOCK_SIDES.contains(&spectra.block) && (1..=spectra.block).contains(&spectra.side), "no such band");
    shape(&spectra.coefficients, DType::F32, spectra.coefficients.extent(), 1)
}

fn top_k(op: &TopK) -> Result<()> {
    let (rows, vocabulary, most) = (op.logits.rows(), op.logits.cols(), op.best_tokens.cols());
    ensure!(op.jobs.rows() == rows && most <= vocabulary, "each row needs a job, and has only so many tokens");
    table::<TopKJob>(&op.jobs)?;
    table::<Penalty>(&op.penalties)?;
    shape(&op.masks, DType::I32, op.masks.rows(), vocabulary.div_ceil(32))?;
    [&op.logits, &op.scores].into_iter().try_for_each(|matrix| shape(matrix, DType::F32, rows, vocabulary))?;
    shape(&op.best_tokens, DType::I32, rows, most)?;
    shape(&op.best_scores, DType::F32, rows, most)?;
    shape(&op.totals, DType::F32, rows, 1)
}

struct Checker {
    activation: DType,
}

impl Checker {
    fn activations(&self, tensor: &Tensor, rows: usize, cols: usize) -> Result<()> {
        aligned(tensor, self.activation, rows, cols)
    }

    fn activations_or_quantised(&self, tensor: &Tensor, rows: usize, cols: usize) -> Result<()> {
        if tensor.dtype() == DType::E4m3 { quantised(tensor, rows, cols) } else { self.activations(tensor, rows, cols) }
    }

    fn linear(&self, op: &Linear) -> Result<()> {
        ensure!(matches!(op.gemms.len(), 1 | 2), "a linear has one or two GEMMs");
        let first = &op.gemms[0];
        let (outputs, inputs) = (first.weight.outputs, first.weight.inputs);
        let gated = op.activation == Activation::SwiGlu;
        ensure!(!gated || outputs.is_multiple_of(2 * GATED_GROUP), "SwiGLU needs whole groups");
        let taps = op.window.map_or(1, |window| window.phases() * window.taps());
        let whole_taps = inputs.is_multiple_of(8 * taps);
        ensure!(op.window.is_none() || op.gemms.len() == 1 && whole_taps, "a convolution is one GEMM of whole taps");
        let short = |window: Window| window.size.iter().chain(&window.output_size()).all(|&side| side < 1 << 15);
        ensure!(op.window.is_none_or(short), "the sides of a convolution must fit 16 bits");
        let width = if gated { outputs / 2 } else { outputs };
        let output_type = if first.output.dtype() == DType::F32 { DType::F32 } else { self.activation };
        for gemm @ Gemm { input, weight, output, gate } in &op.gemms {
            ensure!((weight.outputs, weight.inputs) == (outputs, inputs), "the weights differ in shape");
            let (input_rows, channels, rows) = op.window.map_or((input.rows(), inputs, input.rows()), |window| {
                (window.size.iter().product(), inputs / taps, window.output_size().iter().product())
            });
            ensure!(weight.quantised == first.weight.quantised, "only one of the weights is quantised");
            if weight.quantised {
                quantised_gemm(op, gemm)?;
            }
            if weight.quantised && !op.streams_weights {
                ensure!(output.dtype() == first.output.dtype(), "the outputs differ in type");
                quantised(input, rows, inputs)?;
                self.activations_or_quantised(output, rows, width)?;
            } else {
                self.activations(input, input_rows, channels)?;
                aligned(output, output_type, rows, width)?;
            }
            weight.scale.iter().chain(&weight.bias).try_for_each(|vector| aligned(vector, DType::F32, 1, outputs))?;
            gate.iter().try_for_each(|gate| lookup(gate, rows, width))?;
        }
        Ok(())
    }

    fn rotate(&self, op: &Rotate) -> Result<()> {
        let rows = op.qkv.rows();
        heads(op.heads)?;
        self.activations(&op.qkv, rows, op.heads.width())?;
        aligned(&op.rotations, DType::F32, rows, op.heads.size)?;
        op.norm.iter().try_for_each(|norm| lookup(&norm.weights, rows, 2 * op.heads.size))?;
        ensure!(op.codes.is_none() || op.append.is_none(), "the cache takes no codes");
        op.codes.iter().try_for_each(|codes| head_codes(codes, rows, op.heads))?;
        op.append.iter().try_for_each(|Append { cache, slots }| {
            self.activations(cache, cache.rows(), op.heads.kv_width())?;
            shape(slots, DType::I32, rows, 1)
        })
    }

    fn check(&self, op: &Op) -> Result<()> {
        match op {
            Op::Linear(op) => self.linear(op),
            Op::Norm(op) => {
                let (rows, width) = (op.input.rows(), op.input.cols());
                ensure!(width.is_multiple_of(8), "the width must be a multiple of 8");
                self.activations(&op.input, rows, width)?;
                self.activations_or_quantised(&op.output, rows, width)?;
                op.shift.iter().chain([&op.scale]).try_for_each(|vector| lookup(vector, rows, width))
            }
            Op::Quantise(Quantise { input, output }) => {
                self.activations(input, input.rows(), input.cols())?;
                quantised(output, input.rows(), input.cols())
            }
            Op::Gather(op) => {
                let (rows, taps, width) = (op.indices.rows(), op.indices.cols(), op.source.cols());
                ensure!(width.is_multiple_of(8), "the width must be a multiple of 8");
                let source_type = if op.source.dtype() == DType::Bf16 { DType::Bf16 } else { self.activation };
                aligned(&op.source, source_type, op.source.rows(), width)?;
                shape(&op.indices, DType::I32, rows, taps)?;
                op.weights.iter().try_for_each(|weights| shape(weights, DType::F32, rows, taps))?;
                self.activations(&op.output, rows, width)
            }
            Op::Rotations(op) => {
                let (rows, pairs) = (op.positions.rows(), op.rates.cols());
                shape(&op.positions, DType::I32, rows, 3)?;
                shape(&op.rates, DType::F32, 1, pairs)?;
                shape(&op.axes, DType::I32, 1, pairs)?;
                aligned(&op.output, DType::F32, rows, 2 * pairs)
            }
            Op::Rotate(op) => self.rotate(op),
            Op::Attention(op) => {
                if op.heads.size != VAE_HEAD_SIZE {
                    heads(op.heads)?;
                }
                ensure!(op.heads.kv == op.heads.query, "joint attention has no grouped heads");
                self.activations(&op.qkv, op.qkv.rows(), op.heads.width())?;
                op.codes.iter().try_for_each(|codes| head_codes(codes, op.qkv.rows(), op.heads))?;
                ensure!(
                    op.output.dtype() != DType::E4m3 || op.heads.size == fp8::SCALE_BLOCK,
                    "a quantised output needs heads that are one block of scales"
                );
                self.activations_or_quantised(&op.output, op.qkv.rows(), op.heads.query_width())?;
                table::<JointSequence>(&op.sequences)
            }
            Op::PagedAttention(op) => {
                heads(op.heads)?;
                self.activations(&op.queries, op.queries.rows(), op.heads.query_width())?;
                self.activations(&op.output, op.queries.rows(), op.heads.query_width())?;
                self.activations(&op.cache, op.cache.rows(), op.heads.kv_width())?;
                shape(&op.block_tables, DType::I32, op.sequences.rows(), op.block_tables.cols())?;
                table::<PagedSequence>(&op.sequences)
            }
            Op::Difference(Difference { minuend, subtrahend, output, norms }) => {
                let (rows, width) = (output.rows(), output.cols());
                ensure!(width.is_multiple_of(8), "the width must be a multiple of 8");
                [minuend, subtrahend, output]
                    .into_iter()
                    .try_for_each(|matrix| self.activations(matrix, rows, width))?;
                shape(norms, DType::F32, rows, 1)
            }
            Op::Levels(Levels { pixels, output }) => {
                aligned(pixels, DType::F32, pixels.rows(), 3)?;
                shape(output, DType::I32, pixels.rows(), 1)
            }
            Op::TopK(op) => top_k(op),
            Op::Argmax(op) => {
                aligned(&op.logits, DType::F32, op.logits.rows(), op.logits.cols())?;
                shape(&op.output, DType::I32, op.logits.rows(), 1)
            }
            Op::BlockDct(op) => {
                spectra(&op.spectra)?;
                shape(&op.pictures, DType::F32, op.pictures.extent(), 1)?;
                table::<PictureJob>(&op.jobs)
            }
            Op::BandToTokens(op) => {
                spectra(&op.spectra)?;
                self.activations(&op.tokens, op.tokens.rows(), 4 * op.spectra.channels)?;
                table::<StepJob>(&op.jobs)
            }
            Op::EulerStep(op) => {
                spectra(&op.spectra)?;
                aligned(&op.velocity, DType::F32, op.velocity.rows(), 4 * op.spectra.channels)?;
                table::<StepJob>(&op.jobs)
            }
            Op::Fused(pair) => pair.parts().iter().try_for_each(|part| self.check(part)).and_then(|()| linked(pair)),
        }
    }
}
