//! What differs between the ways in which levels are drawn: the lines' shape, and the colours that mean something.

use std::sync::LazyLock;

use itertools::iproduct;

use super::canvas::{Colour, colour};
use crate::tasks::grid::Span;
use crate::tasks::tiles::{FLOOR, GRID_LINE, STRIP, TILE, WALL, arrow_pixel, tile_pixel};
use crate::tasks::{Direction, Kind};

/// The shares of a cell's interior, along each side, whose mean colours tell what it holds.
pub(super) const REGIONS: [Span; 2] = [1.0 / 3.0..2.0 / 3.0, 0.1..0.9];
pub(super) type Look = [Colour; REGIONS.len()];

const BLACK: [u8; 3] = [0; 3];
const WHITE: [u8; 3] = [255; 3];

/// The shares of the first and of the last line that lie inside the level's frame.
const WHOLE: [f32; 2] = [1.0, 1.0];
const HALVED: [f32; 2] = [0.5, 0.5];
const LEADING: [f32; 2] = [1.0, 0.0];
/// Outer walls in the margin's own colour are trimmed with it.
const TRIMMED: [f32; 2] = [0.0, 0.0];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Content {
    Cell(Kind),
    /// Only later hops have arrows. They are known so that a green one never passes for a goal.
    Arrow,
}

#[derive(Clone)]
pub(super) struct Style {
    /// Whether the lines are a maze's walls, or else a grid that is drawn whole.
    pub has_walls: bool,
    pub line: Colour,
    pub floor: Colour,
    /// Of the pitch.
    pub line_shares: &'static [f32],
    pub ends: &'static [[f32; 2]],
    pub least_pitch: f32,
    /// A cell's side in pixels, and the largest window's. Cells are squeezed to fit it, and else they are square.
    pub window: Option<[usize; 2]>,
    /// A style without any takes every ink and paper, of which `line` and `floor` only say which is darker.
    pub sprites: Vec<(Content, Look)>,
}

impl Style {
    pub fn is_plain(&self) -> bool {
        self.sprites.is_empty()
    }

    /// Whether each cell draws the lines above it and to its left, so that the last lines are missing.
    pub fn is_tiled(&self) -> bool {
        self.ends[0] == LEADING
    }
}

pub(super) static STYLES: LazyLock<Vec<Style>> = LazyLock::new(|| {
    let sprite = |kind, look: [[u8; 3]; 2]| (Content::Cell(kind), look.map(colour));
    let printed = Style {
        has_walls: true,
        line: colour(BLACK),
        floor: colour(WHITE),
        line_shares: &[0.015, 0.025, 0.04, 0.06, 0.08, 0.11, 0.15, 0.2, 0.25, 0.33, 0.41, 0.5],
        ends: &[WHOLE, HALVED, TRIMMED],
        least_pitch: 5.0,
        window: None,
        sprites: Vec::new(),
    };
    let diffthinker = Style {
        line_shares: &[0.19, 0.23],
        ends: &[HALVED, TRIMMED],
        sprites: vec![
            sprite(Kind::Start, [[255, 255, 0], [255, 255, 170]]),
            sprite(Kind::Goal, [[0, 0, 255], [170, 170, 255]]),
        ],
        ..printed.clone()
    };
    let maze_dataset = Style {
        line_shares: &[0.5],
        ends: &[WHOLE, TRIMMED],
        least_pitch: 2.0,
        sprites: vec![sprite(Kind::Start, [[0, 255, 0]; 2]), sprite(Kind::Goal, [[255, 0, 0]; 2])],
        ..printed.clone()
    };
    let maze_tiles = Style {
        line: colour(WALL),
        floor: colour(FLOOR),
        line_shares: &[STRIP as f32 / TILE as f32],
        ends: &[LEADING, TRIMMED],
        least_pitch: TILE as f32 - 0.5,
        sprites: tile_sprites(&[Kind::Start, Kind::Goal]),
        ..printed.clone()
    };
    let open_tiles = Style {
        has_walls: false,
        line: colour(GRID_LINE),
        ends: &[LEADING],
        sprites: tile_sprites(&[Kind::Start, Kind::Goal, Kind::Hole, Kind::Printer, Kind::Table]),
        ..maze_tiles.clone()
    };
    // VSP and DiffThinker have these older sprites: an elf, a gift and a pond.
    let gym = Style {
        has_walls: false,
        line: colour([180u8, 200, 230]),
        floor: colour([238u8, 246, 253]),
        line_shares: &[0.03, 0.06, 0.125],
        ends: &[HALVED],
        least_pitch: 6.0,
        window: Some([64, 512]),
        sprites: vec![
            sprite(Kind::Start, [[174, 120, 99], [210, 206, 205]]),
            sprite(Kind::Goal, [[157, 108, 72], [172, 157, 145]]),
            sprite(Kind::Hole, [[106, 226, 248], [91, 210, 245]]),
        ],
    };
    let gymnasium = Style {
        floor: colour([198u8, 224, 242]),
        sprites: vec![
            sprite(Kind::Start, [[142, 148, 158], [168, 186, 202]]),
            sprite(Kind::Goal, [[184, 142, 145], [185, 197, 212]]),
            sprite(Kind::Hole, [[96, 141, 192]; 2]),
        ],
        ..gym.clone()
    };
    let light_on_dark = Style { line: printed.floor, floor: printed.line, ..printed.clone() };
    vec![maze_tiles, open_tiles, diffthinker, maze_dataset, gym, gymnasium, printed, light_on_dark]
});

fn tile_sprites(kinds: &[Kind]) -> Vec<(Content, Look)> {
    let cells = kinds.iter().map(|&kind| (Content::Cell(kind), look(|x, y| tile_pixel(kind.into(), false, x, y))));
    let arrows = Direction::ALL.map(|way| (Content::Arrow, look(|x, y| arrow_pixel(way, x, y).unwrap_or(FLOOR))));
    cells.chain(arrows).collect()
}

fn look(pixel: impl Fn(usize, usize) -> [u8; 3]) -> Look {
    const POINTS: usize = 24;
    REGIONS.map(|region| {
        let share = |point: usize| region.start + (region.end - region.start) * (point as f32 + 0.5) / POINTS as f32;
        let points = (0..POINTS).map(|point| STRIP + (share(point) * (TILE - STRIP) as f32) as usize);
        let colours: Vec<_> = iproduct!(points.clone(), points).map(|(x, y)| colour(pixel(x, y))).collect();
        [0, 1, 2].map(|channel| colours.iter().map(|colour| colour[channel]).sum::<f32>() / colours.len() as f32)
    })
}
