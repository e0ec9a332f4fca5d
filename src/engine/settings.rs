//! The choices that shape one episode or edit: a model's defaults, and what a user gives in their place.

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::constraint::Constraint;
use super::declare::declare_settings;
use super::sampling::{Sampling, SamplingOverrides};
use crate::flow::{MAX_STEPS, Schedule, Spectral};
use crate::tasks::Ends;

const MAX_GUIDANCE: f32 = 100.0;
const MAX_HOPS: usize = 10_000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    /// The controller sees only the latest workspace
    #[default]
    Specflow,
    /// No visual thoughts: the controller sees the original picture at every hop
    Text,
    /// Every picture stays in the context
    Accumulate,
    /// No controller: one edit draws the whole route, and the plan is read off the picture
    Image,
}

/// What the flow is conditioned on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Condition {
    /// The latest guide
    #[default]
    Guide,
    /// The query and every thought
    Trace,
}

declare_settings! {
    /// How the flow draws.
    #[derive(Default)]
    pub struct FlowSettings {
        pub seed: u64,
        /// One of the model's named adapters.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub lora: Option<String>,
    }
    #[command(next_help_heading = "Flow (defaults come from the model)")]
    pub struct FlowOverrides {
        /// Seeds whatever is random
        #[arg(long, default_value_t = 0)]
        pub seed: u64,
        /// One of the model's named adapters.
        #[arg(skip)]
        pub lora: Option<String>,
    }
    values {
        /// The side of a DCT block: 4, 8 or 16
        block: usize,
        /// The sides of the bands, rising, such as 2,4,8 [default with --block: a quarter, a half and all of it]
        #[arg(value_delimiter = ',')]
        bands: Vec<usize>,
        /// When each band opens
        #[arg(ignore_case = true)]
        schedule: Schedule,
        /// Euler steps in a hop or an edit
        steps: usize,
        /// The scale of classifier-free guidance (CFG); 1 turns it off
        guidance: f32,
        /// What guidance steers away from
        #[arg(short, allow_hyphen_values = true)]
        negative_prompt: String = String::new(),
    }
    optional {
        /// A fixed shift of the sigmas, in place of the model's scheduler
        shift: f64,
        /// Run the null branch of CFG only at sigmas within these two, such as 0.3,0.9
        #[arg(value_name = "LOW,HIGH", value_parser = interval)]
        guidance_interval: [f32; 2],
        /// Skip all blocks but the first while its residual changes by less than this share, such as 0.24; pictures change
        #[arg(value_name = "THRESHOLD")]
        step_cache: f32,
    }
    switches {
        /// Do not rescale guided tokens to the norm of the conditioned ones
        no_rescale sets rescale = false to false,
        /// Take pictures at their own size
        no_resize sets resize = true to false,
        /// Show the text encoder its pictures without "Picture 1:" labels
        no_picture_labels sets picture_labels = true to false,
        /// Keep every band of the reference pictures at every step
        whole_references sets whole_references = false to true,
    }
}

fn interval(text: &str) -> Result<[f32; 2]> {
    let (low, high) = text.split_once(',').context("it is two sigmas, such as 0.3,0.9")?;
    Ok([low.trim().parse()?, high.trim().parse()?])
}

impl FlowSettings {
    /// A guidance of 1 has no null branch.
    pub(super) fn null_text(&self) -> Option<&str> {
        (self.guidance != 1.0).then_some(&self.negative_prompt)
    }

    pub(super) fn guides_at(&self, sigma: f32) -> bool {
        self.guidance_interval.is_none_or(|[low, high]| (low..=high).contains(&sigma))
    }

