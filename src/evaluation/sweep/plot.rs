//! A sweep as SVG plots: a file for each measure, and in it a panel for each task and varied setting.

use anyhow::Result;
use itertools::Itertools;
use plotters::coord::Shift;
use plotters::prelude::*;

use super::{Row, on_one_line};

const PANEL_PIXELS: (u32, u32) = (420, 340);
const PANELS_ACROSS: usize = 3;
const HEADING_PIXELS: u32 = 56;
const LEGEND_LINE_PIXELS: u32 = 17;
const LEGEND_CHARACTERS: usize = 56;
const FONT: &str = "sans-serif";
const KEY: &str = "Dashed lines and hollow points are settings and sizes that the model was not trained for.";
/// Okabe and Ito's, which colour-blind readers can tell apart. The defaults are black.
const COLOURS: [RGBColor; 6] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
];

/// One variant on one task, by rising size.
type Series<'a> = &'a [Row];
type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

struct Point {
    depth: usize,
    value: f64,
    trained: bool,
}

enum Measure {
    BySize(fn(&Row) -> Option<f64>),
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

const PLOTS: [Plot; 5] = [
    Plot {
        file: "accuracy.svg",
        title: "Levels solved",
        unit: "%",
        measure: Measure::BySize(|row| Some(100.0 * row.summary.success_rate)),
        most: Some(100.0),
    },
    Plot {
        file: "latency.svg",
        title: "Median latency of an episode",
        unit: "ms",
        measure: Measure::BySize(|row| Some(1e3 * row.summary.costs.as_ref()?.median_seconds)),
        most: None,
    },
    Plot {
        file: "flops.svg",
        title: "Mean FLOPs of an episode",
        unit: "GFLOP",
        measure: Measure::BySize(|row| Some(row.summary.costs.as_ref()?.mean_flops / 1e9)),
        most: None,
    },
    Plot {
        file: "kv-bytes.svg",
        title: "Mean peak KV cache of an episode",
        unit: "KiB",
        measure: Measure::BySize(|row| Some(row.summary.costs.as_ref()?.mean_peak_kv_bytes? / 1024.0)),
        most: None,
    },
    Plot {
        file: "kv-bytes-by-hop.svg",
        title: "Mean KV cache at each hop, on the largest levels",
        unit: "KiB",
        measure: Measure::KvBytesByHop,
        most: None,
    },
];

impl Measure {
    fn points(&self, series: Series) -> Vec<Point> {
        let point = |row: &Row, depth, value| Point { depth, value, trained: row.untrained.is_empty() };
        match self {
            Self::BySize(value) => series.iter().filter_map(|row| Some(point(row, row.size, value(row)?))).collect(),
            Self::KvBytesByHop => {
                let largest = series.last().and_then(|row| Some((row, row.summary.costs.as_ref()?)));
                let Some((row, costs)) = largest else { return Vec::new() };
                costs
                    .mean_kv_bytes_by_hop
                    .iter()
                    .zip(1..)
                    .map(|(bytes, hop)| point(row, hop, bytes.total / 1024.0))
                    .collect()
            }
        }
    }

    fn depth_name(&self) -> &'static str {
        if matches!(self, Self::KvBytesByHop) { "hop" } else { "level size" }
    }
}

struct Panel<'a> {
    title: String,
    lines: Vec<(Series<'a>, RGBColor)>,
}

/// Each panel repeats the defaults, and holds no more other lines than there are colours.
fn panels(rows: &[Row]) -> Vec<Panel<'_>> {
    let mut panels = Vec::new();
    for task in rows.iter().map(|row| row.task).unique() {
        let series = rows.chunk_by(|a, b| a.task == b.task && a.variant.label == b.variant.label);
        let (defaults, others): (Vec<_>, Vec<_>) =
            series.filter(|series| series[0].task == task).partition(|series| series[0].variant.varied.is_empty());
        let panel = |title, others: &[_]| Panel {
            title,
            lines: defaults.iter().map(|&series| (series, BLACK)).chain(others.iter().copied().zip(COLOURS)).collect(),
        };
        if others.is_empty() {
            panels.push(panel(task.to_string(), &[]));
        }
        for varied in others.iter().map(|series| &series[0].variant.varied).unique() {
            let alike = others.iter().copied().filter(|series| series[0].variant.varied == *varied).collect_vec();
            let title = format!("{task}: {}", varied.join(", "));
            panels.extend(alike.chunks(COLOURS.len()).map(|others| panel(title.clone(), others)));
        }
    }
    panels
}

/// Each file's name and text.
pub(super) fn draw_all(rows: &[Row]) -> Result<Vec<(&'static str, String)>> {
    let (panels, caveat) = (panels(rows), rows.iter().find_map(|row| row.summary.pace.caveat()));
    PLOTS.iter().map(|plot| Ok((plot.file, plot.draw(&panels, caveat.as_deref())?))).collect()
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
        let points = panel.lines.iter().map(|(series, _)| self.measure.points(series)).collect_vec();
        let (first, last) = points.iter().flatten().map(|point| point.depth).minmax().into_option().unwrap_or((1, 1));
        let top = self.most.unwrap_or_else(|| points.iter().flatten().map(|point| point.value).fold(1e-3, f64::max));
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
            .x_label_formatter(&|depth| if depth.fract() == 0.0 { depth.to_string() } else { String::new() })
            .y_labels(7)
            .y_label_formatter(&|value| ((value * 1e6).round() / 1e6 + 0.0).to_string())
            .x_desc(self.measure.depth_name())
            .y_desc(self.unit)
            .draw()?;
        // Lines often coincide, so each has smaller points than the one below it.
        for (index, (&(series, colour), points)) in panel.lines.iter().zip(&points).enumerate() {
            let place = |point: &Point| (point.depth as f64, point.value);
            let (path, stroke) = (points.iter().map(place), colour.stroke_width(2));
            if series[0].variant.trained {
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
    for (&(series, colour), top) in panel.lines.iter().zip((0..).step_by(LEGEND_LINE_PIXELS as usize)) {
        let variant = &series[0].variant;
        let label = shortened(&on_one_line(&variant.label)) + if variant.trained { "" } else { " (not trained)" };
        area.draw(&Circle::new((30, top + 5), 4, marker(colour, variant.trained)))?;
        area.draw_text(&label, &(FONT, 14).into(), (42, top))?;
    }
    Ok(())
}

/// Keeps the end, where paths and settings differ.
fn shortened(label: &str) -> String {
    match label.chars().count().saturating_sub(LEGEND_CHARACTERS) {
        0 => label.into(),
        excess => ['…'].into_iter().chain(label.chars().skip(excess + 1)).collect(),
    }
}
