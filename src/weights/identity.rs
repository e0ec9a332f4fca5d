//! Telling whether two sets of model files are the same, wherever they lie.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use anyhow::Result;
use rayon::prelude::*;
use ring::digest::{SHA256, digest};

use super::folder::{Folder, Root};
use super::hub::{hexadecimal, is_hash};
use crate::digest::Digest;
use crate::staging;

/// Hashing a smaller file takes only milliseconds.
const MIN_CACHED_BYTES: u64 = 16 << 20;

impl Folder {
    /// Covers the whole content of each file that has been read through this folder or its parts, in whatever order.
    pub fn identity(&self) -> Result<Digest> {
        let files: Vec<_> = self.files_read.lock().values().cloned().collect();
        let hashes = files.into_par_iter().map(|(root, path)| Self { root, path, ..self.clone() }.sha256());
        Ok(hashes.collect::<Result<BTreeSet<_>>>()?.iter().fold(Digest::of(""), Digest::and))
    }

    /// Of the file at this very path. A large one is read only if neither the hub nor an earlier run has hashed it.
    fn sha256(&self) -> Result<String> {
        let on_disk = match &self.root {
            Root::Hub(snapshot) => match snapshot.listed_sha256(&self.path) {
                Some(hash) => return Ok(hash),
                None => Some(snapshot.fetch(&self.path)?),
            },
            Root::Disk => Some(self.path.clone()),
            Root::BuiltIn(_) => None,
        };
        let entry = on_disk.as_deref().and_then(version).zip(self.hub.assets());
        let entry = entry.map(|(version, assets)| assets.join("specflow/sha256").join(version.to_string()));
        if let Some(hash) = entry.iter().flat_map(fs::read_to_string).find(|hash| is_hash(hash, 64)) {
            return Ok(hash);
        }
        let hash = hexadecimal(digest(&SHA256, (*self.content()?).as_ref()));
        // Without a cache that can be written to, a later run only has to hash again.
        if let Some(entry) =
            entry.filter(|entry| entry.parent().is_some_and(|folder| fs::create_dir_all(folder).is_ok()))
        {
            staging::write(&entry, hash.as_bytes()).ok();
        }
        Ok(hash)
    }
}

/// Names a large file as it is now.
fn version(path: &Path) -> Option<Digest> {
    let metadata = path.metadata().ok().filter(|metadata| metadata.len() >= MIN_CACHED_BYTES)?;
    let version = format!("{:?}", (path.canonicalize().ok()?, metadata.len(), metadata.modified().ok()?));
    // Copying tools set the time of modification back, and nothing can do that to the time of change.
    #[cfg(unix)]
    let version = {
        use std::os::unix::fs::MetadataExt;
        format!("{version}{:?}", (metadata.ino(), metadata.ctime(), metadata.ctime_nsec()))
    };
    Some(Digest::of(version))
}
