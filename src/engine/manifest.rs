//! `specflow.json`: the parts of a model, its sampler's settings, and what it was trained for.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{Condition, FlowSettings, Mode, Settings};
use crate::flow::Schedule;
use crate::tasks::Task;
use crate::weights::Folder;

pub(super) const FILE_NAME: &str = "specflow.json";
const VERSION: u64 = 1;
pub(super) const GUIDE_FIELD: &str = "{guide}";
pub(super) const PICTURES_FIELD: &str = "{pictures}";
const QUESTION_FIELD: &str = "{question}";

/// Where a hop's flow starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Start {
    Workspace,
    /// The previous workspace is the reference picture.
    Noise,
}

/// What a model can look at.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Pictures {
    #[default]
    Any,
    /// Only levels, as our renderer draws them.
    Tiles,
}

/// The values of each setting that the weights were trained for. A missing one means the model's default alone.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Trained {
    mode: Option<Vec<Mode>>,
    block: Option<Vec<usize>>,
    bands: Option<Vec<Vec<usize>>>,
    schedule: Option<Vec<Schedule>>,
    condition: Option<Vec<Condition>>,
    /// These three are the lowest and the highest value.
    steps: Option<[usize; 2]>,
    guidance: Option<[f32; 2]>,
    level_side: Option<[usize; 2]>,
    /// Whether a level's query may be worded in any way.
    #[serde(default)]
    reworded_queries: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Manifest {
    #[serde(rename = "version")]
    _version: u64,
    /// The parts: folders beside the file, or hub ids.
    pub controller: Option<String>,
    pub transformer: String,
    pub text_encoder: String,
    /// The text encoder's tokenizer and picture settings, if they lie apart from it.
    pub processor: Option<String>,
    /// The controller's tokenizer and picture settings, if they lie apart from it.
    pub controller_processor: Option<String>,
    pub vae: Option<String>,
    pub scheduler: Option<String>,
    /// The parts need only their configs, and results mean nothing: for timing.
    #[serde(default)]
    pub random_weights: bool,
    /// Each is `FILE[:STRENGTH]`.
    #[serde(default)]
    pub(super) loras: Vec<String>,
    #[serde(default)]
    pub(super) controller_loras: Vec<String>,

    /// A named adapter for each task, which its levels get unless they name another.
    #[serde(default)]
    pub task_loras: BTreeMap<String, String>,

    pub start: Start,
    #[serde(skip)]
    defaults: Settings,
    pub(super) condition_template: String,
    #[serde(default)]
    pub(super) condition_skip: usize,
    #[serde(default)]
    pub(super) picture_template: String,

    /// In pixels: the workspace, the text encoder's copy of it, and at most the controller's.
    pub workspace_area: Option<u32>,
    pub encoder_area: Option<u32>,
    pub view_area: Option<u32>,

    #[serde(default)]
    pub pictures: Pictures,
    /// The controller's query for each task, by the task's name.
    #[serde(default)]
    pub prompts: BTreeMap<String, String>,
    /// The edit's prompt in image mode, by the task's name.
    #[serde(default)]
    pub image_prompts: BTreeMap<String, String>,
    /// What a question about a picture is wrapped in.
    question_prompt: Option<String>,
    #[serde(default)]
    trained: Trained,
}

impl Manifest {
    pub fn read(folder: &Folder) -> Result<Self> {
        Self::parse(folder.json(FILE_NAME)?).with_context(|| format!("cannot use {}", folder.join(FILE_NAME)))
    }

