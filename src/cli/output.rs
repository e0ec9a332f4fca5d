//! Results go to standard output, and everything else to standard error.

use std::io::{self, Write};

use anyhow::Result;

/// A reader that has left, as `head` does, is no error.
pub fn unless_reader_left(printed: Result<()>) -> Result<()> {
    let has_left = |error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe;
    printed.or_else(|error| if error.downcast_ref().is_some_and(has_left) { Ok(()) } else { Err(error) })
}

/// Prints part of the result.
pub fn print_piece(piece: impl std::fmt::Display) -> Result<()> {
    unless_reader_left(write!(io::stdout(), "{piece}").and_then(|()| io::stdout().flush()).map_err(Into::into))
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
