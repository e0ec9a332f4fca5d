//! Properties of the row parser and of resuming, which need no model.

use std::collections::HashSet;
use std::fs;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use serde_json::{Value, json};

use super::answer::{Answer, Failure, Recorded};
use super::files::Folders;
use super::fingerprint::Fingerprint;
use super::lines::lines;
use super::results::Results;
use super::row::Row;
use super::{Resume, Shard, input};
use crate::engine::Model;
use crate::solver::Overrides;

fn parse(text: impl AsRef<[u8]>) -> Vec<Row> {
    lines(text.as_ref(), 4096).filter_map(|line| Row::parse(&line.unwrap())).collect()
}

fn result_line(row: Row) -> String {
    let result = row.fields.map(|_| json!({"answer": "é"})).map_err(Failure::Invalid);
    Answer { label: row.label, result }.into_line().unwrap()
}

/// Arbitrary bytes, or a row with one byte changed.
fn any_line() -> impl Strategy<Value = Vec<u8>> {
    let row = br#"{"custom_id": "a", "level": "SF\nFG", "metadata": [1.5, {"k": null}]}"#;
    let damaged = (0..row.len(), any::<u8>()).prop_map(|(at, byte)| [&row[..at], &[byte], &row[at + 1..]].concat());
    prop_oneof![prop::collection::vec(any::<u8>(), 0..40), damaged]
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(5), failure_persistence: None, ..Config::default() })]

    #[test]
    fn any_line_that_is_not_blank_gets_one_line_that_reads_back(text in prop::collection::vec(any_line(), 0..8)) {
        let text = text.join(&b'\n');
        let rows = parse(&text);
        prop_assert_eq!(rows.len(), text.split(|&byte| byte == b'\n').filter(|line| !line.trim_ascii().is_empty()).count());
        for row in rows {
            let (hash, is_bad, line) = (row.label.hash, row.fields.is_err(), result_line(row));
            let recorded: Recorded = serde_json::from_str(&line).unwrap();
            prop_assert_eq!((recorded.row_hash, recorded.error.is_some(), line.find('\n')), (hash, is_bad, Some(line.len() - 1)));
        }
    }

    #[test]
    fn a_rows_hash_follows_its_content_and_not_its_spelling(id in ".{1,20}", level in ".*", number in -1e30..1e30) {
        let [id, other, level] = [id, format!("{level}."), level].map(Value::from);
        let rows = parse(format!(
            "{}\n\u{feff} {{ \"metadata\": {number:e}, \"image\": null, \"level\" : {level},\t\"custom_id\":{id} }} \r\n\n{}",
            json!({"custom_id": id, "level": level, "metadata": number}),
            json!({"custom_id": id, "level": other, "metadata": number}),
        ));
        prop_assert!(rows.iter().all(|row| row.key == rows[0].key && row.label.metadata.as_ref().unwrap().get().parse() == Ok(number)));
        prop_assert!(rows[0].label.hash == rows[1].label.hash && rows[0].label.hash != rows[2].label.hash);
    }

    #[test]
    fn resuming_after_a_cut_at_any_byte_gives_each_row_one_line(
        ids in prop::collection::vec(prop::option::of(0..6), 0..8),
        cut in any::<prop::sample::Index>(),
        retry_errors: bool,
    ) {
        let folder = tempfile::tempdir().unwrap();
        let [source, output] = ["in", "out"].map(|name| folder.path().join(name));
        fs::write(&source, [Some(0)].iter().chain(&ids).map(|id| format!("{}\n", json!({"custom_id": id}))).collect::<String>()).unwrap();
        let fingerprint = Fingerprint::new(&Model::nano().unwrap().without_flow().without_controller(), (&Overrides::default(), &Default::default()), 1, Shard::WHOLE).unwrap();
        let run = || {
            let (mut pending, mut results) = (input::survey(&source, Shard::WHOLE, &Folders::new(&source, None, None)).unwrap(), Results::lock(&output, &source).unwrap());
            results.resume(&fingerprint, &mut pending, folder.path(), Resume { retry_errors, discard_stale: false }).unwrap();
            for row in input::rows(&source, Shard::WHOLE).unwrap().map(Result::unwrap).filter(|row| pending.contains_key(&row.label.hash)) {
                results.append(&result_line(row)).unwrap();
            }
            fs::read_to_string(&output).unwrap()
        };
        let whole = run();
        fs::write(&output, &whole.as_bytes()[..cut.index(whole.len() + 1)]).unwrap();
        let resumed = run();
        prop_assert_eq!(resumed.lines().count(), ids.len() + 1);
        prop_assert_eq!(resumed.lines().collect::<HashSet<_>>(), whole.lines().collect::<HashSet<_>>());
    }
}

#[test]
fn a_line_past_the_limit_is_one_bad_row_and_the_next_is_whole() {
    let rows = parse(format!("{}\n{{\"custom_id\": 1}}", "x".repeat(10_000)));
    assert!(rows[0].fields.as_ref().unwrap_err().to_string().contains("past the limit"));
    assert_eq!((rows.len(), rows[1].label.line, &rows[1].label.custom_id), (2, 2, &json!(1)));
}

/// Results on disk, seeds and shards all depend on these. The values are from Python's hashlib.
#[test]
fn hashes_do_not_change_between_releases() {
    let row = &parse(r#"{"level": "SG", "custom_id": "a"}"#)[0];
    assert_eq!([row.key, row.label.hash].map(String::from), ["d7fe8b5c4a504869", "8a07cdd3936faa86"]);
}

#[test]
fn metadata_is_copied_as_it_was_written() {
    let metadata = r#"{"id": 18446744073709551617, "share": 0.10000000000000000001, "z": 1e2, "a": null}"#;
    let line = result_line(parse(format!(r#"{{"custom_id": 1, "metadata": {metadata}}}"#)).remove(0));
    assert!(line.contains(&format!(r#""metadata":{metadata},"#)), "{line}");
}
