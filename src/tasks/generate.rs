//! Random levels, and their division into training and test levels.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};

use super::dice::Dice;
use super::level::{Cell, Direction, Kind, Level, MAX_SIDE, Task};
use crate::digest::Digest;

const HOLE_PERCENT: usize = 20;
/// One level in this many is a test level.
const TEST_EVERY: u64 = 8;
/// Only a family of a few levels can lack one of the kind that is asked for.
const MAX_DRAWS: usize = 20_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size {
    pub rows: usize,
    pub cols: usize,
}

impl From<usize> for Size {
    fn from(side: usize) -> Self {
        Self { rows: side, cols: side }
    }
}

impl FromStr for Size {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (rows, cols) = text.split_once(['x', 'X']).unwrap_or((text, text));
        let side = |side: &str| side.trim().parse().context("a size is a side such as 8, or rows x columns: 2x20");
        Ok(Self { rows: side(rows)?, cols: side(cols)? })
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { rows, cols } = self;
        if rows == cols { write!(f, "{rows}") } else { write!(f, "{rows}x{cols}") }
    }
}

/// A level's content decides its split, so the two cannot overlap whatever the seeds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Split {
    Train,
    /// The levels that `eval` generates
    Test,
}

/// A distribution of levels.
#[derive(Clone, Copy, Debug)]
pub struct Family {
    pub task: Task,
    pub size: Size,
    /// Also mazes with branches and loops, and lakes with few or many holes.
    pub varied: bool,
    /// The share of mazes and lakes that have no solution.
    pub unsolvable: f64,
}

impl Level {
    /// A square level of either split that has a solution.
    pub fn generate(task: Task, size: usize, seed: u64, index: u64) -> Result<Self> {
        Family::new(task, size).generate(seed, index, |_| true)
    }

    pub fn digest(&self) -> Digest {
        Digest::of(self.to_string())
    }

    pub fn split(&self) -> Split {
        if self.digest().number().is_multiple_of(TEST_EVERY) { Split::Test } else { Split::Train }
    }
}

impl Family {
    pub fn new(task: Task, size: impl Into<Size>) -> Self {
        Self { task, size: size.into(), varied: false, unsolvable: 0.0 }
    }

    pub fn check(&self) -> Result<()> {
        let Self { task, size, unsolvable, .. } = self;
        ensure!((0.0..=1.0).contains(unsolvable), "the unsolvable share must be from 0 to 1, not {unsolvable}");
        // A room must hold its table of 2 x 3 cells, the printer and the start.
        let (least_side, least_cells) = if *task == Task::Room { (2, 8) } else { (1, 3) };
        let sides_fit = [size.rows, size.cols].iter().all(|side| (least_side..=MAX_SIDE).contains(side));
        ensure!(
            sides_fit && size.rows * size.cols >= least_cells,
            "a {task} needs sides of {least_side} to {MAX_SIDE} and {least_cells} cells, and its size is {size}"
        );
        Ok(())
    }

    /// The first level that `accept` takes, of those that the seed and the index decide on every platform.
    pub fn generate(&self, seed: u64, index: u64, accept: impl Fn(&Level) -> bool) -> Result<Level> {
        self.check()?;
        let Self { task, size: Size { rows, cols }, .. } = *self;
        let mut dice = Dice::new([seed, index, task as u64, rows as u64 | ((rows ^ cols) as u64) << 32]);
        let is_closed = task != Task::Room && self.unsolvable > 0.0 && dice.chance(self.unsolvable);
        for _ in 0..MAX_DRAWS {
            let (mut cells, target) = match task {
                Task::Maze => (self.maze(is_closed, &mut dice), Kind::Goal),
                Task::Lake => (self.lake(is_closed, &mut dice), Kind::Goal),
                Task::Room => (self.room(&mut dice), Kind::Printer),
            };
            for kind in [target, Kind::Start] {
                let free: Vec<usize> = (0..cells.len()).filter(|&place| cells[place].kind == Kind::Floor).collect();
                cells[dice.pick(&free)].kind = kind;
            }
            let level = Level::new(task, cols, cells, |row| format!("row {}", row + 1))?;
            if accept(&level) && level.has_solution() != is_closed {
                return Ok(level);
            }
        }
        bail!("there are too few {task}s of size {} to find one of the kind asked for: take a larger size", self.size)
    }

    fn maze(&self, is_closed: bool, dice: &mut Dice) -> Vec<Cell> {
        let Size { rows, cols } = self.size;
        let mut cells = spanning_tree(self.size, self.varied && dice.chance(0.25), dice);
        let loops = if self.varied && dice.chance(0.25) { dice.below(cells.len() / 4 + 1) } else { 0 };
        let cuts = if is_closed { 1 + dice.below(4) } else { 0 };
        for is_wall in std::iter::repeat_n(false, loops).chain(std::iter::repeat_n(true, cuts)) {
            let (here, direction) = (dice.below(cells.len()), dice.pick(&Direction::ALL));
            if let Some(next) = direction.step(here, rows, cols) {
                *cells[here.max(next)].wall_mut(direction) = is_wall;
            }
        }
        cells
    }

    fn lake(&self, is_closed: bool, dice: &mut Dice) -> Vec<Cell> {
        let percent = match (is_closed, self.varied) {
            (true, _) => HOLE_PERCENT + dice.below(31),
            (false, true) => 5 + dice.below(36),
            (false, false) => HOLE_PERCENT,
        };
        // Two cells stay free for the start and the goal, and then move to random places.
        let count = self.size.rows * self.size.cols;
        let mut cells = vec![Cell::from(Kind::Floor); count];
        for cell in &mut cells[2..] {
            if dice.below(100) < percent {
                cell.kind = Kind::Hole;
            }
        }
        for free in 0..2 {
            cells.swap(free, dice.below(count));
        }
        cells
    }

    fn room(&self, dice: &mut Dice) -> Vec<Cell> {
        let Size { rows, cols } = self.size;
        let tables: Vec<_> =
            [(2, 3), (3, 2)].into_iter().filter(|&(height, width)| height <= rows && width <= cols).collect();
        let (height, width) = dice.pick(&tables);
        let (top, left) = (dice.below(rows - height + 1), dice.below(cols - width + 1));
        let mut cells = vec![Cell::from(Kind::Floor); rows * cols];
        for row in top..top + height {
            cells[row * cols + left..][..width].fill(Kind::Table.into());
        }
        cells
    }
}

/// Exactly one path joins any two cells. It grows depth first or, if it `branches`, from older cells as often.
fn spanning_tree(Size { rows, cols }: Size, branches: bool, dice: &mut Dice) -> Vec<Cell> {
    let mut cells = vec![Cell { kind: Kind::Floor, wall_above: true, wall_left: true }; rows * cols];
    let mut seen = vec![false; cells.len()];
    let mut growing = vec![dice.below(cells.len())];
    seen[growing[0]] = true;
    while !growing.is_empty() {
        let slot = if branches && dice.chance(0.5) { dice.below(growing.len()) } else { growing.len() - 1 };
        let here = growing[slot];
        let unseen: Vec<(Direction, usize)> = Direction::ALL
            .into_iter()
            .filter_map(|direction| Some((direction, direction.step(here, rows, cols)?)))
            .filter(|&(_, next)| !seen[next])
            .collect();
        if unseen.is_empty() {
            growing.swap_remove(slot);
            continue;
        }
        let (direction, next) = dice.pick(&unseen);
        *cells[here.max(next)].wall_mut(direction) = false;
        seen[next] = true;
        growing.push(next);
    }
    cells
}
