//! What `solve` prints, and how it exits.

use serde_json::{Value, json};

use crate::sandbox::{LAKE_WITHOUT_SOLUTION, Run, Sandbox, assert_fields, assert_in_order, assert_positive, golden};

#[test]
fn thoughts_come_first_then_the_route_and_the_verdict() {
    let run = Sandbox::new().run("solve lake.txt");
    let thoughts = ["GUIDE: Search from the goal.", "GUIDE: Draw L D D R.", "A_PREFIX: L D D R", "DONE"];
    let result =
        ["HHFH\nvSFF\nvHFF\n>GHF\n", "plan: L D D R\n", "solved: reached the goal in 4 moves", "3 hops", "cpu"];
    run.assert_prints(0, &[&thoughts[..], &result].concat());
    assert!(!run.stdout.contains("not solved") && run.stderr.is_empty(), "{run:#?}");
}

#[test]
fn json_has_the_golden_episode_and_its_costs() {
    let sandbox = Sandbox::new();
    for (name, task) in [("lake4", "lake"), ("maze5", "maze"), ("room5", "room")] {
        sandbox.write("level", golden(&format!("{name}.txt")));
        let episode: Value = serde_json::from_slice(&golden(&format!("{name}.json"))).unwrap();
        let (report, thoughts) = (sandbox.run("solve level --json").json(0), &episode["thoughts"]);
        let hops = thoughts.as_array().unwrap().len();
        assert_fields(&report, json!({"plan": episode["plan"], "thoughts": thoughts, "hops": hops, "task": task}));
        assert_fields(&report, json!({"solved": true, "finish_reason": "done", "device": "cpu", "warnings": []}));
        assert_positive(&report, &["/seconds/total", "/seconds/flow", "/flops/total", "/flops/flow", "/peak_kv_bytes"]);
    }
}

#[test]
fn a_level_without_a_solution_exits_1() {
    let sandbox = Sandbox::new();
    sandbox.write("closed.txt", LAKE_WITHOUT_SOLUTION);
    sandbox.run("solve closed.txt").assert_prints(1, &["!", "not solved: "]);
    assert_fields(&sandbox.run("solve closed.txt --json").json(1), json!({"solved": false, "prefix_credit": 0.0}));
}

#[test]
fn an_episode_that_is_cut_short_says_why() {
    let sandbox = Sandbox::new();
    sandbox.run("solve lake.txt --max-hops 1").assert_prints(1, &["not solved", "--max-hops"]);
    let report = sandbox.run("solve lake.txt --max-hops 1 --json").json(1);
    assert_fields(&report, json!({"solved": false, "hops": 1, "finish_reason": "max_hops"}));
}

#[test]
fn without_visual_thoughts_the_model_stalls() {
    let report = Sandbox::new().run("solve lake.txt --mode text --json").json(1);
    assert_fields(&report, json!({"solved": false, "finish_reason": "stalled"}));
}

#[test]
fn a_single_row_or_column_is_solved() {
    let sandbox = Sandbox::new();
    for (level, plan) in [("SFFG", ["R"; 3]), ("S\nF\nF\nG", ["D"; 3])] {
        sandbox.write("line.txt", level);
        let run = sandbox.run("solve line.txt --json");
        assert_eq!(run.json(0)["plan"], json!(plan));
        assert_in_order(&run.stderr, &["warning: ", "side 1"]);
    }
}

#[test]
fn trained_settings_are_used_without_a_warning() {
    let run = Sandbox::new().run("solve lake.txt --schedule linear --guidance 3 --seed 9 --max-hops 7 --json");
    let report = run.json(0);
    assert_fields(&report["settings"], json!({"schedule": "linear", "guidance": 3.0, "seed": 9, "max_hops": 7}));
    assert_eq!((&report["warnings"], run.stderr.as_str()), (&json!([]), ""));
}

#[test]
fn untrained_settings_run_with_a_warning() {
    let sandbox = Sandbox::new();
    for setting in [
        "block 4",
        "block 16",
        "bands 4,8",
        "steps 9",
        "guidance 9",
        "schedule dense",
        "mode accumulate",
        "condition trace",
    ] {
        // Two hops redraw once.
        let run = sandbox.run(&format!("solve lake.txt --{setting} --max-hops 2 --json"));
        let (report, warning) =
            (serde_json::from_str::<Value>(&run.stdout).unwrap(), format!("not trained for {setting}"));
        run.assert_exit(i32::from(report["solved"] != true));
        assert_in_order(&run.stderr, &["warning: ", &warning]);
        assert_in_order(&report["warnings"].to_string(), &[&warning]);
    }
}

#[test]
fn the_binary_needs_nothing_beside_it() {
    let sandbox = Sandbox::new();
    // A link, since a file that was just written can be busy while other tests start processes.
    let elsewhere = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let binary = elsewhere.path().join(format!("installed{}", std::env::consts::EXE_SUFFIX));
    std::fs::hard_link(env!("CARGO_BIN_EXE_specflow"), &binary).unwrap();
    let mut command = std::process::Command::new(binary);
    command.env_clear().current_dir(sandbox.path("")).args(["solve", "lake.txt", "--device", "cpu", "--json"]);
    Run::of(&mut command).assert_solves_the_lake();
}
