//! Passes that fail, on a device that can be made to.

use std::collections::BTreeMap;

use image::{Rgb, RgbImage};

use super::*;
use crate::backend::Device;
use crate::backend::faulty::Faults;
use crate::solver::{Overrides, Problem};
use crate::tasks::{Level, Task};
use crate::weights::Folder;

const LIMITS: Limits = Limits {
    max_model_len: 8192,
    max_num_seqs: 8,
    max_num_batched_tokens: 8192,
    memory_utilization: 0.9,
    prefix_caching: true,
    num_speculative_tokens: 7,
};

fn picture(side: u32) -> RgbImage {
    RgbImage::from_fn(side, side, |x, y| Rgb([x * 7, x * y, x ^ y].map(|level| level as u8)))
}

pub(super) fn episode(size: usize) -> Work {
    let overrides = Overrides { max_hops: Some(3), ..Overrides::default() };
    let level = Level::generate(Task::Maze, size, 1, 0).unwrap();
    let problem = Problem::level(level, None, &Model::nano().unwrap().manifest, &overrides).unwrap();
    Work::Episode(EpisodeRequest { watch: Watch::Logprobs(1), ..problem.request() })
}

pub(super) fn reply(side: u32) -> Work {
    Work::Generate(GenerateRequest::new(vec![picture(side)], "Find a path.", Sampling::default(), 4))
}

fn edit(model: &Model, side: u32) -> Work {
    let settings = FlowSettings { steps: 2, resize: false, ..model.manifest.settings().flow };
    Work::Edit(EditRequest::new(vec![picture(side)], "red", settings))
}

/// Each job's events and result in words, and how often one was preempted.
fn run(engine: &mut Engine, jobs: impl IntoIterator<Item = Work>) -> (Vec<Vec<String>>, usize) {
    let mut told: BTreeMap<_, _> = jobs.into_iter().map(|work| (engine.submit(work), Vec::new())).collect();
    let mut preemptions = 0;
    while !engine.is_idle() {
        for (id, event) in engine.step().unwrap() {
            preemptions += usize::from(matches!(event, Event::Preempted));
            told.get_mut(&id).unwrap().push(match event {
                Event::Started | Event::Preempted => continue,
                Event::Token(token) => format!("{token:?}"),
                Event::Thought(thought) => thought,
                Event::Step => "step".into(),
                Event::Finished(Ok(Output::Episode(outcome))) => format!("{:?}", outcome.picture),
                Event::Finished(Ok(Output::Edit(edited))) => format!("{:?}", edited.latent),
                Event::Finished(Ok(Output::Generate(reply))) => format!("{:?}", reply.token_ids),
                Event::Finished(Err(error)) => format!("{error:#}"),
            });
        }
    }
    assert_eq!(engine.current_load().kv_pages_in_use, 0);
    (told.into_values().collect(), preemptions)
}

pub(super) fn load(model: &Model) -> (Engine, Faults) {
    let faults = Faults::default();
    (Engine::load(&faults.device(), model, LIMITS).unwrap(), faults)
}

/// Each job's events on a sound device, and the most memory that one needs by itself.
fn alone(model: &Model, jobs: impl IntoIterator<Item = Work>) -> (Vec<Vec<String>>, usize) {
    let run_one = |work| {
        let (mut engine, faults) = load(model);
        (run(&mut engine, [work]).0.remove(0), faults.state().peak_bytes)
    };
    let (told, peaks): (_, Vec<_>) = jobs.into_iter().map(run_one).unzip();
    (told, peaks.into_iter().max().unwrap())
}

