//! From a row to work for the engine, and from its output to the row's result.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use super::files::{Folders, location};
use super::row::Row;
use crate::digest::Digest;
use crate::engine::{EditOutput, EpisodeRequest, GeneratedToken, Output, Request, Work, user_message};
use crate::openai::{ChatRequest, Deployment, read_conversation};
use crate::paths::stays_inside;
use crate::picture::{self, Destination};
use crate::solver::{self, EditOverrides, EditReport, Fields, Overrides, Problem, ReplyReport, Report, prepare_folder};
use crate::tasks::Level;

const CHAT_URL: &str = "/v1/chat/completions";
/// Under `--out`, with a folder for each row.
const EPISODES: &str = "episodes";

/// Turns the output of a row's work into its result, and writes its pictures if it has any.
pub type Finish = Box<dyn FnOnce(Output, &[GeneratedToken]) -> Result<Value> + Send>;

/// All that a row's result depends on besides the row.
pub struct Preparer {
    pub deployment: Arc<Deployment>,
    pub folders: Folders,
    /// Where the pictures of all shards' rows lie. The rows of a pipe are not known in advance, so there any file may
    /// be a later row's picture.
    pub all_pictures: Option<HashSet<Digest>>,
}

impl Preparer {
    /// Reads and decodes the row's pictures, and writes nothing.
    pub fn prepare(&self, row: Row) -> Result<(Work, Finish)> {
        let (folder, mut overrides) = (Path::new(EPISODES).join(row.folder_name()), self.deployment.overrides.clone());
        overrides.flow.seed = row.key.seed(overrides.flow.seed);
        let fields = Fields::new(row.fields?)?;
        if row.label.is_openai {
            self.chat(fields, overrides.flow.seed, &folder)
        } else if fields.has("messages")
            || !(self.deployment.model.draws || fields.has("output") || fields.has("level"))
        {
            self.reply(fields, overrides)
        } else if fields.has("output") || fields.has("images") {
            self.edit(fields, overrides)
        } else {
            self.episode(fields, overrides, &folder)
        }
    }

    fn episode(&self, mut fields: Fields, overrides: Overrides, folder: &Path) -> Result<(Work, Finish)> {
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
        let folder = self.episode_folder(folder)?;
        Ok(erased(EpisodeRequest { record_pictures: folder.is_some(), ..problem.request() }, move |output| {
            let report = Report::new(&problem, &output, platform);
            let mut result = as_json(&report)?;
            if let Some(folder) = folder {
                prepare_folder(&folder).and_then(|()| solver::write_pictures(&folder, &output))?;
                solver::write_route(&folder, &problem, &report.plan)?;
                result["pictures"] = folder.to_string_lossy().into();
            }
            Ok(result)
        }))
    }

    fn picture_paths(&self, fields: &mut Fields) -> Result<Vec<PathBuf>> {
        let (one, many) = (fields.optional::<PathBuf>("image")?, fields.optional::<Vec<PathBuf>>("images")?);
        ensure!(one.is_none() || many.is_none(), "a row has either an image or a list of images");
        Ok(one.into_iter().chain(many.into_iter().flatten()).map(|name| self.folders.pictures.join(name)).collect())
    }

    fn reply(&self, mut fields: Fields, overrides: Overrides) -> Result<(Work, Finish)> {
        let (reply, overrides) = self.deployment.reply.overlaid(overrides, &mut fields)?;
        let messages = match fields.optional::<Vec<Value>>("messages")? {
            Some(messages) => {
                fields.finish().and_then(|()| read_conversation(&messages, Some(&self.folders.pictures)))?
            }
            None => {
                let (paths, prompt) = (self.picture_paths(&mut fields)?, fields.required::<String>("prompt")?);
                fields.finish()?;
                user_message(picture::open_all(&paths)?, prompt)
            }
        };
        let (request, platform) =
            (reply.request(messages, &overrides, self.deployment.sampling)?, self.deployment.platform);
        Ok(erased(request, move |output| as_json(&ReplyReport { output: &output, platform })))
    }

