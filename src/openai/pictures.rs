//! The pictures of one request: data only, and bounded in number and size.

use anyhow::{Context, Result, ensure};
use data_url::DataUrl;
use image::RgbImage;

use crate::picture;

const MAX_PICTURES: usize = 16;
const MAX_TOTAL_PIXELS: u64 = 32_000_000;

#[derive(Default)]
pub(super) struct PictureBudget {
    pictures: usize,
    pixels: u64,
}

impl PictureBudget {
    pub fn decode_url(&mut self, url: &str) -> Result<RgbImage> {
        let url = DataUrl::process(url)
            .ok()
            .context("a picture must be a data URL such as data:image/png;base64,...: no address or file is read")?;
        self.decode(&url.decode_to_vec().context("a picture's data URL is not valid base64")?.0)
    }

    /// The size is taken from the header, before the picture takes any memory.
    pub fn decode(&mut self, bytes: &[u8]) -> Result<RgbImage> {
        self.pictures += 1;
        ensure!(self.pictures <= MAX_PICTURES, "a request takes at most {MAX_PICTURES} pictures");
        let failure = format!("cannot read picture {}", self.pictures);
        self.pixels += picture::pixels(bytes).context(failure.clone())?;
        ensure!(
            self.pixels <= MAX_TOTAL_PIXELS,
            "the pictures of a request may have {} megapixels in all",
            MAX_TOTAL_PIXELS / 1_000_000
        );
        picture::decode(bytes).context(failure)
    }
}
