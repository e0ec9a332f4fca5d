//! Random levels, and their division into training and test levels.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};

use super::{Dice, Kind, Level, MAX_SIDE, Printer, Task};
use crate::digest::Digest;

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
        let (least_side, least_cells) = task.facts().least_size;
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
        let is_closed = task.facts().can_be_unsolvable && self.unsolvable > 0.0 && dice.chance(self.unsolvable);
        for _ in 0..MAX_DRAWS {
            let mut cells = task.definition().generate(self, is_closed, &mut dice);
            for kind in [task.definition().target(Printer::Untouched), Kind::Start] {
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
}
