//! One open card: its memory, and the kernels that may run on it.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::availability::Card;
use super::choice::{KernelChoice, KernelSet};
use super::driver::{self, Stream};
use super::launch::{Context, Launch, SplitScratch};
use super::memory::{Allocation, Staging};
use super::modules::{self, Library};
use super::store::Store;
use super::variants::{Candidates, ROW_SCALE, Variant};
use super::{program, tables};
use crate::backend::ops::Op;
use crate::backend::{Backend, DType, Device, Executable, Memory, Tensor};

const TUNING_FILE: &str = "tuning.json";

/// By kernel: nothing if it passed, and else why it failed.
pub type Verdicts = BTreeMap<String, Option<String>>;

/// What `tune` found fastest for one problem.
#[derive(Clone, Serialize, Deserialize)]
pub(in crate::backend) struct Winner {
    pub family: String,
    /// For other row counts, the family's own order decides.
    pub by_rows: BTreeMap<usize, String>,
}

/// Clones share the stream, and may choose other kernels.
#[derive(Clone)]
pub(in crate::backend) struct Cuda {
    pub card: Card,
    stream: Arc<Stream>,
    pub(super) library: Rc<Library>,
    staging: Rc<RefCell<Staging>>,
    split_scratch: Rc<RefCell<SplitScratch>>,
    pub(super) multiprocessors: usize,
    choice: KernelChoice,
    /// None in the process that checks the kernels.
    pub verdicts: Option<Arc<Verdicts>>,
    /// By problem.
    pub winners: Rc<BTreeMap<String, Winner>>,
}

impl Cuda {
    /// With the kernels that have passed, in the order that the user and `tune` ask for.
    pub(super) fn checked(ordinal: usize, verdicts: Arc<Verdicts>, choice: &KernelChoice) -> Result<Self> {
        let cuda = Self::unchecked(ordinal)?;
        let winners = Rc::new(Store::of(&cuda.card).read(TUNING_FILE).unwrap_or_default());
        Ok(Self { choice: choice.clone(), verdicts: Some(verdicts), winners, ..cuda })
    }

    pub(super) fn unchecked(ordinal: usize) -> Result<Self> {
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

    /// Whether `producer` writes the input of a GEMM that is to read one scale for each row.
    fn owes_row_scales(&self, producer: &Op, next: Option<&Op>) -> bool {
        let is_row_scale = |op| self.candidates(op).variants.first().is_some_and(|variant| variant.family == ROW_SCALE);
        let is_producer = |op: &Op| matches!(op, Op::Norm(_) | Op::Quantise(_));
        is_producer(producer) && next.is_some_and(|next| !is_producer(next) && is_row_scale(next))
    }

    fn launch(&self, op: &Op, later_ops: &[Op]) -> Result<Launch> {
        let mut variants = self.candidates(op).variants;
        if self.owes_row_scales(op, later_ops.first()) {
            variants.retain(|variant| variant.family == ROW_SCALE);
            ensure!(
                !variants.is_empty(),
                "the {ROW_SCALE} GEMMs need the {ROW_SCALE} norm, which cannot run on this GPU"
            );
        }
        let Some(Variant { kernel: Some(kernel), launch, .. }) = variants.into_iter().next() else {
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
        let Self { card, multiprocessors, stream, split_scratch, .. } = self;
        let context = Context { card, multiprocessors: *multiprocessors, stream, split_scratch, later_ops };
        launch(&context, self.library.kernel(kernel)?).with_context(|| format!("cannot launch {op:?}"))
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

    fn pack(&self, device: &Device, rows: &[&[u8]], inputs: usize, _: DType) -> Result<Tensor> {
        device.matrix(rows, inputs)
    }

    fn as_cuda(&self) -> Option<&Cuda> {
        Some(self)
    }

    fn compile(&self, ops: &[Op]) -> Result<Box<dyn Executable>> {
        let launches = (0..ops.len()).map(|at| self.launch(&ops[at], &ops[at + 1..])).collect::<Result<Vec<_>>>()?;
        let launches = launches.into_iter().enumerate().filter(|(_, launch)| !launch.is_empty()).collect();
        Ok(Box::new(program::Launches::new(&self.stream, launches, self.is_hopper() && self.card.has_pdl_in_graphs())))
    }

    fn time_copy(&self, bytes: usize, runs: u64) -> Result<Duration> {
        let (source, target) = (self.allocate(bytes)?, self.allocate(bytes)?);
        program::time(&self.stream, runs, || self.copy_bytes(source.address(), target.address(), bytes))
    }
}
