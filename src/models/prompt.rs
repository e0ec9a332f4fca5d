//! Prompts with pictures, and what makes them. None of it needs a device, so any thread can do it.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result, ensure};
use image::RgbImage;

use super::config::LanguageConfig;
use super::decoder::Token;
use super::patches::{PixelLimits, Preprocessor};
use super::tokenizer::Tokenizer;
use crate::digest::Digest;
use crate::kv::Key;

/// A picture at the size that one model's vision tower takes. Clones keep the identity, by which the KV cache knows its
/// tokens again.
#[derive(Clone)]
pub struct Picture {
    pub(super) identity: u64,
    /// Whether the identity is a hash of the pixels, so that other requests can find its features.
    pub(super) is_shared: bool,
    pub(super) pixels: Arc<RgbImage>,
    /// Rows and columns of tokens.
    pub(super) grid: [usize; 2],
}

impl Picture {
    pub fn identity(&self) -> u64 {
        self.identity
    }

    /// Hashing takes time, so this is for users' pictures, which may come again, and not for those that the flow drew.
    pub fn shared_if(self, is_shared: bool) -> Self {
        let identity = if is_shared { Digest::of_picture(&self.pixels).number() } else { self.identity };
        Self { identity, is_shared, ..self }
    }
}

pub(super) struct Placed {
    pub picture: Picture,
    pub tokens: Range<usize>,
}

/// A prompt whose pictures have been expanded to their tokens.
pub struct Prompt {
    pub keys: Vec<Key>,
    pub(super) tokens: Vec<Token>,
    pictures: Vec<Placed>,
    /// The position of the token that follows. A picture advances it by its longer side, not by its area.
    pub next_position: i32,
    max_positions: usize,
}

impl Prompt {
    fn push_text(&mut self, id: u32) {
        self.tokens.push(Token::text(id, self.next_position));
        self.keys.push(Key::Text(id));
        self.next_position += 1;
    }

    fn push_picture(&mut self, picture: &Picture) {
        let ([rows, cols], start, at) = (picture.grid, self.keys.len(), self.next_position);
        let position = |index: usize| [at, at + (index / cols) as i32, at + (index % cols) as i32];
        self.tokens.extend((0..rows * cols).map(|index| Token { id: -1, feature: -1, position: position(index) }));
        self.keys.resize(self.tokens.len(), Key::Picture(picture.identity));
        self.pictures.push(Placed { picture: picture.clone(), tokens: start..self.keys.len() });
        self.next_position += rows.max(cols) as i32;
    }

    /// The pictures as the vision tower takes them.
    pub fn pixels(&self) -> impl Iterator<Item = &RgbImage> {
        self.pictures.iter().map(|placed| &*placed.picture.pixels)
    }

    pub(super) fn pictures_in(&self, tokens: Range<usize>) -> Vec<&Placed> {
        self.pictures
            .iter()
            .filter(|placed| placed.tokens.start < tokens.end && placed.tokens.end > tokens.start)
            .collect()
    }

    /// Where a chunk of about `budget` tokens ends. It splits no picture, which the vision tower has to see whole.
    pub fn chunk_end(&self, start: usize, budget: usize) -> usize {
        let end = self.keys.len().min(start.saturating_add(budget));
        self.pictures.iter().find(|placed| placed.tokens.contains(&(end - 1))).map_or(end, |placed| placed.tokens.end)
    }

    /// The tokens that can follow it, within a context of `limit` and the positions that the model knows.
    /// It is an error if they are fewer than `reserved`.
    pub fn room(&self, reserved: usize, limit: usize) -> Result<usize, TooLong> {
        let room = |used: usize, limit: usize| {
            let needed = used.saturating_add(reserved);
            if needed > limit { Err(TooLong { needed, limit }) } else { Ok(limit - used) }
        };
        Ok(room(self.keys.len(), limit)?.min(room(self.next_position as usize, self.max_positions)?))
    }
}

#[derive(Debug)]
pub struct TooLong {
    pub needed: usize,
    pub limit: usize,
}

impl std::error::Error for TooLong {}

impl std::fmt::Display for TooLong {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            formatter,
            "the prompt is too long: it needs {} tokens, and the context holds {} (`max_model_len`, or the model's own limit)",
            self.needed, self.limit
        )
    }
}

pub struct Prompter {
    pub tokenizer: Tokenizer,
    preprocessor: Option<Preprocessor>,
    picture_token: Option<u32>,
    max_positions: usize,
}

impl Prompter {
    pub(super) fn new(config: &LanguageConfig, tokenizer: Tokenizer, preprocessor: Option<Preprocessor>) -> Self {
        Self {
            picture_token: config.image_token_id.filter(|_| preprocessor.is_some()),
            max_positions: config.max_position_embeddings.unwrap_or(usize::MAX),
            tokenizer,
            preprocessor,
        }
    }

    pub fn sees_pictures(&self) -> bool {
        self.preprocessor.is_some()
    }

    fn preprocessor(&self) -> Result<&Preprocessor> {
        self.preprocessor.as_ref().context("this model takes no pictures")
    }

    /// The rows and columns of tokens that a picture becomes.
    pub fn grid(&self, picture: &RgbImage, limits: PixelLimits) -> Result<[usize; 2]> {
        self.preprocessor()?.grid_within(picture.dimensions(), limits)
    }

    pub fn picture(&self, pixels: impl Into<Arc<RgbImage>>) -> Result<Picture> {
        self.picture_within(pixels.into(), PixelLimits::default())
    }

    pub fn picture_within(&self, pixels: Arc<RgbImage>, limits: PixelLimits) -> Result<Picture> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let (grid, identity) = (self.grid(&pixels, limits)?, NEXT.fetch_add(1, Ordering::Relaxed));
        Ok(Picture { identity, is_shared: false, pixels: self.preprocessor()?.fit(pixels, grid), grid })
    }

    /// `ids` has one picture token for each of `pictures`.
    pub fn prompt(&self, ids: &[u32], pictures: &[Picture]) -> Result<Prompt> {
        let most_tokens = ids.len() + pictures.iter().map(|picture| picture.grid[0] * picture.grid[1]).sum::<usize>();
        let mut prompt = Prompt {
            keys: Vec::with_capacity(most_tokens),
            tokens: Vec::with_capacity(most_tokens),
            pictures: Vec::new(),
            next_position: 0,
            max_positions: self.max_positions,
        };
        let mut pictures = pictures.iter();
        for &id in ids {
            if self.picture_token == Some(id) {
                prompt.push_picture(
                    pictures.next().context("the template has more picture tokens than there are pictures")?,
                );
            } else {
                prompt.push_text(id);
            }
        }
        ensure!(pictures.next().is_none(), "the template has no image_token_id of the config for a picture");
        ensure!(!prompt.keys.is_empty(), "the prompt is empty");
        Ok(prompt)
    }
}
