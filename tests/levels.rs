//! Levels: their formats, rules, generators and pictures.

use proptest::prelude::*;
use specflow::tasks::{Level, Task};
use support::seeded;

mod support;

mod levels {
    mod expert;
    mod families;
    mod files;
    mod formats;
    mod routes;
    mod rules;
    mod tiles;
}

const LAKE: &str = "SFFF\nFHFH\nFFFG\n";
const MAZE: &str = "#######\n#S  # #\n### # #\n#    E#\n#######\n";
const ROOM: &str = "S.P.\n....\nTT..\n";

fn level(text: &str) -> Level {
    let mut levels = Level::parse_all(text).unwrap_or_else(|error| panic!("{error:#} in {text:?}"));
    assert_eq!(levels.len(), 1, "{text:?}");
    levels.remove(0)
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: anyhow::Result<T>, cause: &str) {
    let message = format!("{:#}", result.expect_err(cause));
    assert!(message.contains(cause), "expected {cause:?} in {message:?}");
}

fn generated(task: Task) -> impl Strategy<Value = Level> {
    (3..=12usize, any::<u64>()).prop_map(move |(size, seed)| Level::generate(task, size, seed, 0).unwrap())
}

fn any_level() -> impl Strategy<Value = Level> {
    let rectangles = prop_oneof![Just(level(LAKE)), Just(level(MAZE)), Just(level(ROOM)), Just(level("S\nH\nG\nG"))];
    prop_oneof![generated(Task::Maze), generated(Task::Lake), generated(Task::Room), rectangles]
}
