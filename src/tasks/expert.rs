//! The way of thinking that models are taught. It writes training data, and never answers for a model.
//!
//! Arrows spread from the goal until they reach the agent. Then a few moves at a time are read off them and drawn.

use std::collections::VecDeque;

use image::RgbImage;
use itertools::Itertools;

use super::tiles::Marks;
use super::{Action, Dice, Direction, Kind, Level, NO_PATH, Printer, State};

const SEARCH_CELLS: usize = 6;
const DRAWN_MOVES: usize = 4;
/// Attention's cost grows with the square of a band's tokens, so a larger level never leaves the low band.
const MOST_SHARPENED_CELLS: usize = 256;

/// What one hop does.
#[derive(Clone, Debug, PartialEq)]
enum Deed {
    Search,
    Walk(Vec<Direction>),
    Pick,
    Install,
    Done,
    GiveUp,
}

/// The way from a cell to the target.
#[derive(Clone, Copy)]
struct Way {
    direction: Direction,
    steps: usize,
}

/// A level part-way through an episode.
#[derive(Clone)]
pub struct Board<'a> {
    level: &'a Level,
    state: State,
    ways: Vec<Option<Way>>,
    /// How far from the target the arrows have spread.
    searched: usize,
    /// For each cell, the sides that the route crosses.
    trail: Vec<[bool; 4]>,
}

pub struct Hop<'a> {
    pub before: Board<'a>,
    deed: Deed,
}

impl Level {
    pub fn expert_hops(&self) -> impl Iterator<Item = Hop<'_>> {
        std::iter::successors(Some(Board::new(self, self.first_state()).decide()), |hop| Some(hop.after()?.decide()))
    }

    /// The whole episode as one thought, and the level with the whole route on it.
    pub fn expert_answer(&self) -> (String, RgbImage) {
        let mut board = Board::new(self, self.first_state());
        let actions: Vec<Action> = self.expert_hops().flat_map(|hop| hop.actions()).collect();
        actions.iter().for_each(|&action| board.act(action));
        let thought = match self.has_solution() {
            true => format!("ACTION_PLAN: {}", spell(&actions)),
            false => format!("ANSWER: {NO_PATH}"),
        };
        let marks = |place| Marks { trail: board.trail[place], ..Marks::default() };
        (thought, self.draw_with(|place| (self.cells[place].kind, marks(place))))
    }
}

impl<'a> Board<'a> {
    fn new(level: &'a Level, state: State) -> Self {
        let mut board =
            Self { level, state, ways: Vec::new(), searched: 0, trail: vec![[false; 4]; level.cells.len()] };
        board.ways = board.find_ways();
        board
    }

    fn kind(&self, place: usize) -> Kind {
        match self.level.cells[place].kind {
            Kind::Start => Kind::Floor,
            Kind::Printer if self.state.printer != Printer::Untouched => Kind::Floor,
            kind => kind,
        }
    }

    fn target(&self) -> Kind {
        self.level.task().definition().target(self.state.printer)
    }

    /// Of equally short ways a cell takes the first of up, down, left and right, so that a model can learn which.
    fn find_ways(&self) -> Vec<Option<Way>> {
        let places = 0..self.level.cells.len();
        let mut steps: Vec<Option<usize>> =
            places.clone().map(|place| (self.kind(place) == self.target()).then_some(0)).collect();
        let mut frontier: VecDeque<_> = places.clone().filter(|&place| steps[place].is_some()).collect();
        while let Some(here) = frontier.pop_front() {
            for next in Direction::ALL.into_iter().filter_map(|direction| self.level.through(here, direction)) {
                if steps[next].is_none() && self.kind(next) == Kind::Floor {
                    steps[next] = steps[here].map(|steps| steps + 1);
                    frontier.push_back(next);
                }
            }
        }
        let way = |place: usize| {
            let nearer = steps[place]?.checked_sub(1)?;
            let leads_on = |&direction: &Direction| {
                self.level.through(place, direction).is_some_and(|next| steps[next] == Some(nearer))
            };
            Some(Way { direction: Direction::ALL.into_iter().find(leads_on)?, steps: nearer + 1 })
        };
        places.map(way).collect()
    }

    fn arrow(&self, place: usize) -> Option<Direction> {
        let is_left_behind = self.trail[place].contains(&true) && place != self.state.place;
        self.ways[place].filter(|way| way.steps <= self.searched && !is_left_behind).map(|way| way.direction)
    }

    fn step(&self, state: State, direction: Direction) -> Option<State> {
        self.level.act(state, Action::Move(direction)).ok().filter(|next| next.place != state.place)
    }

