//! The rules of an episode: what the controller reads, what the flow draws, and when it ends. It launches nothing.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use image::RgbImage;
use llguidance::Matcher;

use super::chat::Chat;
use super::conditions::ConditionInputs;
use super::decode_state::DecodeState;
use super::sizing::fit;
use super::text::{Guide, Reasoning, TextInputs};
use super::{
    Condition, Constraint, Cost, EpisodeOutput, EpisodeRequest, FinishReason, Hop, Mode, Recording, Settings,
    StepRecording, Thought,
};
use crate::models::chat_template::{Part, TemplateOptions};
use crate::models::latent::Latent;
use crate::models::prompt::Picture;
use crate::models::tokenizer::Role;

/// A redrawn picture counts as unchanged if no pixel moves by more levels than this. A flow never copies exactly.
const UNCHANGED_LEVELS: u8 = 48;
/// An episode ends after this many hops in a row that change nothing.
const STALL_HOPS: usize = 2;

const ANSWER: &str = "ANSWER: ";

/// What an episode does after a text or a picture.
pub(super) enum Next {
    Write,
    Draw,
    /// The drawing goes on.
    Step,
    /// The request's own picture replaces the one that was drawn.
    Replace,
    End,
}

/// What a thought that gives a structured answer must be.
#[derive(Clone)]
struct AnswerRule {
    matcher: Matcher,
    max_tokens: usize,
}

impl AnswerRule {
    fn accepts(&self, answer: &str) -> Result<bool> {
        let mut matcher = self.matcher.clone();
        let tokens = matcher.tok_env()?.tokenize(&format!("{ANSWER}{answer}"));
        Ok(matcher.try_consume_tokens(&tokens)? == tokens.len() && matcher.is_accepting()?)
    }
}

#[derive(Clone)]
pub(super) struct Episode {
    settings: Settings,
    query: String,
    answer_rule: Option<AnswerRule>,
    forced_thoughts: Vec<String>,
    forced_pictures: BTreeMap<usize, Arc<RgbImage>>,
    record: bool,
    /// If they are to be recorded.
    steps: Option<Vec<StepRecording>>,
    view_area: Option<u32>,
    /// The pictures of the controller's prompt, oldest first.
    views: Vec<Picture>,
    pub picture: Arc<RgbImage>,
    /// Only for recordings.
    latent: Option<Latent>,
    picture_changed: bool,
    idle_hops: usize,
    thought: Thought,
    plan: Vec<String>,
    /// Once it is set, all that may follow is a thought that gives the structured answer.
    finish_reason: Option<FinishReason>,
    pub hops: Vec<Hop>,
}

impl Episode {
    /// `picture` is the request's as a workspace. The controller sees at most `view_area` pixels of it.
    pub fn new(request: EpisodeRequest, picture: Arc<RgbImage>, view_area: Option<u32>) -> Self {
        let EpisodeRequest { query, settings, record, record_pictures, record_steps, .. } = request;
        Self {
            views: Vec::new(),
            settings,
            query,
            answer_rule: None,
            forced_thoughts: request.forced_thoughts,
            forced_pictures: request.forced_pictures,
            record: record || record_pictures,
            steps: record_steps.then(Vec::new),
            view_area,
            picture,
            latent: None,
            picture_changed: false,
            idle_hops: 0,
            thought: Thought::default(),
            plan: Vec::new(),
            finish_reason: None,
            hops: Vec::new(),
        }
    }

    pub fn constrain_answer(&mut self, constraint: &Constraint, chat: &Chat) -> Result<()> {
        let max_tokens =
            constraint.most_tokens().map_or(self.settings.max_thought_tokens, |most| ANSWER.len() + most + 1);
        self.answer_rule = Some(AnswerRule { matcher: chat.matcher(ANSWER, constraint)?, max_tokens });
        Ok(())
    }

    pub fn draws(&self) -> bool {
        self.settings.mode != Mode::Text
    }

    pub fn keep_latent(&mut self, latent: Option<&Latent>) {
        self.latent = latent.filter(|_| self.record).cloned();
    }

    /// Puts the workspace into the controller's next prompts.
    pub fn show_picture(&mut self, chat: &Chat, is_shared: bool) -> Result<()> {
        if self.settings.mode != Mode::Accumulate {
            self.views.clear();
        }
        let area = self.view_area.filter(|&area| self.picture.width() * self.picture.height() > area);
        let view = area.map_or_else(|| self.picture.clone(), |area| fit(&self.picture, area).into());
        self.views.push(chat.prompter.picture(view)?.shared_if(is_shared));
        Ok(())
    }

    /// The query and the thoughts so far, each ending in a newline.
    fn lines(&self) -> Vec<String> {
        [&self.query]
            .into_iter()
            .chain(self.hops.iter().map(|hop| &hop.thought))
            .map(|line| format!("{line}\n"))
            .collect()
    }

    /// The whole prompt is tokenised anew, because tokens can merge across thoughts. The cache then finds what is new.
    pub fn next_thought(&self, chat: &Chat) -> Result<TextInputs> {
        let lines = self.lines();
        let trace = lines.concat();
        let parts = match self.settings.mode {
            Mode::Accumulate => {
                let pictures = self.views.iter().map(|_| Some(Part::Picture)).chain([None]);
                lines
                    .iter()
                    .zip(pictures)
                    .flat_map(|(line, picture)| [Part::Text(line)].into_iter().chain(picture))
                    .collect()
            }
            _ => vec![Part::Text(&trace), Part::Picture],
        };
        let rule = self.answer_rule.as_ref().filter(|_| self.finish_reason.is_some());
        let (max_tokens, guide) = match (rule, self.forced_thoughts.get(self.hops.len())) {
            (Some(rule), _) => (rule.max_tokens, Guide::Grammar(rule.matcher.clone().into())),
            (None, Some(thought)) => chat.whole_reply(thought).map(|tokens| (tokens.len(), Guide::Forced(tokens)))?,
            (None, None) => (self.settings.max_thought_tokens, Guide::Free),
        };
        let prompt = chat.prompt(&[(Role::User, parts)], &self.views, &TemplateOptions::default())?;
        prompt.room(max_tokens, chat.max_model_len)?;
        Ok(TextInputs { prompt: prompt.into(), max_tokens, guide, reasoning: Reasoning::Closed(None) })
    }

