//! `--trace`.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::backend::instruments;
use crate::measure::write_trace;
use crate::staging;
use anyhow::{Context, Result, ensure};

use super::tell;

/// Runs `command`, and writes a trace of its ops to `path`.
pub fn record(path: &Path, command: impl FnOnce() -> Result<bool>) -> Result<bool> {
    let cannot_write = || format!("cannot write {}", path.display());
    let stage = || -> Result<_> {
        let is_free = path.metadata().map_or(true, |file| file.is_file() && file.len() == 0);
        ensure!(is_free || is_trace(path)?, "it exists, and is not an earlier trace");
        Ok(staging::stage(path)?)
    };
    stage().with_context(cannot_write)?;
    instruments::start_recording();
    let (succeeded, records) = (command()?, instruments::stop_recording());
    if records.len() >= instruments::MAX_RECORDED_OPS {
        tell(format_args!("warning: the trace holds only the first {} ops", records.len()));
    }
    // The command may have put its own results there in the meantime.
    let write = || -> Result<_> {
        let staged = stage()?;
        write_trace(staged.as_file(), &records)?;
        Ok(staging::publish(staged, path)?)
    };
    write().with_context(cannot_write)?;
    Ok(succeeded)
}

/// Every trace starts as one without ops does.
fn is_trace(path: &Path) -> Result<bool> {
    let mut empty = Vec::new();
    write_trace(&mut empty, &[])?;
    let opening = empty.strip_suffix(b"]\n").unwrap_or(&empty);
    let mut start = vec![0; opening.len()];
    Ok(path.is_file() && File::open(path)?.read_exact(&mut start).is_ok() && start == opening)
}
