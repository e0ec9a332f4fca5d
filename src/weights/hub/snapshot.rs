//! The files of one commit: from the cache, else from the network.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::{Context, Result, anyhow};
use rayon::ThreadPoolBuilder;
use rayon::prelude::*;

use super::cache::Cache;
use super::client::Client;
use super::download::Download;
use super::id::{Repository, is_commit};
use super::listing::Listing;
use crate::paths::stays_inside;

const PARALLEL_DOWNLOADS: usize = 8;

pub struct Snapshot {
    repository: Repository,
    commit: String,
    cache: Cache,
    client: Client,
    /// A failure is kept too, so that a machine without a network waits for it once.
    listing: OnceLock<Result<Listing>>,
}

impl Snapshot {
    /// A branch or a tag leads to where the hub says, or failing that to where the cache does.
    pub(super) fn open(repository: Repository, cache: Cache, client: Client) -> Result<Self> {
        let revision = repository.revision.clone();
        let cached = if is_commit(&revision) { Some(revision.clone()) } else { cache.commit(&revision) };
        let is_new = cached.is_none();
        let commit = cached.map_or_else(|| client.commit(&revision, None), Ok).context("it is not in the cache")?;
        let mut snapshot = Self { repository, commit, cache, client, listing: OnceLock::new() };
        if is_new {
            snapshot.listing()?;
            // A read-only cache may still hold this commit's files.
            snapshot.cache.save_commit(&revision, &snapshot.commit).ok();
        } else if !is_commit(&revision)
            && let Err(error) = snapshot.update()
        {
            eprintln!("warning: using the cached {snapshot}, which cannot be updated: {error:#}");
        }
        Ok(snapshot)
    }

    /// Moves to the revision's latest commit, or changes nothing.
    fn update(&mut self) -> Result<()> {
        let revision = &self.repository.revision;
        if let Some(latest) = self.client.check_commit(revision).transpose()?.filter(|latest| *latest != self.commit) {
            let listing = self.listing_of(&latest)?;
            self.cache.save_commit(revision, &latest).context("cannot write to the cache")?;
            (self.commit, self.listing) = (latest, Ok(listing).into());
        }
        Ok(())
    }

    pub fn commit(&self) -> &str {
        &self.commit
    }

    pub fn is_cached(&self, path: &Path) -> bool {
        stays_inside(path) && self.cached_path(path).exists()
    }

    /// Whether `path` is a file or a folder of this commit.
    pub fn contains(&self, path: &Path) -> Result<bool> {
        if self.is_cached(path) {
            return Ok(true);
        }
        let may_exist = stays_inside(path) && !self.cache.is_known_absent(&self.commit, path);
        Ok(may_exist && self.listing()?.files.keys().any(|file| file.starts_with(path)))
    }

    /// Where a file lies in the cache, after downloading it if need be.
    pub fn fetch(&self, path: &Path) -> Result<PathBuf> {
        if !self.is_cached(path) {
            let listing = self.listing().with_context(|| format!("{} is not in the cache", path.display()))?;
            let listed = listing.files.get(path).with_context(|| format!("{self} has no file {}", path.display()))?;
            let (hash, commit) = (listed.hash(), self.commit.as_str());
            let blob = self.cache.blob(hash);
            let unwritable = || format!("cannot write {}", blob.display());
            let (_lock, draft) = self.cache.lock_blob(hash).with_context(unwritable)?;
            // Whoever held the lock may have done the work.
            if !self.is_cached(path) {
                if !blob.exists() {
                    // Its owner may have finished since it was listed, and a download can start from nothing.
                    self.cache.copy_longest_draft(hash, &draft).ok();
                    let saved = Download { client: &self.client, commit, path, listed }.save_as(&draft, &blob);
                    // A process that the lock does not hold off may have been faster.
                    if !blob.exists() {
                        saved.with_context(|| format!("cannot download {}", path.display()))?;
                    }
                }
                self.cache.remove_drafts(hash);
                self.cache.link(hash, commit, path).with_context(unwritable)?;
            }
        }
        Ok(self.cached_path(path))
    }

    /// There are none if the listing cannot be had.
    #[cfg(feature = "python")]
    pub fn files(&self) -> impl Iterator<Item = &PathBuf> {
        self.listing().into_iter().flat_map(|listing| listing.files.keys())
    }

    /// The hub lists one for each large file.
    pub fn listed_sha256(&self, path: &Path) -> Option<String> {
        self.listing().ok()?.files.get(path)?.lfs_sha256.clone()
    }

    pub fn fetch_all(&self, paths: &[PathBuf]) -> Result<()> {
        let missing: Vec<_> = paths.iter().filter(|path| !self.is_cached(path)).collect();
        if missing.is_empty() {
            return Ok(());
        }
        // These threads wait for the network, so their number does not follow the cores.
        let pool = ThreadPoolBuilder::new().num_threads(missing.len().min(PARALLEL_DOWNLOADS)).build()?;
        pool.install(|| missing.par_iter().with_max_len(1).try_for_each(|path| self.fetch(path).map(drop)))
    }

    fn cached_path(&self, path: &Path) -> PathBuf {
        self.cache.snapshot(&self.commit).join(path)
    }

    fn listing(&self) -> Result<&Listing> {
        let listing = self.listing.get_or_init(|| self.listing_of(&self.commit));
        listing.as_ref().map_err(|error| anyhow!("{error:#}"))
    }

    fn listing_of(&self, commit: &str) -> Result<Listing> {
        let download = || {
            let listing = self.client.listing(commit)?;
            // Without it, a later run only has to ask again.
            self.cache.save_listing(commit, &listing).ok();
            Ok(listing)
        };
        self.cache.listing(commit).map_or_else(download, Ok)
    }
}

impl fmt::Display for Snapshot {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.repository.fmt(formatter)
    }
}
