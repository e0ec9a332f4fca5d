//! Device memory. Each allocation has 64 GiB of addresses to itself, so a stray access meets no neighbour.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, RwLock};

use anyhow::{Context, Result, ensure};
use memmap2::{MmapOptions, MmapRaw};

use crate::settings::SETTINGS;

const WINDOW_BITS: u32 = 36;
const OFFSET_MASK: u64 = (1 << WINDOW_BITS) - 1;
/// Generic addresses of the other state spaces start here.
pub const PARAMETER_WINDOW: u64 = 1 << WINDOW_BITS;
pub const LOCAL_WINDOW: u64 = 2 << WINDOW_BITS;
pub const SHARED_WINDOW: u64 = 3 << WINDOW_BITS;
const FIRST_ALLOCATION: u64 = 16;
/// The last launch to write is recorded for each run of this many bytes.
const GRANULE_BYTES: usize = 16;

/// An address as the start of its window and an offset.
pub fn split(address: u64) -> (u64, usize) {
    (address & !OFFSET_MASK, (address & OFFSET_MASK) as usize)
}

pub struct Allocation {
    len: usize,
    /// The bytes, and then for each granule the number of the launch that last wrote it.
    mapping: MmapRaw,
    /// While it holds only zeros, the host has given it no pages.
    is_untouched: AtomicBool,
}

impl Allocation {
    fn writers(&self, offset: usize, len: usize) -> impl Iterator<Item = *mut u32> {
        let first = self.mapping.as_mut_ptr().wrapping_add(self.len.next_multiple_of(GRANULE_BYTES)).cast::<u32>();
        (offset / GRANULE_BYTES..(offset + len).div_ceil(GRANULE_BYTES)).map(move |granule| first.wrapping_add(granule))
    }

    #[inline]
    fn pointer(&self, offset: usize, len: usize) -> Result<*mut u8> {
        let size = self.len;
        ensure!(offset + len <= size, "out of bounds: {len} bytes at offset {offset} of an allocation of {size}");
        Ok(self.mapping.as_mut_ptr().wrapping_add(offset))
    }
}

#[derive(Default)]
struct Table {
    /// No window is used twice, so a use after a free is always found.
    windows_used: u64,
    bytes: usize,
    allocations: HashMap<u64, Arc<Allocation>>,
}

static TABLE: LazyLock<RwLock<Table>> = LazyLock::new(RwLock::default);

pub fn free_bytes() -> usize {
    SETTINGS.card.memory_bytes - TABLE.read().unwrap().bytes
}

pub fn allocate(len: usize) -> Option<u64> {
    let mut table = TABLE.write().unwrap();
    if len as u64 > OFFSET_MASK || table.bytes + len > SETTINGS.card.memory_bytes {
        return None;
    }
    let granules = len.div_ceil(GRANULE_BYTES).max(1);
    let mapping = MmapOptions::new().len(granules * (GRANULE_BYTES + 4)).no_reserve_swap().map_anon().ok()?.into();
    let address = (FIRST_ALLOCATION + table.windows_used) << WINDOW_BITS;
    (table.windows_used, table.bytes) = (table.windows_used + 1, table.bytes + len);
    table.allocations.insert(address, Arc::new(Allocation { len, mapping, is_untouched: true.into() }));
    Some(address)
}

pub fn free(address: u64) -> Result<()> {
    let mut table = TABLE.write().unwrap();
    table.bytes -= table.allocations.remove(&address).context("the address is of no allocation")?.len;
    Ok(())
}

fn find(address: u64) -> Result<Arc<Allocation>> {
    let found = TABLE.read().unwrap().allocations.get(&split(address).0).cloned();
    found.with_context(|| format!("out of bounds: {address:#x} is in no allocation"))
}

/// For a copy by the host. The pointer is good until the allocation is freed.
pub fn pointer(address: u64, len: usize) -> Result<*mut u8> {
    let allocation = find(address)?;
    allocation.is_untouched.store(false, Relaxed);
    allocation.pointer(split(address).1, len)
}

pub fn fill(address: u64, value: u8, len: usize) -> Result<()> {
    let allocation = find(address)?;
    let target = allocation.pointer(split(address).1, len)?;
    if value != 0 || !allocation.is_untouched.load(Relaxed) {
        allocation.is_untouched.store(false, Relaxed);
        // SAFETY: the allocation holds these bytes.
        unsafe { target.write_bytes(value, len) };
    }
    Ok(())
}

#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    Read,
    Write,
}

/// One launch's way to device memory.
pub struct GlobalMemory {
    /// Launches are numbered from 1.
    launch: u32,
    /// With PDL, the launches from this one on may still be running until a warp has waited.
    oldest_running: u32,
    /// The allocations that it has used, the latest first.
    recent: Vec<(u64, Arc<Allocation>)>,
}

impl GlobalMemory {
    pub fn new(launch: u32, oldest_running: u32) -> Self {
        Self { launch, oldest_running, recent: Vec::new() }
    }

    #[cold]
    fn bring_to_front(&mut self, address: u64) -> Result<()> {
        let window = split(address).0;
        let index = self.recent.iter().position(|(known, _)| *known == window).unwrap_or(self.recent.len());
        if index == self.recent.len() {
            self.recent.push((window, find(address)?));
            self.recent[index].1.is_untouched.store(false, Relaxed);
        }
        self.recent.swap(0, index);
        Ok(())
    }

    /// The pointer is good for `len` bytes while this launch lasts.
    #[inline(always)]
    pub fn access(&mut self, address: u64, len: usize, access: Access, has_waited: bool) -> Result<*mut u8> {
        let (window, offset) = split(address);
        if self.recent.first().is_none_or(|(known, _)| *known != window) {
            self.bring_to_front(address)?;
        }
        let allocation = &self.recent[0].1;
        let (pointer, mut writers) = (allocation.pointer(offset, len)?, allocation.writers(offset, len));
        let running = self.oldest_running..self.launch;
        if !has_waited && !running.is_empty() {
            ensure!(access == Access::Read, "a write to global memory before griddepcontrol.wait");
            // SAFETY: the mapping has a number for each granule of the bytes that were just checked.
            let is_racing = writers.any(|writer| running.contains(unsafe { &*writer }));
            ensure!(!is_racing, "a read before griddepcontrol.wait, of what a kernel that is still running writes");
        } else if access == Access::Write {
            // SAFETY: the mapping has a number for each granule of the bytes that were just checked.
            writers.for_each(|writer| unsafe { *writer = self.launch });
        }
        Ok(pointer)
    }
}
