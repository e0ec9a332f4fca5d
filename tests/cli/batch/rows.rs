//! The kinds of rows, good and bad.

use super::*;
use crate::sandbox::{LAKE_PLAN, assert_fields, assert_in_order, golden};

#[test]
fn a_level_and_a_picture_beside_the_input_get_the_fields_of_solve() {
    let (sandbox, level) = (Sandbox::new(), String::from_utf8(golden("lake4.txt")).unwrap());
    let metadata = json!({"split": "test", "weight": 0.1});
    let rows = [
        json!({"custom_id": "text", "level": level, "seed": 0, "metadata": metadata}),
        json!({"custom_id": 7, "image": "lake.png", "prompt": "Cross the lake."}),
    ];
    sandbox.write("data/in.jsonl", json_lines(rows));
    sandbox.write("data/lake.png", golden("lake4.png"));
    sandbox.run("batch -i data/in.jsonl -o out.jsonl --device cpu").assert_exit(0);
    let results = without_costs(results(&sandbox));
    assert_fields(&results[0], without_costs(vec![sandbox.run("solve lake.txt --json").json(0)]).remove(0));
    assert_fields(&results[0], json!({"custom_id": "text", "metadata": metadata}));
    assert_fields(&results[1], json!({"custom_id": 7, "plan": LAKE_PLAN}));
}

#[test]
fn a_rows_settings_win_over_the_flags_and_its_seed_follows_its_id() {
    let sandbox = sandbox_with([quick_row("a"), with(quick_row("b"), "steps", 2.0), with(quick_row("c"), "seed", 9)]);
    let run = |seed| {
        let run = sandbox.run(&format!("batch -i in.jsonl -o - --device cpu --steps 3 --seed {seed}"));
        parse_results(run.assert_exit(0).stdout.as_bytes())
    };
    let [first, second] = [1, 2].map(run);
    assert_eq!(column(&first, "/settings/steps"), json!([3, 2, 3]));
    let [first, second] = [first, second].map(|results| column(&results, "/settings/seed"));
    assert!(first[0] != first[1] && first[0] != second[0] && first[2] == 9 && second[2] == 9, "{first} {second}");
}

#[test]
fn a_choice_may_have_any_letter_case_and_a_text_keeps_its_own() {
    let sandbox = sandbox_with([with(with(quick_row(0), "schedule", "Linear"), "negative_prompt", "Blur")]);
    sandbox.run(BATCH).assert_exit(0);
    assert_fields(&results(&sandbox)[0]["settings"], json!({"schedule": "linear", "negative_prompt": "Blur"}));
}

#[test]
fn a_dry_run_finds_a_row_that_the_engine_would_refuse() {
    let sandbox = sandbox_with([quick_row(0)]);
    let batch = format!("{BATCH} --max-model-len 20");
    let foreseen = parse_results(sandbox.run(&format!("{batch} --dry-run")).assert_exit(1).stdout.as_bytes());
    sandbox.run(&batch).assert_exit(1);
    assert_errors(&foreseen, &["too long"]);
    assert_eq!(foreseen, results(&sandbox));
}

