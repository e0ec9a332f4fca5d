//! Compiles `kernels/*.cu` to fatbins that the binary embeds. Without nvcc the build is for the CPU alone.

use std::collections::BTreeSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::SystemTime;
use std::{env, fs, thread};

use anyhow::{Context, Result, ensure};

const OLDEST_TOOLKIT: [u32; 2] = [12, 4];
/// Machine code for these covers Ampere and Ada, Hopper, and both kinds of Blackwell.
const ARCHITECTURES: [&str; 4] = ["80", "90", "100", "120"];
const NVCC_FLAGS: [&str; 6] = ["-std=c++17", "-O3", "-lineinfo", "-fatbin", "-Xfatbin=-compress-all", "-Xptxas=-v"];

/// `NVCC` wins, and is not second-guessed. Set to nothing, it asks for a CPU build.
fn find_nvcc() -> Option<PathBuf> {
    if let Some(nvcc) = env::var_os("NVCC") {
        return (!nvcc.is_empty()).then(|| nvcc.into());
    }
    let homes =
        ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(env::var_os).map(|home| Path::new(&home).join("bin/nvcc"));
    let mut candidates = homes.chain(["nvcc".into(), "/usr/local/cuda/bin/nvcc".into()]);
    candidates.find(|nvcc| Command::new(nvcc).arg("--version").output().is_ok())
}

fn ask(nvcc: &Path, flag: &str) -> Result<String> {
    let output = Command::new(nvcc).arg(flag).output().with_context(|| format!("cannot run {}", nvcc.display()))?;
    Ok(String::from_utf8_lossy(&output.stdout).into())
}

fn version(nvcc: &Path) -> Result<String> {
    let banner = ask(nvcc, "--version")?;
    let version = banner.split_once(", V").and_then(|(_, rest)| rest.split_whitespace().next());
    let version = version.context("nvcc gave no version")?;
    let numbers: Vec<u32> = version.split('.').map(str::parse).collect::<Result<_, _>>()?;
    ensure!(
        numbers[..] >= OLDEST_TOOLKIT[..],
        "nvcc is {version}, and the kernels need 12.4; NVCC='' builds for the CPU"
    );
    Ok(version.into())
}

/// Those that the toolkit knows, and that `CUDAARCHS` lists if it is set, as for CMake: `80;90`.
fn architectures(nvcc: &Path) -> Result<Vec<&'static str>> {
    let (known, wanted) = (ask(nvcc, "--list-gpu-code")?, env::var("CUDAARCHS").unwrap_or(ARCHITECTURES.join(";")));
    let numbers: Vec<_> = wanted.split(|character: char| !character.is_ascii_digit()).collect();
    let is_known = |number: &&str| known.lines().any(|code| code == format!("sm_{number}"));
    Ok(ARCHITECTURES.into_iter().filter(|number| numbers.contains(number)).filter(is_known).collect())
}

fn modified(path: impl AsRef<Path>) -> Option<SystemTime> {
    fs::metadata(path).and_then(|metadata| metadata.modified()).ok()
}

fn files_in(folder: &str, extension: &str) -> Result<Vec<PathBuf>> {
    let mut paths = fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    paths.retain(|path| path.extension().is_some_and(|found| found == extension));
    paths.sort();
    Ok(paths)
}

/// The kernels in ptxas's report, but for those that it has compiled badly. It calls that mere information (C75xx) when
/// it serialises wgmma or ignores setmaxnreg, and such a kernel would be slower than the next variant.
fn usable_kernels(report: &str) -> [BTreeSet<&str>; 2] {
    let named_in = |marker: &str| -> BTreeSet<_> {
        report.lines().filter(|line| line.contains(marker)).filter_map(|line| line.split('\'').nth(1)).collect()
    };
    let (all, bad) = (named_in("Compiling entry function"), named_in("(C75"));
    // A report that names no kernel may be of any.
    let left_out = if bad.is_subset(&all) && bad.is_empty() != report.contains("(C75") { bad } else { all.clone() };
    [&all - &left_out, left_out]
}

/// The registers and spills of each kernel for Hopper in ptxas's report, as Rust.
fn resources(report: &str) -> String {
    let entry = |section: &str| {
        let number_before = |words| section.split_once(words)?.0.rsplit(' ').next()?.parse::<u32>().ok();
        let (kernel, _) = section.split_once("' for 'sm_90a'")?;
        let spilled = number_before(" bytes spill stores")? + number_before(" bytes spill loads")?;
        let registers = number_before(" registers")?;
        Some(format!("Resources {{ kernel: {kernel:?}, registers: {registers}, spilled_bytes: {spilled} }},"))
    };
    report.split("Compiling entry function '").filter_map(entry).collect()
}

