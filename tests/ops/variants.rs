//! Every kernel variant, and not only those that the other tests' shapes happen to get.

use std::collections::{BTreeSet, HashMap};

use specflow::backend::cases::compare::{Frames, check};
use specflow::backend::cases::linear::{Epilogue, LinearCase};
use specflow::backend::cases::stage::{Purpose, Stage};
use specflow::backend::cases::{Case, representative};
use specflow::backend::{Device, Diagnosis, Quantization, Variant};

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
