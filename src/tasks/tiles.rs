//! The nano model's tiles: the only pictures that it was trained to read.

use std::collections::HashMap;

use image::{GenericImage, Rgb, RgbImage};

use super::{Cell, Direction, Kind, Level, Printer};

/// One cell is one block of the flow's DCT.
pub(super) const TILE: usize = 8;
/// The width of the strips along a tile's top and left, which hold walls or grid lines.
pub(super) const STRIP: usize = 2;
/// The rows and columns of a tile that the route runs along.
const TRAIL: std::ops::Range<usize> = 4..6;

pub(super) const WALL: [u8; 3] = [25, 25, 25];
pub(super) const GRID_LINE: [u8; 3] = [205, 215, 225];
pub(super) const FLOOR: [u8; 3] = [240, 240, 240];
pub(super) const AGENT: [u8; 3] = [225, 20, 20];
const AGENT_WITH_PRINTER: [u8; 3] = [255, 130, 0];
const HOLE: [u8; 3] = [20, 50, 130];
const GOAL: [u8; 3] = [0, 140, 40];
const PRINTER: [u8; 3] = [0, 175, 200];
const TABLE: [u8; 3] = [140, 80, 25];
/// Behind the arrows that point up, down, left and right.
const SEARCHED: [[u8; 3]; 4] = [[100, 165, 255], [255, 225, 70], [110, 235, 120], [235, 140, 255]];

/// What hops paint over a tile.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Marks {
    pub arrow: Option<Direction>,
    /// The sides that the route crosses.
    pub trail: [bool; 4],
    pub agent: Option<Printer>,
}

impl Marks {
    fn pixel(self, x: usize, y: usize) -> Option<[u8; 3]> {
        let agent = self.agent.filter(|_| is_agent(x, y));
        let agent = agent.map(|printer| if printer == Printer::Untouched { AGENT } else { AGENT_WITH_PRINTER });
        let is_trail = |direction: Direction| {
            let (along, across) = if direction.is_vertical() { (y, x) } else { (x, y) };
            let is_leading = matches!(direction, Direction::Up | Direction::Left);
            let reaches = if is_leading { along < TRAIL.end } else { along >= TRAIL.start };
            self.trail[direction as usize] && reaches && TRAIL.contains(&across)
        };
        let trail = Direction::ALL.into_iter().any(is_trail).then_some(AGENT);
        agent.or(trail).or_else(|| arrow_pixel(self.arrow?, x, y))
    }
}

impl Level {
    /// The level before the first move, at 8 pixels a cell.
    pub fn draw(&self) -> RgbImage {
        self.draw_with(|place| (self.cells[place].kind, Marks::default()))
    }

    /// The level's walls, around what `content` puts in each cell.
    pub(super) fn draw_with(&self, content: impl Fn(usize) -> (Kind, Marks)) -> RgbImage {
        let (side, in_maze) = (TILE as u32, self.task().facts().has_walls);
        let mut picture = RgbImage::new(self.cols() as u32 * side, self.rows() as u32 * side);
        // Even a large level has few different tiles.
        let mut tiles = HashMap::new();
        for (place, &cell) in self.cells.iter().enumerate() {
            let (kind, marks) = content(place);
            let cell = Cell { kind, ..cell };
            let pixel = |x, y| marks.pixel(x, y).unwrap_or_else(|| tile_pixel(cell, in_maze, x, y));
            let draw = || RgbImage::from_fn(side, side, |x, y| Rgb(pixel(x as usize, y as usize)));
            let [left, top] = [place % self.cols(), place / self.cols()].map(|cells| cells as u32 * side);
            picture.copy_from(tiles.entry((cell, marks)).or_insert_with(draw), left, top).expect("the tile fits");
        }
        picture
    }
}

fn is_agent(x: usize, y: usize) -> bool {
    [x, y].iter().all(|offset| (STRIP + 1..TILE - 1).contains(offset))
}

pub(super) fn tile_pixel(cell: Cell, in_maze: bool, x: usize, y: usize) -> [u8; 3] {
    let (in_top_strip, in_left_strip) = (y < STRIP, x < STRIP);
    if in_top_strip || in_left_strip {
        let is_wall = (!in_top_strip || cell.wall_above) && (!in_left_strip || cell.wall_left);
        return match in_maze {
            false => GRID_LINE,
            true if is_wall || (in_top_strip && in_left_strip) => WALL,
            true => FLOOR,
        };
    }
    match cell.kind {
        Kind::Start if is_agent(x, y) => AGENT,
        Kind::Start | Kind::Floor => FLOOR,
        Kind::Hole => HOLE,
        Kind::Goal => GOAL,
        Kind::Printer => PRINTER,
        Kind::Table => TABLE,
    }
}

/// The colour that the model's search paints over a floor tile's pixel, if any.
pub(super) fn arrow_pixel(direction: Direction, x: usize, y: usize) -> Option<[u8; 3]> {
    let (x, y, last) = (x.checked_sub(STRIP)?, y.checked_sub(STRIP)?, TILE - STRIP - 1);
    let (along, across) = match direction {
        Direction::Up => (y, x),
        Direction::Down => (last - y, x),
        Direction::Left => (x, y),
        Direction::Right => (last - x, y),
    };
    let is_arrow = matches!((along, across), (1..=4, 2..=3) | (2, 1..=4));
    Some(SEARCHED[direction as usize].map(|value| if is_arrow { (u16::from(value) * 3 / 5) as u8 } else { value }))
}
