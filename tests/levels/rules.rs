use proptest::prelude::*;
use specflow::tasks::{Level, MAX_SIDE, Task};

use crate::{LAKE, MAZE, ROOM, assert_refused, generated, level, seeded};

fn plan(actions: &str) -> Vec<String> {
    actions.split_whitespace().map(String::from).collect()
}

#[test]
fn plans_that_solve() {
    for (text, actions, reason) in [
        (MAZE, "R D R", "reached the goal in 3 moves"),
        (MAZE, "right Down r UP d", "reached the goal in 5 moves"),
        (LAKE, "U L D D R R R", "reached the goal in 7 moves"),
        (LAKE, "D D R R R U", "reached the goal in 5 moves"),
        ("GSFG", "L", "reached the goal in 1 move"),
        (ROOM, "R pick D drop toggle", "installed the printer in 5 actions"),
        ("SP.T", "PICK R R Drop toggle", "installed the printer in 5 actions"),
    ] {
        let verdict = level(text).judge(&plan(actions));
        assert_eq!((verdict.solved, verdict.reason.as_str(), verdict.prefix_credit), (true, reason, 1.0));
    }
}

#[test]
fn plans_that_fail_and_their_credit() {
    for (text, actions, reason, credit) in [
        (MAZE, "", "the plan is empty", 0.0),
        (MAZE, "U", "step 1 (U) walks into a wall", 0.0),
        (MAZE, "R R", "step 2 (R) walks into a wall", 1.0 / 3.0),
        (MAZE, "R D R U", "ended off the goal after 4 moves", 1.0),
        (MAZE, "R L R D", "ended off the goal after 4 moves", 1.0 / 3.0),
        (MAZE, "R jump", "step 2 (jump) is not an action", 1.0 / 3.0),
        (MAZE, "pick", "step 1 (pick) works only in a room", 0.0),
        (LAKE, "R R D R", "step 4 (R) walks into a hole", 0.6),
        (LAKE, "D D R U", "step 4 (U) walks into a hole", 0.6),
        (LAKE, "U D D", "ended off the goal after 3 moves", 0.0),
        ("GSFG", "R", "ended off the goal after 1 move", 0.0),
        ("SFHG", "R", "ended off the goal after 1 move", 0.0),
        (ROOM, "U", "step 1 (U) walks off the grid", 0.0),
        (ROOM, "R R", "step 2 (R) walks into the printer", 0.2),
        (ROOM, "D D", "step 2 (D) walks into the table", 0.0),
        (ROOM, "D R pick", "step 3 (pick) is not beside the printer", 0.0),
        (ROOM, "D drop", "step 2 (drop) has nothing to drop", 0.0),
        (ROOM, "R pick pick", "step 3 (pick) picks the printer up a second time", 0.4),
        (ROOM, "R pick drop", "step 3 (drop) is not beside the table", 0.4),
        (ROOM, "R pick D toggle", "step 4 (toggle) comes before the printer is on the table", 0.6),
        (ROOM, "R pick D drop U toggle", "step 6 (toggle) is not beside the table", 0.8),
        (ROOM, "R pick D drop", "never switched the printer on", 0.8),
        (ROOM, "R pick D drop toggle toggle", "step 6 (toggle) switches the printer off again", 1.0),
    ] {
        let verdict = level(text).judge(&plan(actions));
        assert_eq!((verdict.solved, verdict.reason.as_str(), verdict.prefix_credit), (false, reason, credit));
    }
}

#[test]
fn levels_without_a_solution_are_read_and_known() {
    for text in ["SHG", "#####\n#S#E#\n#####", "STP"] {
        assert!(!level(text).has_solution(), "{text}");
    }
    assert!([LAKE, MAZE, ROOM].iter().all(|text| level(text).has_solution()));
}

