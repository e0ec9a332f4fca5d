//! Matching the lines of a results file with the rows of the input.

use std::fs::File;
use std::io::{self, BufReader, Seek, Write};
use std::path::Path;

use anyhow::Result;
use itertools::Itertools;
use rayon::prelude::*;

use super::answer::Recorded;
use super::input::Pending;
use super::lines::{Line, lines};
use super::row::MAX_LINE_BYTES;

/// A result holds its row's metadata, and may quote the rest in an error.
const MAX_RESULT_BYTES: u64 = 16 * MAX_LINE_BYTES;

/// The pictures of this many lines are read side by side.
const LINES_AT_ONCE: usize = 256;

/// A line without the bulk of its result.
struct Entry {
    number: u64,
    bytes: u64,
    is_blank: bool,
    recorded: Option<Recorded>,
}

impl From<Line> for Entry {
    fn from(Line { number, bytes, .. }: Line) -> Self {
        let (is_blank, recorded) = (bytes.trim_ascii().is_empty(), serde_json::from_slice(&bytes).ok());
        Self { number, bytes: bytes.len() as u64, is_blank, recorded }
    }
}

#[derive(Debug, Default)]
pub struct Audit {
    pub results: u64,
    pub errors: u64,
    /// The length without a torn last line.
    pub whole_bytes: u64,
    /// The numbers of the lines that must go, rising.
    pub dropped: Vec<u64>,
    /// How many of those may hold work that would be lost, and what is wrong with the first.
    pub stale: u64,
    pub first_stale: Option<String>,
}

impl Audit {
    /// Takes each row that has its line in `file` out of `pending`. Relative paths of pictures start at `pictures`.
    pub fn new(file: &File, pending: &mut Pending, pictures: &Path, retry_errors: bool) -> Result<Self> {
        let mut audit = Self::default();
        for entries in &whole_lines(file)?.map_ok(Entry::from).chunks(LINES_AT_ONCE) {
            let entries: Vec<_> = entries.try_collect()?;
            let changes: Vec<_> = entries
                .par_iter()
                .map(|entry| entry.recorded.as_ref()?.picture_hashes.first_changed(pictures))
                .collect();
            for (entry, changed_picture) in entries.iter().zip(changes) {
                audit.whole_bytes += entry.bytes;
                match &entry.recorded {
                    Some(recorded) => audit.match_row(entry.number, recorded, changed_picture, pending, retry_errors),
                    None if entry.is_blank => audit.dropped.push(entry.number),
                    None => audit.drop_stale(entry.number, "is not a result"),
                }
            }
        }
        Ok(audit)
    }

    fn match_row(
        &mut self,
        line: u64,
        Recorded { custom_id, row_hash, picture_hashes, error }: &Recorded,
        changed_picture: Option<&str>,
        pending: &mut Pending,
        retry_errors: bool,
    ) {
        let presence = pending.get(row_hash).copied();
        let fault = match (changed_picture, presence) {
            (Some(name), _) => Some(format!("whose picture {name:?} has changed")),
            (_, None) => Some("which has changed, has left the input, or has a result already".into()),
            (_, Some(presence)) if usize::from(presence.pictures) > picture_hashes.len() => {
                Some("which has a picture that the result has no hash of".into())
            }
            _ => None,
        };
        match (error, fault) {
            (None, Some(fault)) => self.drop_stale(line, &format!("is for the row {custom_id}, {fault}")),
            (None, None) if presence.is_some_and(|presence| !presence.lacks_output) => {
                pending.remove(row_hash);
                self.results += 1;
            }
            (Some(_), None) if !retry_errors => {
                pending.remove(row_hash);
                self.errors += 1;
            }
            _ => self.dropped.push(line),
        }
    }

    fn drop_stale(&mut self, line: u64, fault: &str) {
        self.dropped.push(line);
        self.stale += 1;
        self.first_stale.get_or_insert_with(|| format!("line {line} {fault}"));
    }

    pub fn copy_kept(&self, file: &File, target: &mut impl Write) -> io::Result<()> {
        whole_lines(file)?.try_for_each(|line| {
            let line = line?;
            if self.dropped.binary_search(&line.number).is_ok() { Ok(()) } else { target.write_all(&line.bytes) }
        })
    }
}

/// A last line without its end was cut short, even if it happens to parse.
fn whole_lines(mut file: &File) -> io::Result<impl Iterator<Item = io::Result<Line>>> {
    file.rewind()?;
    let is_torn = |line: &Line| !line.is_too_long && !line.bytes.ends_with(b"\n");
    Ok(lines(BufReader::new(file), MAX_RESULT_BYTES).filter(move |line| !line.as_ref().is_ok_and(is_torn)))
}
