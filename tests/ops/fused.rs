//! Products that take in a neighbouring op. Decoding's attention is with the other kinds.

use specflow::backend::ops::{Activation, Fused, Heads, Linear, Op, Pairing, Rotate};
use specflow::backend::{Device, Quantization};

use crate::check_all;
use specflow::backend::cases::fp8::{Fp8Case, Inputs};
use specflow::backend::cases::fused::{DecodeCase, NormedCase, RotatedCase};
use specflow::backend::cases::linear::{Epilogue, LinearCase};
use specflow::backend::cases::stage::{Purpose, Stage};
use specflow::backend::cases::{Case, Vectors};

on_every_device!(cases: rotated);
on_every_device!(normed, normed_rows_stand_alone, rotated_rows_stand_alone);
on_every_device!(fp8: normed_in_fp8, normed_rows_stand_alone_in_fp8, rotated_in_fp8);

fn normed_case(device: &Device, [rows, outputs, inputs]: [usize; 3], epilogue: Epilogue) -> NormedCase {
    let epilogue = Epilogue { streams_weights: true, ..epilogue };
    NormedCase {
        linear: LinearCase { rows: vec![rows], outputs, inputs, epilogue },
        quantization: device.quantization(),
    }
}

fn normed_in_fp8(device: &Device) {
    normed(device);
}

fn normed_rows_stand_alone_in_fp8(device: &Device) {
    normed_rows_stand_alone(device);
}

fn normed(device: &Device) {
    let mut shapes = vec![[1, 48, 4096], [3, 144, 16], [8, 32, 5120], [9, 272, 576], [16, 48, 2320], [37, 64, 1040]];
    if device.quantization() == Quantization::None {
        shapes.extend([[5, 80, 8], [11, 64, 2056]]);
    }
    let swiglu = Epilogue { activation: Activation::SwiGlu, ..Epilogue::default() };
    let epilogues = [Epilogue::default(), Epilogue::biased(Activation::None), swiglu];
    let cases = shapes.into_iter().flat_map(|shape| epilogues.map(|epilogue| normed_case(device, shape, epilogue)));
    check_all(device, &cases.collect::<Vec<_>>());
}

/// A row's bits are the same alone, and anywhere among rows of NaN.
fn normed_rows_stand_alone(device: &Device) {
    const KEPT: usize = 27;
    let mut stage = Stage::new(device, Purpose::Checking);
    let case = normed_case(device, [40, 2128, 4368], Epilogue::biased(Activation::None));
    let Op::Fused(pair) = case.build(&mut stage).unwrap() else { unreachable!("the case is a pair") };
    let Fused::NormLinear(norm, linear) = *pair else { unreachable!("it starts with a norm") };
    let spoil = |row, values: &mut [f32]| values.iter_mut().filter(|_| row != KEPT).for_each(|value| *value = f32::NAN);
    stage.edit(&norm.input, spoil).unwrap();
    let [alone, among_few, among_many] = [KEPT..KEPT + 1, KEPT - 2..KEPT + 5, 0..40].map(|rows| {
        let (mut norm, mut part) = (norm.clone(), linear.clone());
        let product = &mut part.products[0];
        for tensor in [&mut norm.input, &mut norm.output, &mut product.input, &mut product.output] {
            *tensor = tensor.slice_rows(rows.clone());
        }
        device.compile(vec![Fused::NormLinear(norm, part).into()]).unwrap().run().unwrap();
        device.read_floats(&linear.products[0].output.slice_rows(KEPT..KEPT + 1)).unwrap()
    });
    assert!(alone == among_few && alone == among_many);
}

fn rotated() -> Vec<RotatedCase<LinearCase>> {
    let case = |rows: &[usize], heads: Heads, inputs, epilogue, pairing, norm| {
        let linear = LinearCase { rows: rows.to_vec(), outputs: heads.width(), inputs, epilogue };
        RotatedCase { linear, heads, pairing, norm }
    };
    let heads = |count, size| Heads { query: count, kv: count, size };
    let (biased, adjacent, indexed) = (Epilogue::biased(Activation::None), Pairing::Adjacent, Vectors::Indexed);
    vec![
        case(&[1], heads(1, 128), 16, Epilogue::default(), adjacent, Vectors::One),
        case(&[130, 7], heads(3, 128), 592, Epilogue { scale: true, ..biased }, adjacent, indexed),
        // On 132 SMs these get a tile each, and some blocks take three turns.
        case(&[300, 17], heads(34, 128), 144, biased, adjacent, indexed),
        case(&[1000, 250], heads(14, 128), 144, biased, adjacent, indexed),
        // No kernel fuses these.
        case(&[70, 16], heads(4, 32), 128, biased, adjacent, indexed),
        case(&[70], heads(2, 128), 272, biased, Pairing::Halves, indexed),
        case(&[70], Heads { kv: 1, ..heads(4, 128) }, 272, biased, adjacent, indexed),
    ]
}

fn rotated_in_fp8(device: &Device) {
    let quantised = |RotatedCase { linear, heads, pairing, norm }: RotatedCase<LinearCase>| {
        // The weights bring their own scales.
        let linear = LinearCase { epilogue: Epilogue { scale: false, ..linear.epilogue }, ..linear };
        RotatedCase { linear: Fp8Case { linear, inputs: Inputs::Centred }, heads, pairing, norm }
    };
    check_all(device, &rotated().into_iter().map(quantised).collect::<Vec<_>>());
}

/// The first product's bits do not change with the tile, which the second product changes on 132 SMs.
fn rotated_rows_stand_alone(device: &Device) {
    let (mut case, mut stage) = (rotated().remove(2), Stage::new(device, Purpose::Checking));
    case.linear.rows = vec![250, 17];
    let Op::Fused(pair) = case.build(&mut stage).unwrap() else { unreachable!("the case is a pair") };
    let Fused::LinearRotate(mut linear, mut rotate) = *pair else { unreachable!("it ends with a rotation") };
    let first_product = |linear: &Linear, rotate: &Rotate| {
        device.compile(vec![Fused::LinearRotate(linear.clone(), rotate.clone()).into()]).unwrap().run().unwrap();
        device.read_floats(&linear.products[0].output).unwrap()
    };
    let together = first_product(&linear, &rotate);
    linear.products.pop();
    let index = rotate.norm.as_mut().and_then(|norm| norm.weights.index.as_mut()).unwrap();
    for tensor in [&mut rotate.qkv, &mut rotate.rotations, index] {
        *tensor = tensor.slice_rows(0..case.linear.rows[0]);
    }
    assert!(first_product(&linear, &rotate) == together);
}

#[test]
fn a_pair_must_pass_a_tensor_along() {
    let device = Device::cpu();
    let mut stage = Stage::new(&device, Purpose::Checking);
    let mut parts = |case: &dyn Case| match case.build(&mut stage).unwrap() {
        Op::Fused(pair) => pair.parts(),
        _ => unreachable!("the cases are pairs"),
    };
    let heads = Heads { query: 2, kv: 1, size: 32 };
    let decode = DecodeCase { heads, texts: vec![[1, 5]], pairing: Pairing::Halves, norm: None, score_deviation: 1.0 };
    for case in [&normed_case(&device, [1, 16, 16], Epilogue::default()) as &dyn Case, &rotated()[0], &decode] {
        let ([first, _], [_, stranger]) = (parts(case), parts(case));
        let refusal = device.compile(vec![Fused::of(first, stranger).unwrap().into()]).err().unwrap();
        assert!(refusal.root_cause().to_string().contains("must read what the first writes"), "{case:?}");
    }
}
