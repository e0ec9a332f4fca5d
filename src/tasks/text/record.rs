//! Visual Planning's JSON Lines: one lake or room a line.

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

use super::{Line, letters};
use crate::tasks::{Cell, Kind, Level, Task, check_side};

#[derive(Deserialize)]
struct Record {
    meta: Meta,
}

#[derive(Deserialize)]
struct Meta {
    level: Option<usize>,
    layout: Option<Vec<LayoutRow>>,
    start_pos: Option<Start>,
    printer_pos: Option<[usize; 2]>,
    #[serde(default)]
    table_pos: Vec<[usize; 2]>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a row of `layout` is not a string or a list of letters")]
enum LayoutRow {
    Letters(Vec<char>),
    Text(String),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "`start_pos` is not a cell's number or [row, column]")]
enum Start {
    Number(usize),
    Position([usize; 2]),
}

pub(super) fn parse(line: &Line) -> Result<Level> {
    let Record { meta } = serde_json::from_str(line.text).map_err(|error| {
        // The parser saw this line alone, so its own line number would mislead.
        let cause = error.to_string().replace(" at line 1 column ", " at column ");
        anyhow::anyhow!("{line}: not a Visual Planning record on one line: {cause}")
    })?;
    match &meta.layout {
        Some(layout) => lake(layout, &meta, line),
        None => room(&meta, line),
    }
}

fn lake(layout: &[LayoutRow], meta: &Meta, line: &Line) -> Result<Level> {
    ensure!(!layout.is_empty(), "{line}: `layout` has no rows");
    let text = |row: &LayoutRow| match row {
        LayoutRow::Letters(letters) => letters.iter().collect(),
        LayoutRow::Text(text) => text.clone(),
    };
    let texts: Vec<String> = layout.iter().map(text).collect();
    let level = letters::parse(&texts.iter().map(|text| Line { text, ..*line }).collect::<Vec<_>>())?;
    let agrees = match meta.start_pos {
        Some(Start::Number(place)) => place == level.start,
        Some(Start::Position(position)) => position == [level.start / level.cols(), level.start % level.cols()],
        None => true,
    };
    ensure!(agrees, "{line}: `start_pos` is not where `layout` has its start");
    Ok(level)
}

fn room(meta: &Meta, line: &Line) -> Result<Level> {
    let side =
        meta.level.with_context(|| format!("{line}: `meta` has neither a lake's `layout` nor a room's `level`"))?;
    check_side(side, &line.to_string())?;
    let start = match meta.start_pos {
        Some(Start::Number(_)) => bail!("{line}: a room's `start_pos` must be [row, column]"),
        Some(Start::Position(position)) => Some(position),
        None => None,
    };
    let mut cells = vec![Cell::from(Kind::Floor); side * side];
    let things =
        [(Kind::Start, start.as_slice()), (Kind::Printer, meta.printer_pos.as_slice()), (Kind::Table, &meta.table_pos)];
    for (kind, positions) in things {
        for &[row, col] in positions {
            ensure!(row < side && col < side, "{line}: [{row}, {col}] is outside the room of side {side}");
            let cell = &mut cells[row * side + col];
            ensure!(cell.kind == Kind::Floor, "{line}: two things stand on [{row}, {col}]");
            cell.kind = kind;
        }
    }
    Level::new(Task::Room, side, cells, |_| line.to_string())
}
