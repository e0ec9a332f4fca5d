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
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use crate::cli::model::{ModelArguments, ServiceArguments};
use crate::digest::random_seed;
use crate::engine::{EditRequest, EpisodeRequest, GenerateRequest, Latent, Model, Request, Service, StopFilter};
use crate::picture::{self, Frame};
use crate::solver::{FlowOverrides, Overrides, Problem, Report, set_field};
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

/// Sets the fields that a JSON object names. They are those of a batch's rows.
fn with_fields<T: Serialize + DeserializeOwned>(mut settings: T, fields: &str) -> Result<T> {
    for (name, value) in serde_json::from_str::<Map<_, _>>(fields)? {
        let is_known = set_field(&mut settings, &name, value).with_context(|| format!("bad `{name}`"))?;
        ensure!(is_known, "there is no setting `{name}`");
    }
    Ok(settings)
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
    service: ServiceArguments,
}

#[pyclass(frozen)]
struct Engine {
    service: Service,
    model: Model,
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
            let Options { model, service } = parse_flags(flags)?;
            let ((devices, limits), model) = (service.choose()?, model.open(None)?);
            let places = devices.len() * limits.max_num_seqs;
            Ok(Self { service: Service::start(&devices, &model, limits)?, model, places })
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
            let (manifest, overrides) = (&self.model.manifest, with_fields(Overrides::default(), settings)?);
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

    fn chat(
        &self,
        python: Python,
        prompt: &str,
        pictures: Vec<Picture>,
        sampling: &str,
        seed: Option<u64>,
        stop: Vec<String>,
    ) -> PyResult<Call> {
        detached(python, || {
            let (sampling, seed) = (with_fields(self.service.sampling(), sampling)?, seed.unwrap_or_else(random_seed));
            let pictures = pictures.iter().map(Picture::decode).collect::<Result<_>>()?;
            let request = GenerateRequest::new(pictures, prompt, sampling, sampling.max_tokens());
            Ok(self.call(GenerateRequest { seed, stop: StopFilter::new(stop)?, ..request }, move |output| {
                let mut fields = serde_json::to_value(output)?;
                fields["seed"] = seed.into();
                Ok((fields.to_string(), Vec::new()))
            }))
        })
    }

    /// `size` is a width and a height, and `latents` a shape and its values.
    fn edit(
        &self,
        python: Python,
        prompt: &str,
        pictures: Vec<Picture>,
        settings: &str,
        size: (Option<u32>, Option<u32>),
        latents: Option<(Vec<usize>, Vec<f32>)>,
    ) -> PyResult<Call> {
        detached(python, || {
            let (manifest, overrides) = (&self.model.manifest, with_fields(FlowOverrides::default(), settings)?);
            let settings = overrides.apply(manifest.settings().flow)?;
            let known = json!({"settings": settings, "warnings": manifest.untrained_flow(&settings)});
            EditRequest::check_picture_count(pictures.len())?;
            let pictures = pictures.iter().map(Picture::decode).collect::<Result<_>>()?;
            let mut request =
                EditRequest { width: size.0, height: size.1, ..EditRequest::new(pictures, prompt, settings) };
            if let Some((shape, values)) = latents {
                ensure!(manifest.start == crate::engine::Start::Noise, "this model does not start from latents");
                request.noise = Some(unpack(self.service.latent_size(&request)?, &shape, &values)?);
            }
            Ok(self.call(request, move |output| {
                let mut fields: Value = known.clone();
                (fields["seconds"], fields["flops"]) = (output.seconds.into(), output.flops.into());
                Ok((fields.to_string(), vec![pixels(&output.picture)]))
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
    use super::{Call, Engine, Error, film_strip, main};
}
