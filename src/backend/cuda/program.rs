//! The launches of a program: queued one by one, captured as a CUDA graph, or timed by events.

use std::cell::{Cell, OnceCell};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use cudarc::driver::sys::{CUevent_flags, CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{CudaEvent, CudaGraph, CudaStream};

use super::launch::Launch;
use crate::backend::{Executable, OpTiming, instruments};

pub(super) struct Launches {
    stream: Arc<CudaStream>,
    /// Each with the index of its op.
    launches: Vec<(usize, Launch)>,
    overlap: bool,
    has_run: Cell<bool>,
    graph: OnceCell<CudaGraph>,
}

impl Launches {
    /// `overlap`: whether a kernel may start before the one ahead of it has finished.
    pub fn new(stream: &Arc<CudaStream>, launches: Vec<(usize, Launch)>, overlap: bool) -> Self {
        Self { stream: stream.clone(), launches, overlap, has_run: Cell::new(false), graph: OnceCell::new() }
    }

    /// The first launch waits in the ordinary way, since what came before may have written its tables and weights.
    fn enqueue(&self) -> Result<()> {
        let overlap = self.overlap && !instruments::is_eager();
        let carveout = self.launches.iter().find_map(|(_, launch)| launch.carveout).filter(|_| overlap);
        self.launches
            .iter()
            .enumerate()
            .try_for_each(|(index, (_, launch))| launch.enqueue(&self.stream, overlap && index > 0, carveout))
    }

    fn capture(&self) -> Result<CudaGraph> {
        self.stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
        let enqueued = self.enqueue();
        // The capture ends even after a failure. The flags have no value for "none", and this one does nothing here.
        let graph = self.stream.end_capture(CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH);
        enqueued?;
        graph?.context("the capture gave no graph")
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
        graph.launch().context("the GPU failed")
    }

    fn run_timed(&self) -> Result<Vec<OpTiming>> {
        self.stream.synchronize()?;
        let (began, mut marks) = (Instant::now(), vec![mark(&self.stream)?]);
        for (_, launch) in &self.launches {
            launch.enqueue(&self.stream, false, None)?;
            marks.push(mark(&self.stream)?);
        }
        let timing = |((op, launch), pair): (&(usize, Launch), &[CudaEvent])| {
            let (start, duration) = (began + between(&marks[0], &pair[0])?, between(&pair[0], &pair[1])?);
            Ok(OpTiming { op: *op, kernel: Some(launch.name().into()), start, duration })
        };
        self.launches.iter().zip(marks.windows(2)).map(timing).collect()
    }

    fn time(&self, runs: u64) -> Result<Duration> {
        self.has_run.set(true);
        time(&self.stream, runs, || self.run())
    }
}

fn mark(stream: &CudaStream) -> Result<CudaEvent> {
    Ok(stream.record_event(Some(CUevent_flags::CU_EVENT_DEFAULT))?)
}

/// Waits for both.
fn between(start: &CudaEvent, end: &CudaEvent) -> Result<Duration> {
    Ok(Duration::from_secs_f64(f64::from(start.elapsed_ms(end)?.max(0.0)) / 1e3))
}

pub(super) fn time(stream: &CudaStream, runs: u64, enqueue: impl Fn() -> Result<()>) -> Result<Duration> {
    // One run ahead of the first mark keeps the card busy while the host queues the timed ones.
    enqueue()?;
    let start = mark(stream)?;
    (0..runs).try_for_each(|_| enqueue())?;
    between(&start, &mark(stream)?)
}
