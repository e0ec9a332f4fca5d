//! `bench`, `profile` and `--trace`. Nothing here depends on how long anything takes.

use serde_json::Value;

use crate::sandbox::{Run, Sandbox};
use crate::support::test_file;

const SMALL: &str = "--width 16 --text-tokens 24 --new-tokens 4";

fn names(list: &Value, field: &str) -> Vec<String> {
    list.as_array().unwrap().iter().filter_map(|entry| Some(entry[field].as_str()?.to_owned())).collect()
}

#[test]
fn every_target_reports_its_figures() {
    let sandbox = Sandbox::new();
    for (target, first) in [
        ("hop", "hop"),
        ("flow", "flow"),
        ("edit", "step"),
        ("prefill", "prefill"),
        ("decode", "token"),
        ("vae", "view"),
        ("load", "first token"),
    ] {
        let result = sandbox.run(&format!("bench {target} {SMALL} --batch 2 --runs 1 --json")).json(0);
        assert_eq!(names(&result["figures"], "name")[0], first);
        assert!(
            result["figures"].as_array().unwrap().iter().all(|figure| figure["median"].as_f64() > Some(0.0)),
            "{result}"
        );
    }
}

#[test]
fn results_record_their_quantization() {
    let sandbox = Sandbox::new();
    let [bench, profile] = ["bench hop --runs 1", "profile"].map(|command| format!("{command} {SMALL}"));
    for command in [&bench, &profile, "eval --task maze --size 4 --count 1", "chat --model nano -p up --max-tokens 2"] {
        let result = sandbox.run(&format!("{command} --device cpu --quantization fp8 --json")).json(0);
        assert_eq!(result["quantization"], "fp8", "{command}");
    }
}

#[test]
fn only_the_same_workload_can_be_compared() {
    let sandbox = Sandbox::new();
    sandbox.write("saved.json", sandbox.run(&format!("bench decode {SMALL} --json")).json(0).to_string());
    assert!(sandbox.run(&format!("bench decode {SMALL} --compare saved.json --json")).json(0)["speed_up"].is_f64());
    sandbox.run("bench decode --compare saved.json").assert_refused(&["saved.json", "other sizes"]);
}

#[test]
fn a_profile_covers_one_hop() {
    let sandbox = Sandbox::new();
    let profile = sandbox.run(&format!("profile {SMALL} --out profile --json")).json(0);
    sandbox.run(&format!("profile {SMALL} --out profile")).assert_refused(&["trace.json", "--overwrite"]);
    let calls = |kernel: &str| -> u64 {
        profile["kernels"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|row| row["kernel"] == kernel)
            .flat_map(|row| row["calls"].as_u64())
            .sum()
    };
    assert_eq!([calls("euler_step"), calls("argmax"), calls("block_dct")], [5, 4, 1]);
    let rows = &profile["kernels"];
    assert!(names(rows, "source").iter().all(|file| std::path::Path::new(file).is_file()), "{rows}");
    let places: Vec<_> = names(rows, "phase").into_iter().zip(names(rows, "layer")).collect();
    for (phase, layer) in [("step", "mmdit.blocks.0-"), ("decode", "decoder.layers.0-"), ("view", "workspace")] {
        assert!(places.iter().any(|place| place.0 == phase && place.1.starts_with(layer)), "{places:?}");
    }
    let peak = profile["ceilings"]["tflops"].as_f64().unwrap();
    assert!(rows.as_array().unwrap().iter().all(|row| row["tflops"].as_f64().unwrap() <= peak));
    assert!(String::from_utf8(sandbox.read("profile/roofline.svg")).unwrap().contains("<circle"));
    let trace: Value = serde_json::from_slice(&sandbox.read("profile/trace.json")).unwrap();
    assert_eq!(names(&trace, "name").iter().filter(|name| *name == "euler_step").count(), 5);
}

#[test]
fn any_command_can_be_traced() {
    let sandbox = Sandbox::new();
    sandbox.run("solve lake.txt --trace trace.json --enforce-eager --json").assert_solves_the_lake();
    let trace: Value = serde_json::from_slice(&sandbox.read("trace.json")).unwrap();
    assert_eq!(names(&trace, "name").iter().filter(|name| *name == "euler_step").count(), 10);
}

