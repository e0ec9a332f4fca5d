//! cuBLASLt's time for a bf16 GEMM with a bias. cudarc's safe `Matmul` plans on every call, so this plans for
//! itself.

use std::ffi::c_void;
use std::ptr::from_ref;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result};
use cudarc::cublaslt::result::{self, CublasError};
use cudarc::cublaslt::sys::{self, cublasLtMatmulDescAttributes_t as Attribute, cudaDataType_t as DataType};
use cudarc::cublaslt::{CudaBlasLT, MatmulShared};
use cudarc::driver::sys::{CUevent_flags, CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{CudaContext, CudaGraph, CudaSlice, CudaStream, DevicePtr};
use half::bf16;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rand_distr::StandardNormal;

use crate::sampling::{MEASUREMENT_TIME, Rotation, SAMPLES, WARM_UP_TIME, settled_median};

/// What NVIDIA recommends for Hopper.
const WORKSPACE_BYTES: usize = 32 << 20;
/// Prime, so that no two rows line up when the samples are repeated.
const DISTINCT_SAMPLES: usize = 262_139;

pub fn is_present() -> bool {
    // SAFETY: this only loads NVIDIA's library, whose initialisers ask nothing of the caller.
    unsafe { sys::is_culib_present() }
}

#[derive(Clone, Copy)]
pub struct Gemm {
    pub rows: usize,
    pub outputs: usize,
    pub inputs: usize,
}

impl Gemm {
    /// The median seconds of a launch, replayed in a graph as ours are. The library must be present.
    pub fn seconds(self) -> Result<f64> {
        let context = CudaContext::new(0)?;
        // SAFETY: the buffers below are used on one stream only. Tracking them would break the capture.
        unsafe { context.disable_event_tracking() };
        let stream = context.new_stream()?;
        let Self { rows, outputs, inputs } = self;
        let weight = random(&stream, outputs * inputs, (inputs as f32).sqrt().recip())?;
        let operands = [weight, random(&stream, rows * inputs, 1.0)?, stream.alloc_zeros(rows * outputs)?];
        let Rotation { copies, launches } = Rotation::cold(operands.iter().map(CudaSlice::num_bytes).sum());
        let copy = |_| Ok([operands[0].try_clone()?, operands[1].try_clone()?, operands[2].try_clone()?]);
        let copies = (0..copies).map(copy).collect::<Result<Vec<_>>>()?;
        let plan = Plan::new(&stream, self)?;
        let launch_all = || copies.iter().cycle().take(launches).try_for_each(|operands| plan.launch(operands));

        // The first launch loads the kernel, which a capture does not allow.
        launch_all()?;
        stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
        let launched = launch_all();
        let graph = stream.end_capture(CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH);
        launched?;
        Ok(replay_seconds(&stream, &graph?.context("the capture is empty")?)? / launches as f64)
    }
}

fn random(stream: &Arc<CudaStream>, len: usize, deviation: f32) -> Result<CudaSlice<bf16>> {
    let mut random = ChaCha8Rng::seed_from_u64(len as u64);
    let sample = |_| bf16::from_f32(deviation * random.sample::<f32, _>(StandardNormal));
    let samples = (0..DISTINCT_SAMPLES).map(sample).collect::<Vec<_>>().repeat(len.div_ceil(DISTINCT_SAMPLES));
    let buffer = stream.clone_htod(&samples[..len])?;
    stream.synchronize()?;
    Ok(buffer)
}

/// Keeps the card busy for as long as our kernels do, because its clocks fall under load.
fn replay_seconds(stream: &CudaStream, graph: &CudaGraph) -> Result<f64> {
    let time = |runs: u32| -> Result<f64> {
        let start = stream.record_event(Some(CUevent_flags::CU_EVENT_DEFAULT))?;
        (0..runs).try_for_each(|_| graph.launch())?;
        let end = stream.record_event(Some(CUevent_flags::CU_EVENT_DEFAULT))?;
        Ok(f64::from(start.elapsed_ms(&end)?) / 1e3 / f64::from(runs))
    };
    let (began, mut estimate) = (Instant::now(), time(1)?);
    while began.elapsed() < WARM_UP_TIME {
        estimate = time(1)?;
    }
    let runs = (MEASUREMENT_TIME.as_secs_f64() / SAMPLES as f64 / estimate).ceil() as u32;
    settled_median((0..SAMPLES).map(|_| time(runs)).collect::<Result<_>>()?).context("there are no samples")
}

fn address<T>(buffer: &CudaSlice<T>) -> *mut c_void {
    buffer.device_ptr(buffer.stream()).0 as *mut c_void
}

/// One of the library's descriptors, and the function that destroys it.
struct Owned<T>(*mut T, unsafe fn(*mut T) -> Result<(), CublasError>);

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: the descriptor came from the library, and this is its only owner.
        let _ = unsafe { self.1(self.0) };
    }
}

