//! Replaying a plan on the true level. The search here only grades: no plan leaves this module.

use serde::Serialize;

use super::{Action, Fault, Level, State};

/// How much of an unknown action a reason quotes.
const QUOTED_CHARACTERS: usize = 24;
pub(super) const NO_PATH: &str = "no path";

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Verdict {
    pub solved: bool,
    /// A short clause, such as "step 5 (L) walks into a hole".
    pub reason: String,
    /// The longest prefix shared with any shortest plan, over that plan's length; 1 when solved.
    pub prefix_credit: f64,
}

pub(super) struct Replay {
    /// Each action that succeeded, with the state that it led to.
    pub steps: Vec<(Action, State)>,
    pub last: State,
    /// Why the next action failed, with that action unless it is unknown.
    pub fault: Option<(Option<Action>, Fault)>,
    pub solved: bool,
}

/// Whether an answer claims that its level has no solution.
pub fn says_no_path(answer: &str) -> bool {
    answer.trim().trim_end_matches('.').eq_ignore_ascii_case(NO_PATH)
}

impl Level {
    pub fn judge(&self, plan: &[String]) -> Verdict {
        let replay = self.replay(plan);
        let prefix_credit = if replay.solved { 1.0 } else { self.prefix_credit(&replay) };
        Verdict { solved: replay.solved, reason: self.reason(plan, &replay), prefix_credit }
    }

    /// Like [`Self::judge`], but its reason also says whether an answer of "no path" is right.
    pub fn judge_with_answer(&self, plan: &[String], answer: Option<&str>) -> Verdict {
        let verdict = self.judge(plan);
        if verdict.solved || !answer.is_some_and(says_no_path) {
            return verdict;
        }
        let rightly = if self.has_solution() { "wrongly" } else { "rightly" };
        Verdict { reason: format!("{rightly} answers that there is no path"), ..verdict }
    }

    pub fn has_solution(&self) -> bool {
        self.explore().0.iter().any(|&state| self.is_solved(state))
    }

    pub(super) fn replay(&self, plan: &[String]) -> Replay {
        let (mut steps, mut last, mut fault) = (Vec::new(), self.first_state(), None);
        for word in plan {
            if self.task().facts().stops_when_solved && self.is_solved(last) {
                break;
            }
            let action = Action::parse(word);
            match action.ok_or("is not an action").and_then(|action| Ok((action, self.act(last, action)?))) {
                Ok(step) => {
                    steps.push(step);
                    last = step.1;
                }
                Err(cause) => {
                    fault = Some((action, cause));
                    break;
                }
            }
        }
        Replay { steps, last, fault, solved: fault.is_none() && self.is_solved(last) }
    }

    fn reason(&self, plan: &[String], replay: &Replay) -> String {
        let count = replay.steps.len();
        if let Some((_, fault)) = replay.fault {
            let word: String = plan[count].trim().escape_debug().take(QUOTED_CHARACTERS).collect();
            return format!("step {} ({word}) {fault}", count + 1);
        }
        if plan.is_empty() { "the plan is empty".into() } else { self.task().definition().outcome(replay) }
    }

    fn prefix_credit(&self, replay: &Replay) -> f64 {
        let (order, depth) = self.explore();
        let Some(shortest) = order.iter().find(|&&state| self.is_solved(state)).and_then(|end| depth[end.index()])
        else {
            return 0.0;
        };
        // The number of steps after which some shortest plan is in each state.
        let mut reached_after = vec![None; depth.len()];
        for &state in order.iter().rev() {
            let steps = depth[state.index()];
            let finishes = steps == Some(shortest) && self.is_solved(state);
            if finishes || self.successors(state).any(|next| reached_after[next.index()] == steps.map(|n| n + 1)) {
                reached_after[state.index()] = steps;
            }
        }
        let shared = (1..).zip(&replay.steps).take_while(|(n, (_, state))| reached_after[state.index()] == Some(*n));
        shared.count() as f64 / shortest as f64
    }

    fn successors(&self, state: State) -> impl Iterator<Item = State> {
        Action::all().filter_map(move |action| self.act(state, action).ok())
    }

    /// Every state that can be reached, in breadth-first order, and the fewest steps to each by its index.
    fn explore(&self) -> (Vec<State>, Vec<Option<usize>>) {
        let mut order = vec![self.first_state()];
        let mut depth = vec![None; self.cells.len() * State::PER_CELL];
        depth[order[0].index()] = Some(0);
        let mut expanded = 0;
        while let Some(&state) = order.get(expanded) {
            expanded += 1;
            for next in self.successors(state) {
                if depth[next.index()].is_none() {
                    depth[next.index()] = depth[state.index()].map(|steps| steps + 1);
                    order.push(next);
                }
            }
        }
        (order, depth)
    }
}
