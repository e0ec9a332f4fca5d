use std::f64::consts::{PI, SQRT_2};

use anyhow::Result;
use specflow::backend::DType;
use specflow::backend::ops::{Activation, GATED_GROUP, Linear, Resample, Window};

use super::{Grid, dot, read_lookup};
use specflow::backend::cases::stage::PlainWeight;

fn activate(activation: Activation, values: Vec<f64>) -> Vec<f64> {
    let silu = |x: f64| x / (1.0 + (-x).exp());
    let gelu_tanh = |x: f64| 0.5 * x * (1.0 + ((2.0 / PI).sqrt() * (x + 0.044715 * x.powi(3))).tanh());
    match activation {
        Activation::None => values,
        Activation::GeluTanh => values.into_iter().map(gelu_tanh).collect(),
        Activation::GeluErf => values.into_iter().map(|x| 0.5 * x * (1.0 + libm::erf(x / SQRT_2))).collect(),
        Activation::Silu => values.into_iter().map(silu).collect(),
        Activation::SwiGlu => values
            .chunks(2 * GATED_GROUP)
            .flat_map(|group| (0..GATED_GROUP).map(|index| silu(group[index]) * group[GATED_GROUP + index]))
            .collect(),
    }
}

fn neighbourhood(window: Window, picture: &Grid, pixel: usize) -> Vec<f64> {
    let (stride, padding, repeat) = match window.resample {
        Resample::Same => (1, 1, 1),
        Resample::Halve => (2, 0, 1),
        Resample::Double => (1, 1, 2),
    };
    let [height, width] = window.size.map(|side| side as i64 * repeat);
    let (top, left) =
        (pixel as i64 / (width / stride) * stride - padding, pixel as i64 % (width / stride) * stride - padding);
    let tap = |(y, x): (i64, i64)| match (0..height).contains(&y) && (0..width).contains(&x) {
        true => picture.row((y / repeat * (width / repeat) + x / repeat) as usize),
        false => vec![0.0; picture.row(0).len()],
    };
    (top..top + 3).flat_map(|y| (left..left + 3).map(move |x| (y, x))).flat_map(tap).collect()
}

/// The values of a quantised row, from its bytes.
fn dequantise(bytes: &[f64], width: usize) -> Vec<f64> {
    let value = |col: usize| {
        let code = bytes[col] as i32;
        let (exponent, fraction) = (code >> 3 & 15, f64::from(code & 7) / 8.0);
        let magnitude = if exponent == 0 { fraction / 64.0 } else { (1.0 + fraction) * 2f64.powi(exponent - 7) };
        let scale = f32::from_le_bytes(std::array::from_fn(|byte| bytes[width + col / 128 * 4 + byte] as u8));
        f64::from(scale) * if code < 128 { magnitude } else { -magnitude }
    };
    (0..width).map(value).collect()
}

pub fn linear(op: &Linear, weights: &[PlainWeight]) -> Result<()> {
    for (product, weight) in op.products.iter().zip(weights) {
        let weight: Vec<Vec<f64>> = weight.rows().map(|row| row.iter().map(|value| value.to_f64()).collect()).collect();
        let (scale, bias) = (Grid::read_optional(&product.weight.scale)?, Grid::read_optional(&product.weight.bias)?);
        let gates = product.gate.as_ref().map(read_lookup).transpose()?;
        let (input, mut output) = (Grid::read(&product.input)?, Grid::read(&product.output)?);
        for row in 0..product.output.rows() {
            let input = op.window.map_or_else(|| input.row(row), |window| neighbourhood(window, &input, row));
            let is_quantised = product.input.dtype() == DType::E4m3;
            let input = if is_quantised { dequantise(&input, product.weight.inputs) } else { input };
            let gate = gates.as_ref().map(|gates| gates(row));
            let affine = |col: usize| {
                let scale = scale.as_ref().map_or(1.0, |scale| scale.at(0, col));
                scale * dot(&input, &weight[col]) + bias.as_ref().map_or(0.0, |bias| bias.at(0, col))
            };
            for (col, value) in activate(op.activation, (0..weight.len()).map(affine).collect()).into_iter().enumerate()
            {
                let residual = if op.accumulate { output.at(row, col) } else { 0.0 };
                output.set(row, col, residual + gate.as_ref().map_or(1.0, |gate| gate[col]) * value);
            }
        }
        output.save()?;
    }
    Ok(())
}
