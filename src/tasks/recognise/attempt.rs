//! Reading a picture on one grid and in one style.

use anyhow::{Context, Result, bail, ensure};
use itertools::{Itertools, iproduct};

use super::canvas::{Canvas, distance};
use super::cells::{self, Palette};
use super::edges::{Edge, Gauge};
use super::ends::{Ends, Mark, Position};
use super::styles::{Content, Look, Style};
use crate::tasks::grid::{Grid, Span, mean, median};
use crate::tasks::{Cell, Direction, Kind, Level, Task};

/// In luma, between a printed maze's walls and its paper.
const LEAST_CONTRAST: f32 = 20.0;
/// As shares of the strongest wall's ink: the most on an opening and the least on a wall. Between them is doubt.
const OPENING: f32 = 0.3;
const WALL: f32 = 0.5;
/// The least ink of a lake's lines: as a share of its style's, and in each outer row as a share of the others'.
const FAINTEST_GRID: f32 = 0.08;
const FAINTEST_ROW: f32 = 0.4;
/// How far a lake's usual bare cell may be from its style's floor.
const FLOOR_ERROR: f32 = 14.0;
/// The share of a grid line's luma below which it is a wall.
const DARKEST_LINE: f32 = 0.5;
/// A line that seems thinner than this many pixels may be a single one, which resizing can lose.
const FRAIL_LINE: f32 = 2.5;
/// The fewest clear cells that make a picture a level, if it has a doubt or no known sprites.
const FEWEST_CELLS: usize = 6;

/// In the order of [`Direction::ALL`].
const SIDES: [&str; 4] = ["above", "below", "to the left of", "to the right of"];
const BARE: Option<Content> = Some(Content::Cell(Kind::Floor));

/// What speaks for a reading, from the weakest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Evidence {
    Lines,
    Sprites,
    /// Our own tiles, from edge to edge.
    WholeTiles,
}

/// What came of a grid that fits most of the picture.
pub(super) struct Attempt {
    pub style: &'static Style,
    pub grid: Grid,
    pub evidence: Evidence,
    /// Cells and edges that could not be read.
    pub doubts: usize,
    pub level: Result<Level>,
}

impl Attempt {
    /// A few cells can match any picture by chance.
    pub fn resembles_level(&self) -> bool {
        self.grid.cells() >= FEWEST_CELLS + self.doubts
    }
}

/// Whether an edge is a wall, unless that is in doubt.
type Walls = Vec<(Edge, Option<bool>)>;

/// Gives nothing if the picture is not a level on this grid at all.
pub(super) fn attempt(
    canvas: &Canvas,
    frame: &[Span; 2],
    style: &'static Style,
    grid: Grid,
    ends: Ends,
) -> Option<Attempt> {
    let looks = cells::looks(canvas, &grid)?;
    let (floor, nominal) = (cells::floor(style, &looks), style.floor[0] - style.line[0]);
    let gauge = Gauge { canvas, grid, paper: floor[0][0], sign: nominal.signum() };
    let identify = |contrast| {
        let palette = Palette::new(style, floor, contrast);
        let contents: Vec<_> = looks.iter().map(|look| palette.identify(look)).collect();
        // Without one of its sprites, nothing says that a picture is in this style.
        let has_sprite = style.is_plain()
            || contents.iter().any(|content| matches!(content, Some(Content::Cell(kind)) if *kind != Kind::Floor));
        (has_sprite && 2 * contents.iter().flatten().count() >= contents.len()).then_some(contents)
    };
    let (contents, (ink, mut walls)) = match (style.is_plain(), style.has_walls) {
        (true, _) => read_walls(&gauge, style).and_then(|walls| Some((identify(walls.0)?, walls)))?,
        (false, true) => (identify(nominal)?, read_walls(&gauge, style)?),
        (false, false) => {
            let contents = identify(nominal)?;
            let lines = check_lines(&gauge, style, &contents, &looks)?;
            (contents, lines)
        }
    };
    if style.has_walls {
        doubt_blocked_openings(&gauge, &contents, ink, &mut walls);
    }
    let doubtful_edges = walls.iter().filter(|wall| wall.1.is_none()).count();
    // A lake may have a black strip beside it. A maze's outer walls may lie outside its frame.
    let (extent, contrast) = if style.has_walls { (&canvas.bounds(), ink) } else { (frame, nominal) };
    if 4 * doubtful_edges > walls.len() || gauge.goes_on(extent, ink, contrast) {
        return None;
    }
    let doubts = doubtful_edges + contents.iter().filter(|content| content.is_none()).count();
    let evidence = match style.is_plain() {
        true => Evidence::Lines,
        false if style.is_tiled() && *frame == canvas.bounds() => Evidence::WholeTiles,
        false => Evidence::Sprites,
    };
    Some(Attempt { style, grid, evidence, doubts, level: assemble(style, &grid, &contents, &walls, ends) })
}

