//! A running request, as a state machine that the scheduler can stop and resume at every pass.

use anyhow::{Context, Error, Result, bail};
use image::RgbImage;
use itertools::Either;
use rayon::prelude::*;

use super::controller_runner::ControllerRunner;
use super::decode_state::DecodeState;
use super::episode::Episode;
use super::flow_runner::{FlowOutput, FlowRunner, FlowState};
use super::model_runner::ModelRunner;
use super::preprocessor::{Prepared, Preprocessor};
use super::*;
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

/// A request that has been preprocessed, and waits to be admitted.
pub(super) struct QueuedRequest {
    pub id: RequestId,
    pub prepared: Prepared,
    /// Set if it has been preempted. Its second run repeats this many events, which are not sent again.
    pub events_sent: Option<usize>,
}

pub(super) struct Job {
    /// Kept, in case the job has to start again.
    pub request: QueuedRequest,
    pub phase: Phase,
    pub decode_state: Option<DecodeState>,
    pub flow_state: Option<FlowState>,
    /// An edit has only a flow state, and a generation only a decode state.
    episode: Option<Episode>,
    events: Vec<Event>,
    event_count: usize,
    result: Option<Result<JobResult>>,
    pub seconds: Cost,
    flops: Cost,
}

enum JobResult {
    Episode,
    Picture(Latent, RgbImage),
    Text(String, Ending),
}

impl Job {
    pub fn new(request: QueuedRequest, runner: &ModelRunner) -> Self {
        let Prepared { episode, text, flow_inputs, seconds } = request.prepared.clone();
        let sequence = runner.controller.as_ref().map(|controller| controller.model.decoder.pool().sequence());
        let mut job = Self {
            request,
            phase: if flow_inputs.is_some() { Phase::Upload } else { Phase::Reserve },
            decode_state: sequence
                .zip(text)
                .map(|(sequence, (params, inputs))| DecodeState::new(sequence, params, inputs)),
            flow_state: flow_inputs.map(FlowState::new),
            episode,
            events: Vec::new(),
            event_count: 0,
            result: None,
            seconds: Cost::default(),
            flops: Cost::default(),
        };
        job.charge(job.phase, seconds, 0.0);
        job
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
        self.end(match self.episode.as_ref().map_or(0, |episode| episode.hops.len()) {
            0 => Err(error),
            // Outgrowing the context is an ordinary ending, unless the input alone does it.
            _ if error.is::<TooLong>() => Ok(JobResult::Episode),
            hops => Err(error.context(format!("the episode failed after thought {hops}"))),
        });
    }

    fn end(&mut self, result: Result<JobResult>) {
        (self.phase, self.result) = (Phase::Finished, Some(result));
    }

    fn proceed(&mut self, next: Next) {
        match next {
            Next::Write => self.phase = Phase::TokenisePrompt,
            Next::Draw => self.phase = Phase::TokeniseConditions,
            Next::Step => self.phase = Phase::Step,
            Next::Replace => {
                if let Some((flow_state, episode)) = self.flow_state.as_mut().zip(self.episode.as_ref()) {
                    flow_state.inputs.pictures = vec![episode.picture.clone()];
                }
                self.phase = Phase::Upload;
            }
            Next::End => self.end(Ok(JobResult::Episode)),
        }
    }

    /// Returns the FLOPs.
    pub fn upload(&mut self, flow_runner: &mut FlowRunner) -> Result<f64> {
        let (latent, flops) =
            flow_runner.upload(self.flow_state.as_mut().context("a job without a flow state has pictures")?)?;
        self.phase = if self.decode_state.is_some() { Phase::Reserve } else { Phase::Encode };
        if let Some(episode) = &mut self.episode {
            episode.keep_latent(latent);
            // Only the first prompt comes with the request.
            if !episode.hops.is_empty() {
                self.phase = Phase::TokenisePrompt;
            }
        }
        Ok(flops)
    }

    /// Makes the episodes' next prompts. The device is idle meanwhile, so the jobs are shared among threads.
    pub fn tokenise_prompts(jobs: &mut [&mut Self], preprocessor: &Preprocessor) {
        let episodes: Vec<_> = jobs.iter().flat_map(|job| &job.episode).collect();
        let all_inputs: Vec<_> =
            episodes.par_iter().map(|episode| episode.next_thought(preprocessor.chat()?)).collect();
        for (job, inputs) in jobs.iter_mut().zip(all_inputs) {
            job.attempt(|job| {
                job.decode_state.as_mut().context("a job without a sequence has a prompt")?.begin(inputs?);
                job.phase = Phase::Reserve;
                Ok(())
            });
        }
    }

