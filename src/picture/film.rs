//! An episode's pictures and thoughts, side by side or one after another.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use image::codecs::gif::{GifEncoder, Repeat};
use image::{Delay, DynamicImage, Rgb, RgbImage, imageops};

use super::caption::Caption;
use super::resize::{Filter, resize};

const PAPER: Rgb<u8> = Rgb([255; 3]);
const MARGIN: u32 = 8;
/// Small pictures grow by the largest whole factor that stays within this side.
const ENLARGED_SIDE: u32 = 320;
const LARGEST_SIDE: u32 = 512;
/// The pixels that all frames share, so that a long episode's strip still opens in a viewer.
const PIXEL_BUDGET: usize = 26_000_000;
const NARROWEST_CAPTION: u32 = 160;
const FRAMES_PER_ROW: usize = 6;
const FRAME_MILLISECONDS: u32 = 900;
const LAST_FRAME_MILLISECONDS: u32 = 2700;
/// The palette search's own default; it runs only for frames of more than 256 colours.
const PALETTE_SPEED: i32 = 10;

pub struct Frame<'a> {
    pub picture: &'a RgbImage,
    pub caption: String,
}

/// The frames in reading order, each above its caption. A long episode wraps into a roughly square sheet.
pub fn film_strip(frames: &[Frame]) -> RgbImage {
    let layout = Layout::new(frames);
    let per_row = FRAMES_PER_ROW.max(frames.len().isqrt());
    let height = layout.panels.chunks(per_row).map(|row| layout.row_height(row)).sum();
    let mut sheet = layout.blank_sheet(per_row.min(frames.len()), height);
    let mut top = MARGIN;
    for row in layout.panels.chunks(per_row) {
        for (column, panel) in (0..).zip(row) {
            layout.draw(panel, &mut sheet, MARGIN + column * (layout.width + MARGIN), top);
        }
        top += layout.row_height(row);
    }
    sheet
}

/// Writes the frames as a looping GIF that rests on the last one.
pub fn write_animation(path: impl AsRef<Path>, frames: &[Frame]) -> Result<()> {
    let path = path.as_ref();
    encode_gif(frames)
        .and_then(|bytes| Ok(crate::staging::write(path, &bytes)?))
        .with_context(|| format!("cannot write {}", path.display()))
}

fn encode_gif(frames: &[Frame]) -> Result<Vec<u8>> {
    ensure!(!frames.is_empty(), "an animation needs at least one frame");
    let layout = Layout::new(frames);
    let height = layout.row_height(&layout.panels);
    let mut bytes = Vec::new();
    let mut encoder = GifEncoder::new_with_speed(&mut bytes, PALETTE_SPEED);
    encoder.set_repeat(Repeat::Infinite)?;
    for (number, panel) in (1..).zip(&layout.panels) {
        let mut sheet = layout.blank_sheet(1, height);
        layout.draw(panel, &mut sheet, MARGIN, MARGIN);
        let milliseconds = if number == frames.len() { LAST_FRAME_MILLISECONDS } else { FRAME_MILLISECONDS };
        let delay = Delay::from_numer_denom_ms(milliseconds, 1);
        encoder.encode_frame(image::Frame::from_parts(DynamicImage::from(sheet).into_rgba8(), 0, 0, delay))?;
    }
    drop(encoder);
    Ok(bytes)
}

struct Panel<'a> {
    picture: &'a RgbImage,
    shown_size: (u32, u32),
    caption: Caption,
}

/// Every panel has the same width, and its caption starts at the same height.
struct Layout<'a> {
    panels: Vec<Panel<'a>>,
    width: u32,
    picture_height: u32,
}

impl<'a> Layout<'a> {
    fn new(frames: &[Frame<'a>]) -> Self {
        let largest_side = ((PIXEL_BUDGET / frames.len().max(1)).isqrt() as u32).clamp(1, LARGEST_SIDE);
        let sizes: Vec<_> = frames.iter().map(|frame| shown_size(frame.picture, largest_side)).collect();
        let width = sizes.iter().map(|size| size.0).fold(NARROWEST_CAPTION, u32::max);
        let picture_height = sizes.iter().map(|size| size.1).fold(0, u32::max);
        let panels = frames.iter().zip(sizes).map(|(frame, shown_size)| Panel {
            picture: frame.picture,
            shown_size,
            caption: Caption::new(&frame.caption, width),
        });
        Self { panels: panels.collect(), width, picture_height }
    }

    fn row_height(&self, row: &[Panel]) -> u32 {
        self.picture_height + row.iter().map(|panel| panel.caption.height()).fold(0, u32::max) + 2 * MARGIN
    }

    fn blank_sheet(&self, columns: usize, height: u32) -> RgbImage {
        RgbImage::from_pixel(MARGIN + columns as u32 * (self.width + MARGIN), MARGIN + height, PAPER)
    }

    fn draw(&self, panel: &Panel, sheet: &mut RgbImage, left: u32, top: u32) {
        let (picture, (width, height)) = (panel.picture, panel.shown_size);
        let shown = match width.checked_div(picture.width()) {
            Some(factor @ 2..) => RgbImage::from_fn(width, height, |x, y| picture[(x / factor, y / factor)]),
            _ => resize(picture, width, height, Filter::Lanczos),
        };
        imageops::replace(sheet, &shown, left.into(), top.into());
        panel.caption.draw(sheet, left, top + self.picture_height + MARGIN / 2);
    }
}

fn shown_size(picture: &RgbImage, largest_side: u32) -> (u32, u32) {
    let (width, height) = picture.dimensions();
    let side = width.max(height).max(1);
    if side > largest_side {
        let shrink = |length: u32| (u64::from(length) * u64::from(largest_side)).div_ceil(side.into()) as u32;
        return (shrink(width), shrink(height));
    }
    let factor = (ENLARGED_SIDE.min(largest_side) / side).max(1);
    (width * factor, height * factor)
}