/// Also gives the ink of a wall.
fn read_walls(gauge: &Gauge, style: &Style) -> Option<(f32, Walls)> {
    let grid = &gauge.grid;
    let measure = |is_inner: bool| {
        let edges = Edge::all(grid).filter(|edge| edge.neighbour.is_some() == is_inner);
        let drawn = edges.filter(|edge| edge.is_leading() || !style.is_tiled());
        drawn.map(|edge| (edge, gauge.edge(edge))).collect::<Vec<_>>()
    };
    let least = |parts: &[f32; 3]| parts.iter().copied().fold(f32::INFINITY, f32::min);
    let outer = measure(false);
    let outer_ink = median(outer.iter().map(|(_, parts)| least(parts)))?;
    let gaps = outer.iter().filter(|(_, parts)| least(parts) < OPENING * outer_ink).count();
    let least_ink = if style.is_plain() { LEAST_CONTRAST } else { (style.floor[0] - style.line[0]) / 4.0 };
    if outer_ink < least_ink || gaps > (outer.len() / 8).max(2) {
        return None;
    }
    // The outer wall may be thicker or thinner than the others, of which a corridor has none.
    let inner = measure(true);
    let strongest = inner.iter().map(|(_, parts)| least(parts)).fold(0.0, f32::max);
    let inner_ink = if strongest > outer_ink / 5.0 { strongest } else { outer_ink };
    let judge = |(edge, parts): (Edge, [f32; 3])| {
        let ink = if edge.neighbour.is_some() { inner_ink } else { inner_ink.min(outer_ink) };
        let (is_wall, is_open) = (least(&parts) > WALL * ink, parts.iter().all(|part| part.abs() < OPENING * ink));
        (edge, (is_wall || is_open).then_some(is_wall))
    };
    let mut walls: Walls = outer.into_iter().chain(inner).map(judge).collect();
    let openings = walls.iter().filter(|wall| wall.1 == Some(false)).count();
    let is_plain_grid = style.is_plain() && 3 * openings < grid.cells();
    if is_plain_grid || !has_posts(gauge, &walls, inner_ink) {
        return None;
    }
    // Lost walls leave loops, and so more openings than a tree has.
    let has_loops =
        walls.iter().filter(|(edge, wall)| edge.neighbour.is_some() && *wall == Some(false)).count() >= grid.cells();
    if has_loops && grid.x.line_width * (inner_ink / outer_ink).min(1.0) < FRAIL_LINE.min(grid.x.pitch / 5.0) {
        doubt_lost_lines(grid, &mut walls);
    }
    Some((inner_ink, walls))
}

/// Whether most places where inner lines cross are on a wall. On too fine a grid, half of them are not.
fn has_posts(gauge: &Gauge, walls: &Walls, ink: f32) -> bool {
    let (grid, cols) = (&gauge.grid, gauge.grid.x.cells);
    let mut is_touched = vec![false; grid.cells() + cols];
    for (edge, _) in walls.iter().filter(|(edge, wall)| edge.neighbour.is_some() && *wall == Some(true)) {
        is_touched[edge.place] = true;
        is_touched[edge.place + if edge.side.is_vertical() { 1 } else { cols }] = true;
    }
    let posts = iproduct!(1..grid.y.cells, 1..cols).map(|(row, col)| row * cols + col);
    let is_bare =
        |&post: &usize| !is_touched[post] && gauge.ink(&grid.corner(post)).is_none_or(|seen| seen < WALL * ink);
    4 * posts.clone().filter(is_bare).count() <= posts.count()
}

fn doubt_blocked_openings(gauge: &Gauge, contents: &[Option<Content>], ink: f32, walls: &mut Walls) {
    for (edge, wall) in walls.iter_mut().filter(|wall| wall.1 == Some(false)) {
        if edge.joins(|place| contents[place] == BARE) && gauge.passage(*edge) > WALL * ink {
            *wall = None;
        }
    }
}

/// A thin line without any wall may have fallen between two pixels.
fn doubt_lost_lines(grid: &Grid, walls: &mut Walls) {
    let mut is_seen = vec![false; grid.x.cells + grid.y.cells];
    for (edge, wall) in walls.iter().filter(|(edge, _)| edge.neighbour.is_some()) {
        is_seen[edge.line(grid)] |= *wall != Some(false);
    }
    let lost = walls.iter_mut().filter(|(edge, _)| edge.neighbour.is_some() && !is_seen[edge.line(grid)]);
    lost.for_each(|(_, wall)| *wall = None);
}

