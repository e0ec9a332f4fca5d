//! The blocks of one cluster, and the scheduler that runs their warps in a seeded random order.
//!
//! Asynchronous work completes only when no warp can run, and then one piece at a time, so it is as late as it may be.

use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use fastrand::Rng;

use crate::global::GlobalMemory;
use crate::kernel::Kernel;
use crate::shared::{SharedMemory, WRITTEN};
use crate::warp::{Wait, Warp};

pub const NAMED_BARRIERS: usize = 16;
/// The cluster's barrier is kept after the first block's named ones.
pub const CLUSTER_BARRIER: usize = NAMED_BARRIERS;

#[derive(Clone, Copy, Default)]
pub struct Barrier {
    /// Warps that have arrived, and that must. Without a count, it is all that have not exited.
    pub arrived: usize,
    pub expected: Option<usize>,
    pub openings: u64,
    /// The "or" of the predicates of `bar.red`: so far, and when it last opened.
    pub any: bool,
    pub result: bool,
}

#[derive(Default)]
pub struct Block {
    pub shared: SharedMemory,
    pub barriers: [Barrier; NAMED_BARRIERS + 1],
    pub live_warps: usize,
    /// Whether it has let the next kernel start.
    pub has_triggered: bool,
}

/// A TMA load that has not landed.
pub struct TensorLoad {
    pub rank: usize,
    pub target: Range<usize>,
    pub mbarrier: usize,
}

/// What a launch's blocks have shown of its order with its neighbours.
#[derive(Default)]
pub struct Dependence {
    pub has_waited: bool,
    /// Whether some block let the next kernel start only after it had waited for the previous one.
    pub holds_back_next: bool,
}

pub struct Cluster<'a> {
    pub kernel: &'static Kernel,
    pub parameters: &'a [u8],
    pub global: GlobalMemory,
    pub blocks: Vec<Block>,
    pub loads: Vec<TensorLoad>,
    pub dependence: Dependence,
    /// The warp instructions of the launch so far.
    pub instructions: u64,
}

impl Cluster<'_> {
    pub fn barrier(&mut self, rank: usize, id: usize) -> &mut Barrier {
        &mut self.blocks[if id == CLUSTER_BARRIER { 0 } else { rank }].barriers[id]
    }

    pub fn open_if_complete(&mut self, rank: usize, id: usize) {
        let members = if id == CLUSTER_BARRIER { &self.blocks[..] } else { &self.blocks[rank..=rank] };
        let live = members.iter().map(|block| block.live_warps).sum();
        let barrier = self.barrier(rank, id);
        if barrier.arrived > 0 && barrier.arrived == barrier.expected.unwrap_or(live) {
            *barrier = Barrier { openings: barrier.openings + 1, result: barrier.any, ..Barrier::default() };
        }
    }

    /// The shared memory of a block of the cluster, which is gone once that block has exited.
    pub fn shared_of(&mut self, rank: usize) -> Result<&mut SharedMemory> {
        let block = self.blocks.get_mut(rank).with_context(|| format!("the cluster has no block {rank}"))?;
        ensure!(block.live_warps > 0, "block {rank} of the cluster has exited");
        Ok(&mut block.shared)
    }

    /// A block lets the next kernel start by asking for that, or by exiting.
    pub fn trigger(&mut self, warp: &Warp) {
        let is_first = !std::mem::replace(&mut self.blocks[warp.rank].has_triggered, true);
        self.dependence.holds_back_next |= is_first && warp.has_waited;
    }

    fn can_run(&mut self, warp: &Warp) -> bool {
        match warp.wait {
            Wait::Nothing => !warp.has_exited(),
            Wait::Barrier { id, openings } => self.barrier(warp.rank, id).openings > openings,
            Wait::Mbarrier { address, parity } => {
                self.blocks[warp.rank].shared.mbarrier(address).is_ok_and(|mbarrier| mbarrier.parity != parity)
            }
            Wait::OwnWork => warp.may_complete,
        }
    }

    fn retire(&mut self, warp: &Warp) -> Result<()> {
        let rank = warp.rank;
        ensure!(warp.stores.is_empty(), "a warp exits before its TMA stores have read shared memory");
        ensure!(warp.wgmmas.is_idle(), "a warp exits with a wgmma under way");
        self.blocks[rank].live_warps -= 1;
        (0..=CLUSTER_BARRIER).for_each(|id| self.open_if_complete(rank, id));
        if self.blocks[rank].live_warps == 0 {
            self.trigger(warp);
            ensure!(
                self.loads.iter().all(|load| load.rank != rank),
                "a block exits before a TMA load has landed in it"
            );
        }
        Ok(())
    }

    /// Completes one piece of asynchronous work, if there is one. Loads that no warp waits for come last.
    fn complete_some_work(&mut self, warps: &mut [Warp], random: &mut Rng) -> Result<bool> {
        let is_awaited = |load: &TensorLoad| {
            let awaits = |warp: &Warp| matches!(warp.wait, Wait::Mbarrier { address, .. } if address == load.mbarrier);
            warps.iter().any(|warp| warp.rank == load.rank && awaits(warp))
        };
        let mut loads: Vec<_> = (0..self.loads.len()).filter(|&index| is_awaited(&self.loads[index])).collect();
        let waiting: Vec<_> = (0..warps.len()).filter(|&index| warps[index].wait == Wait::OwnWork).collect();
        if loads.is_empty() && waiting.is_empty() {
            loads.extend(0..self.loads.len());
        }
        match random.choice(0..loads.len() + waiting.len()) {
            None => return Ok(false),
            Some(choice) if choice < waiting.len() => warps[waiting[choice]].may_complete = true,
            Some(choice) => {
                let TensorLoad { rank, target, mbarrier } = self.loads.swap_remove(loads[choice - waiting.len()]);
                let shared = self.shared_of(rank)?;
                shared.mbarrier(mbarrier)?.update(0, -(target.len() as i64))?;
                shared.set_state(target, WRITTEN);
            }
        }
        Ok(true)
    }

    fn place(&self, warp: &Warp) -> String {
        let instruction = warp.pc().map_or("its exit".into(), |pc| self.kernel.describe(pc));
        format!("warp {} of the cluster's block {}, {instruction}", warp.index, warp.rank)
    }

    pub fn run(&mut self, warps: &mut [Warp], random: &mut Rng) -> Result<()> {
        let mut ready = Vec::new();
        loop {
            ready.clear();
            ready.extend((0..warps.len()).filter(|&index| self.can_run(&warps[index])));
            if let Some(&index) = random.choice(&ready) {
                // Short turns interleave the warps, and long ones let one run far ahead.
                let (warp, budget) = (&mut warps[index], 1 << random.u32(6..20));
                let turn =
                    warp.run(self, budget).and_then(|()| if warp.has_exited() { self.retire(warp) } else { Ok(()) });
                turn.with_context(|| self.place(warp))?;
            } else if !self.complete_some_work(warps, random)? {
                break;
            }
        }
        let mut stuck: Vec<_> = warps.iter().filter(|warp| !warp.has_exited()).collect();
        stuck.dedup_by_key(|warp| warp.pc());
        if !stuck.is_empty() {
            let places: Vec<_> = stuck.into_iter().map(|warp| self.place(warp)).collect();
            bail!("deadlock:\n    {}", places.join("\n    "));
        }
        Ok(())
    }
}
