//! How episodes end, and what their modes and thoughts change.

use specflow::backend::{Device, Precision};
use specflow::engine::{Condition, Engine, EpisodeOutput, EpisodeRequest, FinishReason, Limits, Mode, Model};
use specflow::solver::Overrides;
use specflow::tasks::{Level, Task};

use crate::{level, nano, request, thoughts};

on_every_device!(
    an_unsolvable_level_is_given_up_and_endless_searching_stalls,
    pictures_take_a_flat_share_of_the_cache,
    generated_levels_are_solved
);

const SEARCH: &str = "GUIDE: Search from the goal.";

fn maze() -> Level {
    Level::generate(Task::Maze, 4, 3, 0).unwrap()
}

fn forced(engine: &mut Engine, overrides: &Overrides, thoughts: &[&str]) -> EpisodeOutput {
    let forced_thoughts = thoughts.iter().map(ToString::to_string).collect();
    engine.run(EpisodeRequest { forced_thoughts, record: true, ..request(engine, &maze(), overrides) }, |_| {}).unwrap()
}

fn generated_levels_are_solved(device: &Device) {
    let (mut engine, mut unsolved) = (nano(device), Vec::new());
    for (task, index) in Task::ALL.into_iter().flat_map(|task| (0..3).map(move |index| (task, index))) {
        let level = Level::generate(task, 5, 11, index).unwrap();
        let outcome = engine.run(request(&engine, &level, &Overrides::default()), |_| {}).unwrap();
        unsolved.extend((!level.judge(&outcome.plan).solved).then(|| (level.task(), thoughts(&outcome))));
    }
    // In one of the rooms nano gives a move only 73% in f32, so bf16 may turn it.
    let is_excused = matches!(unsolved[..], [(Task::Room, _)]) && device.precision() != Precision::Float32;
    assert!(unsolved.is_empty() || is_excused, "{unsolved:?}");
}

fn an_unsolvable_level_is_given_up_and_endless_searching_stalls(device: &Device) {
    let (mut engine, level) = (nano(device), level("SFHF\nFFHF\nHHHF\nFFFG"));
    let outcome = engine.run(request(&engine, &level, &Overrides::default()), |_| {}).unwrap();
    assert_eq!((outcome.finish_reason, outcome.answer.as_deref()), (FinishReason::Done, Some("no path")));

    let forced_thoughts = vec![format!("{SEARCH}\nDETAIL: low"); 9];
    let searching = EpisodeRequest { forced_thoughts, ..request(&engine, &level, &Overrides::default()) };
    let outcome = engine.run(searching, |_| {}).unwrap();
    assert_eq!((outcome.finish_reason, outcome.hops.len()), (FinishReason::Stalled, 4));
}

fn pictures_take_a_flat_share_of_the_cache(device: &Device) {
    let mut engine = nano(device);
    let script = [SEARCH, "GUIDE: Draw L.", SEARCH, "GUIDE: Draw R.", "DONE"];
    let mut picture_bytes = |mode| -> Vec<usize> {
        let outcome = forced(&mut engine, &Overrides { mode: Some(mode), ..Overrides::default() }, &script);
        assert_eq!(thoughts(&outcome), script);
        outcome.hops.iter().map(|hop| hop.kv_bytes.pictures).collect()
    };
    // 16 cells, 3 layers, and keys and values of 2 heads of 32.
    let one = 16 * 3 * 128 * device.activation_type().bytes();
    assert_eq!(picture_bytes(Mode::Specflow), [one; 5]);
    assert_eq!(picture_bytes(Mode::Accumulate), [1, 2, 3, 4, 5].map(|pictures| pictures * one));
}

#[test]
fn without_visual_thoughts_the_maze_stays_unsolved() {
    let mut engine = nano(&Device::cpu());
    let outcome = forced(&mut engine, &Overrides { mode: Some(Mode::Text), ..Overrides::default() }, &[]);
    assert_eq!((outcome.finish_reason, outcome.flops.flow), (FinishReason::Stalled, 0.0));
    assert!(!maze().judge(&outcome.plan).solved);
}

#[test]
fn detail_and_condition_reach_the_flow() {
    let mut engine = nano(&Device::cpu());
    let mut flow_flops = |condition, thought: &str| {
        forced(&mut engine, &Overrides { condition: Some(condition), ..Overrides::default() }, &[thought, "DONE"])
            .flops
            .flow
    };
    let [low, mid, high] =
        ["low", "mid", "high"].map(|detail| flow_flops(Condition::Guide, &format!("{SEARCH}\nDETAIL: {detail}")));
    assert!(low < mid && mid < high / 2.0, "{low} {mid} {high}");
    assert_eq!(flow_flops(Condition::Guide, SEARCH), high);
    assert!(flow_flops(Condition::Trace, SEARCH) > high);
}

#[test]
fn a_closing_line_sets_the_result() {
    let (mut engine, overrides) = (nano(&Device::cpu()), Overrides { mode: Some(Mode::Text), ..Overrides::default() });
    assert_eq!(forced(&mut engine, &overrides, &["A_PREFIX: L", "A_PREFIX: U R\nDONE"]).plan, ["L", "U", "R"]);
    assert_eq!(forced(&mut engine, &overrides, &["A_PREFIX: L", "ACTION_PLAN: D D"]).plan, ["D", "D"]);
    assert_eq!(forced(&mut engine, &overrides, &["ANSWER: no"]).answer.as_deref(), Some("no"));
}

#[test]
fn limits_end_an_episode() {
    let mut engine = nano(&Device::cpu());
    let outcome = forced(&mut engine, &Overrides { max_hops: Some(2), ..Overrides::default() }, &[SEARCH; 2]);
    assert_eq!((outcome.finish_reason, outcome.hops.len()), (FinishReason::MaxHops, 2));

    let small = |max_model_len| {
        Engine::load(&Device::cpu(), &Model::nano().unwrap(), Limits { max_model_len, ..Limits::default() }).unwrap()
    };
    let outcome = forced(&mut small(76), &Overrides::default(), &[SEARCH; 2]);
    assert_eq!((outcome.finish_reason, outcome.hops.len()), (FinishReason::ContextFull, 2));
    let error = small(40).run(request(&engine, &maze(), &Overrides::default()), |_| {}).err().unwrap();
    assert!(error.to_string().contains("the context holds 40"), "{error}");
}

#[test]
fn an_answer_is_held_to_its_choices() {
    let (mut engine, overrides) = (nano(&Device::cpu()), Overrides { mode: Some(Mode::Text), ..Overrides::default() });
    let mut ask = |thought: &str| {
        let constraint = Some(specflow::engine::Constraint::Choice(vec!["yes".into(), "no, never".into()]));
        let forced_thoughts = vec![thought.into()];
        engine
            .run(EpisodeRequest { constraint, forced_thoughts, ..request(&engine, &maze(), &overrides) }, |_| {})
            .unwrap()
    };
    let outcome = ask("ANSWER: no, never");
    assert_eq!((outcome.answer.as_deref(), outcome.hops.len()), (Some("no, never"), 1));
    let outcome = ask("ANSWER: perhaps");
    assert!(
        matches!(outcome.answer.as_deref(), Some("yes" | "no, never")) && outcome.hops.len() == 2,
        "{:?}",
        thoughts(&outcome)
    );
}
