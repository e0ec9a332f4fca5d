//! Winoground: two pictures, and two captions with the same words in another order.

use anyhow::Result;
use serde::Deserialize;

use super::files::{PictureRoots, rows_file};
use super::question::{Options, filled};
use super::{Sink, Source, rows};

const QUESTION: &str = "Which caption describes the image?";

#[derive(Deserialize)]
struct WinogroundRecord {
    image_0: String,
    image_1: String,
    caption_0: String,
    caption_1: String,
}

/// Each row gives two questions, one after the other. Each has its own order of captions, so that always picking the
/// same letter scores as chance does.
pub(super) fn read(source: &Source, sink: Sink) -> Result<()> {
    let file = rows_file(&source.data, &["data/examples.jsonl", "examples.jsonl"])?;
    let roots = PictureRoots::new(source, &file, &["."]);
    let questions = |number, row: WinogroundRecord| {
        let captions = [filled(&row.caption_0, "caption_0")?, filled(&row.caption_1, "caption_1")?].map(String::from);
        let question = |(side, image): (usize, &String)| {
            let name = format!("row {number}, image {side}");
            let options = Options::new(captions.to_vec(), side)?.shuffled(source.seed, &name);
            options.ask(QUESTION, name, None, roots.find(&["images", "images/images"], image)?)
        };
        [&row.image_0, &row.image_1].into_iter().enumerate().map(question).collect()
    };
    rows::read(&file, source.row_limit(), questions, sink)
}
