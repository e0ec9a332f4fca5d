//! The question-answering benchmarks, read as they are downloaded, and a user's own questions.

mod ask;
mod custom;
mod embspatial;
mod files;
mod question;
mod rows;
mod score;
mod vsr;
mod vstar;
mod winoground;

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde::Serialize;

pub use ask::{Results, question_settings};
pub use question::{Picture, Question};
pub use score::{Answer, Score, Scores};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Benchmark {
    /// Visual Spatial Reasoning: is a caption true?
    Vsr,
    /// V*Bench: small details in large pictures
    Vstar,
    /// EmbSpatial-Bench: relations in rooms
    Embspatial,
    /// Winoground: which of two captions fits each of two pictures?
    Winoground,
    /// Your own rows, each with an `image`, a `prompt` and an `answer`
    Custom,
}

/// The flags of the commands that take levels as well.
const LEVEL_FLAGS: [&str; 5] = ["levels", "task", "size", "count", "prompt"];

/// The flags that name a benchmark.
#[derive(Clone, Debug, clap::Args)]
pub struct BenchmarkFlags {
    /// Read --data as this benchmark [default: custom]
    #[arg(long, ignore_case = true, requires = "data", conflicts_with_all = LEVEL_FLAGS)]
    benchmark: Option<Benchmark>,
    /// A file of questions, or a benchmark's folder as it was downloaded
    #[arg(long, value_name = "PATH", conflicts_with_all = LEVEL_FLAGS)]
    data: Option<PathBuf>,
    /// The benchmark's pictures if they lie elsewhere, such as the folder with COCO's train2017 and val2017
    #[arg(long, value_name = "DIR", requires = "data", conflicts_with_all = LEVEL_FLAGS)]
    images: Option<PathBuf>,
    /// Take only this many of the benchmark's rows, from the first
    #[arg(long, requires = "data", conflicts_with_all = LEVEL_FLAGS)]
    limit: Option<NonZeroUsize>,
}

impl BenchmarkFlags {
    pub fn source(&self, seed: u64) -> Option<Source> {
        let (images, limit) = (self.images.clone(), self.limit.map(NonZeroUsize::get));
        let benchmark = self.benchmark.unwrap_or(Benchmark::Custom);
        Some(Source { benchmark, data: self.data.clone()?, images, limit, seed })
    }
}

/// Where a benchmark lies, and how to put its questions.
#[derive(Clone, Debug)]
pub struct Source {
    pub benchmark: Benchmark,
    /// The download's folder, or its file of rows.
    pub data: PathBuf,
    /// Where the pictures are, if not with the rows.
    pub images: Option<PathBuf>,
    /// How many rows to take, from the first. A Winoground row is two questions.
    pub limit: Option<usize>,
    /// Decides the order of options that the files do not shuffle.
    pub seed: u64,
}

/// Takes questions one at a time, so that no file has to fit in memory. Its error stops the reading.
type Sink<'a> = &'a mut dyn FnMut(Question) -> Result<()>;

impl Source {
    pub fn for_each(&self, mut sink: impl FnMut(Question) -> Result<()>) -> Result<()> {
        let read = match self.benchmark {
            Benchmark::Vsr => vsr::read,
            Benchmark::Vstar => vstar::read,
            Benchmark::Embspatial => embspatial::read,
            Benchmark::Winoground => winoground::read,
            Benchmark::Custom => custom::read,
        };
        files::check_exists(&self.data)?;
        self.images.iter().try_for_each(|images| files::check_exists(images))?;
        read(self, &mut sink)
    }

    /// Reads every row and finds every picture. Returns the number of questions.
    pub fn check(&self) -> Result<usize> {
        let mut count = 0;
        self.for_each(|_| {
            count += 1;
            Ok(())
        })?;
        ensure!(count > 0, "there are no questions in {}", self.data.display());
        Ok(count)
    }

    fn row_limit(&self) -> usize {
        self.limit.unwrap_or(usize::MAX)
    }
}
