//! Recorded ops as a Chrome trace, for Perfetto: a row for each device.

use std::io::{BufWriter, Write};

use anyhow::Result;
use serde_json::json;

use crate::backend::instruments::OpRecord;

pub fn write_trace(output: impl Write, records: &[OpRecord]) -> Result<()> {
    let (mut output, mut rows) = (BufWriter::new(output), Vec::new());
    let origin = records.iter().map(|record| record.start).min();
    write!(output, "[{}", json!({"ph": "M", "pid": 0, "name": "process_name", "args": {"name": "specflow"}}))?;
    for OpRecord { thread, phase, label, kernel, source, shape, start, duration, flops, bytes } in records {
        let row = rows.iter().position(|known| *known == thread).unwrap_or(rows.len());
        if row == rows.len() {
            rows.push(thread);
            write!(
                output,
                ",\n{}",
                json!({"ph": "M", "pid": 0, "tid": row, "name": "thread_name", "args": {"name": format!("device of {thread}")}})
            )?;
        }
        let [at, length] = [*start - origin.unwrap_or(*start), *duration].map(|time| time.as_nanos() as f64 / 1e3);
        let details = json!({"phase": phase, "module": label.module, "layer": label.layer, "source": source, "shape": shape, "flops": flops, "bytes": bytes});
        write!(
            output,
            ",\n{}",
            json!({"ph": "X", "pid": 0, "tid": row, "name": kernel, "ts": at, "dur": length, "args": details})
        )?;
    }
    writeln!(output, "]")?;
    Ok(output.flush()?)
}
