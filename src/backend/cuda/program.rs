//! The launches of a program: queued one by one, captured as a CUDA graph, or timed by events.

use std::cell::{Cell, OnceCell};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use cudarc::driver::sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
use cudarc::driver::sys::{CUevent, CUgraphExec};

use super::driver::{self, Owned, Stream};
use super::launch::Launch;
use crate::backend::{Executable, OpTiming, instruments};

pub(super) struct Launches {
    stream: Arc<Stream>,
    /// Each with the index of its op.
    launches: Vec<(usize, Launch)>,
    pdl: bool,
    has_run: Cell<bool>,
    graph: OnceCell<Owned<CUgraphExec>>,
}

impl Launches {
    /// With `pdl`, programmatic dependent launch, a kernel may start before the one ahead of it has finished.
    pub fn new(stream: &Arc<Stream>, launches: Vec<(usize, Launch)>, pdl: bool) -> Self {
        Self { stream: stream.clone(), launches, pdl, has_run: Cell::new(false), graph: OnceCell::new() }
    }

    /// The first launch waits in the ordinary way, since what came before may have written its tables and weights.
    fn enqueue(&self) -> Result<()> {
        let pdl = self.pdl && !instruments::is_eager();
        let carveout = self.launches.iter().find_map(|(_, launch)| launch.carveout).filter(|_| pdl);
        self.launches
            .iter()
            .enumerate()
            .try_for_each(|(index, (_, launch))| launch.enqueue(&self.stream, pdl && index > 0, carveout))
    }

    fn capture(&self) -> Result<Owned<CUgraphExec>> {
        let queue = self.stream.bind()?;
        // SAFETY: each handle is made here, and is closed by the function for its type.
        unsafe {
            driver::cuStreamBeginCapture_v2(queue, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
            let enqueued = self.enqueue();
            // The capture ends even after a failure.
            let graph =
                Owned::new(&self.stream, |graph| driver::cuStreamEndCapture(queue, graph), driver::cuGraphDestroy);
            let graph = enqueued.and(graph)?;
            let instantiate = |executable: &mut _| driver::cuGraphInstantiateWithFlags(executable, graph.handle, 0);
            Owned::new(&self.stream, instantiate, driver::cuGraphExecDestroy)
        }
    }
}

impl Executable for Launches {
    fn run(&self) -> Result<()> {
        // A graph costs more to make than one run saves, and ragged batches have many shapes that never come again.
        if instruments::is_eager() || !self.has_run.replace(true) {
            return self.enqueue();
        }
        let graph = match self.graph.get() {
            Some(graph) => graph,
            None => self.capture().map(|graph| self.graph.get_or_init(|| graph))?,
        };
        // SAFETY: the graph's launches belong to this program, whose ops keep their tensors alive.
        unsafe { driver::cuGraphLaunch(graph.handle, self.stream.bind()?) }.context("the GPU failed")
    }

    fn run_timed(&self) -> Result<Vec<OpTiming>> {
        self.stream.synchronise()?;
        let (began, mut marks) = (Instant::now(), vec![self.stream.mark()?]);
        for (_, launch) in &self.launches {
            launch.enqueue(&self.stream, false, None)?;
            marks.push(self.stream.mark()?);
        }
        let timing = |((op, launch), pair): (&(usize, Launch), &[Owned<CUevent>])| {
            let (start, duration) = (began + pair[0].since(&marks[0])?, pair[1].since(&pair[0])?);
            Ok(OpTiming { op: *op, kernel: Some(launch.name().into()), source: launch.source(), start, duration })
        };
        self.launches.iter().zip(marks.windows(2)).map(timing).collect()
    }

    fn time(&self, runs: u64) -> Result<Duration> {
        self.has_run.set(true);
        time(&self.stream, runs, || self.run())
    }
}

pub(super) fn time(stream: &Arc<Stream>, runs: u64, enqueue: impl Fn() -> Result<()>) -> Result<Duration> {
    // One run ahead of the first mark keeps the card busy while the host queues the timed ones.
    enqueue()?;
    let start = stream.mark()?;
    (0..runs).try_for_each(|_| enqueue())?;
    stream.mark()?.since(&start)
}
