//! The sizes of the flow's pictures, and resizing as the stock pipeline does it.

use std::sync::Arc;

use anyhow::{Result, ensure};
use image::RgbImage;

use super::{FlowSettings, Manifest, Start};
use crate::models::patches::check_aspect_ratio;
use crate::picture::{Filter, resize};

/// The most tokens of one picture in a step, and of a picture that goes through the VAE. Attention is quadratic in
/// them.
const MAX_PIXEL_TOKENS: usize = 1 << 16;
const MAX_VAE_TOKENS: usize = 1 << 14;
const SIDE_MULTIPLE: f64 = 32.0;

#[derive(Clone, Copy)]
pub(super) struct Geometry {
    pub start: Start,
    pub vae_scale: Option<usize>,
    pub workspace_area: Option<u32>,
    pub view_area: Option<u32>,
}

impl Geometry {
    /// Pixels along one side of a latent pixel.
    pub fn scale(&self) -> usize {
        self.vae_scale.unwrap_or(1)
    }

    pub fn tokens(&self, (width, height): (u32, u32)) -> usize {
        [width, height].map(|pixels| (pixels as usize).div_ceil(2 * self.scale())).iter().product()
    }

    /// Cuts a size to what the VAE can take, and checks it.
    pub fn usable_size(&self, (width, height): (u32, u32)) -> Result<(u32, u32)> {
        check_aspect_ratio((width, height))?;
        let token = 2 * self.scale() as u32;
        let (width, height) = if self.vae_scale.is_some() {
            ((width / token).max(1) * token, (height / token).max(1) * token)
        } else {
            (width, height)
        };
        let tokens = self.tokens((width, height));
        let limit = if self.vae_scale.is_some() { MAX_VAE_TOKENS } else { MAX_PIXEL_TOKENS };
        ensure!(tokens <= limit, "a {width} x {height} picture is {tokens} tokens, and the limit is {limit}");
        Ok((width, height))
    }

    /// The size that a picture has as a workspace or a reference.
    pub fn workspace_size(&self, size: (u32, u32), settings: &FlowSettings) -> Result<(u32, u32)> {
        check_aspect_ratio(size)?;
        let area = self.workspace_area.filter(|_| settings.resize);
        self.usable_size(area.map_or(size, |area| fitted_size(size, area)))
    }
}

/// The width and height with about this area and the same shape.
fn fitted_size((width, height): (u32, u32), area: u32) -> (u32, u32) {
    let ratio = f64::from(width) / f64::from(height);
    let across = (f64::from(area) * ratio).sqrt();
    let round = |side: f64| ((side / SIDE_MULTIPLE).round_ties_even().max(1.0) * SIDE_MULTIPLE) as u32;
    (round(across), round(across / ratio))
}

pub(super) fn resized(picture: &Arc<RgbImage>, (width, height): (u32, u32)) -> Arc<RgbImage> {
    if picture.dimensions() == (width, height) {
        picture.clone()
    } else {
        resize(picture, width, height, Filter::Lanczos).into()
    }
}

/// Enlarges or shrinks a picture to about this many pixels.
pub fn fit(picture: &RgbImage, area: u32) -> RgbImage {
    let (width, height) = fitted_size(picture.dimensions(), area);
    resize(picture, width, height, Filter::Lanczos)
}

/// The size at which a model's controller is shown a picture in an episode, before both are cut to whole tokens.
pub fn view_size(size: (u32, u32), manifest: &Manifest, settings: &FlowSettings) -> (u32, u32) {
    let (width, height) =
        manifest.workspace_area.filter(|_| settings.resize).map_or(size, |area| fitted_size(size, area));
    let area = manifest.view_area.filter(|&area| u64::from(width) * u64::from(height) > area.into());
    area.map_or((width, height), |area| fitted_size((width, height), area))
}
