//! Mazes: walk between walls to the goal.

use super::{Cell, Definition, Dice, Direction, Facts, Family, Fault, Kind, Level, Size, State};

pub(super) struct Maze;

impl Definition for Maze {
    fn facts(&self) -> Facts {
        Facts {
            query: "Find a path through the maze to the goal.",
            legend: &[(' ', Kind::Floor), ('S', Kind::Start), ('E', Kind::Goal)],
            has_walls: true,
            stops_when_solved: false,
            can_be_unsolvable: true,
            least_size: (1, 3),
        }
    }

    fn generate(&self, family: &Family, is_closed: bool, dice: &mut Dice) -> Vec<Cell> {
        let Size { rows, cols } = family.size;
        let mut cells = spanning_tree(family.size, family.varied && dice.chance(0.25), dice);
        let loops = if family.varied && dice.chance(0.25) { dice.below(cells.len() / 4 + 1) } else { 0 };
        let cuts = if is_closed { 1 + dice.below(4) } else { 0 };
        for is_wall in std::iter::repeat_n(false, loops).chain(std::iter::repeat_n(true, cuts)) {
            let (here, direction) = (dice.below(cells.len()), dice.pick(&Direction::ALL));
            if let Some(next) = direction.step(here, rows, cols) {
                *cells[here.max(next)].wall_mut(direction) = is_wall;
            }
        }
        cells
    }

    fn walk(&self, _: &Level, _: State, next: Option<usize>) -> Result<usize, Fault> {
        next.ok_or("walks into a wall")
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
