//! The driver API. Work runs when it is queued, but a kernel's fault shows only in later calls, and in all of them.
//!
//! Each function trusts its pointers as the driver does. Handles are pointers to the types here.

#![allow(non_snake_case)]

use std::collections::HashMap;
use std::ffi::{CStr, CString, c_char, c_void};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{LazyLock, Mutex, OnceLock};

use anyhow::{Context, Result, bail, ensure};

use crate::kernel::Kernel;
use crate::launch::{DEFAULT_SHARED_BYTES, Function, History, Launch};
use crate::settings::SETTINGS;
use crate::shared::RESERVED_BYTES;
use crate::tensor_map::TensorMap;
use crate::{fatbin, global, ptx};

const INVALID_VALUE: u32 = 1;
const OUT_OF_MEMORY: u32 = 2;
const NO_DEVICE: u32 = 100;
const INVALID_DEVICE: u32 = 101;
const LAUNCH_FAILED: u32 = 719;

/// The first kernel fault of the process.
static FAULT: OnceLock<CString> = OnceLock::new();

/// An error that a correct program may meet. It is not printed.
#[derive(Debug)]
struct Expected(u32);

impl std::fmt::Display for Expected {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "error {}", self.0)
    }
}

fn status(name: &str, call: impl FnOnce() -> Result<()>) -> u32 {
    if FAULT.get().is_some() {
        return LAUNCH_FAILED;
    }
    let Err(error) = call() else { return 0 };
    error.downcast_ref().map(|Expected(code)| *code).unwrap_or_else(|| {
        eprintln!("emulator: {name} refuses: {error:#}");
        INVALID_VALUE
    })
}

/// Exports functions whose bodies may fail with `?`.
macro_rules! api {
    ($(fn $name:ident($($argument:tt: $type:ty),*) $body:block)+) => {$(
        #[unsafe(no_mangle)]
        #[allow(unused_unsafe, clippy::too_many_arguments)]
        unsafe extern "C" fn $name($($argument: $type),*) -> u32 {
            // SAFETY: the caller keeps the contract of the driver's function of this name.
            status(stringify!($name), || unsafe {
                $body;
                Ok(())
            })
        }
    )+};
}

fn needs_driver(version: i32) -> Result<()> {
    ensure!(
        SETTINGS.driver >= version,
        "this came with driver version {version}, and the driver is {}",
        SETTINGS.driver
    );
    Ok(())
}

type Graph = Vec<Launch>;

#[derive(Default)]
struct Stream {
    history: History,
    capture: Option<Graph>,
}

impl Stream {
    /// For all that is not a launch.
    fn drain(&mut self) -> Result<()> {
        ensure!(self.capture.is_none(), "only launches are implemented while a stream is captured");
        self.history.drain();
        Ok(())
    }

    fn run(&mut self, launch: &Launch) {
        if let Some(Err(error)) = FAULT.get().is_none().then(|| launch.run(&mut self.history)) {
            let message = format!("emulator: {}: {error:#}", launch.function.kernel.name);
            eprintln!("{message}");
            FAULT.get_or_init(|| CString::new(message).unwrap_or_default());
        }
    }
}

/// Kept for the life of the process, since every test loads the same ones.
struct Module {
    ptx: ptx::Module,
    /// The address and the size of each variable.
    globals: HashMap<String, (u64, usize)>,
    kernels: Mutex<HashMap<String, &'static Kernel>>,
}

static MODULES: LazyLock<Mutex<HashMap<Vec<u8>, &'static Module>>> = LazyLock::new(Mutex::default);

/// `make` runs only if the map has nothing for the key.
fn cached<Key: Eq + std::hash::Hash, T>(
    map: &Mutex<HashMap<Key, &'static T>>,
    key: Key,
    make: impl FnOnce() -> Result<T>,
) -> Result<&'static T> {
    let mut map = map.lock().unwrap();
    if let Some(known) = map.get(&key) {
        return Ok(known);
    }
    Ok(map.entry(key).or_insert(Box::leak(Box::new(make()?))))
}

