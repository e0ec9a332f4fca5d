//! The e4m3 format, the GEMMs that read it, and the ops that write quantised rows.

use specflow::backend::fp8::{SCALE_BLOCK, VALUES, dequantise_row, encode, quantised_cols};
use specflow::backend::ops::{Activation, NormKind, Op, Quantise};
use specflow::backend::{DType, Device, Tensor};

use crate::check_all;
use specflow::backend::cases::attention::AttentionCase;
use specflow::backend::cases::fp8::{Fp8Case, Inputs, quantised_copy};
use specflow::backend::cases::head_codes::Coded;
use specflow::backend::cases::linear::{Epilogue, LinearCase};
use specflow::backend::cases::rowwise::NormCase;
use specflow::backend::cases::stage::{Purpose, Stage};
use specflow::backend::cases::{Case, Vectors};

on_every_device!(fp8: gemms, tiles, streamed, quantise, norm, gelu, attention, rows_stand_alone);

const INPUTS: [Inputs; 3] = [Inputs::Centred, Inputs::Offset, Inputs::Awkward];

#[test]
fn encoding_finds_the_nearest_code_and_breaks_ties_to_even() {
    for code in 0..126u8 {
        let [low, high] = [code, code + 1].map(|code| VALUES[usize::from(code)]);
        let middle = low.midpoint(high);
        let found = [low, middle.next_down(), middle, middle.next_up(), -high].map(encode);
        assert_eq!(found, [code, code, code + code % 2, code + 1, 129 + code]);
    }
    assert_eq!([1e9, f32::NEG_INFINITY, 1e-40, f32::NAN].map(encode), [126, 254, 0, 127]);
}

fn case(rows: &[usize], [outputs, inputs]: [usize; 2], epilogue: Epilogue, kind: Inputs) -> Fp8Case {
    Fp8Case { linear: LinearCase { rows: rows.to_vec(), outputs, inputs, epilogue }, inputs: kind }
}

/// Each is a kernel of its own.
fn epilogues() -> [Epilogue; 4] {
    let swiglu = Epilogue { activation: Activation::SwiGlu, ..Epilogue::default() };
    [Epilogue::default(), Epilogue::gated_residual(), Epilogue::biased(Activation::GeluTanh), swiglu]
}

fn gemms(device: &Device) {
    let mut cases = vec![case(&[9], [64, 12288], Epilogue::default(), Inputs::Offset)];
    for (rows, shape) in [(&[1][..], [16, 16]), (&[130], [272, 576]), (&[300, 17], [384, 1280])] {
        cases.extend(INPUTS.iter().flat_map(|&kind| epilogues().map(|epilogue| case(rows, shape, epilogue, kind))));
    }
    check_all(device, &cases);
}

/// On 132 SMs these get the four tiles that `gemms` does not.
fn tiles(device: &Device) {
    let cases = [(612, 2128), (612, 4240), (2404, 784), (3684, 784)]
        .map(|(rows, outputs)| epilogues().map(|epilogue| case(&[rows], [outputs, 272], epilogue, Inputs::Awkward)));
    check_all(device, cases.as_flattened());
}

fn streamed(device: &Device) {
    let mut cases = Vec::new();
    for (rows, shape) in [(&[1][..], [48, 4096]), (&[7], [32, 16]), (&[16], [144, 576]), (&[21, 3], [32, 2320])] {
        for epilogue in epilogues().into_iter().chain([Epilogue { f32_output: true, ..Epilogue::default() }]) {
            cases.extend(INPUTS.map(|kind| case(rows, shape, Epilogue { streams_weights: true, ..epilogue }, kind)));
        }
    }
    check_all(device, &cases);
}

fn output_of(op: &mut Op) -> &mut Tensor {
    match op {
        Op::Norm(op) => &mut op.output,
        Op::Attention(op) => &mut op.output,
        Op::Linear(op) => &mut op.gemms[0].output,
        _ => unreachable!("no other op is tried"),
    }
}

fn run(device: &Device, op: &mut Op) -> Vec<f32> {
    device.compile(vec![op.clone()]).unwrap().run().unwrap();
    device.read_floats(output_of(op)).unwrap()
}

