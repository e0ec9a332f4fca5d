//! DiffThinker's mazes: the side, the start, the goal, then a bitmask of walls for each cell.

use anyhow::{Context, Result, ensure};

use super::{Line, words};
use crate::tasks::{Cell, Direction, Kind, Level, Task, check_side};

const NORTH: usize = 1;
const SOUTH: usize = 2;
const WEST: usize = 4;
const EAST: usize = 8;
const HEADER_LINES: usize = 3;

/// The line's whole numbers, if it has nothing else.
pub(super) fn numbers(text: &str) -> Option<Vec<usize>> {
    words(text).map(|word| word.parse().ok()).collect()
}

/// The maze at the start of `lines`, and how many lines it takes.
pub(super) fn parse(lines: &[Line]) -> Result<(Level, usize)> {
    let read = |index: usize, count: usize, what: &str| {
        let line = lines
            .get(index)
            .with_context(|| format!("{}: the maze ends before {what}", lines[index.min(lines.len()) - 1]))?;
        let plural = if count == 1 { "" } else { "s" };
        let numbers = numbers(line.text).filter(|numbers| numbers.len() == count);
        numbers.with_context(|| format!("{line}: expected {what}, as {count} whole number{plural}"))
    };
    let side = read(0, 1, "the side of a bitmask maze")?[0];
    check_side(side, &lines[0].to_string())?;
    let place = |index: usize, what: &str| {
        let position = read(index, 2, &format!("the {what}'s row and column"))?;
        let is_inside = position.iter().all(|&n| n < side);
        ensure!(is_inside, "{}: the {what} is outside the maze of side {side}, counting from 0", lines[index]);
        Ok(position[0] * side + position[1])
    };
    let (start, goal) = (place(1, "start")?, place(2, "goal")?);
    ensure!(start != goal, "{}: the goal is on the start", lines[2]);
    let mut masks = Vec::new();
    for row in 0..side {
        masks.extend(read(HEADER_LINES + row, side, &format!("the walls of row {row}"))?);
    }
    let body = &lines[HEADER_LINES..];
    check_walls(&masks, side, body)?;
    let cell = |&mask: &usize| Cell { kind: Kind::Floor, wall_above: mask & NORTH != 0, wall_left: mask & WEST != 0 };
    let mut cells: Vec<Cell> = masks.iter().map(cell).collect();
    (cells[start].kind, cells[goal].kind) = (Kind::Start, Kind::Goal);
    Ok((Level::new(Task::Maze, side, cells, |row| body[row].to_string())?, HEADER_LINES + side))
}

/// Each inner wall is stated by the cells on both sides, which must agree.
fn check_walls(masks: &[usize], side: usize, lines: &[Line]) -> Result<()> {
    for (place, &mask) in masks.iter().enumerate() {
        let (line, number) = (&lines[place / side], place % side + 1);
        ensure!(mask <= NORTH | SOUTH | WEST | EAST, "{line}: {mask} is not a wall mask from 0 to 15");
        for (direction, wall, facing) in [(Direction::Down, SOUTH, NORTH), (Direction::Right, EAST, WEST)] {
            match direction.step(place, side, side) {
                Some(next) => ensure!(
                    (mask & wall == 0) == (masks[next] & facing == 0),
                    "{line}: cell {number} and its neighbour disagree about the wall between them"
                ),
                None => ensure!(mask & wall != 0, "{line}: the maze's outer wall has a gap"),
            }
        }
    }
    Ok(())
}
