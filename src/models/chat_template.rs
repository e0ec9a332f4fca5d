//! A checkpoint's Jinja template, with the variables and functions that transformers gives it.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use fancy_regex::Regex;
use minijinja::value::Serde;
use minijinja::{Environment, Error, ErrorKind};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::patches::PROCESSOR_FILE;
use super::tokenizer::{Role, Tokenizer};
use crate::weights::Folder;

const JINJA_FILE: &str = "chat_template.jinja";
const TOKENIZER_CONFIG: &str = "tokenizer_config.json";

/// Marks the end of a message that is to be continued. Its space shows whether the template trims.
const CONTINUATION: &str = "\u{e001} ";

/// The arguments of transformers' `apply_chat_template`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, clap::Args)]
pub struct TemplateOptions {
    /// Whether the prompt ends by opening the assistant's turn [default: true, unless the last message is continued]
    #[arg(long, value_name = "BOOL")]
    pub add_generation_prompt: Option<bool>,
    /// Go on writing the last message, in place of replying to it
    #[arg(long)]
    pub continue_final_message: bool,
    /// More variables for the chat template, such as '{"enable_thinking": false}'
    #[arg(long, value_name = "JSON", value_parser = |text: &str| serde_json::from_str::<Map<String, Value>>(text))]
    pub chat_template_kwargs: Option<Map<String, Value>>,
}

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
        self.encode_with(tokenizer, messages, &TemplateOptions::default())
    }

    pub fn encode_with(
        &self,
        tokenizer: &Tokenizer,
        messages: &[(Role, Vec<Part>)],
        options: &TemplateOptions,
    ) -> Result<Vec<u32>> {
        let continues = options.continue_final_message;
        let opens_reply = options.add_generation_prompt.unwrap_or(!continues);
        ensure!(!(continues && opens_reply), "`continue_final_message` needs `add_generation_prompt` to be false");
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
        let mut messages: Vec<Value> = messages.iter().map(describe).collect();
        if continues {
            last_text(&mut messages).context("the last message has no text to continue")?.push_str(CONTINUATION);
        }
        let mut variables = json!({"messages": messages, "add_generation_prompt": opens_reply});
        self.special_tokens.iter().for_each(|(name, token)| variables[name] = token.as_str().into());
        for (name, value) in options.chat_template_kwargs.iter().flatten() {
            ensure!(variables.get(name).is_none(), "`chat_template_kwargs` cannot set {name:?}");
            variables[name] = escaped(tokenizer, value);
        }
        // Templates expect these two to be defined, if only as none.
        ["tools", "documents"].into_iter().for_each(|name| _ = &mut variables[name]);
        let rendered = self.environment.get_template("chat")?.render(minijinja::Value::from(Serde(variables)));
        let rendered = rendered.context("the chat template failed")?;
        if !continues {
            return tokenizer.encode(&rendered);
        }
        let end = rendered.rfind(CONTINUATION.trim_end()).context("the chat template leaves out the last message")?;
        let (start, rest) = rendered.split_at(end);
        tokenizer.encode(if rest.starts_with(CONTINUATION) { start } else { start.trim_end() })
    }
}

fn last_text(messages: &mut [Value]) -> Option<&mut String> {
    let text = match &mut messages.last_mut()?["content"] {
        Value::Array(parts) => parts.iter_mut().rev().find_map(|part| part.get_mut("text"))?,
        text => text,
    };
    if let Value::String(text) = text { Some(text) } else { None }
}

/// A user's variable gives no special token either.
fn escaped(tokenizer: &Tokenizer, value: &Value) -> Value {
    match value {
        Value::String(text) => tokenizer.escape(text).into(),
        Value::Array(values) => values.iter().map(|value| escaped(tokenizer, value)).collect(),
        Value::Object(fields) => {
            fields.iter().map(|(name, value)| (tokenizer.escape(name), escaped(tokenizer, value))).collect()
        }
        plain => plain.clone(),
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
