//! The CPU's bf16 dot products: by the instruction where the processor has it, and else by its model.

use specflow::backend::cases::Case;
use specflow::backend::cases::fp8::{Fp8Case, Inputs};
use specflow::backend::cases::linear::{Epilogue, LinearCase};
use specflow::backend::cases::stage::{Purpose, Stage};
use specflow::backend::ops::{Activation, Linear, Op};
use specflow::backend::{DType, Device, Precision};

use crate::support::Tolerance;
use crate::{check_all, linear};

fn device() -> Device {
    Device::cpu_in(Precision::Bfloat16)
}

/// A case's inputs are exact in bf16, so the bounds are those of f32.
#[test]
fn gemms_match_their_definition() {
    let odd = |inputs| LinearCase { rows: vec![7, 2], outputs: 70, inputs, epilogue: Epilogue::default() };
    let odd_widths = [3, 13, 257, 2051].map(odd).into();
    check_all(&device(), &[linear::few_rows(), linear::small_widths(), linear::two_gemms(), odd_widths].concat());
}

#[test]
fn convolutions_match_their_definition() {
    check_all(&device(), &linear::convolution());
}

#[test]
fn inputs_are_rounded_to_nearest_even() {
    let one = half::bf16::ONE.to_le_bytes();
    let values = [1.0 + 1.0 / 256.0, 1.0 + 3.0 / 256.0, -1.004, 0.1, f32::MAX, f32::from_bits(u32::MAX)];
    let device = device();
    let (input, output) = (device.floats(DType::F32, 1, &values).unwrap(), device.zeros(DType::F32, 6, 1).unwrap());
    let weight = device.weight(&[&one], 1, None).unwrap();
    device.compile(vec![Op::Linear(Linear::new(&input, &weight, Activation::None, &output))]).unwrap().run().unwrap();
    let found = device.read_floats(&output).unwrap();
    assert_eq!(found[..5], values.map(|value| half::bf16::from_f32(value).to_f32())[..5]);
    assert!(found[5].is_nan());
}

#[test]
fn quantised_rows_are_rounded_too() {
    let linear = LinearCase { rows: vec![9, 3], outputs: 80, inputs: 272, epilogue: Epilogue::default() };
    let case = Fp8Case { linear, inputs: Inputs::Centred };
    let [found, expected] = [device(), Device::cpu()].map(|device| {
        let Op::Linear(op) = case.build(&mut Stage::new(&device, Purpose::Checking)).unwrap() else { unreachable!() };
        device.compile(vec![Op::Linear(op.clone())]).unwrap().run().unwrap();
        op.gemms.iter().flat_map(|gemm| device.read_floats(&gemm.output).unwrap()).collect::<Vec<_>>()
    });
    Tolerance { worst: 0.012, rms: 0.003 }.check("the outputs", &found, &expected);
}
