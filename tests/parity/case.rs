//! One case of `tests/fixtures/expected`.

use std::path::PathBuf;

use image::RgbImage;
use serde::de::DeserializeOwned;
use serde_json::Value;
use specflow::backend::{Device, Quantization};
use specflow::engine::{Limits, Model};
use specflow::models::latent::Latent;
use specflow::weights::Folder;

use crate::support::{Tolerance, shaped_tensor, test_file};

pub const LIMITS: Limits = Limits {
    max_model_len: 1024,
    max_num_seqs: 1,
    max_num_batched_tokens: 1024,
    memory_utilization: 0.9,
    prefix_caching: true,
    num_speculative_tokens: 7,
};

/// Tolerances of the worst and of the rms error, as multiples of the stock libraries' own bf16 error on that output.
pub const F32_ERROR: [f32; 2] = [0.002, 0.002];
pub const BF16_ERROR: [f32; 2] = [2.5, 1.5];
const FP8_ERROR: [f32; 2] = [12.0, 8.0];
const FP8_ATTENTION_ERROR: [f32; 2] = [12.0, 10.0];

pub fn allowed_error(device: &Device) -> [f32; 2] {
    match (device.quantization(), device.kind()) {
        (Quantization::Fp8, _) => FP8_ERROR,
        (Quantization::Fp8Attention, _) => FP8_ATTENTION_ERROR,
        (Quantization::None, "cpu") => F32_ERROR,
        (Quantization::None, _) => BF16_ERROR,
    }
}

pub fn fixture(name: &str) -> PathBuf {
    let root = std::env::var_os("SPECFLOW_FIXTURES").map_or_else(|| test_file("fixtures"), PathBuf::from);
    root.canonicalize().unwrap().join(name)
}

pub fn pipeline() -> Model {
    Model::open(Folder::new(fixture("edit"))).unwrap().without_controller()
}

pub struct Case {
    name: &'static str,
    pub fields: Value,
}

impl Case {
    pub fn open(name: &'static str) -> Self {
        Self {
            name,
            fields: serde_json::from_slice(&std::fs::read(fixture(&format!("expected/{name}.json"))).unwrap()).unwrap(),
        }
    }

    pub fn get<T: DeserializeOwned>(&self, field: &str) -> T {
        T::deserialize(&self.fields[field]).unwrap_or_else(|error| panic!("{} {field}: {error}", self.name))
    }

    pub fn path(&self, field: &str) -> PathBuf {
        fixture(&self.get::<String>(field))
    }

    pub fn picture(&self) -> RgbImage {
        specflow::picture::open(self.path("picture")).unwrap()
    }

    pub fn pictures(&self) -> Vec<RgbImage> {
        self.get::<Vec<String>>("pictures").iter().map(|name| specflow::picture::open(fixture(name)).unwrap()).collect()
    }

    pub fn tensor(&self, name: &str) -> (Vec<usize>, Vec<f32>) {
        shaped_tensor(&fixture(&format!("expected/{}.safetensors", self.name)), name)
    }

    pub fn latent(&self, name: &str) -> Latent {
        let (shape, values) = self.tensor(name);
        Latent::from_planar([shape[1], shape[2]], &values)
    }

    #[track_caller]
    pub fn check(&self, device: &Device, name: &str, found: &[f32]) {
        self.check_within(allowed_error(device), name, found);
    }

    #[track_caller]
    pub fn check_within(&self, multiples: [f32; 2], name: &str, found: &[f32]) {
        self.tolerance(multiples, name).check(&format!("{} {name}", self.name), found, &self.tensor(name).1);
    }

    pub fn tolerance(&self, [worst, rms]: [f32; 2], name: &str) -> Tolerance {
        let (expected, stock) =
            (self.tensor(name).1, |kind| self.fields["bf16_error"][name][kind].as_f64().unwrap() as f32);
        let size = (expected.iter().map(|value| value * value).sum::<f32>() / expected.len() as f32).sqrt();
        Tolerance { worst: worst * stock("max_abs"), rms: rms * stock("relative_rms") * size }
    }
}
