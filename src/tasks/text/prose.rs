//! The words around a level: titles, comments, instructions and code fences. No row may pass for one of them.

use anyhow::{Result, ensure};

use super::resemble::resembles_row;
use super::{Line, is_separator, words};
use crate::tasks::{Level, Task};

const FENCE: &str = "```";
/// The names of languages that look like a row of cells.
const AMBIGUOUS_LANGUAGES: [&str; 4] = ["sh", "text", "tsv", "txt"];
/// Of lakes, rooms and mazes.
const CELL_LETTERS: &str = "SFHGPTEX";

/// Also drops the name of a language after an opening fence.
pub(super) fn without_fences(text: &str) -> &str {
    let inner = text.trim_matches('`').trim();
    let is_name = inner.starts_with(char::is_alphabetic)
        && inner.chars().all(|character| character.is_alphanumeric() || "+-_".contains(character));
    let is_language =
        || !resembles_row(inner) || AMBIGUOUS_LANGUAGES.iter().any(|name| inner.eq_ignore_ascii_case(name));
    match text.starts_with(FENCE) {
        true if is_name && is_language() => "",
        false if !text.ends_with(FENCE) => text,
        _ => inner,
    }
}

pub(super) fn is_prose(text: &str) -> bool {
    let is_foreign = |letter: &char| letter.is_alphabetic() && !CELL_LETTERS.contains(letter.to_ascii_uppercase());
    let is_rule = text.chars().all(|character| "-=".contains(character));
    let has_words = || text.chars().filter(is_foreign).nth(1).is_some() && !resembles_row(text);
    let is_heading =
        text.strip_prefix("# ").is_some_and(|title| !title.contains('#') && title.contains(char::is_lowercase));
    !text.contains('|') && (is_rule || text.ends_with(':') || is_heading || has_words())
}

/// Leaving out a row of a lake or a room gives a smaller level that is just as valid. So the prose before and after
/// `rows` must neither hold a row nor be shaped like one.
pub(super) fn check_neighbours<'a>(
    level: &Level,
    rows: &[Line],
    neighbours: impl Iterator<Item = &'a Line<'a>>,
) -> Result<()> {
    for line in neighbours.filter(|line| level.task() != Task::Maze && is_prose(line.text)) {
        let touches = rows[0].follows(line) || line.follows(&rows[rows.len() - 1]);
        ensure!(
            longest_run(level.task(), line.text) < level.cols()
                && !(touches && has_shape_of_row(line.text, level.cols())),
            "{line}: this may be a row of the level; give each row a line of its own, with nothing but its cells"
        );
    }
    Ok(())
}

/// The most cells in succession. A word in capitals counts even with one letter mistyped.
fn longest_run(task: Task, text: &str) -> usize {
    let is_cells = |piece: &str| {
        let typos = usize::from(piece.len() > 2 && piece.chars().all(char::is_uppercase));
        piece.chars().filter(|&character| task.kind(character).is_none()).count() <= typos
    };
    let (mut rest, mut run, mut longest) = (text, 0, 0);
    while let Some(first) = rest.chars().next() {
        let word = rest.find(|character: char| !character.is_alphabetic()).unwrap_or(rest.len());
        let (piece, after) = rest.split_at(word.max(first.len_utf8()));
        if !is_separator(first) {
            run = if is_cells(piece) { run + piece.chars().count() } else { 0 };
        }
        (rest, longest) = (after, longest.max(run));
    }
    longest
}

/// As many characters as a row has cells, all together or all apart, and not capitalised as a title is.
fn has_shape_of_row(text: &str, cols: usize) -> bool {
    let is_title = text.contains(char::is_uppercase) && text.contains(char::is_lowercase);
    let lengths = || words(text).map(|word| word.chars().count());
    !is_title && (lengths().eq([cols]) || lengths().eq(std::iter::repeat_n(1, cols)))
}
