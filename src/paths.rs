//! Names of files that come from other people's files and requests.

use std::path::{Component, Path};

/// Whether joining `name` to a folder leads to somewhere in that folder.
pub fn stays_inside(name: impl AsRef<Path>) -> bool {
    name.as_ref().components().all(|component| matches!(component, Component::Normal(_) | Component::CurDir))
}