/// Holds the rows that an op quantises against `plain`, apart from those that are NaN there.
fn check_quantised(device: &Device, plain: &Tensor, op: impl FnOnce(Tensor) -> Op) {
    const UNTOUCHED: u8 = 0xa5;
    let (rows, width, cols) = (plain.rows(), plain.cols(), quantised_cols(plain.cols()));
    let frame = device.zeros(DType::E4m3, rows + 2, cols).unwrap();
    device.write(&frame, &vec![UNTOUCHED; frame.bytes()]).unwrap();
    device.compile(vec![op(frame.slice_rows(1..rows + 1))]).unwrap().run().unwrap();
    let (bytes, expected) = (device.read::<u8>(&frame).unwrap(), device.read_floats(plain).unwrap());
    let is_untouched = |bytes: &[u8]| bytes.iter().all(|&byte| byte == UNTOUCHED);
    assert!(is_untouched(&bytes[..cols]) && is_untouched(&bytes[(rows + 1) * cols..]), "{plain:?}");
    let pairs = bytes.chunks(cols).skip(1).zip(expected.chunks(width)).enumerate();
    for (index, (row, expected)) in pairs.filter(|(_, (_, expected))| !expected[0].is_nan()) {
        assert!(is_untouched(&row[width + 4 * width.div_ceil(SCALE_BLOCK)..]), "row {index} of {plain:?}");
        let mut found = vec![0.0; width];
        dequantise_row(row, &mut found);
        for (found, expected) in found.chunks(SCALE_BLOCK).zip(expected.chunks(SCALE_BLOCK)) {
            // Half a step of a normal code and of a subnormal one, and a little for bf16's own rounding.
            let floor = expected.iter().fold(1e-30, |largest, value| value.abs().max(largest)) / 448.0 / 960.0;
            for (found, expected) in found.iter().zip(expected) {
                let allowed = expected.abs() / 15.0 + floor;
                assert!((found - expected).abs() <= allowed, "row {index} of {plain:?}: {found}, not {expected}");
            }
        }
    }
}

fn check_producer(device: &Device, case: &dyn Case) {
    let mut op = case.build(&mut Stage::new(device, Purpose::Checking)).unwrap();
    assert!(run(device, &mut op).iter().any(|value| value.is_normal()), "{case:?}");
    check_quantised(device, &output_of(&mut op).clone(), |quantised| {
        *output_of(&mut op) = quantised;
        op
    });
}

fn quantise(device: &Device) {
    for (shape, kind) in
        [[1, 16], [37, 576], [11, 12288]].into_iter().flat_map(|shape| INPUTS.map(|kind| (shape, kind)))
    {
        let mut stage = Stage::new(device, Purpose::Checking);
        let input = kind.make(&mut stage, shape).unwrap();
        stage
            .edit(&input, |row, values| values.iter_mut().filter(|_| row == 6).for_each(|value| *value = f32::NAN))
            .unwrap();
        check_quantised(device, &input, |output| Op::Quantise(Quantise { input: input.clone(), output }));
    }
}

fn norm(device: &Device) {
    for width in [64, 128, 384, 576, 3072, 3584] {
        for (kind, shift) in [(NormKind::Layer, Some(Vectors::Indexed)), (NormKind::Rms, None)] {
            let scale = Vectors::Indexed;
            check_producer(device, &NormCase { kind, shape: [37, width], scale, shift, mean: 1.0, silu: false });
        }
    }
}

fn gelu(device: &Device) {
    for (rows, outputs) in [(1, 16), (130, 512), (300, 336), (3684, 784)] {
        for kind in INPUTS {
            check_producer(device, &case(&[rows], [outputs, 272], Epilogue::biased(Activation::GeluTanh), kind));
        }
    }
}

fn attention(device: &Device) {
    for sequences in [vec![[1, 0]], vec![[45, 143], [0, 0], [300, 7]]] {
        let case = AttentionCase { heads: 3, size: SCALE_BLOCK, sequences, score_deviation: 2.0 };
        check_producer(device, &case);
        check_producer(device, &Coded(case));
    }
}

/// A row's bits are the same in a batch of any size, and between rows of NaN.
fn rows_stand_alone(device: &Device) {
    const KEPT: usize = 3;
    let shape @ [outputs, inputs] = [2128, 2320];
    for (rows, streams_weights) in [(612, false), (16, true)] {
        let mut stage = Stage::new(device, Purpose::Checking);
        let epilogue = Epilogue { streams_weights, ..Epilogue::default() };
        let Op::Linear(linear) = case(&[rows], shape, epilogue, Inputs::Centred).build(&mut stage).unwrap() else {
            unreachable!("the case is a linear")
        };
        let plain = Inputs::Awkward.make(&mut stage, [rows, inputs]).unwrap();
        let kept_row = |count: usize| {
            let (mut linear, plain) = (linear.clone(), plain.slice_rows(0..count));
            let gemm = &mut linear.gemms[0];
            gemm.input = if streams_weights { plain } else { quantised_copy(&stage, &plain, Inputs::Awkward).unwrap() };
            gemm.output = gemm.output.slice_rows(0..count);
            run(device, &mut Op::Linear(linear))[KEPT * outputs..][..outputs].to_vec()
        };
        let among_few = kept_row(KEPT + 1);
        stage
            .edit(&plain, |row, values| values.iter_mut().filter(|_| row != KEPT).for_each(|value| *value = f32::NAN))
            .unwrap();
        assert!(kept_row(rows) == among_few, "streamed: {streams_weights}");
    }
}
