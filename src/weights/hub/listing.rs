//! The files of one commit, in the format of the cache's `trees/COMMIT.json`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};
use serde::{Deserialize, Serialize};

use super::id::is_hash;
use crate::paths::stays_inside;

const FORMAT_VERSION: u32 = 1;

#[derive(Deserialize, Serialize)]
pub struct Listing {
    format_version: u32,
    pub files: BTreeMap<PathBuf, ListedFile>,
}

#[derive(Deserialize, Serialize)]
pub struct ListedFile {
    pub size: u64,
    pub blob_id: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lfs_sha256: Option<String>,
    /// This and the next are kept for Python.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lfs_size: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub xet_hash: Option<String>,
}

impl Listing {
    pub fn new(files: BTreeMap<PathBuf, ListedFile>) -> Result<Self> {
        Self { format_version: FORMAT_VERSION, files }.checked()
    }

    /// Names and hashes become paths in the cache, so neither is trusted.
    pub fn checked(self) -> Result<Self> {
        ensure!(self.format_version == FORMAT_VERSION, "the listing has the version {}", self.format_version);
        for (path, file) in &self.files {
            ensure!(stays_inside(path), "the hub lists {path:?}, which is outside the repository");
            ensure!(
                is_hash(file.hash(), if file.lfs_sha256.is_some() { 64 } else { 40 }),
                "the hub lists no valid hash for {path:?}: if the model is gated, accept its terms and set HF_TOKEN"
            );
        }
        Ok(self)
    }
}

impl ListedFile {
    /// The name of its blob.
    pub fn hash(&self) -> &str {
        self.lfs_sha256.as_ref().unwrap_or(&self.blob_id)
    }

    /// Starts the digest that gives [`Self::hash`]. Git puts a header before the content, and LFS does not.
    pub fn digest(&self) -> Context {
        if self.lfs_sha256.is_some() {
            return Context::new(&SHA256);
        }
        let mut digest = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
        digest.update(format!("blob {}\0", self.size).as_bytes());
        digest
    }
}
