//! The CUDA path under `tools/emulate`: deliberate faults, the self-check, the choice of kernels, drivers, and the
//! counts that must not grow.

#![cfg(target_os = "linux")]

use std::fs;
use std::process::{Command, Stdio};

use serde_json::{Map, Value, json};

use crate::sandbox::{Run, Sandbox, assert_in_order};
use crate::support::Tolerance;

/// A kernel, a pattern in its PTX, what replaces it, and part of what the emulator or the comparison must then say.
const FAULTS: [[&str; 4]; 18] = [
    ["linear_mma_64x64", r"cp\.async\.wait_group \d;", "", "a copy is still writing"],
    ["linear_mma_32x32", r"bar\.sync\s+0;", "", "shared memory that"],
    ["attention_joint_64", r"cp\.async\.commit_group;", "", "a copy is still writing"],
    ["argmax", r"bar\.sync\s+0;", "", "is unwritten"],
    ["linear_wgmma_128x1_plain", r"fence\.proxy\.async\S*;", "", "no fence.proxy.async"],
    ["linear_wgmma_128x1_gelu", r"wgmma\.fence\S*;", "", "no wgmma.fence"],
    ["linear_wgmma_128x1_swiglu", r"wgmma\.wait_group\S* 0;", "", "wgmma"],
    ["linear_wgmma_128x1_gate", r"(wgmma\.wait_group\S*) 1;", "$1 2;", "a copy is still writing"],
    ["linear_wgmma_192x1_plain", r"(expect_tx\S* _, \S+) %r\d+;", "$1 49152;", "deadlock"],
    ["linear_wgmma_192x1_gelu", "4611686293305294848", "4611686155866341376", "elements are wrong"],
    ["linear_wgmma_192x1_swiglu", r"(wait_group\.read) 1;", "$1 2;", "a TMA store is still reading"],
    ["linear_wgmma_192x1_gate", r"cp\.async\.bulk\.wait_group\.read 0;", "", "before its TMA stores"],
    ["linear_wgmma_192x2_plain", r"barrier\.cluster\.arrive; barrier\.cluster\.wait;", "", "no mbarrier has been"],
    ["linear_wgmma_96x2_plain", r"mbarrier\.arrive\.shared::cluster[^;]*;", "", "deadlock"],
    ["linear_wgmma_256x2_plain", r"xor\.b32(\s+%r\d+, %r\d+), %r\d+;", "mov.b32$1;", "is unwritten"],
    ["norm_96", r"(ld\.global\.v4\S*\s+\{[^}]*\}, \[%rd\d+)[^\]]*\]", "$1+2]", "misaligned"],
    ["norm_192", r"(st\.global\S*\s+\[%rd\d+)[^\]]*\]", "$1+1048576]", "out of bounds"],
    ["norm_384", r"shfl\.sync", "setp.lt.u32 %p1, %tid.x, 7; @%p1 shfl.sync", "divergence"],
];

/// A sandbox with a cache of its own, and so a self-check of its own.
struct Machine {
    sandbox: Sandbox,
    flags: Vec<String>,
}

impl Machine {
    fn new(flags: &str) -> Self {
        Self { sandbox: Sandbox::new(), flags: flags.split_whitespace().map(Into::into).collect() }
    }

    fn patched(mut self, [kernels, pattern, replacement]: [&str; 3]) -> Self {
        self.flags.extend(["--patch".into(), format!("{kernels}/{pattern}/{replacement}")]);
        self
    }

    fn command(&self, line: &str) -> Command {
        let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tools/emulate"));
        command.args(&self.flags).arg(env!("CARGO_BIN_EXE_specflow")).args(line.split_whitespace());
        command.current_dir(self.sandbox.path("")).env("SPECFLOW_CACHE_DIR", self.sandbox.path("cache"));
        command.env("SPECFLOW_CPU_DTYPE", "float32");
        command
    }

    fn run(&self, line: &str) -> Run {
        Run::of(&mut self.command(line))
    }

    /// The kernels that a small hop runs with these flags.
    fn kernels(&self, flags: &str) -> Vec<String> {
        let benchmark = self.run(&format!("bench hop {SMALL_HOP} {flags}")).json(0);
        serde_json::from_value(benchmark["kernels"].clone()).unwrap()
    }
}

const SMALL_HOP: &str = "--device cuda --json --width 16 --text-tokens 16 --new-tokens 2 --steps 1 --runs 1";
const SOLVE: &str = "solve lake.txt --device cuda --json";

fn has(kernels: &[String], part: &str) -> bool {
    kernels.iter().any(|kernel| kernel.contains(part))
}

