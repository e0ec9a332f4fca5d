//! The rows of one expert episode.

use anyhow::Result;
use image::RgbImage;
use serde::Serialize;

use crate::tasks::{Dice, Hop, Level, Task};

/// How often a sampled thought is one of an episode's last two, which a long episode would hardly ever give.
const ENDING_SHARE: f64 = 0.25;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Style {
    /// Search and walk, hop by hop
    #[default]
    Hops,
    /// The same, with `DETAIL: low`, and `DETAIL: mid` on the last drawing of a maze or lake of up to 256 cells
    Detail,
    /// One row with the whole plan and the whole route, for `--mode text` and `--mode image`
    Whole,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Sample {
    /// A hop that draws, and may stray from the expert's route
    Flow,
    /// A hop with the expert's thought
    Controller,
    /// The same with all earlier workspaces, for `--mode accumulate`
    Accumulate,
}

/// One hop. A picture is a file's name or a data URL.
#[derive(Serialize)]
pub(super) struct TrainingExample {
    episode: u64,
    hop: usize,
    task: Task,
    query: &'static str,
    trace: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    thought: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    guide: Option<String>,
    first: String,
    /// What the trace's last guide was drawn on. Only a controller's sample has it.
    #[serde(skip_serializing_if = "Option::is_none")]
    previous: Option<String>,
    /// What each thought of the trace looked at.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    earlier: Vec<String>,
    before: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    after: Option<String>,
}

/// Stores a picture under a name that is unique in its episode, and says how to find it.
pub(super) trait Store: Fn(usize, &RgbImage) -> Result<String> {}
impl<F: Fn(usize, &RgbImage) -> Result<String>> Store for F {}

pub(super) struct Episode<'a> {
    pub number: u64,
    pub level: &'a Level,
    pub style: Style,
}

impl Episode<'_> {
    /// Hands `take` every row in order.
    pub fn rows(&self, store: impl Store, mut take: impl FnMut(&TrainingExample) -> Result<()>) -> Result<()> {
        let mut row = self.first_row(&store)?;
        if self.style == Style::Whole {
            let (thought, route) = self.level.expert_answer();
            return take(&TrainingExample { thought: Some(thought), after: Some(store(1, &route)?), ..row });
        }
        for hop in self.level.expert_hops() {
            (row.thought, row.guide) = (Some(self.thought(&hop)), hop.guide());
            row.after = hop.after().map(|board| store(row.hop + 1, &board.draw())).transpose()?;
            take(&row)?;
            row.trace.extend(row.thought.take());
            (row.hop, row.before) = (row.hop + 1, row.after.take().unwrap_or_default());
        }
        Ok(())
    }

    /// One random hop. Rows of one episode are so alike that a batch learns more from one each of many.
    pub fn sample(&self, sample: Sample, dice: &mut Dice, store: impl Store) -> Result<TrainingExample> {
        let (count, mut hops) = (self.level.expert_hops().count(), self.level.expert_hops());
        let index = match sample != Sample::Flow && dice.chance(ENDING_SHARE) {
            true => count - 1 - dice.below(count.min(2)),
            false => dice.below(count),
        };
        let mut previous = None;
        let trace = hops.by_ref().take(index).map(|hop| self.thought(previous.insert(hop))).collect();
        let hop = hops.next().expect("the index is below the count");
        let mut row = TrainingExample { hop: index, trace, ..self.first_row(&store)? };
        if index > 0 {
            row.before = store(index, &hop.before.draw())?;
        }
        let experts = self.thought(&hop);
        if sample == Sample::Controller {
            row.previous = previous.map(|hop| store(index - 1, &hop.before.draw())).transpose()?;
        }
        if sample == Sample::Accumulate {
            let earlier = self.level.expert_hops().take(index).enumerate();
            row.earlier = earlier.map(|(index, hop)| store(index, &hop.before.draw())).collect::<Result<_>>()?;
        }
        if sample != Sample::Flow {
            return Ok(TrainingExample { thought: Some(experts), ..row });
        }
        let hop = hop.for_the_flow(dice);
        let after = hop.after().map(|board| store(index + 1, &board.draw())).transpose()?;
        // No controller is to learn a detour.
        let thought = Some(self.thought(&hop)).filter(|thought| *thought == experts);
        Ok(TrainingExample { thought, guide: hop.guide(), after, ..row })
    }

    fn thought(&self, hop: &Hop) -> String {
        hop.thought(self.style == Style::Detail)
    }

    fn first_row(&self, store: &impl Store) -> Result<TrainingExample> {
        let (task, first) = (self.level.task(), store(0, &self.level.draw())?);
        Ok(TrainingExample {
            episode: self.number,
            hop: 0,
            task,
            query: task.query(),
            trace: Vec::new(),
            thought: None,
            guide: None,
            before: first.clone(),
            first,
            previous: None,
            earlier: Vec::new(),
            after: None,
        })
    }
}
