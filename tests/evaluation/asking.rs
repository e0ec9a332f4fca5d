//! `eval --benchmark`, with tiny random models: their answers mean nothing, but must be allowed ones.

use std::fs;
use std::path::PathBuf;

use serde_json::{Value, json};

use crate::downloads::{downloads, jpeg, lines};
use crate::sandbox::{Run, Sandbox, assert_fields, assert_in_order, assert_positive};
use crate::support::test_file;

fn fixture(name: &str) -> PathBuf {
    test_file("fixtures").join(name).canonicalize().unwrap()
}

/// With a model that draws in `tiny`.
fn sandbox() -> Sandbox {
    let mut manifest = json!({
        "version": 1, "controller": fixture("qwen3-vl"), "start": "workspace", "block": 8, "bands": [2, 4, 8],
        "schedule": "cosine", "steps": 2, "guidance": 1.0, "condition": "trace",
        "condition_template": "{guide}<|im_end|>", "max_hops": 2, "max_thought_tokens": 3,
    });
    for part in ["transformer", "text_encoder", "processor", "vae", "scheduler"] {
        manifest[part] = json!(fixture("edit").join(part));
    }
    let sandbox = downloads();
    sandbox.write("tiny/specflow.json", manifest.to_string());
    sandbox
}

fn ask(sandbox: &Sandbox, benchmark: &str, model: PathBuf, flags: &str) -> Run {
    let line = format!("eval --benchmark {benchmark} --data {benchmark} --max-model-len 2048 {flags}");
    Run::of(sandbox.command(&line).arg("--model").arg(model))
}

fn answers(results: &Value) -> &[Value] {
    results["answers"].as_array().unwrap()
}

#[test]
fn a_benchmark_is_swept() {
    let (sandbox, flags) = (sandbox(), "--benchmark vsr --data vsr --model tiny --max-model-len 2048 --device cpu");
    let run = sandbox.run(&format!("sweep {flags} --steps 1 --out out"));
    run.assert_prints(0, &["| defaults | vsr | - |", "| steps 1 | vsr | - |"]);
    let swept: Value = serde_json::from_slice(&sandbox.read("out/results.json")).unwrap();
    assert_eq!(swept["rows"][1]["answers"], sandbox.run(&format!("eval {flags} --steps 1 --json")).json(0)["answers"]);
    assert!(sandbox.path("out/accuracy-by-setting.svg").exists() && !sandbox.path("out/accuracy.svg").exists());
}

#[test]
fn every_answer_is_one_of_the_choices_and_is_scored() {
    let sandbox = sandbox();
    for (benchmark, allowed) in
        [("vsr", "yes no"), ("vstar", "A B C D"), ("embspatial", "A B C D"), ("winoground", "A B")]
    {
        // Two thoughts, and one that must pick a choice.
        for (model, hops) in [("tiny".into(), 3.0), (fixture("qwen3-vl"), 0.0)] {
            let results = ask(&sandbox, benchmark, model, "--json").json(0);
            let correct = answers(&results).iter().filter(|answer| answer["answer"] == answer["expected"]).count();
            assert_fields(
                &results,
                json!({"benchmark": benchmark, "correct": correct, "count": 4, "errors": 0, "unanswered": 0, "mean_hops": hops}),
            );
            assert_positive(&results, &["/chance", "/interval/1", "/mean_flops", "/episodes_per_second"]);
            for answer in answers(&results) {
                assert!(allowed.split(' ').any(|choice| answer["answer"] == choice), "{answer}");
            }
        }
    }
}

#[test]
fn own_rows_are_asked_of_both_kinds_of_model() {
    let sandbox = sandbox();
    let row = |choices: Value, group| json!({"image": "vsr/data/images/0.jpg", "prompt": "Which?", "answer": "left", "choices": choices, "group": group});
    sandbox.write("rows.jsonl", lines(&[row(json!(["left", "right"]), "closed"), row(Value::Null, "free")]));
    for model in ["tiny".into(), fixture("qwen3-vl")] {
        let line = "eval --data rows.jsonl --max-model-len 2048 --json";
        let run = |flags: &[&str]| Run::of(sandbox.command(line).arg("--model").arg(&model).args(flags));
        let results = run(&[]).json(0);
        assert_fields(&results, json!({"benchmark": "custom", "count": 2, "errors": 0, "chance": 0.25}));
        assert!(["left", "right"].iter().any(|choice| answers(&results)[0]["answer"] == *choice), "{results}");
        assert_eq!(results["groups"]["free"]["correct"], 0);
        let run = run(&["--min-score", "0.6"]);
        assert_eq!(run.json(1)["answers"], results["answers"]);
        assert_in_order(&run.stderr, &["below --min-score 0.6"]);
    }
}

