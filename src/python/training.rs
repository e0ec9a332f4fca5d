//! The engine's rules for manifests, pictures, prompts and thoughts, as `specflow-train` calls them.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow};
use clap::{Parser, ValueEnum};
use image::RgbImage;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use serde_json::{Map, Value};

use super::{Picture, Pixels, detached, parse_flags, pixels};
use crate::dataset::{Dataset, Options};
use crate::engine::{self, Inspector, Limits, Manifest, Mode, Model, Settings};
use crate::models::prompt::Prompt;
use crate::picture;
use crate::solver::{enlarged, enlarged_size, level_query};
use crate::tasks::Task;
use crate::weights::{Folder, Lora};

/// Runs `work` on a thread of its own. A data loader's workers are forked, and the threads of rayon's global pool do not
/// come with them, so work that was sent there would never end.
fn fork_safe<T: Send>(python: Python, work: impl FnOnce() -> Result<T> + Send) -> PyResult<T> {
    detached(python, || rayon::ThreadPoolBuilder::new().num_threads(1).build()?.install(work))
}

/// [`Pixels`] from Python.
#[derive(FromPyObject)]
pub(super) struct Rgb(u32, u32, PyBackedBytes);

impl Rgb {
    pub fn image(&self) -> Result<RgbImage> {
        RgbImage::from_raw(self.0, self.1, self.2.to_vec()).context("the picture has too few bytes for its size")
    }
}

/// What the lines of a thought tell the engine to do.
#[pyclass(frozen, get_all, module = "specflow")]
pub(super) struct Thought {
    guide: String,
    actions: Vec<String>,
    detail: String,
    plan: Option<Vec<String>>,
    answer: Option<String>,
    done: bool,
}

#[pymethods]
impl Thought {
    #[new]
    fn new(text: &str) -> Self {
        let engine::Thought { guide, actions, detail, plan, answer, done } = engine::Thought::parse(text);
        Self { guide, actions, detail: format!("{detail:?}").to_lowercase(), plan, answer, done }
    }
}

/// The token ids, which of them stand for pictures, and the pictures as the vision tower takes them.
type Tokens = (Vec<u32>, Vec<bool>, Vec<Pixels>);

#[pyclass(frozen)]
pub(super) struct Preprocessor {
    inspector: Inspector,
    manifest: Manifest,
    settings: Settings,
}

fn tokens(prompt: &Prompt) -> Tokens {
    let (ids, is_picture) = prompt.keys.iter().map(|key| (key.text().unwrap_or(0), key.text().is_none())).unzip();
    (ids, is_picture, prompt.pixels().map(pixels).collect())
}

impl Preprocessor {
    /// A level's tiles are enlarged towards this, and other pictures not at all.
    fn tile_area(&self, is_level: bool) -> Option<u32> {
        self.manifest.workspace_area.filter(|_| is_level)
    }
}

#[pymethods]
impl Preprocessor {
    /// `manifest` takes the place of the folder's own. The parts need no weights.
    #[new]
    fn new(python: Python, folder: PathBuf, manifest: &str) -> PyResult<Self> {
        fork_safe(python, || {
            let manifest = Manifest::parse(serde_json::from_str(manifest)?)?;
            let model = Model::new(Folder::new(folder).with_random_weights(), manifest.clone());
            Ok(Self { inspector: Inspector::new(&model, Limits::default())?, settings: manifest.settings(), manifest })
        })
    }

    fn workspace_size(&self, python: Python, size: (u32, u32), is_level: bool) -> PyResult<(u32, u32)> {
        detached(python, || {
            self.inspector.workspace_size(enlarged_size(size, self.tile_area(is_level)), &self.settings)
        })
    }

    fn workspace(&self, python: Python, picture: Picture, is_level: bool) -> PyResult<Pixels> {
        fork_safe(python, || {
            let picture = enlarged(picture.decode()?, self.tile_area(is_level));
            Ok(pixels(&*self.inspector.workspace(picture, &self.settings)?))
        })
    }

