//! A sweep as SVG plots: a file for each measure, and in it a panel for each task and varied setting.

use anyhow::Result;
use itertools::Itertools;
use plotters::coord::Shift;
use plotters::prelude::*;

use super::panels::{self, LINES_PER_PANEL, Line, Panel};
use super::{Row, on_one_line};

const PANEL_PIXELS: (u32, u32) = (420, 340);
const PANELS_ACROSS: usize = 3;
const HEADING_PIXELS: u32 = 56;
const LEGEND_LINE_PIXELS: u32 = 17;
const LEGEND_CHARACTERS: usize = 56;
const TICK_CHARACTERS: usize = 12;
const FONT: &str = "sans-serif";
const KEY: &str = "Dashed lines and hollow points are settings and sizes that the model was not trained for.";
/// Okabe and Ito's, which colour-blind readers can tell apart. The defaults are black.
const COLOURS: [RGBColor; LINES_PER_PANEL] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
];

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

struct Point {
    place: usize,
    value: f64,
    trained: bool,
}

enum Measure {
    BySize(fn(&Row) -> Option<f64>),
    BySetting(fn(&Row) -> Option<f64>),
    KvBytesByHop,
}

struct Plot {
    file: &'static str,
    title: &'static str,
    unit: &'static str,
    measure: Measure,
    /// The top of the axis, if the measure has one.
    most: Option<f64>,
}

const ACCURACY: Plot = Plot {
    file: "accuracy.svg",
    title: "Levels solved, or questions answered rightly",
    unit: "%",
    measure: Measure::BySize(accuracy),
    most: Some(100.0),
};
const LATENCY: Plot = Plot {
    file: "latency.svg",
    title: "Median latency of an episode",
    unit: "ms",
    measure: Measure::BySize(milliseconds),
    most: None,
};
const FLOPS: Plot = Plot {
    file: "flops.svg",
    title: "Mean FLOPs of an episode",
    unit: "GFLOP",
    measure: Measure::BySize(gflop),
    most: None,
};
const KV_BYTES: Plot = Plot {
    file: "kv-bytes.svg",
    title: "Mean peak KV cache of an episode",
    unit: "KiB",
    measure: Measure::BySize(kv_kibibytes),
    most: None,
};
const PLOTS: [Plot; 9] = [
    ACCURACY,
    LATENCY,
    FLOPS,
    KV_BYTES,
    Plot { file: "accuracy-by-setting.svg", measure: Measure::BySetting(accuracy), ..ACCURACY },
    Plot { file: "latency-by-setting.svg", measure: Measure::BySetting(milliseconds), ..LATENCY },
    Plot { file: "flops-by-setting.svg", measure: Measure::BySetting(gflop), ..FLOPS },
    Plot { file: "kv-bytes-by-setting.svg", measure: Measure::BySetting(kv_kibibytes), ..KV_BYTES },
    Plot {
        file: "kv-bytes-by-hop.svg",
        title: "Mean KV cache at each hop, on the largest levels",
        measure: Measure::KvBytesByHop,
        ..KV_BYTES
    },
];

fn accuracy(row: &Row) -> Option<f64> {
    Some(100.0 * row.measured.successes().accuracy)
}

fn milliseconds(row: &Row) -> Option<f64> {
    Some(1e3 * row.measured.costs()?.median_seconds)
}

fn gflop(row: &Row) -> Option<f64> {
    Some(row.measured.costs()?.mean_flops / 1e9)
}

fn kv_kibibytes(row: &Row) -> Option<f64> {
    Some(row.measured.costs()?.mean_peak_kv_bytes? / 1024.0)
}

impl Measure {
    fn panels<'a>(&self, rows: &'a [Row]) -> Vec<Panel<'a>> {
        let mut panels = match self {
            Self::BySize(_) if rows.iter().any(|row| row.size.is_none()) => Vec::new(),
            Self::BySetting(_) => panels::by_setting(rows),
            _ => panels::by_size(rows),
        };
        panels.retain(|panel| panel.lines.iter().any(|line| !self.points(line).is_empty()));
        panels
    }

    fn points(&self, line: &Line) -> Vec<Point> {
        let point = |row: &Row, place, value| Point { place, value, trained: row.untrained.is_empty() };
        match self {
            Self::BySize(value) | Self::BySetting(value) => {
                line.rows.iter().filter_map(|&(place, row)| Some(point(row, place, value(row)?))).collect()
            }
            Self::KvBytesByHop => {
                let largest = line.rows.last().and_then(|&(_, row)| Some((row, row.measured.costs()?)));
                let Some((row, costs)) = largest else { return Vec::new() };
                let hops = costs.mean_kv_bytes_by_hop.iter().zip(1..);
                hops.map(|(bytes, hop)| point(row, hop, bytes.total / 1024.0)).collect()
            }
        }
    }
}

fn coloured<'a>(panel: &'a Panel<'a>) -> impl Iterator<Item = (&'a Line<'a>, RGBColor)> {
    let mut colours = COLOURS.into_iter();
    panel.lines.iter().map(move |line| (line, if line.is_defaults { BLACK } else { colours.next().unwrap_or(BLACK) }))
}

/// Each file's name, and its text if it has anything to show.
pub(super) fn draw_all(rows: &[Row]) -> Result<Vec<(&'static str, Option<String>)>> {
    let caveat = rows.iter().find_map(|row| row.measured.pace().caveat());
    let draw = |plot: &Plot| {
        let panels = Some(plot.measure.panels(rows)).filter(|panels| !panels.is_empty());
        Ok((plot.file, panels.map(|panels| plot.draw(&panels, caveat.as_deref())).transpose()?))
    };
    PLOTS.iter().map(draw).collect()
}

