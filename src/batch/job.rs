//! One run of a batch, from its files to its last line.

use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::files::Folders;
use super::fingerprint::Fingerprint;
use super::input::{self, Pending, is_standard_stream};
use super::pipeline::Pipeline;
use super::prepare::Preparer;
use super::progress::Progress;
use super::results::Results;
use super::row::Row;
use super::{Resume, Shard, Tally, Tell};
use crate::backend::DeviceId;
use crate::engine::{Limits, MemoryPlan, Model, Platform, Sampling, Service};
use crate::openai::Deployment;
use crate::solver::{Overrides, ReplyOverrides, prepare_folder};

#[derive(Clone, Debug, clap::Args)]
pub struct Options {
    /// One JSON object a line; - is standard input
    #[arg(short, long, value_name = "FILE")]
    pub input: PathBuf,
    /// Where results are appended and resumed from; - is standard output, which does not resume
    #[arg(short, long, value_name = "FILE")]
    pub output: PathBuf,
    /// Where relative paths of pictures start [default: the input's folder]
    #[arg(long, value_name = "DIR")]
    pub pictures: Option<PathBuf>,
    /// The folder for the pictures of edits and episodes
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    /// Run at most this many rows
    #[arg(long, value_name = "ROWS")]
    pub limit: Option<usize>,
    /// A row whose own passes take longer becomes an error row
    #[arg(long, value_name = "SECONDS", default_value = "3600", value_parser = seconds)]
    pub row_timeout: Duration,
    #[command(flatten)]
    pub resume: Resume,
    #[command(flatten)]
    pub shard: Shard,
    #[command(flatten)]
    pub overrides: Overrides,
    #[command(flatten)]
    pub reply: ReplyOverrides,
}

impl Options {
    /// Whether the output has lines already.
    pub fn resumes(&self) -> bool {
        !is_standard_stream(&self.output) && self.output.metadata().is_ok_and(|metadata| metadata.len() > 0)
    }
}

fn seconds(text: &str) -> Result<Duration> {
    let seconds = text.parse()?;
    ensure!(seconds > 0.0, "it must be above 0");
    Ok(Duration::try_from_secs_f64(seconds)?)
}

pub struct Batch {
    pub options: Options,
    pub model: Model,
    /// For OpenAI's responses.
    pub model_name: String,
    pub devices: Vec<DeviceId>,
    pub limits: Limits,
    pub tell: Tell,
}

impl Batch {
    /// `catch_signals` is called once the model is loaded; until then there is nothing to drain. A stop is an error.
    pub fn run(&self, catch_signals: impl FnOnce() -> Result<Arc<AtomicBool>>) -> Result<Tally> {
        let Options { input, output, out, limit, row_timeout, resume, .. } = &self.options;
        let (mut pending, mut results, mut tally) = (self.survey()?, None, Tally::default());
        if let Some(pending) = &mut pending {
            let fingerprint = self.fingerprint()?;
            let audit = results.insert(Results::lock(output, input)?).resume(
                &fingerprint,
                pending,
                &self.folders().pictures,
                *resume,
            )?;
            tally = Tally { results: audit.results, errors: audit.errors, left: pending.len() as u64 };
            if audit.whole_bytes > 0 {
                (self.tell)(&format!("resuming: {tally}; lines deleted: {}", audit.dropped.len()));
            }
        }
        let planned = pending.as_ref().map(|pending| pending.len().min(limit.unwrap_or(usize::MAX)) as u64);
        if planned == Some(0) {
            return Ok(tally);
        }
        out.as_deref().map(prepare_folder).transpose()?;
        let rows = self.rows(pending)?;
        let service = Service::start(&self.devices, &self.model, self.limits)?;
        let stop = catch_signals()?;
        let pipeline = Pipeline {
            service: &service,
            preparer: self.preparer(service.sampling(), service.platform())?,
            timeout: *row_timeout,
            stop: &stop,
        };
        let mut progress = Progress::new(tally, planned, self.tell)?;
        let ending = pipeline.run(rows, |answer| {
            progress.count(&answer);
            let line = answer.into_line()?;
            match &mut results {
                Some(results) => results.append(&line),
                None => print(&line),
            }
        });
        let synced = results.as_mut().map_or(Ok(()), Results::sync);
        let (is_whole, tally) = (ending?, progress.tally);
        synced?;
        ensure!(is_whole || (planned.is_some() && tally.left == 0), "stopped by a signal: {tally}");
        ensure!(planned.is_none() || limit.is_some() || tally.left == 0, "the input changed during the run: {tally}");
        Ok(tally)
    }

    /// Checks the options, and gives the hashes of the shard's rows if the output is a file.
    pub(super) fn survey(&self) -> Result<Option<Pending>> {
        let Options { input, output, shard, overrides, .. } = &self.options;
        shard.check().and(self.options.reply.check())?;
        overrides.apply(self.model.manifest.settings())?;
        if is_standard_stream(output) {
            return Ok(None);
        }
        ensure!(!is_standard_stream(input), "standard input cannot be resumed: give `-o -` too, or read a file");
        input::survey(input, *shard, &self.folders()).map(Some)
    }

    pub(super) fn fingerprint(&self) -> Result<Fingerprint> {
        // Taking the model's identity downloads it.
        if self.model.needs_download()? {
            for device in &self.devices {
                MemoryPlan::from_configs(&device.open()?, &self.model, self.limits)?;
            }
        }
        let Options { overrides, reply, shard, .. } = &self.options;
        Fingerprint::new(&self.model, (overrides, reply), self.limits.max_model_len, *shard)
    }

    pub(super) fn rows(&self, pending: Option<Pending>) -> Result<impl Iterator<Item = Result<Row>> + use<>> {
        let is_done = move |row: &Row| pending.as_ref().is_some_and(|pending| !pending.contains_key(&row.label.hash));
        let rows = input::rows(&self.options.input, self.options.shard)?;
        Ok(rows.filter(move |row| !row.as_ref().is_ok_and(&is_done)).take(self.options.limit.unwrap_or(usize::MAX)))
    }

    pub(super) fn folders(&self) -> Folders {
        Folders::new(&self.options.input, self.options.pictures.as_deref(), self.options.out.as_deref())
    }

    pub(super) fn preparer(&self, sampling: Sampling, platform: Platform) -> Result<Preparer> {
        let (Options { input, out, overrides, .. }, folders) = (&self.options, self.folders());
        let deployment = Arc::new(Deployment {
            reply: self.options.reply.clone(),
            pictures: Some(folders.pictures.clone()),
            ..Deployment::new(&self.model_name, self.model.clone(), overrides.clone(), sampling, platform)
        });
        let looks_ahead = out.is_some() && !is_standard_stream(input) && input.is_file();
        let all_pictures = looks_ahead.then(|| folders.locate_pictures(input::parse(input)?)).transpose()?;
        Ok(Preparer { deployment, folders, all_pictures })
    }
}

/// Standard output is flushed at each line end.
pub(super) fn print(line: &str) -> Result<()> {
    io::stdout().write_all(line.as_bytes()).context("cannot write to standard output")
}
