//! Checking, resizing and tokenising new work. It needs no device, so a large input keeps no engine waiting.

use std::mem;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use super::chat::Chat;
use super::conditions::ConditionInputs;
use super::decode_state::{DecodeInputs, SamplingParams};
use super::episode::Episode;
use super::flow_runner::FlowInputs;
use super::sizing::{Geometry, resized};
use super::{
    Conditioner, Content, EditRequest, EpisodeRequest, GenerateRequest, Mode, Sampling, Start, StopFilter, Work,
};
use crate::flow::Detail;
use crate::models::chat_template::Part;

/// Of the result and all references together. It bounds the activations of a step, which is never split.
const MAX_EDIT_TOKENS: usize = 3 << 14;

/// A width and a height, in pixels.
type Size = (u32, u32);

pub(super) const NO_CONTROLLER: &str = "this model has no controller";
pub(super) const NO_FLOW: &str = "this model cannot draw: it is only a language model";

/// Work that is ready for its first pass. An edit has only flow inputs, and a generation only a text.
#[derive(Clone, Default)]
pub(super) struct Prepared {
    pub episode: Option<Episode>,
    pub text: Option<(SamplingParams, DecodeInputs)>,
    pub flow_inputs: Option<FlowInputs>,
    /// What preparing it took.
    pub seconds: f64,
}

impl Prepared {
    /// Its flow inputs, if the flow will run for it.
    pub fn drawn(&self) -> Option<&FlowInputs> {
        self.flow_inputs.as_ref().filter(|_| self.episode.as_ref().is_none_or(Episode::draws))
    }
}

/// The parts of a model that live on the host.
#[derive(Default)]
pub(super) struct Preprocessor {
    pub chat: Option<Arc<Chat>>,
    pub flow: Option<(Geometry, Arc<Conditioner>)>,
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
        let prepared = match work {
            Work::Episode(request) => self.episode(request),
            Work::Edit(edit) => self.edit(edit),
            Work::Generate(turn) => self.generation(turn),
        }?;
        Ok(Prepared { seconds: began.elapsed().as_secs_f64(), ..prepared })
    }

    fn episode(&self, mut request: EpisodeRequest) -> Result<Prepared> {
        request.settings.check()?;
        let (settings, &EpisodeRequest { watch, record, .. }) = (request.settings.clone(), &request);
        let chat = (settings.mode != Mode::Image).then(|| self.chat()).transpose()?;
        let sampling = Sampling { temperature: settings.temperature, ..request.sampling.unwrap_or(self.sampling()) };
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
            sampling.check()?;
            if let Some(null_text) = flow_inputs.settings.null_text().filter(|_| settings.mode != Mode::Text) {
                conditioner.check_length(null_text).context("bad negative prompt")?;
            }
            episode.show_picture(chat)?;
            let params = SamplingParams {
                sampling,
                seed: flow_inputs.settings.seed,
                watch,
                record,
                stop: StopFilter::default(),
            };
            text = Some((params, episode.next_thought(chat)?));
        } else {
            flow_inputs.next_conditions =
                Some(conditioner.tokenise(episode.condition_inputs(), &flow_inputs.settings, [None; 2])?);
        }
        Ok(Prepared { episode: Some(episode), text, flow_inputs: Some(flow_inputs), ..Prepared::default() })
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

    fn edit(&self, edit: EditRequest) -> Result<Prepared> {
        let ((sizes, (width, height)), size) = (self.edit_sizes(&edit)?, Some(self.latent_size(&edit)?));
        let (EditRequest { pictures, prompt, settings, noise, .. }, (geometry, conditioner)) = (edit, self.flow()?);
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
            next_conditions: Some(conditioner.tokenise(condition_inputs, &settings, [None; 2])?),
            pictures: pictures.iter().zip(sizes).map(|(picture, size)| resized(picture, size)).collect(),
            forced_noise: noise.into_iter().collect(),
            settings,
        };
        Ok(Prepared { flow_inputs: Some(flow_inputs), ..Prepared::default() })
    }

    fn generation(
        &self,
        GenerateRequest { mut messages, sampling, max_tokens, seed, choices, stop, watch, record }: GenerateRequest,
    ) -> Result<Prepared> {
        let (chat, mut pictures, mut conversation) = (self.chat()?, Vec::new(), Vec::new());
        for (role, contents) in &mut messages {
            let parts = contents.iter_mut().map(|content| match content {
                Content::Text(text) => Ok(Part::Text(text)),
                Content::Picture(picture) => {
                    pictures.push(chat.prompter.picture(mem::take(picture))?);
                    Ok(Part::Picture)
                }
            });
            conversation.push((*role, parts.collect::<Result<_>>()?));
        }
        let (prompt, allowed) = (chat.prompt(&conversation, &pictures)?, chat.replies(&choices)?);
        let longest = allowed.iter().map(Vec::len).max();
        let max_tokens = longest.unwrap_or(max_tokens).min(prompt.room(longest.unwrap_or(1), chat.max_model_len)?);
        sampling.check()?;
        ensure!(max_tokens > 0, "a reply needs at least one token");
        let text = (
            SamplingParams { sampling, seed, watch, record, stop },
            DecodeInputs { prompt: prompt.into(), max_tokens, allowed },
        );
        Ok(Prepared { text: Some(text), ..Prepared::default() })
    }
}
