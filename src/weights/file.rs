//! One safetensors file, and the number formats of its tensors.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use half::f16;
use half::slice::HalfFloatSliceExt;
use safetensors::{Dtype, SafeTensors};

use super::folder::{Bytes, Folder};
use crate::backend::fp8;

const LFS_POINTER: &[u8] = b"version https://git-lfs";

pub struct TensorFile {
    pub tensors: BTreeMap<String, RawTensor>,
    pub metadata: HashMap<String, String>,
}

impl TensorFile {
    /// Maps the file and reads its header.
    pub fn open(path: &Folder) -> Result<Self> {
        let file = path.content()?;
        let bytes = (*file).as_ref();
        ensure!(!bytes.starts_with(LFS_POINTER), "{path} is a Git LFS pointer, not the weights: run `git lfs pull`");
        let (header_bytes, header) = SafeTensors::read_metadata(bytes)
            .with_context(|| format!("{path} is cut off or is not a safetensors file"))?;
        let data_start = size_of::<u64>() + header_bytes;
        let tensors = header.tensors().into_iter().map(|(name, info)| {
            let range = data_start + info.data_offsets.0..data_start + info.data_offsets.1;
            (name, RawTensor { dtype: info.dtype, shape: info.shape.clone(), file: file.clone(), range })
        });
        Ok(Self { tensors: tensors.collect(), metadata: header.metadata().clone().unwrap_or_default() })
    }
}

/// A tensor as it lies in its file, at any alignment.
#[derive(Clone)]
pub struct RawTensor {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    file: Bytes,
    range: Range<usize>,
}

impl RawTensor {
    pub fn bytes(&self) -> &[u8] {
        &(*self.file).as_ref()[self.range.clone()]
    }

    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    /// Whether [`Self::decode`] takes it.
    pub fn is_float(&self) -> bool {
        matches!(self.dtype, Dtype::BF16 | Dtype::F16 | Dtype::F32 | Dtype::F8_E4M3)
    }

    /// Fills `values` with the elements from `first` on.
    pub fn decode(&self, first: usize, values: &mut [f32]) {
        let size = self.dtype.bitsize() / 8;
        let bytes = &self.bytes()[first * size..][..values.len() * size];
        match self.dtype {
            // Not half's conversion, whose test for NaN slows the loop.
            Dtype::BF16 => widen(bytes, values, |[low, high]| f32::from_le_bytes([0, 0, low, high])),
            Dtype::F16 => bytemuck::pod_collect_to_vec::<u8, f16>(bytes).convert_to_f32_slice(values),
            Dtype::F32 => widen(bytes, values, f32::from_le_bytes),
            Dtype::F8_E4M3 => {
                let table = &*fp8::VALUES;
                widen(bytes, values, |[code]| table[usize::from(code)]);
            }
            other => unreachable!("{other} is refused before it is read"),
        }
    }

    pub fn floats(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.elements()];
        self.decode(0, &mut values);
        values
    }

    /// The value of a tensor with one element, which trainers also save as an integer or a double.
    pub fn scalar(&self) -> Result<f64> {
        ensure!(self.elements() == 1, "it is {:?}, not one number", self.shape);
        let bytes = self.bytes();
        Ok(match self.dtype {
            _ if self.is_float() => self.floats()[0].into(),
            Dtype::F64 => f64::from_le_bytes(bytes.try_into()?),
            Dtype::I64 => i64::from_le_bytes(bytes.try_into()?) as f64,
            Dtype::I32 => i32::from_le_bytes(bytes.try_into()?).into(),
            Dtype::I16 => i16::from_le_bytes(bytes.try_into()?).into(),
            Dtype::I8 => bytes[0].cast_signed().into(),
            Dtype::U8 | Dtype::U16 | Dtype::U32 | Dtype::U64 => {
                bytes.iter().rfold(0.0, |high, &byte| 256.0 * high + f64::from(byte))
            }
            other => bail!("it has the unsupported type {other}"),
        })
    }
}

fn widen<const SIZE: usize>(bytes: &[u8], values: &mut [f32], convert: impl Fn([u8; SIZE]) -> f32) {
    for (value, bytes) in values.iter_mut().zip(bytes.as_chunks().0) {
        *value = convert(*bytes);
    }
}
