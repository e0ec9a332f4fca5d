//! Rows that write a picture.

use super::*;
use crate::sandbox::{Run, assert_in_order};
use crate::support::test_file;

fn edit_row(id: usize, output: &str) -> Value {
    json!({"custom_id": id, "images": ["pictures/source.png"], "prompt": "red", "output": output, "seed": 3})
}

#[test]
fn an_edit_writes_what_the_edit_command_does_and_only_inside_its_folder() {
    let outputs = ["a/b.png", "./A/b.png", "../escaped.png", "/escaped.png", "c.txt", "source.png"];
    let sandbox = sandbox_with(outputs.iter().enumerate().map(|(id, output)| edit_row(id, output)));
    let source = std::fs::read(test_file("fixtures/pictures/aligned.png")).unwrap();
    sandbox.write("pictures/source.png", &source);
    let model = test_file("fixtures/edit").canonicalize().unwrap();
    let run = |line: &str| {
        let mut command = sandbox.command(&format!("{line} --steps 2 --no-resize --max-model-len 1024"));
        Run::of(command.arg("--model").arg(&model))
    };
    run(&format!("{BATCH} --out pictures")).assert_exit(1);
    run("edit --image pictures/source.png -p red -o alone.png --seed 3 --device cpu").assert_exit(0);

    let results = results(&sandbox);
    assert_eq!(sandbox.read(results[0]["output"].as_str().unwrap()), sandbox.read("alone.png"));
    assert_errors(
        &results[1..],
        &["an earlier row has the output", "inside --out", "inside --out", ".png", "own pictures"],
    );
    assert!(results[0]["picture_hashes"]["pictures/source.png"].is_string());
    assert!(!sandbox.path("escaped.png").exists() && sandbox.read("pictures/source.png") == source);
}

#[cfg(unix)]
#[test]
fn an_edit_needs_a_folder_and_does_not_follow_a_link_out_of_it() {
    let sandbox = sandbox_with([edit_row(0, "link/a.png")]);
    std::os::unix::fs::symlink("..", sandbox.path("link")).unwrap();
    for (flag, cause) in [("", "an edit needs --out"), ("--out .", "inside --out")] {
        let run = sandbox.run(&format!("{BATCH} --dry-run {flag}"));
        assert_errors(&parse_results(run.assert_exit(1).stdout.as_bytes()), &[cause]);
    }
}

fn fixture(name: &str) -> Vec<u8> {
    std::fs::read(test_file("fixtures").join(name)).unwrap()
}

fn edit_batch(sandbox: &Sandbox, line: &str) -> std::process::Command {
    let mut command = sandbox.command(&format!("{line} --steps 2 --no-resize"));
    command.arg("--model").arg(test_file("fixtures/edit").canonicalize().unwrap());
    command
}

#[test]
fn no_row_writes_over_the_picture_of_another_in_any_shard_or_pipe() {
    let sandbox = sandbox_with([
        edit_row(0, "pictures/b.png"),
        with(edit_row(1, "c.png"), "images", ["./pictures/../pictures/b.png"]),
    ]);
    let picture = fixture("pictures/tall.png");
    ["pictures/source.png", "pictures/b.png"].iter().for_each(|name| sandbox.write(name, &picture));
    let shard = |index| {
        let line = format!("batch -i in.jsonl -o - --device cpu --out . --num-shards 5 --shard-index {index}");
        Run::of(&mut edit_batch(&sandbox, &line)).stdout
    };
    let sharded = parse_results((0..5).map(shard).collect::<String>().as_bytes());
    assert_errors(&sharded[..1], &["another row reads"]);
    let mut piped = edit_batch(&sandbox, "batch -i - -o - --device cpu --out .");
    let piped =
        parse_results(Run::of(piped.stdin(std::fs::File::open(sandbox.path("in.jsonl")).unwrap())).stdout.as_bytes());
    assert_errors(&piped[..1], &["exists already"]);
    assert!(sharded[1]["error"].is_null() && piped[1]["error"].is_null() && sandbox.read("pictures/b.png") == picture);
}

#[test]
fn a_row_whose_output_has_gone_is_run_again() {
    let sandbox = sandbox_with([edit_row(0, "a.png"), edit_row(1, "b.png")]);
    sandbox.write("pictures/source.png", fixture("pictures/tall.png"));
    let run = |out| Run::of(&mut edit_batch(&sandbox, &format!("{BATCH} --out {out}")));
    run("made").assert_exit(0);
    let first = sandbox.read("made/a.png");
    std::fs::rename(sandbox.path("made"), sandbox.path("moved")).unwrap();
    std::fs::remove_file(sandbox.path("moved/a.png")).unwrap();
    assert_in_order(&run("moved").assert_exit(0).stderr, &["resuming: 1 done, 0 failed, 1 to run"]);
    assert!(sandbox.read("moved/a.png") == first && results(&sandbox).len() == 2);
}

#[test]
fn a_batch_with_version_1_of_the_settings_is_checked_upgraded_and_resumed() {
    let sandbox = Sandbox::new();
    for name in ["in.jsonl", "out.jsonl", "out.jsonl.settings"] {
        sandbox.write(name, fixture(&format!("batch/{name}")));
    }
    ["tall.png", "made/done.png"].iter().for_each(|name| sandbox.write(name, fixture("pictures/tall.png")));
    sandbox.write("lora.safetensors", fixture("lora.safetensors"));
    let run = |strength| {
        Run::of(&mut edit_batch(&sandbox, &format!("{BATCH} --out made --lora lora.safetensors:{strength}")))
    };
    run(2).assert_refused(&["other settings: --lora"]);
    assert_in_order(&run(1).assert_exit(1).stderr, &["resuming: 1 done, 1 failed, 1 to run; lines deleted: 0"]);
    assert!(sandbox.read("out.jsonl").starts_with(&fixture("batch/out.jsonl")) && results(&sandbox).len() == 3);
    assert_eq!(serde_json::from_slice::<Value>(&sandbox.read("out.jsonl.settings")).unwrap()["version"], 2);
    assert_in_order(&run(1).assert_exit(1).stderr, &["resuming: 2 done, 1 failed;"]);

    sandbox.write("old.jsonl", sandbox.read("out.jsonl"));
    sandbox.write("old.jsonl.settings", fixture("batch/out.jsonl.settings"));
    sandbox.run("merge -i in.jsonl -o all.jsonl old.jsonl").assert_exit(1);
}

#[test]
fn an_adapters_config_is_part_of_its_identity() {
    let messages = [json!({"role": "user", "content": "hi"})];
    let sandbox = sandbox_with([
        json!({"custom_id": 0, "method": "POST", "url": "/v1/chat/completions", "body": {"messages": messages, "max_tokens": 1}}),
    ]);
    for name in ["adapter_model.safetensors", "adapter_config.json"] {
        sandbox.write(name, fixture(&format!("saved/embedding/{name}")));
    }
    let mut command = sandbox.command(&format!("{BATCH} --controller-lora adapter_model.safetensors --model"));
    Run::of(command.arg(test_file("fixtures/qwen3").canonicalize().unwrap())).assert_exit(0);
    sandbox.write("adapter_config.json", r#"{"lora_alpha": 48}"#);
    Run::of(&mut command).assert_refused(&["other settings: --controller-lora"]);
}
