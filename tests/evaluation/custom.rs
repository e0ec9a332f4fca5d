//! A user's own rows, and how free answers are compared.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};
use specflow::evaluation::benchmark::{Answer, Benchmark, Picture, Question};

use crate::downloads::{jpeg, lines, questions, source};
use crate::sandbox::{Sandbox, assert_in_order};

fn read(sandbox: &Sandbox, content: impl AsRef<[u8]>) -> anyhow::Result<Vec<Question>> {
    sandbox.write("set/pictures/a.jpg", jpeg(0));
    sandbox.write("set/rows.jsonl", content);
    questions(&source(sandbox, Benchmark::Custom, "set/rows.jsonl"))
}

fn row(changes: Value) -> Value {
    let mut row = json!({"image": "pictures/a.jpg", "prompt": "How many cafés?", "answer": 3});
    row.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    row
}

#[test]
fn rows_are_read_however_they_were_saved() {
    let (sandbox, url) = (Sandbox::new(), format!("data:image/jpeg;base64,{}", STANDARD.encode(jpeg(1))));
    let rows = [
        row(json!({"image": "pictures\\a.jpg", "notes": [1]})),
        row(json!({"image": url, "answer": "No", "choices": ["yes", "no"], "group": 7, "custom_id": "mine"})),
    ];
    let (text, clean) = (lines(&rows), read(&sandbox, lines(&rows)).unwrap());
    let facts =
        |at: usize| (&*clean[at].name, &*clean[at].expected, clean[at].choices.len(), clean[at].group.as_deref());
    assert_eq!([facts(0), facts(1)], [("row 1", "3", 0, None), ("mine", "no", 2, Some("7"))]);
    assert_eq!((&*clean[0].text, &clean[1].picture), ("How many cafés?", &Picture::Bytes(jpeg(1))));
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n\r\n"));
    let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for content in [windows.into_bytes(), utf16, serde_json::to_vec_pretty(&rows).unwrap()] {
        assert_eq!(read(&sandbox, content).unwrap(), clean);
    }
}

#[test]
fn a_bad_row_is_named() {
    for (changes, cause) in [
        (json!({"answer": null}), "answer is null"),
        (json!({"answer": ["3", "three"]}), "a text or a number"),
        (json!({"prompt": " "}), "prompt is empty"),
        (json!({"choices": [1, 2]}), "not among the choices"),
        (json!({"choices": [3]}), "only one choice"),
        (json!({"image": "b.jpg"}), "no picture"),
        (json!({"image": "rows.jsonl"}), "not a PNG"),
    ] {
        let error = read(&Sandbox::new(), lines(&[row(json!({})), row(changes)])).unwrap_err();
        assert_in_order(&format!("{error:#}"), &["rows.jsonl", "line 2", cause]);
    }
}

#[test]
fn free_answers_match_apart_from_their_spelling() {
    let is_right = |answer: &str, expected: &str| {
        let (expected, answer) = (expected.into(), Some(answer.into()));
        Answer { question: String::new(), group: None, choices: 0, expected, answer, error: None }.is_correct()
    };
    let same = [
        ("The red  car.", "red car"),
        ("**Three.**", "3"),
        ("3.0", "3"),
        (".5", "0.5"),
        ("Let me see.\nAnswer: (B)", "b"),
        ("2, 3", "2,3"),
        ("ÉTÉ", "été"),
        ("?", "?"),
    ];
    let different = [
        ("There are 3", "3"),
        ("not red", "red"),
        ("-3", "3"),
        (".5", "5"),
        ("3.5", "35"),
        ("A", "the"),
        ("A, B", "B"),
        ("C++", "C"),
        ("", "?"),
        ("12345678901234567891", "12345678901234567892"),
    ];
    assert_eq!(same.iter().find(|(answer, expected)| !is_right(answer, expected)), None);
    assert_eq!(different.iter().find(|(answer, expected)| is_right(answer, expected)), None);
}