pub(super) fn files() -> impl Iterator<Item = &'static str> {
    PLOTS.iter().map(|plot| plot.file)
}

impl Plot {
    fn draw(&self, panels: &[Panel], caveat: Option<&str>) -> Result<String> {
        // Two panels' width is what the heading needs.
        let across = panels.len().clamp(2, PANELS_ACROSS);
        let down = panels.len().div_ceil(across);
        let legend = LEGEND_LINE_PIXELS * panels.iter().map(|panel| panel.lines.len() as u32).max().unwrap_or(0);
        let size = (PANEL_PIXELS.0 * across as u32, HEADING_PIXELS + (PANEL_PIXELS.1 + legend) * down as u32);
        let title = match caveat.filter(|_| self.unit == "ms") {
            Some(caveat) => format!("{} ({caveat})", self.title),
            None => self.title.into(),
        };
        let mut svg = String::new();
        {
            let page = SVGBackend::with_string(&mut svg, size).into_drawing_area();
            page.fill(&WHITE)?;
            page.draw_text(&title, &(FONT, 20).into(), (12, 10))?;
            page.draw_text(KEY, &(FONT, 15).into(), (12, 35))?;
            let cells = page.margin(HEADING_PIXELS, 0, 0, 0).split_evenly((down.max(1), across));
            for (panel, cell) in panels.iter().zip(cells) {
                let (chart, legend) = cell.split_vertically(PANEL_PIXELS.1 - LEGEND_LINE_PIXELS);
                self.draw_chart(panel, &chart)?;
                draw_legend(panel, &legend)?;
            }
            page.present()?;
        }
        Ok(svg)
    }

    fn draw_chart(&self, panel: &Panel, area: &Area) -> Result<()> {
        let points = panel.lines.iter().map(|line| self.measure.points(line)).collect_vec();
        let (first, last) = points.iter().flatten().map(|point| point.place).minmax().into_option().unwrap_or((1, 1));
        let top = self.most.unwrap_or_else(|| points.iter().flatten().map(|point| point.value).fold(1e-3, f64::max));
        let (axis, names) = match (&panel.setting, &self.measure) {
            (Some((setting, values)), _) => (*setting, &values[..]),
            (None, Measure::KvBytesByHop) => ("hop", &[][..]),
            (None, _) => ("level size", &[][..]),
        };
        let tick = |place: &f64| match names.get(*place as usize) {
            _ if place.fract() != 0.0 => String::new(),
            Some(name) => shortened(name, TICK_CHARACTERS),
            None => place.to_string(),
        };
        let mut chart = ChartBuilder::on(area)
            .caption(&panel.title, (FONT, 18))
            .margin(10)
            .x_label_area_size(40)
            .y_label_area_size(64)
            .build_cartesian_2d(first as f64 - 0.5..last as f64 + 0.5, -0.04 * top..1.05 * top)?;
        chart
            .configure_mesh()
            .max_light_lines(0)
            .bold_line_style(BLACK.mix(0.1))
            .label_style((FONT, 15))
            .x_labels((last - first + 2).min(10))
            .x_label_formatter(&tick)
            .y_labels(7)
            .y_label_formatter(&|value| ((value * 1e6).round() / 1e6 + 0.0).to_string())
            .x_desc(axis)
            .y_desc(self.unit)
            .draw()?;
        // Lines often coincide, so each has smaller points than the one below it.
        for (index, ((line, colour), points)) in coloured(panel).zip(&points).enumerate() {
            let place = |point: &Point| (point.place as f64, point.value);
            let (path, stroke) = (points.iter().map(place), colour.stroke_width(2));
            if line.trained {
                chart.draw_series(LineSeries::new(path, stroke))?;
            } else {
                chart.draw_series(DashedLineSeries::new(path, 6, 4, stroke))?;
            }
            let radius = 8_usize.saturating_sub(2 * index).max(3) as u32;
            chart.draw_series(points.iter().map(|point| Circle::new(place(point), radius, WHITE.filled())))?;
            chart.draw_series(
                points.iter().map(|point| Circle::new(place(point), radius, marker(colour, point.trained))),
            )?;
        }
        Ok(())
    }
}

fn marker(colour: RGBColor, trained: bool) -> ShapeStyle {
    if trained { colour.filled() } else { colour.stroke_width(2) }
}

/// It lies below the chart, where it can hide no line.
fn draw_legend(panel: &Panel, area: &Area) -> Result<()> {
    for ((line, colour), top) in coloured(panel).zip((0..).step_by(LEGEND_LINE_PIXELS as usize)) {
        let label = shortened(&line.label, LEGEND_CHARACTERS) + if line.trained { "" } else { " (not trained)" };
        area.draw(&Circle::new((30, top + 5), 4, marker(colour, line.trained)))?;
        area.draw_text(&label, &(FONT, 14).into(), (42, top))?;
    }
    Ok(())
}

/// Keeps the end, where paths and settings differ.
fn shortened(label: &str, characters: usize) -> String {
    let label = on_one_line(label);
    match label.chars().count().saturating_sub(characters) {
        0 => label,
        excess => ['…'].into_iter().chain(label.chars().skip(excess + 1)).collect(),
    }
}