/// A lake or a room has no walls, and its lines show between bare cells. Also gives their ink.
fn check_lines(gauge: &Gauge, style: &Style, contents: &[Option<Content>], looks: &[Look]) -> Option<(f32, Walls)> {
    let (grid, is_bare) = (&gauge.grid, |place: usize| contents[place] == BARE);
    let errors = (0..looks.len()).filter(|&place| is_bare(place)).map(|place| distance(looks[place][1], style.floor));
    // A photograph can match the colours of a few sprites by chance, but hardly the floor's as well.
    if median(errors).map_or(!style.is_tiled(), |error| error > FLOOR_ERROR) {
        return None;
    }
    if !style.is_tiled()
        && cells::has_floor_beside(gauge.canvas, grid, &looks[(0..looks.len()).find(|&at| is_bare(at))?])
    {
        return None;
    }
    let (mut walls, mut inks) = (Walls::new(), Vec::new());
    for edge in Edge::all(grid).filter(|edge| edge.neighbour.is_some() || edge.is_leading() && style.is_tiled()) {
        let luma = gauge.paper - gauge.edge(edge).iter().sum::<f32>() / 3.0;
        if edge.joins(is_bare) {
            inks.push((edge, (looks[edge.place][1][0] - luma).max(0.0)));
        }
        walls.push((edge, (luma > DARKEST_LINE * style.line[0]).then_some(false)));
    }
    let mean_ink = |is_among: &dyn Fn(&Edge) -> bool| mean(inks.iter().filter(|ink| is_among(&ink.0)).map(|ink| ink.1));
    let nominal = style.floor[0] - style.line[0];
    let usual = mean_ink(&|_| true).unwrap_or(nominal);
    // A pale margin would pass for outer rows of floor, but the lines do not run through it.
    let is_lined = |side: Direction| {
        let is_outer = |place| side.step(place, grid.y.cells, grid.x.cells).is_none();
        mean_ink(&|edge| edge.joins(is_outer)).is_none_or(|ink| ink > FAINTEST_ROW * usual)
    };
    (usual > FAINTEST_GRID * nominal && Direction::ALL.into_iter().all(is_lined))
        .then_some((usual.max(nominal / 6.0), walls))
}

fn assemble(style: &Style, grid: &Grid, contents: &[Option<Content>], walls: &Walls, ends: Ends) -> Result<Level> {
    ensure!(!contents.contains(&Some(Content::Arrow)), "the picture has arrows: it shows a later hop, not a start");
    let (cols, is_maze) = (grid.x.cells, style.has_walls);
    let mut cells = vec![Cell { kind: Kind::Floor, wall_above: is_maze, wall_left: is_maze }; contents.len()];
    let mut marks: Vec<Mark> = Vec::new();
    for (place, content) in contents.iter().enumerate() {
        match *content {
            Some(Content::Cell(kind @ (Kind::Start | Kind::Goal))) => marks.push((place, Some(kind))),
            Some(Content::Cell(kind)) => cells[place].kind = kind,
            _ => marks.push((place, None)),
        }
    }
    let describe =
        |edge: &Edge| format!("{} the cell at {}", SIDES[edge.side as usize], Position::of(edge.place, cols));
    let mut gaps = Vec::new();
    for (edge, wall) in walls {
        match *wall {
            None if is_maze => bail!("cannot tell whether there is a wall {}", describe(edge)),
            None => bail!("the grid's line is not clear {}", describe(edge)),
            Some(is_wall) if edge.neighbour.is_some() => *cells[edge.place].wall_mut(edge.side) = is_wall,
            Some(false) if is_maze => gaps.push(*edge),
            Some(_) => {}
        }
    }
    // Those who mark the ends in known colours close the outer wall.
    let most_gaps = if marks.iter().any(|mark| mark.1.is_some()) { 0 } else { 2 };
    if let Some(gap) = gaps.get(most_gaps) {
        bail!("the outer wall has a gap too many, {}", describe(gap));
    }
    if marks.len() < 2 {
        let is_clear = gaps.len() == 2 && gaps[0].is_leading() != gaps[1].is_leading();
        gaps.retain(|gap| marks.iter().all(|mark| mark.0 != gap.place));
        let role = |gap: &Edge| is_clear.then_some(if gap.is_leading() { Kind::Start } else { Kind::Goal });
        marks.extend(gaps.iter().map(|gap| (gap.place, role(gap))));
    }
    ends.settle(marks, &mut cells, cols, is_maze)?;
    let holds_all = |task: &Task| cells.iter().all(|cell| task.letter(cell.kind).is_some());
    let alike = Task::ALL.into_iter().filter(|task| task.facts().has_walls == is_maze);
    let task = alike.find_or_last(holds_all).context("no task looks like this")?;
    Level::new(task, cols, cells, |row| format!("row {}", row + 1))
}