    pub(crate) fn parse(fields: Map<String, Value>) -> Result<Self> {
        let version = fields.get("version").unwrap_or(&Value::Null);
        ensure!(*version == VERSION, "its version is {version}, and this build reads version {VERSION}");
        let known = serde_json::to_value(Settings::default())?;
        let is_setting = |(name, _): &(String, Value)| known.get(name).is_some() && name != "seed";
        let (mut settings, own): (Map<_, _>, Map<_, _>) = fields.into_iter().partition(is_setting);
        // A misspelt setting shows here, as an unknown field, before it is missed.
        let mut manifest: Self = serde_json::from_value(own.into())?;
        let flow = FlowSettings::take(&mut settings, 0, None)?;
        manifest.defaults = Settings::take(&mut settings, flow)?;
        for task in manifest.task_loras.keys() {
            ensure!(Task::from_str(task, false).is_ok(), "task_loras names {task:?}, which is no task");
        }
        let takes_question = |prompt: &String| prompt.contains(QUESTION_FIELD);
        ensure!(manifest.question_prompt.iter().all(takes_question), "question_prompt needs a {QUESTION_FIELD}");
        ensure!(
            manifest.condition_template.matches(GUIDE_FIELD).count() == 1,
            "condition_template needs one {GUIDE_FIELD}"
        );
        manifest.settings().check()?;
        Ok(manifest)
    }

    /// The model's defaults.
    pub fn settings(&self) -> Settings {
        self.defaults.clone()
    }

    pub fn takes_reworded_queries(&self) -> bool {
        self.trained.reworded_queries
    }

    pub fn question(&self, question: &str) -> String {
        self.question_prompt.as_deref().unwrap_or(QUESTION_FIELD).replace(QUESTION_FIELD, question)
    }

    /// A sentence for each flow setting that the model was not trained for.
    pub fn untrained_flow(&self, settings: &FlowSettings) -> Vec<String> {
        let (trained, own, banded) = (&self.trained, &self.defaults.flow, settings.schedule != Schedule::Dense);
        let notes = [
            self.random_weights.then(|| "the model's weights are random".into()),
            unlisted("block", &settings.block, &trained.block, own.block).filter(|_| banded),
            unlisted("bands", &settings.bands, &trained.bands, own.bands.clone()).filter(|_| banded),
            unlisted("schedule", &settings.schedule, &trained.schedule, own.schedule),
            outside("steps", settings.steps, trained.steps.unwrap_or([own.steps; 2])),
            outside("guidance", settings.guidance, trained.guidance.unwrap_or([own.guidance; 2])),
        ];
        notes.into_iter().flatten().collect()
    }

    /// Warnings for an episode's settings and a level's sides that the model was not trained for.
    pub fn untrained(&self, settings: &Settings, level_sides: Option<[usize; 2]>) -> Vec<String> {
        let trained = &self.trained;
        let mut notes = vec![unlisted("mode", &settings.mode, &trained.mode, self.defaults.mode)];
        if settings.mode != Mode::Text {
            notes.push(unlisted("condition", &settings.condition, &trained.condition, self.defaults.condition));
            notes.extend(self.untrained_flow(&settings.flow).into_iter().map(Some));
        }
        let sides = level_sides.zip(trained.level_side);
        notes.push(
            sides.and_then(|(sides, range)| sides.into_iter().find_map(|side| outside("level side", side, range))),
        );
        notes.into_iter().flatten().collect()
    }
}

fn note(name: &str, value: &str, known: &str) -> String {
    format!("the model was not trained for {name} {value}, only for {known}")
}

fn unlisted<T: PartialEq + Serialize>(name: &str, value: &T, known: &Option<Vec<T>>, default: T) -> Option<String> {
    let spell = |value: &T| serde_json::json!(value).to_string().replace(['"', '[', ']'], "");
    let known = known.as_deref().unwrap_or(std::slice::from_ref(&default));
    (!known.contains(value))
        .then(|| note(name, &spell(value), &known.iter().map(spell).collect::<Vec<_>>().join(" or ")))
}

fn outside<T: PartialOrd + ToString>(name: &str, value: T, [low, high]: [T; 2]) -> Option<String> {
    let known = if low == high { low.to_string() } else { [low.to_string(), high.to_string()].join(" to ") };
    (value < low || value > high).then(|| note(name, &value.to_string(), &known))
}
