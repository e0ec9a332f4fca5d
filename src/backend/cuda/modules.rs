//! The embedded fatbins, and the kernels that have been loaded from them.

use std::cell::RefCell;
use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::ffi::CString;
use std::rc::Rc;
use std::sync::{Arc, LazyLock};

use anyhow::{Context, Result, ensure};
use bytemuck::{Pod, Zeroable};
use cudarc::driver::sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
use cudarc::driver::sys::{CUfunction, CUmodule};
use serde::Serialize;

use super::driver::{self, Owned, Stream};

/// One file of `kernels/`.
#[derive(Serialize)]
pub struct Module {
    pub name: &'static str,
    pub hopper_only: bool,
    pub kernels: &'static [&'static str],
    /// The kernels that this build's nvcc compiled badly.
    pub left_out: &'static [&'static str],
    /// Of each kernel's machine code for Hopper.
    pub resources: &'static [Resources],
    #[serde(skip)]
    fatbin: &'static [u8],
}

/// What ptxas reports of a kernel.
#[derive(Serialize)]
pub struct Resources {
    pub kernel: &'static str,
    pub registers: u32,
    /// Stored and loaded.
    pub spilled_bytes: u32,
}

pub static MODULES: &[Module] = include!(concat!(env!("OUT_DIR"), "/modules.rs"));
pub const NVCC_VERSION: Option<&str> = option_env!("SPECFLOW_NVCC_VERSION");
/// Those that the build has machine code for, such as `80 90`.
pub const ARCHITECTURES: Option<&str> = option_env!("SPECFLOW_ARCHITECTURES");

/// A kernel's module and its name, if the build has it.
pub(super) fn find(name: &str) -> Option<(&'static Module, &'static str)> {
    static BY_NAME: LazyLock<HashMap<&str, &Module>> = LazyLock::new(|| {
        MODULES.iter().flat_map(|module| module.kernels.iter().map(move |&name| (name, module))).collect()
    });
    BY_NAME.get_key_value(name).map(|(&name, &module)| (module, name))
}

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
    pub parameter_bytes: u32,
}

pub(super) struct Kernel {
    pub name: &'static str,
    pub module_name: &'static str,
    pub function: CUfunction,
    pub geometry: Geometry,
    _module: Rc<Owned<CUmodule>>,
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
    stream: Arc<Stream>,
    modules: RefCell<HashMap<&'static str, Rc<Owned<CUmodule>>>>,
    kernels: RefCell<BTreeMap<&'static str, Rc<Kernel>>>,
}

impl Library {
    pub fn new(stream: &Arc<Stream>) -> Self {
        Self { stream: stream.clone(), modules: RefCell::default(), kernels: RefCell::default() }
    }

    pub fn loaded(&self) -> Vec<&'static str> {
        self.kernels.borrow().keys().copied().collect()
    }

    pub fn kernel(&self, name: &'static str) -> Result<Rc<Kernel>> {
        if let Some(kernel) = self.kernels.borrow().get(name) {
            return Ok(kernel.clone());
        }
        let kernel = Rc::new(self.load(name).with_context(|| format!("cannot load the kernel {name}"))?);
        self.kernels.borrow_mut().insert(name, kernel.clone());
        Ok(kernel)
    }

    fn load(&self, name: &'static str) -> Result<Kernel> {
        let (embedded, _) = find(name).context("it is not in this build")?;
        let module = self.module(embedded)?;
        let (symbol, geometry_symbol) = (CString::new(name)?, CString::new(format!("{name}_geometry"))?);
        let (mut geometry, mut address, mut bytes, queue) = (Geometry::zeroed(), 0, 0, self.stream.bind()?);
        // SAFETY: the module is loaded, and the copy has the size of its target and ends before that is read.
        unsafe {
            let function =
                driver::output(|function| driver::cuModuleGetFunction(function, module.handle, symbol.as_ptr()))?;
            driver::cuModuleGetGlobal_v2(&mut address, &mut bytes, module.handle, geometry_symbol.as_ptr())?;
            ensure!(bytes == size_of::<Geometry>(), "its geometry has another size");
            driver::cuMemcpyDtoHAsync_v2((&raw mut geometry).cast(), address, bytes, queue)?;
            self.stream.synchronise()?;
            let shared_bytes = geometry.shared_bytes as i32;
            driver::cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes)?;
            Ok(Kernel { name, module_name: embedded.name, function, geometry, _module: module })
        }
    }

    fn module(&self, embedded: &Module) -> Result<Rc<Owned<CUmodule>>> {
        Ok(match self.modules.borrow_mut().entry(embedded.name) {
            Entry::Occupied(loaded) => loaded.get().clone(),
            Entry::Vacant(slot) => {
                // A copy is aligned as the driver needs, which the embedded bytes are not.
                let image: Vec<u64> = bytemuck::pod_collect_to_vec(embedded.fatbin);
                // SAFETY: the image is a whole fatbin, which the driver copies.
                let module = unsafe {
                    let load = |module: &mut _| driver::cuModuleLoadData(module, image.as_ptr().cast());
                    Owned::new(&self.stream, load, driver::cuModuleUnload)?
                };
                slot.insert(Rc::new(module)).clone()
            }
        })
    }
}
