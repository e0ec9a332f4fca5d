//! Whether this build can use this machine's GPU, and if not, why.

use std::ffi::CStr;

use anyhow::{Context, Result};
use cudarc::driver::sys::CUdevice_attribute::*;
use cudarc::driver::sys::CUresult::{CUDA_ERROR_NO_DEVICE, CUDA_ERROR_STUB_LIBRARY};

use super::driver::{self, DriverError, output};
use super::modules::{ARCHITECTURES, NVCC_VERSION};

/// A major and a minor number.
pub type Version = (i32, i32);

const OLDEST_CARD: Version = (8, 0);
const HOPPER: Version = (9, 0);
/// The CUDA version of R535.
const OLDEST_DRIVER: Version = (12, 2);

/// A GPU and its driver. Asking for it makes no context.
#[derive(Clone, Debug)]
pub struct Card {
    pub name: String,
    pub capability: Version,
    pub multiprocessors: usize,
    /// The highest, of its cores and of its memory.
    pub clocks_mhz: [u32; 2],
    /// The newest CUDA version that the driver supports.
    pub driver: Version,
}

impl Card {
    pub fn get(ordinal: usize) -> Result<Self> {
        let mut name = [0u8; 256];
        // SAFETY: the calls write only to these variables, and the last byte of `name` stays zero.
        let card = unsafe {
            driver::cuInit(0)?;
            let card = output(|card| driver::cuDeviceGet(card, ordinal as i32));
            let card = card.with_context(|| format!("cannot open GPU {ordinal}"))?;
            driver::cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32 - 1, card)?;
            card
        };
        // SAFETY: the handle has just come from the driver.
        let attribute = |name| output(|value| unsafe { driver::cuDeviceGetAttribute(value, name, card) });
        let clocks = [attribute(CU_DEVICE_ATTRIBUTE_CLOCK_RATE)?, attribute(CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE)?];
        Ok(Self {
            name: CStr::from_bytes_until_nul(&name)?.to_string_lossy().into(),
            capability: (
                attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
                attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            ),
            multiprocessors: attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
            clocks_mhz: clocks.map(|kilohertz| kilohertz as u32 / 1000),
            driver: driver_version()?,
        })
    }

    pub fn runs_hopper_kernels(&self) -> bool {
        self.capability == HOPPER && has_machine_code(ARCHITECTURES.unwrap_or_default(), HOPPER)
    }

    /// Older drivers cannot capture a launch that overlaps the one before it.
    pub fn has_pdl_in_graphs(&self) -> bool {
        self.driver >= (12, 3)
    }

    /// Older drivers take a shared-memory carve-out for a kernel, but not for one launch of it.
    pub fn has_launch_carveout(&self) -> bool {
        self.driver >= (12, 5)
    }
}

/// Machine code also runs on the later cards of its major version. `architectures` are such as `80 90`.
fn has_machine_code(architectures: &str, (major, _): Version) -> bool {
    architectures.split(' ').any(|number| number == format!("{major}0"))
}

pub enum Availability {
    Ready,
    NoGpu(String),
    /// There is a GPU, and its owner will want to know why it stays idle.
    Unusable(String),
}

impl Availability {
    /// Of the first card.
    pub fn probe() -> Self {
        Self::of_card(0)
    }

    pub(super) fn of_card(ordinal: usize) -> Self {
        if !driver::is_installed() {
            return Self::NoGpu("no NVIDIA driver was found".into());
        }
        match Card::get(ordinal) {
            Ok(card) => Self::of(card.capability, card.driver, NVCC_VERSION.zip(ARCHITECTURES)),
            Err(error) => match error.downcast_ref() {
                Some(DriverError(CUDA_ERROR_NO_DEVICE)) => Self::NoGpu("no GPU is visible".into()),
                Some(DriverError(CUDA_ERROR_STUB_LIBRARY)) => Self::Unusable(
                    "libcuda.so.1 is the toolkit's stub and not the driver; take its folder off LD_LIBRARY_PATH".into(),
                ),
                _ => Self::Unusable(format!("the NVIDIA driver did not start: {error:#}")),
            },
        }
    }

    /// `build` has nvcc's version, and the architectures that it compiled for.
    fn of(card: Version, driver: Version, build: Option<(&str, &str)>) -> Self {
        let Some((nvcc, architectures)) = build else {
            return Self::Unusable(
                "there is a GPU, but this build has no CUDA kernels; rebuild with nvcc on PATH".into(),
            );
        };
        let mut numbers = nvcc.split('.').map(|number| number.parse().unwrap_or(0));
        let (major, minor) = (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0));
        // Machine code runs on any driver of its toolkit's major version, but a driver compiles no PTX newer than itself.
        let (needed, reason) = match has_machine_code(architectures, card) {
            true => (OLDEST_DRIVER.max((major, 0)), ""),
            false => ((major, minor), " to compile its PTX for this GPU"),
        };
        if card < OLDEST_CARD {
            Self::Unusable(format!("the GPU is sm_{}{}, and the kernels need sm_80 or later", card.0, card.1))
        } else if driver < needed {
            let [driver, needed] = [driver, needed].map(|(major, minor)| format!("{major}.{minor}"));
            Self::Unusable(format!(
                "the driver supports CUDA {driver}, and this build needs {needed}{reason}; rebuild with an older nvcc"
            ))
        } else {
            Self::Ready
        }
    }
}

pub fn driver_version() -> Result<Version> {
    // SAFETY: the call writes one int, and needs no cuInit.
    let version = output(|version| unsafe { driver::cuDriverGetVersion(version) })?;
    Ok((version / 1000, version % 1000 / 10))
}

#[cfg(test)]
mod tests {
    use super::{Availability, Version};

    fn reason(card: Version, driver: Version, nvcc: Option<&str>) -> String {
        match Availability::of(card, driver, nvcc.zip(Some("80 90 100"))) {
            Availability::Unusable(reason) => reason,
            _ => String::new(),
        }
    }

    #[test]
    fn an_idle_gpu_is_explained() {
        assert!(reason((9, 0), (13, 0), None).contains("rebuild with nvcc"));
        assert!(reason((7, 5), (13, 0), Some("13.0.88")).contains("sm_75"));
        assert!(reason((9, 0), (12, 9), Some("13.0.88")).contains("needs 13.0"));
        assert!(reason((9, 0), (12, 1), Some("12.4.131")).contains("needs 12.2"));
    }

    #[test]
    fn a_newer_toolkit_needs_a_newer_driver_only_for_ptx() {
        assert_eq!(reason((8, 6), (13, 1), Some("13.2.1")), "");
        assert_eq!(reason((9, 0), (12, 2), Some("12.8.93")), "");
        assert_eq!(reason((10, 3), (13, 0), Some("13.1.0")), "");
        assert!(reason((12, 0), (13, 0), Some("13.1.0")).contains("needs 13.1 to compile its PTX"));
    }
}
