//! A running request, as a state machine that the scheduler can stop and resume at every pass.

use anyhow::{Context, Error, Result};
use image::RgbImage;
use rayon::prelude::*;

use super::adapters::Network;
use super::controller_runner::ControllerRunner;
use super::decode_state::DecodeState;
use super::episode::{Episode, Next};
use super::flow_runner::{FlowInputs, FlowOutput, FlowRunner, FlowState};
use super::model_runner::ModelRunner;
use super::preprocessor::{Inputs, Prepared, Preprocessor};
use super::text::Text;
use super::{Cost, EditOutput, Ending, Event, GenerateOutput, Hop, Output, RequestId};
use crate::models::latent::Latent;
use crate::models::prompt::TooLong;

/// The pass that a job waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    /// Its pictures are to go to the device.
    Upload,
    /// Its next prompt is to be tokenised.
    TokenisePrompt,
    /// Its prompt is ready, and needs pages.
    Reserve,
    Prefill,
    Decode,
    /// Its next conditions are to be tokenised.
    TokeniseConditions,
    /// Its conditions are ready for the text encoder.
    Encode,
    Step,
    /// Its workspace is to be read back.
    View,
    Finished,
}

impl Phase {
    pub fn charge(self, cost: &mut Cost, amount: f64) {
        cost.total += amount;
        *match self {
            Self::TokenisePrompt | Self::Reserve | Self::Prefill => &mut cost.prefill,
            Self::Decode => &mut cost.decode,
            Self::TokeniseConditions | Self::Encode => &mut cost.text_encoder,
            Self::Step => &mut cost.flow,
            Self::Upload | Self::View | Self::Finished => &mut cost.view,
        } += amount;
    }
}

/// A request that has been preprocessed, and waits to be admitted.
pub(super) struct QueuedRequest {
    pub id: RequestId,
    pub prepared: Prepared,
    /// Set if it has been preempted. Its second run repeats this many events, which are not sent again.
    pub events_sent: Option<usize>,
}

enum State {
    /// In image mode there is no sequence.
    Episode {
        episode: Box<Episode>,
        sequence: Option<DecodeState>,
        drawing: FlowState,
    },
    Edit(Edit),
    Generate(DecodeState),
}

struct Edit {
    drawing: FlowState,
    /// What each seed's drawing starts from.
    inputs: FlowInputs,
    n: usize,
    /// It is there once the first picture is.
    output: Option<EditOutput>,
}

impl Edit {
    /// Takes a finished picture. Returns the output if that was the last one, and else starts on the next seed.
    fn take_picture(&mut self, latent: Latent, picture: RgbImage) -> Option<EditOutput> {
        let output = match self.output.take() {
            Some(mut output) => {
                output.other_pictures.push(picture);
                output
            }
            None => EditOutput {
                picture,
                latent,
                other_pictures: Vec::new(),
                skipped_steps: self.drawing.step_cache.as_ref().map(|cache| cache.skipped_steps()),
                settings: self.inputs.settings.clone(),
                seconds: 0.0,
                flops: 0.0,
            },
        };
        if output.pictures().count() == self.n {
            return Some(output);
        }
        self.inputs.settings.seed = self.inputs.settings.seed.wrapping_add(1);
        (self.drawing, self.output) = (FlowState::new(self.inputs.clone()), Some(output));
        None
    }
}

pub(super) struct Job {
    /// Kept, in case the job has to start again.
    pub request: QueuedRequest,
    pub phase: Phase,
    state: State,
    events: Vec<Event>,
    event_count: usize,
    /// How it ended. An episode that ended well has none, since its state is its output.
    result: Option<Result<Output>>,
    pub seconds: Cost,
    flops: Cost,
}

impl Job {
    pub fn new(request: QueuedRequest, runner: &mut ModelRunner) -> Result<Self> {
        let Prepared { inputs, needs, seconds } = request.prepared.clone();
        let mut start_text = |(params, inputs)| -> Result<_> {
            // Adapters change the keys and values of a prefix, so each has its own cached pages.
            let salt = needs[Network::Controller as usize].unwrap_or(0);
            let sequence = runner.controller()?.model.decoder.pool().salted_sequence(salt);
            Ok(DecodeState { sequence, text: Text::new(params, inputs) })
        };
        let (phase, state) = match inputs {
            Inputs::Episode { episode, text, flow } => {
                let sequence = text.map(start_text).transpose()?;
                (Phase::Upload, State::Episode { episode, sequence, drawing: FlowState::new(flow) })
            }
            Inputs::Edit { flow, n } => (
                Phase::Upload,
                State::Edit(Edit { drawing: FlowState::new(flow.clone()), inputs: flow, n, output: None }),
            ),
            Inputs::Generate(params, inputs) => (Phase::Reserve, State::Generate(start_text((params, inputs))?)),
        };
        let (events, no_cost) = (Vec::new(), Cost::default());
        let mut job =
            Self { request, phase, state, events, event_count: 0, result: None, seconds: no_cost, flops: no_cost };
        job.charge(phase, seconds, 0.0);
        Ok(job)
    }

