//! Checking, resizing and tokenising new work. It needs no device, so a large input keeps no engine waiting.

use std::mem;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use super::chat::Chat;
use super::conditions::Brief;
use super::draft::{Assignment, Style};
use super::episode::Episode;
use super::painter::Sketch;
use super::sizing::{Geometry, resized};
use super::{Conditioner, Content, Edit, Mode, Request, Sampling, Start, StopFilter, Turn, Work};
use crate::flow::Detail;
use crate::models::chat_template::Part;

/// Of the result and all references together. It bounds the activations of a step, which is never split.
const MAX_EDIT_TOKENS: usize = 3 << 14;

pub(super) const NO_CONTROLLER: &str = "this model has no controller";
pub(super) const NO_FLOW: &str = "this model cannot draw: it is only a language model";

/// Work that is ready for its first pass. An edit is a sketch alone, and a reply a text alone.
#[derive(Clone, Default)]
pub(super) struct Prepared {
    pub episode: Option<Episode>,
    pub text: Option<(Style, Assignment)>,
    pub sketch: Option<Sketch>,
    /// What preparing it took.
    pub seconds: f64,
}

impl Prepared {
    /// Its sketch, if the flow will run for it.
    pub fn drawn(&self) -> Option<&Sketch> {
        self.sketch.as_ref().filter(|_| self.episode.as_ref().is_none_or(Episode::draws))
    }
}

/// The parts of a model that live on the host.
#[derive(Default)]
pub(super) struct Intake {
    pub chat: Option<Arc<Chat>>,
    pub flow: Option<(Geometry, Arc<Conditioner>)>,
}

impl Intake {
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
            Work::Reply(turn) => self.reply(turn),
        }?;
        Ok(Prepared { seconds: began.elapsed().as_secs_f64(), ..prepared })
    }

    fn episode(&self, mut request: Request) -> Result<Prepared> {
        request.settings.check()?;
        let (settings, &Request { watch, record, .. }) = (request.settings.clone(), &request);
        let chat = (settings.mode != Mode::Image).then(|| self.chat()).transpose()?;
        let sampling = Sampling { temperature: settings.temperature, ..request.sampling.unwrap_or(self.sampling()) };
        let (geometry, conditioner) = self.flow()?;
        let size = geometry.workspace_size(&request.picture, &settings.flow)?;
        let picture = resized(&mem::take(&mut request.picture).into(), size);
        let mut sketch = Sketch {
            spectral: settings.flow.check()?,
            settings: settings.flow,
            pictures: vec![picture.clone()],
            forced_noise: mem::take(&mut request.forced_noise).into(),
            commission: None,
        };
        let (mut episode, mut text) = (Episode::new(request, picture, geometry.view_area), None);
        if let Some(chat) = chat {
            sampling.check()?;
            if let Some(null_text) = sketch.settings.null_text().filter(|_| settings.mode != Mode::Text) {
                conditioner.check_length(null_text).context("bad negative prompt")?;
            }
            episode.show_picture(chat)?;
            let style = Style { sampling, seed: sketch.settings.seed, watch, record, stop: StopFilter::default() };
            text = Some((style, episode.next_thought(chat)?));
        } else {
            sketch.commission = Some(conditioner.commission(episode.brief(), &sketch.settings, [None; 2])?);
        }
        Ok(Prepared { episode: Some(episode), text, sketch: Some(sketch), ..Prepared::default() })
    }

    fn edit(&self, Edit { pictures, prompt, width, height, settings, noise }: Edit) -> Result<Prepared> {
        let (geometry, conditioner) = self.flow()?;
        Edit::check_picture_count(pictures.len())?;
        let sizes =
            pictures.iter().map(|picture| geometry.workspace_size(picture, &settings)).collect::<Result<Vec<_>>>()?;
        let last = sizes[sizes.len() - 1];
        let (width, height) = geometry.usable_size((width.unwrap_or(last.0), height.unwrap_or(last.1)))?;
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
        let size = Some([height, width].map(|pixels| pixels as usize / geometry.scale()));
        let brief = Brief { text: prompt, pictures: &pictures, detail: Detail::High, size };
        let sketch = Sketch {
            spectral: settings.check()?,
            commission: Some(conditioner.commission(brief, &settings, [None; 2])?),
            pictures: pictures.iter().zip(sizes).map(|(picture, size)| resized(picture, size)).collect(),
            forced_noise: noise.into_iter().collect(),
            settings,
        };
        Ok(Prepared { sketch: Some(sketch), ..Prepared::default() })
    }

    fn reply(
        &self,
        Turn { mut messages, sampling, max_tokens, seed, choices, stop, watch, record }: Turn,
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
        let text =
            (Style { sampling, seed, watch, record, stop }, Assignment { prompt: prompt.into(), max_tokens, allowed });
        Ok(Prepared { text: Some(text), ..Prepared::default() })
    }
}
