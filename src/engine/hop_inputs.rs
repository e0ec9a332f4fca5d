//! What the networks are given at any hop of an episode, for a trainer to give them the same.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use image::RgbImage;

use super::conditions::ConditionInputs;
use super::episode::Episode;
use super::sizing::resized;
use super::{Condition, EpisodeRequest, Hop, Inspector, Mode, Settings};
use crate::flow::Detail;
use crate::models::prompt::Prompt;

impl Inspector {
    pub(crate) fn workspace_size(&self, size: (u32, u32), settings: &Settings) -> Result<(u32, u32)> {
        self.0.flow()?.0.workspace_size(size, &settings.flow)
    }

    pub(crate) fn workspace(&self, picture: RgbImage, settings: &Settings) -> Result<Arc<RgbImage>> {
        let size = self.workspace_size(picture.dimensions(), settings)?;
        Ok(resized(&picture.into(), size))
    }

    /// `workspaces` is the latest one, or in accumulate mode one for each thought and the latest.
    pub(crate) fn controller_prompt(
        &self,
        query: &str,
        thoughts: Vec<String>,
        workspaces: Vec<RgbImage>,
        settings: &Settings,
    ) -> Result<Arc<Prompt>> {
        ensure!([1, thoughts.len() + 1].contains(&workspaces.len()), "the pictures do not match the thoughts");
        let mode = if workspaces.len() > 1 { Mode::Accumulate } else { Mode::Specflow };
        let mut episode = self.episode(query, thoughts, Settings { mode, ..settings.clone() })?;
        for workspace in workspaces {
            episode.picture = workspace.into();
            episode.show_picture(self.0.chat()?, false)?;
        }
        Ok(episode.next_thought(self.0.chat()?)?.prompt)
    }

    /// The query and the thoughts as the controller reads them, and as a flow does that is conditioned on the trace.
    pub(crate) fn trace_text(&self, query: &str, thoughts: Vec<String>, settings: &Settings) -> Result<String> {
        let settings = Settings { mode: Mode::Specflow, condition: Condition::Trace, ..settings.clone() };
        Ok(self.episode(query, thoughts, settings)?.condition_inputs().text)
    }

    /// With the token that closes a thought.
    pub(crate) fn thought_ids(&self, text: &str) -> Result<Vec<u32>> {
        self.0.chat()?.whole_reply(text)
    }

    pub(crate) fn condition_prompt(&self, text: String, picture: RgbImage, settings: &Settings) -> Result<Arc<Prompt>> {
        let inputs = ConditionInputs { text, pictures: &[picture.into()], detail: Detail::High, size: None };
        // Without guidance no null text is tokenised.
        let settings = super::FlowSettings { guidance: 1.0, ..settings.flow.clone() };
        let [guide, _] = self.0.flow()?.1.tokenise(inputs, &settings, false)?.conditions;
        Ok(guide.context("the guide has no prompt")?.1)
    }

    fn episode(&self, query: &str, thoughts: Vec<String>, settings: Settings) -> Result<Episode> {
        let request = EpisodeRequest::new(RgbImage::default(), query, settings);
        let mut episode = Episode::new(request, Arc::default(), self.0.flow()?.0.view_area);
        episode.hops = thoughts.into_iter().map(|thought| Hop { thought, ..Hop::default() }).collect();
        Ok(episode)
    }
}
