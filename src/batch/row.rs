//! One line of the input: its id, its fields, and the hash that ties a result to it.

use std::collections::HashMap;
use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use itertools::Itertools;
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use super::lines::Line;
use super::pictures::PictureHashes;
use crate::digest::Digest;
use crate::json::check_value_count;
use crate::openai::picture_files;
use crate::solver::edit_outputs;

pub const MAX_LINE_BYTES: u64 = 32 << 20;
const MAX_JSON_VALUES: usize = 1_000_000;
const MAX_ID_BYTES: usize = 1024;
const MAX_FOLDER_NAME: usize = 100;
const OPENAI_FIELDS: [&str; 3] = ["method", "url", "body"];

pub type Fields = Map<String, Value>;

/// What a result repeats of its row.
#[derive(Clone, Debug)]
pub struct Label {
    pub line: u64,
    /// A string or an integer. Null if the line has no id of its own.
    pub custom_id: Value,
    /// Of the id and the content. Spacing, the order of fields and null fields do not count.
    pub hash: Digest,
    /// Empty until the row is prepared.
    pub picture_hashes: PictureHashes,
    /// As it was written, since parsing would round its numbers.
    pub metadata: Option<Box<RawValue>>,
    pub is_openai: bool,
}

impl fmt::Display for Label {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.custom_id {
            Value::Null => write!(formatter, "line {}", self.line),
            id => write!(formatter, "line {} ({id})", self.line),
        }
    }
}

#[derive(Debug)]
pub struct Row {
    pub label: Label,
    /// Of the id alone, or of the line's number if it has none. It picks the row's shard and seed.
    pub key: Digest,
    /// All but the id and the metadata.
    pub fields: Result<Fields>,
}

impl Row {
    /// A blank line is no row. Any other is one, if only to carry its error.
    pub fn parse(line: &Line) -> Option<Self> {
        // Files that were joined with `cat` have byte-order marks in the middle.
        let bytes = line.bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line.bytes).trim_ascii();
        if bytes.is_empty() && !line.is_too_long {
            return None;
        }
        let fields = read_object(bytes, line.is_too_long);
        let (hash, metadata, is_openai) = match &fields {
            Ok(fields) => {
                let mut sorted = Value::Object(fields.clone());
                sorted.sort_all_objects();
                let is_openai = OPENAI_FIELDS.iter().any(|&name| fields.contains_key(name));
                (Digest::of(sorted.to_string()), fields.get("metadata").and_then(|_| raw_metadata(bytes)), is_openai)
            }
            Err(_) => (Digest::of(bytes), None, false),
        };
        let label = Label {
            line: line.number,
            custom_id: Value::Null,
            hash,
            picture_hashes: PictureHashes::default(),
            metadata,
            is_openai,
        };
        let named = fields.and_then(|mut fields| {
            fields.shift_remove("metadata");
            let custom_id = fields.shift_remove("custom_id").with_context(|| missing_id(&fields))?;
            Ok((key_of(&custom_id)?, custom_id, fields))
        });
        Some(match named {
            Ok((key, custom_id, fields)) => Self { label: Label { custom_id, ..label }, key, fields: Ok(fields) },
            Err(error) => Self { label, key: Digest::of(line.number.to_le_bytes()), fields: Err(error) }.without_id(),
        })
    }

    /// The picture files that it reads, as it names them.
    pub fn pictures(&self) -> impl Iterator<Item = String> {
        let listed = self.field("images").and_then(Value::as_array).into_iter().flatten();
        let plain = self.field("image").into_iter().chain(listed).filter_map(Value::as_str).map(String::from);
        let messages = self.field("body").and_then(|body| body.get("messages")).or(self.field("messages"));
        plain.chain(messages.into_iter().flat_map(picture_files).map(|path| path.to_string_lossy().into())).unique()
    }

    /// The picture files that it writes.
    pub fn outputs(&self) -> impl Iterator<Item = PathBuf> {
        let n = self.field("n").and_then(Value::as_f64).map_or(1, |n| n as usize);
        self.field("output")
            .and_then(Value::as_str)
            .into_iter()
            .flat_map(move |first| edit_outputs(Path::new(first), n))
    }

    /// A name for the folder of its episode's pictures, which no other row has on any file system.
    pub fn folder_name(&self) -> String {
        let id = self.label.custom_id.as_str().map_or_else(|| self.label.custom_id.to_string(), String::from);
        let is_plain = |character: char| matches!(character, 'a'..='z' | '0'..='9' | '-' | '_');
        let plain: String = id.chars().filter(|&character| is_plain(character)).take(MAX_FOLDER_NAME).collect();
        if plain == id { plain } else { format!("{plain}+{}", self.key) }
    }

    fn field(&self, name: &str) -> Option<&Value> {
        self.fields.as_ref().ok()?.get(name)
    }

    /// For a fault that lies in other rows. The hash changes, so that a result from without the fault is stale.
    pub fn refuse(mut self, error: anyhow::Error) -> Self {
        self.label.hash = self.label.hash.and("refused");
        Self { fields: Err(error), ..self }
    }

    /// Its line's number then tells it from others of the same content.
    pub fn without_id(mut self) -> Self {
        self.label.custom_id = Value::Null;
        self.label.hash = self.label.hash.and(self.label.line.to_le_bytes());
        self
    }
}

fn read_object(bytes: &[u8], is_too_long: bool) -> Result<Fields> {
    ensure!(!is_too_long, "the line is past the limit of {} MiB", MAX_LINE_BYTES >> 20);
    let text = str::from_utf8(bytes).map_err(|_| anyhow!("the line is not UTF-8; save the file as UTF-8"))?;
    check_value_count(text, MAX_JSON_VALUES).context("cannot read the line")?;
    let value = serde_json::from_str(text).map_err(|error| {
        // The parser saw this line alone, so its own line number would mislead.
        let cause = error.to_string().replace(" at line 1 column ", " at column ");
        anyhow!("not one JSON object on one line: {cause}{}", advice(text))
    })?;
    let Value::Object(mut fields) = value else { bail!("not one JSON object on one line{}", advice(text)) };
    // A table that is saved as JSON has a null wherever a row has no use for a column.
    fields.retain(|_, value| !value.is_null());
    Ok(fields)
}

fn raw_metadata(line: &[u8]) -> Option<Box<RawValue>> {
    let fields: HashMap<String, &RawValue> = serde_json::from_slice(line).ok()?;
    // A carriage return can only be spacing here, and some readers would end the result's line at it.
    RawValue::from_string(fields.get("metadata")?.get().replace('\r', " ")).ok()
}

fn advice(line: &str) -> &'static str {
    if line.starts_with('[') {
        "; if the file is one JSON array, `jq -c '.[]'` turns it into lines"
    } else if line.contains('\r') {
        "; lines must end in LF or CRLF, and not in CR alone"
    } else {
        ""
    }
}

fn missing_id(fields: &Fields) -> String {
    format!("the row has no custom_id, only {:?}", fields.keys().collect::<Vec<_>>())
}

fn key_of(custom_id: &Value) -> Result<Digest> {
    match custom_id {
        Value::String(id) if (1..=MAX_ID_BYTES).contains(&id.len()) => Ok(Digest::of(id)),
        Value::Number(id) if !id.is_f64() => Ok(Digest::of(id.to_string())),
        _ => bail!("custom_id must be an integer or a string of 1 to {MAX_ID_BYTES} bytes"),
    }
}
