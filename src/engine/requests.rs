//! What can be asked of the engine, and what comes back. All of it can cross threads.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use image::RgbImage;
use serde::Serialize;

use super::{Constraint, FlowSettings, Sampling, SamplingOverrides, Settings, StopFilter};
use crate::models::chat_template::TemplateOptions;
use crate::models::latent::Latent;
use crate::models::patches::PixelLimits;
use crate::models::tokenizer::Role;

const MAX_EDIT_PICTURES: usize = 8;
const MAX_EDIT_SEEDS: usize = 10;

/// Names a request within its engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct RequestId(pub(super) u64);

/// What the engine can be asked, with the type of its answer.
pub trait Request: Send + 'static {
    type Output: Send + 'static;

    fn into_work(self) -> Work;

    /// Fails if the output is of another kind of request.
    fn downcast(output: Output) -> Result<Self::Output>;
}

/// A request of any kind, for a caller that learns the kind only at run time.
pub enum Work {
    Episode(EpisodeRequest),
    Edit(EditRequest),
    Generate(GenerateRequest),
}

/// The output of a [`Work`].
pub enum Output {
    Episode(EpisodeOutput),
    Edit(EditOutput),
    Generate(GenerateOutput),
}

impl Request for Work {
    type Output = Output;

    fn into_work(self) -> Work {
        self
    }

    fn downcast(output: Output) -> Result<Output> {
        Ok(output)
    }
}

macro_rules! requests {
    ($($kind:ident: $request:ty => $output:ty;)+) => {$(
        impl Request for $request {
            type Output = $output;

            fn into_work(self) -> Work {
                Work::$kind(self)
            }

            fn downcast(output: Output) -> Result<$output> {
                let Output::$kind(output) = output else { bail!("the output is no {}", stringify!($output)) };
                Ok(output)
            }
        }
    )+};
}

requests! {
    Episode: EpisodeRequest => EpisodeOutput;
    Edit: EditRequest => EditOutput;
    Generate: GenerateRequest => GenerateOutput;
}

pub enum Event<T = Output> {
    /// The work has left the queue.
    Started,
    /// The device could not run it beside other work, so it waits to start again alone. No event is sent twice.
    Preempted,
    /// Only for work that asks to [`Watch`] its tokens.
    Token(GeneratedToken),
    /// An episode finished a thought.
    Thought(String),
    /// A flow step was queued.
    Step,
    /// The last event. Its error is this work's own, and other work goes on.
    Finished(Result<T>),
}

impl Event {
    pub(super) fn downcast<R: Request>(self) -> Event<R::Output> {
        match self {
            Self::Started => Event::Started,
            Self::Preempted => Event::Preempted,
            Self::Token(token) => Event::Token(token),
            Self::Thought(thought) => Event::Thought(thought),
            Self::Step => Event::Step,
            Self::Finished(output) => Event::Finished(output.and_then(R::downcast)),
        }
    }
}

/// The error of work that was sound, and whose numbers were not. It names where they were found.
#[derive(Debug)]
pub struct NotFinite(pub &'static str);

impl std::error::Error for NotFinite {}

impl std::fmt::Display for NotFinite {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "there is a NaN or an infinity in {}", self.0)
    }
}

/// The error of work that was sound, and whose engine has stopped. It has the cause.
#[derive(Debug, PartialEq, Eq)]
pub struct EngineLost(pub String);

impl std::error::Error for EngineLost {}

impl std::fmt::Display for EngineLost {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "the engine has failed: {}", self.0)
    }
}

/// What [`Event::Token`] has of each token.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Watch {
    #[default]
    Nothing,
    Text,
    /// With this many of the likeliest tokens.
    Logprobs(usize),
}

#[derive(Clone, Debug)]
pub struct GeneratedToken {
    /// What it adds to the text, which is nothing in the middle of a character or of what may be a stop sequence.
    pub piece: String,
    /// Whether it belongs to a Thinking model's reasoning.
    pub is_reasoning: bool,
    /// Under the model's own distribution: this token, then the likeliest ones.
    pub logprobs: Vec<Logprob>,
}

