//! What a user asks, and the request that it becomes for a given model.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use image::RgbImage;
use image::imageops::{self, FilterType};

use super::depiction::Depiction;
use super::{Overrides, Provenance, View};
use crate::engine::{DecodingOverrides, EpisodeRequest, Manifest, Mode, Pictures, Settings};
use crate::tasks::{self, Content, Ends, Grid, Level, NoLevel, Reading, Task};

/// A picture and a query for one model. If it is a level, the plan can be judged.
pub struct Problem {
    pub level: Option<Level>,
    pub settings: Settings,
    /// What a reader of the result should know, such as settings that the model was not trained for.
    pub warnings: Vec<String>,
    pub(super) depiction: Option<Depiction>,
    picture: RgbImage,
    query: String,
    decoding: DecodingOverrides,
}

impl Problem {
    pub fn level(level: Level, prompt: Option<&str>, manifest: &Manifest, overrides: &Overrides) -> Result<Self> {
        ensure!(overrides.ends == Ends::default(), "a start or a goal can be named only for a picture of a level");
        Self::pose(level, None, prompt, manifest, overrides)
    }

    /// The model sees the user's `own_picture` of the level, or else its tiles.
    fn pose(
        level: Level,
        own_picture: Option<RgbImage>,
        prompt: Option<&str>,
        manifest: &Manifest,
        overrides: &Overrides,
    ) -> Result<Self> {
        let is_tiles = own_picture.is_none();
        let picture = own_picture.unwrap_or_else(|| enlarged(level.draw(), manifest.workspace_area));
        if overrides.question {
            let question = prompt.context("a question about a level needs a prompt")?;
            let example = level.task().query();
            ensure!(
                manifest.pictures == Pictures::Any,
                "this model answers no questions; it only solves levels, as in {example:?}"
            );
            return Self::question(picture, question, manifest, overrides);
        }
        // The longest route takes a hop for every six cells to find and a hop for every four to draw.
        let mut defaults = Settings { max_hops: 12 + level.rows() * level.cols() / 2, ..manifest.settings() };
        defaults.flow.lora = Some(level.task().to_string()).filter(|task| manifest.task_loras.contains_key(task));
        let (settings, decoding) = (overrides.apply(defaults)?, overrides.decoding.clone());
        let mut warnings = manifest.untrained(&settings, Some([level.rows(), level.cols()]));
        if !level.has_solution() {
            warnings.push("this level has no solution".into());
        }
        let query = level_query(level.task(), prompt, is_tiles, settings.mode, manifest, &mut warnings);
        Ok(Self { picture, level: Some(level), depiction: None, settings, warnings, query, decoding })
    }

    /// A picture of a level is read, so that the plan can be judged.
    pub fn picture(
        picture: RgbImage,
        prompt: Option<&str>,
        manifest: &Manifest,
        overrides: &Overrides,
    ) -> Result<Self> {
        match (Reading::of(&picture, overrides.ends), manifest.pictures, prompt) {
            (Ok(reading), ..) => {
                Self::depict(reading.level.clone(), picture, Some(reading), prompt, manifest, overrides)
            }
            (Err(error), ..) if overrides.ends != Ends::default() => Err(error),
            (Err(error), Pictures::Any, Some(question)) => {
                let mut problem = Self::question(picture, question, manifest, overrides);
                if !error.is::<NoLevel>() && !overrides.question {
                    let doubt = format!("the prompt is taken as a question, since no level was read: {error}");
                    problem = problem.with_context(|| doubt.clone());
                    problem.iter_mut().for_each(|problem| problem.warnings.push(doubt.clone()));
                }
                problem
            }
            (Err(error), ..) if !error.is::<NoLevel>() => Err(error.context("cannot read the level in the picture")),
            (Err(error), Pictures::Any, None) => Err(error.context("a picture that is not a level needs a prompt")),
            (Err(error), Pictures::Tiles, _) => Err(error.context("this model only solves levels")),
        }
    }

    /// A picture with the level that it is known to show, as a data set has them. It need not be readable.
    pub fn known_picture(
        level: Level,
        picture: RgbImage,
        prompt: Option<&str>,
        manifest: &Manifest,
        overrides: &Overrides,
    ) -> Result<Self> {
        let reading = Reading::of(&picture, overrides.ends).ok();
        let agrees = reading.as_ref().is_none_or(|reading| reading.level == level);
        ensure!(agrees, "the picture shows another level than the text that comes with it");
        Self::depict(level, picture, reading, prompt, manifest, overrides)
    }

