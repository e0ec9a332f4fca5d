//! Checking, resizing and tokenising new work. It needs no device, so a large input keeps no engine waiting.

use std::mem;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};

use super::adapters::{AdapterNames, Needs};
use super::chat::Chat;
use super::conditions::ConditionInputs;
use super::episode::Episode;
use super::flow_runner::FlowInputs;
use super::sizing::{Geometry, resized};
use super::text::{Guide, Reasoning, SamplingParams, TextInputs};
use super::{Conditioner, Content, EditRequest, EpisodeRequest, GenerateRequest, Mode, Sampling, Start, Work};
use crate::flow::Detail;
use crate::models::chat_template::Part;
use crate::models::prompt::TooLong;

/// Of the result and all references together. It bounds the activations of a step, which is never split.
const MAX_EDIT_TOKENS: usize = 3 << 14;

/// A width and a height, in pixels.
type Size = (u32, u32);

pub(super) const NO_CONTROLLER: &str = "this model has no controller";
pub(super) const NO_FLOW: &str = "this model cannot draw: it is only a language model";

#[derive(Clone)]
pub(super) enum Inputs {
    /// In image mode there is no text.
    Episode {
        episode: Box<Episode>,
        text: Option<(SamplingParams, TextInputs)>,
        flow: FlowInputs,
    },
    Edit {
        flow: FlowInputs,
        n: usize,
    },
    Generate(SamplingParams, TextInputs),
}

/// Work that is ready for its first pass.
#[derive(Clone)]
pub(super) struct Prepared {
    pub inputs: Inputs,
    pub needs: Needs,
    /// What preparing it took.
    pub seconds: f64,
}

impl Inputs {
    /// Its flow inputs, if the flow will run for it.
    pub fn drawn(&self) -> Option<&FlowInputs> {
        match self {
            Self::Episode { episode, flow, .. } => episode.draws().then_some(flow),
            Self::Edit { flow, .. } => Some(flow),
            Self::Generate(..) => None,
        }
    }
}

/// The parts of a model that live on the host.
#[derive(Default)]
pub(super) struct Preprocessor {
    pub chat: Option<Arc<Chat>>,
    pub flow: Option<(Geometry, Arc<Conditioner>)>,
    pub adapters: AdapterNames,
    /// Whether requests share what is encoded for equal pictures.
    pub shares: bool,
}

impl Preprocessor {
    pub fn chat(&self) -> Result<&Chat> {
        self.chat.as_deref().context(NO_CONTROLLER)
    }

    pub fn flow(&self) -> Result<&(Geometry, Arc<Conditioner>)> {
        self.flow.as_ref().context(NO_FLOW)
    }

    /// The controller checkpoint's own settings.
    pub fn sampling(&self) -> Sampling {
        self.chat.as_ref().map_or_else(Sampling::default, |chat| chat.sampling)
    }

    pub fn prepare(&self, work: Work) -> Result<Prepared> {
        let began = Instant::now();
        let (lora, inputs) = match work {
            Work::Episode(request) => (request.settings.flow.lora.clone(), self.episode(request)?),
            Work::Edit(request) => (request.settings.lora.clone(), self.edit(request)?),
            Work::Generate(request) => (request.lora.clone(), self.generation(request)?),
        };
        let writes = matches!(inputs, Inputs::Episode { text: Some(_), .. } | Inputs::Generate(..));
        let needs = self.adapters.needs(lora.as_deref(), [writes, inputs.drawn().is_some()])?;
        // An episode in text mode has no use for its task's adapter, and that is no mistake.
        let is_changed = needs.iter().flatten().any(|&number| number > 0) || matches!(inputs, Inputs::Episode { .. });
        if let Some(name) = lora.filter(|_| !is_changed) {
            bail!("the adapter {name:?} changes no network that this request runs");
        }
        Ok(Prepared { inputs, needs, seconds: began.elapsed().as_secs_f64() })
    }

    fn episode(&self, mut request: EpisodeRequest) -> Result<Inputs> {
        request.settings.check()?;
        let (settings, &EpisodeRequest { watch, record, .. }) = (request.settings.clone(), &request);
        let chat = (settings.mode != Mode::Image).then(|| self.chat()).transpose()?;
        let sampling = request.sampling.apply(Sampling { temperature: settings.temperature, ..self.sampling() })?;
        let constraint = request.constraint.take();
        ensure!(constraint.is_none() || chat.is_some(), "image mode writes no answer that could be structured");
        let (geometry, conditioner) = self.flow()?;
        let size = geometry.workspace_size(request.picture.dimensions(), &settings.flow)?;
        let replacements = !request.forced_pictures.is_empty();
        let is_redrawn = matches!(settings.mode, Mode::Specflow | Mode::Accumulate);
        ensure!(is_redrawn || !replacements, "only an episode that draws between its thoughts has pictures to replace");
        request.forced_pictures.values_mut().for_each(|picture| *picture = resized(picture, size));
        let first = request.forced_pictures.remove(&0);
        let picture = first.unwrap_or_else(|| resized(&mem::take(&mut request.picture).into(), size));
        let mut flow_inputs = FlowInputs {
            spectral: settings.flow.check()?,
            settings: settings.flow,
            pictures: vec![picture.clone()],
            forced_noise: mem::take(&mut request.forced_noise).into(),
            next_conditions: None,
        };
        let (mut episode, mut text) = (Episode::new(request, picture, geometry.view_area), None);
        if let Some(chat) = chat {
            constraint.map(|constraint| episode.constrain_answer(&constraint, chat)).transpose()?;
            if let Some(null_text) = flow_inputs.settings.null_text().filter(|_| settings.mode != Mode::Text) {
                conditioner.check_length(null_text).context("bad negative prompt")?;
            }
            episode.show_picture(chat, self.shares)?;
            let params =
                SamplingParams { sampling, seed: flow_inputs.settings.seed, watch, record, ..Default::default() };
            text = Some((params, episode.next_thought(chat)?));
        } else {
            flow_inputs.next_conditions =
                Some(conditioner.tokenise(episode.condition_inputs(), &flow_inputs.settings, self.shares)?);
        }
        Ok(Inputs::Episode { episode: episode.into(), text, flow: flow_inputs })
    }

