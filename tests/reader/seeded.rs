//! Many pictures in every style, resized, compressed and with margins.

use std::ops::Range;

use image::RgbImage;
use rayon::prelude::*;
use specflow::tasks::{Dice, Family, Level, Size, Task};

use crate::drawing::{self, BLACK, GYM, GYMNASIUM, Print, WHITE, compressed, resized, with_margin};

pub const STYLES: [&str; 6] = ["tiles", "gym", "gymnasium", "dotted", "blocks", "printed"];

fn between(range: Range<f32>, dice: &mut Dice) -> f32 {
    range.start + (range.end - range.start) * dice.below(1000) as f32 / 1000.0
}

/// A level of a task that the style can show, and its picture.
pub fn drawn(style: &str, dice: &mut Dice) -> (Level, RgbImage) {
    let task = match style {
        "tiles" => dice.pick(&Task::ALL),
        "gym" | "gymnasium" => Task::Lake,
        _ => Task::Maze,
    };
    let rows = dice.pick(&[2, 3, 4, 5, 6, 7, 8, 10, 13, 16, 23, 32]);
    let cols = if dice.chance(0.6) { rows.max(4) } else { 4 + dice.below(12) };
    let family = Family { varied: true, unsolvable: 0.1, ..Family::new(task, Size { rows, cols }) };
    let level = family.generate(dice.below(1 << 30) as u64, 0, |_| true).unwrap();
    let picture = match style {
        "tiles" => level.draw(),
        "gym" => drawing::lake(&level, &GYM),
        "gymnasium" => drawing::lake(&level, &GYMNASIUM),
        "dotted" => drawing::dotted(&level),
        "blocks" => drawing::blocks(&level),
        _ => {
            let pitch = between(12.0..30.0, dice);
            let line = (pitch * between(0.2..0.7, dice).powi(2)).round().max(1.0);
            let outer_line = if dice.chance(0.2) && line < pitch / 5.0 { 2.0 * line } else { line };
            let inks = [(BLACK, WHITE), ([20, 40, 160], WHITE), ([150; 3], WHITE), ([170, 30, 30], [250, 240, 215])];
            let (ink, paper) = if dice.chance(0.15) { (WHITE, [20, 30, 60]) } else { dice.pick(&inks) };
            let print =
                Print { pitch, line, outer_line, padding: outer_line / 2.0 + dice.pick(&[0.0, 8.0, 25.0]), ink, paper };
            let (level, gaps) = drawing::with_gaps(&level, dice);
            let picture = print.walls(&level, &gaps);
            return (level, picture);
        }
    };
    (level, picture)
}

/// How many of each style's pictures are read, once their cells have one of the `pitches` in pixels.
fn count_read(each: u64, pitches: Range<f32>, qualities: Range<usize>) -> [usize; 6] {
    let counts = STYLES.map(|style| {
        let is_read = |&seed: &u64| {
            let mut dice = Dice::new([seed, style.len() as u64, style.as_bytes()[0].into(), qualities.start as u64]);
            let (level, mut picture) = drawn(style, &mut dice);
            let pitch =
                (picture.width() as f32 / level.cols() as f32).min(picture.height() as f32 / level.rows() as f32);
            picture = resized(&picture, between(pitches.clone(), &mut dice) / pitch, &mut dice);
            if dice.chance(0.5) {
                picture = with_margin(&picture, &mut dice);
            }
            picture = compressed(&picture, qualities.start + dice.below(qualities.len()));
            let read = Level::from_picture(&picture).inspect_err(|error| println!("{style} {seed}: {error}")).ok();
            assert!(read.as_ref().is_none_or(|read| *read == level), "{style} {seed} is misread");
            read.is_some()
        };
        (0..each).into_par_iter().filter(is_read).count()
    });
    println!("read of {each}: {:?}", STYLES.iter().zip(counts).collect::<Vec<_>>());
    counts
}

/// Shrinking by the nearest pixel can drop a lake's lines altogether, so some of those are refused.
fn assert_most_are_read(each: u64) {
    assert!(count_read(each, 14.0..30.0, 60..96).iter().all(|&count| 4 * count >= 3 * each as usize));
}

fn assert_some_ruined_ones_are_read(each: u64) {
    assert!(count_read(each, 4.0..14.0, 5..60).iter().sum::<usize>() > each as usize);
}

#[test]
fn resized_and_compressed_pictures_are_read_rightly_or_refused() {
    assert_most_are_read(8);
    assert_some_ruined_ones_are_read(8);
}

#[test]
#[ignore = "takes two minutes of one core"]
fn a_thousand_pictures_and_more_give_no_misreading() {
    assert_most_are_read(170);
    assert_some_ruined_ones_are_read(100);
}

#[test]
fn pictures_as_they_were_drawn_are_all_read() {
    for style in STYLES {
        for seed in 0..5 {
            let (level, picture) = drawn(style, &mut Dice::new([seed; 4]));
            assert_eq!(Level::from_picture(&picture).map_err(|error| error.to_string()), Ok(level), "{style} {seed}");
        }
    }
}
