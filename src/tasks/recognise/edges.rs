//! Measuring the ink on the stretches of line around the cells.

use itertools::iproduct;

use super::canvas::Canvas;
use crate::tasks::Direction;
use crate::tasks::grid::{Axis, Grid, Span, around, median, middle, overlap, part};

/// The stretches of a cell's side that are measured apart, so that half a wall is neither a wall nor an opening.
const PARTS: [Span; 3] = [0.2..0.4, 0.4..0.6, 0.6..0.8];

/// One side of a cell.
#[derive(Clone, Copy)]
pub(super) struct Edge {
    pub place: usize,
    pub side: Direction,
    /// The cell across it, unless it is on the outside.
    pub neighbour: Option<usize>,
}

impl Edge {
    /// An inner edge belongs to the cell below it or to its right.
    pub fn all(grid: &Grid) -> impl Iterator<Item = Self> {
        let edge = |(place, side): (usize, Direction)| {
            let neighbour = side.step(place, grid.y.cells, grid.x.cells);
            neighbour.is_none_or(|neighbour| neighbour < place).then_some(Self { place, side, neighbour })
        };
        iproduct!(0..grid.cells(), Direction::ALL).filter_map(edge)
    }

    /// Numbers the lines of inner edges: first the upright ones, and then the level ones.
    pub fn line(&self, grid: &Grid) -> usize {
        let cols = grid.x.cells;
        if self.side.is_vertical() { cols + self.place / cols } else { self.place % cols }
    }

    /// Whether it lies between two cells that both pass a test.
    pub fn joins(&self, test: impl Fn(usize) -> bool) -> bool {
        test(self.place) && self.neighbour.is_some_and(test)
    }

    pub fn is_leading(&self) -> bool {
        matches!(self.side, Direction::Up | Direction::Left)
    }
}

/// Measures how far luma lies from the paper's towards the lines'.
pub(super) struct Gauge<'a> {
    pub canvas: &'a Canvas<'a>,
    pub grid: Grid,
    pub paper: f32,
    /// 1 for dark lines, and -1 for light ones.
    pub sign: f32,
}

impl Gauge<'_> {
    pub fn ink(&self, area: &[Span; 2]) -> Option<f32> {
        Some(self.sign * (self.paper - self.canvas.mean(area)?[0]))
    }

    /// In each of its parts. A part outside the picture has none.
    pub fn edge(&self, edge: Edge) -> [f32; PARTS.len()] {
        let ((axis, centre, along), is_level) = (self.locate(edge), edge.side.is_vertical());
        // Rounding to pixels moves a thin line by more than its width, and half of an outer one may be cut off.
        let rounding = (2.0 - axis.line_width).clamp(0.0, (0.05 * axis.pitch).min(1.0));
        let slide = if edge.neighbour.is_some() { rounding } else { rounding.max(0.3 * axis.line_width) };
        let width = band_width(&axis);
        PARTS.map(|shares| {
            let bands = [-slide, 0.0, slide]
                .map(|offset| upright([around(centre + offset, width), part(&along, shares.clone())], is_level));
            bands.iter().filter_map(|band| self.ink(band)).reduce(f32::max).unwrap_or(0.0)
        })
    }

    /// The most ink on the way across an edge, from one cell into the next. It finds a wall that the grid has missed.
    pub fn passage(&self, edge: Edge) -> f32 {
        let (axis, centre, along) = self.locate(edge);
        let width = band_width(&axis);
        let steps = (0.8 * axis.pitch / width - 1.0) as i32;
        let band = |step: i32| [around(centre + step as f32 * width / 2.0, width), part(&along, 0.3..0.7)];
        (-steps..=steps).filter_map(|step| self.ink(&upright(band(step), edge.side.is_vertical()))).fold(0.0, f32::max)
    }

    /// The axis across an edge, the edge's place on it, and its span along the other.
    fn locate(&self, edge: Edge) -> (Axis, f32, Span) {
        let Grid { x, y } = self.grid;
        let (row, col) = (edge.place / x.cells, edge.place % x.cells);
        let (axis, index, along) =
            if edge.side.is_vertical() { (y, row, x.interior(col)) } else { (x, col, y.interior(row)) };
        (axis, middle(&axis.line(index + usize::from(!edge.is_leading()))), along)
    }

    /// Whether lines with this much ink go on beyond any side, or anything stands out there by `contrast`.
    pub fn goes_on(&self, frame: &[Span; 2], line_ink: f32, contrast: f32) -> bool {
        let Grid { x, y } = self.grid;
        let goes_on = |(is_level, is_last): (bool, bool)| {
            let (axis, other, extent) = if is_level { (y, x, &frame[0]) } else { (x, y, &frame[1]) };
            let (edge, outwards) = if is_last { (axis.line(axis.cells).end, 1.0) } else { (axis.line(0).start, -1.0) };
            let beyond = around(edge + outwards * 0.35 * axis.pitch, 0.4 * axis.pitch);
            let stretch = |along: Span| self.ink(&upright([beyond.clone(), overlap(&along, extent)], is_level));
            let lines =
                (0..=other.cells).filter_map(|cell| stretch(around(middle(&other.line(cell)), band_width(&other))));
            let interiors = (0..other.cells).filter_map(|cell| stretch(other.interior(cell)));
            let usual = median(interiors.clone()).unwrap_or(0.0);
            median(lines.clone()).is_some_and(|ink| ink - usual > line_ink / 3.0)
                || lines.chain(interiors).any(|ink| (ink - usual).abs() > contrast / 2.0)
        };
        iproduct!([false, true], [false, true]).any(goes_on)
    }
}

/// The middle of a thick line, or all of a thin one however it is blurred.
fn band_width(axis: &Axis) -> f32 {
    (0.6 * axis.line_width).max((0.2 * axis.pitch).min(2.0))
}

/// Columns and rows, from the spans across a line and along it.
fn upright([across, along]: [Span; 2], is_level: bool) -> [Span; 2] {
    if is_level { [along, across] } else { [across, along] }
}
