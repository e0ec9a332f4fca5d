//! What this build and this machine can do: `specflow doctor`.

use anyhow::Result;
use serde::Serialize;

use super::cuda::{self, Listing, Module, Verdicts};
use super::{Availability, Device, DeviceId, Precision};

#[derive(Serialize)]
pub struct Diagnosis {
    pub version: &'static str,
    pub commit: Option<&'static str>,
    /// What `--device auto` picks.
    pub device: &'static str,
    pub device_name: String,
    /// What its GEMMs multiply.
    pub dtype: Precision,
    pub free_bytes: usize,
    /// The GPU's highest, of its cores and of its memory.
    pub clocks_mhz: Option<[u32; 2]>,
    /// Which kernels the GPU runs, or why it is not used.
    pub gpu: String,
    /// The newest CUDA version that the driver supports.
    pub driver: Option<String>,
    pub nvcc: Option<&'static str>,
    /// Those that the build has machine code for.
    pub architectures: Vec<String>,
    pub kernels: &'static [Module],
    pub variants: Vec<Listing>,
    /// By kernel: null if it has passed its check on this GPU, and else why it failed.
    pub checks: Verdicts,
    /// The problems for which `tune` has saved a winner.
    pub tuned: usize,
}

impl Diagnosis {
    /// With `recheck`, the kernels are checked on the GPU even if they have been before.
    pub fn run(recheck: bool) -> Result<Self> {
        let has_gpu = matches!(Availability::probe(), Availability::Ready);
        if has_gpu && recheck {
            cuda::forget_verdicts(0)?;
        }
        Self::of(&if has_gpu { DeviceId::Cuda(0) } else { DeviceId::Cpu }.open()?)
    }

    pub fn of(device: &Device) -> Result<Self> {
        let cuda = device.backend.as_cuda();
        let gpu = match (cuda, Availability::probe()) {
            (Some(cuda), _) => {
                let ((major, minor), kernels) =
                    (cuda.card.capability, if cuda.is_hopper() { "Hopper" } else { "portable" });
                format!("sm_{major}{minor}, on the {kernels} kernels")
            }
            (None, Availability::Ready) => "not asked for".into(),
            (None, Availability::NoGpu(reason) | Availability::Unusable(reason)) => reason,
        };
        let architectures = cuda::ARCHITECTURES.unwrap_or_default().split_whitespace();
        Ok(Self {
            version: env!("CARGO_PKG_VERSION"),
            commit: option_env!("SPECFLOW_COMMIT"),
            clocks_mhz: cuda.map(|cuda| cuda.card.clocks_mhz),
            device: device.kind(),
            device_name: device.name(),
            dtype: device.precision(),
            free_bytes: device.free_bytes()?,
            gpu,
            driver: cuda::driver_version().ok().map(|(major, minor)| format!("{major}.{minor}")),
            nvcc: cuda::NVCC_VERSION,
            architectures: architectures.map(|number| format!("sm_{number}")).collect(),
            kernels: cuda::MODULES,
            variants: cuda::listings(),
            checks: cuda.and_then(|cuda| cuda.verdicts.as_deref()).cloned().unwrap_or_default(),
            tuned: cuda.map_or(0, |cuda| cuda.winners.len()),
        })
    }
}
