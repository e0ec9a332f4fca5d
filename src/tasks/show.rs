//! A level as text: its canonical form, and the same with a walked route.

use std::fmt;

use super::{Action, Direction, Kind, Level, Printer};

/// In the order of [`Direction::ALL`].
const ARROWS: [char; 4] = ['^', 'v', '<', '>'];

/// The canonical text, which parses back to the level. Every row ends in a newline.
impl fmt::Display for Level {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&Sheet::new(self).into_text())
    }
}

impl Level {
    /// The canonical text with arrows along the walked route, and `!` where the plan fails.
    /// A plan that solves a room ends at `@`.
    pub fn with_route(&self, plan: &[String]) -> String {
        let replay = self.replay(plan);
        let mut sheet = Sheet::new(self);
        let mut place = self.start;
        for &(action, state) in &replay.steps {
            if let Action::Move(direction) = action
                && state.place != place
            {
                sheet.leave(place, direction);
            }
            place = state.place;
        }
        let end = sheet.spot(place);
        let (spot, mark) = match replay.fault {
            Some((Some(Action::Move(direction)), _)) => (sheet.leave(place, direction), '!'),
            _ if !replay.solved => (end, '!'),
            _ if replay.last.printer == Printer::SwitchedOn => (end, '@'),
            _ => return sheet.into_text(),
        };
        sheet.characters[spot] = mark;
        sheet.into_text()
    }
}

/// A level's characters, row by row. A maze has a character for each wall between those for its cells.
struct Sheet<'a> {
    level: &'a Level,
    has_walls: bool,
    width: usize,
    characters: Vec<char>,
}

impl<'a> Sheet<'a> {
    fn new(level: &'a Level) -> Self {
        let has_walls = level.task().facts().has_walls;
        let [height, width] = [level.rows(), level.cols()].map(|side| if has_walls { 2 * side + 1 } else { side });
        let mut sheet = Self { level, has_walls, width, characters: vec!['#'; height * width] };
        for (place, cell) in level.cells.iter().enumerate() {
            let spot = sheet.spot(place);
            sheet.characters[spot] = level.task().letter(cell.kind).expect("a level holds only its task's cells");
            if has_walls && !cell.wall_above {
                sheet.characters[spot - width] = ' ';
            }
            if has_walls && !cell.wall_left {
                sheet.characters[spot - 1] = ' ';
            }
        }
        sheet
    }

    fn spot(&self, place: usize) -> usize {
        let (row, col) = (place / self.level.cols(), place % self.level.cols());
        if self.has_walls { (2 * row + 1) * self.width + 2 * col + 1 } else { place }
    }

    /// Draws a move out of a cell, and returns the spot next to it, or its own at the edge.
    fn leave(&mut self, place: usize, direction: Direction) -> usize {
        let spot = self.spot(place);
        let next = direction.step(spot, self.characters.len() / self.width, self.width).unwrap_or(spot);
        if self.level.cells[place].kind == Kind::Floor {
            self.characters[spot] = ARROWS[direction as usize];
        }
        if self.has_walls {
            self.characters[next] = ARROWS[direction as usize];
        }
        next
    }

    fn into_text(self) -> String {
        self.characters.chunks(self.width).flat_map(|row| row.iter().chain(&['\n'])).collect()
    }
}
