//! The pictures of one request, bounded in number and size.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use data_url::DataUrl;
use image::RgbImage;

use crate::paths::stays_inside;
use crate::picture;

const MAX_PICTURES: usize = 16;
/// The file that a picture's URL names: a path, or a `file://` URL.
pub(super) fn file_of(url: &str) -> Option<PathBuf> {
    match url.strip_prefix("file://") {
        Some(path) => Some(percent_encoding::percent_decode_str(path).decode_utf8().ok()?.as_ref().into()),
        None => (!url.contains("://") && DataUrl::process(url).is_err()).then(|| url.into()),
    }
}

pub(super) struct PictureBudget<'a> {
    folder: Option<&'a Path>,
    pictures: usize,
    pixels: u64,
}

impl<'a> PictureBudget<'a> {
    /// Files are read only under `folder`.
    pub fn new(folder: Option<&'a Path>) -> Self {
        Self { folder, pictures: 0, pixels: 0 }
    }

    pub fn decode_url(&mut self, url: &str) -> Result<RgbImage> {
        if let Some((folder, name)) = self.folder.zip(file_of(url)) {
            let folder = std::path::absolute(Path::new(".").join(folder))?;
            let is_inside = stays_inside(name.strip_prefix(&folder).unwrap_or(&name));
            ensure!(is_inside, "the picture {name:?} is not under the folder of pictures, {}", folder.display());
            return picture::with_bytes(&folder.join(name), |bytes| self.decode(bytes));
        }
        let url = DataUrl::process(url).ok().context(match self.folder {
            Some(_) => "a picture must be a data URL or a file: no address is read",
            None => "a picture must be a data URL such as data:image/png;base64,...: no address or file is read",
        })?;
        self.decode(&url.decode_to_vec().context("a picture's data URL is not valid base64")?.0)
    }

    /// The size is taken from the header, before the picture takes any memory.
    pub fn decode(&mut self, bytes: &[u8]) -> Result<RgbImage> {
        self.pictures += 1;
        ensure!(self.pictures <= MAX_PICTURES, "a request takes at most {MAX_PICTURES} pictures");
        let failure = format!("cannot read picture {}", self.pictures);
        self.pixels += picture::pixels(bytes).context(failure.clone())?;
        ensure!(
            self.pixels <= picture::MAX_PIXELS,
            "the pictures of a request may have {} megapixels in all",
            picture::MAX_PIXELS / 1_000_000
        );
        picture::decode(bytes).context(failure)
    }
}
