//! `eval`, over generated levels and over folders.

use serde_json::{Value, json};

use crate::sandbox::{LAKE_WITHOUT_SOLUTION, Sandbox, assert_fields, assert_in_order, assert_positive, golden};

fn with_folder() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("levels/two.txt", "SFF\nFHF\nFFG\n\nGFF\nFHF\nFFS\n");
    sandbox.write("levels/more/lake.png", golden("lake4.png"));
    sandbox.write("levels/more/closed.txt", LAKE_WITHOUT_SOLUTION);
    sandbox.write("levels/README.md", "Four small lakes.");
    sandbox
}

#[test]
fn generated_levels_of_every_task_are_solved() {
    for task in ["maze", "lake", "room"] {
        let summary = Sandbox::new().run(&format!("eval --task {task} --size 4 --count 2 --seed 1 --json")).json(0);
        assert_fields(
            &summary,
            json!({"solved": 2, "count": 2, "prefix_credit": 1.0, "failures": [], "device": "cpu"}),
        );
        let costs = ["/mean_hops", "/median_seconds", "/mean_flops", "/mean_peak_kv_bytes", "/success_interval/0"];
        assert_positive(&summary, &costs);
    }
}

#[test]
fn the_seed_decides_the_levels() {
    let sandbox = Sandbox::new();
    let flops = |seed| {
        sandbox.run(&format!("eval --task maze --size 3 --count 2 --seed {seed} --json")).json(0)["mean_flops"].take()
    };
    let first = flops(1);
    assert_eq!(first, flops(1));
    assert!((2..6).any(|seed| flops(seed) != first));
}

#[test]
fn a_folder_is_summarised_and_its_failures_are_named() {
    let run = with_folder().run("eval levels");
    let measures = ["3/4 = 75.0%", "30.1 to 95.4%", "prefix credit", "hops", "latency", "FLOPs", "KV"];
    run.assert_prints(0, &[&measures[..], &["not solved", "more/closed.txt"]].concat());
    run.assert_prints(0, &["skipped", "README.md"]);
}

#[test]
fn a_score_below_the_minimum_exits_1() {
    let sandbox = with_folder();
    sandbox.run("eval levels --min-score 0.75").assert_prints(0, &["3/4"]);
    sandbox.run("eval levels --min-score 0.76").assert_prints(1, &["3/4"]);
}

#[test]
fn a_folders_json_lists_its_failures() {
    let summary = with_folder().run("eval levels --json").json(0);
    assert_fields(&summary, json!({"solved": 3, "count": 4, "success_rate": 0.75, "prefix_credit": 0.75}));
    assert_eq!(summary["failures"].as_array().unwrap().len(), 1);
    assert_eq!(summary["failures"][0]["level"], "more/closed.txt");
}

#[test]
fn a_score_names_what_it_leaves_out() {
    let sandbox = Sandbox::new();
    for (name, text) in [("a.txt", "SG"), ("b.txt", "s,g"), ("c.txt", "another notation"), ("README", "SFG")] {
        sandbox.write(&format!("levels/{name}"), text);
    }
    let summary = sandbox.run("eval levels --max-hops 1 --json").json(1);
    assert_fields(
        &summary,
        json!({"count": 1, "repeated": ["b.txt"], "skipped": ["README", "c.txt"], "unread": ["c.txt"]}),
    );
    sandbox.run("dataset --count 1 --exclude levels").assert_refused(&["not read as levels", "c.txt"]);
}

#[test]
fn a_generated_level_is_scored_once() {
    let summary = Sandbox::new().run("eval --task lake --size 2 --count 100 --max-hops 1 --json").json(0);
    assert_eq!(summary["count"], 2);
    assert_in_order(&summary["warnings"].to_string(), &["only 2 distinct"]);
}

#[test]
fn text_mode_solves_nothing_and_warns_once() {
    let run = Sandbox::new().run("eval --task lake --size 3 --count 3 --mode text --json");
    assert_fields(&run.json(0), json!({"solved": 0, "count": 3}));
    assert_eq!(run.stderr.matches("not trained for mode text").count(), 1, "{run:#?}");
}

#[test]
fn one_broken_level_stops_a_folder() {
    let sandbox = with_folder();
    sandbox.write("levels/without-start.txt", "FFF\nFHF\nFFG\n");
    sandbox.run("eval levels").assert_refused(&["without-start.txt", "no start"]);
}

