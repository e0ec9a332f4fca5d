//! The files that rows read and write.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::row::Row;
use crate::digest::Digest;

#[derive(Clone)]
pub struct Folders {
    /// Where relative paths of pictures start.
    pub pictures: PathBuf,
    /// Where the pictures of edits and episodes go.
    pub out: Option<PathBuf>,
}

/// What is on disk of one row's files.
#[derive(Clone, Copy)]
pub struct Presence {
    pub pictures: u8,
    pub lacks_output: bool,
}

impl Folders {
    pub fn new(input: &Path, pictures: Option<&Path>, out: Option<&Path>) -> Self {
        Self { pictures: pictures.or(input.parent()).unwrap_or(Path::new("")).into(), out: out.map(Into::into) }
    }

    pub fn presence(&self, row: &Row) -> Presence {
        let pictures = row.pictures().filter(|name| self.pictures.join(name).is_file()).take(u8::MAX.into()).count();
        let lacks_output = self.out.as_ref().is_some_and(|out| row.outputs().any(|name| !out.join(name).is_file()));
        Presence { pictures: pictures as u8, lacks_output }
    }

    /// The [`location`] of each picture that any of `rows` reads.
    pub fn locate_pictures(&self, rows: impl Iterator<Item = Result<Row>>) -> Result<HashSet<Digest>> {
        let mut locations = HashSet::new();
        for row in rows {
            locations.extend(row?.pictures().map(|name| location(&self.pictures.join(name))));
        }
        Ok(locations)
    }
}

/// The same for all paths that lead to one place, whether or not a file is there yet.
pub fn location(path: &Path) -> Digest {
    let path = std::path::absolute(path).unwrap_or_else(|_| path.into());
    let resolve = |start: &Path| Some(start.canonicalize().ok()?.join(path.strip_prefix(start).ok()?));
    let resolved: PathBuf = path.ancestors().find_map(resolve).unwrap_or_else(|| path.clone()).components().collect();
    Digest::of(resolved.as_os_str().as_encoded_bytes())
}
