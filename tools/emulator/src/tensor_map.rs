//! TMA descriptors: what the driver accepts, and which bytes a box covers.

use std::ops::Range;

use anyhow::{Result, bail, ensure};

const MAGIC: u32 = 0x544d_4121;
const MAX_RANK: usize = 5;
const UINT8: u32 = 0;
const BFLOAT16: u32 = 9;

/// Lies in the 128 opaque bytes of a `CUtensorMap`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct TensorMap {
    magic: u32,
    pub element_bytes: u32,
    pub address: u64,
    rank: usize,
    sizes: [u64; MAX_RANK],
    /// In bytes, for all axes but the innermost.
    strides: [u64; MAX_RANK - 1],
    boxes: [u32; MAX_RANK],
}

const _: () = assert!(size_of::<TensorMap>() <= 128);

/// One run of a box along the innermost axis.
pub struct BoxRow {
    /// Of its first byte, which may lie outside the tensor.
    pub address: u64,
    /// The bytes that lie inside the tensor.
    pub inside: Range<usize>,
}

impl TensorMap {
    /// Makes the checks that the documentation of `cuTensorMapEncodeTiled` lists.
    pub fn new(kind: u32, address: u64, sizes: &[u64], strides: &[u64], boxes: &[u32], swizzle: u32) -> Result<Self> {
        let element_bytes = match kind {
            UINT8 => 1,
            BFLOAT16 => 2,
            _ => bail!("the element type {kind} is not implemented"),
        };
        ensure!(sizes.len() <= MAX_RANK, "a tensor map has at most five axes");
        ensure!(address.is_multiple_of(16), "the tensor at {address:#x} is misaligned");
        ensure!(sizes.iter().all(|size| (1..=1 << 32).contains(size)), "the sizes {sizes:?} are out of range");
        let is_stride = |stride: &u64| stride.is_multiple_of(16) && *stride < 1 << 40;
        ensure!(strides.iter().all(is_stride), "the strides {strides:?} must be multiples of 16 below 2^40");
        ensure!(boxes.iter().all(|size| (1..=256).contains(size)), "the box {boxes:?} is out of range");
        let (row_bytes, swizzle_bytes) = (boxes[0] * element_bytes, 16 << swizzle);
        ensure!(row_bytes == swizzle_bytes, "a box's rows have {row_bytes} bytes, and its swizzle {swizzle_bytes}");
        let mut map = Self { magic: MAGIC, element_bytes, address, rank: sizes.len(), ..Self::default() };
        map.sizes[..sizes.len()].copy_from_slice(sizes);
        map.strides[..strides.len()].copy_from_slice(strides);
        map.boxes[..boxes.len()].copy_from_slice(boxes);
        Ok(map)
    }

    pub fn row_bytes(&self) -> usize {
        (self.boxes[0] * self.element_bytes) as usize
    }

    /// The rows of the box that starts at `corner`, in their order in shared memory.
    pub fn rows(&self, corner: &[i32]) -> Result<Vec<BoxRow>> {
        ensure!(self.magic == MAGIC, "the operand is no tensor map");
        ensure!(corner.len() == self.rank, "{} coordinates for a map of {} axes", corner.len(), self.rank);
        let element_bytes = i64::from(self.element_bytes);
        let left = i64::from(corner[0]) * element_bytes;
        ensure!(left % 16 == 0, "the box at {corner:?} is misaligned");
        let clip = |byte: i64| (byte - left).clamp(0, self.row_bytes() as i64) as usize;
        let columns = clip(0)..clip(self.sizes[0] as i64 * element_bytes);
        let row = |mut index: u32| {
            let (mut address, mut is_inside) = (self.address.wrapping_add_signed(left), true);
            for (axis, &first) in corner.iter().enumerate().skip(1) {
                let at = (i64::from(first) + i64::from(index % self.boxes[axis])) as u64;
                is_inside &= at < self.sizes[axis];
                address = address.wrapping_add(at.wrapping_mul(self.strides[axis - 1]));
                index /= self.boxes[axis];
            }
            BoxRow { address, inside: if is_inside { columns.clone() } else { 0..0 } }
        };
        Ok((0..self.boxes[1..self.rank].iter().product()).map(row).collect())
    }
}
