//! A level's cells, and the checks that every level passes however it was made.

use anyhow::{Result, bail, ensure};

use super::Task;

/// The most cells along either side of a level.
pub const MAX_SIDE: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Kind {
    Floor,
    Start,
    Hole,
    Goal,
    Printer,
    Table,
}

impl Kind {
    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

/// A cell owns the walls above it and to its left. Only mazes have walls.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Cell {
    pub kind: Kind,
    pub wall_above: bool,
    pub wall_left: bool,
}

impl Cell {
    /// The wall that a move in this direction crosses, into or out of the cell, if the cell owns it.
    pub fn wall_mut(&mut self, direction: Direction) -> &mut bool {
        if direction.is_vertical() { &mut self.wall_above } else { &mut self.wall_left }
    }
}

impl From<Kind> for Cell {
    fn from(kind: Kind) -> Self {
        Self { kind, wall_above: false, wall_left: false }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Direction {
    Up,
    Down,
    Left,
    Right,
}

impl Direction {
    pub const ALL: [Self; 4] = [Self::Up, Self::Down, Self::Left, Self::Right];

    /// The place one step from `from` in a row-major grid, unless that is off the edge.
    pub fn step(self, from: usize, rows: usize, cols: usize) -> Option<usize> {
        let (row, col) = (from / cols, from % cols);
        match self {
            Self::Up => (row > 0).then(|| from - cols),
            Self::Down => (row + 1 < rows).then(|| from + cols),
            Self::Left => (col > 0).then(|| from - 1),
            Self::Right => (col + 1 < cols).then(|| from + 1),
        }
    }

    pub fn opposite(self) -> Self {
        Self::ALL[self as usize ^ 1]
    }

    pub fn is_vertical(self) -> bool {
        matches!(self, Self::Up | Self::Down)
    }
}

/// A rectangle of cells with one start, and either goals or one printer and a table. It may have no solution.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Level {
    task: Task,
    cols: usize,
    pub(super) cells: Vec<Cell>,
    pub(super) start: usize,
}

impl Level {
    /// `cells` is whole rows. `locate` names a row's place in the source, such as "line 3", for errors.
    pub(super) fn new(task: Task, cols: usize, cells: Vec<Cell>, locate: impl Fn(usize) -> String) -> Result<Self> {
        ensure!(!cells.is_empty(), "{}: the level has no cells", locate(0));
        check_side(cols.max(cells.len() / cols), &locate(0))?;
        for (place, cell) in cells.iter().enumerate() {
            let (row, col) = (place / cols, place % cols);
            ensure!(task.letter(cell.kind).is_some(), "{}: a {task} cannot hold a {}", locate(row), cell.kind.name());
            let is_open_edge = (row == 0 && !cell.wall_above) || (col == 0 && !cell.wall_left);
            ensure!(!task.facts().has_walls || !is_open_edge, "{}: the {task}'s outer wall has a gap", locate(row));
        }
        let mut start = 0;
        for &(_, kind) in task.facts().legend.iter().filter(|entry| !matches!(entry.1, Kind::Floor | Kind::Hole)) {
            let mut places = (0..cells.len()).filter(|&place| cells[place].kind == kind);
            let Some(first) = places.next() else { bail!("{}: the {task} has no {}", locate(0), kind.name()) };
            if let (Kind::Start | Kind::Printer, Some(second)) = (kind, places.next()) {
                bail!("{}: a second {} (the first is in {})", locate(second / cols), kind.name(), locate(first / cols));
            }
            if kind == Kind::Start {
                start = first;
            }
        }
        Ok(Self { task, cols, cells, start })
    }

    pub fn task(&self) -> Task {
        self.task
    }

    pub fn rows(&self) -> usize {
        self.cells.len() / self.cols
    }

    pub fn cols(&self) -> usize {
        self.cols
    }

    /// The neighbouring cell, unless a wall is in the way.
    pub(super) fn through(&self, place: usize, direction: Direction) -> Option<usize> {
        direction.step(place, self.rows(), self.cols).filter(|&next| {
            let owner = self.cells[next.max(place)];
            !if direction.is_vertical() { owner.wall_above } else { owner.wall_left }
        })
    }
}

pub(super) fn check_side(side: usize, location: &str) -> Result<()> {
    ensure!(side <= MAX_SIDE, "{location}: a side of {side} cells is past the limit of {MAX_SIDE}");
    Ok(())
}
