//! One kernel launch, and the Rust side of the parameter types in `kernels/kernel.cuh`.

use std::any::Any;
use std::cell::RefCell;
use std::ffi::c_void;
use std::rc::{Rc, Weak};
use std::sync::Arc;

use anyhow::{Context as _, Result, ensure};
use cudarc::driver::sys::{self, CUlaunchAttributeID};

use super::availability::Card;
use super::driver::{self, Stream};
use super::memory::Allocation;
use super::modules::Kernel;
use crate::backend::{Tensor, ops};

/// Where decoding's splits meet: a counter for each sequence and KV head, then their partial results. Launches run one
/// at a time, so all that need this many of both share it.
pub(super) type SplitScratch = ([usize; 2], Weak<Allocation>);

/// What a launcher knows besides its op.
pub(super) struct Context<'a> {
    pub card: &'a Card,
    pub multiprocessors: usize,
    pub stream: &'a Arc<Stream>,
    pub split_scratch: &'a RefCell<SplitScratch>,
    /// The ops that follow in the program.
    pub later_ops: &'a [ops::Op],
}

/// The default is an absent tensor.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(super) struct Matrix {
    address: u64,
    rows: i32,
    stride: i32,
}

impl From<&Tensor> for Matrix {
    fn from(tensor: &Tensor) -> Self {
        Self { address: tensor.address(), rows: tensor.rows() as i32, stride: tensor.stride() as i32 }
    }
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(super) struct Lookup {
    table: Matrix,
    index: Matrix,
}

impl From<&ops::Lookup> for Lookup {
    fn from(lookup: &ops::Lookup) -> Self {
        Self { table: (&lookup.table).into(), index: optional(lookup.index.as_ref()) }
    }
}

/// As in `kernels/quantise.cuh`.
#[repr(C)]
pub(super) struct QuantisedRows {
    pub codes: Matrix,
    pub width: i32,
}

pub(super) fn optional<'a, Source, Parameter: From<&'a Source> + Default>(source: Option<&'a Source>) -> Parameter {
    source.map(Parameter::from).unwrap_or_default()
}

pub(super) struct Launch {
    kernel: Rc<Kernel>,
    grid: [u32; 3],
    parameters: Box<dyn Any>,
    /// Memory that the parameters point to and no op owns.
    pub scratch: Option<Rc<Allocation>>,
    /// The percentage of shared memory that every kernel of its program should ask for, under PDL.
    pub carveout: Option<u32>,
}

impl Launch {
    /// `parameters` is the `repr(C)` twin of the kernel's `Params`, and points only into the op that it was made from.
    pub fn new<Parameters: 'static>(kernel: Rc<Kernel>, grid: [usize; 3], parameters: Parameters) -> Result<Self> {
        let (ours, theirs) = (size_of::<Parameters>(), kernel.geometry.parameter_bytes as usize);
        ensure!(ours == theirs, "{} takes {theirs} bytes of parameters, and its launcher has {ours}", kernel.name);
        ensure!(
            grid[0] <= i32::MAX as usize && grid[1].max(grid[2]) <= u16::MAX.into(),
            "the grid {grid:?} is too large"
        );
        let (grid, parameters) = (grid.map(|blocks| blocks as u32), Box::new(parameters));
        Ok(Self { kernel, grid, parameters, scratch: None, carveout: None })
    }

    pub fn name(&self) -> &'static str {
        self.kernel.name
    }

    pub fn source(&self) -> String {
        format!("kernels/{}.cu", self.kernel.module_name)
    }

    pub fn is_empty(&self) -> bool {
        self.grid.contains(&0)
    }

    /// With `pdl` the kernel may start before the one ahead of it has finished, and waits for it by itself.
    pub fn enqueue(&self, stream: &Stream, pdl: bool, carveout: Option<u32>) -> Result<()> {
        let (geometry, _range) = (self.kernel.geometry, nvtx::range!("{}", self.kernel.name));
        let attribute = |id, value| sys::CUlaunchAttribute { id, pad: [0; 4], value };
        let mut attributes = Vec::new();
        if pdl {
            let value = sys::CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 };
            attributes
                .push(attribute(CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, value));
        }
        if let Some(percent) = carveout {
            let value = sys::CUlaunchAttributeValue { sharedMemCarveout: percent };
            attributes
                .push(attribute(CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, value));
        }
        if geometry.cluster > 1 {
            let mut value = sys::CUlaunchAttributeValue { pad: [0; 64] };
            (value.clusterDim.x, value.clusterDim.y, value.clusterDim.z) = (geometry.cluster, 1, 1);
            attributes.push(attribute(CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, value));
        }
        let config = sys::CUlaunchConfig {
            gridDimX: self.grid[0],
            gridDimY: self.grid[1],
            gridDimZ: self.grid[2],
            blockDimX: geometry.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: geometry.shared_bytes,
            hStream: stream.bind()?,
            attrs: attributes.as_mut_ptr(),
            numAttrs: attributes.len() as u32,
        };
        let mut arguments = [std::ptr::from_ref(&*self.parameters).cast::<c_void>().cast_mut()];
        // SAFETY: the driver copies the parameters, whose size `new` checked. Their tensors have passed the op's shape
        // checks, and outlive the launch: a program owns its ops, and memory is freed in stream order.
        let status = unsafe {
            driver::cuLaunchKernelEx(&config, self.kernel.function, arguments.as_mut_ptr(), std::ptr::null_mut())
        };
        status.with_context(|| format!("cannot launch {}", self.kernel.name))
    }
}