#[test]
#[ignore = "needs a build with nvcc"]
fn each_fault_is_found_and_costs_only_its_own_kernel() {
    let patch =
        |machine: Machine, [kernel, pattern, replacement, _]: [_; 4]| machine.patched([kernel, pattern, replacement]);
    let machine = FAULTS.into_iter().fold(Machine::new(""), patch);
    let mut checks = machine.run("doctor --json").json(0)["checks"].as_object().unwrap().clone();
    let is_missed = |[kernel, .., symptom]: [&str; 4]| {
        let verdict = checks.remove(kernel).unwrap();
        let reason = verdict.as_str().unwrap_or("passed");
        let has_place = [".cu:", "its exit", "at row"].iter().any(|place| reason.contains(place));
        (!reason.contains(symptom) || !has_place).then(|| format!("{kernel}: {reason}"))
    };
    let missed: Vec<_> = FAULTS.into_iter().filter_map(is_missed).collect();
    assert!(missed.is_empty(), "{}", missed.join("\n"));
    assert!(checks.len() > FAULTS.len() && checks.values().all(Value::is_null), "{checks:#?}");
    // No other kernel can stand in for this one.
    assert_in_order(&machine.run(SOLVE).assert_exit(2).stderr, &["error: ", "no kernel for argmax has passed"]);
}

#[test]
#[ignore = "needs a build with nvcc"]
fn a_job_goes_on_without_kernels_that_are_wrong_or_hang() {
    let machine = Machine::new("--card a100").patched(["linear_stream_.*_normed", r"rsqrt\S*", "mov.f32"]).patched([
        "linear_mma_32x32",
        r"ret;",
        "AGAIN: bra AGAIN;",
    ]);
    let run = machine.run(SOLVE);
    run.assert_solves_the_lake();
    assert_in_order(&run.stderr, &["linear_mma_32x32 failed", "hung", "linear_stream_8_normed failed", "wrong"]);
    let kernels = machine.kernels("");
    assert!(has(&kernels, "linear_stream_8") && !has(&kernels, "normed") && !has(&kernels, "32x32"), "{kernels:?}");
}

#[test]
#[ignore = "needs a build with nvcc"]
fn fp8_goes_on_without_the_kernels_that_write_quantised_rows() {
    let machine = Machine::new("").patched([".*_quantised.*", "ret;", "trap;"]);
    let fixtures = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures");
    let [found, expected] = ["cuda", "cpu"].map(|device| {
        let flags = "--prompt red --no-resize -W 64 -H 48 --steps 2 --quantization fp8";
        let mut edit = machine.command(&format!("edit --device {device} --output {device}.png {flags}"));
        edit.args([format!("--model={fixtures}/edit"), format!("--image={fixtures}/pictures/aligned.png")]);
        let has_warned = Run::of(&mut edit).assert_exit(0).stderr.contains("attention_wgmma_128_quantised failed");
        assert_eq!(has_warned, device == "cuda");
        let picture = specflow::picture::open(machine.sandbox.path(&format!("{device}.png"))).unwrap();
        picture.iter().map(|&level| f32::from(level)).collect::<Vec<_>>()
    });
    Tolerance { worst: 48.0, rms: 6.0 }.check("the picture", &found, &expected);
}

/// One kernel alone cannot show this, so it passes the self-check.
#[test]
#[ignore = "needs a build with nvcc"]
fn a_kernel_that_does_not_wait_for_the_previous_one_is_found() {
    let run = Machine::new("").patched([r"norm_\d+", r"griddepcontrol\.wait;", ""]).run(SOLVE);
    assert_in_order(&run.assert_exit(2).stderr, &["norm_", "norm.cu:", "before griddepcontrol.wait"]);
}

#[test]
#[ignore = "needs a build with nvcc"]
fn eight_jobs_at_once_check_once_and_no_cache_is_needed() {
    let machine = Machine::new("--card a100 --launch-log launches");
    let checks_so_far = || fs::read_to_string(machine.sandbox.path("launches")).unwrap().matches("argmax").count();
    let start = |_| machine.command("doctor").stdout(Stdio::null()).spawn().unwrap();
    let jobs: Vec<_> = (0..8).map(start).collect();
    assert!(jobs.into_iter().all(|mut job| job.wait().unwrap().success()));
    assert_eq!(checks_so_far(), 1);

    // Not even root can make a folder inside a file.
    let diagnosis = Run::of(machine.command("doctor --json").env("SPECFLOW_CACHE_DIR", "lake.txt/cache")).json(0);
    assert_eq!((diagnosis["checks"].get("argmax"), checks_so_far()), (Some(&json!(null)), 2));
}