    /// How many of the cached tokens the next prompt can use. The thought's own are not among them: there it stands
    /// elsewhere, inside the user's turn.
    pub fn lasting_tokens(&self, decode_state: &DecodeState) -> usize {
        let mut keys = decode_state.sequence.keys().iter();
        let lasting = match self.settings.mode {
            Mode::Accumulate => keys.rposition(|key| key.text().is_none()).map(|last| last + 1),
            _ => keys.position(|key| key.text().is_none()),
        };
        lasting.unwrap_or(0)
    }

    fn add_hop(&mut self, hop: Hop, logits: Vec<f32>) {
        let recording =
            self.latent.clone().map(|workspace| Recording { workspace, picture: self.picture.clone(), logits });
        self.hops.push(Hop { recording, ..hop });
    }

    /// Takes a finished thought, and decides what follows it.
    pub fn conclude(&mut self, hop: Hop, logits: Vec<f32>, is_cut: bool) -> Result<Next> {
        let (mode, repeated) = (self.settings.mode, self.hops.last().is_some_and(|last| last.thought == hop.thought));
        self.thought = Thought::parse(&hop.thought);
        if self.finish_reason.is_some() {
            self.thought.answer = hop.thought.strip_prefix(ANSWER).filter(|_| !is_cut).map(String::from);
            self.finish_reason = if is_cut { Some(FinishReason::MaxTokens) } else { self.finish_reason };
            self.add_hop(hop, logits);
            return Ok(Next::End);
        }
        self.add_hop(hop, logits);
        match &self.thought.plan {
            Some(plan) => self.plan.clone_from(plan),
            None => self.plan.extend_from_slice(&self.thought.actions),
        }
        // Without visual thoughts the picture cannot show progress, so repeated actions count as progress there.
        let moved = self.picture_changed || mode == Mode::Text && !self.thought.actions.is_empty();
        self.idle_hops = if repeated && !moved { self.idle_hops + 1 } else { 0 };

        let endings = [
            (self.thought.ends_episode(), FinishReason::Done),
            (self.idle_hops == STALL_HOPS, FinishReason::Stalled),
            (self.hops.len() == self.settings.max_hops, FinishReason::MaxHops),
        ];
        self.finish_reason = endings.into_iter().find_map(|(applies, reason)| applies.then_some(reason));
        if let Some(rule) = &self.answer_rule
            && let Some(answer) = self.thought.answer.take()
        {
            self.thought.answer = (!is_cut && rule.accepts(&answer)?).then_some(answer);
        }
        Ok(match self.finish_reason {
            Some(_) if self.answer_rule.is_none() || self.thought.answer.is_some() => Next::End,
            None if mode != Mode::Text => Next::Draw,
            _ => Next::Write,
        })
    }

    pub fn condition_inputs(&self) -> ConditionInputs<'_> {
        let text = match (self.settings.mode, self.settings.condition) {
            (Mode::Image, _) => self.query.clone(),
            (_, Condition::Guide) => self.thought.guide.clone(),
            (_, Condition::Trace) => self.lines().concat(),
        };
        ConditionInputs { text, pictures: std::slice::from_ref(&self.picture), detail: self.thought.detail, size: None }
    }

    pub fn records_steps(&self) -> bool {
        self.steps.is_some()
    }

    pub fn record_step(&mut self, band: usize, picture: &RgbImage) {
        if let Some(steps) = &mut self.steps {
            steps.push(StepRecording { hop: self.hops.len().saturating_sub(1), band, picture: picture.clone() });
        }
    }

    /// Takes the redrawn workspace. Only image mode has no controller.
    pub fn see(&mut self, latent: Latent, picture: RgbImage, chat: Option<&Chat>) -> Result<Next> {
        let forced = self.forced_pictures.remove(&self.hops.len());
        let next = if forced.is_some() { Next::Replace } else { Next::Write };
        let picture = forced.unwrap_or_else(|| picture.into());
        let change = picture.iter().zip(self.picture.iter()).fold(0, |most, (new, old)| new.abs_diff(*old).max(most));
        (self.picture, self.picture_changed) = (picture, change > UNCHANGED_LEVELS);
        self.keep_latent(Some(&latent));
        let Some(chat) = chat.filter(|_| self.settings.mode != Mode::Image) else {
            self.add_hop(Hop::default(), Vec::new());
            self.finish_reason = Some(FinishReason::Done);
            return Ok(Next::End);
        };
        self.show_picture(chat, false).map(|()| next)
    }

    /// An episode that ends without a reason of its own has outgrown the context.
    pub fn into_outcome(self, seconds: Cost, flops: Cost) -> EpisodeOutput {
        let Self { hops, plan, picture, thought: Thought { answer, .. }, .. } = self;
        EpisodeOutput {
            hops,
            steps: self.steps.unwrap_or_default(),
            plan,
            answer,
            finish_reason: self.finish_reason.unwrap_or(FinishReason::ContextFull),
            picture,
            seconds,
            flops,
        }
    }
}
