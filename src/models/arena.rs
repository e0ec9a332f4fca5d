//! Device rows that outlive a pass. They share one tensor, so that a pass reaches them by index.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use range_alloc::RangeAllocator;

use crate::backend::{DType, Device, Tensor};

/// Rows of an arena, returned to it on drop.
pub struct Lease {
    rows: Range<usize>,
    free: Rc<RefCell<RangeAllocator<usize>>>,
}

impl Lease {
    pub fn rows(&self) -> Range<usize> {
        self.rows.clone()
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.free.borrow_mut().free_range(self.rows());
    }
}

pub struct Arena {
    device: Device,
    tensor: Tensor,
    initial_rows: usize,
    free: Rc<RefCell<RangeAllocator<usize>>>,
}

impl Arena {
    pub fn new(device: &Device, dtype: DType, rows: usize, cols: usize) -> Result<Self> {
        let tensor = device.column(dtype, rows * cols)?.reshape(rows, cols, cols);
        let free = Rc::new(RefCell::new(RangeAllocator::new(0..rows)));
        Ok(Self { device: device.clone(), tensor, initial_rows: rows, free })
    }

    /// Gives back what it has grown by, unless rows are leased. Without memory for the change it stays as it is.
    pub fn shrink(&mut self) {
        if Rc::strong_count(&self.free) == 1
            && self.tensor.rows() > self.initial_rows
            && let Ok(small) = Self::new(&self.device, self.tensor.dtype(), self.initial_rows, self.tensor.cols())
        {
            *self = small;
        }
    }

    /// Changes its address when it grows.
    pub fn tensor(&self) -> &Tensor {
        &self.tensor
    }

    pub fn rows_of(&self, lease: &Lease) -> Tensor {
        self.tensor.slice_rows(lease.rows())
    }

    /// Leases rows for a copy of `source`.
    pub fn keep(&mut self, source: &Tensor) -> Result<Lease> {
        let lease = self.lease(source.rows())?;
        self.device.copy(source, &self.rows_of(&lease)).map(|()| lease)
    }

    /// `count` is not zero.
    pub fn lease(&mut self, count: usize) -> Result<Lease> {
        let mut free = self.free.borrow_mut();
        let rows = free.allocate_range(count).or_else(|_| {
            let (held, cols) = (self.tensor.rows(), self.tensor.cols());
            let rows = (2 * held).max(held + count);
            ensure!(i32::try_from(rows).is_ok(), "too many episodes at once for 32-bit offsets");
            let grown = self.device.column(self.tensor.dtype(), rows * cols)?.reshape(rows, cols, cols);
            self.device.copy(&self.tensor, &grown.slice_rows(0..held))?;
            self.tensor = grown;
            free.grow_to(rows);
            free.allocate_range(count).ok().context("the arena did not grow")
        })?;
        Ok(Lease { rows, free: self.free.clone() })
    }
}
