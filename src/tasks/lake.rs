//! FrozenLake: reach the goal and avoid the holes.

use super::{Cell, Definition, Dice, Facts, Family, Fault, Kind, Level, State};

const HOLE_PERCENT: usize = 20;

pub(super) struct Lake;

impl Definition for Lake {
    fn facts(&self) -> Facts {
        Facts {
            query: "Cross the lake to the goal and avoid the holes.",
            legend: &[('S', Kind::Start), ('F', Kind::Floor), ('H', Kind::Hole), ('G', Kind::Goal)],
            has_walls: false,
            stops_when_solved: true,
            can_be_unsolvable: true,
            least_size: (1, 3),
        }
    }

    fn generate(&self, family: &Family, is_closed: bool, dice: &mut Dice) -> Vec<Cell> {
        let percent = match (is_closed, family.varied) {
            (true, _) => HOLE_PERCENT + dice.below(31),
            (false, true) => 5 + dice.below(36),
            (false, false) => HOLE_PERCENT,
        };
        // Two cells stay free for the start and the goal, and then move to random places.
        let count = family.size.rows * family.size.cols;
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

    fn walk(&self, level: &Level, state: State, next: Option<usize>) -> Result<usize, Fault> {
        let place = next.unwrap_or(state.place);
        if level.cells[place].kind == Kind::Hole { Err("walks into a hole") } else { Ok(place) }
    }
}