    /// The sizes of an edit's pictures as workspaces, and the size of its result.
    fn edit_sizes(&self, edit: &EditRequest) -> Result<(Vec<Size>, Size)> {
        let (EditRequest { pictures, width, height, settings, .. }, (geometry, _)) = (edit, self.flow()?);
        EditRequest::check_picture_count(pictures.len())?;
        let sizes: Vec<_> = pictures
            .iter()
            .map(|picture| geometry.workspace_size(picture.dimensions(), settings))
            .collect::<Result<_>>()?;
        let last = sizes[sizes.len() - 1];
        Ok((sizes, geometry.usable_size((width.unwrap_or(last.0), height.unwrap_or(last.1)))?))
    }

    pub fn latent_size(&self, edit: &EditRequest) -> Result<[usize; 2]> {
        let ((_, (width, height)), (geometry, _)) = (self.edit_sizes(edit)?, self.flow()?);
        Ok([height, width].map(|pixels| pixels as usize / geometry.scale()))
    }

    fn edit(&self, edit: EditRequest) -> Result<Inputs> {
        EditRequest::check_seed_count(edit.n)?;
        let is_seeded = edit.noise.is_none() && self.flow()?.0.start == Start::Noise;
        ensure!(edit.n == 1 || is_seeded, "`n` must be 1, since this edit draws no noise from its seed");
        let ((sizes, (width, height)), size) = (self.edit_sizes(&edit)?, Some(self.latent_size(&edit)?));
        let (EditRequest { pictures, prompt, settings, noise, n, .. }, (geometry, conditioner)) = (edit, self.flow()?);
        ensure!(
            sizes == [(width, height)] || geometry.start == Start::Noise,
            "this model redraws one picture in place, at its own size"
        );
        let tokens: usize = sizes.iter().chain([&(width, height)]).map(|&size| geometry.tokens(size)).sum();
        ensure!(
            tokens <= MAX_EDIT_TOKENS || geometry.start == Start::Workspace,
            "the edit's pictures are {tokens} tokens, and the limit is {MAX_EDIT_TOKENS}"
        );

        let pictures: Vec<_> = pictures.into_iter().map(Arc::new).collect();
        let condition_inputs = ConditionInputs { text: prompt, pictures: &pictures, detail: Detail::High, size };
        let flow_inputs = FlowInputs {
            spectral: settings.check()?,
            next_conditions: Some(conditioner.tokenise(condition_inputs, &settings, self.shares)?),
            pictures: pictures.iter().zip(sizes).map(|(picture, size)| resized(picture, size)).collect(),
            forced_noise: noise.into_iter().collect(),
            settings,
        };
        Ok(Inputs::Edit { flow: flow_inputs, n })
    }

    fn generation(&self, mut request: GenerateRequest) -> Result<Inputs> {
        let GenerateRequest { sampling, seed, watch, record, ignore_eos, keep_special_tokens, pixels, .. } = request;
        let (chat, mut pictures, mut conversation, mut needed) = (self.chat()?, Vec::new(), Vec::new(), 0);
        sampling.check()?;
        for (role, contents) in &mut request.messages {
            let parts = contents.iter_mut().map(|content| match content {
                Content::Text(text) => Ok(Part::Text(text)),
                Content::Picture(picture) => {
                    // A picture may be enlarged, so its tokens are counted before it takes that memory.
                    needed += chat.prompter.grid(picture, pixels)?.iter().product::<usize>();
                    ensure!(needed <= chat.max_model_len, TooLong { needed, limit: chat.max_model_len });
                    pictures
                        .push(chat.prompter.picture_within(mem::take(picture).into(), pixels)?.shared_if(self.shares));
                    Ok(Part::Picture)
                }
            });
            conversation.push((*role, parts.collect::<Result<_>>()?));
        }
        let prompt = chat.prompt(&conversation, &pictures, &request.template)?;
        let (guide, least, most) = match (&request.forced_text, &request.constraint) {
            (Some(text), _) => {
                chat.whole_reply(text).map(|tokens| (Guide::Forced(tokens.clone()), tokens.len(), tokens.len()))?
            }
            (None, Some(constraint)) => (Guide::Grammar(chat.matcher("", constraint)?.into()), 1, request.max_tokens),
            (None, None) => (Guide::Free, 1, request.max_tokens),
        };
        let max_tokens = most.min(prompt.room(least, chat.max_model_len)?);
        ensure!(max_tokens > 0, "a reply needs at least one token");
        let reasoning = match guide {
            _ if chat.opens_reasoning(&prompt)? => Reasoning::Open(0),
            Guide::Free | Guide::Forced(_) => Reasoning::Possible,
            Guide::Grammar(_) => Reasoning::Closed(None),
        };
        let params =
            SamplingParams { sampling, seed, watch, record, stop: request.stop, ignore_eos, keep_special_tokens };
        Ok(Inputs::Generate(params, TextInputs { prompt: prompt.into(), max_tokens, guide, reasoning }))
    }
}