#[test]
#[ignore = "needs a build with nvcc"]
fn flags_and_tuning_choose_the_kernels_that_bench_records() {
    let machine = Machine::new("");
    let default = machine.kernels("");
    assert!(has(&default, "normed") && !has(&default, "mma_128x64"), "{default:?}");
    let chosen = machine.kernels("--no-fusion --kernels portable --kernel gemm=mma_128x64");
    assert!(has(&chosen, "mma_128x64") && !has(&chosen, "normed") && !has(&chosen, "wgmma"), "{chosen:?}");
    machine.run("doctor --kernel gemm=fast").assert_refused(&["gemm has no variant fast", "wgmma_128x1"]);

    let tuning = machine.run(&format!("tune hop {SMALL_HOP}")).json(0);
    let is_changed = |shape: &Value| shape["chosen"]["variant"] != shape["times"][0]["variant"];
    assert!(tuning["shapes"].as_array().unwrap().iter().any(is_changed), "{tuning:#}");
    assert_ne!(machine.kernels(""), default);
    machine.run(SOLVE).assert_solves_the_lake();
}

#[test]
#[ignore = "needs a build with nvcc"]
fn a_stub_does_not_hide_the_driver_and_an_old_driver_is_named() {
    let machine = Machine::new("--card a100");
    // Any library without the driver's functions will do as the stub.
    machine.sandbox.write("stubs/stub.c", "");
    let compile = Command::new("cc")
        .current_dir(machine.sandbox.path("stubs"))
        .args(["-shared", "stub.c", "-olibcuda.so"])
        .status();
    assert!(compile.unwrap().success());
    let diagnosis = Run::of(machine.command("doctor --json").env("LD_LIBRARY_PATH", machine.sandbox.path("stubs")));
    assert_eq!(diagnosis.json(0)["device"], "cuda");

    Machine::new("--driver 12.1").run(SOLVE).assert_refused(&["the driver supports CUDA 12.1"]);
}

/// The paper hop's work in each precision, and each kernel's resources, by name.
fn counts() -> Map<String, Value> {
    let (machine, mut counts) = (Machine::new("--kernels skip"), Map::new());
    let diagnosis = machine.run("doctor --json").json(0);
    for quantization in ["none", "fp8"] {
        let profile = machine
            .run(&format!("profile --shape paper --device cuda --quantization {quantization} --runs 1 --json"))
            .json(0);
        for (name, field) in [("launches", "calls"), ("flops", "flops"), ("bytes", "bytes")] {
            let total: f64 =
                profile["kernels"].as_array().unwrap().iter().map(|row| row[field].as_f64().unwrap()).sum();
            assert!(total > 0.0, "{profile}");
            counts.insert(format!("hop with quantization {quantization}: {name}"), (total as u64).into());
        }
    }
    for kernel in
        diagnosis["kernels"].as_array().unwrap().iter().flat_map(|module| module["resources"].as_array().unwrap())
    {
        for field in ["registers", "spilled_bytes"] {
            counts.insert(format!("{}: {field}", kernel["kernel"].as_str().unwrap()), kernel[field].clone());
        }
    }
    counts.retain(|_, count| count != 0);
    counts.sort_keys();
    counts
}

/// With `SPECFLOW_WRITE_COUNTS` set, it writes the file anew.
#[test]
#[ignore = "needs a build with nvcc 13.0"]
fn no_count_has_grown() {
    const FILE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/counts.json");
    let nvcc = option_env!("SPECFLOW_NVCC_VERSION").unwrap_or_default();
    assert!(nvcc.starts_with("13.0."), "the registers are those of nvcc 13.0, and this build's is {nvcc:?}");
    let counts = counts();
    if std::env::var_os("SPECFLOW_WRITE_COUNTS").is_some() {
        fs::write(FILE, serde_json::to_string_pretty(&counts).unwrap() + "\n").unwrap();
    }
    let kept: Value = serde_json::from_slice(&fs::read(FILE).unwrap()).unwrap();
    let growth = |(name, count): (&String, &Value)| {
        let before = kept[name].as_u64().unwrap_or(0);
        (count.as_u64().unwrap() > before).then(|| format!("{name} has grown from {before} to {count}"))
    };
    let grown: Vec<_> = counts.iter().filter_map(growth).collect();
    assert!(grown.is_empty(), "{}\nIf that is meant, run this test with SPECFLOW_WRITE_COUNTS=1.", grown.join("\n"));
}
