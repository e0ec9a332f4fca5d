//! The first-block cache, as `cache-dit` has it. When the first block's residual has hardly changed since the last step
//! that ran in full, that step's residual of the other blocks is added in place of running them.

use std::cell::RefCell;
use std::rc::Rc;

use anyhow::Result;

use crate::backend::ops::{Difference, Op};
use crate::backend::{DType, Device, Tensor};
use crate::models::arena::{Arena, Lease};

/// These are the defaults of SGLang and vLLM-Omni.
const WARM_UP_STEPS: usize = 4;
const MAX_SKIPS: usize = 3;

/// What a branch keeps of its last step that ran in full.
#[derive(Clone)]
pub(super) struct Kept {
    /// The first block's residual, and its L1 norm.
    pub first: Rc<Lease>,
    pub norm: f64,
    /// The residual of the other blocks, negated.
    pub others: Rc<Lease>,
    /// The steps that have been skipped since.
    pub skips: usize,
}

#[derive(Default)]
pub(super) struct State {
    pub steps: usize,
    /// The band of the last step. No residual carries over to another.
    pub side: usize,
    pub branches: [Option<Kept>; 2],
    pub skipped: [Vec<usize>; 2],
}

/// One drawing's cache, for one hop or edit.
pub struct StepCache {
    pub(super) threshold: f64,
    pub(super) state: RefCell<State>,
}

impl StepCache {
    pub fn new(threshold: f32) -> Self {
        Self { threshold: threshold.into(), state: RefCell::default() }
    }

    /// The steps that the conditioned branch and the null branch have skipped.
    pub fn skipped_steps(&self) -> [Vec<usize>; 2] {
        self.state.borrow().skipped.clone()
    }

    /// What a branch may skip with in its next step.
    pub(super) fn usable(&self, branch: usize, side: usize) -> Option<Kept> {
        let state = self.state.borrow();
        let may_skip = |kept: &Kept| state.steps >= WARM_UP_STEPS && state.side == side && kept.skips < MAX_SKIPS;
        state.branches[branch].clone().filter(may_skip)
    }

    /// Ends a step. A branch that did not run in it keeps nothing.
    pub(super) fn commit(&self, side: usize, branches: Vec<Kept>) {
        let (state, mut branches) = (&mut *self.state.borrow_mut(), branches.into_iter());
        state.branches = [branches.next(), branches.next()];
        for (kept, skipped) in state.branches.iter().zip(&mut state.skipped) {
            skipped.extend(kept.as_ref().filter(|kept| kept.skips > 0).map(|_| state.steps));
        }
        (state.steps, state.side) = (state.steps + 1, side);
    }
}

/// The device memory that all step caches share.
pub(super) struct Buffers {
    device: Device,
    pub residuals: Arena,
    /// The hidden states of a drawing, and those of the branch that goes through the other blocks.
    pub hidden: [Tensor; 2],
    norms: Tensor,
}

impl Buffers {
    pub fn new(device: &Device, width: usize) -> Result<Self> {
        let (residuals, none) =
            (Arena::new(device, device.activation_type(), 1, width)?, device.column(DType::F32, 0)?);
        Ok(Self { device: device.clone(), residuals, hidden: [none.clone(), none.clone()], norms: none })
    }

    pub fn reserve(&mut self, rows: usize) -> Result<()> {
        if rows > self.norms.rows() {
            let hidden = || self.device.zeros(self.device.activation_type(), rows, self.residuals.tensor().cols());
            (self.hidden, self.norms) = ([hidden()?, hidden()?], self.device.column(DType::F32, rows)?);
        }
        Ok(())
    }

    pub fn subtract(&self, minuend: &Tensor, subtrahend: &Tensor, output: &Tensor) -> Result<()> {
        let (minuend, subtrahend, norms) =
            (minuend.clone(), subtrahend.clone(), self.norms.slice_rows(0..output.rows()));
        self.device
            .compile(vec![Op::Difference(Difference { minuend, subtrahend, output: output.clone(), norms })])?
            .run()
    }

    /// Subtracts, waits, and returns the L1 norm of the output.
    pub fn distance(&self, minuend: &Tensor, subtrahend: &Tensor, output: &Tensor) -> Result<f64> {
        self.subtract(minuend, subtrahend, output)?;
        Ok(self.device.read::<f32>(&self.norms.slice_rows(0..output.rows()))?.into_iter().map(f64::from).sum())
    }
}
