//! Episodes that share passes, pages and a scheduler.

use std::collections::HashMap;
use std::sync::{LazyLock, mpsc};

use proptest::collection::vec;
use proptest::prelude::*;
use specflow::backend::{Device, DeviceId};
use specflow::engine::{
    Engine, EpisodeOutput, EpisodeRequest, Event, GenerateRequest, Limits, Mode, Model, Output, Sampling, Service, Work,
};
use specflow::flow::Schedule;
use specflow::solver::{FlowOverrides, Overrides, Problem};
use specflow::tasks::{Level, Task};

use crate::thoughts;

on_every_device!(a_ragged_batch_changes_no_bit);

const JOBS: usize = 7;

/// They differ in size, band, step count, guidance and mode.
fn job(index: usize) -> EpisodeRequest {
    let flow = |flow| Overrides { max_hops: Some(3), flow, ..Overrides::default() };
    let default = FlowOverrides::default;
    let (task, size, overrides) = match index {
        0 => (Task::Maze, 3, Overrides::default()),
        1 => (Task::Lake, 2, flow(FlowOverrides { schedule: Some(Schedule::Linear), ..default() })),
        2 => (Task::Room, 3, flow(FlowOverrides { steps: Some(8), guidance: Some(2.0), ..default() })),
        3 => (Task::Maze, 2, flow(FlowOverrides { guidance: Some(1.0), ..default() })),
        4 => (Task::Lake, 3, flow(FlowOverrides { block: Some(4), ..default() })),
        5 => (Task::Maze, 4, Overrides { mode: Some(Mode::Text), ..Overrides::default() }),
        _ => (Task::Maze, 2, Overrides { mode: Some(Mode::Accumulate), ..flow(default()) }),
    };
    let problem =
        Problem::level(Level::generate(task, size, 7, 0).unwrap(), None, &Model::nano().unwrap().manifest, &overrides);
    EpisodeRequest { record: true, ..problem.unwrap().request() }
}

/// Each hop's thought, logits and workspace.
type Trace = (Vec<String>, Vec<(Vec<f32>, Vec<f32>)>);

fn trace(outcome: EpisodeOutput) -> Trace {
    let texts = thoughts(&outcome);
    (
        texts,
        outcome.hops.into_iter().flat_map(|hop| hop.recording).map(|hop| (hop.logits, hop.workspace.values)).collect(),
    )
}

/// With no reuse and no speculative decoding either.
fn alone(device: &Device) -> Vec<Trace> {
    let plain = Limits { max_model_len: 4096, prefix_caching: false, num_speculative_tokens: 0, ..Limits::default() };
    let mut engine = Engine::load(device, &Model::nano().unwrap(), plain).unwrap();
    (0..JOBS).map(|index| trace(engine.run(job(index), |_| {}).unwrap())).collect()
}

/// In the precision that a service gets on this processor.
static ALONE_ON_CPU: LazyLock<Vec<Trace>> = LazyLock::new(|| alone(&DeviceId::Cpu.open().unwrap()));

/// A job, the steps before it joins, and perhaps the steps after which it is cancelled.
type Arrival = (usize, usize, Option<usize>);

fn check_schedule(device: &Device, limits: Limits, arrivals: &[Arrival], alone: &[Trace]) {
    let (mut engine, mut open) = (Engine::load(device, &Model::nano().unwrap(), limits).unwrap(), HashMap::new());
    for step in 0.. {
        assert!(step < 5000, "the scheduler is stuck");
        for &(index, start, lifetime) in arrivals.iter().filter(|arrival| arrival.1 == step) {
            open.insert(engine.submit(Work::Episode(job(index))), (index, lifetime.map(|steps| start + steps)));
        }
        open.extract_if(|_, (_, end)| *end == Some(step)).for_each(|(ticket, _)| engine.cancel(ticket));
        for (ticket, event) in engine.step().unwrap() {
            let (index, _) = open[&ticket];
            if let Event::Finished(output) = event {
                let Output::Episode(outcome) = output.unwrap() else { panic!("not an episode") };
                assert!(trace(outcome) == alone[index], "job {index} changed");
                open.remove(&ticket);
            }
        }
        assert!(engine.current_load().running <= limits.max_num_seqs);
        if engine.is_idle() && arrivals.iter().all(|arrival| arrival.1 <= step) {
            break;
        }
    }
    assert_eq!((open.len(), engine.current_load().kv_pages_in_use), (0, 0));
}

fn a_ragged_batch_changes_no_bit(device: &Device) {
    let arrivals: Vec<_> = (0..3 * JOBS).map(|index| (index % JOBS, index / 2, None)).collect();
    let limits = Limits { max_model_len: 4096, max_num_seqs: 3 * JOBS, ..Limits::default() };
    let alone = alone(device);
    check_schedule(device, limits, &arrivals, &alone);
    check_schedule(device, Limits { max_num_seqs: 1, ..limits }, &arrivals[..JOBS], &alone);
}

