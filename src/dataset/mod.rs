//! Expert episodes for training, as files or as a stream. `docs/training.md` has the format.

mod episode;

use std::collections::HashSet;
use std::fs::{self, File, TryLockError};
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use image::RgbImage;
use image::codecs::png::{CompressionType, FilterType, PngEncoder};
use itertools::iproduct;
use rayon::prelude::*;

use self::episode::{Episode, TrainingExample};
pub use self::episode::{Sample, Style};
use crate::digest::Digest;
use crate::tasks::{self, Dice, Family, Level, Size, Split, Task};

const ROWS_FILE: &str = "hops.jsonl";
/// The rows until they are whole. It marks a folder as that of a run which has not finished.
const UNFINISHED_FILE: &str = "hops.jsonl.incomplete";
const PICTURES_FOLDER: &str = "pictures";
/// Episodes that each thread makes between two writes, if one row is kept of each or all, which may be 100 MB.
const SAMPLES_PER_THREAD: usize = 32;
const EPISODES_PER_THREAD: usize = 2;

#[derive(Clone, Debug, clap::Args)]
pub struct Options {
    /// A folder or a file of levels, to take in place of generated ones
    #[arg(conflicts_with_all = ["task", "size", "count", "varied", "unsolvable", "split", "exclude"])]
    pub levels: Option<PathBuf>,
    /// Each level has one of these tasks; repeat a task to make it likelier
    #[arg(long, ignore_case = true, value_delimiter = ',', default_value = "maze,lake,room")]
    pub task: Vec<Task>,
    /// And one of these sizes, such as 8 or 2x20, if the task fits in it
    #[arg(long, value_delimiter = ',', default_value = "8")]
    pub size: Vec<Size>,
    /// How many levels to generate
    #[arg(long, default_value_t = 1000, value_parser = clap::value_parser!(u64).range(1..))]
    pub count: u64,
    /// Also mazes with branches and loops, and lakes with few or many holes
    #[arg(long)]
    pub varied: bool,
    /// The share of mazes and lakes that have no solution
    #[arg(long, value_name = "SHARE", default_value_t = 0.0)]
    pub unsolvable: f64,
    /// No level is in both
    #[arg(long, ignore_case = true, default_value = "train")]
    pub split: Split,
    /// Leave out the levels in this folder or file, such as a benchmark's
    #[arg(long, value_name = "PATH")]
    pub exclude: Vec<PathBuf>,
    /// How the expert thinks
    #[arg(long, ignore_case = true, default_value = "hops")]
    pub style: Style,
    /// Write only one random hop of each episode, for training this part
    #[arg(long, ignore_case = true, value_name = "PART")]
    pub sample: Option<Sample>,
    /// Decides the levels and the samples
    #[arg(long, default_value_t = 0)]
    pub seed: u64,
}

enum Source {
    Given(Vec<Level>),
    Generated { families: Vec<Family>, excluded: HashSet<Digest> },
}

pub struct Dataset {
    options: Options,
    source: Source,
}

impl Dataset {
    pub fn new(options: Options) -> Result<Self> {
        let source = match &options.levels {
            Some(path) => Source::Given(read_levels(path)?),
            None => {
                let excluded = options.exclude.iter().map(|path| read_levels(path)).collect::<Result<Vec<_>>>()?;
                let excluded = excluded.iter().flatten().map(Level::digest).collect();
                Source::Generated { families: families(&options)?, excluded }
            }
        };
        Ok(Self { options, source })
    }

    pub fn episodes(&self) -> u64 {
        match &self.source {
            Source::Given(levels) => levels.len() as u64,
            Source::Generated { .. } => self.options.count,
        }
    }

    /// Pictures travel inside the rows. `progress` hears how many episodes are done.
    pub fn stream(&self, out: impl Write, progress: impl Fn(u64)) -> Result<()> {
        let inline = |_, _, png: Vec<u8>| Ok(format!("data:image/png;base64,{}", BASE64_STANDARD.encode(png)));
        self.write(out, inline, progress)
    }

    /// The file of rows appears last, so a folder that has one is whole. What a run that stopped has left is replaced.
    pub fn save(&self, folder: &Path, progress: impl Fn(u64)) -> Result<()> {
        let save = || -> Result<()> {
            let rows = claim(folder)?;
            let to_file = |episode: u64, hop: usize, png| {
                let name = format!("{PICTURES_FOLDER}/{episode}-{hop}.png");
                fs::write(folder.join(&name), png)?;
                Ok(name)
            };
            self.write(&rows, to_file, progress)?;
            rows.sync_all()?;
            Ok(fs::rename(folder.join(UNFINISHED_FILE), folder.join(ROWS_FILE))?)
        };
        save().with_context(|| format!("cannot write a data set to {}", folder.display()))
    }

