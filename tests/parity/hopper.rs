//! A whole edit and a whole episode on Hopper's kernels, against the CPU at the same quantization.

use specflow::backend::{Device, DeviceId, KernelChoice, Quantization};

use crate::case::{Case, allowed_error};
use crate::{edits, episodes};

/// Each with the kernels that must run.
const QUANTIZATIONS: [(Quantization, [&str; 3]); 3] = [
    (Quantization::None, ["linear_wgmma", "qkv_wgmma", "attention_wgmma"]),
    (Quantization::Fp8, ["linear_fp8_wgmma", "qkv_fp8_wgmma", "attention_wgmma"]),
    (Quantization::Fp8Attention, ["linear_fp8_wgmma", "_codes", "attention_fp8_wgmma"]),
];

/// `run` gives tensors under the names that they have in the case.
fn compare(case: &Case, run: impl Fn(&Device) -> Vec<(String, Vec<f32>)>) {
    // The fixtures are too narrow to get these by default.
    let preferences = ["gemm=wgmma", "convolution=wgmma"].map(|choice| choice.parse().unwrap()).into();
    let choice = KernelChoice { preferences, ..KernelChoice::default() };
    for (quantization, kernels) in QUANTIZATIONS {
        let devices = [Device::cpu(), DeviceId::Cuda(0).open_with(&choice).unwrap()];
        let [cpu, gpu] = devices.map(|device| device.with_quantization(quantization).unwrap());
        let (expected, found) = (run(&cpu), run(&gpu));
        assert!(!expected.is_empty() && expected.len() == found.len());
        for ((name, expected), (_, found)) in expected.iter().zip(&found) {
            case.tolerance(allowed_error(&gpu), name).check(&format!("{quantization:?} {name}"), found, expected);
        }
        for part in kernels.into_iter().chain(["convolution_wgmma"]) {
            assert!(gpu.kernels_used().iter().any(|kernel| kernel.contains(part)), "{quantization:?} ran no {part}");
        }
    }
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn an_edit_matches_the_cpu_on_cuda_fp8() {
    let case = Case::open("edit-one-picture");
    compare(&case, |device| vec![("latent".into(), edits::run(device, &case).latent.planar())]);
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn an_episode_matches_the_cpu_on_cuda_fp8() {
    let case = Case::open("episode-noise");
    // A random controller's logits are too close together for its greedy tokens to survive FP8.
    let thoughts: Vec<String> = case.get("thoughts");
    compare(&case, |device| {
        let hops = episodes::run(device, &case, 3, thoughts.clone()).hops;
        let recordings = hops.into_iter().map(|hop| hop.recording.unwrap()).enumerate();
        let tensors = recordings.flat_map(|(hop, recording)| {
            let logits = (hop < thoughts.len()).then(|| (format!("logits.{hop}"), recording.logits));
            logits.into_iter().chain([(format!("workspace.{hop}"), recording.workspace.planar())])
        });
        tensors.collect()
    });
}