#[test]
fn a_job_that_is_too_large_fails_and_those_that_fit_alone_do_not() {
    let nano = Model::nano().unwrap();
    let with_flow_states = || vec![episode(3), reply(32), episode(4), episode(4), episode(4)];
    let without_flow_states = || vec![reply(64), reply(32), reply(64), reply(64)];
    for (jobs, preemptions) in [(with_flow_states as fn() -> Vec<Work>, 1), (without_flow_states, 0)] {
        let ((expected, most_bytes), (mut engine, faults)) = (alone(&nano, jobs()), load(&nano));
        faults.state().most_bytes = Some(most_bytes);
        let mut crowd = jobs();
        crowd.insert(2, reply(640));
        let (mut told, preempted) = run(&mut engine, crowd);
        let failure = told.remove(2).concat();
        assert!(failure.contains("even by itself: too little cpu memory"), "{failure}");
        assert!(told == expected && preempted == preemptions, "{preempted}");
        assert!(run(&mut engine, jobs()).0 == expected);
    }
}

/// Three failures in a row take a pass of three jobs down to one, which is preempted.
fn check_shortage_at_any_time(model: &Model, jobs: impl Fn() -> [Work; 3]) {
    let (mut engine, faults) = load(model);
    let first = faults.state().allocations;
    let expected = run(&mut engine, jobs()).0;
    let (count, mut preemptions) = (faults.state().allocations - first, 0);
    assert!(expected == run(&mut Engine::load(&Device::cpu(), model, LIMITS).unwrap(), jobs()).0);
    for offset in (1..count).step_by(count / 40 + 1) {
        let (mut engine, faults) = load(model);
        faults.state().failing_allocations = first + offset..first + offset + 3;
        let (told, preempted) = run(&mut engine, jobs());
        assert!(told == expected, "allocation {offset}");
        preemptions += preempted;
    }
    assert!(preemptions > 0);
}

#[test]
fn a_shortage_at_any_time_changes_no_episode_and_tells_nothing_twice() {
    check_shortage_at_any_time(&Model::nano().unwrap(), || [2, 3, 2].map(episode));
}

#[test]
fn a_shortage_at_any_time_changes_no_edit() {
    let model = Model::open(Folder::new("tests/fixtures/edit")).unwrap();
    check_shortage_at_any_time(&model, || [32, 64, 48].map(|side| edit(&model, side)));
}

#[test]
fn a_lost_device_is_no_fault_of_a_job() {
    for steps in 0..12 {
        let (mut engine, faults) = load(&Model::nano().unwrap());
        engine.submit(episode(3));
        (0..steps).for_each(|_| drop(engine.step().unwrap()));
        faults.state().is_lost = true;
        assert_eq!(engine.step().err().unwrap().root_cause().to_string(), "the device is gone");
    }
}

#[test]
fn once_a_pass_is_full_the_oldest_job_finishes_first_and_no_more_are_wanted() {
    let model = Model::open(Folder::new("tests/fixtures/edit")).unwrap();
    let (mut engine, _) = load(&model);
    let together = run(&mut engine, [32, 32, 32].map(|side| edit(&model, side))).0;
    // Each edit has a picture and a reference of four tokens, in two branches.
    engine.scheduler.runner.flow_runner().unwrap().sampler.pass_rows = 24;
    let submit = |_| (engine.submit(edit(&model, 32)), engine.scheduler.has_room(true));
    let (last_id, room): (Vec<_>, Vec<_>) = (0..3).map(submit).unzip();
    assert_eq!(room, [true, false, false]);
    let mut steps = Vec::new();
    while !engine.is_idle() {
        let events = engine.step().unwrap();
        steps.extend(events.iter().filter(|(_, event)| matches!(event, Event::Step)).map(|(id, _)| *id));
        let waiting = engine.scheduler.running.iter().filter(|job| !steps.contains(&job.request.id));
        assert!(waiting.map(|job| job.seconds.flow).all(|seconds| seconds == 0.0));
    }
    assert_eq!(steps, last_id.iter().flat_map(|&id| [id; 2]).collect::<Vec<_>>());
    assert!(run(&mut engine, [32, 32, 32].map(|side| edit(&model, side))).0 == together);
}
