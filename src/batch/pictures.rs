//! The content of a row's picture files, by which a result is known to be stale.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::digest::Digest;

/// Hashes on disk depend on it.
const PIECE_BYTES: u64 = 1 << 20;

/// By the names that the row gives them. Files that cannot be read are left out.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct PictureHashes(BTreeMap<String, Digest>);

impl PictureHashes {
    /// Take them before the pictures are decoded: a file that changes in between then counts as changed.
    pub fn of(names: impl Iterator<Item = String>, folder: &Path) -> Self {
        Self(names.filter_map(|name| hash(&folder.join(&name)).map(|hash| (name, hash))).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// A file that has gone does not count: its result could not be made again.
    pub fn first_changed(&self, folder: &Path) -> Option<&str> {
        let has_changed = |(name, old): &(&String, &Digest)| hash(&folder.join(name)).is_some_and(|new| new != **old);
        self.0.iter().find(has_changed).map(|(name, _)| name.as_str())
    }
}

fn hash(path: &Path) -> Option<Digest> {
    // Opening a pipe would block for good.
    let (mut file, mut digest) = (path.is_file().then(|| File::open(path))?.ok()?, Digest::of(""));
    let mut piece = Vec::new();
    while file.by_ref().take(PIECE_BYTES).read_to_end(&mut piece).ok()? > 0 {
        digest = digest.and(&piece);
        piece.clear();
    }
    Some(digest)
}