impl Module {
    fn new(fatbin: &[u8]) -> Result<Self> {
        let (ptx, mut globals) = (ptx::Module::parse(&fatbin::ptx(fatbin)?)?, HashMap::new());
        for ptx::Variable { name, bytes, initial, .. } in ptx.variables.iter().filter(|array| array.space == "global") {
            let address = global::allocate(*bytes).context(Expected(OUT_OF_MEMORY))?;
            // SAFETY: `pointer` has checked these bytes.
            unsafe { global::pointer(address, initial.len())?.copy_from(initial.as_ptr(), initial.len()) };
            globals.insert(name.clone(), (address, *bytes));
        }
        Ok(Self { ptx, globals, kernels: Mutex::default() })
    }
}

#[repr(C)]
struct LaunchAttribute {
    id: u32,
    padding: u32,
    value: [u32; 16],
}

#[repr(C)]
struct LaunchConfig {
    grid: [u32; 3],
    block: [u32; 3],
    shared_bytes: u32,
    stream: *mut Stream,
    attributes: *const LaunchAttribute,
    attribute_count: u32,
}

fn handle<T>(value: T) -> *mut T {
    Box::into_raw(Box::new(value))
}

unsafe extern "C" {
    fn malloc(bytes: usize) -> *mut c_void;
    fn free(memory: *mut c_void);
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorString(code: u32, text: &mut *const c_char) -> u32 {
    let known = match code {
        OUT_OF_MEMORY => c"out of memory",
        NO_DEVICE => c"no CUDA-capable device is detected",
        INVALID_DEVICE => c"invalid device ordinal",
        _ => c"invalid argument",
    };
    *text = FAULT.get().map_or(known.as_ptr(), |fault| fault.as_ptr());
    0
}

api! {
    fn cuInit(_: u32) {
        let is_visible = std::env::var("CUDA_VISIBLE_DEVICES").map_or(true, |list| list.starts_with('0'));
        is_visible.then_some(()).context(Expected(NO_DEVICE))?;
    }
    fn cuDriverGetVersion(version: *mut i32) { *version = SETTINGS.driver }
    fn cuDeviceGet(device: *mut i32, ordinal: i32) {
        *device = Some(ordinal).filter(|&ordinal| ordinal == 0).context(Expected(INVALID_DEVICE))?;
    }
    fn cuDeviceGetName(name: *mut u8, capacity: i32, _: i32) {
        let text = format!("Emulated {}{}\0", SETTINGS.card.name, SETTINGS.patch_label);
        name.copy_from(text.as_ptr(), text.len().min(capacity as usize));
    }
    fn cuDeviceGetAttribute(value: *mut i32, attribute: u32, _: i32) {
        const CLOCK_RATE: u32 = 13;
        const MULTIPROCESSOR_COUNT: u32 = 16;
        const MEMORY_CLOCK_RATE: u32 = 36;
        const COMPUTE_CAPABILITY_MAJOR: u32 = 75;
        const COMPUTE_CAPABILITY_MINOR: u32 = 76;
        const MEMORY_POOLS_SUPPORTED: u32 = 115;
        *value = match attribute {
            CLOCK_RATE | MEMORY_CLOCK_RATE => 0,
            MULTIPROCESSOR_COUNT => SETTINGS.card.multiprocessors,
            COMPUTE_CAPABILITY_MAJOR => SETTINGS.card.architecture as i32 / 10,
            COMPUTE_CAPABILITY_MINOR => SETTINGS.card.architecture as i32 % 10,
            MEMORY_POOLS_SUPPORTED => 1,
            _ => bail!("the attribute {attribute} is not implemented"),
        };
    }
    fn cuDevicePrimaryCtxRetain(context: *mut usize, _: i32) { *context = 1 }
    fn cuDevicePrimaryCtxRelease_v2(_: i32) {}
    fn cuCtxSetCurrent(_: usize) {}

    fn cuStreamCreate(stream: *mut *mut Stream, _: u32) { *stream = handle(Stream::default()) }
    fn cuStreamDestroy_v2(stream: *mut Stream) { drop(Box::from_raw(stream)) }
    fn cuStreamSynchronize(stream: &mut Stream) { stream.drain()? }

    // An event counts warp instructions as nanoseconds. That lets timing code run, and says nothing of a card's speed.
    fn cuEventCreate(event: *mut *mut u64, _: u32) { *event = handle(0) }
    fn cuEventDestroy_v2(event: *mut u64) { drop(Box::from_raw(event)) }
    fn cuEventRecord(event: &mut u64, stream: &mut Stream) {
        stream.drain()?;
        *event = stream.history.instructions;
    }
    fn cuEventSynchronize(_: &u64) {}
    fn cuEventElapsedTime(milliseconds: *mut f32, start: &u64, end: &u64) { *milliseconds = (end - start) as f32 / 1e6 }

    fn cuMemGetInfo_v2(free: *mut usize, total: *mut usize) {
        (*free, *total) = (global::free_bytes(), SETTINGS.card.memory_bytes);
    }
    fn cuMemAllocAsync(address: *mut u64, bytes: usize, stream: &mut Stream) {
        stream.drain()?;
        *address = global::allocate(bytes).context(Expected(OUT_OF_MEMORY))?;
    }
    fn cuMemFreeAsync(address: u64, stream: &mut Stream) {
        stream.drain()?;
        global::free(address)?;
    }
    fn cuMemHostAlloc(memory: *mut *mut c_void, bytes: usize, _: u32) { *memory = malloc(bytes) }
    fn cuMemFreeHost(memory: *mut c_void) { free(memory) }
    fn cuMemsetD8Async(address: u64, value: u8, bytes: usize, stream: &mut Stream) {
        stream.drain()?;
        global::fill(address, value, bytes)?;
    }
    fn cuMemcpyHtoDAsync_v2(target: u64, source: *const u8, bytes: usize, stream: &mut Stream) {
        stream.drain()?;
        global::pointer(target, bytes)?.copy_from(source, bytes);
    }
    fn cuMemcpyDtoHAsync_v2(target: *mut u8, source: u64, bytes: usize, stream: &mut Stream) {
        stream.drain()?;
        target.copy_from(global::pointer(source, bytes)?, bytes);
    }
    fn cuMemcpyDtoDAsync_v2(target: u64, source: u64, bytes: usize, stream: &mut Stream) {
        stream.drain()?;
        ensure!(source.abs_diff(target) >= bytes as u64, "the source and the target overlap");
        let (target, source) = (global::pointer(target, bytes)?, global::pointer(source, bytes)?);
        target.copy_from(source, if SETTINGS.skips_kernels { 0 } else { bytes });
        stream.history.instructions += bytes as u64 / 512;
    }

    fn cuModuleLoadData(module: *mut &'static Module, image: *const u8) {
        let length = fatbin::length(std::slice::from_raw_parts(image, fatbin::HEADER_BYTES))?;
        let fatbin = std::slice::from_raw_parts(image, length);
        *module = cached(&MODULES, fatbin.to_vec(), || Module::new(fatbin))?;
    }
    fn cuModuleUnload(_: &Module) {}
    fn cuModuleGetGlobal_v2(address: *mut u64, bytes: *mut usize, module: &Module, name: *const c_char) {
        let name = CStr::from_ptr(name).to_str()?;
        (*address, *bytes) = *module.globals.get(name).with_context(|| format!("the module has no {name}"))?;
    }
    fn cuModuleGetFunction(function: *mut *mut Function, module: &Module, name: *const c_char) {
        let name = CStr::from_ptr(name).to_str()?;
        let kernel = cached(&module.kernels, name.into(), || Kernel::new(&module.ptx, name, &module.globals)).context(name)?;
        let max_dynamic_shared = (DEFAULT_SHARED_BYTES + RESERVED_BYTES - kernel.layout.static_end).into();
        *function = handle(Function { kernel, max_dynamic_shared, is_logged: false.into() });
    }
    fn cuFuncSetAttribute(function: &Function, attribute: u32, value: i32) {
        const MAX_DYNAMIC_SHARED_SIZE_BYTES: u32 = 8;
        ensure!(attribute == MAX_DYNAMIC_SHARED_SIZE_BYTES, "the attribute {attribute} is not implemented");
        let (bytes, most) = (function.kernel.layout.dynamic_start - RESERVED_BYTES + value as usize, SETTINGS.card.shared_bytes);
        ensure!(bytes <= most, "{} needs {bytes} bytes of shared memory, and the card has {most}", function.kernel.name);
        function.max_dynamic_shared.store(value as usize, Relaxed);
    }

    // Only the commit that the emulator is held against calls these. See docs/emulator.md.
    fn cuCtxGetCurrent(context: *mut usize) { *context = 1 }
    fn cuCtxSynchronize() {}
    fn cuGetErrorName(_: u32, name: *mut *const c_char) { *name = c"CUDA_ERROR".as_ptr() }
    fn cuFuncGetParamInfo(function: &Function, _: usize, offset: *mut usize, bytes: *mut usize) {
        (*offset, *bytes) = (0, function.kernel.layout.parameter_bytes);
    }

    fn cuLaunchKernelEx(config: &LaunchConfig, function: &'static Function, arguments: &*const u8, _: usize) {
        const CLUSTER_DIMENSION: u32 = 4;
        const PROGRAMMATIC_STREAM_SERIALIZATION: u32 = 6;
        const PREFERRED_SHARED_MEMORY_CARVEOUT: u32 = 14;
        let &LaunchConfig { grid, block, shared_bytes, stream, .. } = config;
        let parameters = std::slice::from_raw_parts(*arguments, function.kernel.layout.parameter_bytes).to_vec();
        let shared_bytes = shared_bytes as usize;
        let mut launch = Launch { function, grid, block, cluster: [1; 3], shared_bytes, pdl: false, parameters };
        for LaunchAttribute { id, value, .. } in (0..config.attribute_count as usize).map(|index| &*config.attributes.add(index)) {
            match *id {
                CLUSTER_DIMENSION => launch.cluster = [value[0], value[1], value[2]],
                PROGRAMMATIC_STREAM_SERIALIZATION => launch.pdl = value[0] != 0,
                PREFERRED_SHARED_MEMORY_CARVEOUT if value[0] <= 100 => needs_driver(12050).context("a carve-out")?,
                _ => bail!("the launch attribute {id} is not implemented for the value {}", value[0]),
            }
        }
        launch.check().context(function.kernel.name.clone())?;
        match &mut (*stream).capture {
            Some(_) if launch.pdl && let Err(error) = needs_driver(12030) => return Err(error.context("PDL in a graph")),
            Some(graph) => graph.push(launch),
            None => (*stream).run(&launch),
        }
    }

    fn cuStreamBeginCapture_v2(stream: &mut Stream, _: u32) {
        stream.drain()?;
        stream.capture = Some(Graph::new());
    }
    fn cuStreamEndCapture(stream: &mut Stream, graph: *mut *mut Graph) {
        *graph = handle(stream.capture.take().context("the stream is not being captured")?);
    }
    fn cuGraphInstantiateWithFlags(executable: *mut *mut Graph, graph: &Graph, _: u64) { *executable = handle(graph.clone()) }
    fn cuGraphDestroy(graph: *mut Graph) { drop(Box::from_raw(graph)) }
    fn cuGraphExecDestroy(graph: *mut Graph) { drop(Box::from_raw(graph)) }
    fn cuGraphLaunch(graph: &Graph, stream: &mut Stream) {
        stream.drain()?;
        graph.iter().for_each(|launch| stream.run(launch));
        stream.drain()?;
    }

    fn cuTensorMapEncodeTiled(
        map: *mut TensorMap, kind: u32, rank: u32, address: u64, sizes: *const u64, strides: *const u64, boxes: *const u32,
        steps: *const u32, interleave: u32, swizzle: u32, _: u32, fill: u32
    ) {
        use std::slice::from_raw_parts as array;
        let rank = rank as usize;
        ensure!(SETTINGS.card.architecture >= 90, "TMA needs sm_90");
        ensure!(rank > 0 && map.addr().is_multiple_of(64), "a tensor map needs an axis, and 64-byte alignment");
        let is_plain = array(steps, rank).iter().all(|&step| step == 1) && interleave == 0 && fill == 0;
        ensure!(is_plain, "element strides, interleaving and a fill of NaN are not implemented");
        *map = TensorMap::new(kind, address, array(sizes, rank), array(strides, rank - 1), array(boxes, rank), swizzle)?;
    }
}
