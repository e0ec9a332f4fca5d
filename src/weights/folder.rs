//! A folder of model files: on disk, inside the binary, or on the hub.

use std::collections::BTreeMap;
use std::fmt;
use std::fs::File;
use std::path::{Component, Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result};
use include_dir::{Dir, include_dir};
use memmap2::Mmap;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::hub::{Hub, Snapshot};

/// Each subfolder is a built-in model.
pub(super) static BUILT_IN: Dir = include_dir!("$CARGO_MANIFEST_DIR/models");

/// A file's content, which is paged in as it is read.
pub(super) type Bytes = Arc<dyn AsRef<[u8]> + Send + Sync>;

/// What a folder's path lies in.
#[derive(Clone)]
pub(super) enum Root {
    Disk,
    BuiltIn(&'static Path),
    Hub(Arc<Snapshot>),
}

/// The root and the path of each file, by its full name.
#[derive(Clone, Default)]
pub(super) struct FilesRead(Arc<Mutex<BTreeMap<String, (Root, PathBuf)>>>);

impl FilesRead {
    pub fn lock(&self) -> MutexGuard<'_, BTreeMap<String, (Root, PathBuf)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn insert(&self, file: &Folder) {
        self.lock().insert(file.to_string(), (file.root.clone(), file.path.clone()));
    }
}

#[derive(Clone)]
pub struct Folder {
    pub(super) root: Root,
    pub(super) path: PathBuf,
    /// Where the hub ids in its manifest lead.
    pub(super) hub: Hub,
    pub(super) random_weights: bool,
    /// Shared with every folder that is reached from this one.
    pub(super) files_read: FilesRead,
}

impl Folder {
    pub fn new(path: impl Into<PathBuf>) -> Self {
        let (hub, files_read) = (Hub::from_environment(), FilesRead::default());
        Self { root: Root::Disk, path: path.into(), hub, random_weights: false, files_read }
    }

    /// A subfolder of `models/`.
    pub fn built_in(name: &'static str) -> Self {
        Self { root: Root::BuiltIn(Path::new(name)), ..Self::new("") }
    }

    /// The small model that the binary carries whole.
    pub fn nano() -> Self {
        Self::built_in("nano")
    }

    /// Checkpoints from here and from its parts have every tensor that is asked for, with random values.
    pub fn with_random_weights(self) -> Self {
        Self { random_weights: true, ..self }
    }

    pub fn join(&self, name: impl AsRef<Path>) -> Self {
        let path = self.path.join(name);
        match self.root {
            Root::Disk => Self { path, ..self.clone() },
            _ => Self { path: without_dots(&path), ..self.clone() },
        }
    }

    /// Whether this is one `.safetensors` file that stands for a folder, as ComfyUI's do.
    pub fn is_single_file(&self) -> bool {
        let is_folder = matches!(self.root, Root::Disk) && self.path.is_dir();
        self.path.extension().is_some_and(|extension| extension == "safetensors") && !is_folder
    }

    /// While the hub is out of reach, a file that is not cached counts as absent.
    pub fn contains(&self, name: &str) -> bool {
        self.join(name).exists().unwrap_or(false)
    }

    /// Fails if only the hub can tell, and it does not answer.
    pub(super) fn exists(&self) -> Result<bool> {
        match &self.root {
            Root::Hub(snapshot) => snapshot.contains(&self.path),
            _ => Ok(self.is_at_hand()),
        }
    }

    pub(super) fn is_on_hub(&self) -> bool {
        matches!(self.root, Root::Hub(_))
    }

    pub(super) fn is_at_hand(&self) -> bool {
        match &self.root {
            Root::Disk => self.path.exists(),
            Root::BuiltIn(model) => BUILT_IN.contains(without_dots(&model.join(&self.path))),
            Root::Hub(snapshot) => snapshot.is_cached(&self.path),
        }
    }

    /// The first of `names` that is here. A cached one wins, which spares asking the hub about the others.
    pub(super) fn first_of<'a>(&self, names: &[&'a str]) -> Result<Option<&'a str>> {
        if let Some(name) = names.iter().find(|name| self.join(name).is_at_hand()) {
            return Ok(Some(name));
        }
        for name in names {
            if self.join(name).exists().with_context(|| format!("{} is not in the cache", self.join(name)))? {
                return Ok(Some(name));
            }
        }
        Ok(None)
    }

    /// Downloads side by side those of this folder's `files` that would otherwise be downloaded one by one.
    pub(super) fn prefetch(&self, files: &[Self]) -> Result<()> {
        let Root::Hub(snapshot) = &self.root else { return Ok(()) };
        let paths: Vec<_> = files.iter().map(|file| file.path.clone()).collect();
        snapshot.fetch_all(&paths).with_context(|| format!("cannot read {self}"))
    }

    /// The content of the file at this very path.
    pub(super) fn content(&self) -> Result<Bytes> {
        let open = || -> Result<Bytes> {
            let file = match &self.root {
                Root::BuiltIn(model) => {
                    let file = BUILT_IN.get_file(without_dots(&model.join(&self.path)));
                    return Ok(Arc::new(file.context("no such file")?.contents()));
                }
                Root::Disk => File::open(&self.path)?,
                Root::Hub(snapshot) => File::open(snapshot.fetch(&self.path)?)?,
            };
            // SAFETY: model files are not rewritten while they are in use, which the manual requires of users.
            Ok(Arc::new(unsafe { Mmap::map(&file) }?))
        };
        open().with_context(|| format!("cannot read {self}")).inspect(|_| self.files_read.insert(self))
    }

    pub fn text(&self, name: &str) -> Result<String> {
        Ok(encoding_rs::UTF_8.decode((*self.join(name).content()?).as_ref()).0.into_owned())
    }

    pub fn json<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        serde_json::from_str(&self.text(name)?).with_context(|| format!("{} is malformed", self.join(name)))
    }

    /// The fields of a JSON object that are not null. A file that is absent has none.
    pub fn optional_fields(&self, name: &str) -> Result<Map<String, Value>> {
        let mut fields: Map<String, Value> = if self.contains(name) { self.json(name)? } else { Map::new() };
        fields.retain(|_, value| !value.is_null());
        Ok(fields)
    }
}

impl fmt::Display for Folder {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let path = self.path.display();
        match &self.root {
            Root::Disk => write!(formatter, "{path}"),
            Root::BuiltIn(model) if self.path.as_os_str().is_empty() => write!(formatter, "{}", model.display()),
            Root::BuiltIn(model) => write!(formatter, "{}:{path}", model.display()),
            Root::Hub(snapshot) if self.path.as_os_str().is_empty() => write!(formatter, "{snapshot}"),
            Root::Hub(snapshot) => write!(formatter, "{snapshot}/{path}"),
        }
    }
}

/// Resolves `.` and `..` by their text alone. A `..` that leads out of the root stays.
fn without_dots(path: &Path) -> PathBuf {
    let mut plain = PathBuf::new();
    for component in path.components() {
        match component {
            Component::CurDir => {}
            Component::ParentDir if plain.file_name().is_some() => _ = plain.pop(),
            _ => plain.push(component),
        }
    }
    plain
}