#[derive(Clone, Debug)]
pub struct Logprob {
    pub token: String,
    pub logprob: f32,
}

/// Seconds or FLOPs, by phase. Seconds are those of the passes that the work took part in, shared or not.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Cost {
    /// The vision tower and the prompt.
    pub prefill: f64,
    pub decode: f64,
    pub text_encoder: f64,
    /// The Euler steps.
    pub flow: f64,
    /// Between pictures and workspaces: the DCT, the VAE and resizing.
    pub view: f64,
    pub total: f64,
}

/// A SpecFlow episode.
pub struct EpisodeRequest {
    pub picture: RgbImage,
    pub query: String,
    pub settings: Settings,
    /// Over the controller checkpoint's own. The temperature is among the settings.
    pub sampling: SamplingOverrides,
    /// What the episode's answer is held to. One that does not meet it is followed by a thought that must.
    pub constraint: Option<Constraint>,
    pub watch: Watch,
    /// Whether each hop keeps a [`Recording`].
    pub record: bool,
    /// Whether each hop keeps a [`Recording`] without logits, which are slow to read from a GPU.
    pub record_pictures: bool,
    /// Whether the workspace is read back after every Euler step, which is slow.
    pub record_steps: bool,
    /// Thoughts to feed the controller in place of its own, for comparing runs on the same thoughts.
    pub forced_thoughts: Vec<String>,
    /// Pictures for these hops to start from, in place of what the flow has drawn.
    pub forced_pictures: BTreeMap<usize, Arc<RgbImage>>,
    /// Noise for the first hops of a model that starts from it, in place of the seed's.
    pub forced_noise: Vec<Latent>,
}

