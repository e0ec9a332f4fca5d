//! Device memory, and the pinned host memory through which every copy goes: pageable memory is ten times slower.

use std::ffi::c_void;
use std::ops::Range;
use std::slice;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use super::driver::{self, Owned, Stream};
use crate::backend::{Memory, Tensor};

const STAGING_BYTES: usize = 32 << 20;
/// A long write goes in pieces, so that one is copied while the next is filled.
const PIECE_BYTES: usize = STAGING_BYTES / 4;

/// Freed in stream order, so it may be dropped while kernels still use it.
pub(super) struct Allocation {
    address: u64,
    stream: Arc<Stream>,
}

impl Allocation {
    pub fn zeroed(stream: &Arc<Stream>, bytes: usize) -> Result<Self> {
        // The driver gives no address for no bytes.
        let (queue, bytes) = (stream.bind()?, bytes.max(1));
        // SAFETY: the stream is live, and the memory is set only after it has been allocated.
        unsafe {
            let address = driver::output(|address| match stream.has_memory_pools {
                true => driver::cuMemAllocAsync(address, bytes, queue),
                false => driver::cuMemAlloc_v2(address, bytes),
            })?;
            let allocation = Self { address, stream: stream.clone() };
            driver::cuMemsetD8Async(address, 0, bytes, queue).map(|()| allocation)
        }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: all work that uses the memory has been queued on this stream.
        let _ = unsafe {
            match self.stream.has_memory_pools {
                true => self.stream.bind().and_then(|queue| driver::cuMemFreeAsync(self.address, queue)),
                false => self.stream.synchronise().and_then(|()| driver::cuMemFree_v2(self.address)),
            }
        };
    }
}

impl Memory for Allocation {
    fn address(&self) -> u64 {
        self.address
    }
}

/// Offsets and lengths.
fn pieces(len: usize, grain: usize) -> Result<impl Iterator<Item = (usize, usize)>> {
    ensure!(grain <= PIECE_BYTES, "rows of {grain} bytes are too long");
    let piece = PIECE_BYTES / grain * grain;
    Ok((0..len).step_by(piece).map(move |offset| (offset, piece.min(len - offset))))
}

/// Writes take the next free bytes and return at once. The buffer is used again only after the stream has drained.
pub(super) struct Staging {
    stream: Arc<Stream>,
    pinned: Owned<*mut c_void>,
    used: usize,
}

impl Staging {
    pub fn new(stream: &Arc<Stream>) -> Result<Self> {
        // SAFETY: these two functions belong together.
        let pinned = unsafe {
            Owned::new(stream, |memory| driver::cuMemHostAlloc(memory, STAGING_BYTES, 0), driver::cuMemFreeHost)
        };
        Ok(Self { stream: stream.clone(), pinned: pinned.context("cannot pin host memory")?, used: 0 })
    }

    /// `range` has come from [`Self::reserve`].
    fn bytes(&mut self, range: Range<usize>) -> &mut [u8] {
        // SAFETY: a reserved range lies in the buffer, and no queued copy uses it.
        unsafe { slice::from_raw_parts_mut(self.pinned.handle.cast::<u8>().add(range.start), range.len()) }
    }

    pub fn drain(&mut self) -> Result<()> {
        self.stream.synchronise()?;
        self.used = 0;
        Ok(())
    }

    fn reserve(&mut self, bytes: usize) -> Result<Range<usize>> {
        if self.used + bytes > STAGING_BYTES {
            self.drain()?;
        }
        let start = self.used;
        self.used = (start + bytes).next_multiple_of(64);
        Ok(start..start + bytes)
    }

    pub fn write(&mut self, target: &Tensor, len: usize, grain: usize, fill: &dyn Fn(usize, &mut [u8])) -> Result<()> {
        for (offset, len) in pieces(len, grain)? {
            let (address, range) = (target.address() + offset as u64, self.reserve(len)?);
            let (queue, staged) = (self.stream.bind()?, self.bytes(range));
            fill(offset, staged);
            // SAFETY: `target` holds these bytes, and `staged` is left alone until the stream has drained.
            unsafe { driver::cuMemcpyHtoDAsync_v2(address, staged.as_ptr().cast(), len, queue) }?;
        }
        Ok(())
    }

    pub fn read(&mut self, source: &Tensor, grain: usize, take: &mut dyn FnMut(usize, &[u8])) -> Result<()> {
        for (offset, len) in pieces(source.bytes(), grain)? {
            let (address, range) = (source.address() + offset as u64, self.reserve(len)?);
            let (queue, staged) = (self.stream.bind()?, self.bytes(range.clone()).as_mut_ptr());
            // SAFETY: `source` holds these bytes, and the staged ones are read only after the stream has drained.
            unsafe { driver::cuMemcpyDtoHAsync_v2(staged.cast(), address, len, queue) }?;
            self.drain()?;
            take(offset, self.bytes(range));
        }
        Ok(())
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        // Queued copies may still read the pinned memory. A failure here has no one left to tell.
        let _ = self.drain();
    }
}
