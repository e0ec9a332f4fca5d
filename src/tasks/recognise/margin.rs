//! The rectangles that a level may fill once its picture's margins are taken off.

use std::ops::Range;

use itertools::Itertools;

use super::canvas::{Canvas, Colour, colour, distance};
use crate::tasks::grid::Span;

/// How far a pixel of a plain margin may be from its colour.
const PLAIN: f32 = 6.0;
/// Mean distances of a row from the margin's colour at which the level may begin. Blur and JPEG's ringing reach into
/// a margin, and a level may be faint against it, so no one of these fits every picture.
const BEGINNINGS: [f32; 3] = [8.0, 24.0, 64.0];

/// Columns and rows.
type Frame = [Range<u32>; 2];

/// The whole picture comes first.
pub(super) fn frames(canvas: &Canvas) -> Vec<[Span; 2]> {
    let (width, height) = canvas.picture.dimensions();
    let mut frames = vec![[0..width, 0..height]];
    for corner in [(0, 0), (width - 1, height - 1)] {
        let outer = trimmed(canvas, &frames[0], colour(canvas.picture[corner].0));
        // A screenshot may show a picture that has a margin of its own.
        let inner = outer.get(2).map(|frame| trimmed_again(canvas, frame)).unwrap_or_default();
        frames.extend(outer.into_iter().chain(inner));
    }
    frames.into_iter().unique().map(|frame| frame.map(|side| side.start as f32..side.end as f32)).collect()
}

/// From the widest to the narrowest.
fn trimmed(canvas: &Canvas, frame: &Frame, margin: Colour) -> Vec<Frame> {
    let distances = |frame: &Frame, axis: usize, at: u32| {
        let pixel = move |along| if axis == 0 { (at, along) } else { (along, at) };
        frame[1 - axis].clone().map(move |along| distance(colour(canvas.picture[pixel(along)].0), margin))
    };
    let Some(widest) = trim(frame, |axis, at| distances(frame, axis, at).any(|distance| distance > PLAIN)) else {
        return Vec::new();
    };
    let mean = |axis: usize, at| distances(&widest, axis, at).sum::<f32>() / widest[1 - axis].len() as f32;
    let narrower = BEGINNINGS.iter().map_while(|&least| trim(&widest, |axis, at| mean(axis, at) > least));
    std::iter::once(widest.clone()).chain(narrower).collect()
}

/// Steps over the blurred rim of a frame. A side that has no second margin stays where it was.
fn trimmed_again(canvas: &Canvas, frame: &Frame) -> Vec<Frame> {
    let rim = 2 + frame[0].len().min(frame[1].len()) as u32 / 200;
    let inside = frame.clone().map(|side| side.start + rim..side.end.saturating_sub(rim));
    if inside.iter().any(Range::is_empty) {
        return Vec::new();
    }
    let restore = |found: Frame| {
        [0, 1].map(|axis| {
            let (found, inside, frame) = (&found[axis], &inside[axis], &frame[axis]);
            let start = if found.start == inside.start { frame.start } else { found.start };
            start..if found.end == inside.end { frame.end } else { found.end }
        })
    };
    let margin = colour(canvas.picture[(inside[0].end - 1, inside[1].end - 1)].0);
    trimmed(canvas, &inside, margin).into_iter().map(restore).collect()
}

/// From the first to the last column and row that `is_content`.
fn trim(frame: &Frame, is_content: impl Fn(usize, u32) -> bool) -> Option<Frame> {
    let side = |axis: usize| {
        let is_content = |&at: &u32| is_content(axis, at);
        Some(frame[axis].clone().find(is_content)?..frame[axis].clone().rfind(is_content)? + 1)
    };
    Some([side(0)?, side(1)?])
}
