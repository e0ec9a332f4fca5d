//! What a user asks of the choice of kernels.

use std::str::FromStr;
use std::sync::RwLock;

use anyhow::{Context, Result, ensure};

use super::tables;
use super::variants::{UNFUSED, Variant};
use crate::backend::precision::Precision;

/// `OP=NAME`, where the name is a variant's or a family's.
#[derive(Clone, Debug, PartialEq)]
pub struct Preference {
    op: String,
    name: String,
}

impl FromStr for Preference {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (op, name) = text.split_once('=').context("a choice of kernel is OP=NAME, such as gemm=wgmma_128x1")?;
        let listings = tables::listings();
        let mut ops: Vec<_> = listings.iter().map(|listing| listing.op).collect();
        ops.dedup();
        ensure!(ops.contains(&op), "there is no op {op}; the ops are {}", ops.join(", "));
        let own = listings.iter().filter(|listing| listing.op == op);
        let mut names: Vec<_> = own.flat_map(|own| [own.family].into_iter().chain(own.variants.clone())).collect();
        names.dedup();
        ensure!(names.contains(&name), "{op} has no variant {name}; it has {}", names.join(", "));
        Ok(Self { op: op.into(), name: name.into() })
    }
}

impl From<&Variant> for Preference {
    fn from(variant: &Variant) -> Self {
        Self { op: variant.op.into(), name: variant.name.into() }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum KernelSet {
    /// All that the card can run
    #[default]
    Fastest,
    /// Only those that every card from sm_80 on can run
    Portable,
}

/// Flags that every command takes.
#[derive(Clone, Debug, Default, PartialEq, clap::Args)]
#[command(next_help_heading = "Kernels")]
pub struct KernelChoice {
    /// Run an op with this variant or family wherever it applies; may be repeated. `specflow doctor` lists them
    #[arg(long = "kernel", global = true, value_name = "OP=NAME")]
    pub preferences: Vec<Preference>,
    /// Run each fused op as its two parts
    #[arg(long, global = true)]
    pub no_fusion: bool,
    /// Which CUDA kernels may run
    #[arg(long, global = true, default_value = "fastest", ignore_case = true)]
    pub kernels: KernelSet,
    /// What GEMMs multiply. A GPU has only bfloat16. SPECFLOW_CPU_DTYPE sets what auto means on the CPU
    #[arg(long, global = true, default_value = "auto", ignore_case = true)]
    pub dtype: Precision,
}

static PROCESS_CHOICE: RwLock<Option<KernelChoice>> = RwLock::new(None);

impl KernelChoice {
    /// Makes it the choice of every device that this process opens from now on.
    pub fn install(self) {
        *PROCESS_CHOICE.write().expect("no writer panics") = Some(self);
    }

    pub(crate) fn installed() -> Self {
        PROCESS_CHOICE.read().expect("no writer panics").clone().unwrap_or_default()
    }

    /// Lower goes first. Of two preferences for one op, the later one wins.
    pub(super) fn rank(&self, variant: &Variant) -> usize {
        let names =
            |wanted: &Preference| wanted.op == variant.op && [variant.name, variant.family].contains(&&*wanted.name);
        let unfused = (self.no_fusion && variant.name == UNFUSED).then_some(self.preferences.len());
        self.preferences.iter().rev().position(names).or(unfused).unwrap_or(usize::MAX)
    }
}
