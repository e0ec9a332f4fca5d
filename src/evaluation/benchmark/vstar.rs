//! V*Bench, as folders of pictures with a JSON file each, or as JSON Lines.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use itertools::Itertools;
use serde::Deserialize;
use walkdir::{DirEntry, WalkDir};

use super::files::{PictureRoots, rows_file};
use super::question::{LETTERS, Options};
use super::{Question, Sink, Source, rows};

/// These make up the benchmark, whatever else a download holds.
const SCORED_FOLDERS: [&str; 2] = ["direct_attributes", "relative_position"];
const LINES_FILE: &str = "test_questions.jsonl";

/// Its first option is the right one.
#[derive(Deserialize)]
struct Annotation {
    question: String,
    options: Vec<String>,
}

#[derive(Deserialize)]
struct VstarRecord {
    image: String,
    /// The question, then lines such as `(A) red`, then an instruction.
    text: String,
    category: String,
    label: String,
}

pub(super) fn read(source: &Source, sink: Sink) -> Result<()> {
    let annotations = if source.data.is_dir() { annotation_files(&source.data)? } else { Vec::new() };
    if annotations.is_empty() {
        return read_lines(source, sink);
    }
    annotations.iter().take(source.row_limit()).try_for_each(|file| {
        sink(read_annotation(source, file).with_context(|| format!("cannot read {}", file.display()))?)
    })
}

fn annotation_files(data: &Path) -> Result<Vec<PathBuf>> {
    let mut folders = SCORED_FOLDERS.iter().map(|name| data.join(name)).filter(|folder| folder.is_dir()).collect_vec();
    if folders.is_empty() {
        // A folder's name is its questions' group, and `.` has none.
        folders.push(data.canonicalize()?);
    }
    let is_shown = |entry: &DirEntry| !entry.file_name().as_encoded_bytes().starts_with(b".");
    let walk = |folder| WalkDir::new(folder).min_depth(1).max_depth(2).sort_by_file_name().into_iter();
    let entries = folders.iter().flat_map(|folder| walk(folder).filter_entry(is_shown)).map_ok(DirEntry::into_path);
    let is_json = |path: &PathBuf| path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("json"));
    entries.filter_ok(is_json).try_collect().map_err(Into::into)
}

fn read_annotation(source: &Source, file: &Path) -> Result<Question> {
    let Annotation { question, options } = serde_json::from_reader(rows::open_text(file)?)?;
    let folder = file.parent().and_then(Path::file_name).unwrap_or_default().to_string_lossy();
    let stem = file.file_stem().unwrap_or_default().to_string_lossy();
    let (name, picture) =
        (format!("{folder}/{stem}"), PictureRoots::new(source, file, &["."]).find(&[&folder], &stem)?);
    Options::new(options, 0)?.shuffled(source.seed, &name).ask(&question, name, Some(folder.into()), picture)
}

fn read_lines(source: &Source, sink: Sink) -> Result<()> {
    let file = rows_file(&source.data, &[LINES_FILE]).context("found no folder of pictures with JSON files")?;
    let roots = PictureRoots::new(source, &file, &["."]);
    let question = |number, row: VstarRecord| {
        let (question, options) = split_options(&row.text);
        let label = row.label.trim_matches(['(', ')', ' ']).to_ascii_uppercase();
        let right = LETTERS
            .into_iter()
            .position(|letter| label == letter.to_string())
            .with_context(|| format!("the label is {:?}, but must be an option's letter", row.label))?;
        let (name, picture) = (format!("row {number}"), roots.find(&[], &row.image)?);
        let options = Options::new(options, right)?.shuffled(source.seed, &name);
        Ok(vec![options.ask(&question, name, Some(row.category), picture)?])
    };
    rows::read(&file, source.row_limit(), question, sink)
}

/// The lines before `(A)`, and the texts of the lettered lines.
fn split_options(text: &str) -> (String, Vec<String>) {
    let mut lines = text.lines().map(str::trim).filter(|line| !line.is_empty()).peekable();
    let question = lines.peeking_take_while(|line| !line.starts_with("(A)")).join("\n");
    let options = lines.zip(LETTERS).map_while(|(line, letter)| line.strip_prefix(&format!("({letter})")));
    (question, options.map(String::from).collect())
}
