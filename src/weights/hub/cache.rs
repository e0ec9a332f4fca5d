//! One repository's part of the cache, laid out as `huggingface_hub` does it.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use sysinfo::System;

use super::id::is_commit;
use super::listing::Listing;
use crate::digest::{Digest, random_seed};
use crate::staging;

pub struct Cache {
    folder: PathBuf,
    locks: PathBuf,
}

impl Cache {
    pub fn new(root: &Path, repository: &str) -> Self {
        let name = format!("models--{}", repository.replace('/', "--"));
        Self { folder: root.join(&name), locks: root.join(".locks").join(name) }
    }

    pub fn commit(&self, revision: &str) -> Option<String> {
        let text = fs::read_to_string(self.folder.join("refs").join(revision)).ok()?;
        Some(text.trim().to_owned()).filter(|commit| is_commit(commit))
    }

    pub fn save_commit(&self, revision: &str, commit: &str) -> io::Result<()> {
        // Python takes a ref without a snapshot for damage.
        fs::create_dir_all(self.snapshot(commit))?;
        write_whole(&self.folder.join("refs").join(revision), commit.as_bytes())
    }

    pub fn listing(&self, commit: &str) -> Option<Listing> {
        serde_json::from_slice::<Listing>(&fs::read(self.listing_path(commit)).ok()?).ok()?.checked().ok()
    }

    pub fn save_listing(&self, commit: &str, listing: &Listing) -> io::Result<()> {
        write_whole(&self.listing_path(commit), &serde_json::to_vec_pretty(listing)?)
    }

    fn listing_path(&self, commit: &str) -> PathBuf {
        self.folder.join("trees").join(format!("{commit}.json"))
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    /// Python notes each file that it asked for in vain.
    pub fn is_known_absent(&self, commit: &str, path: &Path) -> bool {
        self.folder.join(".no_exist").join(commit).join(path).is_file()
    }

    pub fn blob(&self, hash: &str) -> PathBuf {
        self.folder.join("blobs").join(hash)
    }

    /// Waits for whoever else is downloading this blob, and holds them off until the lock is dropped.
    ///
    /// Cluster file systems may have no locks, or locks that hold on one host only. So the draft's name is that of this
    /// host, or a random one if the lock does not even hold here.
    pub fn lock_blob(&self, hash: &str) -> io::Result<(File, PathBuf)> {
        let path = self.locks.join(format!("{hash}.lock"));
        create_parent(&path)?;
        create_parent(&self.blob(hash))?;
        let open = || File::options().append(true).create(true).open(&path);
        let lock = open()?;
        let holds = lock.lock().is_ok() && matches!(open()?.try_lock(), Err(TryLockError::WouldBlock));
        let owner =
            System::host_name().ok().filter(|_| holds).map_or_else(random_seed, |host| Digest::of(host).number());
        Ok((lock, self.blob(&format!("{hash}.{owner:016x}.incomplete"))))
    }

    /// Starts `draft` as a copy of the longest one of its blob, whose owner may still be writing to it.
    pub fn copy_longest_draft(&self, hash: &str, draft: &Path) -> io::Result<()> {
        let length = |path: &Path| path.metadata().map_or(0, |metadata| metadata.len());
        match self.drafts(hash).max_by_key(|path| length(path)).filter(|longest| length(longest) > length(draft)) {
            Some(longest) => io::copy(&mut File::open(longest)?, &mut File::create(draft)?).map(drop),
            None => Ok(()),
        }
    }

    /// Only once the blob is whole, which is where the owner of a draft looks if that has gone.
    pub fn remove_drafts(&self, hash: &str) {
        self.drafts(hash).for_each(|draft| _ = fs::remove_file(draft));
    }

    fn drafts(&self, hash: &str) -> impl Iterator<Item = PathBuf> {
        let names =
            fs::read_dir(self.blob("")).into_iter().flatten().flatten().flat_map(|file| file.file_name().into_string());
        names.filter(move |name| name.starts_with(hash) && name.ends_with(".incomplete")).map(|name| self.blob(&name))
    }

    /// Makes a blob the file `path` of a snapshot, in one step and in place of whatever is there.
    pub fn link(&self, hash: &str, commit: &str, path: &Path) -> io::Result<()> {
        let link = self.snapshot(commit).join(path);
        create_parent(&link)?;
        #[cfg(unix)]
        {
            let target = Path::new(&"../".repeat(path.components().count() + 1)).join("blobs").join(hash);
            let make = |staged: &Path| std::os::unix::fs::symlink(&target, staged);
            if let Ok(staged) = tempfile::Builder::new().make_in(&self.folder, make) {
                return Ok(staged.persist(link)?);
            }
        }
        fs::rename(self.blob(hash), link)
    }
}

fn write_whole(path: &Path, bytes: &[u8]) -> io::Result<()> {
    create_parent(path)?;
    staging::write(path, bytes)
}

fn create_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}
