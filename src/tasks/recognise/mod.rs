//! Reading a picture of a level. `docs/pictures.md` says which pictures are read.
//!
//! Each way to trim the margins is tried with each style and its likeliest grids. A grid gives a level only if every
//! cell and every edge is clear, and all grids that give one must give the same.

mod attempt;
mod canvas;
mod cells;
mod edges;
mod ends;
mod lines;
mod margin;
mod styles;

use std::borrow::Cow;
use std::fmt;

use anyhow::{Result, ensure};
use image::{RgbImage, imageops};
use itertools::Itertools;

use self::attempt::{Attempt, Evidence, attempt};
use self::canvas::Canvas;
pub use self::ends::{Ends, Position};
use self::lines::Profiles;
use self::styles::STYLES;
use super::{Grid, Level, MAX_SIDE};

/// A larger picture is shrunk first. The largest level still has 32 pixels a cell.
const LARGEST_SIDE: u32 = 2048;
/// How many clear cells one doubt cancels, when grids are compared.
const DOUBT_CELLS: isize = 4;

/// A level, and where it lies in its picture.
#[derive(Clone, Debug, PartialEq)]
pub struct Reading {
    pub level: Level,
    pub grid: Grid,
    /// Whether the picture is in the style of [`Level::draw`].
    pub is_tiles: bool,
}

/// The error for a picture that shows no level at all. Any other is for a level that could not be read.
#[derive(Debug)]
pub struct NoLevel;

impl fmt::Display for NoLevel {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "not a picture of a level: it shows no maze, lake or room of up to {MAX_SIDE} cells a side")
    }
}

impl std::error::Error for NoLevel {}

impl Reading {
    pub fn of(picture: &RgbImage, ends: Ends) -> Result<Self> {
        ensure!(!picture.is_empty(), NoLevel);
        let picture = match picture.width().max(picture.height()).div_ceil(LARGEST_SIDE) {
            1 => Cow::Borrowed(picture),
            factor => {
                let [width, height] = [picture.width(), picture.height()].map(|side| side.div_ceil(factor));
                Cow::Owned(imageops::thumbnail(picture, width, height))
            }
        };
        let Attempt { style, grid, level, .. } = choose(attempts(&Canvas::new(&picture), ends))?;
        let shares = [picture.width(), picture.height()].map(|side| 1.0 / side as f32);
        Ok(Self { level: level?, grid: grid.scaled(shares), is_tiles: style.is_tiled() })
    }
}

impl Level {
    /// The level of a picture that leaves no doubt about its start and goal.
    pub fn from_picture(picture: &RgbImage) -> Result<Self> {
        Ok(Reading::of(picture, Ends::default())?.level)
    }
}

/// The best fitting grid comes last.
fn attempts(canvas: &Canvas, ends: Ends) -> Vec<Attempt> {
    let (frames, mut grids) = (margin::frames(canvas), Vec::new());
    for style in STYLES.iter() {
        let profiles = Profiles::new(canvas, style);
        for frame in &frames {
            grids.extend(profiles.grids(frame).into_iter().map(|(fit, grid)| (fit, frame, style, grid)));
        }
    }
    grids.sort_by(|a, b| a.0.total_cmp(&b.0));
    grids.into_iter().filter_map(|(_, frame, style, grid)| attempt(canvas, frame, style, grid, ends)).collect()
}

/// The attempt whose level, or whose error, stands for the picture.
fn choose(mut attempts: Vec<Attempt>) -> Result<Attempt> {
    let clear = attempts.iter().filter(|attempt| attempt.level.is_ok());
    match clear.map(|attempt| attempt.evidence).max() {
        None => attempts.retain(Attempt::resembles_level),
        // Bare lines can also be read inside out, so a doubt in a style that knows the marks may outweigh them.
        Some(Evidence::Lines) => {
            attempts.retain(|each| each.resembles_level() && (each.level.is_ok() || each.evidence > Evidence::Lines));
        }
        Some(best) => attempts.retain(|attempt| attempt.evidence == best && attempt.level.is_ok()),
    }
    let mut levels = attempts.iter().filter_map(|attempt| attempt.level.as_ref().ok());
    ensure!(levels.all_equal(), "the picture can be read as more than one level");
    let merit = |Attempt { grid, doubts, level, .. }: &Attempt| {
        (grid.cells() as isize - DOUBT_CELLS * *doubts as isize, level.is_ok())
    };
    Ok(attempts.into_iter().max_by_key(merit).ok_or(NoLevel)?)
}
