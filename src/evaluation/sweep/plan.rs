//! Which settings a sweep tries. All of them are checked before any is run.

use anyhow::{Context, Result, ensure};
use itertools::{Itertools, iproduct};
use serde::Serialize;

use crate::engine::{Mode, Model, Settings};
use crate::evaluation::Levels;
use crate::flow::Schedule;
use crate::solver::Overrides;
use crate::tasks::{Family, Task};
use crate::weights::Folder;

pub const MAX_VARIANTS: usize = 256;

/// The values to try. They double as command-line flags.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Sweep (lists are separated by commas)")]
pub struct Axes {
    /// Folders, hub ids or built-in names; without --grid, all but the first run only at their defaults
    #[arg(long, value_delimiter = ',', default_value = "nano")]
    pub model: Vec<String>,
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
    #[serde(skip)]
    pub(super) overrides: Overrides,
    /// Whether the model was trained for all these settings.
    #[serde(skip)]
    pub(super) trained: bool,
}

/// The hop limit and the seed differ from level to level.
fn swept_settings<S: serde::Serializer>(settings: &Settings, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(Change::all_of(settings).map(|change| (change.words().0, change)))
}

pub struct Plan {
    pub(super) models: Vec<(String, Model)>,
    pub(super) tasks: Vec<Task>,
    pub(super) sizes: Vec<usize>,
    pub(super) count: usize,
    pub variants: Vec<Variant>,
}

impl Plan {
    pub fn new(axes: &Axes) -> Result<Self> {
        let mut plan = Self {
            models: Vec::new(),
            tasks: axes.task.iter().copied().unique().collect(),
            sizes: axes.size.iter().copied().sorted().dedup().collect(),
            count: axes.count as usize,
            variants: Vec::new(),
        };
        for (&task, &size) in iproduct!(&plan.tasks, &plan.sizes) {
            Levels::generate(Family::new(task, size), axes.seed, plan.count)?;
        }
        let (names, combinations) = (axes.model.iter().unique().collect_vec(), axes.combinations()?);
        let others = if axes.grid { &combinations[..] } else { &combinations[..1] };
        check_size(combinations.len() + others.len() * names.len().saturating_sub(1))?;
        for name in names {
            let (model, is_first) = (Model::open(Folder::locate(name)?)?, plan.models.is_empty());
            ensure!(model.draws, "{name} is only a language model, and cannot solve levels");
            let variants = if is_first { &combinations } else { others }
                .iter()
                .map(|changes| axes.variant(name, &model, is_first, changes))
                .collect::<Result<Vec<_>>>()?;
            plan.variants.extend(variants.into_iter().unique_by(|variant| variant.label.clone()));
            plan.models.push((name.clone(), model));
        }
        Ok(plan)
    }

    pub fn episodes(&self) -> usize {
        self.variants.len() * self.tasks.len() * self.sizes.len() * self.count
    }
}

impl Axes {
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

    fn variant(&self, name: &str, model: &Model, is_first_model: bool, changes: &[Change]) -> Result<Variant> {
        let mut overrides = Overrides { max_hops: self.max_hops, ..Overrides::default() };
        overrides.flow.seed = self.seed;
        changes.iter().for_each(|change| change.apply(&mut overrides));
        let settings = overrides.apply(model.manifest.settings()).with_context(|| format!("cannot sweep {name}"))?;
        let defaults = Change::all_of(&model.manifest.settings());
        let differences = (!is_first_model)
            .then(|| ("model", name.to_owned()))
            .into_iter()
            .chain(changes.iter().filter(|change| !defaults.contains(change)).map(|change| change.words()))
            .collect_vec();
        let label = differences.iter().map(|(setting, value)| format!("{setting} {value}")).join(", ");
        Ok(Variant {
            model: name.into(),
            label: if label.is_empty() { "defaults".into() } else { label },
            varied: differences.iter().map(|(setting, _)| *setting).collect(),
            trained: model.manifest.untrained(&settings, None).is_empty(),
            settings,
            overrides,
        })
    }
}

fn check_size(variants: usize) -> Result<()> {
    ensure!(variants <= MAX_VARIANTS, "the sweep has {variants} combinations, past the limit of {MAX_VARIANTS}");
    Ok(())
}