    fn decide(self) -> Hop<'a> {
        let (mut state, mut moves) = (self.state, Vec::new());
        while let Some(direction) = self.arrow(state.place).filter(|_| moves.len() < DRAWN_MOVES)
            && let Some(next) = self.step(state, direction)
        {
            state = next;
            moves.push(direction);
        }
        let can_spread = || self.ways.iter().flatten().any(|way| way.steps > self.searched);
        let deed = match (self.arrow(self.state.place), self.target()) {
            _ if self.level.is_solved(self.state) => Deed::Done,
            _ if !moves.is_empty() => Deed::Walk(moves),
            (Some(_), Kind::Printer) => Deed::Pick,
            (Some(_), _) => Deed::Install,
            (None, _) if can_spread() => Deed::Search,
            (None, _) => Deed::GiveUp,
        };
        Hop { before: self, deed }
    }

    fn act(&mut self, action: Action) {
        let next = self.level.act(self.state, action).expect("the expert keeps the rules");
        if let Action::Move(direction) = action {
            self.trail[self.state.place][direction as usize] = true;
            self.trail[next.place][direction.opposite() as usize] = true;
        }
        self.state = next;
    }

    /// Random moves that do not cross the route.
    fn wander(&self, dice: &mut Dice) -> Vec<Direction> {
        let wanted = if dice.chance(1.0 / 3.0) { 1 + dice.below(DRAWN_MOVES) } else { DRAWN_MOVES };
        let (mut board, mut moves) = (self.clone(), Vec::new());
        while moves.len() < wanted && !self.level.is_solved(board.state) {
            let is_new = |next: State| !board.trail[next.place].contains(&true);
            let open: Vec<_> =
                Direction::ALL.into_iter().filter(|&way| board.step(board.state, way).is_some_and(is_new)).collect();
            if open.is_empty() {
                break;
            }
            let direction = dice.pick(&open);
            board.act(Action::Move(direction));
            moves.push(direction);
        }
        moves
    }

    pub fn draw(&self) -> RgbImage {
        self.level.draw_with(|place| {
            let agent = (place == self.state.place).then_some(self.state.printer);
            (self.kind(place), Marks { arrow: self.arrow(place), trail: self.trail[place], agent })
        })
    }
}

impl<'a> Hop<'a> {
    fn actions(&self) -> Vec<Action> {
        match &self.deed {
            Deed::Walk(moves) => moves.iter().copied().map(Action::Move).collect(),
            Deed::Pick => vec![Action::Pick],
            Deed::Install => vec![Action::Drop, Action::Toggle],
            Deed::Search | Deed::Done | Deed::GiveUp => Vec::new(),
        }
    }

    /// What the flow is told, with its leading space. The last hop draws nothing.
    pub fn guide(&self) -> Option<String> {
        match self.deed {
            Deed::Search => Some(format!(" Search from the {}.", self.before.target().name())),
            Deed::Walk(_) => Some(format!(" Draw {}.", spell(&self.actions()))),
            Deed::Pick => Some(" Pick up the printer.".into()),
            Deed::Install | Deed::Done | Deed::GiveUp => None,
        }
    }

    pub fn after(&self) -> Option<Board<'a>> {
        self.guide()?;
        let mut board = self.before.clone();
        self.actions().into_iter().for_each(|action| board.act(action));
        Some(match self.deed {
            Deed::Search => Board { searched: board.searched + SEARCH_CELLS, ..board },
            Deed::Pick => Board::new(board.level, board.state),
            _ => board,
        })
    }

    /// Only the drawing that ends the route leaves the low band: it is the one that users look at.
    /// Tiles lie on a grid of two pixels, so the middle band is nearly sharp.
    fn detail(&self) -> &'static str {
        // A room stays in the low band. Its last drawing is hard to foresee, and arrows that are erased in the low band
        // after an early sharp one leave traces that mislead.
        let is_last_drawing = |board: Board| board.decide().deed == Deed::Done;
        let is_small = self.before.level.cells.len() <= MOST_SHARPENED_CELLS;
        if is_small && self.after().is_some_and(is_last_drawing) { "mid" } else { "low" }
    }

    pub fn thought(&self, detail: bool) -> String {
        let actions = self.actions();
        let lines = [
            self.guide().map(|guide| format!("GUIDE:{guide}")),
            (!actions.is_empty()).then(|| format!("A_PREFIX: {}", spell(&actions))),
            match self.deed {
                Deed::Install | Deed::Done => Some("DONE".into()),
                Deed::GiveUp => Some(format!("ANSWER: {NO_PATH}")),
                _ => detail.then(|| format!("DETAIL: {}", self.detail())),
            },
        ];
        lines.into_iter().flatten().join("\n")
    }

    /// A drawing for the same board. Some leave the arrows, since a flow could otherwise ignore its guide.
    pub fn for_the_flow(self, dice: &mut Dice) -> Self {
        let Self { before, deed } = self;
        let strays = dice.chance(if matches!(deed, Deed::Walk(_)) { 0.5 } else { 0.1 });
        let detour = Some(before.wander(dice)).filter(|moves| strays && !moves.is_empty()).map(Deed::Walk);
        let deed = match deed {
            Deed::Install | Deed::Done | Deed::GiveUp => Deed::Search,
            drawing => drawing,
        };
        Self { before, deed: detour.unwrap_or(deed) }
    }
}

fn spell(actions: &[Action]) -> String {
    actions.iter().map(|action| action.word()).join(" ")
}