    pub fn check(&self) -> Result<Spectral> {
        let Self { steps, guidance, .. } = self;
        ensure!((1..=MAX_STEPS).contains(steps), "steps is {steps}, but must be from 1 to {MAX_STEPS}");
        ensure!(
            (0.0..=MAX_GUIDANCE).contains(guidance),
            "guidance is {guidance}, but must be from 0 to {MAX_GUIDANCE}"
        );
        ensure!(self.shift.is_none_or(|shift| (0.01..=100.0).contains(&shift)), "the shift must be from 0.01 to 100");
        let is_rising = |[low, high]: [f32; 2]| 0.0 <= low && low <= high && high <= 1.0;
        ensure!(
            self.guidance_interval.is_none_or(is_rising),
            "the guidance interval must be two rising sigmas from 0 to 1"
        );
        let is_share = |threshold| (0.0..=1.0).contains(&threshold);
        ensure!(self.step_cache.is_none_or(is_share), "the step cache's threshold must be from 0 to 1");
        Spectral::new(self.block, &self.bands, self.schedule)
    }
}

impl FlowOverrides {
    pub fn apply(&self, mut defaults: FlowSettings) -> Result<FlowSettings> {
        if let Some(block) = self.block.filter(|&block| block != defaults.block) {
            defaults.bands = Spectral::default_bands(block);
        }
        let lora = self.lora.clone().or(defaults.lora.take());
        let settings = FlowSettings { seed: self.seed, lora, ..self.overlay(defaults) };
        settings.check()?;
        Ok(settings)
    }
}

declare_settings! {
    #[derive(Default)]
    pub struct Settings {
        #[serde(flatten)]
        pub flow: FlowSettings,
    }
    #[command(next_help_heading = "Episode (defaults come from the model)")]
    pub struct Overrides {
        /// The prompt is a question about the level, which is then not solved or judged
        #[arg(long)]
        pub question: bool,
        #[command(flatten)]
        #[serde(flatten)]
        pub decoding: DecodingOverrides,
        #[command(flatten)]
        #[serde(flatten)]
        pub ends: Ends,
        #[command(flatten)]
        #[serde(flatten)]
        pub flow: FlowOverrides,
    }
    values {
        /// What the controller sees at each hop
        #[arg(ignore_case = true)]
        mode: Mode = Mode::Specflow,
        /// What the flow is conditioned on
        #[arg(ignore_case = true)]
        condition: Condition,
        /// The most hops in an episode [default for a level: 12 and half its cells]
        max_hops: usize = 200,
        /// The most tokens in a thought
        max_thought_tokens: usize = 256,
        /// The controller's temperature; 0 is greedy
        temperature: f32 = 0.0,
    }
    optional {}
    switches {}
}

/// What episodes and replies both take, beside a temperature and a seed.
#[derive(Clone, Debug, Default, Serialize, Deserialize, clap::Args)]
#[command(next_help_heading = "Sampling (defaults come from the checkpoint's generation_config.json)")]
pub struct DecodingOverrides {
    #[command(flatten)]
    #[serde(flatten)]
    pub sampling: SamplingOverrides,
    /// Hold the answer to '{"json": SCHEMA}', '{"json_object": true}', '{"choice": ["yes", "no"]}' or '{"regex": "[0-9]+"}'
    #[arg(long, value_name = "JSON", value_parser = |text: &str| serde_json::from_str::<Constraint>(text))]
    pub structured_outputs: Option<Constraint>,
}

impl Settings {
    pub fn check(&self) -> Result<()> {
        let max_hops = self.max_hops;
        ensure!((1..=MAX_HOPS).contains(&max_hops), "the hop limit is {max_hops}, but must be from 1 to {MAX_HOPS}");
        ensure!(self.max_thought_tokens > 0, "a thought needs at least one token");
        Sampling { temperature: self.temperature, ..Sampling::default() }.check()?;
        self.flow.check().map(drop)
    }
}

impl Overrides {
    pub fn apply(&self, defaults: Settings) -> Result<Settings> {
        let settings = Settings { flow: self.flow.apply(defaults.flow.clone())?, ..self.overlay(defaults) };
        self.decoding.sampling.apply(Sampling::default())?;
        settings.check()?;
        Ok(settings)
    }
}
