//! Templates to token ids. Only a template can give a special token: what users and models write stays text.

use aho_corasick::AhoCorasick;
use anyhow::{Context, Result, anyhow, ensure};
use itertools::Itertools;
use tokenizers::{DecodeOptions, EncodeOptions};

use crate::weights::Folder;

/// An escaped character is its decimal code between two of these. No template has this private-use character.
const ESCAPE: char = '\u{e000}';

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    specials: Vec<String>,
    special_finder: AhoCorasick,
}

impl Tokenizer {
    /// `vocabulary` is the size of the model's embedding.
    pub fn read(folder: &Folder, vocabulary: usize) -> Result<Self> {
        let path = folder.join("tokenizer.json");
        let inner = tokenizers::from_str(&folder.text("tokenizer.json")?)
            .map_err(|error| anyhow!("{path} is malformed: {error}"))?;
        let size = inner.get_vocab_size(true);
        ensure!(
            size <= vocabulary,
            "{path} does not match its model: it has {size} tokens, and the model {vocabulary}"
        );
        let specials = inner.get_added_vocabulary().get_added_tokens_decoder().filter(|(_, token)| token.special);
        let specials: Vec<String> = specials.map(|(_, token)| token.content).collect();
        let special_finder = AhoCorasick::new(&specials)?;
        Ok(Self { inner, specials, special_finder })
    }

    pub fn encode_text(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_part(text, true)
    }

    fn encode_part(&self, text: &str, specials_are_text: bool) -> Result<Vec<u32>> {
        let mut options = EncodeOptions::no_specials();
        options.encode_special_tokens = specials_are_text;
        let mut tokens = Vec::new();
        self.inner
            .encode_into(text, &options, &mut tokens)
            .map_err(|error| anyhow!("cannot tokenise the prompt: {error}"))?;
        Ok(tokens.into_iter().map(u32::from).collect())
    }

    /// Makes a text safe to paste into a template. Only the first character of each special token changes, and that of
    /// one that the next text could complete, so the template still sees all else.
    pub fn escape(&self, text: &str) -> String {
        let trimmed = text.trim_end();
        let unfinished = self.specials.iter().flat_map(|special| {
            let prefixes = special.char_indices().skip(1).map(|(length, _)| &special[..length]);
            prefixes.filter_map(|prefix| Some(trimmed.strip_suffix(prefix)?.len()))
        });
        let specials = self.special_finder.find_overlapping_iter(text).map(|special| special.start());
        let starts = specials.chain(unfinished).chain(text.match_indices(ESCAPE).map(|(start, _)| start));
        let (mut escaped, mut end) = (String::new(), 0);
        for start in starts.sorted().dedup() {
            let character = text[start..].chars().next().unwrap_or(ESCAPE);
            escaped += &format!("{}{ESCAPE}{}{ESCAPE}", &text[end..start], u32::from(character));
            end = start + character.len_utf8();
        }
        escaped + &text[end..]
    }

    /// Tokenises a filled template, whose texts have been through [`Self::escape`].
    pub fn encode(&self, mut rest: &str) -> Result<Vec<u32>> {
        let mut ids = Vec::new();
        // Only the stretches between special tokens that hold an escape are tokenised apart from the rest.
        while let Some(escape) = rest.find(ESCAPE) {
            let before = self.special_finder.find_overlapping_iter(&rest[..escape]).last();
            let start = before.map_or(0, |special| special.end());
            let after = self.special_finder.find(&rest[escape..]);
            let end = after.map_or(rest.len(), |special| escape + special.start());
            ids.extend(self.encode_part(&rest[..start], false)?);
            ids.extend(self.encode_text(&unescape(&rest[start..end]).context("the template cut a character in two")?)?);
            rest = &rest[end..];
        }
        ids.extend(self.encode_part(rest, false)?);
        Ok(ids)
    }

    /// The id of a text that is one token, special or not.
    pub fn single_token(&self, text: &str) -> Result<Option<u32>> {
        Ok(self.encode(text)?.into_iter().exactly_one().ok())
    }

    pub fn stream(&self, skip_special_tokens: bool) -> TextStream {
        TextStream(self.inner.decode_stream(Vec::new(), decode_options(skip_special_tokens)))
    }

    /// One token's text, even a special one's.
    pub fn spell(&self, id: u32) -> Result<String> {
        self.decode_with(&[id], false)
    }

    /// Leaves out special tokens.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        self.decode_with(ids, true)
    }

    pub fn decode_with(&self, ids: &[u32], skip_special_tokens: bool) -> Result<String> {
        self.inner.decode(ids, &decode_options(skip_special_tokens)).map_err(cannot_decode)
    }
}

fn decode_options(skip_special_tokens: bool) -> DecodeOptions {
    let mut options = DecodeOptions::default();
    options.skip_special_tokens = skip_special_tokens;
    options
}

fn unescape(text: &str) -> Option<String> {
    let piece = |(index, piece): (usize, &str)| match index % 2 {
        0 => Some(piece.to_owned()),
        _ => char::from_u32(piece.parse().ok()?).map(String::from),
    };
    text.split(ESCAPE).enumerate().map(piece).collect()
}

fn cannot_decode(error: tokenizers::Error) -> anyhow::Error {
    anyhow!("cannot decode tokens: {error}")
}

pub struct TextStream(tokenizers::DecodeStream);

impl TextStream {
    /// The text that this token completes, which is none in the middle of a character.
    pub fn push(&mut self, id: u32) -> Result<String> {
        Ok(self.0.step(&[id]).map_err(cannot_decode)?.unwrap_or_default())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    System,
    User,
    Assistant,
}
