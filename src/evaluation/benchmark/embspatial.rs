//! EmbSpatial-Bench: one large JSON array with the pictures inside it.

use anyhow::{Result, ensure};
use serde::Deserialize;

use super::files::{inline_picture, rows_file};
use super::question::Options;
use super::{Sink, Source, rows};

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
        let (options, picture) = (Options::new(row.answer_options, row.answer)?, inline_picture(&row.image)?);
        Ok(vec![options.ask(&row.question, format!("row {number}"), Some(row.relation), picture)?])
    };
    rows::read(&rows_file(&source.data, &["embspatial_bench.json"])?, source.row_limit(), question, sink)
}
