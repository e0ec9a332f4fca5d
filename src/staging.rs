//! Files that appear whole or not at all.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::Path;

use tempfile::NamedTempFile;

/// A hidden file beside `path`, with the permissions of any new file. It is removed unless it is [`publish`]ed.
pub fn stage(path: &Path) -> io::Result<NamedTempFile> {
    tempfile::Builder::new().make_in(path.parent().unwrap_or(Path::new(".")), |path| File::create_new(path))
}

/// The content reaches the disk before the name does.
pub fn publish(staged: NamedTempFile, path: &Path) -> io::Result<File> {
    staged.as_file().sync_all()?;
    Ok(staged.persist(path)?)
}

pub fn write(path: &Path, content: &[u8]) -> io::Result<()> {
    let staged = stage(path)?;
    io::Write::write_all(&mut staged.as_file(), content)?;
    publish(staged, path).map(drop)
}

pub fn is_out_of_space(error: &anyhow::Error) -> bool {
    let kind = error.downcast_ref::<io::Error>().map(io::Error::kind);
    matches!(kind, Some(ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge))
}
