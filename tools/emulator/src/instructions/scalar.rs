//! Instructions in which each lane works alone, on its own registers.

use std::array::from_fn;
use std::cmp::Ordering::{self, Equal, Greater, Less};

use anyhow::bail;
use half::bf16;

use super::{Decoded, Operands, Operation, Step, compute, effect};
use crate::global::SHARED_WINDOW;
use crate::ptx::Operand;
use crate::registers::Value;

/// The lane's function, of one to four operands.
macro_rules! lanewise {
    ($($name:ident($($source:ident: $type:ident),+);)+) => {$(
        fn $name<$($type: Value,)+ Output: Value>(
            operands: &mut Operands,
            function: impl Fn($($type),+) -> Output + Send + Sync + 'static,
        ) -> Decoded {
            let [target, $($source),+] = operands.slots()?;
            compute(move |registers, mask| {
                $(let $source = registers.get::<$type>($source);)+
                registers.set(target, mask, from_fn(|lane| function($($source[lane]),+)));
            })
        }
    )+};
}

lanewise! {
    unary(a: A);
    binary(a: A, b: B);
    ternary(a: A, b: B, c: C);
    quaternary(a: A, b: B, c: C, d: D);
}

/// Evaluates `$body` with `$T` as the integer type that `$name` stands for.
macro_rules! integer {
    ($name:expr, $T:ident => $body:expr) => {
        integer!($name, $T => $body; "s16" => i16, "s32" => i32, "s64" => i64,
            "u16" | "b16" => u16, "u32" | "b32" => u32, "u64" | "b64" => u64)
    };
    ($name:expr, $T:ident => $body:expr; $($pattern:pat => $type:ty),+) => {
        match $name {
            $($pattern => {
                type $T = $type;
                $body
            })+
            _ => Ok(None),
        }
    };
}

/// Rounds to nearest, ties to even, and saturates.
fn to_e4m3(value: f32) -> u16 {
    let (sign, magnitude) = (u16::from(value.is_sign_negative()) << 7, value.abs().min(448.0));
    let exponent = ((magnitude.to_bits() >> 23) as i32 - 127).max(-6);
    let steps = (magnitude * 2f32.powi(3 - exponent)).round_ties_even() as u16;
    if value.is_nan() { 0x7f } else { sign | (8 * (exponent + 6) as u16 + steps) }
}

#[inline(always)]
pub fn to_bf16(value: f32) -> u32 {
    let bits = value.to_bits();
    if value.is_nan() { 0x7fff } else { bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16 }
}

/// The low and the high bf16 of a register.
#[inline(always)]
pub fn unpack_bf16(pair: u32) -> [f32; 2] {
    [f32::from_bits(pair << 16), f32::from_bits(pair & 0xffff_0000)]
}

/// A polynomial, because a call to the library would not be vectorised. Subnormal results are flushed to zero.
#[inline(always)]
fn exp2(x: f32) -> f32 {
    const ROUNDER: f32 = 12_582_912.0;
    const TAYLOR: [f32; 7] =
        [1.540_353e-4, 1.333_355_8e-3, 9.618_129e-3, 5.550_411e-2, 0.240_226_5, std::f32::consts::LN_2, 1.0];
    let shifted = x.clamp(-127.0, 128.0) + ROUNDER;
    let fraction = x.clamp(-127.0, 128.0) - (shifted - ROUNDER);
    let power = f32::from_bits(shifted.to_bits().wrapping_add(127) << 23);
    let result = TAYLOR.iter().fold(0f32, |sum, &term| sum.mul_add(fraction, term)) * power;
    if x < -126.0 { 0.0 } else { result }
}

/// The hardware's is good to about 11 bits, so this keeps no more.
#[inline(always)]
fn tanh(x: f32) -> f32 {
    let exact = 1.0 - 2.0 / (exp2(2.0 * std::f32::consts::LOG2_E * x) + 1.0);
    f32::from_bits(if x.abs() < 1.0 / 64.0 { x } else { exact }.to_bits() & !0x7ff)
}

