//! Kernel variants, and their order for an op. The tables themselves are in [`super::tables`].

use std::rc::Rc;

use anyhow::Result;
use serde::Serialize;

use super::launch::{Context, Launch};
use super::modules::{self, Kernel};

/// The variant of a fused op that runs its two parts as ops of their own.
pub(super) const UNFUSED: &str = "unfused";
/// The family of GEMMs that need one scale for each quantised row, and of norms that write such rows.
pub(super) const ROW_SCALE: &str = "row_scale";
/// The carve-out pays only across a whole pass, so `tune`, which times each op alone, must not turn it off.
pub const NO_CARVEOUT: &str = "no_carveout";

pub(super) type Launcher<Op> = fn(&Context, Rc<Kernel>, &Op) -> Result<Launch>;
type BoundLauncher = Rc<dyn Fn(&Context, Rc<Kernel>) -> Result<Launch>>;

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
    pub variants: &'static [Entry<Op>],
}

/// A variant's name, its kernels' name, and its cost for an op on so many SMs. The cheapest of a family goes first, and
/// of equals the earliest. A variant does not apply where the build has no kernel of that name.
pub(super) struct Entry<Op>(pub &'static str, pub &'static str, pub fn(&Op, usize) -> f64);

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
            for &Entry(name, pattern, _) in ranked {
                let (kernel, op, launch) =
                    (modules::find(&pattern.replace("{}", &instance)), shared.clone(), family.launch);
                if kernel.is_some() || name == UNFUSED {
                    let launch = Rc::new(move |context: &Context, kernel| launch(context, kernel, &op));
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