/// Returns the module's entry in the embedded list. `shared` is when a header or this script last changed.
fn compile(
    nvcc: &Path,
    architectures: &[&str],
    source: &Path,
    out: &Path,
    shared: Option<SystemTime>,
) -> Result<String> {
    let name = source.file_stem().and_then(|stem| stem.to_str()).context("a kernel file has no name")?;
    let hopper_only = name.ends_with("_wgmma");
    // PTX is there for cards without machine code, for Nsight and for the emulator.
    let others = architectures.iter().filter(|&&number| number != "90").map(|number| format!("sm_{number},"));
    let portable = format!("-gencode=arch=compute_80,code=[{}compute_80]", others.collect::<String>());
    let hopper = architectures.contains(&"90").then(|| "-gencode=arch=compute_90a,code=[sm_90a,compute_90a]".into());
    let targets: Vec<String> = hopper.into_iter().chain((!hopper_only).then_some(portable)).collect();
    if targets.is_empty() {
        return Ok(String::new());
    }
    let (fatbin, report) = (out.join(name).with_extension("fatbin"), out.join(name).with_extension("log"));
    if modified(&fatbin) <= modified(source).max(shared) {
        let unchecked = fatbin.with_extension("partial");
        let output =
            Command::new(nvcc).args(NVCC_FLAGS).args(targets).arg(source).arg("-o").arg(&unchecked).output()?;
        let log = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "nvcc failed on {}:\n{log}", source.display());
        fs::write(&report, &*log)?;
        fs::rename(unchecked, &fatbin)?;
    }
    let report = fs::read_to_string(report)?;
    let [kernels, left_out] = usable_kernels(&report).map(Vec::from_iter);
    if !left_out.is_empty() {
        println!("cargo::warning=this nvcc compiles these kernels badly, so they are left out: {}", left_out.join(" "));
    }
    let lists = format!("kernels: &{kernels:?}, left_out: &{left_out:?}, resources: &[{}]", resources(&report));
    Ok(format!(
        "Module {{ name: {name:?}, hopper_only: {hopper_only}, {lists}, fatbin: include_bytes!({fatbin:?}) }},\n"
    ))
}

/// Changes whenever a kernel or a launcher does, so that no check or tuning outlives what it was of.
fn record_build(toolchain: &str, sources: &[PathBuf]) -> Result<()> {
    let mut hasher = DefaultHasher::new();
    (toolchain, NVCC_FLAGS).hash(&mut hasher);
    for path in sources.iter().chain(&files_in("src/backend/cuda", "rs")?) {
        fs::read(path)?.hash(&mut hasher);
    }
    println!("cargo::rustc-env=SPECFLOW_KERNEL_BUILD={:016x}", hasher.finish());
    Ok(())
}

/// For benchmark results. A build outside a checkout has none.
fn record_commit() {
    let described = Command::new("git").args(["--git-dir=.git", "describe", "--always", "--dirty"]).output();
    if let Some(output) = described.ok().filter(|output| output.status.success()) {
        println!("cargo::rustc-env=SPECFLOW_COMMIT={}", String::from_utf8_lossy(&output.stdout).trim());
        for path in [".git/logs/HEAD", "src"].into_iter().filter(|path| Path::new(path).exists()) {
            println!("cargo::rerun-if-changed={path}");
        }
    }
}

fn main() -> Result<()> {
    record_commit();
    for path in ["kernels", "models", "src/backend/cuda"] {
        println!("cargo::rerun-if-changed={path}");
    }
    for variable in ["NVCC", "CUDA_HOME", "CUDA_PATH", "CUDAARCHS"] {
        println!("cargo::rerun-if-env-changed={variable}");
    }
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let modules = if let Some(nvcc) = find_nvcc() {
        let (version, architectures) = (version(&nvcc)?, architectures(&nvcc)?);
        println!("cargo::rustc-env=SPECFLOW_NVCC_VERSION={version}");
        println!("cargo::rustc-env=SPECFLOW_ARCHITECTURES={}", architectures.join(" "));
        let toolchain = format!("{version}-{}", architectures.join("-"));
        let (sources, out) = (files_in("kernels", "cu")?, out.join(&toolchain));
        fs::create_dir_all(&out)?;
        let headers = [files_in("kernels", "cuh")?, files_in("kernels/ptx", "cuh")?].concat();
        record_build(&toolchain, &[&sources[..], &headers].concat())?;
        let shared = headers.iter().chain([&"build.rs".into()]).filter_map(modified).max();
        thread::scope(|scope| {
            let jobs: Vec<_> = sources
                .iter()
                .map(|source| scope.spawn(|| compile(&nvcc, &architectures, source, &out, shared)))
                .collect();
            jobs.into_iter().map(|job| job.join().expect("compiling does not panic")).collect::<Result<String>>()
        })?
    } else {
        println!("cargo::rerun-if-env-changed=PATH");
        println!(
            "cargo::warning=nvcc was not found, so this build runs on the CPU only. For a GPU, put nvcc on PATH or set NVCC."
        );
        String::new()
    };
    Ok(fs::write(out.join("modules.rs"), format!("&[\n{modules}]"))?)
}
