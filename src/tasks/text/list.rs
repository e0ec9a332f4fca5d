//! A level pasted as a Python or JSON list: of strings, or of lists of single letters.

use anyhow::{Result, bail, ensure};

use super::{Line, QUOTES, check_drawn_side, parse_rows};
use crate::tasks::Level;

/// Whether a list starts on this line, alone or after something like `desc =`.
pub(super) fn opens(text: &str) -> bool {
    let introduces_value = |before: &str| before.is_empty() || before.trim_end().ends_with(['=', ':', '(']);
    text.split_once('[').is_some_and(|(before, _)| introduces_value(before))
}

/// The list that opens on the first line, and how many lines it takes.
pub(super) fn parse(lines: &[Line]) -> Result<(Level, usize)> {
    let mut rows: Vec<(usize, String)> = Vec::new();
    let mut depth = 0;
    for (used, line) in (1..).zip(lines) {
        let mut rest = if used == 1 { line.text.trim_start_matches(|c| c != '[') } else { line.text };
        while let Some(character) = rest.chars().next() {
            rest = &rest[character.len_utf8()..];
            check_drawn_side(rows.len(), line)?;
            match character {
                '[' if depth == 0 => depth = 1,
                '[' if depth == 1 => {
                    depth = 2;
                    rows.push((line.number, String::new()));
                }
                ']' if depth == 2 => depth = 1,
                ']' => {
                    ensure!(!rest.contains('['), "{line}: put each list on a line of its own");
                    ensure!(!rows.is_empty(), "{line}: the list has no rows");
                    let rows: Vec<Line> = rows.iter().map(|(number, text)| Line { number: *number, text }).collect();
                    return Ok((parse_rows(&rows)?, used));
                }
                _ if QUOTES.contains(&character) => {
                    let Some((string, after)) = rest.split_once(QUOTES) else { bail!("{line}: a quote is not closed") };
                    rest = after;
                    match rows.last_mut() {
                        Some((_, row)) if depth == 2 => {
                            ensure!(string.chars().count() == 1, "{line}: an inner list must be one row's letters");
                            row.push_str(string);
                        }
                        _ => rows.push((line.number, string.to_owned())),
                    }
                }
                // Gymnasium prints its map as byte strings.
                'b' if rest.starts_with(QUOTES) => {}
                _ if character == ',' || character.is_whitespace() => {}
                _ => bail!("{line}: unknown character {character:?} in a list of quoted rows"),
            }
        }
    }
    bail!("{}: the list is not closed", lines[0])
}