fn sandbox_with_bad_rows() -> (Sandbox, Vec<&'static str>) {
    let bad = [
        (quick_row("good"), r#"an earlier row has the custom_id "good""#),
        (json!({"Custom_ID": "a"}), r#"no custom_id, only ["Custom_ID"]"#),
        (quick_row(1.5), "custom_id must be"),
        (json!([1]), "not one JSON object"),
        (with(quick_row(1), "stpes", 3), r#"unknown fields ["stpes"]"#),
        (with(quick_row(2), "steps", "3"), "bad `steps`: invalid type"),
        (with(quick_row(3), "steps", 0), "steps is 0"),
        (with(quick_row(4), "level", "SFF\nFFF"), "bad level"),
        (json!({"custom_id": 5}), "a level or an image"),
        (json!({"custom_id": 6, "image": "missing.png"}), "cannot read missing.png"),
        (json!({"custom_id": 7, "image": "."}), "not a regular file"),
    ];
    let (rows, causes): (Vec<_>, _) = bad.into_iter().unzip();
    (sandbox_with([quick_row("good")].into_iter().chain(rows)), causes)
}

#[test]
fn bad_rows_name_their_cause_and_the_job_goes_on() {
    let (sandbox, causes) = sandbox_with_bad_rows();
    assert_in_order(&sandbox.run(BATCH).assert_exit(1).stderr, &["warning: line 2: ", "1 done, 11 failed"]);
    let results = results(&sandbox);
    assert_errors(&results[1..], &causes);
    assert_eq!(column(&results[..2], "/custom_id"), json!(["good", null]));
    assert_eq!(results[0]["hops"], 1);
}

#[test]
fn a_dry_run_finds_the_same_rows_and_writes_nothing() {
    let (sandbox, causes) = sandbox_with_bad_rows();
    let run = sandbox.run(&format!("{BATCH} --dry-run --out pictures"));
    assert_in_order(&run.assert_exit(1).stderr, &["of weights", "0 done, 11 failed, 1 to run"]);
    assert_errors(&parse_results(run.stdout.as_bytes()), &causes);
    assert_eq!(sandbox.path("").read_dir().unwrap().count(), 2);
    sandbox.run(&format!("{BATCH} --dry-run --max-model-len 268435456")).assert_refused(&["too little cpu memory"]);
}

#[test]
fn a_stuck_row_becomes_an_error_row() {
    let sandbox = sandbox_with([endless_row()]);
    sandbox.run(&format!("{BATCH} --row-timeout 0.001")).assert_exit(1);
    assert_eq!(column(&results(&sandbox), "/error/code"), json!(["timeout"]));
}

#[test]
fn an_openai_line_gets_an_openai_result() {
    let line = |id, url| {
        let messages = [json!({"role": "user", "content": String::from_utf8(golden("lake4.txt")).unwrap()})];
        json!({"custom_id": id, "method": "POST", "url": url, "body": {"messages": messages, "logprobs": true}})
    };
    let sandbox = sandbox_with([line("a", "/v1/chat/completions"), line("b", "/v1/embeddings")]);
    sandbox.run(BATCH).assert_exit(1);
    let results = results(&sandbox);
    let choice = &results[0]["response"]["body"]["choices"][0];
    assert_eq!(choice["message"]["content"], LAKE_PLAN.join(" "));
    assert!(choice["logprobs"]["content"][0]["logprob"].is_number(), "{choice}");
    assert_eq!(column(&results, "/response/status_code"), json!([200, null]));
    assert_fields(&results[0], json!({"custom_id": "a", "error": null}));
    assert_fields(&results[1], json!({"custom_id": "b", "response": null}));
    assert_errors(&results[1..], &["the url must be /v1/chat/completions"]);
}

#[test]
fn a_file_saved_again_on_windows_has_the_same_rows() {
    let sandbox = sandbox_with([quick_row("é"), quick_row("b")]);
    sandbox.run(BATCH).assert_exit(0);
    let text = format!("\u{feff}{}\r\n\r\n  {}", quick_row("é"), quick_row("b"));
    for bytes in [text.encode_utf16().flat_map(u16::to_le_bytes).collect(), text.into_bytes()] {
        sandbox.write("in.jsonl", bytes);
        assert_in_order(&sandbox.run(BATCH).assert_exit(0).stderr, &["resuming: 2 done, 0 failed;"]);
    }
}

#[test]
fn a_file_of_another_kind_is_refused_whole() {
    let sandbox = Sandbox::new();
    for (text, cause) in [
        ("\n", "has no rows"),
        ("custom_id,level\na,SG\n", "has no rows: line 1: not one JSON object"),
        ("[\n{\"custom_id\": 1},\n]\n", "one JSON array"),
        ("[{\"custom_id\": 1}]", "one JSON array"),
        ("PAR1\x15\x04", "a Parquet file"),
        ("{\"custom_id\": 1}\r{\"custom_id\": 2}\r", "CR alone"),
    ] {
        sandbox.write("in.jsonl", text);
        sandbox.run(BATCH).assert_refused(&[cause]);
    }
    assert!(!sandbox.path("out.jsonl").exists());
}
