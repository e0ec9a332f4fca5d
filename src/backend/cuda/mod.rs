//! The CUDA backend: bf16 activations on one stream, with programs replayed as graphs.
//!
//! Every op becomes one [`launch::Launch`]. [`tables`] has its kernel variants, the launchers beside it fill their
//! parameters, and the kernels are in `kernels/`.

mod attention;
mod availability;
mod child;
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

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::ops::Op;
use super::{Backend, DType, Device, Executable, Memory, Tensor};
pub use availability::Availability;
pub(super) use availability::{Card, driver_version};
use driver::Stream;
use launch::Launch;
use memory::{Allocation, Staging};
use modules::Library;
pub(super) use modules::{ARCHITECTURES, MODULES, Module, NVCC_VERSION};
pub(super) use self_check::Verdicts;
use store::Store;
pub(super) use tables::listings;
pub(super) use variants::{Candidates, Listing};
pub use variants::{KernelChoice, KernelSet, Variant};

const TUNING_FILE: &str = "tuning.json";

/// What `tune` found fastest for one problem.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Winner {
    pub family: String,
    /// For other row counts, the family's own order decides.
    pub by_rows: BTreeMap<usize, String>,
}

/// Clones share the stream, and may choose other kernels.
#[derive(Clone)]
pub(super) struct Cuda {
    pub card: Card,
    stream: Arc<Stream>,
    library: Rc<Library>,
    staging: Rc<RefCell<Staging>>,
    split_scratch: Rc<RefCell<attention::SplitScratch>>,
    multiprocessors: usize,
    choice: KernelChoice,
    /// None in the process that checks the kernels.
    pub verdicts: Option<Arc<Verdicts>>,
    /// By problem.
    pub winners: Rc<BTreeMap<String, Winner>>,
}

impl Cuda {
    pub fn open(ordinal: usize, choice: &KernelChoice) -> Result<Self> {
        if let Availability::NoGpu(reason) | Availability::Unusable(reason) = Availability::of_card(ordinal) {
            bail!("cannot use CUDA: {reason}");
        }
        // The check comes before this process has a context, since a card in exclusive mode takes only one.
        let store = Store::of(&Card::get(ordinal)?);
        let verdicts = Some(self_check::verdicts(ordinal, &store)?);
        let winners = Rc::new(store.read(TUNING_FILE).unwrap_or_default());
        Ok(Self { choice: choice.clone(), verdicts, winners, ..Self::unchecked(ordinal)? })
    }

    fn unchecked(ordinal: usize) -> Result<Self> {
        let card = Card::get(ordinal)?;
        let stream = Stream::new(ordinal).with_context(|| format!("cannot open GPU {ordinal}"))?;
        Ok(Self {
            multiprocessors: card.multiprocessors,
            staging: Rc::new(RefCell::new(Staging::new(&stream)?)),
            library: Rc::new(Library::new(&stream)),
            split_scratch: Rc::default(),
            choice: KernelChoice::default(),
            verdicts: None,
            winners: Rc::default(),
            card,
            stream,
        })
    }

    /// Makes the next use of this card check the kernels again.
    pub fn forget_verdicts(ordinal: usize) -> Result<()> {
        self_check::forget(&Store::of(&Card::get(ordinal)?))
    }

    /// Whether wgmma, TMA and PDL are used.
    pub fn is_hopper(&self) -> bool {
        self.card.runs_hopper_kernels() && self.choice.kernels == KernelSet::Fastest
    }

    pub fn preferring(&self, variant: &Variant) -> Self {
        let mut cuda = self.clone();
        cuda.choice.preferences.push(variant.into());
        cuda
    }

    pub fn untuned(&self) -> Self {
        Self { winners: Rc::default(), ..self.clone() }
    }

    /// Adds them to those of other problems and row counts.
    pub fn save_winners(&self, winners: BTreeMap<String, Winner>) -> Result<PathBuf> {
        let store = Store::of(&self.card);
        let _lock = store.lock();
        let mut saved: BTreeMap<String, Winner> = store.read(TUNING_FILE).unwrap_or_default();
        for (problem, mut winner) in winners {
            let earlier = saved.remove(&problem).filter(|earlier| earlier.family == winner.family);
            winner.by_rows = earlier.into_iter().flat_map(|earlier| earlier.by_rows).chain(winner.by_rows).collect();
            saved.insert(problem, winner);
        }
        store.write(TUNING_FILE, &saved)
    }

