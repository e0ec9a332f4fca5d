//! The expert that writes training data.

use image::imageops::thumbnail;
use proptest::prelude::*;
use specflow::engine::Thought;
use specflow::flow::Detail;
use specflow::models::latent::Latent;
use specflow::tasks::{Dice, Family, Level, Size, Task, says_no_path};

use super::tiles::{GOLDEN, golden, workspace};
use crate::level;
use crate::support::{Tolerance, seeded, test_file};

fn thoughts(level: &Level, detail: bool) -> Vec<String> {
    level.expert_hops().map(|hop| hop.thought(detail)).collect()
}

fn varied_level() -> impl Strategy<Value = Level> {
    let family = (prop::sample::select(&Task::ALL), 2..=12usize, 4..=12usize).prop_map(|(task, rows, cols)| Family {
        varied: true,
        unsolvable: 0.3,
        ..Family::new(task, Size { rows, cols })
    });
    (family, any::<u64>()).prop_map(|(family, seed)| family.generate(seed, 0, |_| true).unwrap())
}

/// Nano was taught by an expert with the same rules and tiles. The lowest band has each tile's mean colour.
#[test]
fn it_thinks_and_draws_as_nano_does() {
    for name in GOLDEN {
        let level = golden(name);
        let episode: serde_json::Value =
            serde_json::from_slice(&std::fs::read(test_file(&format!("golden/{name}.json"))).unwrap()).unwrap();
        // It sometimes asks for detail too early.
        let nanos = episode["thoughts"].as_array().unwrap().iter().map(|thought| thought.as_str().unwrap());
        let nanos: Vec<_> = nanos.map(|thought| thought.split("\nDETAIL").next().unwrap()).collect();
        assert_eq!(nanos, thoughts(&level, false));
        let means =
            |picture| Latent::from_pixels(&thumbnail(&picture, level.cols() as u32, level.rows() as u32)).planar();
        for (index, hop) in level.expert_hops().enumerate() {
            let [ours, nanos] = [hop.before.draw(), workspace(name, index).unwrap()].map(means);
            Tolerance { worst: 0.2, rms: 0.04 }.check(&format!("{name} {index}"), &ours, &nanos);
        }
    }
}

#[test]
fn it_gives_up_once_the_search_cannot_spread() {
    let long_way_round = level("SHFFFFFFFG\n");
    let search = "GUIDE: Search from the goal.\nDETAIL: low";
    assert_eq!(thoughts(&long_way_round, true), [search, search, "ANSWER: no path"]);
    assert_eq!(thoughts(&level("SFHG\n"), true), ["ANSWER: no path"]);
}

#[test]
fn only_a_small_level_gets_a_sharper_last_drawing() {
    for (side, line) in [(16, "DETAIL: mid"), (17, "DETAIL: low")] {
        let thoughts = thoughts(&Level::generate(Task::Lake, side, 0, 0).unwrap(), true);
        assert!(thoughts[thoughts.len() - 2].ends_with(line), "{thoughts:?}");
    }
}

#[test]
fn an_answer_of_no_path_is_judged_and_solves_nothing() {
    let judge = |text, answer| {
        let verdict = level(text).judge_with_answer(&[], Some(answer));
        assert!(!verdict.solved);
        verdict.reason
    };
    assert_eq!(judge("SHG\n", "No path."), "rightly answers that there is no path");
    assert_eq!(judge("SFG\n", "no path"), "wrongly answers that there is no path");
    assert_eq!(judge("SHG\n", "a path"), "the plan is empty");
}

proptest! {
    #![proptest_config(seeded(128))]

    #[test]
    fn its_thoughts_solve_every_level_that_can_be(level in varied_level()) {
        let thoughts: Vec<_> = thoughts(&level, true).iter().map(|text| Thought::parse(text)).collect();
        let (last, drawings) = thoughts.split_last().unwrap();
        let plan: Vec<_> = thoughts.iter().flat_map(|thought| thought.actions.clone()).collect();
        prop_assert!(last.ends_episode() && !drawings.iter().any(Thought::ends_episode));
        prop_assert_eq!(level.judge(&plan).solved, level.has_solution());
        prop_assert_eq!(last.answer.as_deref().is_some_and(says_no_path), !level.has_solution());
        let sharp: Vec<_> = (0..drawings.len()).filter(|&hop| drawings[hop].detail != Detail::Low).collect();
        prop_assert_eq!(sharp, Vec::from_iter((level.has_solution() && level.task() != Task::Room).then(|| drawings.len() - 1)));
        prop_assert_eq!(Thought::parse(&level.expert_answer().0).plan, level.has_solution().then_some(plan));
    }

    #[test]
    fn its_whole_route_can_be_read_back(level in varied_level()) {
        prop_assume!(level.task() != Task::Room);
        let (thought, route) = level.expert_answer();
        prop_assert_eq!(level.read_route(&route), Thought::parse(&thought).plan.unwrap_or_default());
    }

    #[test]
    fn every_hop_has_a_drawing_for_the_flow(level in varied_level(), seed: u64) {
        let mut dice = Dice::new([seed; 4]);
        for hop in level.expert_hops().map(|hop| hop.for_the_flow(&mut dice)) {
            let (guide, after) = (hop.guide().unwrap(), hop.after().unwrap());
            prop_assert!(guide.starts_with(" Search") || after.draw() != hop.before.draw());
        }
    }
}
