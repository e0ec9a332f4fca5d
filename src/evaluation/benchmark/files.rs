//! Finding a download's rows and pictures among the places where they usually lie.

use std::fs::File;
use std::io::Read;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use itertools::{Itertools, iproduct};

use super::{Picture, Source};
use crate::picture;

const PICTURE_ENDINGS: [&str; 9] = ["", ".jpg", ".jpeg", ".png", ".webp", ".JPG", ".JPEG", ".PNG", ".WEBP"];
const SIGNATURE_BYTES: u64 = 32;

pub(super) fn check_exists(path: &Path) -> Result<()> {
    let found = path.metadata().with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(found.is_file() || found.is_dir(), "{} is read twice, so it must be a file or a folder", path.display());
    Ok(())
}

/// `data` if it is a file; else the first of `names` inside it; else the only file in it with such an ending.
pub(super) fn rows_file(data: &Path, names: &[&str]) -> Result<PathBuf> {
    let mut candidates = [data.to_owned()].into_iter().chain(names.iter().map(|name| data.join(name)));
    let is_alike = |path: &PathBuf| names.iter().any(|name| Path::new(name).extension() == path.extension());
    let only_file = || data.read_dir().ok()?.flatten().map(|entry| entry.path()).filter(is_alike).exactly_one().ok();
    candidates.find(|path| path.is_file()).or_else(only_file).with_context(|| {
        format!("{} has no {}; give the file itself as --data", data.display(), names.iter().format(" or "))
    })
}

/// The folders that pictures are looked for in.
pub(super) struct PictureRoots(Vec<PathBuf>);

impl PictureRoots {
    /// `--images` if it is given, and else `usual`, which are relative to the folder of the file of rows.
    pub fn new(source: &Source, rows_file: &Path, usual: &[&str]) -> Self {
        let beside_rows = || usual.iter().map(|folder| rows_file.with_file_name("").join(folder)).collect();
        Self(source.images.clone().map_or_else(beside_rows, |images| vec![images]))
    }

    /// Looks in each root and in its `subfolders`. The name may lack its ending.
    pub fn find(&self, subfolders: &[&str], name: &str) -> Result<Picture> {
        let stays_inside = |part| matches!(part, Component::Normal(_) | Component::CurDir);
        ensure!(
            !name.is_empty() && Path::new(name).components().all(stays_inside),
            "the picture's name {name:?} is not a path inside the folder of pictures"
        );
        let folders = iproduct!(&self.0, [""].iter().chain(subfolders)).map(|(root, below)| root.join(below));
        let mut paths =
            iproduct!(folders.clone(), PICTURE_ENDINGS).map(|(folder, ending)| folder.join(format!("{name}{ending}")));
        let path = paths.find(|path| path.is_file()).with_context(|| {
            let tried = folders.filter(|folder| folder.is_dir()).map(|folder| folder.components().collect::<PathBuf>());
            let tried = tried.map(|folder| folder.display().to_string()).join(" or ");
            format!("there is no picture {name:?} in {tried}; --images names the folder of pictures")
        })?;
        checked_picture(path)
    }
}

/// A download without Git LFS has every file, and only a few lines of text in each.
pub(super) fn checked_picture(path: PathBuf) -> Result<Picture> {
    // Opening a pipe could block for good.
    ensure!(path.is_file(), "there is no picture {}", path.display());
    let mut start = Vec::new();
    File::open(&path)
        .and_then(|file| file.take(SIGNATURE_BYTES).read_to_end(&mut start))
        .with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(picture::has_signature(&start), "{} is not a PNG, JPEG or WebP picture", path.display());
    Ok(Picture::File(path))
}

/// Takes a data URL or bare base64, which may be wrapped into lines.
pub(super) fn inline_picture(image: &str) -> Result<Picture> {
    let payload = image.split_once(";base64,").map_or(image, |(_, payload)| payload);
    let digits: String = payload.split_ascii_whitespace().collect();
    let bytes = STANDARD_NO_PAD.decode(digits.trim_end_matches('=')).context("the image is not base64")?;
    ensure!(picture::has_signature(&bytes), "the image is not a PNG, JPEG or WebP picture");
    Ok(Picture::Bytes(bytes))
}