    fn question(&self, text: &str) -> String {
        self.manifest.question(text)
    }

    /// `prompt` is a user's own wording, if there is one.
    fn level_query(&self, python: Python, task: &str, prompt: Option<&str>, image_mode: bool) -> PyResult<String> {
        detached(python, || {
            let task = Task::from_str(task, true).map_err(|error| anyhow!(error))?;
            let mode = if image_mode { Mode::Image } else { Mode::Specflow };
            Ok(level_query(task, prompt, true, mode, &self.manifest, &mut Vec::new()))
        })
    }

    fn trace_text(&self, python: Python, query: &str, thoughts: Vec<String>) -> PyResult<String> {
        detached(python, || self.inspector.trace_text(query, thoughts, &self.settings))
    }

    fn controller_prompt(&self, python: Python, query: &str, trace: Vec<String>, shown: Vec<Rgb>) -> PyResult<Tokens> {
        fork_safe(python, || {
            let workspaces = shown.iter().map(Rgb::image).collect::<Result<_>>()?;
            Ok(tokens(&*self.inspector.controller_prompt(query, trace, workspaces, &self.settings)?))
        })
    }

    fn thought_ids(&self, python: Python, text: &str) -> PyResult<Vec<u32>> {
        fork_safe(python, || self.inspector.thought_ids(text))
    }

    fn condition_prompt(&self, python: Python, text: String, workspace: Rgb) -> PyResult<Tokens> {
        fork_safe(python, || Ok(tokens(&*self.inspector.condition_prompt(text, workspace.image()?, &self.settings)?)))
    }
}

/// A `specflow.json` that has every field.
pub(super) fn manifest_json(manifest: &Manifest) -> Result<String> {
    // By way of text, a guidance of 4.1 does not become 4.0999999.
    let mut fields: Map<String, Value> = serde_json::from_str(&serde_json::to_string(&manifest.settings())?)?;
    fields.remove("seed");
    fields.append(&mut serde_json::from_str(&serde_json::to_string(manifest)?)?);
    Ok(Value::Object(fields).to_string())
}

/// Checks the JSON of a `specflow.json`, and returns it with every field.
#[pyfunction]
pub(super) fn complete_manifest(python: Python, fields: &str) -> PyResult<String> {
    detached(python, || manifest_json(&Manifest::parse(serde_json::from_str(fields)?)?))
}

/// The path and the strength in `FILE[:STRENGTH]`.
#[pyfunction]
pub(super) fn parse_lora(python: Python, name: &str) -> PyResult<(PathBuf, f32)> {
    detached(python, || name.parse().map(|Lora { path, strength }| (path, strength)))
}

/// Where a part that a model's folder names lies on disk.
#[pyfunction]
pub(super) fn download(python: Python, folder: PathBuf, part: &str) -> PyResult<PathBuf> {
    detached(python, || Folder::new(folder).part(part)?.download())
}

#[pyfunction]
pub(super) fn read_picture(python: Python, picture: Picture) -> PyResult<Pixels> {
    fork_safe(python, || Ok(pixels(&picture.decode()?)))
}

#[pyfunction]
pub(super) fn picture_size(python: Python, picture: Picture) -> PyResult<(u32, u32)> {
    detached(python, || match &picture {
        Picture::Content(bytes) => picture::upright_size(bytes),
        Picture::Path(path) => picture::with_bytes(path, picture::upright_size),
    })
}

#[derive(Parser)]
#[command(no_binary_name = true, disable_help_flag = true)]
struct DatasetFlags {
    #[command(flatten)]
    options: Options,
}

/// What `specflow dataset` prints with these flags.
#[pyfunction]
pub(super) fn dataset(python: Python, flags: Vec<OsString>) -> PyResult<Vec<u8>> {
    fork_safe(python, || {
        let mut rows = Vec::new();
        Dataset::new(parse_flags::<DatasetFlags>(flags)?.options)?.stream(&mut rows, |_| {})?;
        Ok(rows)
    })
}
