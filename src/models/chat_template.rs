//! A checkpoint's Jinja template, with the variables and functions that transformers gives it.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use fancy_regex::Regex;
use minijinja::value::Serde;
use minijinja::{Environment, Error, ErrorKind};
use serde_json::{Map, Value, json};

use super::patches::PROCESSOR_FILE;
use super::tokenizer::{Role, Tokenizer};
use crate::weights::Folder;

const JINJA_FILE: &str = "chat_template.jinja";
const TOKENIZER_CONFIG: &str = "tokenizer_config.json";

/// One part of a message.
#[derive(Clone, Copy)]
pub enum Part<'a> {
    Text(&'a str),
    Picture,
}

impl<'a> Part<'a> {
    fn text(&self) -> Option<&'a str> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }
}

pub struct ChatTemplate {
    environment: Environment<'static>,
    /// By their names, such as `bos_token`.
    pub special_tokens: BTreeMap<String, String>,
}

impl ChatTemplate {
    /// A model that `sees_pictures` has a processor, whose template comes before its tokenizer's.
    pub fn read(folder: &Folder, sees_pictures: bool) -> Result<Self> {
        let mut environment = Environment::new();
        environment
            .set_syntax(minijinja::syntax::SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        // Templates ask this of `tools`, and Jinja2, unlike MiniJinja, cannot iterate over none.
        environment.add_test("iterable", |value: &minijinja::Value| !value.is_none() && value.try_iter().is_ok());
        let failure = |message: String| Error::new(ErrorKind::InvalidOperation, message);
        environment.add_function("raise_exception", move |message| Err::<(), _>(failure(message)));
        environment.add_function("strftime_now", move |format: &str| {
            jiff::fmt::strtime::format(format, &jiff::Zoned::now()).map_err(|error| failure(error.to_string()))
        });
        // These tags only mark what a trainer learns from.
        let source = read_source(folder, sees_pictures)?;
        let source = Regex::new(r"(\{%[-+]?\s*)generation\b")?.try_replacen(&source, 0, "${1}if true")?;
        let source = Regex::new(r"(\{%[-+]?\s*)endgeneration\b")?.try_replacen(&source, 0, "${1}endif")?;
        environment
            .add_template_owned("chat", source.into_owned())
            .with_context(|| format!("the chat template in {folder} is malformed"))?;
        Ok(Self { environment, special_tokens: read_special_tokens(folder)? })
    }

    /// The ids of a conversation and the opening of the reply. A picture is still a single token.
    pub fn encode(&self, tokenizer: &Tokenizer, messages: &[(Role, Vec<Part>)]) -> Result<Vec<u32>> {
        let typed = |part: &Part| match part {
            Part::Text(text) => json!({"type": "text", "text": tokenizer.escape(text)}),
            Part::Picture => json!({"type": "image"}),
        };
        let describe = |(role, parts): &(Role, Vec<Part>)| {
            // Templates of models without vision take a string only.
            let plain = parts.iter().map(Part::text).collect::<Option<String>>();
            let content: Value =
                plain.map_or_else(|| parts.iter().map(typed).collect(), |text| tokenizer.escape(&text).into());
            json!({"role": role, "content": content})
        };
        let messages: Value = messages.iter().map(describe).collect();
        let mut variables =
            json!({"messages": messages, "add_generation_prompt": true, "tools": null, "documents": null});
        self.special_tokens.iter().for_each(|(name, token)| variables[name] = token.as_str().into());
        let rendered = self.environment.get_template("chat")?.render(minijinja::Value::from(Serde(variables)));
        tokenizer.encode(&rendered.context("the chat template failed")?)
    }
}

fn read_source(folder: &Folder, sees_pictures: bool) -> Result<String> {
    let files: &[_] = if sees_pictures {
        &[PROCESSOR_FILE, "chat_template.json", JINJA_FILE, TOKENIZER_CONFIG]
    } else {
        &[JINJA_FILE, TOKENIZER_CONFIG, "chat_template.json"]
    };
    for &file in files.iter().filter(|file| folder.contains(file)) {
        if file == JINJA_FILE {
            return folder.text(file);
        }
        let templates = &folder.json::<Value>(file)?["chat_template"];
        let default = templates.as_array().into_iter().flatten().find(|named| named["name"] == "default");
        if let Some(source) = default.map_or(templates, |named| &named["template"]).as_str() {
            return Ok(source.into());
        }
    }
    anyhow::bail!("{folder} has no chat template")
}

fn read_special_tokens(folder: &Folder) -> Result<BTreeMap<String, String>> {
    let mut fields: Map<String, Value> = folder.optional_fields(TOKENIZER_CONFIG)?;
    // transformers reads the older file only beside a config that does not list its tokens.
    if !fields.contains_key("added_tokens_decoder") {
        fields.extend(folder.optional_fields("special_tokens_map.json")?);
    }
    if let Some(Value::Object(extra)) = fields.remove("extra_special_tokens") {
        fields.extend(extra);
    }
    let named = fields.into_iter().filter(|(name, _)| name.ends_with("_token"));
    Ok(named
        .filter_map(|(name, token)| Some((name, token.get("content").unwrap_or(&token).as_str()?.into())))
        .collect())
}
