//! The CUDA backend: bf16 activations on one stream, with programs replayed as graphs.
//!
//! Every op becomes one [`launch::Launch`]. [`tables`] has its kernel variants, the launchers beside it fill their
//! parameters, and the kernels are in `kernels/`.

mod attention;
mod availability;
mod backend;
mod child;
mod choice;
mod convolution;
mod driver;
mod launch;
mod linear;
mod memory;
mod modules;
mod program;
mod rowwise;
mod self_check;
mod spectral;
mod store;
mod tables;
mod tensor_map;
mod variants;
mod wgmma;

use anyhow::{Result, bail, ensure};

use super::precision::Precision;
pub use availability::Availability;
pub(super) use availability::{Card, driver_version};
pub(super) use backend::{Cuda, Verdicts, Winner};
pub use choice::{KernelChoice, KernelSet};
pub(super) use modules::{ARCHITECTURES, MODULES, Module, NVCC_VERSION};
use store::Store;
pub(super) use tables::listings;
pub use variants::Variant;
pub(super) use variants::{Candidates, Listing, NO_CARVEOUT};

pub(super) fn open(ordinal: usize, choice: &KernelChoice) -> Result<Cuda> {
    ensure!(choice.dtype != Precision::Float32, "float32 is for the CPU, since a GPU computes in bfloat16");
    if let Availability::NoGpu(reason) | Availability::Unusable(reason) = Availability::of_card(ordinal) {
        bail!("cannot use CUDA: {reason}");
    }
    // The check comes before this process has a context, since a card in exclusive mode takes only one.
    let verdicts = self_check::verdicts(ordinal, &Store::of(&Card::get(ordinal)?))?;
    Cuda::checked(ordinal, verdicts, choice)
}

/// Makes the next use of this card check the kernels again.
pub(super) fn forget_verdicts(ordinal: usize) -> Result<()> {
    self_check::forget(&Store::of(&Card::get(ordinal)?))
}
