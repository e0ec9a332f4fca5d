//! Pictures of levels in other styles than our tiles. The tests draw them all.

#[allow(dead_code, reason = "the tests of the other commands use the rest")]
#[path = "../cli/sandbox.rs"]
mod sandbox;
#[path = "../support/mod.rs"]
mod support;

mod commands;
mod drawing;
mod seeded;

use image::{Rgb, RgbImage, imageops};
use specflow::tasks::{Dice, Ends, Level, NoLevel, Position, Reading, Task};

use drawing::{GYM, PLAIN, dot, fill};

const MAZE: &str = "#########\n#S  #   #\n### # # #\n#   # # #\n# ### # #\n#     #E#\n#########\n";
const LAKE: &str = "SFFF\nFHFH\nFFFG\n";
const RED: [u8; 3] = [255, 0, 0];

fn level(text: &str) -> Level {
    Level::parse_all(text).unwrap().remove(0)
}

fn swapped(maze: &str) -> Level {
    level(&maze.replace('S', "?").replace('E', "S").replace('?', "E"))
}

fn read(picture: &RgbImage, start: Option<[usize; 2]>, goal: Option<[usize; 2]>) -> Result<Level, String> {
    let [start, goal] = [start, goal].map(|cell| cell.map(|[row, col]| Position(row, col)));
    Reading::of(picture, Ends { start, goal }).map(|reading| reading.level).map_err(|error| error.to_string())
}

#[track_caller]
fn assert_refused(result: Result<Level, String>, cause: &str) {
    let message = result.expect_err(cause);
    assert!(message.contains(cause), "expected {cause:?} in {message:?}");
}

#[test]
fn marks_that_could_be_either_are_settled_by_naming_one() {
    let mut picture = PLAIN.walls(&level(MAZE), &[]);
    assert_refused(read(&picture, None, None), "no start and no goal");
    assert_eq!(read(&picture, Some([3, 4]), Some([1, 1])), Ok(swapped(MAZE)));
    PLAIN.mark(&mut picture, &level(MAZE), RED, [0, 160, 0]);
    assert_refused(read(&picture, None, None), "at row 1, column 1 or at row 3, column 4");
    assert_eq!(read(&picture, Some([1, 1]), None), Ok(level(MAZE)));
    assert_eq!(read(&picture, None, Some([1, 1])), Ok(swapped(MAZE)));
    assert_refused(read(&picture, Some([2, 2]), Some([3, 4])), "the cell at row 1, column 1");
}

#[test]
fn gaps_that_could_be_either_are_settled_likewise() {
    let maze = MAZE.replace('E', " ").replacen("#   #\n", "#  E#\n", 1);
    let picture = PLAIN.walls(&level(&maze), &[(0, 1), (7, 0)]);
    assert_refused(read(&picture, None, None), "say which by giving `start`");
    assert_eq!(read(&picture, Some([1, 1]), None), Ok(level(&maze)));
    assert_refused(read(&PLAIN.walls(&level(&maze), &[(0, 1), (7, 6)]), Some([1, 1]), Some([1, 1])), "a start is");
}

#[test]
fn a_named_cell_overrides_a_known_mark_but_no_hole() {
    assert_eq!(read(&drawing::dotted(&level(MAZE)), Some([3, 4]), None), Ok(swapped(MAZE)));
    let picture = drawing::lake(&level(LAKE), &GYM);
    assert_eq!(read(&picture, Some([1, 3]), None), Ok(level("FFSF\nFHFH\nFFFG")));
    assert_refused(read(&picture, Some([2, 2]), None), "where a hole is");
    for outside in [[0, 1], [4, 1], [1, usize::MAX]] {
        assert_refused(read(&picture, None, Some(outside)), "3 rows and 4 columns");
    }
}

