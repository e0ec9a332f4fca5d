//! Which settings a sweep tries. All of them are checked before any is run.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use itertools::{Itertools, iproduct};
use serde::Serialize;

use super::subject::Subject;
use crate::engine::{Mode, Model, Settings};
use crate::evaluation::benchmark::{BenchmarkFlags, question_settings};
use crate::flow::Schedule;
use crate::solver::Overrides;
use crate::tasks::Task;
use crate::weights::{Folder, Lora};

pub const MAX_VARIANTS: usize = 256;
/// In a list of LoRAs, the model without one.
const NO_LORA: &str = "none";

/// The values to try. They double as command-line flags.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Sweep (lists are separated by commas)")]
pub struct Axes {
    /// A folder or a file of levels, in place of generated ones
    #[arg(conflicts_with_all = ["task", "size", "count"])]
    pub levels: Option<PathBuf>,
    #[command(flatten)]
    pub benchmark: BenchmarkFlags,
    /// Ask for each level's solution in these words
    #[arg(long)]
    pub prompt: Option<String>,
    /// Folders, hub ids or built-in names; without --grid, all but the first run only at their defaults
    #[arg(long, value_delimiter = ',', default_value = "nano")]
    pub model: Vec<String>,
    /// LoRAs for the flow, each tried alone; `none` is the model without one
    #[arg(long, value_delimiter = ',', value_name = "FILE[:STRENGTH]")]
    pub lora: Vec<String>,
    /// LoRAs for the controller, each tried alone; `none` is the model without one
    #[arg(long, value_delimiter = ',', value_name = "FILE[:STRENGTH]")]
    pub controller_lora: Vec<String>,
    /// When each band opens
    #[arg(long, value_delimiter = ',', ignore_case = true)]
    pub schedule: Vec<Schedule>,
    /// Euler steps in a hop
    #[arg(long, value_delimiter = ',')]
    pub steps: Vec<usize>,
    /// Classifier-free guidance; 1 turns it off
    #[arg(long, value_delimiter = ',')]
    pub guidance: Vec<f32>,
    /// The sides of a DCT block: 4, 8 or 16
    #[arg(long, value_delimiter = ',')]
    pub block: Vec<usize>,
    /// What the controller sees at each hop
    #[arg(long, value_delimiter = ',', ignore_case = true)]
    pub mode: Vec<Mode>,
    /// Try every combination, 256 at most, and not one setting at a time
    #[arg(long)]
    pub grid: bool,
    /// Each setting runs on each of these tasks
    #[arg(long, value_delimiter = ',', ignore_case = true, default_value = "maze")]
    pub task: Vec<Task>,
    /// The sides of the levels, which are the plots' depth
    #[arg(long, value_delimiter = ',', default_value = "4,6,8")]
    pub size: Vec<usize>,
    /// Levels of each task and size; every setting gets the same ones
    #[arg(long, default_value_t = 20, value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    pub count: u32,
    /// The most hops in an episode [default: 12 and half the level's cells]
    #[arg(long)]
    pub max_hops: Option<usize>,
    /// Seeds the levels and whatever else is random
    #[arg(long, default_value_t = 0)]
    pub seed: u64,
}

/// One setting with one value.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(untagged)]
enum Change {
    Schedule(Schedule),
    Steps(usize),
    Guidance(f32),
    Block(usize),
    Mode(Mode),
}

impl Change {
    fn apply(self, overrides: &mut Overrides) {
        match self {
            Self::Schedule(schedule) => overrides.flow.schedule = Some(schedule),
            Self::Steps(steps) => overrides.flow.steps = Some(steps),
            Self::Guidance(guidance) => overrides.flow.guidance = Some(guidance),
            Self::Block(block) => overrides.flow.block = Some(block),
            Self::Mode(mode) => overrides.mode = Some(mode),
        }
    }

    /// The changes that would give these settings.
    fn all_of(settings: &Settings) -> [Self; 5] {
        let flow = &settings.flow;
        [
            Self::Schedule(flow.schedule),
            Self::Steps(flow.steps),
            Self::Guidance(flow.guidance),
            Self::Block(flow.block),
            Self::Mode(settings.mode),
        ]
    }

    /// The setting and the value, as the flags spell them.
    fn words(self) -> (&'static str, String) {
        match self {
            Self::Schedule(schedule) => ("schedule", format!("{schedule:?}").to_lowercase()),
            Self::Steps(steps) => ("steps", steps.to_string()),
            Self::Guidance(guidance) => ("guidance", guidance.to_string()),
            Self::Block(block) => ("block", block.to_string()),
            Self::Mode(mode) => ("mode", format!("{mode:?}").to_lowercase()),
        }
    }
}

/// A model with one value of each setting.
#[derive(Clone, Debug, Serialize)]
pub struct Variant {
    pub model: String,
    /// How it differs from the first model's defaults, such as `steps 2`; or `defaults`.
    pub label: String,
    /// The names of the settings that differ.
    pub varied: Vec<&'static str>,
    #[serde(serialize_with = "swept_settings")]
    pub settings: Settings,
    /// Every setting that can be varied, with its value.
    #[serde(skip)]
    values: Vec<(&'static str, String)>,
    #[serde(skip)]
    pub(super) overrides: Overrides,
    /// Whether the model was trained for all these settings.
    #[serde(skip)]
    pub(super) trained: bool,
}

impl Variant {
    pub(super) fn value(&self, setting: &str) -> &str {
        self.values.iter().find(|entry| entry.0 == setting).map_or("", |entry| &entry.1)
    }
}

/// What must be loaded anew when it changes: a model, a LoRA for its flow, and one for its controller.
type Weights<'a> = [&'a str; 3];
const WEIGHT_SETTINGS: [&str; 3] = ["model", "lora", "controller-lora"];

