//! Work under way, as a state machine that the scheduler can stop and resume at every pass.

use std::sync::Arc;

use anyhow::{Context, Error, Result, bail};
use image::RgbImage;
use itertools::Either;
use rayon::prelude::*;

use super::draft::Draft;
use super::episode::Episode;
use super::intake::{Intake, NO_CONTROLLER, NO_FLOW, Prepared};
use super::painter::{Canvas, Drawn, Painter};
use super::writer::Writer;
use super::*;
use crate::models::latent::Latent;
use crate::models::prompt::TooLong;

/// The pass that a job waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    /// Its pictures are to go to the device.
    Upload,
    /// Its next prompt is to be tokenised.
    Compose,
    /// Its prompt is ready, and needs pages.
    Reserve,
    Prefill,
    Decode,
    /// Its next conditions are to be tokenised.
    Commission,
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
            Self::Compose | Self::Reserve | Self::Prefill => &mut cost.prefill,
            Self::Decode => &mut cost.decode,
            Self::Commission | Self::Encode => &mut cost.text_encoder,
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
    End,
}

/// The networks that jobs run on. A model may lack either.
pub(super) struct Crew {
    pub writer: Option<Writer>,
    pub painter: Option<Painter>,
    pub intake: Arc<Intake>,
}

impl Crew {
    pub fn new(writer: Option<Writer>, painter: Option<Painter>) -> Self {
        let chat = writer.as_ref().map(|writer| writer.chat.clone());
        let flow = painter.as_ref().map(|painter| (painter.geometry, painter.encoder.conditioner.clone()));
        Self { writer, painter, intake: Intake { chat, flow }.into() }
    }

    pub fn writer(&mut self) -> Result<&mut Writer> {
        self.writer.as_mut().context(NO_CONTROLLER)
    }

    pub fn painter(&mut self) -> Result<&mut Painter> {
        self.painter.as_mut().context(NO_FLOW)
    }

    /// Frees the device memory that earlier passes have left, and that no job holds.
    pub fn release_buffers(&mut self) {
        self.writer.iter_mut().for_each(|writer| writer.model.release_buffers());
        self.painter.iter_mut().for_each(Painter::release_buffers);
    }
}

/// Work that waits for its turn.
pub(super) struct Order {
    pub ticket: Ticket,
    pub prepared: Prepared,
    /// If it has been deferred, how many events it had by then. Results are repeatable, so those would come again.
    pub told: Option<usize>,
}

pub(super) struct Job {
    /// Kept, in case the job has to start again.
    pub order: Order,
    pub phase: Phase,
    pub draft: Option<Draft>,
    pub canvas: Option<Canvas>,
    /// An edit is a canvas alone, and a reply a draft alone.
    episode: Option<Episode>,
    events: Vec<Event>,
    event_count: usize,
    result: Option<Result<Product>>,
    pub seconds: Cost,
    flops: Cost,
}

enum Product {
    Episode,
    Picture(Latent, RgbImage),
    Text(String, Ending),
}

impl Job {
    pub fn new(order: Order, crew: &Crew) -> Self {
        let Prepared { episode, text, sketch, seconds } = order.prepared.clone();
        let sequence = crew.writer.as_ref().map(|writer| writer.model.decoder.pool().sequence());
        let mut job = Self {
            order,
            phase: if sketch.is_some() { Phase::Upload } else { Phase::Reserve },
            draft: sequence.zip(text).map(|(sequence, (style, assignment))| Draft::new(sequence, style, assignment)),
            canvas: sketch.map(Canvas::new),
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

    /// Those since the last call, but for any that an earlier start has told.
    pub fn take_events(&mut self) -> impl Iterator<Item = Event> {
        let repeats = self.order.told.unwrap_or(0).saturating_sub(self.event_count);
        self.event_count += self.events.len();
        self.events.drain(..).skip(repeats)
    }

    /// Frees all that it holds, so that it can start again.
    pub fn defer(self) -> Order {
        Order { told: Some(self.event_count), ..self.order }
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
            _ if error.is::<TooLong>() => Ok(Product::Episode),
            hops => Err(error.context(format!("the episode failed after thought {hops}"))),
        });
    }

    fn end(&mut self, result: Result<Product>) {
        (self.phase, self.result) = (Phase::Finished, Some(result));
    }

    fn proceed(&mut self, next: Next) {
        match next {
            Next::Write => self.phase = Phase::Compose,
            Next::Draw => self.phase = Phase::Commission,
            Next::Step => self.phase = Phase::Step,
            Next::End => self.end(Ok(Product::Episode)),
        }
    }

    /// Returns the FLOPs.
    pub fn upload(&mut self, painter: &mut Painter) -> Result<f64> {
        let (latent, flops) = painter.upload(self.canvas.as_mut().context("a job without a canvas has pictures")?)?;
        if let Some(episode) = &mut self.episode {
            episode.keep_latent(latent);
        }
        self.phase = if self.draft.is_some() { Phase::Reserve } else { Phase::Encode };
        Ok(flops)
    }

