//! What one action does. Replaying a plan and searching a level both go through [`Level::act`].

use super::level::{Direction, Kind, Level, Task};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Action {
    Move(Direction),
    Pick,
    Drop,
    Toggle,
}

impl Action {
    pub fn all() -> impl Iterator<Item = Self> {
        Direction::ALL.into_iter().map(Self::Move).chain([Self::Pick, Self::Drop, Self::Toggle])
    }

    /// The canonical spelling.
    pub fn word(self) -> &'static str {
        match self {
            Self::Move(Direction::Up) => "U",
            Self::Move(Direction::Down) => "D",
            Self::Move(Direction::Left) => "L",
            Self::Move(Direction::Right) => "R",
            Self::Pick => "pick",
            Self::Drop => "drop",
            Self::Toggle => "toggle",
        }
    }

    pub fn parse(word: &str) -> Option<Self> {
        let word = word.trim().to_ascii_lowercase();
        let word = if ["up", "down", "left", "right"].contains(&&*word) { &word[..1] } else { &word };
        Self::all().find(|action| action.word().eq_ignore_ascii_case(word))
    }
}

/// Outside rooms it stays `Untouched`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Printer {
    Untouched,
    Carried,
    OnTable,
    SwitchedOn,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct State {
    pub place: usize,
    pub printer: Printer,
}

impl State {
    pub const PER_CELL: usize = Printer::SwitchedOn as usize + 1;

    pub fn index(self) -> usize {
        self.place * Self::PER_CELL + self.printer as usize
    }
}

/// Why an action fails, as a clause that follows "step 5 (L)".
pub(super) type Fault = &'static str;

impl Level {
    pub(super) fn first_state(&self) -> State {
        State { place: self.start, printer: Printer::Untouched }
    }

    pub(super) fn is_solved(&self, state: State) -> bool {
        state.printer == Printer::SwitchedOn || self.cells[state.place].kind == Kind::Goal
    }

    pub(super) fn act(&self, state: State, action: Action) -> Result<State, Fault> {
        let (needed, fault, printer) = match (action, state.printer) {
            (Action::Move(direction), _) => return Ok(State { place: self.walk(state, direction)?, ..state }),
            _ if self.task() != Task::Room => return Err("works only in a room"),
            (Action::Pick, Printer::Untouched) => (Kind::Printer, "is not beside the printer", Printer::Carried),
            (Action::Drop, Printer::Carried) => (Kind::Table, "is not beside the table", Printer::OnTable),
            (Action::Toggle, Printer::OnTable) => (Kind::Table, "is not beside the table", Printer::SwitchedOn),
            (Action::Pick, _) => return Err("picks the printer up a second time"),
            (Action::Drop, _) => return Err("has nothing to drop"),
            (Action::Toggle, Printer::SwitchedOn) => return Err("switches the printer off again"),
            (Action::Toggle, _) => return Err("comes before the printer is on the table"),
        };
        if self.is_beside(state.place, needed) { Ok(State { printer, ..state }) } else { Err(fault) }
    }

    pub(super) fn is_beside(&self, place: usize, kind: Kind) -> bool {
        let mut neighbours = Direction::ALL.into_iter().filter_map(|direction| self.beside(place, direction));
        neighbours.any(|neighbour| self.cells[neighbour].kind == kind)
    }

    fn walk(&self, state: State, direction: Direction) -> Result<usize, Fault> {
        let Some(next) = self.through(state.place, direction) else {
            return match self.task() {
                Task::Maze => Err("walks into a wall"),
                Task::Lake => Ok(state.place),
                Task::Room => Err("walks off the grid"),
            };
        };
        match self.cells[next].kind {
            Kind::Hole => Err("walks into a hole"),
            Kind::Table => Err("walks into the table"),
            Kind::Printer if state.printer == Printer::Untouched => Err("walks into the printer"),
            _ => Ok(next),
        }
    }
}
