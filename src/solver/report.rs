//! The result of one episode, as `solve --json` prints it.

use serde::Serialize;

use super::{Problem, Provenance};
use crate::engine::{Cost, EpisodeOutput, FinishReason, KvBytes, Platform, Settings};
use crate::tasks::Task;

#[derive(Clone, Debug, Serialize)]
pub struct Report {
    /// Whether the plan solves the level when replayed. There is no judge for a question.
    pub solved: Option<bool>,
    pub verdict: Option<String>,
    pub prefix_credit: Option<f64>,
    pub task: Option<Task>,
    /// If the level came as a picture.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reading: Option<Provenance>,
    pub plan: Vec<String>,
    pub answer: Option<String>,
    pub thoughts: Vec<String>,
    pub hops: usize,
    pub finish_reason: FinishReason,
    #[serde(flatten)]
    pub platform: Platform,
    pub seconds: Cost,
    pub flops: Cost,
    pub peak_kv_bytes: usize,
    pub kv_bytes_by_hop: Vec<KvBytes>,
    pub settings: Settings,
    pub warnings: Vec<String>,
}

impl Report {
    pub fn new(problem: &Problem, outcome: &EpisodeOutput, platform: Platform) -> Self {
        let drawn = problem.read_route(&outcome.picture);
        let plan = drawn.as_ref().unwrap_or(&outcome.plan).clone();
        let verdict = problem.level.as_ref().map(|level| level.judge_with_answer(&plan, outcome.answer.as_deref()));
        Self {
            solved: verdict.as_ref().map(|verdict| verdict.solved),
            prefix_credit: verdict.as_ref().map(|verdict| verdict.prefix_credit),
            verdict: verdict.map(|verdict| verdict.reason),
            task: problem.level.as_ref().map(|level| level.task()),
            reading: problem.depiction.as_ref().map(|depiction| depiction.provenance.clone()),
            plan,
            answer: outcome.answer.clone(),
            thoughts: outcome.hops.iter().filter(|_| drawn.is_none()).map(|hop| hop.thought.clone()).collect(),
            hops: outcome.hops.len(),
            finish_reason: outcome.finish_reason,
            platform,
            seconds: outcome.seconds,
            flops: outcome.flops,
            peak_kv_bytes: outcome.hops.iter().map(|hop| hop.kv_bytes.total).max().unwrap_or(0),
            kv_bytes_by_hop: outcome.hops.iter().map(|hop| hop.kv_bytes).collect(),
            settings: problem.settings.clone(),
            warnings: problem.warnings.clone(),
        }
    }

    /// A level was solved, or a question was answered.
    pub fn succeeded(&self) -> bool {
        self.solved.unwrap_or(self.finish_reason == FinishReason::Done)
    }
}
