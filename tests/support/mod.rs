//! What several test crates share.

#![allow(dead_code, reason = "each test crate uses a part")]

use std::path::{Path, PathBuf};

use safetensors::SafeTensors;
use safetensors::tensor::TensorView;

/// Makes `NAME::cpu`, `NAME::cuda` and `NAME::portable` of each named function that takes a device.
/// After `cases:`, each function lists cases for the crate's `check_all` instead.
/// After `fp8:`, each gets the device in FP8, as `NAME::cpu` and `NAME::cuda_fp8`, which fails on all cards but Hopper.
#[macro_export]
macro_rules! on_every_device {
    (cases: $($cases:ident),+ $(,)?) => {
        $(on_every_device!($cases => |device| $crate::check_all(device, &super::$cases()));)+
    };
    (fp8: $($test:ident),+ $(,)?) => {
        $(mod $test {
            use specflow::backend::{Device, Quantization};

            #[test]
            fn cpu() {
                super::$test(&Device::cpu().with_quantization(Quantization::Fp8).unwrap());
            }

            #[test]
            #[ignore = "needs a Hopper GPU"]
            fn cuda_fp8() {
                super::$test(&Device::cuda().unwrap().with_quantization(Quantization::Fp8).unwrap());
            }
        })+
    };
    ($($test:ident),+ $(,)?) => {
        $(on_every_device!($test => super::$test);)+
    };
    ($test:ident => $body:expr) => {
        mod $test {
            use specflow::backend::Device;

            const BODY: fn(&Device) = $body;

            #[test]
            fn cpu() {
                BODY(&Device::cpu());
            }

            #[test]
            #[ignore = "needs a GPU"]
            fn cuda() {
                BODY(&Device::cuda().unwrap());
            }

            #[test]
            #[ignore = "needs a GPU"]
            fn portable() {
                BODY(&Device::cuda_portable().unwrap());
            }
        }
    };
}

/// A file below `tests/`. Cargo runs tests in the package's root.
pub fn test_file(name: &str) -> PathBuf {
    Path::new("tests").join(name)
}

pub fn tensor(file: &Path, name: &str) -> Vec<f32> {
    shaped_tensor(file, name).1
}

/// The shape and the values of an f32 tensor in a safetensors file.
pub fn shaped_tensor(file: &Path, name: &str) -> (Vec<usize>, Vec<f32>) {
    let bytes = std::fs::read(file).unwrap();
    let tensors = SafeTensors::deserialize(&bytes).unwrap();
    let view = tensors.tensor(name).unwrap();
    assert_eq!(view.dtype(), safetensors::Dtype::F32, "{name}");
    (view.shape().to_vec(), bytemuck::pod_collect_to_vec(view.data()))
}

/// Bounds on the absolute error of the worst element, and on the root of the mean squared error.
#[derive(Clone, Copy, Debug)]
pub struct Tolerance {
    pub worst: f32,
    pub rms: f32,
}

impl Tolerance {
    /// Fails on NaN. With `--nocapture` it shows how much room the tolerance leaves.
    #[track_caller]
    pub fn check(self, what: &str, found: &[f32], expected: &[f32]) {
        assert!(
            !expected.is_empty() && found.len() == expected.len(),
            "{what}: {} values, not {}",
            found.len(),
            expected.len()
        );
        let errors = found.iter().zip(expected).map(|(found, expected)| (found - expected).abs());
        let rms =
            (errors.clone().map(|error| f64::from(error).powi(2)).sum::<f64>() / found.len() as f64).sqrt() as f32;
        let worst = errors.fold(0.0, f32::max);
        println!("{what}: worst {worst:.2e} of {:.2e}, rms {rms:.2e} of {:.2e}", self.worst, self.rms);
        assert!(worst <= self.worst && rms <= self.rms, "{what}: worst error {worst}, rms {rms}, against {self:?}");
    }
}

/// A property test's settings: seeded, and quick.
pub fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(0x5bec_f10e);
    proptest::test_runner::Config { cases, rng_seed, failure_persistence: None, ..Default::default() }
}

/// Writes a random LoRA of rank 2 for each matrix in a checkpoint's folder whose name has one of `parts`.
pub fn write_lora(checkpoint: &Path, parts: &[&str], seed: u32, file: &Path) {
    let files = std::fs::read_dir(checkpoint).unwrap().map(|entry| entry.unwrap().path());
    let mut factors = Vec::new();
    for bytes in files.filter(|path| path.extension().is_some_and(|ending| ending == "safetensors")).map(std::fs::read)
    {
        for (name, weight) in SafeTensors::deserialize(&bytes.unwrap()).unwrap().iter() {
            let (Some(module), &[rows, cols]) = (name.strip_suffix(".weight"), weight.shape()) else { continue };
            for (side, shape) in [("A", [2, cols]), ("B", [rows, 2])]
                .into_iter()
                .filter(|_| parts.iter().any(|part| name.contains(part)))
            {
                let value = |index: usize| 0.2 * ((index * index + name.len()) as f32 * (0.37 + seed as f32)).sin();
                factors.push((
                    format!("{module}.lora_{side}.weight"),
                    shape,
                    (0..shape[0] * shape[1]).map(value).collect::<Vec<_>>(),
                ));
            }
        }
    }
    let view = |shape: &[usize; 2], values| TensorView::new(safetensors::Dtype::F32, shape.to_vec(), values).unwrap();
    let views = factors.iter().map(|(name, shape, values)| (name, view(shape, bytemuck::cast_slice(values))));
    safetensors::serialize_to_file(views, None, file).unwrap();
}
