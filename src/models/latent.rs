//! Float pictures on the host: a VAE's latents, or pixels for a model without one.

use image::RgbImage;

use crate::backend::ops::Levels;

/// Stored `[y, x, channel]`.
#[derive(Clone, Debug)]
pub struct Latent {
    /// Height and width.
    pub size: [usize; 2],
    pub values: Vec<f32>,
}

impl Latent {
    /// Pixels in [-1, 1].
    pub fn from_pixels(picture: &RgbImage) -> Self {
        let values = picture.iter().map(|&level| f32::from(level) / 127.5 - 1.0).collect();
        Self { size: [picture.height() as usize, picture.width() as usize], values }
    }

    /// For a latent of three channels.
    pub fn to_pixels(&self) -> RgbImage {
        let mut picture = RgbImage::new(self.size[1] as u32, self.size[0] as u32);
        picture.iter_mut().zip(&self.values).for_each(|(pixel, &value)| *pixel = Levels::of(value));
        picture
    }

    /// From `[channel, y, x]`, which is how PyTorch keeps a picture.
    pub fn from_planar(size: [usize; 2], planes: &[f32]) -> Self {
        Self { size, values: transpose(planes, size[0] * size[1]) }
    }

    /// From `[token, channel, 2, 2]`, which is how diffusers packs Qwen-Image's latents. The sides must be even.
    pub fn from_packed(size @ [height, width]: [usize; 2], tokens: &[f32]) -> Self {
        let channels = tokens.len() / (height * width);
        let value = |(y, x, channel): (usize, usize, usize)| {
            let token = y / 2 * (width / 2) + x / 2;
            tokens[(token * channels + channel) * 4 + y % 2 * 2 + x % 2]
        };
        Self { size, values: itertools::iproduct!(0..height, 0..width, 0..channels).map(value).collect() }
    }

    pub fn planar(&self) -> Vec<f32> {
        transpose(&self.values, self.channels())
    }

    pub fn channels(&self) -> usize {
        self.values.len() / (self.size[0] * self.size[1])
    }

    pub fn is_finite(&self) -> bool {
        // Without an early exit it vectorises.
        self.values.iter().fold(true, |finite, value| finite & value.is_finite())
    }
}

fn transpose(values: &[f32], cols: usize) -> Vec<f32> {
    (0..cols).flat_map(|col| values[col..].iter().step_by(cols).copied()).collect()
}
