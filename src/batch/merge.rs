//! Joining the results of shards.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::files::Folders;
use super::fingerprint::Fingerprint;
use super::results::{Results, Resume, cannot_write, open_finished};
use super::{Shard, Tally, input};

/// Writes nothing unless every row of `input` has exactly one line. The output is that of one unsharded job.
pub fn merge(input: &Path, pictures: Option<&Path>, shards: &[PathBuf], output: &Path) -> Result<Tally> {
    let folders = Folders::new(input, pictures, None);
    let mut pending = input::survey(input, Shard::WHOLE, &folders)?;
    let fingerprint = Fingerprint::read(shards.first().context("there are no results to merge")?)?;
    let (mut sources, mut tally) = (Vec::new(), Tally::default());
    for path in shards {
        let file = open_finished(path)?;
        let expected = fingerprint.with_shard(Fingerprint::read(path)?.shard);
        let audit = Resume::default().audit((&file, path), &expected, &mut pending, &folders.pictures)?;
        tally.results += audit.results;
        tally.errors += audit.errors;
        sources.push((file, audit));
    }
    if !pending.is_empty() {
        let mut rows = input::rows(input, Shard::WHOLE)?;
        let first = rows.find(|row| row.as_ref().map_or(true, |row| pending.contains_key(&row.label.hash)));
        let first = first.context("the input changed while it was read")??;
        let (missing, shard) = (pending.len(), fingerprint.shard.index_of(&first));
        bail!("rows without a result: {missing}; the first is {} in shard {shard}", first.label);
    }
    let mut results = Results::lock(output, input)?;
    ensure!(results.is_empty()?, "{}: it exists already", cannot_write(output));
    fingerprint.with_shard(Shard::WHOLE).write(output)?;
    results.replace(sources.iter().map(|(file, audit)| (file, audit)))?;
    Ok(tally)
}
