//! Levels from text. Each level's format is told from its first line, so one text may mix them.

mod ascii_maze;
mod bitmask;
mod description;
mod letters;
mod list;
mod prose;
mod record;
mod resemble;
mod table;

use anyhow::{Result, anyhow, bail, ensure};

pub(super) use resemble::resembles_level;

use super::{Cell, Level, MAX_SIDE, Task, check_side};

/// What people and spreadsheets put between cells, besides spaces.
const DELIMITERS: [char; 3] = [',', ';', '|'];
const QUOTES: [char; 6] = ['"', '\'', '“', '”', '‘', '’'];
/// Both bound the memory that a text takes before it is refused.
const MAX_LINES: usize = 1 << 20;
const MAX_LINE_BYTES: usize = 1 << 20;
/// The rows or the characters of the largest ASCII maze.
const MAX_DRAWN_SIDE: usize = 2 * MAX_SIDE + 1;

impl Level {
    /// Every level in a text, in order. A text without one is an error.
    pub fn parse_all(text: &str) -> Result<Vec<Self>> {
        Self::parse_with_prose(text).map(|(levels, _)| levels)
    }

    /// The level in a text that has exactly one.
    pub fn parse_one(text: &str) -> Result<Self> {
        match <[Self; 1]>::try_from(Self::parse_all(text)?) {
            Ok([level]) => Ok(level),
            Err(levels) => anyhow::bail!("it holds {} levels, and one is needed", levels.len()),
        }
    }

    /// Also the lines around the levels, such as a title or an instruction.
    pub fn parse_with_prose(text: &str) -> Result<(Vec<Self>, String)> {
        let Parsed { levels, prose } = parse(text)?;
        Ok((levels.into_iter().map(|(_, level)| level).collect(), prose.join("\n")))
    }
}

#[derive(Default)]
pub(super) struct Parsed<'a> {
    /// Each with the number of its first line.
    pub levels: Vec<(usize, Level)>,
    pub prose: Vec<&'a str>,
}

pub(super) fn parse(text: &str) -> Result<Parsed<'_>> {
    ensure!(!text.contains('\0'), "not text: it holds zero bytes (save text as UTF-8, and a picture as PNG)");
    let lines: Vec<Line> = lines(text).take(MAX_LINES + 1).collect();
    ensure!(!lines.is_empty(), "there is no level: the text is empty");
    ensure!(lines.len() <= MAX_LINES, "{}: the text is past the limit of {MAX_LINES} lines", lines[MAX_LINES]);
    if let Some(line) = lines.iter().find(|line| line.text.len() > MAX_LINE_BYTES) {
        bail!("{line}: it is past the limit of {} MiB for a line", MAX_LINE_BYTES >> 20);
    }
    let (loose_rows, mut parsed, mut start) = (loose_rows(&lines), Parsed::default(), 0);
    while let rest @ [first, ..] = &lines[start..] {
        let (level, used) = if first.text.starts_with('{') {
            (record::parse(first)?, 1)
        } else if list::opens(first.text) {
            list::parse(rest)?
        } else if table::is_part(first.text) {
            table::parse(rest)?
        } else if bitmask::numbers(first.text).is_some() {
            bitmask::parse(rest)?
        } else if description::opens(first.text) {
            description::parse(rest)?
        } else if prose::is_prose(first.text) {
            parsed.prose.push(first.text);
            start += 1;
            continue;
        } else {
            let rows =
                loose_rows.filter(|rows| rows[0].number == first.number).unwrap_or_else(|| first_paragraph(rest));
            let next = rest.get(rows.len());
            let is_cut_short = |next: &Line| !next.follows(&rows[rows.len() - 1]);
            let hint = if start > 0 || next.is_some_and(is_cut_short) { " (a blank line ends a level)" } else { "" };
            let level = parse_rows(rows).map_err(|error| anyhow!("{error}{hint}"))?;
            prose::check_neighbours(&level, rows, lines[..start].last().into_iter().chain(next))?;
            (level, rows.len())
        };
        parsed.levels.push((first.number, level));
        start += used;
    }
    ensure!(!parsed.levels.is_empty(), "there is no level: no line is part of one in any format");
    Ok(parsed)
}

/// A line that is not blank, without the space around it.
#[derive(Clone, Copy)]
struct Line<'a> {
    number: usize,
    text: &'a str,
}

impl Line<'_> {
    fn follows(&self, other: &Line) -> bool {
        self.number == other.number + 1
    }
}

impl std::fmt::Display for Line<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "line {}", self.number)
    }
}

fn lines(text: &str) -> impl Iterator<Item = Line<'_>> {
    // Joined files keep their byte-order marks, and old Macs end lines with a lone carriage return.
    let is_padding = |character: char| character.is_whitespace() || character == '\u{feff}';
    (1..)
        .zip(text.lines().flat_map(|line| line.split('\r')))
        .map(move |(number, text)| Line { number, text: prose::without_fences(text.trim_matches(is_padding)) })
        .filter(|line| !line.text.chars().all(is_separator))
}

fn is_separator(character: char) -> bool {
    character.is_whitespace() || DELIMITERS.contains(&character) || QUOTES.contains(&character)
}

/// The runs of characters between separators.
fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(is_separator).filter(|word| !word.is_empty())
}

/// The first line and those that follow it, up to a blank line or prose.
fn first_paragraph<'a, 'b>(lines: &'a [Line<'b>]) -> &'a [Line<'b>] {
    lines.chunk_by(|above, below| below.follows(above) && !prose::is_prose(below.text)).next().unwrap_or(lines)
}

/// All lines but the prose around them, if their blank lines lie inside one level. If a paragraph is whole alone, the
/// rest may be a second level that lacks its start, and joining them would hide that.
fn loose_rows<'a, 'b>(lines: &'a [Line<'b>]) -> Option<&'a [Line<'b>]> {
    let is_row = |line: &Line| !prose::is_prose(line.text);
    let rows = &lines[lines.iter().position(is_row)?..=lines.iter().rposition(is_row)?];
    let paragraphs = || rows.chunk_by(|above, below| below.follows(above));
    let is_one = rows.iter().filter(|line| line.text.contains(['S', 's'])).count() == 1
        && (paragraphs().all(|rows| rows.len() == 1) || paragraphs().all(|rows| parse_rows(rows).is_err()));
    is_one.then_some(rows)
}

/// One level drawn with a character for each cell. There is at least one row.
fn parse_rows(rows: &[Line]) -> Result<Level> {
    let is_maze = words(rows[0].text).next().is_some_and(|word| word.starts_with('#'));
    if is_maze { ascii_maze::parse(rows) } else { letters::parse(rows) }
}

/// For the rows or the characters of an ASCII maze, which has two for each cell.
fn check_drawn_side(length: usize, line: &Line) -> Result<()> {
    if length > MAX_DRAWN_SIDE { check_side(length / 2, &line.to_string()) } else { Ok(()) }
}

/// The width that all rows share.
fn common_width<T>(rows: &[Vec<T>], lines: &[Line], unit: &str) -> Result<usize> {
    let width = rows[0].len();
    for (row, line) in rows.iter().zip(lines) {
        ensure!(row.len() == width, "{line}: ragged rows: this one has {} {unit} and the first has {width}", row.len());
    }
    Ok(width)
}

/// A level from rows of cells and the line of each. There is at least one row.
fn assemble(task: Task, rows: &[Vec<Cell>], lines: &[Line]) -> Result<Level> {
    Level::new(task, common_width(rows, lines, "cells")?, rows.concat(), |row| lines[row].to_string())
}
