//! `--trace`.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result};
use specflow::backend::instruments;
use specflow::measure::write_trace;

use super::tell;

/// Runs `command`, and writes a trace of its ops to `path`.
pub fn record(path: &Path, command: impl FnOnce() -> Result<bool>) -> Result<bool> {
    let cannot_write = || format!("cannot write {}", path.display());
    // An older file stays whole until there is a trace to put in its place.
    File::options().append(true).create(true).open(path).with_context(cannot_write)?;
    instruments::start_recording();
    let (succeeded, records) = (command()?, instruments::stop_recording());
    if records.len() >= instruments::MAX_RECORDED_OPS {
        tell(format_args!("warning: the trace holds only the first {} ops", records.len()));
    }
    File::create(path).map_err(Into::into).and_then(|file| write_trace(file, &records)).with_context(cannot_write)?;
    Ok(succeeded)
}
