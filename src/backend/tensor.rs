//! Matrices in device memory. A [`Tensor`] is a cheap view that keeps its allocation alive.

use std::ops::Range;
use std::sync::Arc;

/// The element type of a [`Tensor`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DType {
    Bf16,
    /// A weight's codes, or the bytes of [quantised rows](super::fp8).
    E4m3,
    F32,
    I32,
}

impl DType {
    pub fn bytes(self) -> usize {
        match self {
            Self::E4m3 => 1,
            Self::Bf16 => 2,
            Self::F32 | Self::I32 => 4,
        }
    }
}

/// One allocation of a backend, freed on drop.
pub trait Memory {
    fn address(&self) -> u64;
}

/// A row-major matrix whose rows lie `stride` elements apart. It always stays inside its allocation.
#[derive(Clone)]
pub struct Tensor {
    memory: Arc<dyn Memory + Send + Sync>,
    offset: usize,
    dtype: DType,
    rows: usize,
    cols: usize,
    stride: usize,
}

impl Tensor {
    /// `memory` must hold `rows * stride` elements.
    pub(super) fn new(
        memory: Arc<dyn Memory + Send + Sync>,
        dtype: DType,
        rows: usize,
        cols: usize,
        stride: usize,
    ) -> Self {
        Self { memory, offset: 0, dtype, rows, cols, stride }
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn cols(&self) -> usize {
        self.cols
    }

    pub fn stride(&self) -> usize {
        self.stride
    }

    /// Where the first element lies, in the backend's address space.
    pub fn address(&self) -> u64 {
        self.memory.address() + (self.offset * self.dtype.bytes()) as u64
    }

    /// The elements from the first to the last, gaps between rows included.
    pub fn extent(&self) -> usize {
        if self.rows == 0 { 0 } else { (self.rows - 1) * self.stride + self.cols }
    }

    /// Of the extent.
    pub fn bytes(&self) -> usize {
        self.extent() * self.dtype.bytes()
    }

    pub fn slice_rows(&self, rows: Range<usize>) -> Self {
        assert!(rows.start <= rows.end && rows.end <= self.rows, "rows {rows:?} of {self:?}");
        Self { offset: self.offset + rows.start * self.stride, rows: rows.len(), ..self.clone() }
    }

    pub fn slice_cols(&self, cols: Range<usize>) -> Self {
        assert!(cols.start <= cols.end && cols.end <= self.cols, "columns {cols:?} of {self:?}");
        Self { offset: self.offset + cols.start, cols: cols.len(), ..self.clone() }
    }

    pub fn column(&self, col: usize) -> Self {
        self.slice_cols(col..col + 1)
    }

    /// The whole extent as one column.
    pub(super) fn flatten(&self) -> Self {
        Self { rows: self.extent(), cols: 1, stride: 1, ..self.clone() }
    }

    /// The same rows, with a column for each byte.
    pub(super) fn as_bytes(&self) -> Self {
        let [offset, cols, stride] = [self.offset, self.cols, self.stride].map(|count| count * self.dtype.bytes());
        Self { dtype: DType::E4m3, offset, cols, stride, ..self.clone() }
    }

    /// The floats whose bits an i32 table holds.
    pub fn bits_as_f32(&self) -> Self {
        assert_eq!(self.dtype, DType::I32);
        Self { dtype: DType::F32, ..self.clone() }
    }

    /// The start of this tensor's memory, seen as another matrix. The tensor must have no gaps between rows.
    pub fn reshape(&self, rows: usize, cols: usize, stride: usize) -> Self {
        let gapless = self.rows <= 1 || self.stride == self.cols;
        assert!(gapless && cols <= stride && rows * stride <= self.extent(), "{self:?} as [{rows}, {cols}]");
        Self { rows, cols, stride, ..self.clone() }
    }
}

impl std::fmt::Debug for Tensor {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{:?}[{}, {}]", self.dtype, self.rows, self.cols)
    }
}