#[test]
fn a_doubt_names_its_cell() {
    let mut lake = drawing::lake(&level(LAKE), &GYM);
    dot(&mut lake, [160.0, 96.0], 24.0, [150, 0, 200]);
    assert_refused(read(&lake, None, None), "the cell at row 2, column 3 holds");

    let (mut maze, [x, y]) = (PLAIN.walls(&level(MAZE), &[(1, 0), (7, 6)]), PLAIN.middle(4, 3));
    assert_eq!(read(&maze, None, None), Ok(level(MAZE)));
    fill(&mut maze, [x - 3.0, y - 10.0, x + 3.0, y], PLAIN.paper);
    assert_refused(read(&maze, None, None), "a wall to the left of the cell at row 2, column 3");
}

#[test]
fn a_maze_that_is_cut_off_is_refused() {
    for seed in 0..10 {
        let whole = drawing::dotted(&Level::generate(Task::Maze, 8, seed, 0).unwrap());
        for width in [448, 470] {
            assert!(Level::from_picture(&imageops::crop_imm(&whole, 0, 0, width, 512).to_image()).is_err(), "{seed}");
        }
    }
}

#[test]
fn a_large_picture_is_read() {
    let large = imageops::resize(&drawing::blocks(&level(MAZE)), 2700, 2100, imageops::Nearest);
    assert_eq!(read(&large, None, None), Ok(level(MAZE)));
}

/// Smooth shapes at several scales, as in a photograph, or plain noise at the finest.
fn clouds(scales: &[u32], dice: &mut Dice) -> RgbImage {
    let (width, height) = (100 + dice.below(200) as u32, 100 + dice.below(200) as u32);
    let mut picture = RgbImage::new(width, height);
    for &scale in scales {
        let coarse = RgbImage::from_fn(width / scale + 1, height / scale + 1, |_, _| {
            Rgb([(); 3].map(|()| dice.below(256) as u8))
        });
        let layer = imageops::resize(&coarse, width, height, imageops::Triangle);
        picture.iter_mut().zip(layer.iter()).for_each(|(sum, value)| *sum += value / scales.len() as u8);
    }
    picture
}

#[test]
fn noise_clouds_and_empty_grids_are_no_levels() {
    let mut dice = Dice::new([0; 4]);
    let scales: [&[u32]; 4] = [&[1], &[8], &[64], &[2, 8, 32, 128]];
    let clouds = (0..24).map(|index| clouds(scales[index % scales.len()], &mut dice));
    let pattern =
        |is_dark: fn(u32, u32) -> bool| RgbImage::from_fn(201, 201, |x, y| Rgb([255 * u8::from(!is_dark(x, y)); 3]));
    let (squared_paper, chessboard) =
        (pattern(|x, y| x % 20 == 0 || y % 20 == 0), pattern(|x, y| (x / 25 + y / 25) % 2 == 0));
    for (index, picture) in clouds.chain([squared_paper, chessboard]).enumerate() {
        assert!(Level::from_picture(&picture).is_err_and(|error| error.is::<NoLevel>()), "{index}");
    }
}

#[test]
fn a_route_drawn_on_any_picture_is_read_back_from_a_resized_copy() {
    for (seed, style) in (0..).zip(seeded::STYLES.repeat(3)) {
        let mut dice = Dice::new([seed; 4]);
        let (level, picture) = seeded::drawn(style, &mut dice);
        // A margin in the ink's colour would close a printed maze's gaps.
        let picture = if style == "printed" { picture } else { drawing::with_margin(&picture, &mut dice) };
        let has_red_ink = picture.pixels().any(|pixel| pixel.0 == [170, 30, 30]);
        if level.task() == Task::Room || !level.has_solution() || has_red_ink {
            continue;
        }
        let plan: Vec<_> = level.expert_answer().0.split(' ').skip(1).map(String::from).collect();
        let Reading { grid, .. } = Reading::of(&picture, Ends::default()).unwrap();
        let [bare, routed] = [&[][..], &plan].map(|plan| level.draw_route_on(&picture, grid, plan));
        assert_eq!(level.read_route_on(&bare, grid), [""; 0], "{style} {seed}");
        assert_eq!(level.read_route_on(&drawing::resized(&routed, 1.3, &mut dice), grid), plan, "{style} {seed}");
    }
}
