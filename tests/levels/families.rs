//! Generated levels of other shapes and kinds, and their two splits.

use specflow::tasks::{Family, Level, Size, Split, Task};

use crate::assert_refused;

fn levels(family: Family, count: u64) -> impl Iterator<Item = Level> {
    (0..count).map(move |index| family.generate(0, index, |_| true).unwrap())
}

#[test]
fn a_size_is_a_side_or_rows_and_columns() {
    assert_eq!("2x20".parse::<Size>().unwrap(), Size { rows: 2, cols: 20 });
    assert_eq!("8".parse::<Size>().unwrap(), "8 X 8".parse().unwrap());
    for text in ["", "x", "2x", "2x3x4", "-1"] {
        assert_refused(text.parse::<Size>(), "2x20");
    }
}

#[test]
fn the_thinnest_and_smallest_levels_have_both_splits() {
    let thin = [(Task::Maze, 1, 64), (Task::Lake, 64, 1), (Task::Room, 2, 4), (Task::Room, 64, 2)];
    for (task, rows, cols) in [(Task::Maze, 2, 2), (Task::Lake, 2, 2), (Task::Room, 3, 3)].into_iter().chain(thin) {
        for split in [Split::Train, Split::Test] {
            let level = Family::new(task, Size { rows, cols }).generate(0, 0, |level| level.split() == split).unwrap();
            assert_eq!((level.rows(), level.cols(), level.has_solution()), (rows, cols, true));
        }
    }
}

#[test]
fn the_share_of_unsolvable_levels_is_as_asked() {
    for (task, expected) in [(Task::Maze, 35..65), (Task::Lake, 35..65), (Task::Room, 0..1)] {
        let closed =
            levels(Family { unsolvable: 0.25, ..Family::new(task, 6) }, 200).filter(|level| !level.has_solution());
        assert!(expected.contains(&closed.count()), "{task}");
    }
}

#[test]
fn only_varied_mazes_have_loops() {
    let walls = |varied| {
        let mazes = levels(Family { varied, ..Family::new(Task::Maze, 8) }, 40);
        mazes.map(|maze| maze.to_string().matches('#').count()).min()
    };
    assert_eq!(walls(false), Some(17 * 17 - 64 - 63));
    assert!(walls(true) < walls(false));
}

#[test]
fn a_family_without_such_a_level_says_so() {
    assert_refused(Family::new(Task::Lake, 2).generate(0, 0, |_| false), "too few lakes of size 2");
}
