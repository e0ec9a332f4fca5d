use image::imageops::{self, FilterType};
use image::{Rgb, RgbImage};
use proptest::prelude::*;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use specflow::tasks::{Level, Task};

use super::tiles::{FILTERS, GOLDEN, compress, golden, workspace};
use crate::{LAKE, MAZE, ROOM, any_level, generated, level, seeded};

const RED: Rgb<u8> = Rgb([225, 20, 20]);
const MOVES: [(char, [i32; 2]); 4] = [('U', [0, -1]), ('D', [0, 1]), ('L', [-1, 0]), ('R', [1, 0])];
const OPEN_LAKE: &str = "FFFF\nFSFF\nFFFF\nFFFG";

/// Lengths are in pixels of an 8 x 8 tile, whatever the scale.
#[derive(Clone, Copy, Debug)]
struct Pen {
    /// Where the line's middle passes in each tile.
    centre: [f32; 2],
    width: f32,
    colour: Rgb<u8>,
}

/// The nano model's trail tiles.
const TRAIL: Pen = Pen { centre: [5.0, 5.0], width: 2.0, colour: RED };

/// The start's column and row.
fn start(level: &Level) -> [i32; 2] {
    let picture = level.draw();
    let (x, y, _) = picture.enumerate_pixels().find(|(_, _, pixel)| **pixel == RED).unwrap();
    [x as i32 / 8, y as i32 / 8]
}

fn after([x, y]: [i32; 2], letter: char) -> [i32; 2] {
    let (_, [right, down]) = MOVES.into_iter().find(|entry| entry.0 == letter).unwrap();
    [x + right, y + down]
}

/// The level at a whole scale, with each route drawn from the start.
fn drawn(level: &Level, scale: u32, routes: &[(&str, Pen)]) -> RgbImage {
    let plain = level.draw();
    let mut picture = imageops::resize(&plain, plain.width() * scale, plain.height() * scale, FilterType::Nearest);
    for (route, pen) in routes {
        let mut from = start(level);
        for letter in route.chars() {
            let to = after(from, letter);
            let [xs, ys] = [0, 1].map(|axis| {
                let pixel = |cell: i32, side: f32| {
                    ((8.0 * cell as f32 + pen.centre[axis] + side * pen.width / 2.0) * scale as f32).round() as u32
                };
                pixel(from[axis].min(to[axis]), -1.0)..pixel(from[axis].max(to[axis]), 1.0)
            });
            ys.for_each(|y| xs.clone().for_each(|x| picture[(x, y)] = pen.colour));
            from = to;
        }
    }
    picture
}

fn read(text: &str, routes: &[(&str, Pen)]) -> Vec<String> {
    let level = level(text);
    level.read_route(&drawn(&level, 4, routes))
}

fn moves_only(plan: &[String]) -> String {
    plan.iter().filter(|word| word.len() == 1).map(String::as_str).collect()
}

/// A level and a walk that visits no cell twice, with no regard for walls, holes or furniture.
fn walks() -> impl Strategy<Value = (Level, String)> {
    (any_level(), prop::collection::vec(0..MOVES.len(), 0..60)).prop_map(|(level, choices)| {
        let (mut visited, mut route) = (vec![start(&level)], String::new());
        for (letter, _) in choices.into_iter().map(|choice| MOVES[choice]) {
            let [x, y] = after(visited[visited.len() - 1], letter);
            let is_inside = (0..level.cols() as i32).contains(&x) && (0..level.rows() as i32).contains(&y);
            if is_inside && !visited.contains(&[x, y]) {
                visited.push([x, y]);
                route.push(letter);
            }
        }
        (level, route)
    })
}

/// Pens of any red that stay within the cells' interiors.
fn pens(thinnest: f32) -> impl Strategy<Value = Pen> {
    (thinnest..4.5, [-1.0..1.0f32, -1.0..1.0f32], 200..=255u8, 0..40u8, 0..40u8).prop_map(
        |(width, offset, red, green, blue)| Pen {
            centre: offset.map(|share| 5.0 + share * (3.0 - width / 2.0)),
            width,
            colour: Rgb([red, green, blue]),
        },
    )
}

/// What an autoencoder might do to a picture at 3 times the tiles' size.
#[derive(Clone, Copy, Debug)]
struct Wear {
    stretch: [f32; 2],
    filter: usize,
    blur: f32,
    cast: [i16; 3],
    noise_seed: u64,
}

impl Wear {
    const NOISE: i16 = 15;

    fn any() -> impl Strategy<Value = Self> {
        ([0.8..1.25f32, 0.8..1.25f32], 0..FILTERS.len(), 0.1..1.5f32, [-25..=25i16, -25..=25, -25..=25], any::<u64>())
            .prop_map(|(stretch, filter, blur, cast, noise_seed)| Self { stretch, filter, blur, cast, noise_seed })
    }

    fn apply(self, picture: &RgbImage) -> RgbImage {
        let (width, height) = (picture.width() as f32 * self.stretch[0], picture.height() as f32 * self.stretch[1]);
        let stretched = imageops::resize(picture, width as u32, height as u32, FILTERS[self.filter]);
        let (mut worn, mut dice) = (imageops::blur(&stretched, self.blur), ChaCha8Rng::seed_from_u64(self.noise_seed));
        for (value, cast) in worn.iter_mut().zip(self.cast.into_iter().cycle()) {
            let noise = (dice.next_u32() % (2 * Self::NOISE as u32 + 1)) as i16 - Self::NOISE;
            *value = (i16::from(*value) + cast + noise).clamp(0, 255) as u8;
        }
        worn
    }
}

