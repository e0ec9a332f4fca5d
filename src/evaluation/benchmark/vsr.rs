//! Visual Spatial Reasoning: true and false captions of COCO pictures.

use anyhow::{Result, bail};
use serde::Deserialize;
use serde_json::Value;

use super::files::{PictureRoots, rows_file};
use super::question::filled;
use super::{Question, Sink, Source, rows};

/// The zero-shot split is the paper's.
const FILES: [&str; 4] =
    ["data/splits/zeroshot/test.jsonl", "splits/zeroshot/test.jsonl", "zeroshot/test.jsonl", "test.jsonl"];
/// The repository keeps its pictures in `data`, two folders above its rows.
const ROOTS: [&str; 4] = [".", "images", "../..", "../../images"];

#[derive(Deserialize)]
struct VsrRecord {
    image: String,
    /// Only names the COCO folder. It is never fetched.
    image_link: Option<String>,
    caption: String,
    label: Value,
}

pub(super) fn read(source: &Source, sink: Sink) -> Result<()> {
    let file = rows_file(&source.data, &FILES)?;
    let roots = PictureRoots::new(source, &file, &ROOTS);
    let question = |number, row: VsrRecord| {
        let expected = match row.label.as_u64().or(row.label.as_bool().map(u64::from)) {
            Some(1) => "yes",
            Some(0) => "no",
            _ => bail!("the label is {}, but must be 0 or 1", row.label),
        };
        let linked = row.image_link.as_deref().and_then(|link| link.rsplit('/').nth(1));
        let subfolders = match linked.filter(|folder| folder.chars().all(char::is_alphanumeric)) {
            Some(folder) => vec![folder, "trainval2017"],
            None => vec!["train2017", "val2017", "trainval2017"],
        };
        Ok(vec![Question {
            name: format!("row {number}"),
            group: None,
            picture: roots.find(&subfolders, &row.image)?,
            text: format!("Is there an event {} in the image?\nAnswer yes or no.", filled(&row.caption, "caption")?),
            choices: vec!["yes".into(), "no".into()],
            expected: expected.into(),
        }])
    };
    rows::read(&file, source.row_limit(), question, sink)
}
