//! Telling a broken level, which must stop a run, from a file that was never meant as one.

use super::{MAX_LINE_BYTES, bitmask, description, is_separator, lines, list, table};

/// The cells of lakes, rooms, mazes and VSP's tables.
const ALPHABETS: [&str; 4] = ["SFHG", ".SPT", "#SEX", "@*#_"];
const RECORD_KEYS: [&str; 3] = ["\"input_state\"", "\"start_pos\"", "\"printer_pos\""];

/// Whether the text has a record, a table, a description, or rows of cells: two in succession, or one as its only line.
pub(in crate::tasks) fn resembles_level(text: &str) -> bool {
    // Any JSON object may hold lists of letters or numbers, so only its keys can tell.
    let is_object = lines(text).next().is_some_and(|line| line.text.starts_with('{'));
    let (mut count, mut after_row) = (0, false);
    for line in lines(text) {
        let is_row = !is_object && resembles_row(&line.text[..line.text.floor_char_boundary(MAX_LINE_BYTES)]);
        if (is_row && after_row) || description::opens(line.text) || is_table(line.text) || is_record(line.text) {
            return true;
        }
        (count, after_row) = (count + 1, is_row);
    }
    count == 1 && after_row
}

fn is_record(text: &str) -> bool {
    RECORD_KEYS.iter().any(|key| text.contains(key)) || (text.contains("\"meta\"") && text.contains("\"layout\""))
}

/// Prose may start with "Row 1" too, but it has no columns.
fn is_table(text: &str) -> bool {
    table::is_part(text) && text.contains(['|', '@', '*', '#', '_'])
}

pub(super) fn resembles_row(text: &str) -> bool {
    // Pretty-printed JSON has a number on each line, and a maze has at least two.
    if let Some(numbers) = bitmask::numbers(text) {
        return numbers.len() >= 2;
    }
    let text = if list::opens(text) {
        text.trim_matches(|c| c != '[' && c != ']').replace("b'", "'")
    } else {
        text.to_owned()
    };
    let cells = || text.chars().filter(|&c| !is_separator(c) && !c.is_control() && c != '[' && c != ']');
    let count = cells().count();
    // Many short words are half made of these letters, so lower case gets less leeway.
    let typos = if cells().any(char::is_lowercase) { count.min(3) / 3 } else { count / 2 };
    let strangers =
        |alphabet: &str| cells().filter(|c| !alphabet.contains(c.to_ascii_uppercase())).take(typos + 1).count();
    count > 0 && ALPHABETS.iter().any(|alphabet| strangers(alphabet) <= typos)
}
