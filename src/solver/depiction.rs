//! A level in a picture that a user gave.

use image::RgbImage;
use serde::Serialize;

use crate::tasks::Grid;

pub(super) struct Depiction {
    pub picture: RgbImage,
    pub grid: Grid,
    pub provenance: Provenance,
}

/// Tells a reader of the result which part of the work was not the model's.
#[derive(Clone, Debug, Serialize)]
pub struct Provenance {
    /// As text.
    pub level: String,
    /// If not, the level was given beside a picture that could not be read.
    pub read_by_code: bool,
    pub model_saw: View,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum View {
    /// The level, drawn anew.
    Tiles,
    Picture,
}