impl EpisodeRequest {
    pub fn new(picture: RgbImage, query: impl Into<String>, settings: Settings) -> Self {
        let (sampling, forced_thoughts, forced_noise) = Default::default();
        Self {
            picture,
            query: query.into(),
            settings,
            sampling,
            constraint: None,
            watch: Watch::Nothing,
            record: false,
            record_pictures: false,
            record_steps: false,
            forced_thoughts,
            forced_pictures: BTreeMap::new(),
            forced_noise,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum FinishReason {
    /// A thought ended the episode.
    Done,
    /// The workspace and the thoughts stopped changing.
    Stalled,
    MaxHops,
    /// The next thought might not fit the context.
    ContextFull,
    /// The structured answer did not fit the tokens of a thought.
    MaxTokens,
}

/// What an episode held in the KV cache as it finished a thought.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct KvBytes {
    pub pictures: usize,
    /// Whole pages.
    pub total: usize,
}

#[derive(Clone)]
pub struct Recording {
    /// The workspace as the thought began, and as a picture.
    pub workspace: Latent,
    pub picture: Arc<RgbImage>,
    /// `[tokens, vocabulary]`, the closing token's included.
    pub logits: Vec<f32>,
}

#[derive(Clone, Default)]
pub struct Hop {
    pub thought: String,
    pub prompt_tokens: usize,
    /// The closing token included.
    pub thought_tokens: usize,
    pub kv_bytes: KvBytes,
    pub recording: Option<Recording>,
}

/// The workspace after one Euler step.
#[derive(Clone)]
pub struct StepRecording {
    /// The thought that asked for the drawing.
    pub hop: usize,
    /// The side of the active corner.
    pub band: usize,
    pub picture: RgbImage,
}

pub struct EpisodeOutput {
    pub hops: Vec<Hop>,
    /// Empty unless the request asked for them.
    pub steps: Vec<StepRecording>,
    pub plan: Vec<String>,
    pub answer: Option<String>,
    pub finish_reason: FinishReason,
    /// The last workspace.
    pub picture: Arc<RgbImage>,
    pub seconds: Cost,
    pub flops: Cost,
}

/// One edit with no controller: what the stock Qwen-Image-Edit pipeline does.
pub struct EditRequest {
    pub pictures: Vec<RgbImage>,
    pub prompt: String,
    /// Each defaults to that of the last picture as the model takes it, and is cut to whole tokens.
    pub width: Option<u32>,
    pub height: Option<u32>,
    pub settings: FlowSettings,
    /// Takes the place of the seed's noise, for comparing with another implementation.
    pub noise: Option<Latent>,
    /// How many pictures to draw. Each after the first has the next seed.
    pub n: usize,
}

impl EditRequest {
    pub fn new(pictures: Vec<RgbImage>, prompt: impl Into<String>, settings: FlowSettings) -> Self {
        Self { pictures, prompt: prompt.into(), width: None, height: None, settings, noise: None, n: 1 }
    }

    pub fn check_seed_count(n: usize) -> Result<()> {
        ensure!((1..=MAX_EDIT_SEEDS).contains(&n), "`n` must be from 1 to {MAX_EDIT_SEEDS}");
        Ok(())
    }

    pub fn check_picture_count(count: usize) -> Result<()> {
        ensure!((1..=MAX_EDIT_PICTURES).contains(&count), "an edit takes from 1 to {MAX_EDIT_PICTURES} pictures");
        Ok(())
    }
}

pub struct EditOutput {
    pub picture: RgbImage,
    pub latent: Latent,
    /// Those of the later seeds.
    pub other_pictures: Vec<RgbImage>,
    /// The first picture's steps that the step cache skipped, in the conditioned branch and in the null branch.
    pub skipped_steps: Option<[Vec<usize>; 2]>,
    pub settings: FlowSettings,
    pub seconds: f64,
    pub flops: f64,
}

impl EditOutput {
    pub fn pictures(&self) -> impl Iterator<Item = &RgbImage> {
        [&self.picture].into_iter().chain(&self.other_pictures)
    }
}

pub enum Content {
    Text(String),
    Picture(RgbImage),
}

pub type Conversation = Vec<(Role, Vec<Content>)>;

/// One user message, with the pictures before the text.
pub fn user_message(pictures: Vec<RgbImage>, prompt: impl Into<String>) -> Conversation {
    vec![(Role::User, pictures.into_iter().map(Content::Picture).chain([Content::Text(prompt.into())]).collect())]
}

/// A conversation for the controller alone to reply to.
#[derive(Default)]
pub struct GenerateRequest {
    pub messages: Conversation,
    pub template: TemplateOptions,
    pub pixels: PixelLimits,
    /// One of the model's named adapters.
    pub lora: Option<String>,
    pub sampling: Sampling,
    /// It is cut to what the context has room for.
    pub max_tokens: usize,
    pub seed: u64,
    /// What the reply is held to, after any reasoning.
    pub constraint: Option<Constraint>,
    /// A reply to feed the controller in place of its own, for timing it or comparing its logits.
    pub forced_text: Option<String>,
    /// The reply ends before the first of these sequences.
    pub stop: StopFilter,
    /// Whether a reply without a constraint goes on past a stop token.
    pub ignore_eos: bool,
    pub keep_special_tokens: bool,
    pub watch: Watch,
    /// Whether the reply keeps its logits.
    pub record: bool,
}

impl GenerateRequest {
    /// See [`user_message`].
    pub fn new(pictures: Vec<RgbImage>, prompt: impl Into<String>, sampling: Sampling, max_tokens: usize) -> Self {
        Self { messages: user_message(pictures, prompt), sampling, max_tokens, ..Self::default() }
    }
}

/// Why a reply ended, in OpenAI's words.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Ending {
    Stop,
    Length,
}

#[derive(Serialize)]
pub struct GenerateOutput {
    pub text: String,
    /// What a Thinking model wrote before the text.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reasoning: Option<String>,
    pub seed: u64,
    /// The stop token included, as transformers returns them. A structured output that is complete needs none.
    pub token_ids: Vec<u32>,
    pub finish_reason: Ending,
    pub prompt_tokens: usize,
    pub seconds: Cost,
    pub flops: Cost,
    /// `[tokens, vocabulary]`, if they were recorded.
    #[serde(skip)]
    pub logits: Vec<f32>,
}