#[test]
fn a_comparison_refuses_other_work_and_fails_when_slower() {
    let sandbox = Sandbox::with_model();
    let bench = |flags: &str| sandbox.run(&format!("bench flow {SMALL} --runs 1 --json {flags}"));
    let mut saved = bench("").json(0);
    for (milliseconds, status) in [(1e-9, 1), (1e9, 0)] {
        saved["figures"][0]["median"] = milliseconds.into();
        sandbox.write("saved.json", saved.to_string());
        bench("--compare saved.json --fail-if-slower 5").assert_exit(status);
    }
    bench("--compare saved.json --steps 2").assert_refused(&["`steps` is 5"]);
    bench("--compare saved.json --model model").assert_refused(&["another model"]);

    // As from a build without these settings.
    saved["settings"].as_object_mut().unwrap().retain(|name, _| name != "shift" && name != "rescale");
    sandbox.write("saved.json", saved.to_string());
    bench("--compare saved.json").assert_exit(0);
    bench("--compare saved.json --shift 2").assert_refused(&["`shift` is null"]);
}

#[test]
fn two_commands_are_timed_in_turns() {
    let (sandbox, line) = (Sandbox::new(), format!("bench prefill {SMALL} --device cpu --runs 1"));
    let against = |other: &str, flags: &str| {
        Run::of(sandbox.command(&format!("{line} --rounds 6 --json {flags}")).args(["--against", other]))
    };
    let binary = format!("'{}'", env!("CARGO_BIN_EXE_specflow"));
    let result = against(&format!("{binary} {line} --dtype bfloat16"), "").json(0);
    let [least, median, most] = ["/speed_up_interval/0", "/speed_up", "/speed_up_interval/1"]
        .map(|field| result.pointer(field).unwrap().as_f64().unwrap());
    assert!(0.0 < least && least <= median && median <= most && result["runs"] == 6, "{result}");
    assert_eq!([&result["dtype"], &result["baseline"]["dtype"]], ["float32", "bfloat16"]);

    against(&format!("{binary} {line} --batch 2"), "").assert_refused(&["cannot compare with", "other sizes"]);
    against(&format!("{binary} {line} --model missing"), "").assert_refused(&["it failed", "missing"]);
    against("./missing", "").assert_refused(&["./missing"]);
    against("", "").assert_refused(&["it is empty"]);
    for (milliseconds, status) in [(1e-9, 1), (1e9, 0)].into_iter().filter(|_| cfg!(unix)) {
        let mut other = result["baseline"].clone();
        other["figures"][0]["median"] = milliseconds.into();
        sandbox.write("other.json", other.to_string());
        against("sh -c 'cat other.json'", "--fail-if-slower 5").assert_exit(status);
    }
}

#[test]
fn only_the_network_that_is_timed_is_needed() {
    let sandbox = Sandbox::with_model();
    for network in ["transformer", "text_encoder", "controller"] {
        std::fs::remove_dir_all(sandbox.path(&format!("model/{network}"))).unwrap();
    }
    sandbox.run(&format!("bench vae {SMALL} --model model --runs 1 --json")).json(0);

    let text_only = test_file("fixtures/qwen3").canonicalize().unwrap();
    let bench =
        |target| Run::of(sandbox.command(&format!("bench {target} {SMALL} --runs 1 --json --model")).arg(&text_only));
    for target in ["prefill", "decode", "load"] {
        assert!(bench(target).json(0)["figures"][0]["median"].as_f64() > Some(0.0));
    }
    bench("vae").assert_refused(&["cannot draw"]);
}

#[test]
fn the_cpu_takes_its_precision_from_the_flag_and_then_from_the_environment() {
    let sandbox = Sandbox::new();
    let bench = |flags: &str, variable: &str| {
        let mut command = sandbox.command(&format!("bench prefill {SMALL} --runs 1 --json {flags}"));
        Run::of(command.env("SPECFLOW_CPU_DTYPE", variable))
    };
    assert_eq!(bench("--device cpu", "bfloat16").json(0)["dtype"], "bfloat16");
    assert_eq!(bench("--device cpu --dtype float32", "bfloat16").json(0)["dtype"], "float32");
    bench("--device cpu", "half").assert_refused(&["SPECFLOW_CPU_DTYPE", "half"]);
    bench("--device cuda --dtype float32", "").assert_refused(&["float32 is for the CPU"]);
}
