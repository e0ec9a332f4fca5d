//! Pictures as a vision tower takes them: resized to whole tokens, normalised and cut into patches.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use bytemuck::{Pod, cast_slice_mut};
use half::bf16;
use image::RgbImage;
use serde::{Deserialize, Serialize};

use super::config::VisionConfig;
use crate::backend::DType;
use crate::picture::{Filter, MAX_PIXELS, resize};
use crate::weights::Folder;

const FILE_NAME: &str = "preprocessor_config.json";
/// transformers 5 nests the same fields in this file, and prefers them.
pub(super) const PROCESSOR_FILE: &str = "processor_config.json";
/// Pillow's number for the filter.
const BICUBIC: u32 = 3;
/// The stock processors refuse thinner pictures too.
const MAX_ASPECT_RATIO: u32 = 200;

pub fn check_aspect_ratio((width, height): (u32, u32)) -> Result<()> {
    let thin = u64::from(width.max(height)) > u64::from(MAX_ASPECT_RATIO) * u64::from(width.min(height));
    ensure!(!thin && width > 0, "a {width} x {height} picture is thinner than the limit of {MAX_ASPECT_RATIO} to 1");
    Ok(())
}

/// Limits in place of those of the checkpoint's preprocessor.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, clap::Args)]
pub struct PixelLimits {
    /// Smaller pictures are enlarged to this many pixels [default: the checkpoint's]
    #[arg(long)]
    pub min_pixels: Option<u32>,
    /// Larger pictures are shrunk to this many pixels [default: the checkpoint's]
    #[arg(long)]
    pub max_pixels: Option<u32>,
}

impl PixelLimits {
    pub fn check(self) -> Result<()> {
        let (min, max) = (self.min_pixels.unwrap_or(0), self.max_pixels.unwrap_or(u32::MAX));
        ensure!(max >= min.max(1), "`max_pixels` must be at least 1, and at least `min_pixels`");
        ensure!(u64::from(min) <= MAX_PIXELS, "`min_pixels` must be at most {MAX_PIXELS}");
        Ok(())
    }
}

/// Areas in pixels, in spite of the names.
#[derive(Default, Deserialize)]
struct AreaLimits {
    shortest_edge: Option<f64>,
    longest_edge: Option<f64>,
}

#[derive(Deserialize)]
struct PreprocessorConfig {
    image_mean: [f32; 3],
    image_std: [f32; 3],
    patch_size: Option<usize>,
    merge_size: Option<usize>,
    min_pixels: Option<f64>,
    max_pixels: Option<f64>,
    size: Option<AreaLimits>,
    resample: Option<u32>,
    do_resize: Option<bool>,
    do_rescale: Option<bool>,
    rescale_factor: Option<f64>,
    do_normalize: Option<bool>,
}

#[derive(Clone)]
pub struct Preprocessor {
    token_side: u32,
    min_area: f64,
    max_area: f64,
    /// The normalised value of each level of each channel.
    levels: [[f32; 256]; 3],
    rounded_levels: [[bf16; 256]; 3],
}

impl Preprocessor {
    pub fn read(folder: &Folder, vision: &VisionConfig) -> Result<Self> {
        let (fields, path) = match folder.optional_fields(PROCESSOR_FILE)?.remove("image_processor") {
            Some(fields) => (fields, folder.join(PROCESSOR_FILE)),
            None => (folder.json(FILE_NAME)?, folder.join(FILE_NAME)),
        };
        let config = PreprocessorConfig::deserialize(fields).with_context(|| format!("{path} is malformed"))?;
        ensure!(config.do_resize != Some(false), "{path} turns do_resize off, which is not supported");
        ensure!(config.resample.unwrap_or(BICUBIC) == BICUBIC, "{path} has a resample filter other than bicubic");
        let size = config.size.unwrap_or_default();
        let limits = config.min_pixels.or(size.shortest_edge).zip(config.max_pixels.or(size.longest_edge));
        let (min_area, max_area) = limits.with_context(|| format!("{path} has no size limits"))?;
        ensure!(max_area >= min_area.max(1.0) && min_area <= MAX_PIXELS as f64, "{path} has impossible size limits");
        ensure!(
            config.image_std.iter().all(|&deviation| deviation > 0.0),
            "{path} has an image_std that is not positive"
        );
        let agrees = |ours: Option<usize>, towers| ours.is_none_or(|ours| ours == towers);
        let same_patches =
            agrees(config.patch_size, vision.patch_size) && agrees(config.merge_size, vision.spatial_merge_size);
        ensure!(same_patches, "{path} cuts other patches than the vision tower takes");
        let factor = if config.do_rescale == Some(false) { Some(1.0) } else { config.rescale_factor };
        let divisor = factor.map_or(255.0, |factor| factor.recip() as f32);
        let (mean, deviation) = if config.do_normalize == Some(false) {
            ([0.0; 3], [1.0; 3])
        } else {
            (config.image_mean, config.image_std)
        };
        let level = |channel: usize, level: usize| (level as f32 / divisor - mean[channel]) / deviation[channel];
        let levels: [[f32; 256]; 3] = std::array::from_fn(|channel| std::array::from_fn(|value| level(channel, value)));
        let rounded_levels = levels.map(|levels| levels.map(bf16::from_f32));
        Ok(Self { token_side: vision.token_side() as u32, min_area, max_area, levels, rounded_levels })
    }