    pub fn decode_state(&mut self) -> Option<&mut DecodeState> {
        match &mut self.state {
            State::Episode { sequence, .. } => sequence.as_mut(),
            State::Edit(_) => None,
            State::Generate(sequence) => Some(sequence),
        }
    }

    pub fn flow_state(&mut self) -> Option<&mut FlowState> {
        match &mut self.state {
            State::Episode { drawing, .. } | State::Edit(Edit { drawing, .. }) => Some(drawing),
            State::Generate(_) => None,
        }
    }

    fn episode(&mut self) -> Option<&mut Episode> {
        if let State::Episode { episode, .. } = &mut self.state { Some(episode) } else { None }
    }

    /// The events since the last call, without those that were sent before a preemption.
    pub fn take_events(&mut self) -> impl Iterator<Item = Event> {
        let repeats = self.request.events_sent.unwrap_or(0).saturating_sub(self.event_count);
        self.event_count += self.events.len();
        self.events.drain(..).skip(repeats)
    }

    /// Frees all that it holds, so that it can start again.
    pub fn preempt(self) -> QueuedRequest {
        QueuedRequest { events_sent: Some(self.event_count), ..self.request }
    }

    /// An error ends this job and no other.
    fn attempt(&mut self, change: impl FnOnce(&mut Self) -> Result<()>) {
        if let Err(error) = change(self) {
            self.fail(error);
        }
    }

    pub fn fail(&mut self, error: Error) {
        self.phase = Phase::Finished;
        self.result = match self.episode().map_or(0, |episode| episode.hops.len()) {
            0 => Some(Err(error)),
            // Outgrowing the context is an ordinary ending, unless the input alone does it.
            _ if error.is::<TooLong>() => None,
            hops => Some(Err(error.context(format!("the episode failed after thought {hops}")))),
        };
    }

    fn finish(&mut self, output: Output) {
        (self.phase, self.result) = (Phase::Finished, Some(Ok(output)));
    }

    fn proceed(&mut self, next: Next) {
        if let (Next::Replace, State::Episode { episode, drawing, .. }) = (&next, &mut self.state) {
            drawing.inputs.pictures = vec![episode.picture.clone()];
        }
        self.phase = match next {
            Next::Write => Phase::TokenisePrompt,
            Next::Draw => Phase::TokeniseConditions,
            Next::Step => Phase::Step,
            Next::Replace => Phase::Upload,
            Next::End => Phase::Finished,
        };
    }

    /// Returns the FLOPs.
    pub fn upload(&mut self, flow_runner: &mut FlowRunner) -> Result<f64> {
        let (latent, flops) = flow_runner.upload(self.flow_state().context("a reply has no workspace")?)?;
        self.phase = match &self.state {
            // Only the first prompt comes with the request.
            State::Episode { episode, .. } if !episode.hops.is_empty() => Phase::TokenisePrompt,
            State::Episode { sequence: Some(_), .. } => Phase::Reserve,
            _ => Phase::Encode,
        };
        self.episode().into_iter().for_each(|episode| episode.keep_latent(latent.as_deref()));
        Ok(flops)
    }

    /// Makes the episodes' next prompts. The device is idle meanwhile, so the jobs are shared among threads.
    pub fn tokenise_prompts(jobs: &mut [&mut Self], preprocessor: &Preprocessor) {
        let episodes: Vec<_> = jobs.iter_mut().filter_map(|job| job.episode()).collect();
        let all_inputs: Vec<_> =
            episodes.into_par_iter().map(|episode| episode.next_thought(preprocessor.chat()?)).collect();
        for (job, inputs) in jobs.iter_mut().zip(all_inputs) {
            job.phase = Phase::Reserve;
            job.attempt(|job| inputs.map(|inputs| job.decode_state().map_or((), |state| state.text.begin(inputs))));
        }
    }

    /// Makes the episodes' next conditions.
    pub fn tokenise_conditions(jobs: &mut [&mut Self], preprocessor: &Preprocessor) {
        let parts = jobs.iter_mut().filter_map(|job| match &mut job.state {
            State::Episode { episode, drawing, .. } => Some((episode, &mut drawing.inputs)),
            State::Edit(_) | State::Generate(_) => None,
        });
        let tokenise = |(episode, inputs): (&mut Box<Episode>, &mut FlowInputs)| {
            inputs.next_conditions =
                Some(preprocessor.flow()?.1.tokenise(episode.condition_inputs(), &inputs.settings, false)?);
            Ok(())
        };
        let results: Vec<_> = parts.collect::<Vec<_>>().into_par_iter().map(tokenise).collect();
        for (job, result) in jobs.iter_mut().zip(results) {
            job.phase = Phase::Encode;
            job.attempt(|_| result);
        }
    }

