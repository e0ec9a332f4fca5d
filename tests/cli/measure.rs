//! `bench`, `profile` and `--trace`. Nothing here depends on how long anything takes.

use serde_json::Value;

use crate::sandbox::Sandbox;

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
