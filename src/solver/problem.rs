//! What a user asks, and the request that it becomes for a given model.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use image::RgbImage;
use image::imageops::{self, FilterType};

use super::Overrides;
use crate::engine::{Manifest, Mode, Pictures, Request, Settings};
use crate::tasks::{self, Content, Level};

/// A picture and a query for one model. If it is a level, the plan can be judged.
pub struct Problem {
    pub level: Option<Level>,
    pub settings: Settings,
    /// What a reader of the result should know, such as settings that the model was not trained for.
    pub warnings: Vec<String>,
    picture: RgbImage,
    query: String,
}

impl Problem {
    pub fn level(level: Level, prompt: Option<&str>, manifest: &Manifest, overrides: &Overrides) -> Result<Self> {
        if overrides.question {
            let question = prompt.context("a question about a level needs a prompt")?;
            let example = level.task().query();
            ensure!(
                manifest.pictures == Pictures::Any,
                "this model answers no questions; it only solves levels, as in {example:?}"
            );
            return Self::question(draw(&level, manifest.workspace_area), question, manifest, overrides);
        }
        // The longest route takes a hop for every six cells to find and a hop for every four to draw.
        let settings =
            overrides.apply(Settings { max_hops: 12 + level.rows() * level.cols() / 2, ..manifest.settings() })?;
        let mut warnings = manifest.untrained(&settings, Some([level.rows(), level.cols()]));
        if !level.has_solution() {
            warnings.push("this level has no solution".into());
        }
        let prompts = if settings.mode == Mode::Image { &manifest.image_prompts } else { &manifest.prompts };
        let own_query = prompts.get(&level.task().to_string()).map(String::as_str);
        let query = match (
            prompt.map(str::trim).filter(|prompt| !prompt.is_empty() && Some(*prompt) != own_query),
            own_query,
        ) {
            (Some(prompt), None) => prompt.into(),
            // The model's own query has the rules and the thought protocol, so it stays.
            (Some(prompt), Some(own)) if manifest.pictures == Pictures::Any => format!("{prompt}\n{own}"),
            (Some(prompt), Some(_)) if manifest.takes_reworded_queries() => prompt.into(),
            (Some(_), Some(own)) => {
                warnings.push(format!("the model knows one query for this task, and was asked that: {own:?}"));
                own.into()
            }
            (None, own) => own.unwrap_or(level.task().query()).into(),
        };
        Ok(Self { picture: draw(&level, manifest.workspace_area), level: Some(level), settings, warnings, query })
    }

    /// A picture of a level's tiles is read back into that level.
    pub fn picture(
        picture: RgbImage,
        prompt: Option<&str>,
        manifest: &Manifest,
        overrides: &Overrides,
    ) -> Result<Self> {
        match (Level::from_picture(&picture), manifest.pictures, prompt) {
            (Ok(level), ..) => Self::level(level, prompt, manifest, overrides),
            (Err(_), Pictures::Any, Some(question)) => Self::question(picture, question, manifest, overrides),
            (Err(error), Pictures::Any, None) => Err(error.context("a picture that is not a level needs a prompt")),
            (Err(error), Pictures::Tiles, _) => Err(error.context("this model reads only pictures of its own tiles")),
        }
    }

    fn question(picture: RgbImage, question: &str, manifest: &Manifest, overrides: &Overrides) -> Result<Self> {
        let settings = overrides.apply(manifest.settings())?;
        ensure!(settings.mode != Mode::Image, "image mode reads a route, so it needs a level and no question");
        Ok(Self {
            level: None,
            warnings: manifest.untrained(&settings, None),
            settings,
            picture,
            query: manifest.question(question),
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

    pub fn request(&self) -> Request {
        Request::new(self.picture.clone(), &self.query, self.settings.clone())
    }
}

/// Enlarged by a whole factor towards the model's workspace, so that the tiles stay sharp.
fn draw(level: &Level, area: Option<u32>) -> RgbImage {
    let tiles = level.draw();
    match area.map_or(1, |area| (area / (tiles.width() * tiles.height())).isqrt()) {
        0 | 1 => tiles,
        factor => imageops::resize(&tiles, tiles.width() * factor, tiles.height() * factor, FilterType::Nearest),
    }
}
