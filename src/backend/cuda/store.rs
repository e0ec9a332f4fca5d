//! The cache of what has been learnt about one kind of card, with one driver and one build.

use std::fs::{self, File};
use std::path::PathBuf;
use std::{env, io};

use anyhow::{Context, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::availability::Card;
use crate::digest::Digest;
use crate::staging;

#[derive(Clone, PartialEq)]
pub struct Store {
    folder: PathBuf,
}

impl Store {
    pub fn of(card: &Card) -> Self {
        let set = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let user_cache = set("XDG_CACHE_HOME").unwrap_or_else(|| env::home_dir().unwrap_or_default().join(".cache"));
        // The driver API gives only the CUDA version, which many releases of the driver share.
        let release = fs::read("/sys/module/nvidia/version").unwrap_or_default();
        let key = Digest::of(format!("{card:?} {:?}", option_env!("SPECFLOW_KERNEL_BUILD"))).and(release);
        let root = set("SPECFLOW_CACHE_DIR").unwrap_or(user_cache.join("specflow"));
        Self { folder: root.join("kernels").join(key.to_string()) }
    }

    /// Makes jobs that start together take turns. Where no lock can be had, each does its own work.
    pub fn lock(&self) -> Option<File> {
        fs::create_dir_all(&self.folder).ok()?;
        File::create(self.folder.join("lock")).ok().filter(|file| file.lock().is_ok())
    }

    /// A file that cannot be read counts as absent, since all that is here can be worked out again.
    pub fn read<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        serde_json::from_slice(&fs::read(self.folder.join(name)).ok()?).ok()
    }

    pub fn write(&self, name: &str, value: &impl Serialize) -> Result<PathBuf> {
        let (path, content) = (self.folder.join(name), serde_json::to_vec_pretty(value)?);
        let written = fs::create_dir_all(&self.folder).and_then(|()| staging::write(&path, &content));
        written.with_context(|| format!("cannot write {}; SPECFLOW_CACHE_DIR names another folder", path.display()))?;
        Ok(path)
    }

    pub fn remove(&self, name: &str) -> Result<()> {
        let path = self.folder.join(name);
        match fs::remove_file(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            removed => removed.with_context(|| format!("cannot remove {}", path.display())),
        }
    }
}
