//! MiniBehavior's rooms: carry the printer to the table and switch it on.

use super::{
    Action, Cell, Definition, Dice, Direction, Facts, Family, Fault, Kind, Level, Printer, Replay, Size, State,
};

pub(super) struct Room;

impl Definition for Room {
    fn facts(&self) -> Facts {
        Facts {
            query: "Put the printer on the table and switch it on.",
            legend: &[('.', Kind::Floor), ('S', Kind::Start), ('P', Kind::Printer), ('T', Kind::Table)],
            has_walls: false,
            stops_when_solved: false,
            can_be_unsolvable: false,
            // A room must hold its table of 2 x 3 cells, the printer and the start.
            least_size: (2, 8),
        }
    }

    fn generate(&self, family: &Family, _: bool, dice: &mut Dice) -> Vec<Cell> {
        let Size { rows, cols } = family.size;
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

    fn walk(&self, level: &Level, state: State, next: Option<usize>) -> Result<usize, Fault> {
        let next = next.ok_or("walks off the grid")?;
        match level.cells[next].kind {
            Kind::Table => Err("walks into the table"),
            Kind::Printer if state.printer == Printer::Untouched => Err("walks into the printer"),
            _ => Ok(next),
        }
    }

    fn handle(&self, level: &Level, state: State, action: Action) -> Result<Printer, Fault> {
        let (printer, fault) = match (action, state.printer) {
            (Action::Pick, Printer::Untouched) => (Printer::Carried, "is not beside the printer"),
            (Action::Drop, Printer::Carried) => (Printer::OnTable, "is not beside the table"),
            (Action::Toggle, Printer::OnTable) => (Printer::SwitchedOn, "is not beside the table"),
            (Action::Pick, _) => return Err("picks the printer up a second time"),
            (Action::Drop, _) => return Err("has nothing to drop"),
            (_, Printer::SwitchedOn) => return Err("switches the printer off again"),
            _ => return Err("comes before the printer is on the table"),
        };
        if is_beside(level, state.place, self.target(state.printer)) { Ok(printer) } else { Err(fault) }
    }

    fn target(&self, printer: Printer) -> Kind {
        if printer == Printer::Untouched { Kind::Printer } else { Kind::Table }
    }

    fn outcome(&self, replay: &Replay) -> String {
        match replay.last.printer {
            Printer::Untouched => "never picked up the printer".into(),
            Printer::Carried => "never put the printer on the table".into(),
            Printer::OnTable => "never switched the printer on".into(),
            Printer::SwitchedOn => format!("installed the printer in {} actions", replay.steps.len()),
        }
    }

    /// `pick` comes where the route is first beside the printer, and `drop toggle` at its end.
    fn complete_route(&self, level: &Level, places: &[usize], moves: &mut Vec<Action>) {
        if let Some(index) = places.iter().position(|&place| is_beside(level, place, Kind::Printer)) {
            moves.insert(index, Action::Pick);
        }
        moves.extend([Action::Drop, Action::Toggle]);
    }
}

fn is_beside(level: &Level, place: usize, kind: Kind) -> bool {
    Direction::ALL.into_iter().filter_map(|way| level.through(place, way)).any(|next| level.cells[next].kind == kind)
}
