//! The choices that shape one episode.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::Sampling;
use crate::flow::{MAX_STEPS, Schedule, Spectral};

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
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Condition {
    /// The latest guide
    Guide,
    /// The query and every thought
    Trace,
}

/// How the flow draws.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct FlowSettings {
    pub block: usize,
    pub bands: Vec<usize>,
    pub schedule: Schedule,
    pub steps: usize,
    pub guidance: f32,
    /// The null branch's text.
    pub negative_prompt: String,
    /// Whether each guided token keeps the norm of the conditioned one.
    pub rescale: bool,
    /// A fixed bend of the sigmas, in place of the model's scheduler.
    pub shift: Option<f64>,
    /// Whether pictures are fitted to the model's areas.
    pub resize: bool,
    /// Whether the text encoder's pictures get their `Picture 1:` labels.
    pub picture_labels: bool,
    /// Whether references keep every band at every step.
    pub whole_references: bool,
    pub seed: u64,
}

impl FlowSettings {
    /// A guidance of 1 has no null branch.
    pub(super) fn null_text(&self) -> Option<&str> {
        (self.guidance != 1.0).then_some(&self.negative_prompt)
    }

    pub fn check(&self) -> Result<Spectral> {
        let Self { steps, guidance, .. } = self;
        ensure!((1..=MAX_STEPS).contains(steps), "steps is {steps}, but must be from 1 to {MAX_STEPS}");
        ensure!(
            (0.0..=MAX_GUIDANCE).contains(guidance),
            "guidance is {guidance}, but must be from 0 to {MAX_GUIDANCE}"
        );
        ensure!(self.shift.is_none_or(|shift| (0.01..=100.0).contains(&shift)), "the shift must be from 0.01 to 100");
        Spectral::new(self.block, &self.bands, self.schedule)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Settings {
    pub mode: Mode,
    pub condition: Condition,
    pub max_hops: usize,
    pub max_thought_tokens: usize,
    /// The controller's. Zero is greedy.
    pub temperature: f32,
    #[serde(flatten)]
    pub flow: FlowSettings,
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
