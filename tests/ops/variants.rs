//! Every kernel variant, and not only those that the other tests' shapes happen to get.

use std::collections::{BTreeSet, HashMap};

use specflow::backend::cases::compare::{Frames, check};
use specflow::backend::cases::linear::{Epilogue, LinearCase};
use specflow::backend::cases::quantised::Quantised;
use specflow::backend::cases::rowwise::NormCase;
use specflow::backend::cases::stage::{Purpose, Stage};
use specflow::backend::cases::{Case, Vectors, representative};
use specflow::backend::fp8::SCALE_BLOCK;
use specflow::backend::ops::{Activation, Linear, NormKind, Op};
use specflow::backend::{Device, Diagnosis, Quantization, Variant};

use crate::support::Tolerance;

fn variants(device: &Device, case: &dyn Case) -> Vec<Variant> {
    device.variants(&case.build(&mut Stage::new(device, Purpose::Timing)).unwrap())
}

/// A kernel that failed would give way to another, and every other test would pass without it.
#[test]
#[ignore = "needs a GPU"]
fn cuda_kernels_have_all_passed_their_check() {
    let diagnosis = Diagnosis::run(false).unwrap();
    let is_hopper = diagnosis.gpu.contains("sm_90");
    let needs_hopper = |kernel: &str| ["wgmma", "fp8", "quantise"].iter().any(|mark| kernel.contains(mark));
    let built = diagnosis.kernels.iter().flat_map(|module| module.kernels);
    let due: BTreeSet<_> = built.filter(|kernel| is_hopper || !needs_hopper(kernel)).collect();
    let wrong: Vec<_> = due.iter().map(|&&kernel| (kernel, diagnosis.checks.get(kernel))).collect();
    let wrong: Vec<_> = wrong.into_iter().filter(|(_, verdict)| *verdict != Some(&None)).collect();
    assert!(!due.is_empty() && wrong.is_empty(), "{wrong:#?}");
}

/// `tune` and the batch choose freely within a family.
#[test]
#[ignore = "needs a GPU"]
fn cuda_variants_are_right_and_those_of_a_family_give_the_same_bits() {
    let device = Device::cuda().unwrap();
    for case in representative(&device) {
        let (expected, mut bits) = (Frames::from_cpu_backend(&*case).unwrap(), HashMap::new());
        for variant in variants(&device, &*case) {
            let (device, name) = (device.preferring(&variant), format!("{}={}", variant.op, variant.name));
            assert_eq!(variants(&device, &*case)[0].name, variant.name);
            check(&device, &*case, &expected).unwrap_or_else(|error| panic!("{name} on {case:?}: {error:#}"));
            let found = Frames::from_device(&device, &*case).unwrap().bits();
            assert!(*bits.entry(variant.family).or_insert_with(|| found.clone()) == found, "{name} on {case:?}");
        }
    }
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn cuda_fp8_cards_give_shapes_the_tile_that_suits_them() {
    let chosen = |device: &Device, rows: &[usize], outputs, inputs| {
        variants(device, &LinearCase { rows: rows.to_vec(), outputs, inputs, epilogue: Epilogue::default() })[0].name
    };
    let (hopper, portable) = (Device::cuda().unwrap(), Device::cuda_portable().unwrap());
    assert_eq!(chosen(&hopper, &[512, 16], 128, 520), "mma_32x32");
    assert_eq!(chosen(&hopper, &[512], 3072, 3080), "wgmma_96x2");
    assert_eq!(chosen(&portable, &[2048, 512], 3072, 3080), "mma_128x64");
}

#[test]
#[ignore = "needs a GPU"]
fn portable_kernels_refuse_fp8() {
    let refusal = Device::cuda_portable().unwrap().with_quantization(Quantization::Fp8).err().unwrap();
    assert!(refusal.to_string().contains("Hopper"), "{refusal}");
}

/// The norm's blocks differ in size, so a GEMM that took the first block's scale for all of them would be far off.
#[test]
#[ignore = "needs a Hopper GPU"]
fn cuda_fp8_gemms_that_need_one_scale_get_it_from_their_norm() {
    const SHAPE: [usize; 2] = [37, 1168];
    let run = |device: &Device, family: Option<&str>| {
        let mut stage = Stage::new(device, Purpose::Checking);
        let norm =
            NormCase { kind: NormKind::Layer, shape: SHAPE, scale: Vectors::One, shift: None, mean: 0.5, silu: false };
        let Op::Norm(norm) = Quantised(norm).build(&mut stage).unwrap() else { unreachable!() };
        stage.edit(&norm.scale.table, |_, scales| scales[..SCALE_BLOCK].fill(4.0)).unwrap();
        let weight = stage.quantised_weight(144, SHAPE[1], 0.0).unwrap();
        let output = device.zeros(device.activation_type(), SHAPE[0], weight.outputs).unwrap();
        let gemm =
            Op::Linear(Linear { reads_norm: true, ..Linear::new(&norm.output, &weight, Activation::None, &output) });
        let variant =
            family.map(|family| device.variants(&gemm).into_iter().find(|variant| variant.family == family).unwrap());
        let device = variant.map_or(device.clone(), |variant| device.preferring(&variant));
        device.compile(vec![Op::Norm(norm), gemm]).unwrap().run().unwrap();
        device.read_floats(&output).unwrap()
    };
    let (device, expected) = (Device::cuda().unwrap(), run(&Device::cpu(), None));
    for family in [None, Some("row_scale")] {
        Tolerance { worst: 0.3, rms: 0.06 }.check("the outputs", &run(&device, family), &expected);
        assert_eq!(device.kernels_used().contains(&"norm_3072_quantised_row_scale"), family.is_some());
    }
}

/// A lone op has no next GEMM, so no case reaches that prefetch.
#[test]
#[ignore = "needs a GPU"]
fn cuda_gemvs_that_prefetch_the_next_weights_change_no_bit() {
    let device = Device::cuda().unwrap();
    let run = |name: &str| {
        let (mut stage, epilogue) =
            (Stage::new(&device, Purpose::Checking), Epilogue { streams_weights: true, ..Epilogue::default() });
        let cases = [(200, 264), (40, 4400), (77, 12)].map(|(outputs, inputs)| LinearCase {
            rows: vec![3],
            outputs,
            inputs,
            epilogue,
        });
        let ops: Vec<_> = cases.iter().map(|case| case.build(&mut stage).unwrap()).collect();
        let variant = device.variants(&ops[0]).into_iter().find(|variant| variant.name == name).unwrap();
        device.preferring(&variant).compile(ops).unwrap().run().unwrap();
        stage.outputs.iter().map(|output| device.read::<u16>(&output.frame).unwrap()).collect::<Vec<_>>()
    };
    assert!(run("stream_8_next") == run("stream_8"));
}
