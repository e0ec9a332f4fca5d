//! What a device's GEMMs multiply. They always add in f32.

use anyhow::{Result, anyhow};
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

const CPU_VARIABLE: &str = "SPECFLOW_CPU_DTYPE";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    /// bfloat16 on a GPU and on AMD processors with AVX-512 BF16, and else float32
    #[default]
    Auto,
    /// Inputs are rounded to bf16. A processor without bf16 dot products imitates them, which is slower
    Bfloat16,
    /// The reference that every kernel is tested against
    Float32,
}

impl Precision {
    /// Lets the environment decide what `Auto` means, which reaches programs that have no flags.
    pub(super) fn for_cpu(self) -> Result<Self> {
        match std::env::var(CPU_VARIABLE) {
            Ok(name) if self == Self::Auto && !name.is_empty() => Self::from_str(&name, true)
                .map_err(|_| anyhow!("{CPU_VARIABLE} must be auto, bfloat16 or float32, not {name}")),
            _ => Ok(self),
        }
    }
}
