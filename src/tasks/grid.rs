//! Where a level's cells, and the lines between them, lie in a picture.

use std::ops::Range;

use super::Level;
use super::tiles::{STRIP, TILE};

/// As a share of the pitch.
const NARROW_LINE: f32 = 0.125;

pub(super) type Span = Range<f32>;

/// Evenly spaced lines along one side of a picture, with a cell between each two.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Axis {
    pub cells: usize,
    /// The middle of the first line.
    pub origin: f32,
    pub pitch: f32,
    pub line_width: f32,
}

impl Axis {
    /// Fills a span. `ends` are the shares of the first and of the last line that lie inside it.
    pub fn filling(span: &Span, cells: usize, line_share: f32, [first, last]: [f32; 2]) -> Self {
        let pitch = (span.end - span.start) / (cells as f32 + line_share * (first + last - 1.0));
        let line_width = pitch * line_share;
        Self { cells, origin: span.start + (first - 0.5) * line_width, pitch, line_width }
    }

    /// The line before a cell. The last line has the number of cells as its index.
    pub fn line(&self, index: usize) -> Span {
        around(self.origin + index as f32 * self.pitch, self.line_width)
    }

    pub fn interior(&self, cell: usize) -> Span {
        self.line(cell).end..self.line(cell + 1).start
    }

    fn scaled(self, factor: f32) -> Self {
        Self { origin: self.origin * factor, pitch: self.pitch * factor, line_width: self.line_width * factor, ..self }
    }
}

/// Outside the reader its lengths are shares of the picture's sides, so that it also fits a resized copy.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Grid {
    pub(super) x: Axis,
    pub(super) y: Axis,
}

impl Grid {
    /// That of [`Level::draw`].
    pub fn of_tiles(level: &Level) -> Self {
        let axis = |cells| Axis::filling(&(0.0..1.0), cells, STRIP as f32 / TILE as f32, [1.0, 0.0]);
        Self { x: axis(level.cols()), y: axis(level.rows()) }
    }

    /// Cells that fill the picture evenly, with narrow lines between them.
    pub fn filling(level: &Level) -> Self {
        let axis = |cells| Axis::filling(&(0.0..1.0), cells, NARROW_LINE, [0.5, 0.5]);
        Self { x: axis(level.cols()), y: axis(level.rows()) }
    }

    pub(super) fn scaled(self, [across, down]: [f32; 2]) -> Self {
        Self { x: self.x.scaled(across), y: self.y.scaled(down) }
    }

    pub(super) fn cells(&self) -> usize {
        self.x.cells * self.y.cells
    }

    pub(super) fn interior(&self, place: usize) -> [Span; 2] {
        [self.x.interior(place % self.x.cells), self.y.interior(place / self.x.cells)]
    }

    /// Where the lines above a cell and to its left cross.
    pub(super) fn corner(&self, place: usize) -> [Span; 2] {
        [self.x.line(place % self.x.cells), self.y.line(place / self.x.cells)]
    }
}

pub(super) fn middle(span: &Span) -> f32 {
    span.start.midpoint(span.end)
}

pub(super) fn around(middle: f32, length: f32) -> Span {
    middle - length / 2.0..middle + length / 2.0
}

/// The stretch of a span between two shares of its length.
pub(super) fn part(span: &Span, shares: Span) -> Span {
    let at = |share: f32| span.start + share * (span.end - span.start);
    at(shares.start)..at(shares.end)
}

/// Which is empty if they do not meet.
pub(super) fn overlap(first: &Span, second: &Span) -> Span {
    first.start.max(second.start)..first.end.min(second.end)
}

pub(super) fn mean(values: impl Iterator<Item = f32>) -> Option<f32> {
    let (sum, count) = values.fold((0.0, 0), |(sum, count), value| (sum + value, count + 1));
    (count > 0).then(|| sum / count as f32)
}

pub(super) fn median(values: impl Iterator<Item = f32>) -> Option<f32> {
    let mut values: Vec<f32> = values.collect();
    let half = values.len() / 2;
    (!values.is_empty()).then(|| *values.select_nth_unstable_by(half, f32::total_cmp).1)
}
