//! A request's messages, as the engine takes them.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use super::pictures::{PictureBudget, file_of};
use super::unsupported::refuse_others;
use crate::engine::{Content, Conversation, Role};

/// Far more than any context holds, so a longer text is refused without being tokenised.
const MAX_TEXT_BYTES: usize = 2 << 20;
const MAX_MESSAGES: usize = 4096;

/// The files that messages name as pictures.
pub fn picture_files(messages: &Value) -> impl Iterator<Item = PathBuf> {
    let parts = messages.as_array().into_iter().flatten().filter_map(|message| message["content"].as_array()).flatten();
    parts.filter_map(|part| file_of(url_of(&part["image_url"])?))
}

fn url_of(picture: &Value) -> Option<&str> {
    picture["url"].as_str().or(picture.as_str())
}

/// A picture is a data URL, or a file under the folder of `pictures` if there is one.
pub fn read_conversation(messages: &[Value], pictures: Option<&Path>) -> Result<Conversation> {
    ensure!((1..=MAX_MESSAGES).contains(&messages.len()), "a request takes from 1 to {MAX_MESSAGES} messages");
    let mut budget = PictureBudget::new(pictures);
    let read = |(index, message): (usize, &Value)| {
        read_message(message, &mut budget).with_context(|| format!("cannot use messages[{index}]"))
    };
    let conversation: Conversation = messages.iter().enumerate().map(read).collect::<Result<_>>()?;
    check_text_size(conversation.iter().flat_map(|(_, contents)| texts(contents)).map(str::len).sum())?;
    Ok(conversation)
}

pub(super) fn check_text_size(bytes: usize) -> Result<()> {
    ensure!(bytes <= MAX_TEXT_BYTES, "the text is past the limit of {} MiB", MAX_TEXT_BYTES >> 20);
    Ok(())
}

pub(super) fn texts(contents: &[Content]) -> impl Iterator<Item = &str> {
    contents.iter().filter_map(|content| if let Content::Text(text) = content { Some(text.as_str()) } else { None })
}

fn read_message(message: &Value, budget: &mut PictureBudget) -> Result<(Role, Vec<Content>)> {
    let role = match message["role"].as_str().context("it has no `role`")? {
        "system" | "developer" => Role::System,
        "user" => Role::User,
        "assistant" => Role::Assistant,
        other => bail!("the role {other:?} is not supported, only system, developer, user and assistant"),
    };
    // The templates of Qwen and Llama leave out a speaker's name and the reasoning of earlier turns.
    refuse_others(message, &["role", "content", "name", "reasoning_content", "cache_control"])?;
    let contents = match &message["content"] {
        Value::String(text) => vec![Content::Text(text.clone())],
        Value::Array(parts) => parts.iter().map(|part| read_part(part, budget)).collect::<Result<_>>()?,
        _ => bail!("its content must be a string or a list of parts"),
    };
    ensure!(role == Role::User || texts(&contents).count() == contents.len(), "only a user can show a picture");
    Ok((role, contents))
}

fn read_part(part: &Value, budget: &mut PictureBudget) -> Result<Content> {
    let kind = part["type"].as_str().context("a part has no `type`")?;
    refuse_others(part, &["type", kind, "cache_control"])?;
    match (kind, &part[kind]) {
        ("text", text) => Ok(Content::Text(text.as_str().context("a text part has no `text`")?.into())),
        ("image_url", picture) => {
            // Every picture is seen in full detail.
            refuse_others(picture, if picture["detail"] == "low" { &["url"] } else { &["url", "detail"] })?;
            let url = url_of(picture).context("a picture part has no `image_url.url`")?;
            budget.decode_url(url).map(Content::Picture)
        }
        _ => bail!("a part of type {kind:?} is not supported, only text and image_url"),
    }
}