fn permute_bytes(low: u32, high: u32, selectors: u32) -> u32 {
    let bytes = (u64::from(high) << 32 | u64::from(low)).to_le_bytes();
    u32::from_le_bytes(from_fn(|index| {
        let selector = selectors >> (4 * index);
        let byte = bytes[selector as usize & 7];
        if selector & 8 == 0 { byte } else { (byte as i8 >> 7) as u8 }
    }))
}

fn compare<T: Value + PartialOrd>(operands: &mut Operands, test: &str) -> Decoded {
    let orders: &[Ordering] = match &test[..2] {
        "eq" => &[Equal],
        "ne" => &[Less, Greater],
        "lt" | "lo" => &[Less],
        "le" | "ls" => &[Less, Equal],
        "gt" | "hi" => &[Greater],
        "ge" | "hs" => &[Greater, Equal],
        "nu" => &[Less, Equal, Greater],
        "na" => &[],
        _ => return Ok(None),
    };
    let [less, equal, greater] = [Less, Equal, Greater].map(|order| orders.contains(&order));
    let unordered = test.ends_with('u') || test == "nan";
    binary(operands, move |a: T, b: T| {
        let (below, level, above) = (a < b, a == b, a > b);
        below & less | level & equal | above & greater | !(below | level | above) & unordered
    })
}

/// A `mov` that packs two registers into one, or unpacks one.
fn move_halves(kind: &str, operands: &mut Operands, packs: bool) -> Decoded {
    let (whole, [low, high]) = (operands.slot(usize::from(!packs))?, operands.array(usize::from(packs))?);
    match (kind, packs) {
        ("b64", _) => {
            let moves = [(whole, low), (whole.high(), high)].map(|(a, b)| if packs { (a, b) } else { (b, a) });
            compute(move |registers, mask| {
                moves.into_iter().for_each(|(target, source)| registers.set(target, mask, *registers.row(source)))
            })
        }
        ("b32", true) => compute(move |registers, mask| {
            let (low, high) = (*registers.row(low), *registers.row(high));
            registers.set(whole, mask, from_fn(|lane| low[lane] & 0xffff | high[lane] << 16));
        }),
        ("b32", false) => compute(move |registers, mask| {
            let whole = *registers.row(whole);
            registers.set(low, mask, whole.map(|bits| bits as u16));
            registers.set(high, mask, whole.map(|bits| bits >> 16));
        }),
        _ => Ok(None),
    }
}

fn float(opcode: &[&str], operands: &mut Operands) -> Decoded {
    match *opcode {
        ["add", "f32"] | ["add", "rn", "f32"] => binary(operands, |a: f32, b: f32| a + b),
        ["sub", "f32"] => binary(operands, |a: f32, b: f32| a - b),
        ["mul", "f32"] | ["mul", "rn", "f32"] => binary(operands, |a: f32, b: f32| a * b),
        ["mul", "f64"] => binary(operands, |a: f64, b: f64| a * b),
        ["div", "rn" | "approx", "f32"] => binary(operands, |a: f32, b: f32| a / b),
        ["fma", "rn", "f32"] => ternary(operands, f32::mul_add),
        ["fma", "rn", "bf16x2"] => ternary(operands, |a, b, c| {
            let [a, b, c] = [a, b, c].map(unpack_bf16);
            to_bf16(a[0].mul_add(b[0], c[0])) | to_bf16(a[1].mul_add(b[1], c[1])) << 16
        }),
        ["max", "f32"] => binary(operands, f32::max),
        ["min", "f32"] => binary(operands, f32::min),
        ["abs", "f32"] => unary(operands, f32::abs),
        ["neg", "f32"] => unary(operands, |a: f32| -a),
        ["copysign", "f32"] => binary(operands, |sign: f32, magnitude: f32| magnitude.copysign(sign)),
        ["rcp", "rn", "f32"] => unary(operands, f32::recip),
        ["sqrt", "rn", "f32"] => unary(operands, f32::sqrt),
        ["rsqrt", "approx", "f32"] => unary(operands, |a: f32| a.sqrt().recip()),
        ["ex2", "approx", "ftz", "f32"] => unary(operands, exp2),
        ["tanh", "approx", "f32"] => unary(operands, tanh),
        ["setp", test, "f32"] => compare::<f32>(operands, test),
        ["cvt", "f32", "bf16"] => unary(operands, |bits| bf16::from_bits(bits).to_f32()),
        ["cvt", "rn", "bf16", "f32"] => unary(operands, to_bf16),
        ["cvt", "rn", "bf16x2", "f32"] => binary(operands, |high, low| to_bf16(high) << 16 | to_bf16(low)),
        ["cvt", "rn", "satfinite", "e4m3x2", "f32"] => binary(operands, |high, low| to_e4m3(high) << 8 | to_e4m3(low)),
        ["cvt", "rn", "f32", "f64"] => unary(operands, |a: f64| a as f32),
        ["cvt", "rn", "f32", "s32"] => unary(operands, |a: i32| a as f32),
        ["cvt", "rn", "f64", "s64"] => unary(operands, |a: i64| a as f64),
        ["cvt", "rni", "s32", "f32"] => unary(operands, |a: f32| a.round_ties_even() as i32),
        _ => Ok(None),
    }
}

