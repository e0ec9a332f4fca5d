//! The grid tasks: levels are read, generated, drawn and judged here. `docs/levels.md` has the formats and rules.

mod dice;
mod expert;
mod files;
mod generate;
mod grid;
mod judge;
mod lake;
mod level;
mod maze;
mod recognise;
mod room;
mod route;
mod rules;
mod show;
mod task;
mod text;
mod tiles;

pub use dice::Dice;
pub use expert::{Board, Hop};
pub use files::{Content, Folder, MAX_FILE_BYTES, read_content, read_file, read_folder, read_some};
pub use generate::{Family, Size, Split};
pub use grid::Grid;
pub use judge::{Verdict, says_no_path};
pub use level::{Level, MAX_SIDE};
pub use recognise::{Ends, NoLevel, Position, Reading};
pub use task::Task;

use judge::{NO_PATH, Replay};
use level::{Cell, Direction, Kind, check_side};
use rules::{Action, Fault, Printer, State};
use task::{Definition, Facts};
