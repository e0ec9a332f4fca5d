//! Rows that ask a language model, and the pictures that rows read and leave.

use super::*;
use crate::sandbox::Run;
use crate::support::test_file;

fn run(sandbox: &Sandbox, model: &str, line: &str) -> Run {
    Run::of(sandbox.command(line).arg("--model").arg(test_file("fixtures").join(model).canonicalize().unwrap()))
}

fn with_picture(sandbox: Sandbox) -> Sandbox {
    sandbox.write("pictures/a b.png", std::fs::read(test_file("fixtures/pictures/wide.png")).unwrap());
    sandbox.write("a.png", sandbox.read("pictures/a b.png"));
    sandbox
}

fn messages(url: &str) -> Value {
    json!([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}]}])
}

fn openai_row(id: usize, url: &str) -> Value {
    let body = json!({"messages": messages(url), "temperature": 0, "max_tokens": 6});
    json!({"custom_id": id, "method": "POST", "url": "/v1/chat/completions", "body": body})
}

#[test]
fn a_plain_row_has_the_result_of_chat() {
    let row = |id| json!({"custom_id": id, "image": "a.png", "prompt": "What?", "seed": 4, "temperature": 0.9, "top_k": -1, "max_tokens": 6});
    let sandbox = with_picture(sandbox_with([
        row(0),
        json!({"custom_id": 1, "messages": messages("a.png"), "seed": 4, "temperature": 0.9, "top_k": 0, "max_completion_tokens": 6}),
        with(row(2), "mm_processor_kwargs", json!({"max_pixels": 4096})),
        with(row(3), "guided_choice", ["cat", "dog"]),
        with(row(4), "steps", 3),
        with(row(5), "presence_penalty", 3),
    ]));
    run(&sandbox, "qwen3-vl", BATCH).assert_exit(1);
    let line = "chat --image a.png -p What? --seed 4 --temperature 0.9 --top-k 0 --max-tokens 6 --device cpu --json";
    let (results, alone) =
        (without_costs(results(&sandbox)), without_costs(vec![run(&sandbox, "qwen3-vl", line).json(0)]));
    for result in &results[..2] {
        assert!(alone[0].as_object().unwrap().iter().all(|(name, value)| result[name] == *value), "{result}");
    }
    let capped = run(&sandbox, "qwen3-vl", &format!("{line} --max-pixels 4096")).json(0);
    assert!(
        capped["token_ids"] == results[2]["token_ids"]
            && capped["prompt_tokens"].as_u64() < alone[0]["prompt_tokens"].as_u64()
    );
    assert!(["cat", "dog"].contains(&results[3]["text"].as_str().unwrap()));
    assert_errors(&results[4..], &["unknown fields [\"steps\"]", "presence penalty"]);
}

#[test]
fn openai_rows_read_files_only_under_the_folder_of_pictures() {
    let sandbox = with_picture(Sandbox::new());
    let url = |name: &str| format!("file://{}", sandbox.path("").canonicalize().unwrap().join(name).display());
    let urls = ["a b.png", &url("pictures/a%20b.png"), "../a.png", &url("a.png"), "http://localhost/a.png"];
    sandbox.write("in.jsonl", json_lines(urls.iter().enumerate().map(|(id, url)| openai_row(id, url))));
    let line = format!("{BATCH} --pictures pictures");
    run(&sandbox, "qwen3-vl", &line).assert_exit(1);
    let results = results(&sandbox);
    let contents = column(&results, "/response/body/choices/0/message/content");
    assert!(contents[0].is_string() && contents[0] == contents[1]);
    assert_errors(&results[2..], &["is not under", "is not under", "no address is read"]);

    sandbox.write("pictures/a b.png", std::fs::read(test_file("fixtures/pictures/tall.png")).unwrap());
    run(&sandbox, "qwen3-vl", &line).assert_refused(&["a b.png", "has changed"]);
}

#[test]
fn with_a_folder_each_episode_keeps_its_pictures() {
    let sandbox = sandbox_with(["a", "A", "../a"].map(|id| with(quick_row(id), "max_hops", 2)));
    sandbox.run(&format!("{BATCH} --out kept")).assert_exit(0);
    let folders = column(&results(&sandbox), "/pictures");
    assert_eq!(
        (&folders[0], sandbox.path("kept/episodes").read_dir().unwrap().count()),
        (&json!("kept/episodes/a"), 3)
    );
    for folder in folders.as_array().unwrap().iter().map(|folder| sandbox.path(folder.as_str().unwrap())) {
        assert!(["hop-000.png", "hop-001.png", "film-strip.png"].iter().all(|name| folder.join(name).is_file()));
    }
}

#[test]
fn the_later_seeds_of_an_edit_have_files_that_no_other_row_may_write() {
    let row = |id: usize, output: &str, seed: u64| json!({"custom_id": id, "image": "a.png", "prompt": "red", "output": output, "seed": seed});
    let sandbox =
        with_picture(sandbox_with([with(row(0, "x.png", 1), "n", 2), row(1, "y.png", 2), row(2, "x-1.png", 3)]));
    let line = format!("{BATCH} --out out --steps 1 --no-resize");
    run(&sandbox, "edit", &line).assert_exit(1);
    assert_eq!(results(&sandbox)[0]["other_outputs"], json!(["out/x-1.png"]));
    assert_errors(&results(&sandbox)[2..], &["an earlier row has the output"]);
    std::fs::remove_file(sandbox.path("out/x-1.png")).unwrap();
    run(&sandbox, "edit", &line).assert_exit(1);
    assert_eq!(sandbox.read("out/x-1.png"), sandbox.read("out/y.png"));
}
