//! Process-wide switches for profilers, and the record of every op that runs while one is on.

use std::cell::RefCell;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

/// A recording stops growing here, at about 200 MB.
pub const MAX_RECORDED_OPS: usize = 1 << 20;

static EAGER: AtomicBool = AtomicBool::new(false);
static RECORDING: Mutex<Option<Vec<OpRecord>>> = Mutex::new(None);

thread_local! {
    static PHASE: RefCell<String> = const { RefCell::new(String::new()) };
}

/// Where in a network an op lies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Label {
    pub module: &'static str,
    /// Its number, if the module is a list of layers.
    pub layer: Option<usize>,
}

/// One run of one op.
#[derive(Clone, Debug)]
pub struct OpRecord {
    /// The thread that drives its device.
    pub thread: String,
    pub phase: String,
    pub label: Label,
    pub kernel: String,
    /// The file that the kernel is in.
    pub source: String,
    pub shape: String,
    pub start: Instant,
    pub duration: Duration,
    pub flops: f64,
    /// The least that it must read and write.
    pub bytes: f64,
}

/// Names the ops that this thread runs next. Until the result is dropped it is also an NVTX range.
pub fn enter_phase(phase: impl std::fmt::Debug) -> nvtx::RangeGuard {
    let name = format!("{phase:?}");
    PHASE.set(name.to_lowercase());
    nvtx::range!("{name}")
}

pub(super) fn current_phase() -> String {
    PHASE.with_borrow(String::clone)
}

/// From now on kernels are launched one by one, with no graphs and no PDL, so that a profiler sees each alone.
pub fn enforce_eager() {
    EAGER.store(true, Relaxed);
}

pub(super) fn is_eager() -> bool {
    EAGER.load(Relaxed)
}

fn recording<T>(access: impl FnOnce(&mut Option<Vec<OpRecord>>) -> T) -> T {
    access(&mut RECORDING.lock().unwrap_or_else(PoisonError::into_inner))
}

/// From now on every op is timed by itself, which makes passes slower.
pub fn start_recording() {
    recording(|records| *records = Some(Vec::new()));
}

pub fn stop_recording() -> Vec<OpRecord> {
    recording(Option::take).unwrap_or_default()
}

pub(super) fn is_recording() -> bool {
    recording(|records| records.as_ref().is_some_and(|records| records.len() < MAX_RECORDED_OPS))
}

pub(super) fn record(new: Vec<OpRecord>) {
    recording(|records| records.iter_mut().for_each(|records| records.extend_from_slice(&new)));
}
