//! A sweep as Markdown.

use itertools::Itertools;

use super::{Row, Sweep, on_one_line};

const HEAD: &str = "\
| Setting | Task | Size | Solved | 95% interval | Hops | Median ms | ms a hop | GFLOP | Peak KV, KiB | Trained for |
|---|---|--:|--:|--:|--:|--:|--:|--:|--:|---|";

impl Sweep {
    pub fn table(&self) -> String {
        let command = on_one_line(&self.command);
        let defaults = self.rows.first().map_or("", |row| &row.variant.model);
        let mut paragraphs = vec![
            "# Sweep".into(),
            format!("    {command}"),
            format!(
                "Measured on {}. Settings are named by how they differ from the defaults of {}.",
                escaped(&self.hardware),
                escaped(defaults)
            ),
            format!("{HEAD}\n{}", self.rows.iter().map(line).format("\n")),
        ];
        let notes = self.rows.iter().flat_map(notes).unique().map(|note| format!("- {}", escaped(&note))).join("\n");
        paragraphs.extend(Some(notes).filter(|notes| !notes.is_empty()));
        paragraphs.join("\n\n") + "\n"
    }
}

fn line(row: &Row) -> String {
    let (successes, errors) = (row.measured.successes(), row.measured.error_messages().len());
    let [low, high] = successes.interval.map(|share| 100.0 * share);
    let costs = row.measured.costs().map_or([None; 5], |costs| {
        [
            Some(costs.mean_hops),
            Some(1e3 * costs.median_seconds),
            costs.seconds_per_hop.map(|seconds| 1e3 * seconds),
            Some(costs.mean_flops / 1e9),
            costs.mean_peak_kv_bytes.map(|bytes| bytes / 1024.0),
        ]
    });
    format!(
        "| {} | {} | {} | {}/{}{} | {low:.0} to {high:.0}% | {} | {} |",
        escaped(&row.variant.label),
        row.task,
        row.size.map_or("-".into(), |size| size.to_string()),
        successes.correct,
        successes.count,
        if errors > 0 { format!(" (errors: {errors})") } else { String::new() },
        costs.map(|cost| cost.map_or("-".into(), |cost| format!("{cost:.1}"))).join(" | "),
        if row.untrained.is_empty() { "yes" } else { "**no**" },
    )
}

fn notes(row: &Row) -> impl Iterator<Item = String> {
    let Row { variant, task, size, .. } = row;
    let untrained = row.untrained.iter().map(|note| format!("With {}, {note}.", variant.model));
    let (error, size) = (row.measured.error_messages().into_iter().next(), size.map(|size| format!(" size {size}")));
    let (size, unread) = (size.unwrap_or_default(), row.measured.unread().first());
    untrained
        .chain(error.map(|error| format!("The first error of {} on {task}{size} is in {error}.", variant.label)))
        .chain(unread.map(|file| format!("The scores leave out files that are not read as levels, such as {file}.")))
        .chain(row.measured.pace().caveat().map(|caveat| format!("In this sweep {caveat}.")))
}

/// A model's name or an error stays text: it cannot end a cell, or become a link or HTML.
fn escaped(text: &str) -> String {
    let escape = |character: char| match character {
        '\\' | '|' | '`' | '*' | '_' | '~' | '[' | ']' | '<' | '>' | '&' | '$' => format!("\\{character}"),
        _ => character.into(),
    };
    on_one_line(text).chars().map(escape).collect()
}
