use anyhow::Result;
use specflow::backend::Device;
use specflow::backend::ops::*;

use super::{Grid, dot, read_lookup};

fn rms_normalise(values: &mut [f64], epsilon: f32, scale: &[f64]) {
    let rms = (dot(values, values) / values.len() as f64 + f64::from(epsilon)).sqrt();
    values.iter_mut().zip(scale).for_each(|(value, scale)| *value *= scale / rms);
}

pub fn norm(op: &Norm) -> Result<()> {
    let (input, mut output) = (Grid::read(&op.input)?, Grid::read(&op.output)?);
    let (scales, shifts) = (read_lookup(&op.scale)?, op.shift.as_ref().map(read_lookup).transpose()?);
    for row in 0..op.input.rows() {
        let mut values = input.row(row);
        if op.kind == NormKind::Layer {
            let mean = values.iter().sum::<f64>() / values.len() as f64;
            values.iter_mut().for_each(|value| *value -= mean);
        }
        rms_normalise(&mut values, op.epsilon, &scales(row));
        if let Some(shifts) = &shifts {
            values.iter_mut().zip(shifts(row)).for_each(|(value, shift)| *value += shift);
        }
        if op.silu {
            values.iter_mut().for_each(|value| *value /= 1.0 + (-*value).exp());
        }
        output.set_from(row, 0, &values);
    }
    output.save()
}

pub fn gather(op: &Gather) -> Result<()> {
    let (source, indices) = (Grid::read(&op.source)?, Grid::read(&op.indices)?);
    let (weights, mut output) = (Grid::read_optional(&op.weights)?, Grid::read(&op.output)?);
    for row in 0..op.output.rows() {
        let mut sums = if op.accumulate { output.row(row) } else { vec![0.0; op.output.cols()] };
        for (tap, index) in indices.row(row).into_iter().enumerate().filter(|(_, index)| *index >= 0.0) {
            let weight = weights.as_ref().map_or(1.0, |weights| weights.at(row, tap));
            sums.iter_mut().zip(source.row(index as usize)).for_each(|(sum, value)| *sum += weight * value);
        }
        output.set_from(row, 0, &sums);
    }
    output.save()
}

pub fn argmax(op: &Argmax) -> Result<()> {
    let (logits, mut output) = (Grid::read(&op.logits)?, Grid::read(&op.output)?);
    for row in 0..op.logits.rows() {
        let logits = logits.row(row);
        let largest = logits.iter().copied().fold(f64::NEG_INFINITY, f64::max);
        let first =
            logits.iter().position(|&logit| logit == largest).filter(|_| !logits.iter().any(|logit| logit.is_nan()));
        output.set(row, 0, first.map_or(-1.0, |col| col as f64));
    }
    output.save()
}

pub fn top_k(op: &TopK) -> Result<()> {
    let (device, logits) = (Device::cpu(), Grid::read(&op.logits)?);
    let (penalties, masks) = (device.read::<Penalty>(&op.penalties)?, device.read::<u32>(&op.masks)?);
    let (mut all_scores, mut totals) = (Grid::read(&op.scores)?, Grid::read(&op.totals)?);
    let (mut best_tokens, mut best_scores) = (Grid::read(&op.best_tokens)?, Grid::read(&op.best_scores)?);
    for (row, job) in device.read::<TopKJob>(&op.jobs)?.into_iter().enumerate().filter(|(_, job)| job.count > 0) {
        let mut scores = logits.row(row);
        for penalty in &penalties[job.penalties.start as usize..][..job.penalties.len as usize] {
            let score = &mut scores[penalty.token as usize];
            // Ties depend on the rounding, so this is in f32.
            let [product, quotient] = [*score as f32 * job.repetition_penalty, *score as f32 / job.repetition_penalty];
            *score = (product.min(quotient) - penalty.amount).into();
        }
        for (token, score) in scores.iter_mut().enumerate().filter(|_| job.mask >= 0) {
            if masks[job.mask as usize * op.masks.stride() + token / 32] & (1 << (token % 32)) == 0 {
                *score = f64::NEG_INFINITY;
            }
        }
        let mut order: Vec<_> = (0..scores.len()).collect();
        order.sort_by(|&one, &other| scores[other].partial_cmp(&scores[one]).unwrap());
        for (place, &token) in order.iter().enumerate().take(job.count as usize) {
            best_tokens.set(row, place, token as f64);
            best_scores.set(row, place, scores[token]);
        }
        if job.inverse_temperature > 0.0 {
            let weight = |score: &f64| ((score - scores[order[0]]) * f64::from(job.inverse_temperature)).exp();
            totals.set(row, 0, scores.iter().map(weight).sum());
        }
        all_scores.set_from(row, 0, &scores);
    }
    [all_scores, best_tokens, best_scores, totals].into_iter().try_for_each(Grid::save)
}

