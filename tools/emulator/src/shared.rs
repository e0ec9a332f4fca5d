//! A block's shared memory, with a state for each byte that says who may touch it.

use std::ops::Range;

use anyhow::{Context, Error, Result, anyhow, ensure};

/// The driver keeps the start of shared memory for itself.
pub const RESERVED_BYTES: usize = 1024;

const READABLE: u8 = 0x80;
/// A thread wrote it, and TMA and wgmma may not see that yet. The low bits have the writer's warp.
const UNFENCED: u8 = 0x40;
const LOCKED: u8 = 0x20;

pub const UNWRITTEN: u8 = 0;
pub const WRITTEN: u8 = READABLE;
/// The target of a copy that has not landed.
pub const IN_FLIGHT: u8 = LOCKED | 1;
const MBARRIER: u8 = LOCKED | 2;
const OUTSIDE: u8 = LOCKED | 3;
/// The source of a TMA store that has not been waited for.
pub const BEING_STORED: u8 = READABLE | LOCKED;

pub fn written_by(warp: usize) -> u8 {
    READABLE | UNFENCED | warp as u8
}

/// TMA and wgmma reach shared memory through the async proxy, and everything else through the generic one.
#[derive(Clone, Copy, PartialEq)]
pub enum Proxy {
    Generic,
    Async,
}

pub struct Mbarrier {
    address: usize,
    arrivals: i32,
    pending_arrivals: i32,
    pending_bytes: i64,
    /// Of the phase that is under way.
    pub parity: u32,
}

impl Mbarrier {
    /// Counts arrivals, and bytes that are expected or, if negative, have landed.
    pub fn update(&mut self, arrivals: i32, bytes: i64) -> Result<()> {
        self.pending_arrivals -= arrivals;
        self.pending_bytes += bytes;
        ensure!(self.pending_arrivals >= 0, "more arrivals than the mbarrier's {} in one phase", self.arrivals);
        if self.pending_arrivals == 0 && self.pending_bytes == 0 {
            (self.pending_arrivals, self.parity) = (self.arrivals, self.parity ^ 1);
        }
        Ok(())
    }
}

#[derive(Default)]
pub struct SharedMemory {
    bytes: Vec<u8>,
    states: Vec<u8>,
    mbarriers: Vec<Mbarrier>,
}

impl SharedMemory {
    pub fn reset(&mut self, allocated: [Range<usize>; 2]) {
        let len = allocated[1].end;
        self.bytes.resize(len, 0);
        self.states.clear();
        self.states.resize(len, OUTSIDE);
        allocated.into_iter().for_each(|range| self.states[range].fill(UNWRITTEN));
        self.mbarriers.clear();
    }

    #[cold]
    fn refusal(&self, address: usize, len: usize, verb: &str, is_allowed: impl Fn(u8) -> bool) -> Error {
        let mut states = (address..address + len).map(|at| self.states.get(at).copied().unwrap_or(OUTSIDE));
        let what = match states.find(|&state| state == OUTSIDE || !is_allowed(state)) {
            Some(UNWRITTEN) => "is unwritten",
            Some(IN_FLIGHT) => "a copy is still writing",
            Some(MBARRIER) => "holds an mbarrier",
            Some(BEING_STORED) => "a TMA store is still reading",
            Some(OUTSIDE) | None => "is out of bounds",
            Some(_) => "a thread has written with no fence.proxy.async since",
        };
        anyhow!("a {verb} of shared memory that {what}, at {address:#x}")
    }

    #[inline(always)]
    pub fn read(&self, address: usize, len: usize, proxy: Proxy) -> Result<&[u8]> {
        let relevant = if proxy == Proxy::Async { READABLE | UNFENCED } else { READABLE };
        let flaws = |state: u8| (state ^ READABLE) & relevant;
        match self.states.get(address..address + len) {
            Some(states) if states.iter().fold(0, |all, &state| all | flaws(state)) == 0 => {
                Ok(&self.bytes[address..address + len])
            }
            _ => Err(self.refusal(address, len, "read", |state| flaws(state) == 0)),
        }
    }

    /// The bytes are left in `state`.
    #[inline(always)]
    pub fn write(&mut self, address: usize, len: usize, state: u8) -> Result<&mut [u8]> {
        match self.states.get_mut(address..address + len) {
            Some(states) if states.iter().fold(0, |all, &state| all | state) & LOCKED == 0 => states.fill(state),
            _ => return Err(self.refusal(address, len, "write", |state| state & LOCKED == 0)),
        }
        Ok(&mut self.bytes[address..address + len])
    }

    #[inline(always)]
    pub fn set_state(&mut self, range: Range<usize>, state: u8) {
        self.states[range].fill(state);
    }

    /// Shows the async proxy what this warp has written within `range`.
    pub fn fence(&mut self, warp: usize, range: Range<usize>) {
        for state in self.states.get_mut(range).unwrap_or_default() {
            *state = if *state == written_by(warp) { WRITTEN } else { *state };
        }
    }

    pub fn init_mbarrier(&mut self, address: usize, arrivals: i32) -> Result<()> {
        ensure!(address.is_multiple_of(8), "the mbarrier at {address:#x} is misaligned");
        self.write(address, 8, MBARRIER)?;
        self.mbarriers.push(Mbarrier { address, arrivals, pending_arrivals: arrivals, pending_bytes: 0, parity: 0 });
        Ok(())
    }

    pub fn mbarrier(&mut self, address: usize) -> Result<&mut Mbarrier> {
        let found = self.mbarriers.iter_mut().find(|mbarrier| mbarrier.address == address);
        found.with_context(|| format!("no mbarrier has been initialised at {address:#x}"))
    }
}

/// Where a byte lies in a tile whose rows are `width` bytes: 32, 64 or 128. A width of 16 moves nothing.
#[inline(always)]
pub fn swizzle(address: usize, width: usize) -> usize {
    address ^ (address >> 3 & (width - 16))
}
