//! What makes a task. Reading, generating, drawing and judging know a task only through [`Definition`].

use std::fmt;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use super::{
    Action, Cell, Dice, Family, Fault, Kind, Level, Printer, Replay, State, lake::Lake, maze::Maze, room::Room,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Task {
    /// Walk between walls to the goal
    Maze,
    /// FrozenLake: reach the goal and avoid the holes
    Lake,
    /// MiniBehavior: carry the printer to the table and switch it on
    Room,
}

pub(super) struct Facts {
    pub query: &'static str,
    /// The kinds of cell, with their letters in the canonical text.
    pub legend: &'static [(char, Kind)],
    /// Whether the lines between cells are drawn and read as walls.
    pub has_walls: bool,
    /// Whether the actions after the one that solves a level are ignored.
    pub stops_when_solved: bool,
    pub can_be_unsolvable: bool,
    /// The shortest side and the fewest cells of a generated level.
    pub least_size: (usize, usize),
}

/// The default methods are those of a task that has only moves and a goal.
pub(super) trait Definition {
    fn facts(&self) -> Facts;

    /// Random cells, with floor left for the start and the target. `is_closed` asks for a level with no solution.
    fn generate(&self, family: &Family, is_closed: bool, dice: &mut Dice) -> Vec<Cell>;

    /// Where a move into the cell `next` ends. There is no such cell beyond a wall or the edge.
    fn walk(&self, level: &Level, state: State, next: Option<usize>) -> Result<usize, Fault>;

    /// What an action other than a move does.
    fn handle(&self, _: &Level, _: State, _: Action) -> Result<Printer, Fault> {
        Err("works only in a room")
    }

    /// The kind of cell that the agent is heading for.
    fn target(&self, _: Printer) -> Kind {
        Kind::Goal
    }

    /// How a plan ended that broke no rule.
    fn outcome(&self, Replay { steps, solved, .. }: &Replay) -> String {
        let moves = format!("{} move{}", steps.len(), if steps.len() == 1 { "" } else { "s" });
        if *solved { format!("reached the goal in {moves}") } else { format!("ended off the goal after {moves}") }
    }

    /// Adds the actions that a drawn route cannot show to its moves. The route visits `places`, from the start.
    fn complete_route(&self, _: &Level, _places: &[usize], _moves: &mut Vec<Action>) {}
}

impl Task {
    pub const ALL: [Self; 3] = [Self::Maze, Self::Lake, Self::Room];

    pub(super) fn definition(self) -> &'static dyn Definition {
        [&Maze as &dyn Definition, &Lake, &Room][self as usize]
    }

    pub(super) fn facts(self) -> Facts {
        self.definition().facts()
    }

    /// The question that the nano model was trained on for this task.
    pub fn query(self) -> &'static str {
        self.facts().query
    }

    pub(super) fn letter(self, kind: Kind) -> Option<char> {
        self.facts().legend.iter().find(|entry| entry.1 == kind).map(|entry| entry.0)
    }

    pub(super) fn kind(self, letter: char) -> Option<Kind> {
        self.facts().legend.iter().find(|entry| entry.0.eq_ignore_ascii_case(&letter)).map(|entry| entry.1)
    }
}

impl fmt::Display for Task {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}
