//! Levels from files and folders.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use image::RgbImage;
use walkdir::WalkDir;

use super::{Ends, Level, NoLevel, Reading, text};
use crate::picture;
use crate::signature::refuse_unreadable;

/// The largest file of levels, text or picture.
pub const MAX_FILE_BYTES: usize = 32 << 20;

/// Files with these stems may quote a level without being one.
const DOCUMENTS: [&str; 4] = ["readme", "license", "licence", "source"];
/// DiffThinker keeps its reference plans beside its levels.
const PLANS: [&str; 2] = ["path.json", "metadata.json"];
/// Where data sets keep the text of a picture's level, from the picture's folder.
const TEXT_FOLDERS: [&str; 3] = [".", "table", "../table"];
/// Ends the stem of a picture that shows another's route.
const SOLUTION: &str = "_solution";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Folder {
    /// Each level with its path inside the folder, and its line if the file holds several: `lakes.jsonl:12`.
    pub levels: Vec<(String, Level)>,
    /// The file of each level that came as a picture, by the level's name.
    pub pictures: HashMap<String, PathBuf>,
    /// Files that look like no level at all, pictures of solutions, and hidden files and folders.
    pub skipped: Vec<String>,
    /// Those of them that are neither hidden nor a README or its like, and so may hold levels in a form that is not read.
    pub unread: Vec<String>,
}

/// The levels of a text file in any format, or the level in a picture.
pub fn read_file(path: &Path) -> Result<Vec<Level>> {
    let Loaded { levels, .. } = load(path, Ends::default()).map_err(|refusal| refusal.error)?;
    Ok(levels.into_iter().map(|(_, level)| level).collect())
}

/// A file's levels if it is text, and its pixels if it is a picture.
pub enum Content {
    Levels(Vec<Level>),
    Picture(RgbImage),
}

