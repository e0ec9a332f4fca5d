//! The embedded fatbins, and the kernels that have been loaded from them.

use std::cell::RefCell;
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Context, Result};
use bytemuck::{Pod, Zeroable};
use cudarc::driver::sys::{self, CUfunction_attribute};
use cudarc::driver::{CudaFunction, CudaModule, CudaStream};
use cudarc::nvrtc::Ptx;
use serde::Serialize;

/// One file of `kernels/`.
#[derive(Serialize)]
pub struct Module {
    pub name: &'static str,
    pub targets: &'static str,
    #[serde(skip)]
    fatbin: &'static [u8],
}

pub static MODULES: &[Module] = include!(concat!(env!("OUT_DIR"), "/modules.rs"));
pub const NVCC_VERSION: Option<&str> = option_env!("SPECFLOW_NVCC_VERSION");

/// As in `kernels/kernel.cuh`. Each kernel exports its own.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct Geometry {
    pub threads: u32,
    pub tile_rows: u32,
    pub tile_cols: u32,
    pub shared_bytes: u32,
    pub cluster: u32,
    pub store_cols: u32,
    pub weight_rows: u32,
}

pub(super) struct Kernel {
    pub name: String,
    pub function: CudaFunction,
    pub geometry: Geometry,
    /// The size of its one parameter, according to the driver.
    pub parameter_bytes: usize,
}

impl Kernel {
    pub fn row_tiles(&self, rows: usize) -> usize {
        rows.div_ceil(self.geometry.tile_rows as usize)
    }

    pub fn col_tiles(&self, cols: usize) -> usize {
        cols.div_ceil(self.geometry.tile_cols as usize)
    }
}

/// Loads a module when one of its kernels is first asked for.
pub(super) struct Library {
    stream: Arc<CudaStream>,
    modules: RefCell<HashMap<&'static str, Arc<CudaModule>>>,
    kernels: RefCell<HashMap<String, Rc<Kernel>>>,
}

impl Library {
    pub fn new(stream: &Arc<CudaStream>) -> Self {
        Self { stream: stream.clone(), modules: RefCell::default(), kernels: RefCell::default() }
    }

    pub fn kernel(&self, module: &str, name: &str) -> Result<Rc<Kernel>> {
        if let Some(kernel) = self.kernels.borrow().get(name) {
            return Ok(kernel.clone());
        }
        let kernel = Rc::new(self.load(module, name).with_context(|| format!("cannot load the kernel {name}"))?);
        self.kernels.borrow_mut().insert(name.into(), kernel.clone());
        Ok(kernel)
    }

    fn load(&self, module: &str, name: &str) -> Result<Kernel> {
        let embedded = MODULES.iter().find(|embedded| embedded.name == module).context("it is not in this build")?;
        let module = match self.modules.borrow_mut().entry(embedded.name) {
            Entry::Occupied(loaded) => loaded.get().clone(),
            Entry::Vacant(slot) => {
                slot.insert(self.stream.context().load_module(Ptx::from_binary(embedded.fatbin.to_vec()))?).clone()
            }
        };
        let function = module.load_function(name)?;
        let bytes = self.stream.clone_dtoh(&module.get_global(&format!("{name}_geometry"), &self.stream)?)?;
        self.stream.synchronize()?;
        let geometry: Geometry =
            bytemuck::try_pod_read_unaligned(&bytes).ok().context("its geometry has another size")?;
        function.set_attribute(
            CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
            geometry.shared_bytes as i32,
        )?;
        let (mut offset, mut parameter_bytes) = (0, 0);
        // SAFETY: the function is loaded, and the call writes two sizes.
        unsafe { sys::cuFuncGetParamInfo(function.cu_function(), 0, &mut offset, &mut parameter_bytes) }.result()?;
        Ok(Kernel { name: name.into(), function, geometry, parameter_bytes })
    }
}
