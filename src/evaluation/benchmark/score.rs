//! Accuracy, as each benchmark defines it.

use std::collections::BTreeMap;
use std::fmt;

use anyhow::Result;
use itertools::Itertools;
use serde::Serialize;

use super::{Benchmark, Question};
use crate::engine::Thought;
use crate::evaluation::{Proportion, write_measure};

const PUNCTUATION: [char; 16] = [';', ':', '!', '?', '"', '\'', '“', '”', '‘', '’', '*', '`', '(', ')', '[', ']'];
const ARTICLES: [&str; 3] = ["a", "an", "the"];
const NUMBERS: [&str; 11] = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"];

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Answer {
    pub question: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub group: Option<String>,
    /// How many there were. A free answer has none.
    pub choices: usize,
    pub expected: String,
    /// There is none after an error, or if an episode ended without one.
    pub answer: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

impl Answer {
    pub fn new(question: Question, answer: Result<Option<String>>) -> Self {
        let Question { name, group, choices, expected, .. } = question;
        let error = answer.as_ref().err().map(|error| format!("{error:#}"));
        Self { question: name, group, choices: choices.len(), expected, answer: answer.ok().flatten(), error }
    }

    pub fn is_correct(&self) -> bool {
        let is_right =
            |answer| if self.choices == 0 { is_same_answer(answer, &self.expected) } else { answer == self.expected };
        self.answer.as_deref().is_some_and(is_right)
    }

    /// A guess is taken never to hit a free answer.
    fn chance(&self) -> f64 {
        if self.choices == 0 { 0.0 } else { 1.0 / self.choices as f64 }
    }
}

/// Exact match, but for letter case, spacing, the punctuation around words, a leading article and the spelling of numbers.
pub(super) fn is_same_answer(first: &str, second: &str) -> bool {
    let (first_words, second_words) = (normalised(first), normalised(second));
    if first_words.is_empty() { first.trim() == second.trim() } else { first_words == second_words }
}

fn normalised(answer: &str) -> Vec<String> {
    let answer = Thought::parse(answer).answer.as_deref().unwrap_or(answer).to_lowercase();
    let word = |word: &str| {
        let word = word.trim_end_matches('.').trim_matches(PUNCTUATION).trim_end_matches('.');
        let spelled = NUMBERS.iter().position(|number| *number == word);
        // A long number may be an id, which a float would round.
        let decimal = word.parse::<f64>().ok().filter(|_| word.contains('.'));
        spelled.map(|number| number.to_string()).or(decimal.map(|number| number.to_string())).unwrap_or(word.into())
    };
    let mut words = answer.replace(',', " ").split_whitespace().map(word).filter(|word| !word.is_empty()).collect_vec();
    if words.len() > 1 && ARTICLES.contains(&&*words[0]) && words[1].chars().count() > 1 {
        words.remove(0);
    }
    words
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Score {
    #[serde(flatten)]
    pub proportion: Proportion,
    /// The accuracy of guessing.
    pub chance: f64,
}

impl Score {
    /// A trial succeeds if all its answers are right.
    fn of<'a>(trials: impl IntoIterator<Item = &'a [Answer]>) -> Self {
        let (mut correct, mut count, mut chance) = (0, 0, 0.0);
        for answers in trials {
            correct += usize::from(answers.iter().all(Answer::is_correct));
            count += 1;
            chance += answers.iter().map(Answer::chance).product::<f64>();
        }
        Self { proportion: Proportion::new(correct, count), chance: chance / count as f64 }
    }
}

impl fmt::Display for Score {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.proportion.fmt(out)?;
        if self.chance > 0.0 { write!(out, ", chance {:.1}%", 100.0 * self.chance) } else { Ok(()) }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Scores {
    /// Every question weighs the same.
    #[serde(flatten)]
    pub overall: Score,
    pub groups: BTreeMap<String, Score>,
    /// Winoground's own: both pictures of a row get the right caption.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub text_score: Option<Score>,
}

impl Scores {
    /// The answers are in the order of their questions.
    pub fn new(benchmark: Benchmark, answers: &[Answer]) -> Self {
        let grouped = answers.chunks(1).filter_map(|trial| Some((trial[0].group.clone()?, trial))).into_group_map();
        Self {
            overall: Score::of(answers.chunks(1)),
            groups: grouped.into_iter().map(|(group, trials)| (group, Score::of(trials))).collect(),
            text_score: (benchmark == Benchmark::Winoground).then(|| Score::of(answers.chunks(2))),
        }
    }
}

impl fmt::Display for Scores {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write_measure(out, "accuracy", self.overall)?;
        self.groups.iter().try_for_each(|(group, score)| write_measure(out, "", format_args!("{group}: {score}")))?;
        self.text_score.map_or(Ok(()), |score| write_measure(out, "text score", score))
    }
}