    /// Makes the episodes' next prompts. The device waits for this and its like, so threads share the jobs.
    pub fn compose_all(jobs: &mut [&mut Self], intake: &Intake) {
        let episodes: Vec<_> = jobs.iter().flat_map(|job| &job.episode).collect();
        let assignments: Vec<_> = episodes.par_iter().map(|episode| episode.next_thought(intake.chat()?)).collect();
        for (job, assignment) in jobs.iter_mut().zip(assignments) {
            job.attempt(|job| {
                job.draft.as_mut().context("a job without a draft has a prompt")?.begin(assignment?);
                job.phase = Phase::Reserve;
                Ok(())
            });
        }
    }

    /// Makes the episodes' next conditions.
    pub fn commission_all(jobs: &mut [&mut Self], intake: &Intake) {
        let parts = jobs.iter().flat_map(|job| job.episode.iter().zip(&job.canvas));
        let parts: Vec<_> =
            parts.map(|(episode, canvas)| (episode, &canvas.sketch.settings, canvas.encoded_texts())).collect();
        let commissions: Vec<_> = (parts.into_par_iter())
            .map(|(episode, settings, encoded)| intake.flow()?.1.commission(episode.brief(), settings, encoded))
            .collect();
        for (job, commission) in jobs.iter_mut().zip(commissions) {
            job.attempt(|job| {
                job.canvas.as_mut().context("a job without a canvas has conditions")?.sketch.commission =
                    Some(commission?);
                job.phase = Phase::Encode;
                Ok(())
            });
        }
    }

    /// After a pass of the controller.
    pub fn follow_draft(&mut self, writer: &Writer) {
        self.attempt(|job| {
            let draft = job.draft.as_mut().context("a job without a draft was written to")?;
            job.events.extend(draft.text.written.drain(..).map(Event::Token));
            let Some(ending) = draft.text.ending.take().transpose()? else {
                job.phase = if draft.text.tokens.is_empty() { Phase::Prefill } else { Phase::Decode };
                return Ok(());
            };
            let text = draft.text.whole(&writer.chat)?;
            let Some(episode) = &mut job.episode else {
                job.end(Ok(Product::Text(text, ending)));
                return Ok(());
            };
            job.events.push(Event::Thought(text.clone()));
            let (prompt_tokens, thought_tokens) = (draft.text.prompt_tokens(), draft.text.tokens.len());
            let hop =
                Hop { thought: text, prompt_tokens, thought_tokens, kv_bytes: writer.kv_bytes(draft), recording: None };
            draft.sequence.truncate(episode.lasting_tokens(draft));
            let next = episode.conclude(hop, std::mem::take(&mut draft.text.logits));
            job.proceed(next);
            Ok(())
        });
    }

    pub fn follow_step(&mut self) {
        self.events.push(Event::Step);
        if self.canvas.as_ref().is_some_and(Canvas::is_drawn)
            || self.episode.as_ref().is_some_and(Episode::records_steps)
        {
            self.phase = Phase::View;
        }
    }

    /// After a hop's last step, or a step that is recorded.
    pub fn follow_canvases(jobs: &mut [&mut Self], drawn: Vec<Drawn>, intake: &Intake) {
        let parts: Vec<_> = (jobs.iter_mut())
            .map(|job| (job.episode.as_mut(), job.canvas.as_ref().map(|canvas| (canvas.band, canvas.is_drawn()))))
            .collect();
        let follow = |episode: Option<&mut Episode>, progress: Option<(usize, bool)>, drawn: Drawn| {
            let (latent, picture) = drawn?;
            let Some((episode, (band, is_drawn))) = episode.zip(progress) else {
                return Ok(Either::Right(Product::Picture(latent, picture)));
            };
            episode.record_step(band, &picture);
            if is_drawn { episode.see(latent, picture, intake) } else { Ok(Next::Step) }.map(Either::Left)
        };
        let sequels: Vec<_> = (parts.into_par_iter().zip(drawn))
            .map(|((episode, progress), drawn)| follow(episode, progress, drawn))
            .collect();
        for (job, sequel) in jobs.iter_mut().zip(sequels) {
            match sequel {
                Ok(Either::Left(next)) => job.proceed(next),
                Ok(Either::Right(product)) => job.end(Ok(product)),
                Err(error) => job.fail(error),
            }
        }
    }

    pub fn charge(&mut self, phase: Phase, seconds: f64, flops: f64) {
        phase.charge(&mut self.seconds, seconds);
        phase.charge(&mut self.flops, flops);
    }

    /// Only between two texts.
    pub fn drop_cache(&mut self) {
        self.draft.iter_mut().for_each(|draft| draft.sequence.truncate(0));
    }

    pub fn into_output(self) -> Result<Output> {
        let Self { seconds, flops, .. } = self;
        Ok(match (self.result.context("the job is still under way")??, self.episode, self.draft) {
            (Product::Episode, Some(episode), _) => Output::Episode(episode.into_outcome(seconds, flops)),
            (Product::Picture(latent, picture), ..) => {
                Output::Edit(Edited { picture, latent, seconds: seconds.total, flops: flops.total })
            }
            (Product::Text(text, finish_reason), _, Some(draft)) => {
                let prompt_tokens = draft.text.prompt_tokens();
                Output::Reply(Reply {
                    text,
                    token_ids: draft.text.tokens,
                    finish_reason,
                    prompt_tokens,
                    seconds,
                    flops,
                    logits: draft.text.logits,
                })
            }
            _ => bail!("the job lost its result"),
        })
    }
}
