//! Results go to standard output, and everything else to standard error.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Result, bail};

/// A reader that has left, as `head` does, is no error.
pub fn unless_reader_left(printed: Result<()>) -> Result<()> {
    let has_left = |error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe;
    printed.or_else(|error| if error.downcast_ref().is_some_and(has_left) { Ok(()) } else { Err(error) })
}

fn write_piece(piece: impl std::fmt::Display) -> io::Result<()> {
    write!(io::stdout(), "{piece}").and_then(|()| io::stdout().flush())
}

/// Prints part of the result.
pub fn print_piece(piece: impl std::fmt::Display) -> Result<()> {
    unless_reader_left(write_piece(piece).map_err(Into::into))
}

/// For work whose only result is what it prints. If the reader has left, the process ends with `code`.
pub fn print_piece_or_exit(piece: impl std::fmt::Display, code: u8) {
    match write_piece(piece) {
        Ok(()) => {}
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => std::process::exit(code.into()),
        Err(error) => {
            tell(format_args!("error: cannot write to standard output: {error}"));
            std::process::exit(super::BAD_INPUT.into())
        }
    }
}

#[derive(clap::Args)]
pub struct Overwrite {
    /// Let the results replace an input, or the files of an earlier run
    #[arg(long)]
    overwrite: bool,
}

impl Overwrite {
    /// `replaced` is a file that the command would replace.
    pub fn check(&self, replaced: Option<PathBuf>) -> Result<()> {
        match replaced.filter(|_| !self.overwrite) {
            Some(path) => bail!("this would replace {}: write elsewhere, or give --overwrite", path.display()),
            None => Ok(()),
        }
    }
}

pub fn print(line: impl std::fmt::Display) -> Result<()> {
    print_piece(format_args!("{line}\n"))
}

/// A model's text must not steer the terminal.
pub fn printable(text: &str) -> String {
    text.replace(|character: char| character.is_control() && !matches!(character, '\n' | '\t'), "\u{fffd}")
}

pub fn print_json(value: &impl serde::Serialize) -> Result<()> {
    print(serde_json::to_string(value)?)
}

/// A line on standard error. If that is closed there is no one to tell.
pub fn tell(line: impl std::fmt::Display) {
    let _ = writeln!(io::stderr(), "{line}");
}

pub fn warn<'a>(warnings: impl IntoIterator<Item = &'a String>) {
    warnings.into_iter().for_each(|warning| tell(format_args!("warning: {warning}")));
}
