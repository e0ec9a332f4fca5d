//! The rows of one shard, with the faults that show only among other rows.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Component, Path};

use anyhow::{Context, Result, anyhow, bail, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use serde::{Deserialize, Serialize};

use super::files::{Folders, Presence};
use super::lines::lines;
use super::row::{MAX_LINE_BYTES, Row};
use crate::digest::Digest;
use crate::signature::refuse_unreadable;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::Args)]
#[command(next_help_heading = "Shards")]
pub struct Shard {
    /// Which part of the input to run, from 0
    #[arg(long, default_value_t = 0, requires = "num_shards")]
    pub shard_index: u64,
    /// Into how many parts the input is split, by a hash of each custom_id
    #[arg(long, default_value_t = 1, requires = "shard_index")]
    pub num_shards: u64,
}

impl Shard {
    pub const WHOLE: Self = Self { shard_index: 0, num_shards: 1 };

    pub fn check(self) -> Result<()> {
        let Self { shard_index, num_shards } = self;
        ensure!(
            shard_index < num_shards,
            "--shard-index counts from 0, and {shard_index} is not below --num-shards {num_shards}"
        );
        Ok(())
    }

    pub(super) fn index_of(self, row: &Row) -> u64 {
        row.key.number() % self.num_shards.max(1)
    }
}

/// The rows that still need a line, by their hashes.
pub type Pending = HashMap<Digest, Presence>;

pub fn is_standard_stream(path: &Path) -> bool {
    path == "-"
}

/// Reads a file, or standard input. There an id may come again, since a caller's retry is no fault.
pub fn rows(path: &Path, shard: Shard) -> Result<impl Iterator<Item = Result<Row>> + Send + use<>> {
    let is_pipe = is_standard_stream(path);
    let (mut ids, mut outputs) = (HashSet::new(), HashMap::new());
    Ok(parse(path)?.filter_map(move |row| {
        let check = |mut row: Row| {
            // Every shard notes every output, since they share one folder.
            let repeated = row.outputs().filter(|name| *outputs.entry(file_digest(name)).or_insert(row.key) != row.key);
            if let Some(name) = repeated.last() {
                row = row.refuse(anyhow!("an earlier row has the output {name:?} too"));
            }
            if shard.index_of(&row) != shard.shard_index {
                return None;
            }
            if !is_pipe && !row.label.custom_id.is_null() && !ids.insert(row.key) {
                let error = anyhow!("an earlier row has the custom_id {} too", row.label.custom_id);
                row = row.refuse(error).without_id();
            }
            Some(row)
        };
        row.map(check).transpose()
    }))
}

/// All of a shard's rows. A file with no id in it is refused whole: it is some other kind of file.
pub fn survey(path: &Path, shard: Shard, folders: &Folders) -> Result<Pending> {
    let metadata = path.metadata().with_context(|| cannot_read(path))?;
    ensure!(metadata.is_file(), "{}: resuming reads it twice, so it must be a regular file", cannot_read(path));
    let has_id = |row: &Result<Row>| row.as_ref().map_or(true, |row| !row.label.custom_id.is_null());
    if parse(path)?.find(has_id).is_none() {
        let Some(Row { label, fields: Err(error), .. }) = parse(path)?.next().transpose()? else {
            bail!("{} has no rows", path.display())
        };
        bail!("{} has no rows: {label}: {error:#}", path.display());
    }
    rows(path, shard)?.map(|row| row.map(|row| (row.label.hash, folders.presence(&row)))).collect()
}

/// Every shard's rows, each by itself.
pub fn parse(path: &Path) -> Result<impl Iterator<Item = Result<Row>> + Send + use<>> {
    let failure = cannot_read(path);
    let source: Box<dyn Read + Send> = if is_standard_stream(path) {
        Box::new(io::stdin())
    } else {
        let mut file = BufReader::new(File::open(path).context(failure.clone())?);
        file.fill_buf().map_err(Into::into).and_then(refuse_unreadable).context(failure.clone())?;
        Box::new(file)
    };
    let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(source);
    Ok(lines(BufReader::new(text), MAX_LINE_BYTES)
        .filter_map(move |line| line.map(|line| Row::parse(&line)).with_context(|| failure.clone()).transpose()))
}

/// What a row may share with no other row: its id and its outputs. Each is a field, a key and the row's own spelling.
#[cfg(feature = "python")]
pub(crate) fn unique_names(bytes: Vec<u8>) -> Vec<(&'static str, u64, String)> {
    let Some(row) = Row::parse(&super::lines::Line { number: 1, bytes, is_too_long: false }) else { return Vec::new() };
    let id = &row.label.custom_id;
    let outputs = row.outputs().map(|name| ("output", file_digest(&name).number(), format!("{name:?}")));
    (!id.is_null()).then(|| ("custom_id", row.key.number(), id.to_string())).into_iter().chain(outputs).collect()
}

fn cannot_read(path: &Path) -> String {
    format!("cannot read {}", path.display())
}

/// A hash that the other spellings of an edit's output share. Some file systems ignore letter case.
fn file_digest(name: &Path) -> Digest {
    let lower_case = name.to_string_lossy().to_lowercase();
    let parts = Path::new(&lower_case).components().filter(|part| *part != Component::CurDir);
    parts.fold(Digest::of(""), |digest, part| digest.and(part.as_os_str().as_encoded_bytes()))
}
