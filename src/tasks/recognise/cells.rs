//! Telling what a cell holds by its colours.

use super::canvas::{Canvas, distance};
use super::styles::{Content, Look, REGIONS, Style};
use crate::tasks::grid::{Grid, median, part};
use crate::tasks::{Direction, Kind};

/// How far a cell may be from its sprite, as a share of that sprite's distance from the floor.
const MOST_ERROR: f32 = 0.45;
/// How much of the way from its sprite towards any other a cell may lie. Half would be a toss-up.
const MOST_DRIFT: f32 = 0.42;
/// How far a printed maze's bare cell may be from the others, as a share of the walls' contrast.
const MOST_STAIN: f32 = 0.2;
/// How far the centres of two bare cells of one lake may be apart.
const SAME_FLOOR: f32 = 4.0;

pub(super) fn looks(canvas: &Canvas, grid: &Grid) -> Option<Vec<Look>> {
    let look = |place| {
        let [centre, body] =
            REGIONS.map(|region| canvas.mean(&grid.interior(place).map(|side| part(&side, region.clone()))));
        Some([centre?, body?])
    };
    (0..grid.cells()).map(look).collect()
}

/// A maze's paper is measured, since it may have any colour and its walls blur into it.
pub(super) fn floor(style: &Style, looks: &[Look]) -> Look {
    let is_measured = style.has_walls && (style.is_plain() || style.least_pitch < 4.0) && looks.len() > 4;
    let measured = |region: usize, channel: usize| median(looks.iter().map(|look| look[region][channel]));
    [0, 1].map(|region| {
        [0, 1, 2].map(|channel| measured(region, channel).filter(|_| is_measured).unwrap_or(style.floor[channel]))
    })
}

/// Whether a cell just outside a grid looks like `floor`, so that the lake goes on. Faint lines would not show that.
pub(super) fn has_floor_beside(canvas: &Canvas, grid: &Grid, floor: &Look) -> bool {
    Direction::ALL.into_iter().any(|side| {
        let outer = (0..grid.cells()).filter(|&place| side.step(place, grid.y.cells, grid.x.cells).is_none());
        let sign = if matches!(side, Direction::Up | Direction::Left) { -1.0 } else { 1.0 };
        let (axis, shift) = if side.is_vertical() { (1, sign * grid.y.pitch) } else { (0, sign * grid.x.pitch) };
        let mut errors = outer.filter_map(|place| {
            let mut centre = grid.interior(place).map(|span| part(&span, REGIONS[0].clone()));
            centre[axis] = centre[axis].start + shift..centre[axis].end + shift;
            Some(distance(canvas.mean(&centre)?, floor[0]))
        });
        errors.any(|error| error < SAME_FLOOR)
    })
}

pub(super) struct Palette {
    /// Each sprite, with how far a cell may be from it.
    entries: Vec<(Content, Look, f32)>,
    /// A cell of solid wall, which is as dark as some sprites.
    wall: Option<Look>,
}

impl Palette {
    pub fn new(style: &Style, floor: Look, contrast: f32) -> Self {
        let sprites = style.sprites.iter().map(|&(content, look)| (content, look, MOST_ERROR * apart(&look, &floor)));
        let floor_error = sprites.clone().map(|entry| entry.2).reduce(f32::min).unwrap_or(MOST_STAIN * contrast);
        let entries = std::iter::once((Content::Cell(Kind::Floor), floor, floor_error)).chain(sprites).collect();
        Self { entries, wall: (style.has_walls && !style.is_plain()).then_some([style.line; 2]) }
    }

    pub fn identify(&self, seen: &Look) -> Option<Content> {
        let is_clear = |content: Content, look: &Look| {
            let others = self.entries.iter().filter(|other| other.0 != content).map(|other| &other.1);
            others.chain(&self.wall).all(|other| drift(seen, look, other) <= MOST_DRIFT)
        };
        let mut close = self.entries.iter().filter(|(_, look, error)| apart(seen, look) <= *error);
        close.find(|(content, look, _)| is_clear(*content, look)).map(|entry| entry.0)
    }
}

/// The root mean square over the regions.
fn apart(first: &Look, second: &Look) -> f32 {
    (first.iter().zip(second).map(|(&a, &b)| distance(a, b).powi(2)).sum::<f32>() / first.len() as f32).sqrt()
}

/// Where `seen` falls on the line from `own`, at 0, to `other`, at 1.
fn drift(seen: &Look, own: &Look, other: &Look) -> f32 {
    let (mut along, mut length) = (0.0, 0.0);
    for ((seen, own), other) in seen.as_flattened().iter().zip(own.as_flattened()).zip(other.as_flattened()) {
        along += (seen - own) * (other - own);
        length += (other - own) * (other - own);
    }
    along / length
}
