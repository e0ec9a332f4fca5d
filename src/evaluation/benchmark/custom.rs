//! A user's own rows: a picture, a prompt and an answer each.

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::Value;

use super::files::{checked_picture, inline_picture, rows_file};
use super::question::filled;
use super::score::is_same_answer;
use super::{Question, Sink, Source, rows};

#[derive(Deserialize)]
struct CustomRecord {
    custom_id: Option<Value>,
    image: String,
    prompt: String,
    answer: Value,
    choices: Option<Vec<Value>>,
    group: Option<Value>,
}

pub(super) fn read(source: &Source, sink: Sink) -> Result<()> {
    let file = rows_file(&source.data, &["test.jsonl"])?;
    let folder = source.images.clone().unwrap_or_else(|| file.with_file_name(""));
    let question = |number, row: CustomRecord| {
        let choices = row.choices.iter().flatten().map(|choice| text(choice, "choice")).collect::<Result<Vec<_>>>()?;
        let picture = match filled(&row.image, "image")? {
            url if url.starts_with("data:") => inline_picture(url),
            name => checked_picture(folder.join(name.replace('\\', "/"))),
        };
        Ok(vec![Question {
            name: row.custom_id.map_or(Ok(format!("row {number}")), |id| text(&id, "custom_id"))?,
            group: row.group.map(|group| text(&group, "group")).transpose()?,
            picture: picture?,
            text: filled(&row.prompt, "prompt")?.into(),
            expected: among(&choices, text(&row.answer, "answer")?)?,
            choices,
        }])
    };
    rows::read(&file, source.row_limit(), question, sink)
}

/// Spreadsheets and data frames save an answer such as 3 as a number.
fn text(value: &Value, field: &str) -> Result<String> {
    match value {
        Value::String(text) => filled(text, field).map(String::from),
        Value::Number(_) | Value::Bool(_) => Ok(value.to_string()),
        _ => bail!("the {field} is {value}, but must be a text or a number"),
    }
}

/// The answer as the choices spell it, if there are any.
fn among(choices: &[String], answer: String) -> Result<String> {
    ensure!(choices.len() != 1, "there is only one choice");
    if choices.is_empty() || choices.contains(&answer) {
        return Ok(answer);
    }
    let choice = choices.iter().find(|choice| is_same_answer(choice, &answer));
    choice.cloned().with_context(|| format!("the answer {answer:?} is not among the choices {choices:?}"))
}
