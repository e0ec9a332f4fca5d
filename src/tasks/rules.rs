//! What one action does. Replaying a plan and searching a level both go through [`Level::act`].

use super::{Direction, Kind, Level};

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
            Self::Move(direction) => ["U", "D", "L", "R"][direction as usize],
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
        let task = self.task().definition();
        Ok(match action {
            Action::Move(way) => State { place: task.walk(self, state, self.through(state.place, way))?, ..state },
            _ => State { printer: task.handle(self, state, action)?, ..state },
        })
    }
}