/// The library is column-major, so it computes the output's transpose: the weight times the input's transpose.
struct Plan {
    library: CudaBlasLT,
    operation: Owned<sys::cublasLtMatmulDescOpaque_t>,
    /// Of the weight, the input and the output.
    layouts: [Owned<sys::cublasLtMatrixLayoutOpaque_t>; 3],
    algorithm: sys::cublasLtMatmulAlgo_t,
    workspace: CudaSlice<u8>,
    /// `operation` holds its address.
    _bias: CudaSlice<bf16>,
}

impl Plan {
    fn new(stream: &Arc<CudaStream>, Gemm { rows, outputs, inputs }: Gemm) -> Result<Self> {
        const TRANSPOSED: i32 = 1;
        let (library, bias) = (CudaBlasLT::new(stream.clone())?, random(stream, outputs, 1.0)?);
        let layout = |height: usize, width: usize| {
            result::create_matrix_layout(DataType::CUDA_R_16BF, height as u64, width as u64, height as i64)
                .map(|layout| Owned(layout, result::destroy_matrix_layout))
        };
        let layouts = [layout(inputs, outputs)?, layout(inputs, rows)?, layout(outputs, rows)?];
        let operation = result::create_matmul_desc(sys::cublasComputeType_t::CUBLAS_COMPUTE_32F, DataType::CUDA_R_32F)?;
        let operation = Owned(operation, result::destroy_matmul_desc);
        let preference = Owned(result::create_matmul_pref()?, result::destroy_matmul_pref);
        let set = |attribute, value: &[u8]| {
            // SAFETY: the descriptor is alive, and the library reads only the bytes of `value`.
            unsafe { result::set_matmul_desc_attribute(operation.0, attribute, value.as_ptr().cast(), value.len()) }
        };
        let epilogue = sys::cublasLtEpilogue_t::CUBLASLT_EPILOGUE_BIAS as u32;
        set(Attribute::CUBLASLT_MATMUL_DESC_TRANSA, &TRANSPOSED.to_ne_bytes())?;
        set(Attribute::CUBLASLT_MATMUL_DESC_EPILOGUE, &epilogue.to_ne_bytes())?;
        set(Attribute::CUBLASLT_MATMUL_DESC_BIAS_POINTER, &address(&bias).addr().to_ne_bytes())?;
        let [weight, input, output] = layouts.each_ref().map(|layout| layout.0);
        // SAFETY: every descriptor is alive, and the limit is the 64-bit count that its attribute takes.
        let choice = unsafe {
            let limit = sys::cublasLtMatmulPreferenceAttributes_t::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES;
            result::set_matmul_pref_attribute(
                preference.0,
                limit,
                from_ref(&WORKSPACE_BYTES).cast(),
                size_of::<usize>(),
            )?;
            result::get_matmul_algo_heuristic(
                *library.handle(),
                operation.0,
                weight,
                input,
                output,
                output,
                preference.0,
            )?
        };
        let workspace = stream.alloc_zeros(WORKSPACE_BYTES)?;
        Ok(Self { library, operation, layouts, algorithm: choice.algo, workspace, _bias: bias })
    }

    fn launch(&self, operands: &[CudaSlice<bf16>; 3]) -> Result<(), CublasError> {
        let [weight, input, output] = operands.each_ref().map(address);
        let [weight_layout, input_layout, output_layout] = self.layouts.each_ref().map(|layout| layout.0);
        // SAFETY: `Gemm::seconds` sizes the operands as the layouts say, and frees them in the order of this stream.
        unsafe {
            result::matmul(
                *self.library.handle(),
                self.operation.0,
                from_ref(&1f32).cast(),
                from_ref(&0f32).cast(),
                weight,
                weight_layout,
                input,
                input_layout,
                output,
                output_layout,
                output,
                output_layout,
                &self.algorithm,
                address(&self.workspace),
                WORKSPACE_BYTES,
                self.library.stream().cu_stream().cast(),
            )
        }
    }
}
