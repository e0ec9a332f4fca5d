//! EmbSpatial-Bench: one large JSON array with the pictures inside it.

use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use serde::Deserialize;

use super::files::rows_file;
use super::question::Options;
use super::{Picture, Sink, Source, rows};
use crate::picture;

#[derive(Deserialize)]
struct EmbSpatialRecord {
    question: String,
    answer_options: Vec<String>,
    answer: usize,
    relation: String,
    image: String,
}

pub(super) fn read(source: &Source, sink: Sink) -> Result<()> {
    ensure!(source.images.is_none(), "the pictures of embspatial are inside its file, so --images has no use");
    let question = |number, row: EmbSpatialRecord| {
        let (options, picture) = (Options::new(row.answer_options, row.answer)?, unpack(&row.image)?);
        Ok(vec![options.ask(&row.question, format!("row {number}"), Some(row.relation), picture)?])
    };
    rows::read(&rows_file(&source.data, &["embspatial_bench.json"])?, source.row_limit(), question, sink)
}

/// Also takes a data URL, and base64 that is wrapped into lines.
fn unpack(image: &str) -> Result<Picture> {
    let payload = image.split_once(";base64,").map_or(image, |(_, payload)| payload);
    let digits: String = payload.split_ascii_whitespace().collect();
    let bytes = STANDARD_NO_PAD.decode(digits.trim_end_matches('=')).context("the image is not base64")?;
    ensure!(picture::has_signature(&bytes), "the image is not a PNG, JPEG or WebP picture");
    Ok(Picture::Bytes(bytes))
}
