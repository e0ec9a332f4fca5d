//! The calls into the CUDA driver, and the handles that need closing.
//!
//! Only the types come from cudarc. Its loader prefers `libcuda.so`, which on clusters is often the toolkit's stub, and
//! it calls functions that drivers before R570 lack.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::{Arc, LazyLock};
use std::time::Duration;
use std::{fmt, ptr};

use anyhow::{Context, Result, ensure};
use cudarc::driver::sys::{self, *};
use libloading::Library;

static LIBRARY: LazyLock<Option<Library>> = LazyLock::new(|| {
    // SAFETY: the driver's initialisers ask nothing of the program that loads it.
    unsafe { Library::new("libcuda.so.1") }.ok()
});

pub fn is_installed() -> bool {
    LIBRARY.is_some()
}

#[derive(Debug)]
pub struct DriverError(pub CUresult);

impl fmt::Display for DriverError {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        type Describe = unsafe extern "C" fn(CUresult, *mut *const c_char) -> CUresult;
        let mut text = ptr::null();
        // SAFETY: this is the function's type. It gives a static string, or leaves a null pointer.
        unsafe {
            if let Some(describe) = symbol::<Describe>("cuGetErrorString") {
                describe(self.0, &mut text);
            }
            let text = if text.is_null() { c"the driver failed" } else { CStr::from_ptr(text) };
            write!(out, "{} ({:?})", text.to_string_lossy(), self.0)
        }
    }
}

impl std::error::Error for DriverError {}

/// # Safety
/// `Function` must be the symbol's type.
unsafe fn symbol<Function: Copy>(name: &str) -> Option<Function> {
    // SAFETY: the caller vouches for the type, and the library is never unloaded.
    unsafe { LIBRARY.as_ref()?.get(name).ok().map(|function| *function) }
}

/// Each function has the contract of the driver's, and its type is checked against the one that cudarc has generated
/// from `cuda.h`, under the name after `like` if there is one.
macro_rules! bind {
    ($($name:ident($($argument:ident: $type:ty),*) $(like $generated:ident)?;)+) => {$(
        #[allow(non_snake_case, clippy::too_many_arguments)]
        pub unsafe fn $name($($argument: $type),*) -> Result<()> {
            type Function = unsafe extern "C" fn($($type),*) -> CUresult;
            const _: unsafe fn($($type),*) -> CUresult = bind!(first of $($generated)? $name);
            // SAFETY: the line above has checked the type.
            static FUNCTION: LazyLock<Option<Function>> = LazyLock::new(|| unsafe { symbol(stringify!($name)) });
            let function = FUNCTION.context(concat!("the NVIDIA driver has no ", stringify!($name)))?;
            // SAFETY: the caller keeps the function's contract.
            let status = unsafe { function($($argument),*) };
            ensure!(status == CUresult::CUDA_SUCCESS, DriverError(status));
            Ok(())
        }
    )+};
    (first of $first:ident $($rest:ident)?) => { sys::$first };
}

bind! {
    cuInit(flags: c_uint);
    cuDriverGetVersion(version: *mut c_int);
    cuDeviceGet(device: *mut CUdevice, ordinal: c_int);
    cuDeviceGetName(name: *mut c_char, capacity: c_int, device: CUdevice);
    cuDeviceGetAttribute(value: *mut c_int, attribute: CUdevice_attribute, device: CUdevice);
    cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: CUdevice);
    cuDevicePrimaryCtxRelease_v2(device: CUdevice);
    cuCtxSetCurrent(context: CUcontext);
    cuStreamCreate(stream: *mut CUstream, flags: c_uint);
    cuStreamDestroy_v2(stream: CUstream);
    cuStreamSynchronize(stream: CUstream);
    cuEventCreate(event: *mut CUevent, flags: c_uint);
    cuEventDestroy_v2(event: CUevent);
    cuEventRecord(event: CUevent, stream: CUstream);
    cuEventSynchronize(event: CUevent);
    cuEventElapsedTime(milliseconds: *mut f32, start: CUevent, end: CUevent) like cuEventElapsedTime_v2;
    cuMemGetInfo_v2(free: *mut usize, total: *mut usize);
    cuMemAlloc_v2(address: *mut CUdeviceptr, bytes: usize);
    cuMemFree_v2(address: CUdeviceptr);
    cuMemAllocAsync(address: *mut CUdeviceptr, bytes: usize, stream: CUstream);
    cuMemFreeAsync(address: CUdeviceptr, stream: CUstream);
    cuMemHostAlloc(memory: *mut *mut c_void, bytes: usize, flags: c_uint);
    cuMemFreeHost(memory: *mut c_void);
    cuMemsetD8Async(address: CUdeviceptr, value: u8, bytes: usize, stream: CUstream);
    cuMemcpyHtoDAsync_v2(target: CUdeviceptr, source: *const c_void, bytes: usize, stream: CUstream);
    cuMemcpyDtoHAsync_v2(target: *mut c_void, source: CUdeviceptr, bytes: usize, stream: CUstream);
    cuMemcpyDtoDAsync_v2(target: CUdeviceptr, source: CUdeviceptr, bytes: usize, stream: CUstream);
    cuModuleLoadData(module: *mut CUmodule, image: *const c_void);
    cuModuleUnload(module: CUmodule);
    cuModuleGetGlobal_v2(address: *mut CUdeviceptr, bytes: *mut usize, module: CUmodule, name: *const c_char);
    cuModuleGetFunction(function: *mut CUfunction, module: CUmodule, name: *const c_char);
    cuFuncSetAttribute(function: CUfunction, attribute: CUfunction_attribute, value: c_int);
    cuLaunchKernelEx(config: *const CUlaunchConfig, function: CUfunction, arguments: *mut *mut c_void, extra: *mut *mut c_void);
    cuStreamBeginCapture_v2(stream: CUstream, mode: CUstreamCaptureMode);
    cuStreamEndCapture(stream: CUstream, graph: *mut CUgraph);
    cuGraphInstantiateWithFlags(executable: *mut CUgraphExec, graph: CUgraph, flags: u64);
    cuGraphDestroy(graph: CUgraph);
    cuGraphExecDestroy(graph: CUgraphExec);
    cuGraphLaunch(graph: CUgraphExec, stream: CUstream);
    cuTensorMapEncodeTiled(
        map: *mut CUtensorMap, element: CUtensorMapDataType, rank: u32, address: *mut c_void, sizes: *const u64,
        strides: *const u64, boxes: *const u32, steps: *const u32, interleave: CUtensorMapInterleave,
        swizzle: CUtensorMapSwizzle, promotion: CUtensorMapL2promotion, fill: CUtensorMapFloatOOBfill
    );
}

