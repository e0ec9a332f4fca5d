//! Brings one file into the cache. It gets its real name only once its hash is right.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::path::Path;
use std::sync::LazyLock;

use anyhow::{Context, Result, bail, ensure};
use indicatif::{HumanBytes, MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};

use super::client::Client;
use super::id::hexadecimal;
use super::listing::ListedFile;
use super::retry::{backoff, pause};
use crate::staging;

const BUFFER_BYTES: usize = 1 << 20;
const ANNOUNCED_BYTES: u64 = 100 << 20;
const BAR: &str = "{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}";

/// Draws on stderr, if that is a terminal.
static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

pub struct Download<'a> {
    pub client: &'a Client,
    pub commit: &'a str,
    pub path: &'a Path,
    pub listed: &'a ListedFile,
}

impl Download<'_> {
    /// Carries on from whatever is in `draft_path`, which no other process may write to.
    pub fn save_as(&self, draft_path: &Path, blob: &Path) -> Result<()> {
        let mut draft = File::options().read(true).write(true).create(true).truncate(false).open(draft_path)?;
        let bar = ProgressBar::new(self.listed.size).with_style(ProgressStyle::with_template(BAR)?);
        let bar = BARS.add(bar.with_message(self.path.display().to_string()).with_finish(ProgressFinish::AndClear));
        // A log would otherwise fall silent for many minutes.
        if bar.is_hidden() && self.listed.size >= ANNOUNCED_BYTES {
            eprintln!("downloading {} ({})", self.path.display(), HumanBytes(self.listed.size));
        }
        // What an earlier run left may be damaged, so a wrong hash earns one more try from the start.
        for _ in 0..2 {
            self.complete(&mut draft, &bar)?;
            if self.has_listed_hash(&mut draft)? {
                draft.sync_all()?;
                return Ok(fs::rename(draft_path, blob)?);
            }
            draft.set_len(0)?;
        }
        bail!("its content does not have the hash that the hub lists")
    }

    /// Gives up only after several transfers in a row that get no further.
    fn complete(&self, draft: &mut File, bar: &ProgressBar) -> Result<()> {
        let waits = || backoff(self.client.settings.retry_delay);
        let (mut held, mut waits_left) = (draft.metadata()?.len(), waits());
        while held < self.listed.size {
            let (start, body) = self.client.file(self.commit, self.path, held)?;
            let received = self.receive(draft, start, body, bar);
            let before = std::mem::replace(&mut held, draft.metadata()?.len());
            match received {
                Err(error) if staging::is_out_of_space(&error) => return Err(error),
                Err(error) if held == before => {
                    let cause = format!("{}: {error:#}", self.path.display());
                    pause(waits_left.next().ok_or(error)?, &cause);
                }
                _ => waits_left = waits(),
            }
        }
        Ok(())
    }

    fn receive(&self, draft: &mut File, start: u64, body: impl Read, bar: &ProgressBar) -> Result<()> {
        draft.seek(SeekFrom::Start(start))?;
        bar.set_position(start);
        bar.reset_eta();
        let expected = self.listed.size - start;
        let mut body = BufReader::with_capacity(BUFFER_BYTES, bar.wrap_read(body.take(expected)));
        let received = io::copy(&mut body, draft).context("the transfer broke off")?;
        ensure!(received == expected, "the transfer broke off after {} bytes", start + received);
        Ok(())
    }

    fn has_listed_hash(&self, draft: &mut File) -> Result<bool> {
        draft.rewind()?;
        let (mut digest, mut reader) = (self.listed.digest(), BufReader::with_capacity(BUFFER_BYTES, &*draft));
        while let chunk @ [_, ..] = reader.fill_buf()? {
            digest.update(chunk);
            let length = chunk.len();
            reader.consume(length);
        }
        Ok(hexadecimal(digest.finish()) == self.listed.hash())
    }
}