proptest! {
    #![proptest_config(seeded(96))]

    #[test]
    fn trail_tiles_are_read_back((level, route) in walks()) {
        let picture = drawn(&level, 1, &[(&route, TRAIL)]);
        prop_assert_eq!(&moves_only(&level.read_route(&picture)), &route);
        prop_assert_eq!(&moves_only(&level.read_route(&compress(&picture, 75))), &route);
    }

    #[test]
    fn lines_of_any_width_and_offset_are_read_back((level, route) in walks(), pen in pens(0.25), scale in 4..=8u32) {
        prop_assert_eq!(moves_only(&level.read_route(&drawn(&level, scale, &[(&route, pen)]))), route);
    }

    #[test]
    fn worn_pictures_are_read_back((level, route) in walks(), pen in pens(1.0), wear in Wear::any()) {
        prop_assert_eq!(moves_only(&level.read_route(&wear.apply(&drawn(&level, 3, &[(&route, pen)])))), route);
    }

    #[test]
    fn no_line_is_no_plan(level in any_level(), wear in Wear::any()) {
        prop_assert_eq!(level.read_route(&wear.apply(&drawn(&level, 3, &[]))), [""; 0]);
    }

    #[test]
    fn a_picture_that_is_red_all_over_or_tiny_shows_no_line(level in generated(Task::Lake), size in [0..40u32, 0..40]) {
        prop_assert_eq!(level.read_route(&RgbImage::from_pixel(size[0], size[1], RED)), [""; 0]);
    }
}

#[test]
fn the_trails_that_the_model_drew_solve_their_levels() {
    // A room's trail stays in the lowest band.
    for name in GOLDEN.into_iter().filter(|name| golden(name).task() != Task::Room) {
        let (level, last) = (golden(name), (0..).map_while(|hop| workspace(name, hop)).last().unwrap());
        let plan = level.read_route(&last);
        assert!(level.judge(&plan).solved, "{name}: {plan:?}");
    }
}

#[test]
fn a_wrong_line_is_not_repaired() {
    for (text, route, reason) in [
        (MAZE, "RDR", "reached the goal in 3 moves"),
        (MAZE, "DRR", "step 1 (D) walks into a wall"),
        (MAZE, "RD", "ended off the goal after 2 moves"),
        (MAZE, "RDRU", "ended off the goal after 4 moves"),
        (LAKE, "RDDRR", "step 2 (D) walks into a hole"),
    ] {
        assert_eq!(level(text).judge(&read(text, &[(route, TRAIL)])).reason, reason);
    }
}

#[test]
fn a_gap_ends_the_line() {
    let (lake, floor) = (level(LAKE), Pen { colour: Rgb([240; 3]), ..TRAIL });
    let picture = drawn(&lake, 2, &[("DDRRR", TRAIL), ("DDR", floor), ("DD", TRAIL)]);
    assert_eq!(lake.read_route(&picture), ["D", "D"]);
}

#[test]
fn lines_of_other_colours_are_no_route() {
    for colour in [[20, 20, 225], [0, 140, 40], [255, 225, 70], [235, 140, 255], [25, 25, 25]] {
        assert_eq!(read(LAKE, &[("DD", Pen { colour: Rgb(colour), ..TRAIL })]), [""; 0], "{colour:?}");
    }
}

#[test]
fn a_fork_goes_straight_on_or_else_along_the_stronger_branch() {
    let (thin, pale) = (Pen { width: 1.0, ..TRAIL }, Pen { colour: Rgb([235, 130, 130]), ..TRAIL });
    assert_eq!(read(OPEN_LAKE, &[("RD", TRAIL), ("RR", thin)]), ["R", "R"]);
    for weak in [thin, pale] {
        assert_eq!(read(OPEN_LAKE, &[("RU", weak), ("RD", TRAIL)]), ["R", "D"]);
        assert_eq!(read(OPEN_LAKE, &[("RD", weak), ("RU", TRAIL)]), ["R", "U"]);
        assert_eq!(read(OPEN_LAKE, &[("D", weak), ("L", TRAIL)]), ["L"]);
    }
}

#[test]
fn a_line_may_cross_itself_but_no_stretch_is_walked_twice() {
    assert_eq!(read(OPEN_LAKE, &[("RRULDDDR", TRAIL)]).concat(), "RRULDDDR");
    assert_eq!(read(OPEN_LAKE, &[("RDLU", TRAIL)]).len(), 4);
    assert_eq!(read(OPEN_LAKE, &[("RRL", TRAIL)]).concat(), "RR");
}

#[test]
fn a_room_gets_its_other_actions_by_convention() {
    for (text, route, plan, solved) in [
        (ROOM, "RD", "R pick D drop toggle", true),
        (ROOM, "RRDL", "R pick R D L drop toggle", true),
        (ROOM, "R", "R pick drop toggle", false),
        (ROOM, "D", "D drop toggle", false),
        ("PS.T", "R", "pick R drop toggle", true),
        ("PST", "", "", false),
    ] {
        let found = read(text, &[(route, TRAIL)]);
        assert_eq!((found.join(" ").as_str(), level(text).judge(&found).solved), (plan, solved));
    }
}
