//! Every kernel at the models' shapes: checked against the CPU, then timed on random data with a cold L2 cache.
//!
//! `cargo bench --bench kernels -- FILTER` uses the GPU if one opens, and otherwise the CPU on the small shapes.

mod benchmark;
mod cublaslt;
mod sampling;
mod suite;

use std::process::ExitCode;

use anyhow::Result;
use criterion::Criterion;
use specflow::backend::{Device, Quantization};

use benchmark::Benchmark;
use cublaslt::Gemm;
use sampling::{MEASUREMENT_TIME, SAMPLES, WARM_UP_TIME};
use suite::Suite;

/// The largest case that the CPU is timed on.
const CPU_FLOPS: usize = 20_000_000_000;
const CPU_BYTES: usize = 120_000_000;

/// Bytes read and written in a second.
fn copy_rate(device: &Device, bytes: usize) -> Result<f64> {
    const RUNS: u64 = 10;
    device.time_copy(bytes, 1)?;
    Ok(2.0 * bytes as f64 * RUNS as f64 / device.time_copy(bytes, RUNS)?.as_secs_f64())
}

struct Timing<'a> {
    benchmark: &'a Benchmark,
    seconds: f64,
    peer_seconds: Option<f64>,
}

fn print_table(device: &Device, copy_rate: f64, timings: &[Timing]) {
    println!("\n{}: copies at {:.0} GB/s\n", device.name(), copy_rate / 1e9);
    println!("| {:<40} | {:>10} | {:>8} | {:>7} | {:>7} | cuBLASLt us |", "kernel", "us", "TFLOP/s", "GB/s", "of copy");
    println!("|{:-<42}|{:->12}|{:->10}|{:->9}|{:->9}|{:->13}|", "", ":", ":", ":", ":", ":");
    for Timing { benchmark: Benchmark { name, flops, bytes, .. }, seconds, peer_seconds } in timings {
        let (micros, teraflops, rate) = (seconds * 1e6, *flops as f64 / seconds / 1e12, *bytes as f64 / seconds);
        let (gigabytes, percent) = (rate / 1e9, 100.0 * rate / copy_rate);
        let peer = peer_seconds.map(|seconds| format!("{:.1}", seconds * 1e6)).unwrap_or_default();
        println!(
            "| {name:<40} | {micros:>10.1} | {teraflops:>8.3} | {gigabytes:>7.1} | {percent:>6.0}% | {peer:>11} |"
        );
    }
}

fn main() -> Result<ExitCode> {
    let device = Device::cuda().unwrap_or_else(|error| {
        eprintln!("timing the CPU: {error:#}");
        Device::cpu()
    });
    let on_gpu = device.kind() == "cuda";
    let has_peer = on_gpu && cublaslt::is_present();
    if on_gpu && !has_peer {
        eprintln!("libcublasLt is not on the library path, so its column stays empty");
    }
    let suite = Suite { activation: device.activation_type().bytes() };
    let families = [
        suite.spectral(if on_gpu { 256 } else { 16 }),
        suite.linears(Quantization::None),
        device.with_quantization(Quantization::Fp8).map_or_else(|_| Vec::new(), |_| suite.linears(Quantization::Fp8)),
        suite.attentions(),
        device.with_quantization(Quantization::Fp8Attention).map_or_else(|_| Vec::new(), |_| suite.head_codes()),
        suite.vae(),
        suite.rowwise(),
    ];
    let fits = |benchmark: &&Benchmark| on_gpu || benchmark.flops <= CPU_FLOPS && benchmark.bytes <= CPU_BYTES;
    let mut criterion = Criterion::default()
        .sample_size(SAMPLES)
        .warm_up_time(WARM_UP_TIME)
        .measurement_time(MEASUREMENT_TIME)
        .nresamples(2000)
        .configure_from_args();

    let (mut timings, mut failures) = (Vec::new(), Vec::new());
    for benchmark in families.iter().flatten().filter(fits) {
        match benchmark.measure(&mut criterion, &device) {
            Ok(Some(seconds)) => {
                let peer = benchmark.peer.filter(|_| has_peer).map(Gemm::seconds).transpose();
                let peer_seconds = peer.unwrap_or_else(|error| {
                    failures.push(format!("cuBLASLt failed on {}: {error:#}", benchmark.name));
                    None
                });
                timings.push(Timing { benchmark, seconds, peer_seconds });
            }
            Ok(None) => {}
            Err(error) => failures.push(format!("{} failed: {error:#}", benchmark.name)),
        }
    }
    if !timings.is_empty() {
        print_table(&device, copy_rate(&device, if on_gpu { 1 << 30 } else { 1 << 28 })?, &timings);
    }
    failures.iter().for_each(|failure| eprintln!("{failure}"));
    Ok(if failures.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