    fn write(
        &self,
        out: impl Write,
        keep: impl Fn(u64, usize, Vec<u8>) -> Result<String> + Sync,
        progress: impl Fn(u64),
    ) -> Result<()> {
        let per_thread = if self.options.sample.is_some() { SAMPLES_PER_THREAD } else { EPISODES_PER_THREAD };
        let (mut out, at_once) = (BufWriter::new(out), per_thread * rayon::current_num_threads());
        for start in (0..self.episodes()).step_by(at_once) {
            let end = self.episodes().min(start.saturating_add(at_once as u64));
            let lines = |number| self.lines(number, |hop, picture| keep(number, hop, self.png(picture)?));
            for lines in (start..end).into_par_iter().map(lines).collect::<Result<Vec<_>>>()? {
                out.write_all(&lines)?;
            }
            progress(end);
        }
        Ok(out.flush()?)
    }

    /// Samples feed a trainer as they come. Whole episodes are kept, and take a fifth of the room this way.
    fn png(&self, picture: &RgbImage) -> Result<Vec<u8>> {
        let (compression, filter) = match self.options.sample {
            Some(_) => (CompressionType::Fast, FilterType::Up),
            None => (CompressionType::Level(1), FilterType::NoFilter),
        };
        let mut bytes = Vec::new();
        picture.write_with_encoder(PngEncoder::new_with_quality(&mut bytes, compression, filter))?;
        Ok(bytes)
    }

    fn lines(&self, number: u64, store: impl Fn(usize, &RgbImage) -> Result<String>) -> Result<Vec<u8>> {
        let Options { seed, split, style, sample, .. } = self.options;
        // No generator has this key, whose last two parts are otherwise a task and a size.
        let mut dice = Dice::new([seed, number, u64::MAX, 0]);
        let level = &match &self.source {
            Source::Given(levels) => levels[number as usize].clone(),
            Source::Generated { families, excluded } => dice
                .pick(families)
                .generate(seed, number, |level| level.split() == split && !excluded.contains(&level.digest()))?,
        };
        let (episode, mut lines) = (Episode { number, level, style }, Vec::new());
        let mut add = |row: &TrainingExample| {
            serde_json::to_writer(&mut lines, row)?;
            Ok(writeln!(lines)?)
        };
        match sample.filter(|_| style != Style::Whole) {
            Some(sample) => add(&episode.sample(sample, &mut dice, store)?)?,
            None => episode.rows(store, add)?,
        }
        Ok(lines)
    }
}

/// Returns the empty, locked file for the rows, beside an empty folder for the pictures.
fn claim(folder: &Path) -> Result<File> {
    let (unfinished, pictures) = (folder.join(UNFINISHED_FILE), folder.join(PICTURES_FOLDER));
    fs::create_dir_all(folder)?;
    let is_leftover = |path: PathBuf| unfinished.exists() && (path == unfinished || path == pictures);
    ensure!(folder.read_dir()?.all(|file| file.is_ok_and(|file| is_leftover(file.path()))), "it is not empty");
    let rows = File::options().append(true).create(true).open(&unfinished)?;
    ensure!(!matches!(rows.try_lock(), Err(TryLockError::WouldBlock)), "another run is writing to it");
    rows.set_len(0)?;
    if pictures.exists() {
        fs::remove_dir_all(&pictures)?;
    }
    fs::create_dir(pictures)?;
    Ok(rows)
}

/// A level that went unread would be missing from the data, or not be excluded from it.
fn read_levels(path: &Path) -> Result<Vec<Level>> {
    let tasks::Folder { levels, unread, .. } = tasks::read_some(path, tasks::Ends::default())?;
    if let Some(first) = unread.first() {
        let (path, count) = (path.display(), unread.len());
        bail!("{path} has files that are not read as levels ({count}), such as {first}: name only those that are");
    }
    Ok(levels.into_iter().map(|(_, level)| level).collect())
}

/// Every pair of a task and a size that fits. A size that fits no task is an error.
fn families(options: &Options) -> Result<Vec<Family>> {
    let &Options { varied, unsolvable, .. } = options;
    let all = iproduct!(&options.task, &options.size).map(|(&task, &size)| Family { task, size, varied, unsolvable });
    let (fitting, others): (Vec<_>, Vec<_>) = all.partition(|family| family.check().is_ok());
    let is_unused = |size| fitting.iter().all(|family| family.size != size);
    others.iter().filter(|family| is_unused(family.size)).try_for_each(Family::check)?;
    Ok(fitting)
}
