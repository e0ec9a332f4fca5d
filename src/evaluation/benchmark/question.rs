//! A question about a picture, and its right answer.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use image::RgbImage;
use itertools::Itertools;

use crate::evaluation::item_seed;
use crate::picture;

pub(super) const LETTERS: std::ops::RangeInclusive<char> = 'A'..='Z';

/// Not yet decoded.
#[derive(Clone, Debug, PartialEq)]
pub enum Picture {
    File(PathBuf),
    Bytes(Vec<u8>),
}

impl Picture {
    pub fn decode(&self) -> Result<RgbImage> {
        match self {
            Self::File(path) => picture::open(path),
            Self::Bytes(bytes) => picture::decode(bytes),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Question {
    pub name: String,
    /// The part of the benchmark that it is also scored in.
    pub group: Option<String>,
    pub picture: Picture,
    pub text: String,
    /// If there are any, the model must give one of them, and `expected` is one.
    pub choices: Vec<String>,
    pub expected: String,
}

/// A question's options, which are answered by letter.
pub(super) struct Options {
    texts: Vec<String>,
    right: usize,
}

impl Options {
    pub fn new(texts: Vec<String>, right: usize) -> Result<Self> {
        let (count, most) = (texts.len(), LETTERS.count());
        ensure!((2..=most).contains(&count), "a question needs 2 to {most} options, and this has {count}");
        ensure!(right < count, "the answer is option {right}, counting from 0, but there are only {count} options");
        Ok(Self { texts, right })
    }

    /// Sorts by hashes, since `rand`'s shuffle may change between its versions.
    pub fn shuffled(self, seed: u64, name: &str) -> Self {
        let key = |place: &usize| item_seed(seed, &format!("{name}, option {place}"));
        let order = (0..self.texts.len()).sorted_by_cached_key(key).collect_vec();
        Self {
            texts: order.iter().map(|&place| self.texts[place].clone()).collect(),
            right: order.iter().take_while(|&&place| place != self.right).count(),
        }
    }

    pub fn ask(self, question: &str, name: String, group: Option<String>, picture: Picture) -> Result<Question> {
        let choices = LETTERS.take(self.texts.len()).map(String::from).collect_vec();
        let lines = choices.iter().zip(&self.texts).map(|(letter, text)| format!("({letter}) {}", text.trim()));
        let text =
            format!("{}\n{}\nAnswer with the option's letter.", filled(question, "question")?, lines.format("\n"));
        Ok(Question { name, group, picture, text, expected: choices[self.right].clone(), choices })
    }
}

/// The text of a field that must have some.
pub(super) fn filled<'a>(text: &'a str, field: &str) -> Result<&'a str> {
    Some(text.trim()).filter(|text| !text.is_empty()).with_context(|| format!("the {field} is empty"))
}
