//! Finding the grid: evenly spaced lines are fitted to how much of each column and row has the lines' colour.

use std::collections::BTreeMap;

use itertools::{Itertools, iproduct};

use super::canvas::{Canvas, colour, distance};
use super::styles::Style;
use crate::tasks::MAX_SIDE;
use crate::tasks::grid::{Axis, Grid, Span, overlap};

/// How many sizes of maze are tried. In a small one the outer walls can make too coarse a grid fit best.
const MAZE_SIZES: usize = 3;
/// The least sum of the two sides' correlations with their lines.
const LEAST_FIT: f32 = 0.6;
/// How far a cell's width may be from what its height implies: a share of it, and pixels over the whole level.
const SHAPE_SLACK: [f32; 2] = [0.04, 2.0];
/// Keeps the noise of a flat profile from counting as lines.
const LEAST_DEVIATION: f32 = 0.01;

/// For columns and for rows, the running sums of their likeness to a style's lines, and of its square.
pub(super) struct Profiles<'a> {
    style: &'a Style,
    sums: [Vec<[f32; 2]>; 2],
}

impl<'a> Profiles<'a> {
    pub fn new(canvas: &Canvas, style: &'a Style) -> Self {
        let (width, height) = canvas.picture.dimensions();
        let mut totals = [width, height].map(|side| vec![0.0; side as usize]);
        let contrast = distance(style.line, style.floor);
        for (x, y, pixel) in canvas.picture.enumerate_pixels() {
            let likeness = (1.0 - distance(colour(pixel.0), style.line) / contrast).max(0.0);
            totals[0][x as usize] += likeness / height as f32;
            totals[1][y as usize] += likeness / width as f32;
        }
        let sums = totals.map(|means| {
            let add = |[sum, squares]: &mut [f32; 2], mean: f32| {
                (*sum, *squares) = (*sum + mean, *squares + mean * mean);
                Some([*sum, *squares])
            };
            std::iter::once(0.0).chain(means).scan([0.0; 2], add).collect()
        });
        Self { style, sums }
    }

    /// The best grid of each of the likeliest sizes that fill a frame, and the same with its lines shifted to fit.
    /// Each comes with its fit.
    pub fn grids(&self, frame: &[Span; 2]) -> Vec<(f32, Grid)> {
        let (style, profiles) = (self.style, [0, 1].map(|axis| Profile::new(&self.sums[axis], &frame[axis])));
        let mut best = BTreeMap::new();
        for (&share, &ends) in iproduct!(style.line_shares, style.ends) {
            let [across, down] = profiles.each_ref().map(|profile| {
                let axes = (1..=MAX_SIDE).map(|cells| Axis::filling(profile.span, cells, share, ends));
                let axes = axes.take_while(|axis| axis.pitch >= style.least_pitch);
                axes.map(|axis| (profile.fit(&axis), axis)).collect::<Vec<_>>()
            });
            for (&(x_fit, x), &(y_fit, y)) in iproduct!(&across, &down) {
                let (fit, grid) = (x_fit + y_fit, Grid { x, y });
                if fit > LEAST_FIT / 2.0 && grid.cells() > 1 && has_shape(style, &grid) {
                    let known = best.entry((y.cells, x.cells)).or_insert((fit, grid));
                    if fit > known.0 {
                        *known = (fit, grid);
                    }
                }
            }
        }
        let shifted = |Grid { x, y }| Grid { x: profiles[0].shifted(x), y: profiles[1].shifted(y) };
        let sizes = if style.has_walls { MAZE_SIZES } else { 1 };
        let likeliest = best.into_values().k_largest_by(sizes, |a, b| a.0.total_cmp(&b.0));
        let with_fit = |grid: Grid| (profiles[0].fit(&grid.x) + profiles[1].fit(&grid.y), grid);
        likeliest
            .flat_map(|(_, grid)| [grid, shifted(grid)])
            .dedup()
            .map(with_fit)
            .filter(|found| found.0 >= LEAST_FIT)
            .collect()
    }
}

fn has_shape(style: &Style, Grid { x, y }: &Grid) -> bool {
    let [share, pixels] = SHAPE_SLACK;
    let slack = share * x.pitch + pixels / x.cells.min(y.cells) as f32;
    let squeezed = style.window.map(|[cell, window]| [x, y].map(|axis| cell.min(window / axis.cells) as f32));
    squeezed.into_iter().chain([[1.0; 2]]).any(|[width, height]| (x.pitch - y.pitch * width / height).abs() <= slack)
}

/// One side of a frame.
struct Profile<'a> {
    sums: &'a [[f32; 2]],
    span: &'a Span,
    mean: f32,
    deviation: f32,
}

impl<'a> Profile<'a> {
    fn new(sums: &'a [[f32; 2]], span: &'a Span) -> Self {
        let total = |power: usize| sums[span.end as usize][power] - sums[span.start as usize][power];
        let [mean, square] = [0, 1].map(|power| total(power) / (span.end - span.start));
        Self { sums, span, mean, deviation: (square - mean * mean).max(0.0).sqrt() + LEAST_DEVIATION }
    }

    fn sum_before(&self, at: f32) -> f32 {
        let pixel = (at as usize).min(self.sums.len() - 2);
        self.sums[pixel][0] + (self.sums[pixel + 1][0] - self.sums[pixel][0]) * (at - pixel as f32)
    }

    /// The correlation between the profile and being on a line.
    fn fit(&self, axis: &Axis) -> f32 {
        let lines = (0..=axis.cells).map(|index| overlap(&axis.line(index), self.span)).filter(|line| !line.is_empty());
        let (covered, sum) = lines.fold((0.0, 0.0), |(covered, sum), line| {
            (covered + line.end - line.start, sum + self.sum_before(line.end) - self.sum_before(line.start))
        });
        let rest = self.span.end - self.span.start - covered;
        (sum - self.mean * covered) / ((covered * rest).sqrt().max(1.0) * self.deviation)
    }

    /// Moves the outer lines, and the others with them, while the fit improves. A frame is only right to a few pixels.
    fn shifted(&self, start: Axis) -> Axis {
        let (mut axis, mut fit, mut step) = (start, self.fit(&start), start.pitch / 8.0);
        while step >= 0.2 {
            let moved = iproduct!([-step, 0.0, step], [-step, 0.0, step]).map(|(first, last)| Axis {
                origin: axis.origin + first,
                pitch: axis.pitch + (last - first) / axis.cells as f32,
                ..axis
            });
            let is_near = |moved: &Axis| {
                [0, start.cells]
                    .iter()
                    .all(|&end| (moved.line(end).start - start.line(end).start).abs() < start.pitch / 3.0)
            };
            match moved.filter(is_near).map(|moved| (self.fit(&moved), moved)).max_by(|a, b| a.0.total_cmp(&b.0)) {
                Some((better, moved)) if better > fit => (fit, axis) = (better, moved),
                _ => step /= 2.0,
            }
        }
        axis
    }
}
