//! A letter for each cell: Gymnasium's lakes and the nano model's rooms.

use anyhow::{Context, Result, bail, ensure};

use super::resemble::resembles_row;
use super::{DELIMITERS, Line, assemble, is_separator, words};
use crate::tasks::{Cell, Level, Task, check_side};

pub(super) fn parse(lines: &[Line]) -> Result<Level> {
    check_side(lines.len(), &lines[0].to_string())?;
    let known = |task: Task| lines.iter().flat_map(|line| line.text.chars()).filter_map(|c| task.kind(c)).count();
    let task = if known(Task::Room) > known(Task::Lake) { Task::Room } else { Task::Lake };
    let rows = lines.iter().map(|line| parse_row(task, line)).collect::<Result<Vec<_>>>()?;
    check_separators(lines)?;
    assemble(task, &rows, lines)
}

fn parse_row(task: Task, line: &Line) -> Result<Vec<Cell>> {
    let cell = |letter: char| {
        task.kind(letter).map(Cell::from).with_context(|| {
            if !resembles_row(line.text) {
                return format!("{line}: unknown character {letter:?}: this line is not part of a level in any format");
            }
            let legend: Vec<String> = task.facts().legend.iter().map(|entry| entry.0.to_string()).collect();
            format!("{line}: unknown character {letter:?} in a {task}, whose cells are {}", legend.join(" "))
        })
    };
    let row = words(line.text).flat_map(str::chars).map(cell).collect::<Result<Vec<_>>>()?;
    check_side(row.len(), &line.to_string()).map(|()| row)
}

/// Separators are dropped, which would move cells if one stood for a cell or for the end of a row.
fn check_separators(lines: &[Line]) -> Result<()> {
    for line in lines {
        let mut fields = line.text.trim_start_matches('|').trim_end_matches(is_separator).split(DELIMITERS);
        ensure!(fields.all(|field| words(field).next().is_some()), "{line}: a cell is empty");
    }
    let is_packed = lines.iter().any(|line| words(line.text).any(|word| word.len() > 1));
    if is_packed && let Some(line) = lines.iter().find(|line| words(line.text).nth(1).is_some()) {
        bail!("{line}: only some cells are separated; put each row on its own line, and separate all cells or none");
    }
    Ok(())
}