    fn depict(
        level: Level,
        picture: RgbImage,
        reading: Option<Reading>,
        prompt: Option<&str>,
        manifest: &Manifest,
        overrides: &Overrides,
    ) -> Result<Self> {
        let is_tiles = reading.as_ref().is_some_and(|reading| reading.is_tiles);
        let model_saw = if is_tiles || manifest.pictures == Pictures::Tiles { View::Tiles } else { View::Picture };
        let provenance = Provenance { level: level.to_string(), read_by_code: reading.is_some(), model_saw };
        let grid = reading.map_or_else(|| Grid::filling(&level), |reading| reading.grid);
        let own_picture = (model_saw == View::Picture).then(|| picture.clone());
        let mut problem = Self::pose(level, own_picture, prompt, manifest, overrides)?;
        if !provenance.read_by_code && model_saw == View::Picture && problem.settings.mode == Mode::Image {
            problem.warnings.push("a picture's grid was not found, so its cells are taken to fill it".into());
        }
        problem.depiction = problem.level.is_some().then_some(Depiction { picture, grid, provenance });
        Ok(problem)
    }

    /// The plan that a picture of image mode shows.
    pub(super) fn read_route(&self, drawn: &RgbImage) -> Option<Vec<String>> {
        let level = self.level.as_ref().filter(|_| self.settings.mode == Mode::Image)?;
        let seen = self.depiction.as_ref().filter(|depiction| depiction.provenance.model_saw == View::Picture);
        Some(level.read_route_on(drawn, seen.map_or_else(|| Grid::of_tiles(level), |depiction| depiction.grid)))
    }

    fn question(picture: RgbImage, question: &str, manifest: &Manifest, overrides: &Overrides) -> Result<Self> {
        let settings = overrides.apply(manifest.settings())?;
        ensure!(settings.mode != Mode::Image, "image mode reads a route, so it needs a level and no question");
        Ok(Self {
            level: None,
            depiction: None,
            warnings: manifest.untrained(&settings, None),
            settings,
            picture,
            query: manifest.question(question),
            decoding: overrides.decoding.clone(),
        })
    }

    /// Reads a file with one level or picture.
    pub fn read(path: &Path, prompt: Option<&str>, manifest: &Manifest, overrides: &Overrides) -> Result<Self> {
        ensure!(!path.is_dir(), "{} is a directory; `specflow eval` runs the levels in one", path.display());
        match tasks::read_content(path)? {
            Content::Picture(picture) => Self::picture(picture, prompt, manifest, overrides),
            Content::Levels(levels) => match <[Level; 1]>::try_from(levels) {
                Ok([level]) => Self::level(level, prompt, manifest, overrides),
                Err(levels) => bail!("{} holds {} levels; `specflow eval` runs them all", path.display(), levels.len()),
            },
        }
    }

    pub fn is_constrained(&self) -> bool {
        self.decoding.structured_outputs.is_some()
    }

    pub fn request(&self) -> EpisodeRequest {
        let DecodingOverrides { sampling, structured_outputs: constraint } = self.decoding.clone();
        EpisodeRequest {
            sampling,
            constraint,
            ..EpisodeRequest::new(self.picture.clone(), &self.query, self.settings.clone())
        }
    }
}

/// What the model is asked about a level, given the user's `prompt` and whether it sees our tiles.
pub(crate) fn level_query(
    task: Task,
    prompt: Option<&str>,
    is_tiles: bool,
    mode: Mode,
    manifest: &Manifest,
    warnings: &mut Vec<String>,
) -> String {
    let prompts = if mode == Mode::Image { &manifest.image_prompts } else { &manifest.prompts };
    let own_query = prompts.get(&task.to_string()).map(String::as_str);
    match (prompt.map(str::trim).filter(|prompt| !prompt.is_empty() && Some(*prompt) != own_query), own_query) {
        (Some(prompt), None) => prompt.into(),
        // A LoRA that was trained on the user's kind of picture needs its own words alone.
        (Some(prompt), _) if !is_tiles && mode == Mode::Image => prompt.into(),
        // The model's own query has the rules and the thought protocol, so it stays.
        (Some(prompt), Some(own)) if manifest.pictures == Pictures::Any => format!("{prompt}\n{own}"),
        (Some(prompt), Some(_)) if manifest.takes_reworded_queries() => prompt.into(),
        (Some(_), Some(own)) => {
            warnings.push(format!("the model knows one query for this task, and was asked that: {own:?}"));
            own.into()
        }
        (None, Some(own)) if !is_tiles => {
            warnings.push("the model's query describes its tiles: say in a prompt what this picture shows".into());
            own.into()
        }
        (None, own) => own.unwrap_or(task.query()).into(),
    }
}

/// Tiles grow by a whole factor towards the model's workspace, so that they stay sharp.
pub(crate) fn enlarged_size((width, height): (u32, u32), area: Option<u32>) -> (u32, u32) {
    let factor = area.map_or(1, |area| (area / (width * height).max(1)).isqrt().max(1));
    (width * factor, height * factor)
}

pub(crate) fn enlarged(tiles: RgbImage, area: Option<u32>) -> RgbImage {
    let (width, height) = enlarged_size(tiles.dimensions(), area);
    if width == tiles.width() { tiles } else { imageops::resize(&tiles, width, height, FilterType::Nearest) }
}