pub fn difference(op: &Difference) -> Result<()> {
    let (minuend, subtrahend) = (Grid::read(&op.minuend)?, Grid::read(&op.subtrahend)?);
    let (mut output, mut norms) = (Grid::read(&op.output)?, Grid::read(&op.norms)?);
    for row in 0..op.output.rows() {
        let differences: Vec<_> =
            (0..op.output.cols()).map(|col| minuend.at(row, col) - subtrahend.at(row, col)).collect();
        output.set_from(row, 0, &differences);
        norms.set(row, 0, differences.iter().map(|difference| difference.abs()).sum());
    }
    output.save().and(norms.save())
}

pub fn rotations(op: &Rotations) -> Result<()> {
    let (positions, rates, axes) = (Grid::read(&op.positions)?, Grid::read(&op.rates)?, Grid::read(&op.axes)?);
    let mut output = Grid::read(&op.output)?;
    for row in 0..op.output.rows() {
        for pair in 0..op.rates.cols() {
            // The models were trained on angles that had been rounded to f32.
            let angle = f64::from((positions.at(row, axes.at(0, pair) as usize) * rates.at(0, pair)) as f32);
            output.set_from(row, 2 * pair, &[angle.cos(), angle.sin()]);
        }
    }
    output.save()
}

pub fn rotate(op: &Rotate) -> Result<()> {
    let Heads { query, kv, size } = op.heads;
    let (mut qkv, rotations) = (Grid::read(&op.qkv)?, Grid::read(&op.rotations)?);
    let weights = op.norm.as_ref().map(|norm| read_lookup(&norm.weights)).transpose()?;
    for row in 0..op.qkv.rows() {
        let mut values = qkv.row(row);
        for (index, head) in values.chunks_mut(size).take(query + kv).enumerate() {
            if let (Some(norm), Some(weights)) = (&op.norm, &weights) {
                rms_normalise(head, norm.epsilon, &weights(row)[if index < query { 0 } else { size }..]);
            }
            for pair in 0..size / 2 {
                let (cos, sin) = (rotations.at(row, 2 * pair), rotations.at(row, 2 * pair + 1));
                let (x, y) =
                    if op.pairing == Pairing::Adjacent { (2 * pair, 2 * pair + 1) } else { (pair, pair + size / 2) };
                (head[x], head[y]) = (head[x] * cos - head[y] * sin, head[x] * sin + head[y] * cos);
            }
        }
        qkv.set_from(row, 0, &values);
    }
    if let Some(append) = &op.append {
        let (mut cache, slots) = (Grid::read(&append.cache)?, Grid::read(&append.slots)?);
        for row in (0..op.qkv.rows()).filter(|&row| slots.at(row, 0) >= 0.0) {
            cache.set_from(slots.at(row, 0) as usize, 0, &qkv.row(row)[op.heads.query_width()..]);
        }
        cache.save()?;
    }
    qkv.save()
}

pub fn levels(op: &specflow::backend::ops::Levels) -> Result<()> {
    let (pixels, mut output) = (Grid::read(&op.pixels)?, Grid::read(&op.output)?);
    for row in 0..op.pixels.rows() {
        let colours = pixels.row(row);
        let level = |colour: &f64| ((colour.clamp(-1.0, 1.0) + 1.0) * 127.5).round_ties_even();
        let word = colours.iter().rfold(0.0, |word, colour| 256.0 * word + level(colour));
        output.set(row, 0, if colours.iter().all(|colour| colour.is_finite()) { word } else { -1.0 });
    }
    output.save()
}