#[test]
fn levels_that_cannot_be_had_are_refused() {
    let sandbox = Sandbox::new();
    sandbox.write("prose/notes.txt", "Nothing to solve here.");
    for (arguments, cause) in [
        ("", "--task"),
        ("prose", "no levels"),
        ("missing", "missing"),
        ("lake.txt --task lake", "--task"),
        ("--task chess", "chess"),
        ("--task maze --size 65", "size"),
        ("--task room --size 2", "size"),
        ("--task maze --size 2y3", "2x20"),
        ("--task maze --unsolvable 2", "share"),
        ("--task maze --size 3 --question --prompt Why?", "only a plan can be judged"),
        ("--task maze --count 0", "--count"),
    ] {
        sandbox.run(&format!("eval {arguments}")).assert_refused(&[cause]);
    }
}

#[test]
fn results_do_not_depend_on_how_many_run_at_once() {
    let sandbox = Sandbox::new();
    let line = "eval --task maze --size 6 --count 7 --max-hops 3 --temperature 3";
    let [alone, together] =
        ["", "--max-num-seqs 3"].map(|flags| sandbox.run(&format!("{line} --json {flags}")).json(0));
    assert!(alone["failures"].as_array().unwrap().len() > 1, "{alone}");
    for field in ["solved", "prefix_credit", "mean_hops", "mean_kv_bytes_by_hop", "failures"] {
        assert_eq!(alone[field], together[field], "{field}");
    }
    assert_fields(&alone, json!({"max_num_seqs": 1, "shared_passes": false}));
    assert_fields(&together, json!({"max_num_seqs": 3, "shared_passes": true}));
    assert_positive(&together, &["/wall_seconds", "/episodes_per_second"]);
}

#[test]
fn the_text_says_when_passes_were_shared() {
    let sandbox = with_folder();
    sandbox.run("eval levels --max-num-seqs 2").assert_prints(0, &["throughput", "2 episodes shared each pass"]);
    assert!(!sandbox.run("eval levels").assert_exit(0).stdout.contains("shared"));
}

#[test]
fn a_levels_own_error_is_reported_and_is_not_a_success() {
    let sandbox = Sandbox::new();
    sandbox.write("levels/large.txt", format!("SG{}\n{}", "F".repeat(18), format!("{}\n", "F".repeat(20)).repeat(19)));
    sandbox.write("levels/small.txt", golden("lake4.txt"));
    let run = sandbox.run("eval levels --max-model-len 256 --json");
    let summary = run.json(1);
    assert_fields(&summary, json!({"solved": 1, "count": 2, "errors": 1, "prefix_credit": 0.5}));
    assert_in_order(&summary["failures"].to_string(), &["large.txt", "error", "`max_model_len`"]);
    assert_in_order(&run.stderr, &["1 of 2 ended in an error", "large.txt"]);
    sandbox.run("eval levels/large.txt --max-model-len 256").assert_refused(&["large.txt", "--max-model-len"]);
}

#[test]
fn thin_levels_and_levels_without_a_solution_can_be_generated() {
    let sandbox = Sandbox::new();
    let thin = sandbox.run("eval --task lake --size 2x5 --count 2 --json").json(0);
    assert_fields(&thin, json!({"solved": 2, "unsolvable": 0}));
    let closed = sandbox.run("eval --task lake --size 3 --count 2 --unsolvable 1 --max-hops 2 --json").json(0);
    assert_fields(&closed, json!({"solved": 0, "unsolvable": 2}));
}

#[test]
fn a_reworded_query_reaches_only_a_model_that_was_trained_for_it() {
    let sandbox = Sandbox::with_model();
    let line = "eval --model model --task lake --size 3 --count 1 --max-hops 1 --json";
    let run =
        || sandbox.ask(line, "Get across, if you would be so kind, by the shortest way that you can find.").json(0);
    let (reworded, mut manifest) =
        (run(), serde_json::from_slice::<Value>(&sandbox.read("model/specflow.json")).unwrap());
    manifest["trained"]["reworded_queries"] = false.into();
    sandbox.write("model/specflow.json", manifest.to_string());
    let own = run();
    assert_in_order(&own["warnings"].to_string(), &["knows one query"]);
    assert_eq!(reworded["warnings"], json!([]));
    assert!(reworded["mean_flops"].as_f64() > own["mean_flops"].as_f64());
}
