//! Settings that differ from a model's defaults. They double as command-line flags and as fields of rows and requests.

use anyhow::Result;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::engine::{Condition, FlowSettings, Mode, Settings};
use crate::flow::{Schedule, Spectral};
use crate::tasks::Ends;

#[derive(Clone, Debug, Default, Serialize, Deserialize, clap::Args)]
#[command(next_help_heading = "Flow (defaults come from the model)")]
pub struct FlowOverrides {
    /// Euler steps in a hop or an edit
    #[arg(long, allow_negative_numbers = true)]
    pub steps: Option<usize>,
    /// Classifier-free guidance; 1 turns it off
    #[arg(long, allow_negative_numbers = true)]
    pub guidance: Option<f32>,
    /// When each band opens
    #[arg(long, ignore_case = true)]
    pub schedule: Option<Schedule>,
    /// The side of a DCT block: 4, 8 or 16
    #[arg(long)]
    pub block: Option<usize>,
    /// The sides of the bands, rising, such as 2,4,8 [default with --block: a quarter, a half and all of it]
    #[arg(long, value_delimiter = ',')]
    pub bands: Option<Vec<usize>>,
    /// What guidance steers away from
    #[arg(short, long, allow_hyphen_values = true)]
    pub negative_prompt: Option<String>,
    /// A fixed shift of the sigmas, in place of the model's scheduler
    #[arg(long)]
    pub shift: Option<f64>,
    /// Do not rescale guided tokens to the norm of the conditioned ones
    #[arg(long)]
    pub no_rescale: bool,
    /// Take pictures at their own size
    #[arg(long)]
    pub no_resize: bool,
    /// Show the text encoder its pictures without "Picture 1:" labels
    #[arg(long)]
    pub no_picture_labels: bool,
    /// Keep every band of the reference pictures at every step
    #[arg(long)]
    pub whole_references: bool,
    /// Seeds whatever is random
    #[arg(long, default_value_t = 0)]
    pub seed: u64,
}

impl FlowOverrides {
    pub fn apply(&self, defaults: FlowSettings) -> Result<FlowSettings> {
        let other_block = self.block.filter(|&block| block != defaults.block);
        let settings = FlowSettings {
            block: self.block.unwrap_or(defaults.block),
            bands: self.bands.clone().or(other_block.map(Spectral::default_bands)).unwrap_or(defaults.bands),
            schedule: self.schedule.unwrap_or(defaults.schedule),
            steps: self.steps.unwrap_or(defaults.steps),
            guidance: self.guidance.unwrap_or(defaults.guidance),
            negative_prompt: self.negative_prompt.clone().unwrap_or(defaults.negative_prompt),
            rescale: defaults.rescale && !self.no_rescale,
            shift: self.shift.or(defaults.shift),
            resize: defaults.resize && !self.no_resize,
            picture_labels: defaults.picture_labels && !self.no_picture_labels,
            whole_references: defaults.whole_references || self.whole_references,
            seed: self.seed,
        };
        settings.check()?;
        Ok(settings)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, clap::Args)]
#[command(next_help_heading = "Episode (defaults come from the model)")]
pub struct Overrides {
    /// What the controller sees at each hop
    #[arg(long, ignore_case = true)]
    pub mode: Option<Mode>,
    /// What the flow is conditioned on
    #[arg(long, ignore_case = true)]
    pub condition: Option<Condition>,
    /// The most hops in an episode [default for a level: 12 and half its cells]
    #[arg(long)]
    pub max_hops: Option<usize>,
    /// The controller's temperature; 0 is greedy
    #[arg(long)]
    pub temperature: Option<f32>,
    /// The prompt is a question about the level, which is then not solved or judged
    #[arg(long)]
    pub question: bool,
    #[command(flatten)]
    #[serde(flatten)]
    pub ends: Ends,
    #[command(flatten)]
    #[serde(flatten)]
    pub flow: FlowOverrides,
}

impl Overrides {
    pub fn apply(&self, defaults: Settings) -> Result<Settings> {
        let settings = Settings {
            mode: self.mode.unwrap_or(defaults.mode),
            condition: self.condition.unwrap_or(defaults.condition),
            max_hops: self.max_hops.unwrap_or(defaults.max_hops),
            temperature: self.temperature.unwrap_or(defaults.temperature),
            max_thought_tokens: defaults.max_thought_tokens,
            flow: self.flow.apply(defaults.flow)?,
        };
        settings.check()?;
        Ok(settings)
    }
}

/// Sets a field of [`Overrides`] or [`FlowOverrides`] by its name. Returns whether there is such a field.
pub fn set_field<T: Serialize + DeserializeOwned>(overrides: &mut T, name: &str, value: Value) -> Result<bool> {
    let mut fields = serde_json::to_value(&*overrides)?;
    if fields.get(name).is_none() {
        return Ok(false);
    }
    fields[name] = value;
    // Only the name of a choice can be a bad text, and the flags take those in any letter case.
    if let Some(text) = fields[name].as_str().filter(|_| T::deserialize(&fields).is_err()) {
        fields[name] = text.to_lowercase().into();
    }
    *overrides = T::deserialize(&fields)?;
    Ok(true)
}