    fn edit(&self, mut fields: Fields, overrides: Overrides) -> Result<(Work, Finish)> {
        let paths = self.picture_paths(&mut fields)?;
        ensure!(!paths.is_empty(), "an edit needs either an image or a list of images");
        let (prompt, output) = (fields.required::<String>("prompt")?, fields.required::<PathBuf>("output")?);
        let overrides = fields.overlay(EditOverrides::from(overrides.flow))?;
        fields.finish()?;
        let destination = |name: PathBuf| {
            let path = self.under_out(&name)?.context("an edit needs --out, the folder for its picture")?;
            let is_own = paths.iter().any(|picture| location(picture) == location(&path));
            ensure!(!is_own, "the output {name:?} is one of the row's own pictures");
            ensure!(!self.is_read(&path), "the output {name:?} is a picture that another row reads");
            Destination::new(path)
        };
        let destinations: Vec<_> =
            solver::edit_outputs(&output, overrides.n.unwrap_or(1)).map(destination).collect::<Result<_>>()?;
        let (deployment, may_replace) = (self.deployment.clone(), self.all_pictures.is_some());
        let request =
            overrides.request(&prompt, &deployment.model.manifest, paths.len(), || picture::open_all(&paths))?;
        Ok(erased(request, move |edited: EditOutput| {
            destinations[0].path().parent().map(prepare_folder).transpose()?;
            for (destination, picture) in destinations.iter().zip(edited.pictures()) {
                if may_replace { destination.save(picture) } else { destination.save_new(picture) }?;
            }
            as_json(&EditReport::new(
                Some(destinations[0].path()),
                &edited,
                deployment.platform,
                &deployment.model.manifest,
            ))
        }))
    }

    fn chat(&self, mut fields: Fields, seed: u64, folder: &Path) -> Result<(Work, Finish)> {
        let (method, url) = (fields.required::<String>("method")?, fields.required::<String>("url")?);
        ensure!(method.eq_ignore_ascii_case("POST"), "the method must be POST, not {method:?}");
        ensure!(url == CHAT_URL, "the url must be {CHAT_URL}, not {url:?}");
        let request = ChatRequest::new(fields.required("body")?)?;
        fields.finish()?;
        ensure!(!request.streams(), "a batch cannot stream: leave `stream` out");
        let ((mut work, completion), mut kept_in) = (request.prepare(&self.deployment, seed)?, None);
        if let Work::Episode(request) = &mut work {
            kept_in = self.episode_folder(folder)?;
            request.record_pictures = kept_in.is_some();
        }
        let finish = move |output: Output, tokens: &[GeneratedToken]| {
            let mut body = completion.respond(&output, tokens)?;
            if let (Some(folder), Output::Episode(episode)) = (kept_in, &output) {
                prepare_folder(&folder).and_then(|()| solver::write_pictures(&folder, episode))?;
                body["specflow"]["pictures"] = folder.to_string_lossy().into();
            }
            Ok(body)
        };
        Ok((work, Box::new(finish)))
    }

    fn is_read(&self, path: &Path) -> bool {
        self.all_pictures.as_ref().is_some_and(|pictures| pictures.contains(&location(path)))
    }

    /// There is none without `--out`.
    fn episode_folder(&self, name: &Path) -> Result<Option<PathBuf>> {
        let Some(folder) = self.under_out(name)? else { return Ok(None) };
        ensure!(!folder.is_symlink(), "{} is a link", folder.display());
        if let Some(path) = solver::artifacts(&folder).find(|path| self.is_read(path)) {
            bail!("the episode's pictures would replace {}, which a row reads", path.display());
        }
        Ok(Some(folder))
    }

    fn under_out(&self, name: &Path) -> Result<Option<PathBuf>> {
        let Some(out) = &self.folders.out else { return Ok(None) };
        let path = out.join(name);
        let mut folders = path.ancestors().skip(1).take_while(|folder| folder != out);
        ensure!(
            stays_inside(name) && !folders.any(Path::is_symlink),
            "the output {name:?} must stay inside --out: it may not be absolute, or lead through `..` or a link"
        );
        Ok(Some(path))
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
