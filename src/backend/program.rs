//! Checked ops, ready to run in order.

use std::time::Duration;

use anyhow::Result;

use super::cost::cost;
use super::instruments::{self, Label, OpRecord};
use super::ops::Op;
use super::{Device, Executable};

/// On CUDA it becomes a graph when it runs for the second time.
pub struct Program {
    pub(super) device: Device,
    /// They keep alive all that the executable points to.
    pub(super) ops: Vec<Op>,
    /// One for each op.
    pub(super) labels: Vec<Label>,
    pub(super) executable: Box<dyn Executable>,
}

impl Program {
    /// May return before the work is done. Reads and writes on the same device are ordered after it.
    pub fn run(&self) -> Result<()> {
        if !instruments::is_recording() {
            return self.executable.run();
        }
        let thread = std::thread::current().name().unwrap_or_default().to_owned();
        let records = self.executable.run_timed()?.into_iter().map(|timing| {
            let cost = cost(&self.ops[timing.op], &self.device)?;
            let (kernel, start, duration) = (timing.kernel.unwrap_or(cost.name.into()), timing.start, timing.duration);
            Ok(OpRecord {
                thread: thread.clone(),
                phase: instruments::current_phase(),
                label: self.labels[timing.op],
                kernel,
                source: timing.source,
                shape: cost.shape,
                start,
                duration,
                flops: cost.flops,
                bytes: cost.bytes,
            })
        });
        records.collect::<Result<_>>().map(instruments::record)
    }

    /// The device time of `runs` runs, one after the other.
    pub fn time(&self, runs: u64) -> Result<Duration> {
        self.executable.time(runs)
    }
}