    pub fn kernels_used(&self) -> Vec<&'static str> {
        self.library.loaded()
    }

    fn may_run(&self, kernel: &str) -> bool {
        let has_passed = self.verdicts.as_ref().is_none_or(|verdicts| verdicts.get(kernel) == Some(&None));
        has_passed && modules::find(kernel).is_some_and(|(module, _)| self.is_hopper() || !module.hopper_only)
    }

    /// The user's choice goes first, then what `tune` found, and then the table's order.
    pub fn candidates(&self, op: &Op) -> Candidates {
        let mut candidates = tables::candidates(op, self.multiprocessors);
        let winner = self.winners.get(&candidates.problem);
        let (family, name) = (winner.map(|won| &*won.family), winner.and_then(|won| won.by_rows.get(&candidates.rows)));
        candidates.variants.retain(|variant| variant.kernel.is_none_or(|kernel| self.may_run(kernel)));
        candidates.variants.sort_by_key(|variant| {
            (self.choice.rank(variant), family != Some(variant.family), name.is_none_or(|name| name != variant.name))
        });
        candidates
    }

    fn launch(&self, op: &Op) -> Result<Launch> {
        let Some(Variant { kernel: Some(kernel), launch, .. }) = self.candidates(op).variants.into_iter().next() else {
            let Candidates { problem, variants, .. } = tables::candidates(op, self.multiprocessors);
            let has_failed =
                |kernel: &&str| self.verdicts.as_ref().is_some_and(|all| matches!(all.get(*kernel), Some(Some(_))));
            let failed: Vec<_> = variants.iter().filter_map(|variant| variant.kernel).filter(has_failed).collect();
            ensure!(
                failed.is_empty(),
                "no kernel for {} has passed its check on this GPU: {} failed",
                problem.trim(),
                failed.join(", ")
            );
            bail!("this build has no kernel for {} on this GPU", problem.trim());
        };
        launch(self, self.library.kernel(kernel)?).with_context(|| format!("cannot launch {op:?}"))
    }

    fn copy_bytes(&self, source: u64, target: u64, bytes: usize) -> Result<()> {
        // SAFETY: callers pass live allocations of this length, and those are freed in stream order.
        unsafe { driver::cuMemcpyDtoDAsync_v2(target, source, bytes, self.stream.bind()?) }
    }
}

impl Backend for Cuda {
    fn kind(&self) -> &'static str {
        "cuda"
    }

    fn name(&self) -> String {
        self.card.name.clone()
    }

    fn activation_type(&self) -> DType {
        DType::Bf16
    }

    fn quantised_weight_type(&self) -> Result<DType> {
        ensure!(
            self.is_hopper(),
            "the quantization fp8 needs the kernels of a Hopper GPU (H100, H200), not {}",
            self.name()
        );
        Ok(DType::E4m3)
    }

    fn free_bytes(&self) -> Result<usize> {
        self.stream.free_bytes()
    }

    fn allocate(&self, bytes: usize) -> Result<Arc<dyn Memory + Send + Sync>> {
        Ok(Arc::new(Allocation::zeroed(&self.stream, bytes)?))
    }

    fn write(&self, target: &Tensor, len: usize, grain: usize, fill: &dyn Fn(usize, &mut [u8])) -> Result<()> {
        self.staging.borrow_mut().write(target, len, grain, fill)
    }

    fn read(&self, source: &Tensor, grain: usize, take: &mut dyn FnMut(usize, &[u8])) -> Result<()> {
        self.staging.borrow_mut().read(source, grain, take)
    }

    fn synchronise(&self) -> Result<()> {
        self.staging.borrow_mut().drain()
    }

    fn copy(&self, source: &Tensor, target: &Tensor) -> Result<()> {
        self.copy_bytes(source.address(), target.address(), source.bytes())
    }

    fn pack(&self, device: &Device, rows: &[&[u8]], inputs: usize) -> Result<Tensor> {
        device.matrix(rows, inputs)
    }

    fn as_cuda(&self) -> Option<&Cuda> {
        Some(self)
    }

    fn compile(&self, ops: &[Op]) -> Result<Box<dyn Executable>> {
        let launches = ops.iter().map(|op| self.launch(op)).collect::<Result<Vec<_>>>()?;
        let launches = launches.into_iter().enumerate().filter(|(_, launch)| !launch.is_empty()).collect();
        Ok(Box::new(program::Launches::new(&self.stream, launches, self.is_hopper() && self.card.has_pdl_in_graphs())))
    }

    fn time_copy(&self, bytes: usize, runs: u64) -> Result<Duration> {
        let (source, target) = (self.allocate(bytes)?, self.allocate(bytes)?);
        program::time(&self.stream, runs, || self.copy_bytes(source.address(), target.address(), bytes))
    }
}