#[test]
fn a_baseline_sees_as_many_pixels_as_an_episode() {
    let sandbox = sandbox();
    for file in fs::read_dir(fixture("qwen3-vl")).unwrap().map(Result::unwrap) {
        sandbox.write(&format!("plain/{}", file.file_name().display()), fs::read(file.path()).unwrap());
    }
    let size = json!({"shortest_edge": 1024, "longest_edge": 1 << 24});
    let settings = json!({"size": size, "image_mean": [0.5, 0.5, 0.5], "image_std": [0.5, 0.5, 0.5]});
    sandbox.write("plain/preprocessor_config.json", settings.to_string());
    let run =
        |model: &str, area| ask(&sandbox, "vsr", model.into(), &format!("--json --limit 1 --view-area {area}")).json(0);
    let [episode, small, large] = [run("tiny", 1024), run("plain", 1024), run("plain", 65536)];
    assert_eq!(
        [&episode, &small, &large].map(|results| results["mean_view_pixels"].clone()),
        [1024.0, 1024.0, 65536.0]
    );
    assert!(small["mean_flops"].as_f64() < large["mean_flops"].as_f64());
}

#[test]
fn sampled_answers_depend_on_the_seed_and_not_on_neighbours() {
    let sandbox = sandbox();
    for model in ["tiny".into(), fixture("qwen3-vl")] {
        let run = |flags: &str| {
            let results = ask(&sandbox, "embspatial", model.clone(), &format!("--json --temperature 50 {flags}"));
            answers(&results.json(0)).to_vec()
        };
        let alone = run("");
        assert_eq!(run("--max-num-seqs 3"), alone);
        assert_eq!(run("--limit 2"), alone[..2]);
        assert_ne!(run("--seed 1"), alone);
    }
}

#[test]
fn a_damaged_picture_is_its_questions_own_error() {
    let sandbox = sandbox();
    sandbox.write("winoground/data/images/ex_1_img_0.png", &jpeg(0)[..40]);
    let run = ask(&sandbox, "winoground", fixture("qwen3-vl"), "");
    run.assert_prints(1, &["accuracy", "/4", "text score", "/2", "chance 25.0%", "error", "row 2, image 0", "damaged"]);
    assert_in_order(&run.stderr, &["does not draw", "1 of 4 ended in an error"]);
}

#[test]
fn a_missing_picture_is_found_before_the_model_loads() {
    let sandbox = downloads();
    sandbox.write("without-weights/config.json", "{}");
    fs::remove_file(sandbox.path("vsr/data/images/3.jpg")).unwrap();
    ask(&sandbox, "vsr", "without-weights".into(), "").assert_refused(&["line 4", "no picture \"3.jpg\""]);
}

#[test]
fn models_that_cannot_answer_are_refused() {
    let sandbox = sandbox();
    sandbox.run("eval --benchmark vsr --data missing").assert_refused(&["answers no questions", "--model"]);
    ask(&sandbox, "vsr", "tiny".into(), "--mode image").assert_refused(&["image mode"]);
    ask(&sandbox, "vsr", fixture("edit"), "").assert_refused(&["no controller"]);
    ask(&sandbox, "vsr", fixture("llama"), "").assert_refused(&["every item ended in an error", "picture"]);
}

#[test]
fn flags_that_do_not_go_together_are_refused() {
    let sandbox = sandbox();
    for (arguments, cause) in [
        ("--benchmark vsr", "--data"),
        ("--data vsr --out failed", "--out"),
        ("--data vsr --min-score 90", "from 0 to 1"),
        ("--data vsr --min-score nan", "from 0 to 1"),
        ("--task maze --limit 2", "--limit"),
        ("--benchmark vsr --data vsr --count 2", "--count"),
        ("--benchmark vsr --data vsr --limit 0", "--limit"),
        ("--benchmark vsr --data missing --model tiny", "cannot read missing"),
        ("--benchmark embspatial --data embspatial --images vsr --model tiny", "--images"),
    ] {
        sandbox.run(&format!("eval {arguments}")).assert_refused(&[cause]);
    }
}
