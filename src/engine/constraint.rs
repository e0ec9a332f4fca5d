//! Structured outputs: what a text is held to, as a grammar of `llguidance`.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use itertools::Itertools;
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{TokEnv, TokRxInfo, TokTrie, TokenizerEnv};
use llguidance::{Matcher, ParserFactory, regex_to_lark, token_bytes_from_tokenizer_json};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::weights::Folder;

const MAX_GRAMMAR_BYTES: usize = 256 << 10;

/// In the shape of vLLM's `structured_outputs`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Constraint {
    /// A JSON schema, or its text.
    Json(Value),
    /// Any JSON object.
    JsonObject(bool),
    Choice(Vec<String>),
    /// It must match the whole text.
    Regex(String),
}

impl Constraint {
    /// A token is at least a byte.
    pub(super) fn most_tokens(&self) -> Option<usize> {
        if let Self::Choice(choices) = self { choices.iter().map(String::len).max() } else { None }
    }

    /// The right side of a rule in Lark.
    fn rule(&self) -> Result<String> {
        match self {
            Self::Json(Value::String(text)) => json_rule(serde_json::from_str(text).context("the schema is not JSON")?),
            Self::Json(schema) => json_rule(schema.clone()),
            Self::JsonObject(is_wanted) => {
                ensure!(is_wanted, "`json_object` must be true, or be left out");
                json_rule(json!({"type": "object"}))
            }
            Self::Choice(choices) => {
                ensure!(!choices.is_empty(), "there must be at least one choice");
                Ok(choices.iter().map(|choice| json!(choice)).join(" | "))
            }
            Self::Regex(regex) => Ok(format!("/{}/", regex_to_lark(regex, ""))),
        }
    }
}

fn json_rule(mut schema: Value) -> Result<String> {
    // With free whitespace a model can write it until its tokens run out.
    let layout = || json!({"whitespace_flexible": false, "item_separator": ", ?", "key_separator": ": ?"});
    schema.as_object_mut().context("a schema must be a JSON object")?.entry("x-guidance").or_insert_with(layout);
    Ok(format!("%json {schema}"))
}

struct Vocabulary(TokTrie);

impl TokenizerEnv for Vocabulary {
    fn tok_trie(&self) -> &TokTrie {
        &self.0
    }

    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<u32> {
        self.0.greedy_tokenize(bytes)
    }

    /// So no token is forced, and the model chooses among all spellings of a text that the grammar dictates.
    fn tokenize_is_canonical(&self) -> bool {
        false
    }
}

/// Compiles grammars for one tokenizer.
pub(super) struct Grammars(ParserFactory);

impl Grammars {
    pub fn new(processor: &Folder, vocabulary: usize, stop_tokens: &[u32]) -> Result<Self> {
        let stop = *stop_tokens.first().context("the model has no stop token")?;
        let mut tokens = token_bytes_from_tokenizer_json(&processor.json("tokenizer.json")?)?;
        tokens.resize(vocabulary, Vec::new());
        // A stop token ends the text, so it must not pass for a part of it.
        for &stop in stop_tokens {
            tokens[stop as usize] = [&[TokTrie::SPECIAL_TOKEN_MARKER], format!("<stop {stop}>").as_bytes()].concat();
        }
        let trie = TokTrie::from(&TokRxInfo::new(vocabulary as u32, stop), &tokens).with_eos_tokens(stop_tokens);
        let mut factory = ParserFactory::new_simple(&(Arc::new(Vocabulary(trie)) as TokEnv))?;
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(Self(factory))
    }

    /// For texts that are `prefix` and then what the constraint allows.
    pub fn matcher(&self, prefix: &str, constraint: &Constraint) -> Result<Matcher> {
        let prefix = if prefix.is_empty() { String::new() } else { json!(prefix).to_string() };
        let grammar = format!("start: {prefix} answer\nanswer: {}", constraint.rule()?);
        ensure!(grammar.len() <= MAX_GRAMMAR_BYTES, "it is past the limit of {} KiB", MAX_GRAMMAR_BYTES >> 10);
        // The rest of the library's message quotes our grammar.
        let first_line = |error: anyhow::Error| anyhow!("{}", error.to_string().lines().next().unwrap_or_default());
        let mut matcher =
            Matcher::new(Ok(self.0.create_parser(TopLevelGrammar::from_lark(grammar)).map_err(first_line)?));
        matcher.compute_mask_or_eos().map_err(first_line).context("no text can meet it")?;
        Ok(matcher)
    }
}
