//! Colours as the reader compares them, and the mean colour of any rectangle of a picture.

use std::array;

use image::RgbImage;

use crate::tasks::grid::{Span, overlap};

/// JPEG blurs chroma more than luma, so it counts for less.
const CHROMA_WEIGHT: f32 = 0.6;

/// Luma, and weighted Cb and Cr.
pub(super) type Colour = [f32; 3];

pub(super) fn colour(rgb: [impl Into<f32>; 3]) -> Colour {
    let [red, green, blue] = rgb.map(Into::into);
    let luma = 0.299 * red + 0.587 * green + 0.114 * blue;
    [luma, CHROMA_WEIGHT * 0.564 * (blue - luma), CHROMA_WEIGHT * 0.713 * (red - luma)]
}

pub(super) fn distance(first: Colour, second: Colour) -> f32 {
    first.iter().zip(second).map(|(a, b)| (a - b) * (a - b)).sum::<f32>().sqrt()
}

/// A picture with its summed-area table.
pub(super) struct Canvas<'a> {
    pub picture: &'a RgbImage,
    sums: Vec<[u32; 3]>,
}

impl<'a> Canvas<'a> {
    /// The sums of a picture of more than 16 megapixels would overflow.
    pub fn new(picture: &'a RgbImage) -> Self {
        let stride = picture.width() as usize + 1;
        let mut sums = vec![[0; 3]; stride * (picture.height() as usize + 1)];
        for (y, row) in picture.rows().enumerate() {
            let mut left = [0; 3];
            for (x, pixel) in row.enumerate() {
                left = array::from_fn(|channel| left[channel] + u32::from(pixel[channel]));
                let above = sums[y * stride + x + 1];
                sums[(y + 1) * stride + x + 1] = array::from_fn(|channel| above[channel] + left[channel]);
            }
        }
        Self { picture, sums }
    }

    pub fn bounds(&self) -> [Span; 2] {
        [self.picture.width(), self.picture.height()].map(|side| 0.0..side as f32)
    }

    /// Of the part of the rectangle that lies in the picture, if any does. Pixels count by the area that it covers.
    pub fn mean(&self, [xs, ys]: &[Span; 2]) -> Option<Colour> {
        let [across, down] = self.bounds();
        let (xs, ys) = (overlap(xs, &across), overlap(ys, &down));
        let area = f64::from(xs.end - xs.start) * f64::from(ys.end - ys.start);
        (!xs.is_empty() && !ys.is_empty()).then(|| {
            let [a, b, c, d] = [(xs.end, ys.end), (xs.start, ys.start), (xs.start, ys.end), (xs.end, ys.start)]
                .map(|(x, y)| self.sum_before(x, y));
            colour(array::from_fn(|channel| ((a[channel] + b[channel] - c[channel] - d[channel]) / area) as f32))
        })
    }

    fn sum_before(&self, x: f32, y: f32) -> [f64; 3] {
        let (width, height) = (self.picture.width() as usize, self.picture.height() as usize);
        let (left, top) = ((x as usize).min(width - 1), (y as usize).min(height - 1));
        let blend = |a: [f64; 3], b: [f64; 3], share: f32| array::from_fn(|c| a[c] + (b[c] - a[c]) * f64::from(share));
        let [upper, lower] = [top, top + 1].map(|row| {
            let [before, after] = [left, left + 1].map(|column| self.sums[row * (width + 1) + column].map(f64::from));
            blend(before, after, x - left as f32)
        });
        blend(upper, lower, y - top as f32)
    }
}
