//! The order of results, and the bound on what is in flight.

use std::cell::Cell;

use anyhow::anyhow;
use specflow::backend::DeviceId;
use specflow::engine::Service;
use specflow::engine::{Limits, Model, Work};
use specflow::evaluation::{Run, item_seed};
use specflow::solver::{Overrides, Problem};
use specflow::tasks::{Level, Task};

/// Episodes and work that has already failed alternate, so the outputs arrive out of order.
#[test]
fn verdicts_come_in_input_order_with_few_items_in_flight() {
    let limits = Limits { max_num_seqs: 2, max_model_len: 1024, ..Limits::default() };
    let service = Service::start(&[DeviceId::Cpu], &Model::nano().unwrap(), limits).unwrap();
    let (level, overrides) = (Level::generate(Task::Maze, 3, 0, 0).unwrap(), Overrides::default());
    let problem = Problem::level(level, None, &service.model().manifest, &overrides).unwrap();
    let (judged, mut verdicts) = (Cell::new(0), Vec::new());
    let judge = |number, output: anyhow::Result<_>| {
        judged.update(|count| count + 1);
        (number, output.is_ok())
    };
    let mut run = Run::new(&service, judge, |verdict| verdicts.push(verdict));
    let runs = |number| number % 600 == 0;
    for number in 0..1300 {
        let work = if runs(number) { Ok(Work::Episode(problem.request())) } else { Err(anyhow!("no picture")) };
        run.submit(number, work).unwrap();
        assert!(number + 1 - judged.get() < 2 * limits.max_num_seqs);
    }
    assert!(run.finish().unwrap().shared_passes);
    assert_eq!(verdicts, (0..1300).map(|number| (number, runs(number))).collect::<Vec<_>>());
}

/// Published results depend on it. The value is from Python's hashlib.
#[test]
fn an_items_seed_never_changes() {
    assert_eq!(item_seed(7, "maze 3"), 7_296_088_377_915_320);
}