    pub fn after_controller_pass(&mut self, controller: &ControllerRunner) {
        let Some(DecodeState { text, .. }) = self.decode_state() else { return };
        let (written, ending, has_begun) =
            (std::mem::take(&mut text.written), text.ending.take(), !text.tokens.is_empty());
        self.events.extend(written.into_iter().map(Event::Token));
        match ending {
            Some(ending) => self.attempt(|job| job.end_text(ending?, controller)),
            None => self.phase = if has_begun { Phase::Decode } else { Phase::Prefill },
        }
    }

    fn end_text(&mut self, ending: Ending, controller: &ControllerRunner) -> Result<()> {
        match &mut self.state {
            State::Generate(DecodeState { text, .. }) => {
                let (reasoning, content) = text.whole(&controller.chat)?;
                let output = GenerateOutput {
                    text: content,
                    reasoning,
                    seed: text.params.seed,
                    prompt_tokens: text.prompt_tokens(),
                    token_ids: std::mem::take(&mut text.tokens),
                    logits: std::mem::take(&mut text.logits),
                    finish_reason: ending,
                    seconds: Cost::default(),
                    flops: Cost::default(),
                };
                self.finish(Output::Generate(output));
            }
            State::Episode { episode, sequence: Some(state), .. } => {
                let (thought, kv_bytes) = (state.text.whole(&controller.chat)?.1, controller.kv_bytes(state));
                self.events.push(Event::Thought(thought.clone()));
                let (prompt_tokens, thought_tokens) = (state.text.prompt_tokens(), state.text.tokens.len());
                let hop = Hop { thought, prompt_tokens, thought_tokens, kv_bytes, recording: None };
                state.sequence.truncate(episode.lasting_tokens(state));
                let next = episode.conclude(hop, std::mem::take(&mut state.text.logits), ending == Ending::Length)?;
                self.proceed(next);
            }
            State::Episode { .. } | State::Edit(_) => {}
        }
        Ok(())
    }

    pub fn after_step(&mut self) {
        self.events.push(Event::Step);
        if self.flow_state().is_some_and(|drawing| drawing.is_drawn())
            || self.episode().is_some_and(|episode| episode.records_steps())
        {
            self.phase = Phase::View;
        }
    }

    /// After a hop's last step, or a step that is recorded. Threads share the episodes' part, which resizes pictures.
    pub fn after_view(jobs: &mut [&mut Self], drawn: Vec<FlowOutput>, preprocessor: &Preprocessor) {
        let (mut seen, mut episodes) = (Vec::new(), Vec::new());
        for (job, drawn) in jobs.iter_mut().zip(drawn) {
            match (drawn, &mut job.state) {
                (Err(error), _) => job.fail(error),
                (Ok((latent, picture)), State::Edit(edit)) => match edit.take_picture(latent, picture) {
                    Some(output) => job.finish(Output::Edit(output)),
                    None => job.phase = Phase::Upload,
                },
                (Ok(drawn), State::Episode { drawing, .. }) => {
                    seen.push((drawn, drawing.band, drawing.is_drawn()));
                    episodes.push(job);
                }
                (Ok(_), State::Generate(_)) => {}
            }
        }
        let parts: Vec<_> = episodes.iter_mut().filter_map(|job| job.episode()).zip(seen).collect();
        let follow = |(episode, ((latent, picture), band, is_drawn)): (&mut Episode, ((_, _), _, _))| {
            episode.record_step(band, &picture);
            if is_drawn { episode.see(latent, picture, preprocessor.chat.as_deref()) } else { Ok(Next::Step) }
        };
        let sequels: Vec<_> = parts.into_par_iter().map(follow).collect();
        for (job, next) in episodes.into_iter().zip(sequels) {
            job.attempt(|job| next.map(|next| job.proceed(next)));
        }
    }

    pub fn charge(&mut self, phase: Phase, seconds: f64, flops: f64) {
        phase.charge(&mut self.seconds, seconds);
        phase.charge(&mut self.flops, flops);
    }

    /// Frees its KV pages. It must not be in the middle of a text.
    pub fn drop_cache(&mut self) {
        self.decode_state().into_iter().for_each(|decode_state| decode_state.sequence.truncate(0));
    }

    /// Its costs are known only once its last pass has been charged.
    pub fn into_output(self) -> Result<Output> {
        let Self { seconds, flops, .. } = self;
        Ok(match (self.result.transpose()?, self.state) {
            (Some(Output::Edit(output)), _) => {
                Output::Edit(EditOutput { seconds: seconds.total, flops: flops.total, ..output })
            }
            (Some(Output::Generate(output)), _) => Output::Generate(GenerateOutput { seconds, flops, ..output }),
            (_, State::Episode { episode, .. }) => Output::Episode(episode.into_outcome(seconds, flops)),
            _ => anyhow::bail!("the job is still under way"),
        })
    }
}
