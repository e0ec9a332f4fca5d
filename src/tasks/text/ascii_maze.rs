//! maze-dataset's ASCII: cells at the odd rows and columns, with walls between them.

use anyhow::{Result, bail, ensure};

use super::{DELIMITERS, Line, QUOTES, check_drawn_side, common_width, is_separator};
use crate::tasks::{Cell, Kind, Level, Task};

pub(super) fn parse(lines: &[Line]) -> Result<Level> {
    check_drawn_side(lines.len(), &lines[0])?;
    // Spaces are open cells, so only the top wall can show what separates the characters.
    let top_wall = trim(lines[0].text);
    let delimiter = top_wall.chars().find(|&character| character == '\t' || DELIMITERS.contains(&character));
    let is_spaced = top_wall.starts_with("# #") && !top_wall.contains("##");
    let rows = lines.iter().map(|line| characters(line, delimiter, is_spaced)).collect::<Result<Vec<_>>>()?;
    let (height, width) = (rows.len(), common_width(&rows, lines, "characters")?);
    ensure!(
        [height, width].iter().all(|&side| side >= 3 && side % 2 == 1),
        "{}: a maze needs an odd number of rows and columns, from 3 up, but this one has {height} and {width}",
        lines[0]
    );
    let mut cells = Vec::new();
    for (y, (row, line)) in rows.iter().zip(lines).enumerate() {
        for (x, &character) in row.iter().enumerate() {
            if let Some(problem) = misplacement(&rows, y, x) {
                bail!("{line}, column {}: {problem}", x + 1);
            }
            if y % 2 == 1 && x % 2 == 1 {
                let kind = Task::Maze.kind(character).unwrap_or(Kind::Floor);
                cells.push(Cell { kind, wall_above: rows[y - 1][x] == '#', wall_left: row[x - 1] == '#' });
            }
        }
    }
    Level::new(Task::Maze, width / 2, cells, |row| lines[2 * row + 1].to_string())
}

fn trim(text: &str) -> &str {
    text.trim_matches(is_separator)
}

/// A row as `#`, space, `S` and `E`.
fn characters(line: &Line, delimiter: Option<char>, is_spaced: bool) -> Result<Vec<char>> {
    let text = trim(line.text);
    let mut row = Vec::new();
    if let Some(delimiter) = delimiter {
        for field in text.split(delimiter) {
            let field = field.trim().trim_matches(QUOTES);
            row.extend(if field.is_empty() { " " } else { field }.chars());
        }
    } else if is_spaced {
        let gaps_are_blank = text.chars().skip(1).step_by(2).all(char::is_whitespace);
        ensure!(gaps_are_blank, "{line}: the top wall has a space after each character, but this row does not");
        row.extend(text.chars().step_by(2));
    } else {
        row.extend(text.chars());
    }
    check_drawn_side(row.len().saturating_sub(1), line)?;
    let normalise = |character: char| match character.to_ascii_uppercase() {
        // X marks a solution, which the model must not see.
        ' ' | '\u{a0}' | 'X' => Ok(' '),
        known @ ('#' | 'S' | 'E') => Ok(known),
        _ => bail!("{line}: unknown character {character:?} in a maze, which is drawn with #, space, S, E and X"),
    };
    row.into_iter().map(normalise).collect()
}

fn misplacement(rows: &[Vec<char>], y: usize, x: usize) -> Option<&'static str> {
    let is_edge = y == 0 || x == 0 || y + 1 == rows.len() || x + 1 == rows[y].len();
    let touches_wall = || [rows[y - 1][x], rows[y + 1][x], rows[y][x - 1], rows[y][x + 1]].contains(&'#');
    match (rows[y][x], y % 2 + x % 2) {
        ('#', 2) => Some("a wall fills a cell; walls belong between cells, in the odd rows and columns"),
        ('#', _) => None,
        _ if is_edge => Some("the maze's outer wall has a gap"),
        ('S' | 'E', 0 | 1) => Some("S or E lies between cells; cells are in the even rows and columns"),
        (_, 0) if touches_wall() => Some("a wall ends without a # at its corner"),
        _ => None,
    }
}
