//! What the name of a model, of one of its parts, or of a LoRA stands for.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::folder::{BUILT_IN, Folder, Root};
use super::hub::{Hub, HubId};
use super::lora::{PEFT_CONFIG, adapter_file};

impl Folder {
    /// A local path if it exists, else a built-in model, else a hub id: `ORG/NAME[@REVISION][/SUBFOLDER]`.
    pub fn locate(name: &str) -> Result<Self> {
        Self::locate_with(name, &Hub::from_environment())
    }

    /// Like [`Self::locate`], with `hub` for this name and for the parts of the folder.
    pub fn locate_with(name: &str, hub: &Hub) -> Result<Self> {
        let local = Self { hub: hub.clone(), ..Self::new(name) };
        if local.exists()? {
            return Ok(local);
        }
        let built_in = || BUILT_IN.dirs().map(|model| model.path());
        if let Some(model) = built_in().find(|model| *model == local.path) {
            return Ok(Self { root: Root::BuiltIn(model), path: PathBuf::new(), ..local });
        }
        let id = HubId::parse(name).with_context(|| {
            let names = built_in().map(Path::to_string_lossy).collect::<Vec<_>>().join(", ");
            format!(
                "the folder {name} does not exist, and is neither a built-in model ({names}) nor a hub id (ORG/NAME)"
            )
        })?;
        local.on_hub_instead(id)
    }

    /// An entry of this folder's manifest: a path from here if it exists, else a hub id.
    pub fn part(&self, name: &str) -> Result<Self> {
        let is_absolute = Path::new(name).is_absolute();
        let near = if is_absolute { Self { root: Root::Disk, ..self.clone() } } else { self.clone() }.join(name);
        match (near.exists(), HubId::parse(name)) {
            (Ok(true), _) => Ok(near),
            (_, Some(id)) => near.on_hub_instead(id),
            (Ok(false), None) => bail!("{near} does not exist"),
            (Err(error), None) => Err(error.context(format!("{near} is not in the cache"))),
        }
    }

    /// Where a LoRA lies on disk, which is named like a [`Self::part`]. One from the hub is downloaded with its config.
    pub fn local_path(&self, name: &str) -> Result<PathBuf> {
        let lora = self.part(name)?;
        let snapshot = match &lora.root {
            Root::Disk => return Ok(lora.path),
            Root::BuiltIn(_) => bail!("{lora} is built in, and a LoRA must be on disk or on the hub"),
            Root::Hub(snapshot) => snapshot,
        };
        let file = if lora.is_single_file() { lora.clone() } else { lora.join(adapter_file(&lora)?) };
        let folder = file.join("..");
        folder.prefetch(folder.contains(PEFT_CONFIG).then(|| folder.join(PEFT_CONFIG)).as_slice())?;
        snapshot.fetch(&file.path).with_context(|| format!("cannot read {file}"))
    }

    /// Where the stock libraries can read this folder or file. From the hub come the files directly in it, but for weights
    /// in other formats. A built-in one gives its path inside `models/`.
    #[cfg(feature = "python")]
    pub(crate) fn download(&self) -> Result<PathBuf> {
        const ENDINGS: [&str; 5] = ["json", "jinja", "txt", "model", "safetensors"];
        match &self.root {
            Root::Disk => Ok(std::path::absolute(&self.path)?),
            Root::BuiltIn(model) => Ok(model.join(&self.path)),
            Root::Hub(snapshot) => {
                let is_here = |file: &Path| file == self.path || file.parent() == Some(&self.path);
                let is_read =
                    |file: &Path| file.extension().is_some_and(|ending| ENDINGS.iter().any(|read| ending == *read));
                // Without the hub's listing, whatever is cached has to do.
                let files: Vec<_> = snapshot.files().filter(|file| is_here(file) && is_read(file)).cloned().collect();
                snapshot.fetch_all(&files).with_context(|| format!("cannot read {self}"))?;
                snapshot.fetch(&self.path)
            }
        }
    }

    /// A mistyped relative path looks like a hub id, so an error covers both readings.
    fn on_hub_instead(&self, id: HubId) -> Result<Self> {
        let open = || {
            let root = Root::Hub(self.hub.snapshot(&id.repository)?);
            let folder = Self { root, path: PathBuf::new(), ..self.clone() }.join(&id.path);
            ensure!(folder.exists()?, "it has no {}", id.path);
            Ok(folder)
        };
        open().with_context(|| match self.root {
            Root::Disk => format!("{self} does not exist, and {} cannot be had from the hub", id.repository),
            _ => format!("{} cannot be had from the hub", id.repository),
        })
    }
}
