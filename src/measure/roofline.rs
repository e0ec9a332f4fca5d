//! A profile as a picture: each kernel's rate against its arithmetic intensity, under the device's ceilings.

use anyhow::Result;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::Profile;
use super::profile::KernelRow;

/// This many of the kernels that lose the most time get their rank in the table, and a line in the key.
const NUMBERED: usize = 10;
/// In pixels.
const CHART_SIZE: (u32, u32) = (900, 600);
const KEY_LINE: i32 = 18;
const NUMBER_SIZE: i32 = 20;

type Pixel = (i32, i32);

/// FLOPs per byte.
fn intensity(row: &KernelRow) -> f64 {
    row.flops / row.bytes
}

/// The nearest place below or beside a dot where a number touches no other. The roof leaves that side free.
fn free_place((x, y): Pixel, taken: &[Pixel]) -> Pixel {
    let is_free = |place: &Pixel| {
        taken.iter().all(|other| (place.0 - other.0).abs().max((place.1 - other.1).abs()) >= NUMBER_SIZE)
    };
    let ring = |ring: i32| (-ring..=ring).map(move |step| (x + step * NUMBER_SIZE, y + ring * NUMBER_SIZE));
    (1..).flat_map(ring).find(is_free).unwrap_or((x, y))
}

/// A dot's area is its share of the time. Kernels that only move bytes have no place in it.
///
/// Data that stays in a cache moves faster than a copy. Then the roof is at the fastest kernel, and the copy's is grey.
pub fn roofline_svg(profile: &Profile) -> Result<String> {
    let dots: Vec<_> = (1..).zip(&profile.kernels).filter(|(_, row)| row.flops > 0.0).collect();
    let rows = || dots.iter().map(|(_, row)| *row);
    let (peak, copy_rate) = (profile.ceilings.tflops, profile.ceilings.gigabytes_per_second);
    let best_rate = rows().map(|row| row.gigabytes_per_second).fold(copy_rate, f64::max);
    let intensities = rows().map(intensity).fold(0.2, f64::min) / 2.0..rows().map(intensity).fold(5e3, f64::max) * 2.0;
    let lowest = rows().map(|row| row.tflops).fold(intensities.start * copy_rate / 1e3, f64::min) / 3.0;
    let total: f64 = profile.kernels.iter().map(|row| row.milliseconds).sum();
    let (mut svg, font) = (String::new(), TextStyle::from(("sans-serif", 13).into_font()));
    {
        let size = (CHART_SIZE.0, CHART_SIZE.1 + (KEY_LINE as u32) * (NUMBERED as u32 + 1));
        let page = SVGBackend::with_string(&mut svg, size).into_drawing_area();
        page.fill(&WHITE)?;
        let (top, key) = page.split_vertically(CHART_SIZE.1);
        let mut chart = ChartBuilder::on(&top)
            .caption(&profile.device, ("sans-serif", 20))
            .margin(20)
            .x_label_area_size(40)
            .y_label_area_size(60)
            .build_cartesian_2d(intensities.clone().log_scale(), (lowest..peak * 2.0).log_scale())?;
        chart.configure_mesh().max_light_lines(0).x_desc("FLOPs per byte").y_desc("TFLOP/s").draw()?;
        for (rate, colour) in [(copy_rate, BLACK.mix(0.3)), (best_rate, BLACK.mix(1.0))] {
            let ridge = (1e3 * peak / rate).clamp(intensities.start, intensities.end);
            let roof = [intensities.start, ridge, intensities.end].map(|at| (at, peak.min(at * rate / 1e3)));
            chart.draw_series(LineSeries::new(roof, colour.stroke_width(2)))?;
        }
        let radius = |row: &KernelRow| 2.0 + 20.0 * (row.milliseconds / total).sqrt();
        chart.draw_series(
            rows().map(|row| Circle::new((intensity(row), row.tflops), radius(row), BLUE.mix(0.3).filled())),
        )?;
        let mut taken = Vec::new();
        for (line, (rank, row)) in (0..).zip(dots.iter().take(NUMBERED)) {
            let dot = chart.backend_coord(&(intensity(row), row.tflops));
            let place = free_place(dot, &taken);
            taken.push(place);
            page.draw(&PathElement::new([dot, (place.0, place.1 - NUMBER_SIZE / 3)], BLACK.mix(0.4)))?;
            page.draw_text(&format!("{rank}."), &font.pos(Pos::new(HPos::Center, VPos::Center)), place)?;
            let KernelRow { kernel, shape, phase, layer, .. } = row;
            key.draw_text(&format!("{rank}. {kernel}, {shape}: {phase} {layer}"), &font, (80, line * KEY_LINE))?;
        }
        page.present()?;
    }
    Ok(svg)
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::*;

    #[test]
    fn the_numbers_of_dots_in_one_spot_lie_apart() {
        let mut taken = Vec::new();
        (0..NUMBERED as i32).for_each(|index| taken.push(free_place((100 + index, 100), &taken)));
        let distance = |(one, other): (&Pixel, &Pixel)| (one.0 - other.0).abs().max((one.1 - other.1).abs());
        assert!(
            taken.iter().cartesian_product(&taken).map(distance).filter(|&apart| apart < NUMBER_SIZE).count()
                == NUMBERED
        );
    }
}
