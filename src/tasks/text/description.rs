//! VSP's `pure_text`: a lake's size, and then a sentence each for its player, its holes and its goal.

use anyhow::{Context, Result, bail, ensure};

use super::Line;
use crate::tasks::{Cell, Kind, Level, Task, check_side};

const NO_HOLES: &str = "there is no holes in this map";
const SUBJECTS: [(&str, Kind); 3] = [("the player", Kind::Start), ("the hole", Kind::Hole), ("the goal", Kind::Goal)];

fn size(text: &str) -> Option<[usize; 2]> {
    let text = text.to_lowercase();
    let (rows, cols) = text.strip_prefix("this is a ")?.trim_end_matches('.').strip_suffix(" map")?.split_once('x')?;
    Some([rows.parse().ok()?, cols.parse().ok()?])
}

pub(super) fn opens(text: &str) -> bool {
    size(text).is_some()
}

/// The lake that opens on the first line, and how many lines it takes.
pub(super) fn parse(lines: &[Line]) -> Result<(Level, usize)> {
    let (first, [rows, cols]) = (lines[0], size(lines[0].text).unwrap_or_default());
    check_side(rows.max(cols), &first.to_string())?;
    let mut cells = vec![Cell::from(Kind::Floor); rows * cols];
    for (index, (subject, kind)) in (1..).zip(SUBJECTS) {
        let line = lines.get(index).with_context(|| format!("{first}: the description ends before {subject}"))?;
        let text = line.text.to_lowercase();
        if kind == Kind::Hole && text.trim_end_matches([';', '.']) == NO_HOLES {
            continue;
        }
        let Some((_, places)) = text.split_once(':').filter(|(start, _)| start.starts_with(subject)) else {
            bail!("{line}: expected the sentence that says where to find {subject}");
        };
        for place in places.trim_end_matches([';', '.']).split(';') {
            let [row, col] = position(place).with_context(|| format!("{line}: expected `row N, column N`"))?;
            let is_inside = (1..=rows).contains(&row) && (1..=cols).contains(&col);
            ensure!(is_inside, "{line}: row {row}, column {col} is outside the map, counting from 1");
            let cell = &mut cells[(row - 1) * cols + col - 1];
            ensure!(cell.kind == Kind::Floor, "{line}: two things stand on row {row}, column {col}");
            cell.kind = kind;
        }
    }
    Ok((Level::new(Task::Lake, cols, cells, |_| first.to_string())?, 1 + SUBJECTS.len()))
}

fn position(text: &str) -> Option<[usize; 2]> {
    let (row, col) = text.split_once(',')?;
    let number = |text: &str, label| text.trim().strip_prefix::<&str>(label)?.trim().parse().ok();
    Some([number(row, "row")?, number(col, "column")?])
}
