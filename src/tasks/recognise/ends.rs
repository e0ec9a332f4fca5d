//! Which of a picture's marks and gaps are the start and the goal.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use crate::tasks::{Cell, Kind};

/// A cell's row and column, from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position(pub usize, pub usize);

impl Position {
    pub(super) fn of(place: usize, cols: usize) -> Self {
        Self(place / cols + 1, place % cols + 1)
    }
}

impl FromStr for Position {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let numbers = text.split_once(',').and_then(|(row, col)| row.trim().parse().ok().zip(col.trim().parse().ok()));
        numbers.map(|(row, col)| Self(row, col)).context("a cell is its row and column from 1, such as 2,5")
    }
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "row {}, column {}", self.0, self.1)
    }
}

/// What a user says about a picture of a level.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::Args)]
#[command(next_help_heading = "Pictures of levels")]
pub struct Ends {
    /// The cell where the level in a picture starts, counted from 1
    #[arg(long, value_name = "ROW,COLUMN")]
    pub start: Option<Position>,
    /// The cell of its goal
    #[arg(long, value_name = "ROW,COLUMN")]
    pub goal: Option<Position>,
}

/// A cell that may be the start or a goal, and which of them if the picture says so.
pub(super) type Mark = (usize, Option<Kind>);

impl Ends {
    /// Puts the start and the goals into `cells`. A user who names one of a maze's two marks has settled the other.
    pub(super) fn settle(self, mut marks: Vec<Mark>, cells: &mut [Cell], cols: usize, is_maze: bool) -> Result<()> {
        let (rows, was_a_pair) = (cells.len() / cols, marks.len() == 2);
        let mut unnamed = Vec::new();
        for (kind, position) in [(Kind::Start, self.start), (Kind::Goal, self.goal)] {
            let Some(position @ Position(row, col)) = position else {
                unnamed.push(kind);
                continue;
            };
            let name = kind.name();
            let is_inside = (1..=rows).contains(&row) && (1..=cols).contains(&col);
            ensure!(is_inside, "the {name} cannot be at {position}: the level has {rows} rows and {cols} columns");
            let place = (row - 1) * cols + col - 1;
            let held = std::mem::replace(&mut cells[place].kind, kind);
            ensure!(held == Kind::Floor, "the {name} cannot be at {position}, where a {} is", held.name());
            marks.retain(|mark| mark.0 != place);
        }
        if let ([(_, role)], [kind]) = (&mut marks[..], &unnamed[..])
            && was_a_pair
            && (is_maze || role.is_some())
        {
            *role = Some(*kind);
        }
        let unknown: Vec<_> =
            marks.iter().filter(|mark| mark.1.is_none()).map(|mark| Position::of(mark.0, cols)).collect();
        match unknown[..] {
            [first, second] if is_maze && was_a_pair => {
                bail!("the start may be at {first} or at {second}: say which by giving `start`")
            }
            [first, ..] => bail!("cannot tell what the cell at {first} holds"),
            [] => ensure!(
                !marks.is_empty() || unnamed.len() < 2,
                "the picture shows no start and no goal: give `start` and `goal`"
            ),
        }
        for (place, role) in marks {
            cells[place].kind = role.filter(|kind| unnamed.contains(kind)).unwrap_or(Kind::Floor);
        }
        Ok(())
    }
}
