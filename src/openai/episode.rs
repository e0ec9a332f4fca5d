//! Which conversations are episodes, and the problem that each one poses.

use anyhow::{Result, bail, ensure};

use super::messages::texts;
use crate::engine::{Content, Conversation, EpisodeRequest, Model, Pictures};
use crate::models::tokenizer::Role;
use crate::solver::{Overrides, Problem};
use crate::tasks::Level;

/// `None` is for a conversation that the controller alone replies to.
pub(super) fn pose_episode(
    conversation: &Conversation,
    model: &Model,
    overrides: &Overrides,
) -> Result<Option<(Problem, EpisodeRequest)>> {
    let last_user = conversation.iter().rfind(|(role, _)| *role == Role::User);
    let contents = last_user.map_or(&[][..], |(_, contents)| contents);
    let problem = if model.draws { read_problem(contents, model, overrides)? } else { None };
    let Some(mut problem) = problem else { return Ok(None) };

    let (system, others): (Vec<_>, Vec<_>) = conversation.iter().partition(|(role, _)| *role == Role::System);
    ensure!(
        others.len() == 1,
        "a level or a picture starts an episode, which has no history: send one user message and no assistant's"
    );
    let system = system.iter().flat_map(|(_, contents)| texts(contents)).collect::<Vec<_>>().join("\n");
    let mut request = problem.request();
    match (model.manifest.pictures, system.trim()) {
        (_, "") => {}
        (Pictures::Any, system) => request.query = format!("{system}\n{}", request.query),
        (Pictures::Tiles, _) => {
            problem.warnings.push("the model only solves levels, so the system message has no effect".into());
        }
    }
    Ok(Some((problem, request)))
}

fn read_problem(contents: &[Content], model: &Model, overrides: &Overrides) -> Result<Option<Problem>> {
    let (manifest, text) = (&model.manifest, texts(contents).collect::<Vec<_>>().join("\n"));
    let mut pictures = contents
        .iter()
        .filter_map(|content| if let Content::Picture(picture) = content { Some(picture) } else { None });
    if let Some(picture) = pictures.next() {
        ensure!(pictures.next().is_none(), "an episode redraws one picture, and the message has several");
        return Problem::picture(picture.clone(), unless_blank(&text), manifest, overrides).map(Some);
    }
    let (levels, instruction) = match Level::parse_with_prose(&text) {
        Ok(found) => found,
        Err(_) if manifest.pictures == Pictures::Any => return Ok(None),
        Err(error) => return Err(error.context("this model only solves levels, and the last user message has none")),
    };
    match <[_; 1]>::try_from(levels) {
        Ok([level]) => Problem::level(level, unless_blank(&instruction), manifest, overrides).map(Some),
        Err(levels) => bail!("the message holds {} levels: send one in each request", levels.len()),
    }
}

fn unless_blank(text: &str) -> Option<&str> {
    Some(text.trim()).filter(|text| !text.is_empty())
}
