//! The extension module `specflow._native`. `python/specflow` wraps it in the API that users call.

mod networks;
mod training;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use image::RgbImage;
use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use serde_json::Value;

use crate::cli::model::{AdapterArguments, ModelArguments, ServiceArguments};
use crate::digest::random_seed;
use crate::engine::{EpisodeRequest, Latent, Request, Service, Start, user_message};
use crate::openai::read_conversation;
use crate::picture::{self, Frame};
use crate::solver::{EditOverrides, EditReport, Fields, Overrides, Problem, ReplyOverrides, ReplyReport, Report};
use crate::tasks::Level;

pyo3::create_exception!(specflow, Error, PyException, "Bad input, or a request that failed.");

/// Runs `work` without the GIL.
fn detached<T: Send>(python: Python, work: impl FnOnce() -> Result<T> + Send) -> PyResult<T> {
    python.detach(work).map_err(|error| Error::new_err(format!("{error:#}")))
}

fn parse_flags<T: Parser>(flags: Vec<OsString>) -> Result<T> {
    let without_prefix = |text: String| anyhow::anyhow!("{}", text.trim_start_matches("error: ").trim_end());
    T::try_parse_from(flags).map_err(|error| without_prefix(error.to_string()))
}

/// A width, a height and rows of RGB.
type Pixels = (u32, u32, Vec<u8>);

fn pixels(picture: &RgbImage) -> Pixels {
    (picture.width(), picture.height(), picture.to_vec())
}

/// A picture file, by its content or its path.
#[derive(FromPyObject)]
enum Picture {
    Content(pyo3::pybacked::PyBackedBytes),
    Path(PathBuf),
}

impl Picture {
    fn decode(&self) -> Result<RgbImage> {
        match self {
            Self::Content(bytes) => picture::decode(bytes),
            Self::Path(path) => picture::open(path),
        }
    }
}

/// A level's text, a picture file's content, or the path of either.
#[derive(FromPyObject)]
enum Source {
    Text(String),
    File(Picture),
}

/// Lets `take` have the fields of a JSON object, which are those of a batch's row. It must leave none.
fn with_fields<T>(object: &str, take: impl FnOnce(&mut Fields) -> Result<T>) -> Result<T> {
    let mut fields = Fields::new(serde_json::from_str(object)?)?;
    let taken = take(&mut fields)?;
    fields.finish().map(|()| taken)
}

/// A result's fields as JSON, and its pictures.
type Finished = (String, Vec<Pixels>);

/// A request under way. Dropping it cancels the request.
#[pyclass(frozen)]
struct Call(Box<dyn Fn(Duration) -> Option<Result<Finished>> + Send + Sync>);

#[pymethods]
impl Call {
    /// Gives nothing if the request has not ended in time.
    fn wait(&self, python: Python, seconds: f64) -> PyResult<Option<Finished>> {
        detached(python, || self.0(Duration::try_from_secs_f64(seconds)?).transpose())
    }
}

#[derive(Parser)]
#[command(no_binary_name = true, disable_help_flag = true)]
struct Options {
    #[command(flatten)]
    model: ModelArguments,
    #[command(flatten)]
    adapters: AdapterArguments,
    #[command(flatten)]
    service: ServiceArguments,
}

#[pyclass(frozen)]
struct Engine {
    service: Service,
    /// The most requests that run at once.
    #[pyo3(get)]
    places: usize,
}

impl Engine {
    fn call<R: Request>(
        &self,
        request: R,
        finish: impl Fn(R::Output) -> Result<Finished> + Send + Sync + 'static,
    ) -> Call {
        let handle = self.service.spawn(request);
        Call(Box::new(move |timeout| Some(handle.wait_for(timeout)?.and_then(&finish))))
    }
}

#[pymethods]
impl Engine {
    /// `flags` are those of `specflow batch` for the model and the device.
    #[new]
    fn new(python: Python, flags: Vec<OsString>) -> PyResult<Self> {
        detached(python, || {
            let Options { model, adapters, service } = parse_flags(flags)?;
            let ((devices, limits), model) = (service.choose()?, adapters.add_to(model.open(None)?));
            Service::start(&devices, &model, limits).map(|service| Self { places: service.places(), service })
        })
    }