/// The value that a call gives through a pointer.
pub fn output<T: Default>(call: impl FnOnce(&mut T) -> Result<()>) -> Result<T> {
    let mut value = T::default();
    call(&mut value).map(|()| value)
}

/// A stream in a GPU's primary context.
pub struct Stream {
    device: CUdevice,
    context: CUcontext,
    handle: CUstream,
    /// Some virtual GPUs cannot allocate in stream order.
    pub has_memory_pools: bool,
}

// SAFETY: the driver's handles may be used on any thread, and `bind` makes the context current there.
unsafe impl Send for Stream {}
// SAFETY: the driver's functions are thread-safe.
unsafe impl Sync for Stream {}

impl Stream {
    pub fn new(ordinal: usize) -> Result<Arc<Self>> {
        // SAFETY: each handle comes from the call before it.
        unsafe {
            let device = output(|device| cuDeviceGet(device, ordinal as c_int))?;
            let pools = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED;
            let has_memory_pools = output(|value| cuDeviceGetAttribute(value, pools, device))? != 0;
            let context = output(|context| cuDevicePrimaryCtxRetain(context, device))?;
            cuCtxSetCurrent(context)?;
            let handle = output(|stream| cuStreamCreate(stream, CUstream_flags::CU_STREAM_NON_BLOCKING as c_uint))?;
            Ok(Arc::new(Self { device, context, handle, has_memory_pools }))
        }
    }

    /// Makes its context the calling thread's, and returns its handle.
    pub fn bind(&self) -> Result<CUstream> {
        // SAFETY: the context is retained for as long as `self` lives.
        unsafe { cuCtxSetCurrent(self.context) }.map(|()| self.handle)
    }

    pub fn synchronise(&self) -> Result<()> {
        // SAFETY: the handle is live.
        unsafe { cuStreamSynchronize(self.bind()?) }.context("the GPU failed")
    }

    pub fn free_bytes(&self) -> Result<usize> {
        self.bind()?;
        // SAFETY: the call writes two numbers.
        output(|free| unsafe { cuMemGetInfo_v2(free, &mut 0) })
    }

    /// An event that happens when the work queued so far is done.
    pub fn mark(self: &Arc<Self>) -> Result<Owned<CUevent>> {
        // SAFETY: the event is made here, and destroyed by its own function.
        unsafe {
            let event = Owned::new(self, |event| cuEventCreate(event, 0), cuEventDestroy_v2)?;
            cuEventRecord(event.handle, self.handle).map(|()| event)
        }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: everything that uses the stream or its context holds a reference to `self`.
        unsafe {
            let _ = self.bind().and_then(|stream| cuStreamDestroy_v2(stream));
            let _ = cuDevicePrimaryCtxRelease_v2(self.device);
        }
    }
}

/// A handle that is closed when it is dropped. It keeps its context alive.
pub struct Owned<Handle: Copy> {
    pub handle: Handle,
    close: unsafe fn(Handle) -> Result<()>,
    stream: Arc<Stream>,
}

impl<Handle: Copy + Default> Owned<Handle> {
    /// # Safety
    /// `close` must be right for the handle that `open` gives.
    pub unsafe fn new(
        stream: &Arc<Stream>,
        open: impl FnOnce(&mut Handle) -> Result<()>,
        close: unsafe fn(Handle) -> Result<()>,
    ) -> Result<Self> {
        stream.bind()?;
        Ok(Self { handle: output(open)?, close, stream: stream.clone() })
    }
}

impl<Handle: Copy> Drop for Owned<Handle> {
    fn drop(&mut self) {
        // SAFETY: the contract of `new`. After a failure here there is no one left to tell.
        let _ = self.stream.bind().and_then(|_| unsafe { (self.close)(self.handle) });
    }
}

impl Owned<CUevent> {
    /// Waits for this event, which is the later of the two on their stream.
    pub fn since(&self, start: &Self) -> Result<Duration> {
        // SAFETY: both events are live, and have been recorded.
        let milliseconds = unsafe {
            cuEventSynchronize(self.handle)?;
            output(|time| cuEventElapsedTime(time, start.handle, self.handle))?
        };
        Ok(Duration::from_secs_f64(f64::from(milliseconds.max(0.0)) / 1e3))
    }
}
