//! Kernel variants, and how one is chosen for an op. The tables themselves are in [`super::tables`].

use std::rc::Rc;
use std::str::FromStr;
use std::sync::RwLock;

use anyhow::{Context, Result, ensure};
use serde::Serialize;

use super::launch::Launch;
use super::modules::{self, Kernel};
use super::{Cuda, tables};

/// The variant of a fused op that runs its two parts as ops of their own.
pub(super) const UNFUSED: &str = "unfused";

pub(super) type Launcher<Op> = fn(&Cuda, Rc<Kernel>, &Op) -> Result<Launch>;
type BoundLauncher = Rc<dyn Fn(&Cuda, Rc<Kernel>) -> Result<Launch>>;

/// The ways to run one op, best first.
pub(super) struct Table<Op: 'static> {
    pub op: &'static str,
    /// What `tune` tells this op's uses apart by: a shape that does not depend on the batch, and the rows, which do.
    pub problem: fn(&Op) -> (String, usize),
    pub families: &'static [Family<Op>],
}

/// Variants that give the same bits, such as the tiles of one algorithm. Only the choice within a family may depend on
/// the rows, so that a row's result does not depend on its batch.
pub(super) struct Family<Op: 'static> {
    pub name: &'static str,
    /// The conditions below, in words.
    pub when: &'static str,
    /// What replaces the `{}` in its kernels' names, unless it cannot run the op.
    pub instance: fn(&Op) -> Option<String>,
    /// Where this is false it runs only if it is asked for, if `tune` found it faster, or if others fail their check.
    pub is_default: fn(&Op) -> bool,
    pub launch: Launcher<Op>,
    pub variants: &'static [Row<Op>],
}

/// A variant's name, its kernels' name, and its cost for an op on so many SMs. The cheapest of a family goes first, and
/// of equals the earliest. A variant does not apply where the build has no kernel of that name.
pub(super) struct Row<Op>(pub &'static str, pub &'static str, pub fn(&Op, usize) -> f64);

/// A variant that can run some op.
#[derive(Clone)]
pub struct Variant {
    pub op: &'static str,
    pub family: &'static str,
    pub name: &'static str,
    /// None if it runs a fused op as two.
    pub kernel: Option<&'static str>,
    pub(super) launch: BoundLauncher,
}

/// The variants that can run an op, best first.
pub struct Candidates {
    /// The op and its shape, as in [`Table::problem`].
    pub problem: String,
    pub rows: usize,
    pub variants: Vec<Variant>,
}

/// A family of a table, for people.
#[derive(Serialize)]
pub struct Listing {
    pub op: &'static str,
    pub family: &'static str,
    pub when: &'static str,
    pub variants: Vec<&'static str>,
}

impl<Op: Clone> Table<Op> {
    pub fn listings(&self) -> Vec<Listing> {
        let listing = |family: &Family<Op>| {
            let variants = family.variants.iter().map(|row| row.0).collect();
            Listing { op: self.op, family: family.name, when: family.when, variants }
        };
        self.families.iter().map(listing).collect()
    }

    /// In the order of the table, with the families that are no default last.
    pub fn candidates(&self, op: &Op, multiprocessors: usize) -> Candidates {
        let (shared, (shape, rows)) = (Rc::new(op.clone()), (self.problem)(op));
        let mut families: Vec<_> = self.families.iter().collect();
        families.sort_by_key(|family| !(family.is_default)(op));
        let mut variants = Vec::new();
        for family in families {
            let Some(instance) = (family.instance)(op) else { continue };
            let mut ranked: Vec<_> = family.variants.iter().collect();
            ranked.sort_by(|one, other| one.2(op, multiprocessors).total_cmp(&other.2(op, multiprocessors)));
            for &Row(name, pattern, _) in ranked {
                let (kernel, op, launch) =
                    (modules::find(&pattern.replace("{}", &instance)), shared.clone(), family.launch);
                if kernel.is_some() || name == UNFUSED {
                    let launch = Rc::new(move |cuda: &Cuda, kernel| launch(cuda, kernel, &op));
                    variants.push(Variant {
                        op: self.op,
                        family: family.name,
                        name,
                        kernel: kernel.map(|found| found.1),
                        launch,
                    });
                }
            }
        }
        Candidates { problem: format!("{} {shape}", self.op), rows, variants }
    }
}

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

/// What a user asks of the choice of kernels.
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
