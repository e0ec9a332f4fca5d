//! The results file: locked, repaired, and then only appended to.

use std::fs::{File, TryLockError};
use std::io::{BufWriter, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use same_file::{Handle, is_same_file};

use super::audit::Audit;
use super::fingerprint::Fingerprint;
use super::input::Pending;
use crate::staging;

/// Rows that a power cut takes are only run again, so syncing each one would buy little.
const SYNC_INTERVAL: Duration = Duration::from_secs(5);

/// Which of the lines that are there already may go.
#[derive(Clone, Copy, Debug, Default, clap::Args)]
#[command(next_help_heading = "Resuming")]
pub struct Resume {
    /// Run the rows again that ended in an error
    #[arg(long)]
    pub retry_errors: bool,
    /// Delete the results of rows that have changed or left the input, instead of refusing to go on
    #[arg(long)]
    pub discard_stale: bool,
}

impl Resume {
    /// Changes nothing in the file.
    pub(super) fn audit(
        self,
        (file, path): (&File, &Path),
        fingerprint: &Fingerprint,
        pending: &mut Pending,
        pictures: &Path,
    ) -> Result<Audit> {
        if file.metadata()?.len() > 0 {
            fingerprint.check(path)?;
        }
        let audit = Audit::new(file, pending, pictures, self.retry_errors)
            .with_context(|| format!("cannot read {}", path.display()))?;
        if let Some(first) = audit.first_stale.as_ref().filter(|_| !self.discard_stale) {
            bail!(
                "{} does not match the input: {first} (stale lines: {}); `specflow batch --discard-stale` deletes them",
                path.display(),
                audit.stale
            );
        }
        Ok(audit)
    }
}

pub struct Results {
    file: File,
    path: PathBuf,
    synced: Instant,
}

impl Results {
    /// Makes the file if it is new. No other job can have it until this is dropped.
    pub fn lock(path: &Path, input: &Path) -> Result<Self> {
        check_output(path, input)?;
        let open = File::options().read(true).write(true).create(true).truncate(false).open(path);
        let file = open.with_context(|| cannot_write(path))?;
        check_lock(file.try_lock(), path)?;
        // Another job may have replaced the file between our opening and our locking it.
        ensure!(Handle::from_file(file.try_clone()?)? == Handle::from_path(path)?, in_use(path));
        Ok(Self { file, path: path.into(), synced: Instant::now() })
    }

    pub fn is_empty(&self) -> Result<bool> {
        Ok(self.file.metadata()?.len() == 0)
    }

    /// Leaves in `pending` the rows that still need a line, and in the file one line for each of the others.
    pub fn resume(
        &mut self,
        fingerprint: &Fingerprint,
        pending: &mut Pending,
        pictures: &Path,
        resume: Resume,
    ) -> Result<Audit> {
        let audit = resume.audit((&self.file, &self.path), fingerprint, pending, pictures)?;
        if self.is_empty()? || !fingerprint.has_version_of(&self.path)? {
            fingerprint.write(&self.path)?;
        }
        if audit.dropped.is_empty() {
            let cut = self.file.set_len(audit.whole_bytes).and_then(|()| self.file.seek(SeekFrom::End(0)));
            cut.with_context(|| cannot_write(&self.path))?;
        } else {
            self.replace([(&self.file.try_clone()?, &audit)])?;
        }
        Ok(audit)
    }

    /// Puts the kept lines of `sources` in the file's place, all at once and already locked.
    pub fn replace<'a>(&mut self, sources: impl IntoIterator<Item = (&'a File, &'a Audit)>) -> Result<()> {
        let write = || -> Result<File> {
            let target = self.path.canonicalize()?;
            let staged = staging::stage(&target)?;
            staged.as_file().try_lock()?;
            staged.as_file().set_permissions(self.file.metadata()?.permissions())?;
            let mut writer = BufWriter::new(staged.as_file());
            sources.into_iter().try_for_each(|(file, audit)| audit.copy_kept(file, &mut writer))?;
            writer.flush()?;
            drop(writer);
            Ok(staging::publish(staged, &target)?)
        };
        self.file = write().with_context(|| cannot_write(&self.path))?;
        Ok(())
    }

    pub fn append(&mut self, line: &str) -> Result<()> {
        self.file.write_all(line.as_bytes()).with_context(|| cannot_write(&self.path))?;
        if self.synced.elapsed() < SYNC_INTERVAL { Ok(()) } else { self.sync() }
    }

    pub fn sync(&mut self) -> Result<()> {
        self.file.sync_data().with_context(|| cannot_write(&self.path))?;
        self.synced = Instant::now();
        Ok(())
    }
}

/// Opens results that no job is writing, and keeps it so.
pub fn open_finished(path: &Path) -> Result<File> {
    let file = File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
    check_lock(file.try_lock_shared(), path)?;
    Ok(file)
}

pub fn check_output(path: &Path, input: &Path) -> Result<()> {
    if path.exists() {
        ensure!(path.is_file(), "{}: it is not a regular file; `-o -` writes to standard output", cannot_write(path));
        ensure!(!is_same_file(path, input)?, "{}: it is the input", cannot_write(path));
    }
    Ok(())
}

fn check_lock(attempt: Result<(), TryLockError>, path: &Path) -> Result<()> {
    match attempt {
        Err(TryLockError::WouldBlock) => bail!(in_use(path)),
        attempt => attempt.with_context(|| format!("cannot lock {}", path.display())),
    }
}

fn in_use(path: &Path) -> String {
    format!("another job is using {}", path.display())
}

pub fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}
