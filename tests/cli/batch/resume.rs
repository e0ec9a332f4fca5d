//! Running again over results that are there.

use super::*;
use crate::sandbox::{assert_in_order, golden};
use crate::support::test_file;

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
    let sandbox = sandbox_with([quick_row(0), json!({"custom_id": 1, "image": "lake.png", "max_hops": 1})]);
    sandbox.run(BATCH).assert_exit(1);
    let before = results(&sandbox);
    sandbox.write("lake.png", golden("lake4.png"));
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
fn a_row_whose_picture_was_mended_is_run_again() {
    let sandbox = sandbox_with([picture_row(0, "lake.png")]);
    sandbox.write("lake.png", &golden("lake4.png")[..50]);
    sandbox.run(BATCH).assert_exit(1);
    sandbox.write("lake.png", golden("lake4.png"));
    sandbox.run(BATCH).assert_exit(0);
}

#[test]
fn results_without_picture_hashes_resume_and_merge() {
    let (sandbox, stored) = (Sandbox::new(), |name| std::fs::read(test_file("fixtures/batch").join(name)).unwrap());
    ["in.jsonl", "out.jsonl", "out.jsonl.settings"].into_iter().for_each(|name| sandbox.write(name, stored(name)));
    sandbox.write("lake.png", golden("lake4.png"));
    let run = sandbox.run(BATCH);
    assert_in_order(&run.assert_exit(1).stderr, &["resuming: 2 done, 1 failed, 1 to run; lines deleted: 0"]);
    assert!(sandbox.read("out.jsonl").starts_with(&stored("out.jsonl")) && results(&sandbox).len() == 4);
    sandbox.run("merge -i in.jsonl -o all out.jsonl").assert_exit(1);
    assert_eq!(sandbox.read("all"), sandbox.read("out.jsonl"));
}

#[test]
fn other_settings_and_other_weights_are_refused_but_a_moved_model_is_not() {
    let sandbox = Sandbox::with_model();
    sandbox.write("in.jsonl", json_lines([quick_row(0)]));
    sandbox.run(&format!("{BATCH} --guidance 1.1")).assert_exit(0);
    let run = |flags| sandbox.run(&format!("{BATCH} --guidance 1.1 {flags}"));
    run("--model model --max-num-seqs 1").assert_exit(0);
    run("--seed 1 --steps 3").assert_refused(&["other settings", "--seed 0, not 1", "--steps unset, not 3"]);
    run("--quantization fp8").assert_refused(&["--quantization unset", "fp8"]);
    run("--shard-index 0 --num-shards 2").assert_refused(&["--num-shards 1, not 2"]);
    run("--lora lake.txt").assert_refused(&["--lora unset"]);

    let mut weights = sandbox.read("model/controller/model.safetensors");
    let half = weights.len() / 2;
    weights[half..].reverse();
    sandbox.write("model/controller/model.safetensors", weights);
    run("--model model").assert_refused(&["other settings: --model"]);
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