    fn solve(
        &self,
        python: Python,
        source: Source,
        prompt: Option<&str>,
        settings: &str,
        forced: (Vec<String>, BTreeMap<usize, Picture>),
    ) -> PyResult<Call> {
        detached(python, || {
            let manifest = &self.service.model().manifest;
            let overrides = with_fields(settings, |fields| fields.overlay(Overrides::default()))?;
            let problem = match source {
                Source::Text(text) => {
                    let level =
                        Level::parse_one(&text).context("a str is read as a level's text, and a Path as a file");
                    Problem::level(level?, prompt, manifest, &overrides)
                }
                Source::File(Picture::Path(path)) => Problem::read(&path, prompt, manifest, &overrides),
                Source::File(content) => Problem::picture(content.decode()?, prompt, manifest, &overrides),
            }?;
            let (forced_thoughts, pictures) = forced;
            let decode = |(hop, picture): (usize, Picture)| Ok((hop, Arc::new(picture.decode()?)));
            let forced_pictures = pictures.into_iter().map(decode).collect::<Result<_>>()?;
            let request =
                EpisodeRequest { record_pictures: true, forced_thoughts, forced_pictures, ..problem.request() };
            let platform = self.service.platform();
            Ok(self.call(request, move |output| {
                let recordings = output.hops.iter().flat_map(|hop| &hop.recording);
                let pictures = recordings.map(|recording| pixels(&recording.picture)).collect();
                Ok((serde_json::to_string(&Report::new(&problem, &output, platform))?, pictures))
            }))
        })
    }

    /// The settings may have `messages`, which take the place of the prompt.
    fn chat(&self, python: Python, prompt: &str, pictures: Vec<Picture>, settings: &str) -> PyResult<Call> {
        detached(python, || {
            let mut shared = Overrides::default();
            shared.flow.seed = random_seed();
            let (messages, (reply, shared)) = with_fields(settings, |fields| {
                Ok((fields.optional::<Vec<Value>>("messages")?, ReplyOverrides::default().overlaid(shared, fields)?))
            })?;
            let messages = match messages {
                Some(messages) => read_conversation(&messages, Some(".".as_ref()))?,
                None => user_message(pictures.iter().map(Picture::decode).collect::<Result<_>>()?, prompt),
            };
            let (request, platform) =
                (reply.request(messages, &shared, self.service.sampling())?, self.service.platform());
            Ok(self.call(request, move |output| {
                Ok((serde_json::to_string(&ReplyReport { output: &output, platform })?, Vec::new()))
            }))
        })
    }

    /// `latents` is a shape and its values.
    fn edit(
        &self,
        python: Python,
        prompt: &str,
        pictures: Vec<Picture>,
        settings: &str,
        latents: Option<(Vec<usize>, Vec<f32>)>,
    ) -> PyResult<Call> {
        detached(python, || {
            let (manifest, platform) = (self.service.model().manifest.clone(), self.service.platform());
            let overrides = with_fields(settings, |fields| fields.overlay(EditOverrides::default()))?;
            let decode = || pictures.iter().map(Picture::decode).collect();
            let mut request = overrides.request(prompt, &manifest, pictures.len(), decode)?;
            if let Some((shape, values)) = latents {
                ensure!(manifest.start == Start::Noise, "this model does not start from latents");
                request.noise = Some(unpack(self.service.latent_size(&request)?, &shape, &values)?);
            }
            Ok(self.call(request, move |output| {
                let report = EditReport::new(None, &output, platform, &manifest);
                Ok((serde_json::to_string(&report)?, output.pictures().map(pixels).collect()))
            }))
        })
    }
}

fn unpack(size @ [height, width]: [usize; 2], shape: &[usize], values: &[f32]) -> Result<Latent> {
    let tokens = height * width / 4;
    let is_packed = matches!(*shape, [1, rows, cols] if rows == tokens && cols % 4 == 0 && rows * cols == values.len());
    ensure!(is_packed, "`latents` has the shape {shape:?}, and this edit needs [1, {tokens}, 4 x channels]");
    Ok(Latent::from_packed(size, values))
}

/// Each frame is a picture and its caption.
#[pyfunction]
fn film_strip(python: Python, frames: Vec<(Picture, String)>) -> PyResult<Pixels> {
    detached(python, || {
        let pictures: Vec<_> = frames.iter().map(|(picture, _)| picture.decode()).collect::<Result<_>>()?;
        let frame = |(picture, (_, caption))| Frame { picture, caption };
        Ok(pixels(&picture::film_strip(&pictures.iter().zip(frames).map(frame).collect::<Vec<_>>())))
    })
}

/// For a caller that spreads a batch over engines, none of which sees every row.
#[pyfunction]
fn unique_names(row: Vec<u8>) -> Vec<(&'static str, u64, String)> {
    crate::batch::unique_names(row)
}

#[pyfunction]
fn main(python: Python, words: Vec<OsString>) -> u8 {
    python.detach(|| crate::cli::main(words))
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::networks::Networks;
    #[pymodule_export]
    use super::training::{
        Preprocessor, Thought, complete_manifest, dataset, download, parse_lora, picture_size, read_picture,
    };
    #[pymodule_export]
    use super::{Call, Engine, Error, film_strip, main, unique_names};
}
