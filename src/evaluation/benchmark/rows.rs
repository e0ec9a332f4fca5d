//! Streams the rows of a JSON Lines file or of one JSON array.

use std::fmt;
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::marker::PhantomData;
use std::ops::ControlFlow;
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use encoding_rs_io::DecodeReaderBytesBuilder;
use serde::de::{DeserializeOwned, Deserializer, Error, SeqAccess, Visitor};

use super::{Question, Sink};
use crate::signature::refuse_unreadable;

/// UTF-8 without its byte-order mark, also from the UTF-16 that PowerShell writes.
pub(super) fn open_text(path: &Path) -> Result<impl BufRead + use<>> {
    let mut file = BufReader::new(File::open(path)?);
    refuse_unreadable(file.fill_buf()?)?;
    Ok(BufReader::new(DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(file)))
}

/// `questions` gets each of the first `limit` rows with its number, which counts from 1 and skips blank lines.
pub(super) fn read<Row: DeserializeOwned>(
    path: &Path,
    limit: usize,
    questions: impl Fn(usize, Row) -> Result<Vec<Question>>,
    sink: Sink,
) -> Result<()> {
    let in_file = || format!("cannot read {}", path.display());
    let (mut number, mut stopped) = (0, None);
    let mut take = |row, line: Option<usize>| {
        number += 1;
        let place = || line.map_or(format!("row {number}"), |line| format!("line {line}"));
        let made = questions(number, row).with_context(place).with_context(in_file);
        let taken = made.and_then(|made| made.into_iter().try_for_each(&mut *sink));
        if taken.is_ok() && number < limit {
            return ControlFlow::Continue(());
        }
        stopped = Some(taken);
        ControlFlow::Break(())
    };
    let parsed = open_text(path).and_then(|text| match holds_an_array(path)? {
        true => read_array(text, |row| take(row, None)),
        false => read_lines(text, |row, line| take(row, Some(line))),
    });
    // To the parser, an array that was left early looks broken.
    stopped.unwrap_or_else(|| parsed.with_context(in_file))
}

fn holds_an_array(path: &Path) -> Result<bool> {
    let first = open_text(path)?.bytes().find(|byte| !byte.as_ref().is_ok_and(u8::is_ascii_whitespace));
    Ok(first.transpose()? == Some(b'['))
}

fn read_lines<Row: DeserializeOwned>(
    text: impl BufRead,
    mut take: impl FnMut(Row, usize) -> ControlFlow<()>,
) -> Result<()> {
    for (content, line) in text.lines().zip(1..) {
        let content = content.with_context(|| format!("line {line}"))?;
        // Files that were joined have byte-order marks in their middle.
        let content = content.trim_start_matches('\u{feff}');
        if content.trim().is_empty() {
            continue;
        }
        let row = serde_json::from_str(content).map_err(|error| {
            anyhow!("line {line}: {}", error.to_string().replace(" at line 1 column ", " at column "))
        })?;
        if take(row, line).is_break() {
            break;
        }
    }
    Ok(())
}

fn read_array<Row: DeserializeOwned>(text: impl BufRead, take: impl FnMut(Row) -> ControlFlow<()>) -> Result<()> {
    let mut parser = serde_json::Deserializer::from_reader(text);
    parser.deserialize_seq(EachRow(take, PhantomData))?;
    Ok(parser.end()?)
}

struct EachRow<Take, Row>(Take, PhantomData<Row>);

impl<'de, Row: DeserializeOwned, Take: FnMut(Row) -> ControlFlow<()>> Visitor<'de> for EachRow<Take, Row> {
    type Value = ();

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("an array of rows")
    }

    fn visit_seq<Rows: SeqAccess<'de>>(mut self, mut rows: Rows) -> Result<(), Rows::Error> {
        for number in 1_usize.. {
            let row = rows.next_element().map_err(|error| Error::custom(format_args!("row {number}: {error}")))?;
            if row.is_none_or(|row| self.0(row).is_break()) {
                break;
            }
        }
        Ok(())
    }
}
