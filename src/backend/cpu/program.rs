//! Runs a list of kernels on the calling thread and rayon's pool.
//!
//! Waking a thread takes longer than many ops do, so helpers are woken once for a whole program and spin between its
//! ops. Each starts on the same share of every op, which keeps rows in its cache, and then takes from the others. An
//! op waits for its tasks and not for threads, so a helper that starts late holds nobody up.

use std::cell::RefCell;
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

use anyhow::{Error, Result};
use pulp::Arch;

use super::kernel::{AnyKernel, Work};
use crate::backend::{Executable, OpTiming};

/// A task is at least this long, to pay for claiming it and for moving its rows between cores.
const TASK_NANOS: usize = 1_500;
/// A program gets a thread for each stretch of this length, to pay for waking it.
const THREAD_NANOS: usize = 50_000;
/// After this many spins a waiting thread offers its core, in case the one it waits for has none.
const SPINS_BEFORE_YIELD: usize = 200;
const CACHE_LINE: usize = 64;

thread_local! {
    static SCRATCH: RefCell<Vec<f32>> = const { RefCell::new(Vec::new()) };
}

pub struct Kernels {
    arch: Arch,
    /// Of each op.
    kernels: Vec<Vec<Box<dyn AnyKernel>>>,
}

impl Kernels {
    pub fn new(arch: Arch, kernels: Vec<Vec<Box<dyn AnyKernel>>>) -> Self {
        Self { arch, kernels }
    }
}

fn run_together(arch: Arch, kernels: &[Vec<Box<dyn AnyKernel>>]) -> Result<()> {
    let run = Run::plan(arch, kernels);
    if run.cursors.len() == 1 {
        run.take_part(0);
    } else {
        rayon::in_place_scope(|scope| {
            let run = &run;
            (1..run.cursors.len()).for_each(|thread| scope.spawn(move |_| run.take_part(thread)));
            run.take_part(0);
        });
    }
    run.error.into_inner().map_or(Ok(()), Err)
}

impl Executable for Kernels {
    fn run(&self) -> Result<()> {
        run_together(self.arch, &self.kernels)
    }

    fn run_timed(&self) -> Result<Vec<OpTiming>> {
        let time = |op: usize| {
            let start = Instant::now();
            run_together(self.arch, &self.kernels[op..=op])?;
            let duration = start.elapsed();
            let longest = self.kernels[op].iter().max_by_key(|kernel| kernel.plan().nanos);
            Ok(OpTiming {
                op,
                kernel: None,
                source: longest.map(|kernel| kernel.source()).unwrap_or_default(),
                start,
                duration,
            })
        };
        (0..self.kernels.len()).map(time).collect()
    }

    fn time(&self, runs: u64) -> Result<Duration> {
        let start = Instant::now();
        (0..runs).try_for_each(|_| self.run())?;
        Ok(start.elapsed())
    }
}

/// One op, cut into tasks. Tasks are numbered through the whole program, so no counter is ever reset.
struct Stage<'a> {
    kernel: &'a dyn AnyKernel,
    work: Work,
    tasks: Range<usize>,
}

/// The `index`th of `count` nearly equal parts of `whole`. The first is never the empty one.
fn share(whole: &Range<usize>, index: usize, count: usize) -> Range<usize> {
    let edge = |index: usize| whole.start + (whole.len() * index).div_ceil(count);
    edge(index)..edge(index + 1)
}

/// On cache lines of its own.
#[derive(Default)]
#[repr(align(128))]
struct Counter(AtomicUsize);

impl Counter {
    /// The next task of `tasks`. Later calls must not ask for earlier tasks while any of these is unclaimed.
    fn claim(&self, tasks: &Range<usize>) -> Option<usize> {
        let advance = |next: usize| Some(next.max(tasks.start) + 1).filter(|&after| after <= tasks.end);
        self.0.fetch_update(Relaxed, Relaxed, advance).ok().map(|next| next.max(tasks.start))
    }
}

struct Run<'a> {
    arch: Arch,
    stages: Vec<Stage<'a>>,
    /// For each thread, the first unclaimed task of its share.
    cursors: Vec<Counter>,
    finished_tasks: Counter,
    stopped: AtomicBool,
    error: OnceLock<Error>,
}

/// Frees the other threads when one leaves, whether it is done, has failed or is unwinding.
struct StopOnExit<'a>(&'a AtomicBool);

impl Drop for StopOnExit<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

impl<'a> Run<'a> {
    fn plan(arch: Arch, kernels: &'a [Vec<Box<dyn AnyKernel>>]) -> Self {
        let mut stages = Vec::with_capacity(kernels.len());
        let (mut tasks, mut widest, mut nanos) = (0, 1, 0);
        for kernel in kernels.iter().flatten() {
            let work = kernel.plan();
            let count = (work.nanos / TASK_NANOS).max(1).min(work.items);
            stages.push(Stage { kernel: kernel.as_ref(), work, tasks: tasks..tasks + count });
            (tasks, widest, nanos) = (tasks + count, widest.max(count), nanos + work.nanos);
        }
        let threads = (nanos / THREAD_NANOS).clamp(1, widest.min(rayon::current_num_threads()));
        Self {
            arch,
            stages,
            cursors: (0..threads).map(|_| Counter::default()).collect(),
            finished_tasks: Counter::default(),
            stopped: AtomicBool::new(false),
            error: OnceLock::new(),
        }
    }

    fn take_part(&self, thread: usize) {
        let _stop = StopOnExit(&self.stopped);
        let floats = self.stages.iter().map(|stage| stage.work.scratch).max().unwrap_or(0) + CACHE_LINE;
        SCRATCH.with_borrow_mut(|scratch| {
            scratch.resize(floats.max(scratch.len()), 0.0);
            let padding = scratch.as_ptr().align_offset(CACHE_LINE);
            for stage in &self.stages {
                match self.run_tasks(stage, thread, &mut scratch[padding..]) {
                    Ok(()) if self.wait_for(stage) => {}
                    Ok(()) => return,
                    Err(error) => return drop(self.error.set(error)),
                }
            }
        });
    }

    fn run_tasks(&self, stage: &Stage, thread: usize, scratch: &mut [f32]) -> Result<()> {
        let threads = self.cursors.len();
        // A lone task stays with the caller, whose cache holds the small ops around it.
        let owners = if stage.tasks.len() > 1 { threads } else { usize::from(thread == 0) };
        let mut finished = 0;
        for owner in (thread..thread + owners).map(|owner| owner % threads) {
            let tasks = share(&stage.tasks, owner, threads);
            while let Some(task) = self.cursors[owner].claim(&tasks) {
                let items = share(&(0..stage.work.items), task - stage.tasks.start, stage.tasks.len());
                stage.kernel.dispatch(self.arch, items, scratch)?;
                finished += 1;
            }
        }
        if finished > 0 {
            self.finished_tasks.0.fetch_add(finished, Release);
        }
        Ok(())
    }

    /// Returns true once all that `stage` wrote is visible to this thread, or false if the run is over.
    fn wait_for(&self, stage: &Stage) -> bool {
        let mut spins = 0;
        while self.finished_tasks.0.load(Acquire) < stage.tasks.end {
            if self.stopped.load(Relaxed) {
                return false;
            }
            spins += 1;
            if spins < SPINS_BEFORE_YIELD { std::hint::spin_loop() } else { std::thread::yield_now() }
        }
        true
    }
}