#[test]
fn routes_show_the_walk_and_the_failure() {
    for (text, actions, route) in [
        (MAZE, "R D R", "#######\n#S>v# #\n###v# #\n#  >>E#\n#######\n"),
        (MAZE, "R R", "#######\n#S>>! #\n### # #\n#    E#\n#######\n"),
        (LAKE, "U R R D R", "S>vF\nFH>!\nFFFG\n"),
        (LAKE, "D D", "SFFF\nvHFH\n!FFG\n"),
        (ROOM, "R pick D drop toggle", "SvP.\n.@..\nTT..\n"),
        (ROOM, "U", "!.P.\n....\nTT..\n"),
    ] {
        assert_eq!(level(text).with_route(&plan(actions)), route);
    }
}

#[test]
fn the_golden_plans_solve_their_levels() {
    for name in ["maze5", "maze8", "lake4", "room5"] {
        let read = |extension: &str| std::fs::read_to_string(format!("tests/golden/{name}.{extension}")).unwrap();
        let (level, episode) = (level(&read("txt")), read("json").parse::<serde_json::Value>().unwrap());
        assert_eq!(episode["query"], level.task().query());
        assert!(level.judge(&serde_json::from_value::<Vec<String>>(episode["plan"].clone()).unwrap()).solved);
    }
}

#[test]
fn a_seed_keeps_its_levels() {
    let texts = Task::ALL.map(|task| Level::generate(task, 4, 1, 2).unwrap().to_string());
    let maze = "#########\n#       #\n# # #####\n# #     #\n# #######\n# #    S#\n# ### # #\n#    E# #\n#########\n";
    assert_eq!(texts, [maze, "FFFH\nFFHF\nSFFF\nFFGF\n", "...P\nTT..\nTT..\nTT.S\n"]);
    let maze = |seed, index| Level::generate(Task::Maze, 8, seed, index).unwrap();
    assert!(maze(0, 1) != maze(1, 0) && maze(0, 1) != maze(0, 0) && maze(1, 0) != maze(0, 0));
}

#[test]
fn generators_cover_their_range_of_sizes() {
    for (task, smallest) in [(Task::Maze, 2), (Task::Lake, 2), (Task::Room, 3)] {
        for size in [smallest, MAX_SIDE] {
            let level = Level::generate(task, size, 0, 0).unwrap();
            assert_eq!((level.task(), level.rows(), level.cols(), level.has_solution()), (task, size, size, true));
        }
        for size in [0, smallest - 1, MAX_SIDE + 1, usize::MAX] {
            assert_refused(Level::generate(task, size, 0, 0), &format!("its size is {size}"));
        }
    }
}

#[test]
fn a_fifth_of_a_lake_is_holes() {
    let holes = Level::generate(Task::Lake, 64, 0, 0).unwrap().to_string().matches('H').count();
    assert!((740..900).contains(&holes), "{holes} of 4096");
}

proptest! {
    #![proptest_config(seeded(64))]

    #[test]
    fn generated_mazes_are_trees(maze in generated(Task::Maze)) {
        let (cells, open) = (maze.rows() * maze.cols(), maze.to_string().matches([' ', 'S', 'E']).count());
        prop_assert_eq!(open - cells, cells - 1);
    }

    #[test]
    fn generated_rooms_have_one_table(room in generated(Task::Room)) {
        let widths: Vec<usize> = room.to_string().lines().map(|row| row.matches('T').count()).filter(|&n| n > 0).collect();
        prop_assert!(widths == [3, 3] || widths == [2, 2, 2]);
    }

    #[test]
    fn following_the_credit_solves_a_level(level in crate::any_level()) {
        let mut walked = Vec::new();
        while let Some(next) = plan("U D L R pick drop toggle").into_iter().find(|action| {
            let longer = [&walked[..], std::slice::from_ref(action)].concat();
            level.judge(&longer).prefix_credit > level.judge(&walked).prefix_credit
        }) {
            walked.push(next);
        }
        prop_assert_eq!(level.judge(&walked).solved, level.has_solution());
    }
}
