//! Allocations, and tensors seen as row slices. All of the backend's unsafe code is here, but for one instruction
//! in `dot`.
//!
//! Bounds are checked on every access. Exclusivity is not: it rests on the rule that the items of one op write
//! disjoint elements and read none that another writes, and that ops, reads and writes take turns (see `program`).
//! A table that names one output row twice breaks that rule and leaves that row unspecified, as it does on a GPU.

use std::marker::PhantomData;
use std::ops::Range;

use anyhow::{Result, anyhow};
use bytemuck::Pod;
use memmap2::{MmapMut, MmapRaw};

use crate::backend::tensor::Memory;
use crate::backend::{Tensor, ops};

/// An anonymous mapping, so pages that are never touched, like most of the KV cache, cost nothing.
pub struct Allocation(MmapRaw);

impl Allocation {
    pub fn zeroed(bytes: usize) -> Result<Self> {
        let mapping = MmapMut::map_anon(bytes)?;
        // Only a hint: huge pages spare the TLB when kernels stride over rows.
        #[cfg(target_os = "linux")]
        mapping.advise(memmap2::Advice::HugePage).ok();
        Ok(Self(mapping.into()))
    }
}

impl Memory for Allocation {
    fn address(&self) -> u64 {
        self.0.as_mut_ptr().expose_provenance() as u64
    }
}

/// A tensor of this backend, with its elements seen as `T`.
pub struct Matrix<T> {
    _owner: Tensor,
    address: usize,
    rows: usize,
    cols: usize,
    stride: usize,
    element: PhantomData<T>,
}

impl Matrix<u8> {
    /// The whole extent of `tensor` as one row.
    pub fn bytes(tensor: &Tensor) -> Self {
        Self::spanning(tensor, 1, tensor.bytes(), 0)
    }
}

impl<T: Pod> Matrix<T> {
    /// Each `T` covers one or more whole elements, so a table can be seen as a column of its rows.
    pub fn new(tensor: &Tensor) -> Self {
        let count = |elements: usize| {
            let bytes = elements * tensor.dtype().bytes();
            assert!(bytes.is_multiple_of(size_of::<T>()), "{tensor:?} does not divide into {}", size_of::<T>());
            bytes / size_of::<T>()
        };
        Self::spanning(tensor, tensor.rows(), count(tensor.cols()), count(tensor.stride()))
    }

    /// A gapless tensor as one row.
    pub fn flat(tensor: &Tensor) -> Self {
        Self::new(&tensor.reshape(1, tensor.extent(), tensor.extent()))
    }

    fn spanning(tensor: &Tensor, rows: usize, cols: usize, stride: usize) -> Self {
        let address = tensor.address() as usize;
        assert!(address.is_multiple_of(align_of::<T>()), "{tensor:?} is misaligned");
        Self { _owner: tensor.clone(), address, rows, cols, stride, element: PhantomData }
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn cols(&self) -> usize {
        self.cols
    }

    /// Checks a row number that came from a table.
    #[inline(always)]
    pub fn named_row(&self, row: i32) -> Result<usize> {
        Ok(named_range(row.into(), 1, self.rows)?.start)
    }

    #[inline(always)]
    fn start(&self, row: usize, cols: &Range<usize>) -> *mut T {
        assert!(row < self.rows && cols.start <= cols.end && cols.end <= self.cols, "an access outside a tensor");
        std::ptr::with_exposed_provenance_mut(self.address + (row * self.stride + cols.start) * size_of::<T>())
    }

    #[inline(always)]
    pub fn part(&self, row: usize, cols: Range<usize>) -> &[T] {
        // SAFETY: `start` keeps the range inside the tensor, which lies inside a zero-initialised mapping that `_owner`
        // keeps alive. It is aligned, any bits are a `T`, and by the module's rule nothing writes it meanwhile.
        unsafe { std::slice::from_raw_parts(self.start(row, &cols), cols.len()) }
    }

    /// Only for elements that belong to the calling item, and that it holds no other slice of.
    #[inline(always)]
    #[expect(clippy::mut_from_ref, reason = "threads share a matrix and write disjoint parts of it")]
    pub fn part_mut(&self, row: usize, cols: Range<usize>) -> &mut [T] {
        // SAFETY: valid as in `part`, and by the module's rule this is the only live slice of these elements.
        unsafe { std::slice::from_raw_parts_mut(self.start(row, &cols), cols.len()) }
    }

    #[inline(always)]
    pub fn row(&self, row: usize) -> &[T] {
        self.part(row, 0..self.cols)
    }

    #[inline(always)]
    pub fn row_mut(&self, row: usize) -> &mut [T] {
        self.part_mut(row, 0..self.cols)
    }

    /// The first element of a row.
    #[inline(always)]
    pub fn get(&self, row: usize) -> T {
        self.part(row, 0..1)[0]
    }

    /// Whether both start at the same element, as when an op works in place.
    pub fn is(&self, other: &Self) -> bool {
        self.address == other.address
    }
}

/// Checks a run of `len` places that came from a table, of `limit` that exist. An empty run may start anywhere.
#[inline(always)]
pub fn named_range(start: i64, len: i64, limit: usize) -> Result<Range<usize>> {
    match (usize::try_from(start), usize::try_from(len)) {
        (_, Ok(0)) => Ok(0..0),
        (Ok(start), Ok(len)) if start.saturating_add(len) <= limit => Ok(start..start + len),
        _ => Err(outside(start, len, limit)),
    }
}

#[cold]
fn outside(start: i64, len: i64, limit: usize) -> anyhow::Error {
    anyhow!("a table names {len} places from {start}, outside the {limit} that there are")
}

pub struct Lookup {
    table: Matrix<f32>,
    index: Option<Matrix<i32>>,
}

impl Lookup {
    pub fn new(lookup: &ops::Lookup) -> Self {
        Self { table: Matrix::new(&lookup.table), index: lookup.index.as_ref().map(Matrix::new) }
    }

    #[inline(always)]
    pub fn vector(&self, row: usize) -> Result<&[f32]> {
        let entry = self.index.as_ref().map_or(0, |index| index.get(row));
        Ok(self.table.row(self.table.named_row(entry)?))
    }
}
