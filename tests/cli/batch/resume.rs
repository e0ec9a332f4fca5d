//! Running again over results that are there.

use super::*;
use crate::sandbox::{assert_in_order, golden};

#[test]
fn a_torn_line_is_run_again_and_whole_lines_stay_as_they_are() {
    let sandbox = sandbox_with((0..4).map(quick_row));
    assert_in_order(&sandbox.run(&format!("{BATCH} --limit 2")).assert_exit(0).stderr, &["2 done, 0 failed, 2 to run"]);
    let before = sandbox.read("out.jsonl");
    sandbox.write("out.jsonl", &before[..before.len() - 1]);
    sandbox.run(BATCH).assert_exit(0);
    assert_eq!(column(&results(&sandbox), "/custom_id"), json!([0, 1, 2, 3]));
    assert!(sandbox.read("out.jsonl").starts_with(before.split(|&byte| byte == b'\n').next().unwrap()));
}

#[test]
fn error_rows_stay_until_they_are_retried() {
    let sandbox = sandbox_with([quick_row(0), quick_row(1)]);
    sandbox.run(&format!("{BATCH} --limit 1")).assert_exit(0);
    sandbox.run(&format!("{BATCH} --row-timeout 0.000000001")).assert_exit(1);
    let before = results(&sandbox);
    sandbox.run(BATCH).assert_exit(1);
    assert_eq!(results(&sandbox), before);
    sandbox.run(&format!("{BATCH} --retry-errors")).assert_exit(0);
    let after = results(&sandbox);
    assert_eq!((&after[0], column(&after, "/hops")), (&before[0], json!([1, 1])));
}

#[test]
fn a_mended_row_is_run_again_but_a_result_goes_only_when_asked() {
    let sandbox = sandbox_with([quick_row(0), with(quick_row(1), "steps", 0)]);
    sandbox.run(BATCH).assert_exit(1);
    sandbox.write("in.jsonl", json_lines([quick_row(0), quick_row(1)]));
    sandbox.run(BATCH).assert_exit(0);
    let before = sandbox.read("out.jsonl");
    sandbox.write("in.jsonl", json_lines([with(quick_row(0), "steps", 2), quick_row(1)]));
    sandbox.run(BATCH).assert_refused(&["the row 0, which has changed", "--discard-stale"]);
    assert_eq!(sandbox.read("out.jsonl"), before);
    sandbox.run(&format!("{BATCH} --discard-stale")).assert_exit(0);
    assert_eq!(column(&results(&sandbox), "/settings/steps"), json!([2, 5]));
}

fn picture_row(id: usize, image: &str) -> Value {
    json!({"custom_id": id, "image": image, "max_hops": 1})
}

#[test]
fn a_result_is_stale_once_its_picture_has_changed() {
    let sandbox = sandbox_with([picture_row(0, "same.png"), picture_row(1, "changed.png"), picture_row(2, "gone.png")]);
    let batch = format!("{BATCH} --pictures pictures");
    ["same", "changed", "gone"]
        .iter()
        .for_each(|name| sandbox.write(&format!("pictures/{name}.png"), golden("lake4.png")));
    sandbox.run(&batch).assert_exit(0);
    let before = results(&sandbox);
    sandbox.write("pictures/same.png", golden("lake4.png"));
    sandbox.write("pictures/changed.png", golden("maze5.png"));
    std::fs::remove_file(sandbox.path("pictures/gone.png")).unwrap();
    for line in [&batch, &format!("{batch} --dry-run"), "merge -i in.jsonl -o all --pictures pictures out.jsonl"] {
        sandbox.run(line).assert_refused(&[r#"the row 1, whose picture "changed.png" has changed (stale lines: 1)"#]);
    }
    sandbox.run(&format!("{batch} --discard-stale")).assert_exit(0);
    let after = results(&sandbox);
    assert_eq!(
        (column(&after, "/task"), &after[0], &after[2]),
        (json!(["lake", "maze", "lake"]), &before[0], &before[2])
    );
}

#[test]
fn a_row_whose_picture_was_mended_or_has_arrived_is_run_again() {
    let sandbox = sandbox_with([picture_row(0, "lake.png"), picture_row(1, "late.png")]);
    sandbox.write("lake.png", &golden("lake4.png")[..50]);
    sandbox.run(BATCH).assert_exit(1);
    ["lake.png", "late.png"].iter().for_each(|name| sandbox.write(name, golden("lake4.png")));
    sandbox.run(BATCH).assert_exit(0);
}

#[test]
fn one_changed_byte_in_any_file_that_loading_reads_is_another_model() {
    let (sandbox, batch) = (Sandbox::with_model(), format!("{BATCH} --model model"));
    sandbox.write("in.jsonl", json_lines([quick_row(0)]));
    sandbox.run(&batch).assert_exit(0);
    sandbox.write("model/controller/trainer_state.json", "{}");
    sandbox.run(&batch).assert_exit(0);
    for file in [
        "controller/model.safetensors",
        "text_encoder/model.safetensors",
        "controller/tokenizer_config.json",
        "specflow.json",
    ] {
        let (file, original) = (format!("model/{file}"), sandbox.read(&format!("model/{file}")));
        let (last, start) = original.split_last().unwrap();
        let ending = if file.ends_with(".json") { vec![*last, b' '] } else { vec![last ^ 1] };
        sandbox.write(&file, [start, &ending].concat());
        sandbox.run(&batch).assert_refused(&["other settings: --model"]);
        sandbox.write(&file, original);
    }
}

#[test]
fn other_settings_are_refused_but_a_moved_model_is_not() {
    let sandbox = Sandbox::with_model();
    sandbox.write("in.jsonl", json_lines([quick_row(0)]));
    sandbox.run(&format!("{BATCH} --guidance 1.1")).assert_exit(0);
    let run = |flags| sandbox.run(&format!("{BATCH} --guidance 1.1 {flags}"));
    run("--model model --max-num-seqs 1").assert_exit(0);
    run("--seed 1 --steps 3").assert_refused(&["other settings", "--seed 0, not 1", "--steps unset, not 3"]);
    run("--quantization fp8").assert_refused(&["--quantization unset", "fp8"]);
    run("--shard-index 0 --num-shards 2").assert_refused(&["--num-shards 1, not 2"]);
    sandbox.write("lora.safetensors", std::fs::read(crate::support::test_file("fixtures/lora.safetensors")).unwrap());
    run("--lora lora.safetensors").assert_refused(&["--lora unset"]);
}

#[test]
fn a_file_that_is_not_results_is_left_alone() {
    let sandbox = sandbox_with([quick_row(0)]);
    std::fs::hard_link(sandbox.path("in.jsonl"), sandbox.path("alias")).unwrap();
    for (output, cause) in [("alias", "it is the input"), ("lake.txt", "cannot tell how lake.txt was made")] {
        let before = sandbox.read(output);
        sandbox.run(&format!("batch -i in.jsonl -o {output} --device cpu --discard-stale")).assert_refused(&[cause]);
        assert_eq!(sandbox.read(output), before);
    }
}
