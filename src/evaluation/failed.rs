//! The levels that a model got wrong, as files: `eval --out`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::engine::EpisodeOutput;
use crate::solver::{prepare_folder, write_film_strip};
use crate::staging;
use crate::tasks::Level;

const LEVELS: &str = "levels";
const FILM_STRIPS: &str = "film-strips";
/// Of a level's name, whose end tells most. File names are limited.
const NAME_CHARACTERS: usize = 80;

/// The levels lie apart from the film strips, so that `eval` can run their folder again.
pub struct FailedLevels(PathBuf);

impl FailedLevels {
    pub fn new(folder: &Path) -> Result<Self> {
        for part in [LEVELS, FILM_STRIPS].map(|name| folder.join(name)) {
            let is_empty = !part.read_dir().is_ok_and(|mut files| files.next().is_some());
            ensure!(is_empty, "{} holds an earlier run's files: remove it, or write elsewhere", part.display());
            prepare_folder(&part)?;
        }
        Ok(Self(folder.into()))
    }

    /// `number` is the level's place in the run, which keeps like names apart.
    pub(super) fn keep(&self, number: usize, name: &str, level: &Level, outcome: Option<&EpisodeOutput>) -> Result<()> {
        let plain = name.replace(|character: char| !character.is_ascii_alphanumeric(), "_");
        let stem = format!("{number:04}-{}", &plain[plain.len().saturating_sub(NAME_CHARACTERS)..]);
        let path = self.0.join(LEVELS).join(format!("{stem}.txt"));
        staging::write(&path, level.to_string().as_bytes())
            .with_context(|| format!("cannot write {}", path.display()))?;
        outcome.map_or(Ok(()), |outcome| write_film_strip(self.0.join(FILM_STRIPS).join(stem + ".png"), outcome))
    }
}