proptest! {
    #![proptest_config(crate::support::seeded(12))]

    /// The cache holds a single context, so jobs wait for pages and lose their traces.
    #[test]
    fn any_schedule_finishes_every_job_unchanged(
        arrivals in vec((0..JOBS, 0..30usize, prop::option::weighted(0.2, 0..30usize)), 1..8),
        max_num_seqs in 1..8usize,
        max_num_batched_tokens in 1..60usize,
    ) {
        let limits = Limits { max_model_len: 128, max_num_seqs, max_num_batched_tokens, memory_utilization: 1e-9, ..Limits::default() };
        check_schedule(&DeviceId::Cpu.open().unwrap(), limits, &arrivals, &ALONE_ON_CPU);
    }
}

#[test]
fn a_service_shares_work_among_its_engines_and_survives_a_bad_job() {
    let limits = Limits { max_model_len: 4096, max_num_seqs: 2, ..Limits::default() };
    let (service, (sender, results)) =
        (Service::start(&[DeviceId::Cpu; 2], &Model::nano().unwrap(), limits).unwrap(), mpsc::channel());
    let submit = |index| {
        let (sender, mut request) = (sender.clone(), job(index));
        request.settings.flow.steps *= usize::from(index < JOBS);
        service.submit(Work::Episode(request), move |event| {
            if let Event::Finished(output) = event {
                sender.send((index, output)).unwrap();
            }
        })
    };
    let _submissions: Vec<_> = (0..=JOBS).map(submit).collect();
    for (index, output) in results.iter().take(JOBS + 1) {
        match output {
            Ok(Output::Episode(outcome)) => assert!(trace(outcome) == ALONE_ON_CPU[index]),
            other => assert!(index == JOBS && other.is_err_and(|error| error.to_string().contains("steps"))),
        }
    }
    assert_eq!((service.current_load().kv_pages_in_use, service.failure()), (0, None));
}

#[test]
fn work_is_prepared_while_the_engine_has_no_room_for_it() {
    let limits = Limits { max_model_len: 4096, max_num_seqs: 1, ..Limits::default() };
    let (service, (sender, events)) =
        (Service::start(&[DeviceId::Cpu], &Model::nano().unwrap(), limits).unwrap(), mpsc::channel());
    let (resume, paused) = mpsc::channel::<()>();
    let tell = sender.clone();
    // The engine's thread stands still in this listener until the test ends.
    let _running = service.submit(Work::Episode(job(0)), move |event| drop((tell.send(event), paused.recv())));
    assert!(matches!(events.recv(), Ok(Event::Started)));

    let (long, mut long_query, mut long_null_text) = ("Find a path. ".repeat(5000), job(0), job(0));
    (long_query.query, long_null_text.settings.flow.negative_prompt) = (long.clone(), long);
    let large_picture = GenerateRequest::new(vec![image::RgbImage::new(1500, 1500)], "", Sampling::default(), 1);
    for work in [Work::Episode(long_query), Work::Episode(long_null_text), Work::Generate(large_picture)] {
        let sender = sender.clone();
        let _submission = service.submit(work, move |event| _ = sender.send(event));
        let Ok(Event::Finished(Err(error))) = events.recv() else { panic!("it was not refused") };
        assert!(format!("{error:#}").contains("too long"), "{error:#}");
    }
    drop(resume);
}

#[test]
fn speculative_decoding_saves_passes() {
    let steps = |num_speculative_tokens| {
        let mut engine = Engine::load(
            &Device::cpu(),
            &Model::nano().unwrap(),
            Limits { num_speculative_tokens, ..Limits::default() },
        )
        .unwrap();
        engine.submit(Work::Episode(job(5)));
        std::iter::from_fn(|| (!engine.is_idle()).then(|| engine.step().unwrap())).count()
    };
    // Three times the same thought of eight tokens, of which the prefill gives the first.
    assert_eq!(steps(0), 21);
    assert!(steps(7) <= 9, "{}", steps(7));
}

#[test]
fn more_sigmas_than_the_modulation_table_holds_change_nothing() {
    let mut engine = crate::nano(&Device::cpu());
    let mut run = |steps| {
        let mut request = job(1);
        (request.settings.flow.steps, request.settings.flow.schedule, request.settings.max_hops) =
            (steps, Schedule::Fixed, 2);
        trace(engine.run(request, |_| {}).unwrap())
    };
    let [first, .., again] = [7, 3, 11, 997, 41, 7].map(&mut run);
    assert!(first == again && first.1.len() == 2);
}