    /// Makes the episodes' next conditions.
    pub fn tokenise_conditions(jobs: &mut [&mut Self], preprocessor: &Preprocessor) {
        let parts = jobs.iter().flat_map(|job| job.episode.iter().zip(&job.flow_state));
        let parts: Vec<_> = parts
            .map(|(episode, flow_state)| (episode, &flow_state.inputs.settings, flow_state.encoded_texts()))
            .collect();
        let all_conditions: Vec<_> = (parts.into_par_iter())
            .map(|(episode, settings, encoded)| {
                preprocessor.flow()?.1.tokenise(episode.condition_inputs(), settings, encoded)
            })
            .collect();
        for (job, next_conditions) in jobs.iter_mut().zip(all_conditions) {
            job.attempt(|job| {
                let flow_state = job.flow_state.as_mut().context("a job without a flow state has conditions")?;
                flow_state.inputs.next_conditions = Some(next_conditions?);
                job.phase = Phase::Encode;
                Ok(())
            });
        }
    }

    pub fn after_controller_pass(&mut self, controller: &ControllerRunner) {
        self.attempt(|job| {
            let decode_state = job.decode_state.as_mut().context("a job without a sequence was written to")?;
            job.events.extend(decode_state.text.written.drain(..).map(Event::Token));
            let Some(ending) = decode_state.text.ending.take().transpose()? else {
                job.phase = if decode_state.text.tokens.is_empty() { Phase::Prefill } else { Phase::Decode };
                return Ok(());
            };
            let text = decode_state.text.whole(&controller.chat)?;
            let Some(episode) = &mut job.episode else {
                job.end(Ok(JobResult::Text(text, ending)));
                return Ok(());
            };
            job.events.push(Event::Thought(text.clone()));
            let (prompt_tokens, thought_tokens) = (decode_state.text.prompt_tokens(), decode_state.text.tokens.len());
            let hop = Hop {
                thought: text,
                prompt_tokens,
                thought_tokens,
                kv_bytes: controller.kv_bytes(decode_state),
                recording: None,
            };
            decode_state.sequence.truncate(episode.lasting_tokens(decode_state));
            let next = episode.conclude(hop, std::mem::take(&mut decode_state.text.logits));
            job.proceed(next);
            Ok(())
        });
    }

    pub fn after_step(&mut self) {
        self.events.push(Event::Step);
        if self.flow_state.as_ref().is_some_and(FlowState::is_drawn)
            || self.episode.as_ref().is_some_and(Episode::records_steps)
        {
            self.phase = Phase::View;
        }
    }

    /// After a hop's last step, or a step that is recorded.
    pub fn after_view(jobs: &mut [&mut Self], drawn: Vec<FlowOutput>, preprocessor: &Preprocessor) {
        let progress = |flow_state: &FlowState| (flow_state.band, flow_state.is_drawn());
        let parts: Vec<_> =
            jobs.iter_mut().map(|job| (job.episode.as_mut(), job.flow_state.as_ref().map(progress))).collect();
        let follow = |episode: Option<&mut Episode>, progress: Option<(usize, bool)>, drawn: FlowOutput| {
            let (latent, picture) = drawn?;
            let Some((episode, (band, is_drawn))) = episode.zip(progress) else {
                return Ok(Either::Right(JobResult::Picture(latent, picture)));
            };
            episode.record_step(band, &picture);
            if is_drawn { episode.see(latent, picture, preprocessor) } else { Ok(Next::Step) }.map(Either::Left)
        };
        let sequels: Vec<_> = (parts.into_par_iter().zip(drawn))
            .map(|((episode, progress), drawn)| follow(episode, progress, drawn))
            .collect();
        for (job, sequel) in jobs.iter_mut().zip(sequels) {
            match sequel {
                Ok(Either::Left(next)) => job.proceed(next),
                Ok(Either::Right(result)) => job.end(Ok(result)),
                Err(error) => job.fail(error),
            }
        }
    }

    pub fn charge(&mut self, phase: Phase, seconds: f64, flops: f64) {
        phase.charge(&mut self.seconds, seconds);
        phase.charge(&mut self.flops, flops);
    }

    /// Frees its KV pages. It must not be in the middle of a text.
    pub fn drop_cache(&mut self) {
        self.decode_state.iter_mut().for_each(|decode_state| decode_state.sequence.truncate(0));
    }

    pub fn into_output(self) -> Result<Output> {
        let Self { seconds, flops, .. } = self;
        Ok(match (self.result.context("the job is still under way")??, self.episode, self.decode_state) {
            (JobResult::Episode, Some(episode), _) => Output::Episode(episode.into_outcome(seconds, flops)),
            (JobResult::Picture(latent, picture), ..) => {
                Output::Edit(EditOutput { picture, latent, seconds: seconds.total, flops: flops.total })
            }
            (JobResult::Text(text, finish_reason), _, Some(decode_state)) => {
                let prompt_tokens = decode_state.text.prompt_tokens();
                Output::Generate(GenerateOutput {
                    text,
                    token_ids: decode_state.text.tokens,
                    finish_reason,
                    prompt_tokens,
                    seconds,
                    flops,
                    logits: decode_state.text.logits,
                })
            }
            _ => bail!("the job lost its result"),
        })
    }
}
