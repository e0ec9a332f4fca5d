//! From a row to work for the engine, and from its output to the row's result.

use std::collections::HashSet;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use super::fields::Taker;
use super::files::{Folders, location};
use super::row::Row;
use crate::digest::Digest;
use crate::engine::{EditOutput, EditRequest, GeneratedToken, Output, Request, Work};
use crate::openai::{ChatRequest, Deployment};
use crate::picture::{self, Destination};
use crate::solver::{EditReport, Overrides, Problem, Report, prepare_folder};
use crate::tasks::Level;

const CHAT_URL: &str = "/v1/chat/completions";

/// Turns the output of a row's work into its result, and writes its picture if it has one.
pub type Finish = Box<dyn FnOnce(Output, &[GeneratedToken]) -> Result<Value> + Send>;

/// All that a row's result depends on besides the row.
pub struct Preparer {
    pub deployment: Deployment,
    pub folders: Folders,
    /// Where the pictures of all shards' rows lie. The rows of a pipe are not known in advance, so there any file may
    /// be a later row's picture.
    pub all_pictures: Option<HashSet<Digest>>,
}

impl Preparer {
    /// Reads and decodes the row's pictures, and writes nothing.
    pub fn prepare(&self, row: Row) -> Result<(Work, Finish)> {
        let (fields, mut overrides) = (Taker::new(row.fields?), self.deployment.overrides.clone());
        overrides.flow.seed = row.key.seed(overrides.flow.seed);
        if row.label.is_openai {
            self.chat(fields, overrides.flow.seed)
        } else if fields.has("output") || fields.has("images") {
            self.edit(fields, overrides)
        } else {
            self.episode(fields, overrides)
        }
    }

    fn episode(&self, mut fields: Taker, overrides: Overrides) -> Result<(Work, Finish)> {
        let (level, image) = (fields.optional::<String>("level")?, fields.optional::<PathBuf>("image")?);
        let (prompt, overrides) = (fields.optional::<String>("prompt")?, fields.overlay(overrides)?);
        fields.finish()?;
        let (prompt, manifest, platform) =
            (prompt.as_deref(), &self.deployment.model.manifest, self.deployment.platform);
        let level = level.map(|text| Level::parse_one(&text).context("bad level")).transpose()?;
        let problem = match (level, image.map(|name| picture::open(self.folders.pictures.join(name))).transpose()?) {
            (Some(level), None) => Problem::level(level, prompt, manifest, &overrides),
            (None, Some(picture)) => Problem::picture(picture, prompt, manifest, &overrides),
            (Some(level), Some(picture)) => Problem::known_picture(level, picture, prompt, manifest, &overrides),
            (None, None) => bail!("a row needs a level or an image"),
        }?;
        Ok(erased(problem.request(), move |output| as_json(&Report::new(&problem, &output, platform))))
    }

    fn edit(&self, mut fields: Taker, overrides: Overrides) -> Result<(Work, Finish)> {
        let names: Vec<PathBuf> = match (fields.optional("image")?, fields.optional("images")?) {
            (Some(name), None) => vec![name],
            (None, Some(names)) => names,
            _ => bail!("an edit needs either an image or a list of images"),
        };
        let (prompt, output) = (fields.required::<String>("prompt")?, fields.required::<PathBuf>("output")?);
        let (width, height) = (fields.optional("width")?, fields.optional("height")?);
        let settings = fields.overlay(overrides.flow)?.apply(self.deployment.model.manifest.settings().flow)?;
        fields.finish()?;
        let destination = self.destination(&output)?;
        let paths: Vec<_> = names.iter().map(|name| self.folders.pictures.join(name)).collect();
        let (place, may_replace) = (location(destination.path()), self.all_pictures.is_some());
        ensure!(
            paths.iter().all(|path| location(path) != place),
            "the output {output:?} is one of the row's own pictures"
        );
        let is_read = self.all_pictures.as_ref().is_some_and(|pictures| pictures.contains(&place));
        ensure!(!is_read, "the output {output:?} is a picture that another row reads");
        EditRequest::check_picture_count(paths.len())?;
        let pictures = picture::open_all(&paths)?;

        let (warnings, platform) = (self.deployment.model.manifest.untrained_flow(&settings), self.deployment.platform);
        let request = EditRequest { width, height, ..EditRequest::new(pictures, prompt, settings.clone()) };
        let finish = move |edited: EditOutput| {
            destination.path().parent().map(prepare_folder).transpose()?;
            if may_replace { destination.save(&edited.picture) } else { destination.save_new(&edited.picture) }?;
            as_json(&EditReport::new(destination.path(), &edited, platform, settings, warnings))
        };
        Ok(erased(request, finish))
    }

    fn chat(&self, mut fields: Taker, seed: u64) -> Result<(Work, Finish)> {
        let (method, url) = (fields.required::<String>("method")?, fields.required::<String>("url")?);
        ensure!(method.eq_ignore_ascii_case("POST"), "the method must be POST, not {method:?}");
        ensure!(url == CHAT_URL, "the url must be {CHAT_URL}, not {url:?}");
        let request = ChatRequest::new(fields.required("body")?)?;
        fields.finish()?;
        ensure!(!request.streams(), "a batch cannot stream: leave `stream` out");
        let (work, completion) = request.prepare(&self.deployment, seed)?;
        Ok((work, Box::new(move |output, tokens| Ok(completion.respond(&output, tokens)?))))
    }

    fn destination(&self, name: &Path) -> Result<Destination> {
        let out = self.folders.out.as_ref().context("an edit needs --out, the folder for its picture")?;
        let path = out.join(name);
        let is_plain = name.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
        let mut folders = path.ancestors().skip(1).take_while(|folder| folder != out);
        ensure!(
            is_plain && !folders.any(Path::is_symlink),
            "the output {name:?} must stay inside --out: it may not be absolute, or lead through `..` or a link"
        );
        Destination::new(path)
    }
}

/// Rows of all kinds share one pipeline.
fn erased<R: Request>(request: R, finish: impl FnOnce(R::Output) -> Result<Value> + Send + 'static) -> (Work, Finish) {
    (request.into_work(), Box::new(move |output, _| finish(R::downcast(output)?)))
}

/// By way of text, since `to_value` would widen an `f32` of 0.1 to 0.10000000149011612.
fn as_json(report: &impl serde::Serialize) -> Result<Value> {
    Ok(serde_json::from_str(&serde_json::to_string(report)?)?)
}
