//! `dataset`, as files and as a stream.

use std::collections::HashSet;
use std::io::Read;
use std::process::Stdio;

use serde_json::{Value, json};
use specflow::tasks::{Level, Split};

use crate::sandbox::{Sandbox, assert_fields, golden};

fn rows(lines: &str) -> Vec<Value> {
    lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn streamed(sandbox: &Sandbox, flags: &str) -> Vec<Value> {
    rows(&sandbox.run(&format!("dataset {flags}")).assert_exit(0).stdout)
}

fn inline(picture: &Value) -> Vec<u8> {
    data_url::DataUrl::process(picture.as_str().unwrap()).unwrap().decode_to_vec().unwrap().0
}

fn picture(url: &Value) -> image::RgbImage {
    specflow::picture::decode(&inline(url)).unwrap()
}

fn levels(sandbox: &Sandbox, flags: &str) -> Vec<Level> {
    let level = |row: &Value| Level::from_picture(&picture(&row["first"])).unwrap();
    streamed(sandbox, &format!("--style whole {flags}")).iter().map(level).collect()
}

#[test]
fn an_episodes_rows_follow_on_from_each_other() {
    let sandbox = Sandbox::new();
    sandbox.write("room.txt", golden("room5.txt"));
    sandbox.run("dataset room.txt --style detail --out data").assert_exit(0);
    let rows = rows(&String::from_utf8(sandbox.read("data/hops.jsonl")).unwrap());
    let expected: Value = serde_json::from_slice(&golden("room5.json")).unwrap();
    let thoughts = expected["thoughts"].as_array().unwrap();
    assert_eq!(rows.len(), thoughts.len());
    for (hop, row) in rows.iter().enumerate() {
        let (query, trace, first) = (&expected["query"], &thoughts[..hop], &rows[0]["before"]);
        assert_fields(
            row,
            json!({"hop": hop, "query": query, "trace": trace, "thought": thoughts[hop], "first": first}),
        );
        assert_eq!(row.get("after"), rows.get(hop + 1).map(|next| &next["before"]));
        assert_eq!(row.get("after").is_some(), row.get("guide").is_some());
    }
    for (saved, streamed) in rows.iter().zip(streamed(&sandbox, "room.txt")) {
        assert_eq!(sandbox.read(&format!("data/{}", saved["before"].as_str().unwrap())), inline(&streamed["before"]));
    }
}

#[test]
fn no_training_level_is_one_that_eval_generates() {
    let sandbox = Sandbox::new();
    // There are so few of these that other seeds alone would not keep them apart.
    let [train, test] = ["--seed 1", "--seed 2 --split test"]
        .map(|flags| levels(&sandbox, &format!("--task maze --size 2 --count 300 {flags}")));
    let digests = |levels: &[Level]| levels.iter().map(Level::digest).collect::<HashSet<_>>();
    assert_eq!(digests(&train).len() + digests(&test).len(), 4 * 12);
    assert!(train.iter().all(|level| level.split() == Split::Train) && digests(&train).is_disjoint(&digests(&test)));

    let test = levels(&sandbox, "--task maze --size 3 --count 4 --seed 5 --split test");
    sandbox.write("test.txt", test.iter().map(|level| format!("{level}\n")).collect::<String>());
    let [given, generated] = ["test.txt", "--task maze --size 3 --count 4 --seed 5"]
        .map(|levels| sandbox.run(&format!("eval {levels} --json")).json(0));
    assert_fields(&given, json!({"mean_flops": generated["mean_flops"], "mean_hops": generated["mean_hops"]}));
}

#[test]
fn excluded_levels_are_left_out() {
    let (sandbox, flags) = (Sandbox::new(), "--task lake --size 2 --count 100");
    let unwanted = levels(&sandbox, flags).remove(0);
    sandbox.write("benchmark/lake.txt", unwanted.to_string());
    let others = levels(&sandbox, &format!("{flags} --exclude benchmark"));
    assert!(others.len() == 100 && !others.contains(&unwanted));
}

#[test]
fn a_sample_is_one_row_of_each_episode_that_its_part_can_use() {
    let (sandbox, flags) = (Sandbox::new(), "--size 5,1x9 --count 60 --unsolvable 0.3 --style detail");
    let all = streamed(&sandbox, flags);
    let [flow, controller] = ["flow", "controller"].map(|part| streamed(&sandbox, &format!("{flags} --sample {part}")));
    assert!(flow.len() == 60 && flow.iter().all(|row| row["guide"].is_string() && row["after"].is_string()));
    assert!(flow.iter().any(|row| row.get("thought").is_none()));
    assert!(controller.len() == 60 && controller.iter().all(|row| row["previous"].is_string() == (row["hop"] != 0)));
    for row in flow.iter().filter(|row| row.get("thought").is_some()).chain(&controller) {
        let whole = all.iter().position(|other| other["episode"] == row["episode"] && other["hop"] == row["hop"]);
        for (name, value) in row.as_object().unwrap() {
            let expected =
                if name == "previous" { &all[whole.unwrap() - 1]["before"] } else { &all[whole.unwrap()][name] };
            match ["first", "previous", "before", "after"].contains(&name.as_str()) {
                true => assert!(picture(value) == picture(expected), "{name}"),
                false => assert_eq!(value, expected),
            }
        }
    }
}

#[test]
fn the_seed_decides_the_rows_whatever_the_threads() {
    let sandbox = Sandbox::new();
    let rows = |seed, threads| {
        let mut command = sandbox.command(&format!("dataset --count 40 --size 4 --sample flow --seed {seed}"));
        command.env("RAYON_NUM_THREADS", threads).output().unwrap().stdout
    };
    assert!(rows(1, "1") == rows(1, "3") && rows(1, "1") != rows(2, "1"));
}

#[test]
fn an_endless_stream_ends_with_its_reader() {
    let mut child = Sandbox::new().command("dataset --count 1000000000000").stdout(Stdio::piped()).spawn().unwrap();
    child.stdout.take().unwrap().read_exact(&mut [0; 100]).unwrap();
    assert!(child.wait().unwrap().success());
}

#[test]
fn what_cannot_be_made_is_refused_and_nothing_is_overwritten() {
    let sandbox = Sandbox::new();
    sandbox.write("mine/hops.jsonl", "mine");
    for (flags, cause) in [
        ("--out mine", "not empty"),
        ("--task room --size 1x9", "a room needs sides"),
        ("--size 8,65", "its size is 65"),
        ("--unsolvable 1.5", "share"),
        ("--exclude missing", "missing"),
        ("lake.txt --count 3", "--count"),
    ] {
        sandbox.run(&format!("dataset {flags}")).assert_refused(&[cause]);
    }
    assert_eq!(sandbox.read("mine/hops.jsonl"), b"mine");
}
