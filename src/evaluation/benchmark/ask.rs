//! Puts a benchmark's questions to a model.

use std::fmt;

use anyhow::{Result, bail, ensure};
use image::RgbImage;
use serde::Serialize;

use super::{Answer, Benchmark, Question, Scores, Source};
use crate::engine::Service;
use crate::engine::{
    Constraint, EpisodeRequest, GenerateRequest, Mode, Model, Output, Pictures, Sampling, Settings, Work, view_size,
};
use crate::evaluation::costs::{CostTally, Usage};
use crate::evaluation::{Costs, Pace, Progress, Run, item_seed, write_first_few, write_measure};
use crate::picture::{Filter, resize};
use crate::solver::Overrides;
use crate::tasks::Ends;

#[derive(Clone, Debug, Serialize)]
pub struct Results {
    pub benchmark: Benchmark,
    #[serde(flatten)]
    pub scores: Scores,
    /// Questions that ended in an error, and others that got no answer. Both count as wrong.
    pub errors: usize,
    pub unanswered: usize,
    /// Of the pictures as the controller is shown them.
    pub mean_view_pixels: f64,
    #[serde(flatten)]
    pub costs: Option<Costs>,
    #[serde(flatten)]
    pub pace: Pace,
    pub answers: Vec<Answer>,
    pub warnings: Vec<String>,
}

impl Results {
    /// Each with its question's name.
    pub fn error_messages(&self) -> impl Iterator<Item = String> {
        self.answers.iter().filter_map(|answer| Some(format!("{}: {}", answer.question, answer.error.as_ref()?)))
    }
}

impl fmt::Display for Results {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.scores.fmt(out)?;
        if self.unanswered > 0 {
            write_measure(
                out,
                "unanswered",
                format_args!("{}, which ended or outgrew the context first", self.unanswered),
            )?;
        }
        write_measure(out, "picture size", format_args!("{:.3} megapixels on average", self.mean_view_pixels / 1e6))?;
        self.costs.iter().try_for_each(|costs| costs.fmt(out))?;
        self.pace.fmt(out)?;
        write_first_few(out, "error", self.error_messages())
    }
}

/// Refuses a model or a mode that cannot answer questions, with nothing loaded.
pub fn question_settings(model: &Model, overrides: &Overrides) -> Result<Settings> {
    ensure!(
        model.manifest.pictures == Pictures::Any,
        "this model answers no questions; it only solves levels, so name another with --model"
    );
    ensure!(overrides.ends == Ends::default(), "a start or a goal can be named only for a picture of a level");
    let settings = overrides.apply(model.manifest.settings())?;
    ensure!(settings.mode != Mode::Image, "image mode draws a route, and cannot answer questions");
    ensure!(model.manifest.controller.is_some(), "this model has no controller, so it cannot answer questions");
    Ok(settings)
}

impl Source {
    pub fn evaluate(&self, service: &Service, overrides: &Overrides, progress: &dyn Progress) -> Result<Results> {
        let settings = question_settings(service.model(), overrides)?;
        let warnings = warnings(service.model(), &settings);
        warnings.iter().for_each(|warning| progress.warn(warning));
        let (mut answers, mut costs) = (Vec::new(), CostTally::default());
        let judge = |question, output: Result<Output>| {
            let read = output.and_then(read_output);
            let usage = read.as_ref().ok().map(|(_, usage)| usage.clone());
            let answer = Answer::new(question, read.map(|(answer, _)| answer));
            progress.item_finished(answer.is_correct());
            (answer, usage)
        };
        let mut run = Run::new(service, judge, |(answer, usage): (Answer, Option<Usage>)| {
            usage.iter().for_each(|usage| costs.add(usage));
            answers.push(answer);
        });
        let (mut pictures, mut pixels) = (0.0, 0.0);
        self.for_each(|question| {
            let work = question.picture.decode().map(|picture| {
                let view = view_size(picture.dimensions(), &service.model().manifest, &settings.flow);
                (pictures, pixels) = (pictures + 1.0, pixels + f64::from(view.0) * f64::from(view.1));
                work(&question, picture, view, service, settings.clone())
            });
            run.submit(question, work)
        })?;
        let pace = run.finish()?;
        let errors = answers.iter().filter(|answer| answer.error.is_some()).count();
        Ok(Results {
            benchmark: self.benchmark,
            scores: Scores::new(self.benchmark, &answers),
            errors,
            unanswered: answers.iter().filter(|answer| answer.answer.is_none()).count() - errors,
            mean_view_pixels: pixels / pictures,
            costs: costs.finish(),
            pace,
            answers,
            warnings,
        })
    }
}

fn warnings(model: &Model, settings: &Settings) -> Vec<String> {
    if model.draws {
        return model.manifest.untrained(settings, None);
    }
    vec!["this model does not draw, so it answers at once; of the settings only the temperature, the seed and the size of pictures apply".into()]
}

fn work(question: &Question, picture: RgbImage, view: (u32, u32), service: &Service, mut settings: Settings) -> Work {
    let model = service.model();
    let constraint = (!question.choices.is_empty()).then(|| Constraint::Choice(question.choices.clone()));
    let seed = item_seed(settings.flow.seed, &question.name);
    settings.flow.seed = seed;
    if model.draws {
        Work::Episode(EpisodeRequest {
            constraint,
            ..EpisodeRequest::new(picture, model.manifest.question(&question.text), settings)
        })
    } else {
        // A baseline that saw more pixels than an episode does would not be one.
        let picture = resize(&picture, view.0, view.1, Filter::Lanczos);
        let sampling = Sampling { temperature: settings.temperature, ..service.sampling() };
        Work::Generate(GenerateRequest {
            seed,
            constraint,
            ..GenerateRequest::new(vec![picture], &question.text, sampling, settings.max_thought_tokens)
        })
    }
}

fn read_output(output: Output) -> Result<(Option<String>, Usage)> {
    match output {
        Output::Episode(outcome) => Ok((outcome.answer.clone(), (&outcome).into())),
        Output::Generate(reply) => Ok((Some(reply.text.clone()), (&reply).into())),
        Output::Edit(_) => bail!("an edit has no answer"),
    }
}