fn open([name, lora, controller_lora]: Weights) -> Result<Model> {
    let mut model = Model::open(Folder::locate(name)?)?;
    for (text, loras) in [(lora, &mut model.loras), (controller_lora, &mut model.controller_loras)] {
        if text != NO_LORA {
            let lora: Lora = text.parse()?;
            ensure!(lora.path.exists(), "there is no LoRA at {}", lora.path.display());
            loras.push(lora);
        }
    }
    Ok(model)
}

/// The hop limit and the seed differ from level to level.
fn swept_settings<S: serde::Serializer>(settings: &Settings, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(Change::all_of(settings).map(|change| (change.words().0, change)))
}

pub struct Plan {
    pub(super) models: Vec<(Model, Vec<Variant>)>,
    pub(super) subjects: Vec<Subject>,
    pub(super) prompt: Option<String>,
}

impl Plan {
    pub fn new(axes: &Axes) -> Result<Self> {
        let (all_weights, combinations, mut models) = (axes.weights(), axes.combinations()?, Vec::new());
        let others = if axes.grid { &combinations[..] } else { &combinations[..1] };
        check_size(combinations.len() + others.len() * all_weights.len().saturating_sub(1))?;
        for weights in all_weights {
            let model = open(weights)?;
            let variants = if models.is_empty() { &combinations } else { others }
                .iter()
                .map(|changes| axes.variant(weights, &model, changes))
                .collect::<Result<Vec<_>>>()?;
            let only_draws = variants.iter().all(|variant| variant.settings.mode == Mode::Image);
            let model = if only_draws { model.without_controller() } else { model };
            models.push((model, variants.into_iter().unique_by(|variant| variant.label.clone()).collect()));
        }
        Ok(Self { models, subjects: Subject::all(axes)?, prompt: axes.prompt.clone() })
    }

    pub fn variants(&self) -> impl Iterator<Item = &Variant> {
        self.models.iter().flat_map(|(_, variants)| variants)
    }

    pub fn episodes(&self) -> usize {
        self.variants().count() * self.subjects.iter().map(|subject| subject.count).sum::<usize>()
    }
}

impl Axes {
    fn own_weights(&self) -> Weights<'_> {
        [self.model.first().map_or("nano", String::as_str), NO_LORA, NO_LORA]
    }

    /// Without `--grid`, the first is the first model as it is.
    fn weights(&self) -> Vec<Weights<'_>> {
        let own = self.own_weights();
        let [models, loras, controller_loras] = [&self.model, &self.lora, &self.controller_lora]
            .map(|list| list.iter().map(String::as_str).chain(list.is_empty().then_some(NO_LORA)).collect_vec());
        let is_wanted =
            |weights: &Weights| self.grid || weights.iter().zip(own).filter(|(a, b)| **a != *b).count() <= 1;
        let with_own = |list: Vec<_>, own| (!self.grid).then_some(own).into_iter().chain(list).unique().collect_vec();
        let all = iproduct!(with_own(models, own[0]), with_own(loras, own[1]), with_own(controller_loras, own[2]));
        all.map(Weights::from).filter(is_wanted).collect()
    }

    /// Without `--grid`, the first is the defaults.
    fn combinations(&self) -> Result<Vec<Vec<Change>>> {
        let lists: [Vec<_>; 5] = [
            self.schedule.iter().copied().map(Change::Schedule).collect(),
            self.steps.iter().copied().map(Change::Steps).collect(),
            self.guidance.iter().copied().map(Change::Guidance).collect(),
            self.block.iter().copied().map(Change::Block).collect(),
            self.mode.iter().copied().map(Change::Mode).collect(),
        ];
        let lists = lists.into_iter().filter(|list| !list.is_empty());
        if !self.grid {
            return Ok([Vec::new()].into_iter().chain(lists.flatten().map(|change| vec![change])).collect());
        }
        check_size(lists.clone().map(|list| list.len()).fold(1, usize::saturating_mul))?;
        Ok(lists.multi_cartesian_product().collect())
    }

    fn variant(&self, weights: Weights, model: &Model, changes: &[Change]) -> Result<Variant> {
        let (name, mut overrides) = (weights[0], Overrides { max_hops: self.max_hops, ..Overrides::default() });
        overrides.flow.seed = self.seed;
        changes.iter().for_each(|change| change.apply(&mut overrides));
        let asks_questions = self.benchmark.source(self.seed).is_some();
        ensure!(model.draws || asks_questions, "{name} is only a language model, and cannot solve levels");
        let settings = match asks_questions {
            true => question_settings(model, &overrides),
            false => overrides.apply(model.manifest.settings()),
        };
        let settings = settings.with_context(|| format!("cannot sweep {name}"))?;
        let spell = |weights: Weights, settings: &Settings| {
            let loaded = WEIGHT_SETTINGS.into_iter().zip(weights.map(String::from));
            loaded.chain(Change::all_of(settings).map(Change::words)).collect_vec()
        };
        let (values, defaults) = (spell(weights, &settings), spell(self.own_weights(), &model.manifest.settings()));
        let differences = values.iter().filter(|value| !defaults.contains(value)).collect_vec();
        let label = differences.iter().map(|(setting, value)| format!("{setting} {value}")).join(", ");
        Ok(Variant {
            model: name.into(),
            label: if label.is_empty() { "defaults".into() } else { label },
            varied: differences.iter().map(|(setting, _)| *setting).collect(),
            trained: model.manifest.untrained(&settings, None).is_empty(),
            values,
            settings,
            overrides,
        })
    }
}

fn check_size(variants: usize) -> Result<()> {
    ensure!(variants <= MAX_VARIANTS, "the sweep has {variants} combinations, past the limit of {MAX_VARIANTS}");
    Ok(())
}