/// Opens the file only once, so that it may be a pipe.
pub fn read_content(path: &Path) -> Result<Content> {
    let read = || {
        let bytes = read_bytes(path)?;
        check_size(&bytes)?;
        if picture::has_signature(&bytes) {
            return picture::decode(&bytes).map(Content::Picture);
        }
        refuse_unreadable(&bytes)?;
        Level::parse_all(&encoding_rs::UTF_8.decode(&bytes).0).map(Content::Levels)
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

/// Stops just past the limit.
fn read_bytes(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

fn check_size(bytes: &[u8]) -> Result<()> {
    ensure!(bytes.len() <= MAX_FILE_BYTES, "the file is past the limit of {} MiB", MAX_FILE_BYTES >> 20);
    Ok(())
}

/// Every level below a folder, sorted by path, or those of one file.
/// A broken level is an error: leaving it out would inflate a success rate.
pub fn read_folder(path: &Path) -> Result<Folder> {
    read_folder_with(path, Ends::default())
}

fn read_folder_with(path: &Path, ends: Ends) -> Result<Folder> {
    let (mut folder, mut files) = (Folder::default(), Vec::new());
    if !path.is_dir() {
        let loaded = load(path, ends).map_err(|refusal| refusal.error)?;
        folder.add(&path.file_name().unwrap_or_default().to_string_lossy(), loaded);
        return Ok(folder);
    }
    let mut entries = WalkDir::new(path).min_depth(1).follow_links(true).sort_by_file_name().into_iter();
    while let Some(entry) = entries.next() {
        let entry = match entry {
            Ok(entry) => entry,
            Err(error) => match error.path() {
                // Editors keep their locks as hidden links to nothing.
                Some(link) if is_hidden(link) && link.is_symlink() => {
                    folder.skipped.push(name_inside(path, link));
                    continue;
                }
                _ => bail!("cannot read {}: {error}", path.display()),
            },
        };
        let name = name_inside(path, entry.path());
        if entry.file_type().is_dir() {
            if is_hidden(entry.path()) {
                entries.skip_current_dir();
                folder.skipped.push(name);
            }
        } else if is_hidden(entry.path())
            || is_document(entry.path())
            || is_solution(entry.path())
            || !entry.file_type().is_file()
        {
            folder.skipped.push(name);
        } else {
            match load(entry.path(), ends) {
                Ok(loaded) => files.push((name, loaded)),
                Err(refusal) if refusal.is_foreign => {
                    folder.unread.push(name.clone());
                    folder.skipped.push(name);
                }
                Err(refusal) => return Err(refusal.error),
            }
        }
    }
    // A picture stands for its text, so that their level counts once.
    let texts: HashSet<_> = files.iter().filter_map(|(_, loaded)| loaded.text.as_ref()?.canonicalize().ok()).collect();
    files.retain(|(name, _)| !path.join(name).canonicalize().is_ok_and(|file| texts.contains(&file)));
    files.into_iter().for_each(|(name, loaded)| folder.add(&name, loaded));
    Ok(folder)
}

/// Like [`read_folder`], where finding no level is an error. `ends` apply to every picture.
pub fn read_some(path: &Path, ends: Ends) -> Result<Folder> {
    let folder = read_folder_with(path, ends)?;
    ensure!(!folder.levels.is_empty(), "there are no levels in {}", path.display());
    Ok(folder)
}

impl Folder {
    fn add(&mut self, file: &str, Loaded { levels, picture, .. }: Loaded) {
        self.pictures.extend(picture.map(|picture| (file.to_owned(), picture)));
        let is_alone = levels.len() == 1;
        let name = |line| if is_alone { file.to_owned() } else { format!("{file}:{line}") };
        self.levels.extend(levels.into_iter().map(|(line, level)| (name(line), level)));
    }
}

fn name_inside(folder: &Path, path: &Path) -> String {
    let parts: Vec<_> = path.strip_prefix(folder).unwrap_or(path).iter().map(|part| part.to_string_lossy()).collect();
    parts.join("/")
}

fn is_hidden(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
}

fn is_document(path: &Path) -> bool {
    PLANS.iter().any(|name| path.ends_with(name))
        || path.file_stem().is_some_and(|stem| DOCUMENTS.iter().any(|document| stem.eq_ignore_ascii_case(document)))
}

fn is_solution(path: &Path) -> bool {
    let stem = path.file_stem().and_then(|stem| stem.to_str()?.strip_suffix(SOLUTION));
    let unsolved =
        stem.map(|stem| path.with_file_name(stem).with_added_extension(path.extension().unwrap_or_default()));
    image::ImageFormat::from_path(path).is_ok() && unsolved.is_some_and(|unsolved| unsolved.is_file())
}

/// The file with the one level that a data set keeps for a picture, and that level.
fn text_beside(picture: &Path) -> Option<(PathBuf, Level)> {
    let name = Path::new(picture.file_name()?).with_extension("txt");
    let files = TEXT_FOLDERS.iter().map(|folder| picture.with_file_name(folder).join(&name));
    files.filter(|file| file.is_file()).find_map(|file| match read_content(&file).ok()? {
        Content::Levels(levels) => <[Level; 1]>::try_from(levels).ok().map(|[level]| (file, level)),
        Content::Picture(_) => None,
    })
}

struct Loaded {
    /// Each with its first line.
    levels: Vec<(usize, Level)>,
    /// The file itself if it is a picture, and the file that gave that picture's level.
    picture: Option<PathBuf>,
    text: Option<PathBuf>,
}

struct Refusal {
    error: anyhow::Error,
    /// The file was read, and looks like no level at all.
    is_foreign: bool,
}

fn load(path: &Path, ends: Ends) -> Result<Loaded, Refusal> {
    let refuse = |error: anyhow::Error, is_foreign| Refusal {
        error: error.context(format!("cannot read {}", path.display())),
        is_foreign,
    };
    let bytes = read_bytes(path).map_err(|error| refuse(error, false))?;
    if picture::has_signature(&bytes) {
        let picture =
            check_size(&bytes).and_then(|()| picture::decode(&bytes)).map_err(|error| refuse(error, false))?;
        let (text, level) = text_beside(path).unzip();
        let level = level.map_or_else(|| Reading::of(&picture, ends).map(|reading| reading.level), Ok);
        let is_foreign = level.as_ref().is_err_and(|error| error.is::<NoLevel>());
        let levels = vec![(1, level.map_err(|error| refuse(error, is_foreign))?)];
        return Ok(Loaded { levels, picture: Some(path.into()), text });
    }
    refuse_unreadable(&bytes).map_err(|error| refuse(error, true))?;
    let (text, _, _) = encoding_rs::UTF_8.decode(&bytes);
    let parsed = check_size(&bytes).and_then(|()| text::parse(&text));
    let levels = parsed.map_err(|error| refuse(error, !text::resembles_level(&text)))?.levels;
    Ok(Loaded { levels, picture: None, text: None })
}
