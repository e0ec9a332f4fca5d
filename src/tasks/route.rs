//! Routes as red lines on a level's picture. Only the line decides a move, so a wrong line is a wrong plan.

use std::collections::HashSet;
use std::ops::Range;

use image::imageops::{self, FilterType};
use image::{Rgb, RgbImage};
use itertools::{Itertools, iproduct};

use super::grid::{Grid, Span, around, mean, median, middle, part};
use super::tiles::AGENT;
use super::{Action, Direction, Level};

/// How much redder than the background a line must be. Ours is 205 redder, and a table blurs about 30 into a strip.
const LEAST_REDNESS: f32 = 55.0;
/// A picture with smaller cells is enlarged before a route is drawn on it.
const LEAST_DRAWN_PITCH: f32 = 12.0;

impl Level {
    /// Follows a red line from the start. `picture` is [`Level::draw`]'s at any size, with the line on top.
    pub fn read_route(&self, picture: &RgbImage) -> Vec<String> {
        self.read_route_on(picture, Grid::of_tiles(self))
    }

    /// Reads the route on any picture of the level, whose cells lie on `grid`.
    pub fn read_route_on(&self, picture: &RgbImage, grid: Grid) -> Vec<String> {
        let steps = Ink::new(picture, grid).map_or_else(Vec::new, |ink| ink.follow(self.start));
        let mut actions: Vec<Action> = steps.iter().map(|step| Action::Move(step.direction)).collect();
        if !steps.is_empty() {
            let places = std::iter::once(self.start).chain(steps.iter().map(|step| step.to)).collect_vec();
            self.task().definition().complete_route(self, &places, &mut actions);
        }
        actions.into_iter().map(|action| action.word().into()).collect()
    }

    /// A picture of the level with the plan's moves on it, as far as they keep the rules.
    pub fn draw_route_on(&self, picture: &RgbImage, grid: Grid, plan: &[String]) -> RgbImage {
        let pitch = |picture| in_pixels(grid, picture).x.pitch.min(in_pixels(grid, picture).y.pitch);
        let factor = (LEAST_DRAWN_PITCH / pitch(picture)).ceil() as u32;
        let mut drawn =
            imageops::resize(picture, picture.width() * factor, picture.height() * factor, FilterType::Nearest);
        let (grid, width) = (in_pixels(grid, &drawn), pitch(picture) * factor as f32 / 5.0);
        let places = std::iter::once(self.start).chain(self.replay(plan).steps.into_iter().map(|step| step.1.place));
        for (from, to) in places.tuple_windows() {
            let [first, last] = [from.min(to), from.max(to)].map(|place| grid.interior(place));
            let stroke =
                [0, 1].map(|axis| around(middle(&first[axis]), width).start..around(middle(&last[axis]), width).end);
            points(&stroke, &drawn).for_each(|point| drawn[point] = Rgb(AGENT));
        }
        drawn
    }
}

fn in_pixels(grid: Grid, picture: &RgbImage) -> Grid {
    grid.scaled([picture.width() as f32, picture.height() as f32])
}

#[derive(Clone, Copy)]
struct Step {
    direction: Direction,
    to: usize,
    strip: Strip,
}

/// What lies between two cells' interiors. No cell is coloured there, so neither the agent nor a goal is in the way.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Strip {
    /// The cell below it or to its right.
    owner: usize,
    is_above: bool,
}

/// The red in a picture of a level.
struct Ink<'a> {
    picture: &'a RgbImage,
    grid: Grid,
    /// The redness of grey in this picture, which a colour cast moves.
    background: f32,
}

impl<'a> Ink<'a> {
    fn new(picture: &'a RgbImage, grid: Grid) -> Option<Self> {
        if picture.is_empty() {
            return None;
        }
        let ink = Self { picture, grid: in_pixels(grid, picture), background: 0.0 };
        // The lines' crossings are off every route. A lake's are blue, so a cell's corner may be the nearer to grey.
        let usual =
            |area: &dyn Fn(usize) -> [Span; 2]| median((0..grid.cells()).map(|place| ink.redness(&area(place))));
        let crossings = usual(&|place| ink.grid.corner(place))?;
        let corners = usual(&|place| ink.grid.interior(place).map(|side| part(&side, 0.0..0.15)))?;
        Some(Self { background: corners.clamp(crossings, crossings + LEAST_REDNESS / 2.0), ..ink })
    }

    fn follow(&self, start: usize) -> Vec<Step> {
        let (mut steps, mut crossed) = (Vec::<Step>::new(), HashSet::new());
        loop {
            let (place, heading) = steps.last().map_or((start, None), |step| (step.to, Some(step.direction)));
            let branches = Direction::ALL.into_iter().filter_map(|direction| {
                let to = direction.step(place, self.grid.y.cells, self.grid.x.cells)?;
                let strip = Strip { owner: to.max(place), is_above: direction.is_vertical() };
                let strength = self.crossing(strip);
                (strength > 0.0 && !crossed.contains(&strip)).then_some((Step { direction, to, strip }, strength))
            });
            let is_straight = |step: &Step| Some(step.direction) == heading;
            let best = branches.max_by(|a, b| is_straight(&a.0).cmp(&is_straight(&b.0)).then(a.1.total_cmp(&b.1)));
            let Some((step, _)) = best else { return steps };
            crossed.insert(step.strip);
            steps.push(step);
        }
    }

    /// How much red gets all the way over a strip, or 0. A thick line that runs along it reaches only one side.
    fn crossing(&self, Strip { owner, is_above }: Strip) -> f32 {
        let ([left, top], [xs, ys]) = (self.grid.corner(owner), self.grid.interior(owner));
        let red_in = |half: Span| {
            // A lane is one of the picture's own pixels wide, so that a thin line is not averaged away.
            let redness = |lane: u32| {
                let lane = lane as f32..lane as f32 + 1.0;
                self.redness(&if is_above {
                    [lane, part(&top, half.clone())]
                } else {
                    [part(&left, half.clone()), lane]
                })
            };
            let lanes = if is_above { pixels(&xs, self.picture.width()) } else { pixels(&ys, self.picture.height()) };
            mean(lanes.map(|lane| (redness(lane) - LEAST_REDNESS).max(0.0))).unwrap_or(0.0)
        };
        red_in(0.0..0.5).min(red_in(0.5..1.0))
    }

    fn redness(&self, area: &[Span; 2]) -> f32 {
        let colours = points(area, self.picture).map(|point| self.picture[point].0.map(f32::from));
        mean(colours.map(|[red, green, blue]| red - green.max(blue))).unwrap_or(0.0) - self.background
    }
}

fn points([xs, ys]: &[Span; 2], picture: &RgbImage) -> impl Iterator<Item = (u32, u32)> + use<> {
    iproduct!(pixels(xs, picture.width()), pixels(ys, picture.height()))
}

/// At least one, along a side of a picture.
fn pixels(span: &Span, side: u32) -> Range<u32> {
    let middle = (middle(span) as u32).min(side - 1);
    middle.min(span.start.round() as u32)..(middle + 1).max(span.end.round() as u32).min(side)
}
