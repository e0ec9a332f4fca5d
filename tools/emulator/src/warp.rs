//! One warp: its lanes' places in the code, what it is waiting for, and the loop that runs it.

use std::ops::Range;

use anyhow::{Result, bail};

use crate::cluster::Cluster;
use crate::instructions::{AsyncGroups, Operation, Step, TensorStore, Wgmmas};
use crate::kernel::Kernel;
use crate::registers::{ALL_LANES, Mask, Registers};

/// Lanes that are at the same instruction.
#[derive(Clone, Copy)]
struct Path {
    pc: usize,
    mask: Mask,
    /// The instruction needs lanes that are on other paths.
    is_parked: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Wait {
    #[default]
    Nothing,
    /// A named barrier or the cluster's, until it has opened more often than this.
    Barrier {
        id: usize,
        openings: u64,
    },
    Mbarrier {
        address: usize,
        parity: u32,
    },
    /// Its own copies or wgmmas, which complete only when no warp can do anything else.
    OwnWork,
}

#[derive(Default)]
pub struct Warp {
    /// Its block's place in the cluster, and its own in the block.
    pub rank: usize,
    pub index: usize,
    pub registers: Registers,
    /// Each lane's local memory, end to end.
    pub local: Vec<u8>,
    paths: Vec<Path>,
    pub wait: Wait,
    /// How often the barrier at which it has arrived had opened by then.
    pub arrival: Option<u64>,
    /// Set by the scheduler to end a [`Wait::OwnWork`].
    pub may_complete: bool,
    /// Whether it has passed `griddepcontrol.wait`.
    pub has_waited: bool,
    /// Holds the shared memory that it has written since its last proxy fence.
    pub unfenced: Range<usize>,
    /// The targets of `cp.async`.
    pub copies: AsyncGroups<usize>,
    pub stores: AsyncGroups<TensorStore>,
    pub wgmmas: Wgmmas,
}

impl Warp {
    /// Keeps its buffers, and whatever is in its registers.
    pub fn start(&mut self, kernel: &'static Kernel, rank: usize, index: usize) {
        let Self { mut registers, local, .. } = std::mem::take(self);
        registers.rows.resize(registers.rows.len().max(kernel.register_rows), Default::default());
        registers.constants = &kernel.constants;
        let paths = vec![Path { pc: 0, mask: ALL_LANES, is_parked: false }];
        *self = Self { rank, index, registers, local, paths, ..Self::default() };
        self.local.resize(32 * kernel.layout.local_bytes, 0xff);
    }

    pub fn has_exited(&self) -> bool {
        self.paths.is_empty()
    }

    /// The instruction that it will run next, or has failed at.
    pub fn pc(&self) -> Option<usize> {
        self.paths.iter().min_by_key(|path| (path.is_parked, path.pc)).map(|path| path.pc)
    }

    fn join(&mut self, pc: usize, mask: Mask, is_parked: bool) {
        match self.paths.iter_mut().find(|path| path.pc == pc) {
            _ if mask == 0 => {}
            Some(path) => *path = Path { pc, mask: path.mask | mask, is_parked: false },
            None => self.paths.push(Path { pc, mask, is_parked }),
        }
    }

    /// Runs until it must wait, or has spent about `budget` instructions. The earliest path goes first, so that lanes
    /// meet again after a branch.
    pub fn run(&mut self, cluster: &mut Cluster, budget: u64) -> Result<()> {
        let end = cluster.instructions + budget;
        self.wait = Wait::Nothing;
        while self.wait == Wait::Nothing && cluster.instructions < end {
            let Some(pc) = self.pc() else { break };
            let index = self.paths.iter().position(|path| path.pc == pc).expect("the pc is a path's");
            if self.paths[index].is_parked {
                bail!(
                    "divergence: it needs the whole warp, and only the lanes {:#010x} reach it",
                    self.paths[index].mask
                );
            }
            let mask = self.paths.swap_remove(index).mask;
            self.run_path(cluster, pc, mask)?;
        }
        Ok(())
    }

    /// Runs these lanes up to a branch that is taken, a wait, or the next other path.
    fn run_path(&mut self, cluster: &mut Cluster, start: usize, lanes: Mask) -> Result<()> {
        let code = &cluster.kernel.instructions;
        let stop = self.paths.iter().map(|path| path.pc).filter(|&pc| pc > start).min().unwrap_or(code.len());
        for (pc, instruction) in (start..stop).zip(&code[start..stop]) {
            let mask = match instruction.guard {
                Some((predicate, false)) => lanes & self.registers.mask(predicate),
                Some((predicate, true)) => lanes & !self.registers.mask(predicate),
                None => lanes,
            };
            let step = match &instruction.operation {
                _ if mask == 0 => continue,
                Operation::Compute(compute) => {
                    compute(&mut self.registers, mask);
                    continue;
                }
                Operation::Collective(_) if mask != ALL_LANES => {
                    self.join(pc, lanes, true);
                    return Ok(());
                }
                Operation::Effect(effect) | Operation::Collective(effect) => effect(self, cluster, mask),
                Operation::Branch(target) => Ok(Step::Jump(*target)),
            };
            match step {
                Ok(Step::Next) => continue,
                Ok(Step::Jump(target)) => {
                    self.join(target, mask, false);
                    self.join(pc + 1, lanes & !mask, false);
                }
                Ok(Step::Exit) => self.join(pc + 1, lanes & !mask, false),
                Ok(Step::Retry(wait)) => {
                    self.join(pc, lanes, false);
                    self.wait = wait;
                }
                Err(error) => {
                    self.paths = vec![Path { pc, mask, is_parked: false }];
                    return Err(error);
                }
            }
            cluster.instructions += (pc + 1 - start) as u64;
            return Ok(());
        }
        cluster.instructions += (stop - start) as u64;
        self.join(stop, if stop < code.len() { lanes } else { 0 }, false);
        Ok(())
    }
}