#[allow(clippy::unnecessary_cast, reason = "the casts are needed for some of the types")]
pub fn decode(opcode: &[&str], operands: &mut Operands) -> Decoded {
    if let Some(operation) = float(opcode, operands)? {
        return Ok(Some(operation));
    }
    match *opcode {
        ["bra"] | ["bra", "uni"] => Ok(Some(Operation::Branch(operands.names.label(operands.at(0)?)?))),
        ["ret" | "exit"] => effect(|_, _, _| Ok(Step::Exit)),
        ["trap"] => effect(|_, _, _| bail!("the kernel traps")),

        ["mov", kind] if let Some(list) = operands.list.iter().position(|part| matches!(part, Operand::List(_))) => {
            move_halves(kind, operands, list == 1)
        }
        ["mov", kind] if kind.ends_with("64") => unary(operands, |a: u64| a),
        ["mov", _] => unary(operands, |a: u32| a),
        ["selp", kind] if kind.ends_with("64") => ternary(operands, |a: u64, b, first| if first { a } else { b }),
        ["selp", _] => ternary(operands, |a: u32, b, first| if first { a } else { b }),
        // Only shared addresses differ from generic ones here.
        ["cvta", "shared", "u64"] => unary(operands, |address: u64| address.wrapping_add(SHARED_WINDOW)),
        ["cvta", "to", "shared", "u64"] => unary(operands, |address: u64| address.wrapping_sub(SHARED_WINDOW)),
        ["cvta", .., "global" | "local" | "param", "u64"] => unary(operands, |address: u64| address),

        ["and", "pred"] => binary(operands, |a: bool, b: bool| a & b),
        ["or", "pred"] => binary(operands, |a: bool, b: bool| a | b),
        ["xor", "pred"] => binary(operands, |a: bool, b: bool| a ^ b),
        ["not", "pred"] => unary(operands, |a: bool| !a),
        ["and", kind] => integer!(kind, T => binary(operands, |a: T, b: T| a & b)),
        ["or", kind] => integer!(kind, T => binary(operands, |a: T, b: T| a | b)),
        ["xor", kind] => integer!(kind, T => binary(operands, |a: T, b: T| a ^ b)),
        ["not", kind] => integer!(kind, T => unary(operands, |a: T| !a)),
        ["neg", kind] => integer!(kind, T => unary(operands, T::wrapping_neg)),
        ["add", kind] => integer!(kind, T => binary(operands, T::wrapping_add)),
        ["sub", kind] => integer!(kind, T => binary(operands, T::wrapping_sub)),
        ["min", kind] => integer!(kind, T => binary(operands, <T as Ord>::min)),
        ["max", kind] => integer!(kind, T => binary(operands, <T as Ord>::max)),
        ["shl", kind] => integer!(kind, T => binary(operands, T::unbounded_shl)),
        ["shr", kind] => integer!(kind, T => binary(operands, T::unbounded_shr)),
        // The quotient of two 32-bit integers is exact in f64, whose division is vectorised.
        ["div", "s32"] => binary(operands, |a: i32, b: i32| (f64::from(a) / f64::from(b)) as i32),
        ["div", "u32"] => binary(operands, |a: u32, b: u32| (f64::from(a) / f64::from(b)) as u32),
        ["rem", kind] => integer!(kind, T => binary(operands, |a: T, b: T| a.checked_rem(b).unwrap_or(!0))),
        ["mul", "lo", kind] => integer!(kind, T => binary(operands, T::wrapping_mul)),
        ["mad", "lo", kind] => integer!(kind, T => ternary(operands, |a: T, b, c| a.wrapping_mul(b).wrapping_add(c))),
        ["mul", "hi", "s32"] => binary(operands, |a: i32, b: i32| ((i64::from(a) * i64::from(b)) >> 32) as i32),
        ["mul", "hi", "u32"] => binary(operands, |a: u32, b: u32| ((u64::from(a) * u64::from(b)) >> 32) as u32),
        ["mul", "wide", "u16"] => binary(operands, |a: u16, b: u16| u32::from(a) * u32::from(b)),
        ["mul", "wide", "s16"] => binary(operands, |a: i16, b: i16| i32::from(a) * i32::from(b)),
        ["mul", "wide", "u32"] => binary(operands, |a: u32, b: u32| u64::from(a) * u64::from(b)),
        ["mul", "wide", "s32"] => binary(operands, |a: i32, b: i32| i64::from(a) * i64::from(b)),
        ["mad", "wide", "u32"] => ternary(operands, |a: u32, b: u32, c| (u64::from(a) * u64::from(b)).wrapping_add(c)),
        ["setp", test, kind] => integer!(kind, T => compare::<T>(operands, test)),
        ["cvt", to, from] => integer!(to, To => integer!(from, From => unary(operands, |a: From| a as To))),
        ["prmt", "b32"] => ternary(operands, permute_bytes),
        ["bfi", kind] => integer!(kind, T => quaternary(operands, |bits: T, base: T, start: u32, len: u32| {
            let field = (!(!0 as T).unbounded_shl(len)).unbounded_shl(start);
            base & !field | bits.unbounded_shl(start) & field
        })),
        ["bfe", "u32"] => ternary(operands, |a: u32, start, len| a.unbounded_shr(start) & !u32::MAX.unbounded_shl(len)),
        _ => Ok(None),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn approximations_are_as_good_as_ptx_promises() {
        for x in (-12_500..12_700).map(|step| step as f32 / 100.0) {
            assert!((exp2(x) / x.exp2() - 1.0).abs() <= 2f32.powi(-21), "exp2({x})");
            assert!((tanh(x / 9.0) - (x / 9.0).tanh()).abs() <= 2f32.powi(-11) * (x / 9.0).tanh().abs(), "tanh({x})");
        }
        assert_eq!([f32::NEG_INFINITY, 0.0, 200.0].map(exp2), [0.0, 1.0, f32::INFINITY]);
        assert!(exp2(f32::NAN).is_nan() && tanh(f32::NAN).is_nan());
    }

    #[test]
    fn e4m3_rounds_to_even_and_saturates() {
        let values = [0.0, 1.0, 1.0625, 1.1875, -2.0, 448.0, 1e9, 2f32.powi(-9), 2f32.powi(-10), f32::NAN];
        assert_eq!(values.map(to_e4m3), [0, 0x38, 0x38, 0x3a, 0xc0, 0x7e, 0x7e, 1, 0, 0x7f]);
    }
}
