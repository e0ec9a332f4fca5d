//! Names of things on the hub.

use std::fmt;

use percent_encoding::percent_decode_str;

use crate::paths::stays_inside;

const DEFAULT_REVISION: &str = "main";

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Repository {
    /// `ORG/NAME`.
    pub name: String,
    /// A branch, a tag or a commit.
    pub revision: String,
}

/// `ORG/NAME[@REVISION][/PATH]`. A slash in the revision is written `%2F`.
pub struct HubId {
    pub repository: Repository,
    pub path: String,
}

impl HubId {
    pub fn parse(text: &str) -> Option<Self> {
        let (owner, rest) = text.split_once('/')?;
        let (model, path) = rest.split_once('/').unwrap_or((rest, ""));
        let (model, revision) = model.split_once('@').unwrap_or((model, DEFAULT_REVISION));
        let revision = percent_decode_str(revision).decode_utf8().ok()?.into_owned();
        let is_revision = revision.split('/').all(|part| !part.is_empty() && !part.starts_with('.'));
        let is_id = is_name(owner) && is_name(model) && is_revision && stays_inside(&revision) && stays_inside(path);
        // No repository is named like this, but many a local file is.
        (is_id && !model.ends_with(".safetensors"))
            .then(|| Self { repository: Repository { name: format!("{owner}/{model}"), revision }, path: path.into() })
    }
}

/// The hub's rules, which also keep the folders of the cache apart.
fn is_name(name: &str) -> bool {
    let is_word = |character: char| character.is_ascii_alphanumeric() || character == '_';
    name.starts_with(is_word)
        && name.ends_with(is_word)
        && name.chars().all(|character| is_word(character) || "-.".contains(character))
        && !name.contains("--")
        && !name.contains("..")
}

/// Whether `text` is a hash of this many hexadecimal digits, and so is safe as a file name.
pub fn is_hash(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f'))
}

pub fn hexadecimal(hash: impl AsRef<[u8]>) -> String {
    hash.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

pub fn is_commit(text: &str) -> bool {
    is_hash(text, 40)
}

impl fmt::Display for Repository {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.revision.as_str() {
            DEFAULT_REVISION => write!(formatter, "{}", self.name),
            revision => write!(formatter, "{}@{revision}", self.name),
        }
    }
}
