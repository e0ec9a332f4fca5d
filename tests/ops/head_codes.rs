//! The e4m3 queries and keys that a QKV product writes. The attention that reads them is with the other kinds.

use specflow::backend::fp8::VALUES;
use specflow::backend::ops::{Activation, Fused, HeadCodes, Heads, Linear, Op, Pairing, Rotate};
use specflow::backend::{DType, Device};

use crate::check_all;
use specflow::backend::cases::fp8::{Fp8Case, Inputs};
use specflow::backend::cases::fused::RotatedCase;
use specflow::backend::cases::head_codes::Coded;
use specflow::backend::cases::linear::{Epilogue, LinearCase};
use specflow::backend::cases::stage::{Purpose, Stage};
use specflow::backend::cases::{Case, Vectors};

on_every_device!(fp8: codes_follow_their_definition, values_stay_plain);

const GROUP: usize = HeadCodes::GROUP;

fn case(rows: &[usize], count: usize, size: usize) -> RotatedCase<Fp8Case> {
    let (heads, epilogue) = (Heads { query: count, kv: count, size }, Epilogue::biased(Activation::None));
    let linear = LinearCase { rows: rows.to_vec(), outputs: heads.width(), inputs: 144, epilogue };
    let linear = Fp8Case { linear, inputs: Inputs::Centred };
    RotatedCase { linear, heads, pairing: Pairing::Adjacent, norm: Vectors::Indexed }
}

/// On 132 SMs the last two get a tile each.
fn cases() -> [RotatedCase<Fp8Case>; 4] {
    [(&[1][..], 1), (&[130, 7], 3), (&[300, 17], 34), (&[1000, 250], 14)]
        .map(|(rows, count)| case(rows, count, HeadCodes::GPU_HEAD_SIZE))
}

/// Value `at` of a head after the transform.
fn transformed(head: &[f32], at: usize) -> f32 {
    let group = head.chunks(2).skip(at / GROUP).step_by(head.len() / GROUP).flatten();
    let term =
        |(index, &value): (usize, &f32)| if (index & at).count_ones().is_multiple_of(2) { value } else { -value };
    group.enumerate().map(term).sum::<f32>() / (GROUP as f32).sqrt()
}

fn run(device: &Device, linear: &Linear, rotate: &Rotate) {
    device.compile(vec![Fused::LinearRotate(linear.clone(), rotate.clone()).into()]).unwrap().run().unwrap();
}

fn check_codes(device: &Device, case: &RotatedCase<Fp8Case>) {
    const UNTOUCHED: u8 = 0xff;
    const MARGIN: usize = 16;
    /// Half a step of a normal code, and what a GPU's rounding of the plain head to bf16 adds up to.
    const ALLOWED: fn(f32) -> f32 = |expected| expected.abs() / 16.0 + 0.015;
    let Op::Fused(pair) = case.build(&mut Stage::new(device, Purpose::Checking)).unwrap() else {
        unreachable!("the case is a pair")
    };
    let Fused::LinearRotate(linear, rotate) = *pair else { unreachable!("it ends with a rotation") };
    let (rows, heads, width) = (rotate.qkv.rows(), case.heads, case.heads.rotated_width());
    run(device, &linear, &rotate);
    let plain = device.read_floats(&rotate.qkv).unwrap();

    let (frame, scales) = (device.zeros(DType::E4m3, rows + 2, width + MARGIN).unwrap(), [0.03, 0.07]);
    device.write(&frame, &vec![UNTOUCHED; frame.bytes()]).unwrap();
    let codes = Some(HeadCodes { codes: frame.slice_rows(1..rows + 1).slice_cols(0..width), scales });
    run(device, &linear, &Rotate { codes, ..rotate });
    for (index, code) in device.read::<u8>(&frame).unwrap().into_iter().enumerate() {
        let (row, col) = ((index / frame.stride()).wrapping_sub(1), index % frame.stride());
        if row >= rows || col >= width {
            assert_eq!(code, UNTOUCHED, "{case:?}: byte {index} is outside");
            continue;
        }
        let head = &plain[row * heads.width() + col - col % heads.size..][..heads.size];
        let expected = transformed(head, col % heads.size);
        let found = VALUES[usize::from(code)] * scales[col / heads.query_width()];
        assert!((found - expected).abs() <= ALLOWED(expected), "{case:?}: {found} at {row}, {col}, not {expected}");
    }
}

fn codes_follow_their_definition(device: &Device) {
    let cpu_only = [32, 64].map(|size| case(&[9, 4], 2, size)).into_iter().filter(|_| device.kind() == "cpu");
    cases().into_iter().chain(cpu_only).for_each(|case| check_codes(device, &case));
}

fn values_stay_plain(device: &Device) {
    check_all(device, &cases().map(Coded));
}

/// No normed head is longer than one that lies wholly in the group with the largest weights, and is level there.
#[test]
fn the_longest_head_takes_the_largest_code() {
    const SIZE: usize = HeadCodes::GPU_HEAD_SIZE;
    let in_first_group = |at: usize| (at / 2).is_multiple_of(SIZE / GROUP);
    let weights: [f32; SIZE] = std::array::from_fn(|at| if in_first_group(at) { -300.0 } else { 1.0 });
    let head: [f32; SIZE] = std::array::from_fn(|at| if in_first_group(at) { 2.0 * weights[at] } else { 0.0 });
    let code = transformed(&head, 0) / HeadCodes::scale_after_norm(SIZE, &weights);
    assert!((code + 448.0).abs() < 0.01, "{code}");
}
