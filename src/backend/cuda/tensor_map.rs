//! TMA descriptors of bf16 and e4m3 matrices.

use anyhow::{Context, Result};
use cudarc::driver::sys::{self, CUtensorMapDataType::*, CUtensorMapSwizzle::*};

use super::driver;
use crate::backend::{DType, Tensor};

/// As in `kernels/ptx/tma.cuh`.
const RAGGED_ROWS: usize = 1 << 30;
/// [`RAGGED_ROWS`] steps of this many elements come to nothing in 64 bits.
const WRAPPING_STRIDE: usize = 1 << 34;

/// As in `kernels/ptx/tma.cuh`.
#[repr(C, align(64))]
#[derive(Clone, Copy, Default)]
pub(super) struct TensorMap([u64; 16]);

impl TensorMap {
    /// Boxes of `[rows, cols]`, swizzled by their width, which is 32, 64 or 128 bytes.
    pub fn tiled(tensor: &Tensor, [box_rows, box_cols]: [u32; 2]) -> Result<Self> {
        Self::encode(tensor, &[tensor.cols(), tensor.rows()], &[tensor.stride()], &[box_cols, box_rows])
    }

    /// For rows that are the pixels of a picture. A box takes one of every `cell` pixels along a line: see `Patches` in
    /// `kernels/convolution_wgmma.cu`.
    pub fn picture(
        tensor: &Tensor,
        [height, width]: [usize; 2],
        cell: usize,
        [lines, pixels, channels]: [u32; 3],
    ) -> Result<Self> {
        let strides = [1, cell, width].map(|pixels| pixels * tensor.stride());
        Self::encode(tensor, &[tensor.cols(), cell, width / cell, height], &strides, &[channels, 1, pixels, lines])
    }

    /// Boxes that can end after any row: see `ragged` in `kernels/ptx/tma.cuh`. Starting the map before the tensor
    /// would save an axis, but a load faults if the start of its map is not mapped memory.
    pub fn ragged(tensor: &Tensor, [box_rows, box_cols]: [u32; 2]) -> Result<Self> {
        let sizes = [tensor.cols(), RAGGED_ROWS, tensor.rows() + 1, RAGGED_ROWS + 1];
        let strides = [tensor.stride(), tensor.stride(), WRAPPING_STRIDE - tensor.stride()];
        Self::encode(tensor, &sizes, &strides, &[box_cols, box_rows, 1, 1])
    }

    /// Axes go innermost first, and all but that one have a stride, in elements.
    fn encode(tensor: &Tensor, sizes: &[usize], strides: &[usize], boxes: &[u32]) -> Result<Self> {
        let element_bytes = tensor.dtype().bytes();
        let element_type = match tensor.dtype() {
            DType::E4m3 => CU_TENSOR_MAP_DATA_TYPE_UINT8,
            _ => CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
        };
        let swizzle = match boxes[0] as usize * element_bytes {
            32 => CU_TENSOR_MAP_SWIZZLE_32B,
            64 => CU_TENSOR_MAP_SWIZZLE_64B,
            _ => CU_TENSOR_MAP_SWIZZLE_128B,
        };
        let sizes: Vec<u64> = sizes.iter().map(|&size| size as u64).collect();
        let strides: Vec<u64> = strides.iter().map(|&stride| (stride * element_bytes) as u64).collect();
        let mut map = sys::CUtensorMap { opaque: [0; 16] };
        // SAFETY: the call only reads these arrays, which are long enough for two or four axes, and fills `map`.
        let status = unsafe {
            driver::cuTensorMapEncodeTiled(
                &mut map,
                element_type,
                sizes.len() as u32,
                tensor.address() as *mut _,
                sizes.as_ptr(),
                strides.as_ptr(),
                boxes.as_ptr(),
                [1; 4].as_ptr(),
                sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                swizzle,
                sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        };
        status.with_context(|| format!("TMA cannot describe {tensor:?}"))?;
        Ok(Self(map.opaque))
    }
}