    /// The rows and columns of tokens that a picture of this size becomes.
    pub fn grid(&self, size: (u32, u32)) -> Result<[usize; 2]> {
        self.grid_within(size, PixelLimits::default())
    }

    /// Where a limit that is given crosses one of the checkpoint's, the given one holds.
    pub fn grid_within(&self, (width, height): (u32, u32), limits: PixelLimits) -> Result<[usize; 2]> {
        check_aspect_ratio((width, height))?;
        limits.check()?;
        let [min_area, max_area] = [limits.min_pixels, limits.max_pixels].map(|pixels| pixels.map(f64::from));
        let max_area = max_area.unwrap_or(self.max_area.max(min_area.unwrap_or(0.0)));
        let min_area = min_area.unwrap_or(self.min_area.min(max_area));
        let (sides, unit) = ([height, width].map(f64::from), f64::from(self.token_side));
        let (area, nearest) = (sides[0] * sides[1], sides.map(|side| (side / unit).round_ties_even()));
        let grid = match nearest[0] * nearest[1] * unit * unit {
            rounded if rounded > max_area => sides.map(|side| (side / (area / max_area).sqrt() / unit).floor()),
            rounded if rounded < min_area => sides.map(|side| (side * (min_area / area).sqrt() / unit).ceil()),
            _ => nearest,
        };
        Ok(grid.map(|tokens| tokens.max(1.0) as usize))
    }

    pub fn fit(&self, picture: Arc<RgbImage>, grid: [usize; 2]) -> Arc<RgbImage> {
        let [height, width] = grid.map(|tokens| tokens as u32 * self.token_side);
        if picture.dimensions() == (width, height) {
            return picture;
        }
        resize(&picture, width, height, Filter::Bicubic).into()
    }

    /// Writes the patch at `[row, column]` to the start of `target`, as f32 or bf16, ordered by channel, y and x.
    pub fn cut(&self, picture: &RgbImage, patch: [usize; 2], side: usize, dtype: DType, target: &mut [u8]) {
        match dtype {
            DType::Bf16 => cut(&self.rounded_levels, picture, patch, side, cast_slice_mut(target)),
            _ => cut(&self.levels, picture, patch, side, cast_slice_mut(target)),
        }
    }
}

fn cut<T: Pod>(levels: &[[T; 256]; 3], picture: &RgbImage, [row, column]: [usize; 2], side: usize, target: &mut [T]) {
    let (red, rest) = target.split_at_mut(side * side);
    let (green, rest) = rest.split_at_mut(side * side);
    let (blue, padding) = rest.split_at_mut(side * side);
    padding.fill(T::zeroed());
    let pixels = picture.as_raw().as_chunks::<3>().0;
    for y in 0..side {
        let line = &pixels[(row * side + y) * picture.width() as usize + column * side..][..side];
        let [red, green, blue] = [&mut *red, &mut *green, &mut *blue].map(|plane| &mut plane[y * side..][..side]);
        for (pixel, red, green, blue) in itertools::izip!(line, red, green, blue) {
            [*red, *green, *blue] = std::array::from_fn(|channel| levels[channel][usize::from(pixel[channel])]);
        }
    }
}
