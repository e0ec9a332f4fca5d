//! VSP's table of a lake: a `Col k` header, then rows labelled `Row k`.

use anyhow::{Result, bail, ensure};

use super::prose::is_prose;
use super::{Line, assemble, words};
use crate::tasks::{Cell, Kind, Level, Task, check_side};

/// Whether the line starts with a table's first column label or with a row label.
pub(super) fn is_part(text: &str) -> bool {
    ["col", "row"].iter().any(|label| take_label(&mut words(text), label).is_some())
}

/// The table at the start of `lines`, and how many lines it takes.
pub(super) fn parse(lines: &[Line]) -> Result<(Level, usize)> {
    let header = &lines[0];
    let (mut labels, mut cols) = (words(header.text).peekable(), 0);
    while labels.peek().is_some() {
        cols += 1;
        ensure!(take_label(&mut labels, "col") == Some(cols), "{header}: the table's header lacks `Col {cols}`");
    }
    let is_markdown_rule = |line: &Line| words(line.text).flat_map(str::chars).all(|c| c == '-' || c == ':');
    let body = &lines[1 + usize::from(lines.get(1).is_some_and(is_markdown_rule))..];
    let mut rows = Vec::new();
    for line in body {
        let mut words = words(line.text);
        let Some(number) = take_label(&mut words, "row") else { break };
        ensure!(number == rows.len() + 1, "{line}: expected `Row {}`, not `Row {number}`", rows.len() + 1);
        check_side(cols.max(number), &line.to_string())?;
        let row = words.map(|word| cell(word, line)).collect::<Result<Vec<_>>>()?;
        ensure!(row.len() == cols, "{line}: ragged rows: this one has {} cells and the header has {cols}", row.len());
        rows.push(row);
    }
    if let Some(next) = body.get(rows.len()) {
        let is_attached = next.follows(&lines[lines.len() - body.len() + rows.len() - 1]);
        let has_cells = words(next.text).skip(1).any(|word| cell(word, next).is_ok());
        let is_apart = !is_attached || is_part(next.text) || (is_prose(next.text) && !has_cells);
        ensure!(is_apart, "{next}: expected `Row {}`", rows.len() + 1);
    }
    ensure!(!rows.is_empty(), "{header}: the table has no rows");
    Ok((assemble(Task::Lake, &rows, body)?, lines.len() - body.len() + rows.len()))
}

/// The number of a label such as `Row 3` or `row3`.
fn take_label<'a>(words: &mut impl Iterator<Item = &'a str>, label: &str) -> Option<usize> {
    let (name, number) = words.next()?.split_at_checked(label.len())?;
    let number = if number.is_empty() { words.next()? } else { number };
    number.parse().ok().filter(|_| name.eq_ignore_ascii_case(label))
}

fn cell(word: &str, line: &Line) -> Result<Cell> {
    Ok(Cell::from(match word {
        "@" => Kind::Start,
        "*" => Kind::Goal,
        "#" => Kind::Hole,
        "_" => Kind::Floor,
        _ => bail!("{line}: unknown character in {:?}; a table's cells are @ * # _", format!("{word:.16}")),
    }))
}
