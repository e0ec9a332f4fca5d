//! Which of a sweep's rows form a line, and which lines share a panel.

use itertools::Itertools;

use super::Row;

/// Besides the defaults. There are no more colours that everyone can tell apart.
pub(super) const LINES_PER_PANEL: usize = 6;

#[derive(Clone)]
pub(super) struct Line<'a> {
    pub label: String,
    pub is_defaults: bool,
    pub trained: bool,
    /// Each with its place along the axis, in rising order.
    pub rows: Vec<(usize, &'a Row)>,
}

pub(super) struct Panel<'a> {
    pub title: String,
    /// The setting along the axis, and its value at each place. Without one, a place is a size.
    pub setting: Option<(&'static str, Vec<&'a str>)>,
    pub lines: Vec<Line<'a>>,
}

/// A line for each variant, and a panel for each task and varied setting. Each panel repeats the defaults.
pub(super) fn by_size(rows: &[Row]) -> Vec<Panel<'_>> {
    let mut panels = Vec::new();
    for task in rows.iter().map(|row| &row.task).unique() {
        let series = rows.chunk_by(|a, b| a.task == b.task && a.variant.label == b.variant.label);
        let lines = series.filter(|series| series[0].task == *task).map(|series| Line {
            label: series[0].variant.label.clone(),
            is_defaults: series[0].variant.varied.is_empty(),
            trained: series[0].variant.trained,
            rows: series.iter().map(|row| (row.size.unwrap_or(0), row)).collect(),
        });
        let (defaults, others): (Vec<_>, Vec<_>) = lines.partition(|line| line.is_defaults);
        if others.is_empty() {
            panels.push(Panel { title: task.clone(), setting: None, lines: defaults.clone() });
        }
        let varied = |line: &Line| line.rows[0].1.variant.varied.join(", ");
        for settings in others.iter().map(varied).unique() {
            let alike = others.iter().filter(|line| varied(line) == settings).cloned().collect_vec();
            panels.extend(alike.chunks(LINES_PER_PANEL).map(|lines| Panel {
                title: format!("{task}: {settings}"),
                setting: None,
                lines: [&defaults[..], lines].concat(),
            }));
        }
    }
    panels
}

/// A panel for each task and varied setting. A line joins the rows that differ in nothing else.
pub(super) fn by_setting(rows: &[Row]) -> Vec<Panel<'_>> {
    let (mut panels, settings) = (Vec::new(), rows.iter().flat_map(|row| &row.variant.varied).unique());
    for (task, &setting) in rows.iter().map(|row| &row.task).unique().cartesian_product(settings) {
        let number = |value: &str| value.parse().unwrap_or(0.0f64);
        let values = rows.iter().map(|row| row.variant.value(setting)).unique();
        let values = values.sorted_by(|a, b| number(a).total_cmp(&number(b))).collect_vec();
        let label = |row: &Row| {
            let others = row.variant.varied.iter().filter(|&&other| other != setting);
            let others = others.map(|other| format!("{other} {}", row.variant.value(other)));
            [row.size.map_or(task.clone(), |size| format!("size {size}"))].into_iter().chain(others).join(", ")
        };
        let own = rows.iter().filter(|row| row.task == *task).map(|row| (label(row), row)).collect_vec();
        let line = |label: &String| {
            let at = |value| own.iter().find(|(its, row)| its == label && row.variant.value(setting) == value);
            let rows = values.iter().enumerate().filter_map(|(place, &value)| Some((place, at(value)?.1))).collect();
            Line { label: label.clone(), is_defaults: false, trained: true, rows }
        };
        let lines = own.iter().map(|(label, _)| label).unique().map(line).filter(|line| line.rows.len() > 1);
        panels.extend(lines.collect_vec().chunks(LINES_PER_PANEL).map(|lines| Panel {
            title: format!("{task}: {setting}"),
            setting: Some((setting, values.clone())),
            lines: lines.to_vec(),
        }));
    }
    panels
}
