//! The identity of model files in version 1 of a batch's settings. It serves only to check those before an upgrade.

use std::path::Path;

use anyhow::{Context, Result};

use super::folder::{BUILT_IN, Folder, Root};
use crate::digest::Digest;

const MODEL_EXTENSIONS: [&str; 3] = ["safetensors", "json", "jinja"];
/// A file of up to a mebibyte is read whole.
const SAMPLES: usize = 256;
const SAMPLE_BYTES: usize = 4096;

impl Folder {
    /// Covers this one file, or the weights and configs directly in this folder: their sizes and evenly spaced samples.
    pub fn sampled_identity(&self) -> Result<Digest> {
        let mut names: Vec<_> = match &self.root {
            Root::Hub(snapshot) => return Ok(Digest::of(snapshot.commit()).and(self.path.to_string_lossy().as_bytes())),
            Root::Disk if self.path.is_file() => return self.sample(),
            Root::Disk => {
                let names = self.path.read_dir().and_then(|files| files.map(|file| Ok(file?.file_name())).collect());
                names.with_context(|| format!("cannot read {self}"))?
            }
            Root::BuiltIn(model) => {
                let files = BUILT_IN.get_dir(model.join(&self.path)).into_iter().flat_map(|folder| folder.files());
                files.filter_map(|file| Some(file.path().file_name()?.to_owned())).collect()
            }
        };
        names.retain(|name| MODEL_EXTENSIONS.iter().any(|known| Path::new(name).extension() == Some(known.as_ref())));
        names.sort();
        names.iter().try_fold(Digest::of(""), |digest, name| Ok(digest.and(self.join(name).sample()?)))
    }

    fn sample(&self) -> Result<Digest> {
        let content = self.content()?;
        let bytes = (*content).as_ref();
        let stretches = bytes.chunks(bytes.len().div_ceil(SAMPLES).max(SAMPLE_BYTES));
        let size = Digest::of((bytes.len() as u64).to_le_bytes());
        Ok(stretches.fold(size, |digest, stretch| digest.and(&stretch[..stretch.len().min(SAMPLE_BYTES)])))
    }
}
