//! Saving a picture under a name that a user chose.

use std::io::Cursor;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use image::{ImageFormat, RgbImage};

use crate::staging;

const FORMATS: [ImageFormat; 3] = [ImageFormat::Png, ImageFormat::Jpeg, ImageFormat::WebP];

/// A file name that is checked before the long work of drawing.
pub struct Destination {
    path: PathBuf,
    format: ImageFormat,
}

impl Destination {
    pub fn new(path: PathBuf) -> Result<Self> {
        let format = ImageFormat::from_path(&path).ok().filter(|format| FORMATS.contains(format));
        let format = format.context("its name must end in .png, .jpg or .webp").with_context(|| cannot_write(&path))?;
        ensure!(!path.is_dir(), "{}: it is a folder", cannot_write(&path));
        Ok(Self { path, format })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn check_folder(&self) -> Result<()> {
        staging::stage(&self.path).map(drop).with_context(|| cannot_write(&self.path))
    }

    /// A failure leaves an older file of this name whole.
    pub fn save(&self, picture: &RgbImage) -> Result<()> {
        staging::write(&self.path, &self.encode(picture)?).with_context(|| cannot_write(&self.path))
    }

    /// Like [`Self::save`], but it never replaces another picture.
    pub fn save_new(&self, picture: &RgbImage) -> Result<()> {
        if !self.path.exists() {
            return self.save(picture);
        }
        let is_same = std::fs::read(&self.path).with_context(|| cannot_write(&self.path))? == self.encode(picture)?;
        ensure!(is_same, "{}: another file of this name exists already", cannot_write(&self.path));
        Ok(())
    }

    fn encode(&self, picture: &RgbImage) -> Result<Vec<u8>> {
        let mut bytes = Cursor::new(Vec::new());
        picture.write_to(&mut bytes, self.format).with_context(|| cannot_write(&self.path))?;
        Ok(bytes.into_inner())
    }
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}
