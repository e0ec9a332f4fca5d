//! Models on the Hugging Face hub, through the cache that Python's `huggingface_hub` keeps.

mod cache;
mod client;
mod download;
mod id;
mod listing;
mod retry;
mod settings;
mod snapshot;

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use anyhow::{Context, Result};

use cache::Cache;
use client::Client;
use id::Repository;
pub(super) use id::{HubId, hexadecimal, is_hash};
pub use settings::HubSettings;
pub(super) use snapshot::Snapshot;

/// A hub and its cache. It keeps to the first commit that it sees for each revision, and so do its clones.
#[derive(Clone)]
pub struct Hub {
    settings: Arc<HubSettings>,
    snapshots: Arc<Mutex<HashMap<Repository, Arc<Snapshot>>>>,
}

impl Hub {
    pub fn new(settings: HubSettings) -> Self {
        Self { settings: settings.into(), snapshots: Arc::default() }
    }

    /// It keeps to the commits that the cache has, and asks only about other revisions.
    #[must_use]
    pub fn without_updates(&self) -> Self {
        Self::new(HubSettings { update_timeout: None, ..(*self.settings).clone() })
    }

    pub fn from_environment() -> Self {
        static HUB: LazyLock<Hub> =
            LazyLock::new(|| Hub::new(HubSettings::from_variables(|name| std::env::var(name).ok())));
        HUB.clone()
    }

    pub(super) fn assets(&self) -> Option<&Path> {
        self.settings.assets.as_deref()
    }

    pub(super) fn snapshot(&self, repository: &Repository) -> Result<Arc<Snapshot>> {
        let mut snapshots = self.snapshots.lock().unwrap_or_else(PoisonError::into_inner);
        if !snapshots.contains_key(repository) {
            let root = self.settings.cache.as_ref().context("there is no home folder for the cache: set HF_HOME")?;
            let (cache, client) = (Cache::new(root, &repository.name), Client::new(&self.settings, &repository.name)?);
            snapshots.insert(repository.clone(), Snapshot::open(repository.clone(), cache, client)?.into());
        }
        Ok(snapshots[repository].clone())
    }
}
