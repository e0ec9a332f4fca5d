//! `specflow batch` and `specflow merge`.

mod adapters;
mod edits;
#[cfg(unix)]
mod interruptions;
mod questions;
mod resume;
mod rows;
mod shards;

use serde_json::{Value, json};

use crate::sandbox::Sandbox;

const BATCH: &str = "batch -i in.jsonl -o out.jsonl --device cpu";
const LAKE: &str = "SFF\nHHF\nFFG";

/// One thought and no picture.
fn quick_row(id: impl Into<Value>) -> Value {
    json!({"custom_id": id.into(), "level": LAKE, "max_hops": 1})
}

/// It runs for far longer than any test waits.
fn endless_row() -> Value {
    json!({"custom_id": "endless", "level": LAKE, "steps": 1000, "schedule": "dense"})
}

fn with(mut row: Value, name: &str, value: impl Into<Value>) -> Value {
    row[name] = value.into();
    row
}

fn json_lines(rows: impl IntoIterator<Item = Value>) -> String {
    rows.into_iter().map(|row| format!("{row}\n")).collect()
}

fn sandbox_with(rows: impl IntoIterator<Item = Value>) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("in.jsonl", json_lines(rows));
    sandbox
}

/// In the order of the input.
fn parse_results(text: &[u8]) -> Vec<Value> {
    let mut results: Vec<Value> =
        str::from_utf8(text).unwrap().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    results.sort_by_key(|result| result["line"].as_u64());
    results
}

fn results(sandbox: &Sandbox) -> Vec<Value> {
    parse_results(&sandbox.read("out.jsonl"))
}

fn column(results: &[Value], pointer: &str) -> Value {
    results.iter().map(|result| result.pointer(pointer).cloned()).collect()
}

/// Costs depend on a row's neighbours, with which it shares passes and prefixes.
fn without_costs(results: Vec<Value>) -> Vec<Value> {
    results.into_iter().map(|result| with(with(result, "seconds", ()), "flops", ())).collect()
}

#[track_caller]
fn assert_errors(results: &[Value], causes: &[&str]) {
    assert_eq!(results.len(), causes.len(), "{results:#?}");
    for (result, cause) in results.iter().zip(causes) {
        assert!(result["error"]["message"].as_str().is_some_and(|text| text.contains(cause)), "{cause} in {result}");
    }
}
