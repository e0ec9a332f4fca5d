//! What is left of a request once all that applies has been taken out. It must be known to change nothing.

use serde_json::{Map, Value, json};

use super::ApiError;

/// Each parameter that is not null must be a label, or have the value that OpenAI and vLLM give it by default.
pub(super) fn refuse_unsupported(fields: &Map<String, Value>) -> Result<(), ApiError> {
    let offers_tools = |choice| fields.get(choice).is_none_or(|choice| choice != "none");
    for (name, value) in fields.iter().filter(|(_, value)| !value.is_null()) {
        let is_harmless = match name.as_str() {
            "user" | "safety_identifier" | "metadata" | "request_id" | "service_tier" => true,
            // These are hints for speed, or for tools, which are refused themselves.
            "prompt_cache_key" | "prompt_cache_retention" | "prediction" | "parallel_tool_calls" => true,
            "n" | "best_of" | "length_penalty" => value.as_f64() == Some(1.0),
            "min_tokens" | "priority" => value.as_f64() == Some(0.0),
            "tools" => *value == json!([]) || !offers_tools("tool_choice"),
            "functions" => *value == json!([]) || !offers_tools("function_call"),
            "tool_choice" | "function_call" => value == "none" || value == "auto",
            "stop_token_ids" | "bad_words" => *value == json!([]),
            "logit_bias" | "chat_template_kwargs" => *value == json!({}),
            "modalities" => *value == json!(["text"]),
            "add_generation_prompt" | "skip_special_tokens" | "spaces_between_special_tokens" => value == true,
            "store"
            | "echo"
            | "ignore_eos"
            | "use_beam_search"
            | "continue_final_message"
            | "add_special_tokens"
            | "include_stop_str_in_output" => value == false,
            _ => false,
        };
        if !is_harmless {
            return Err(unsupported(name));
        }
    }
    Ok(())
}

/// For an object inside a request, whose fields must be `known` or empty.
pub(super) fn refuse_others(object: &Value, known: &[&str]) -> anyhow::Result<()> {
    let is_empty = |value: &Value| value.is_null() || *value == json!([]) || value == false;
    let mut fields = object.as_object().into_iter().flatten();
    match fields.find(|(name, value)| !known.contains(&name.as_str()) && !is_empty(value)) {
        Some((name, _)) => Err(unsupported(name).into()),
        None => Ok(()),
    }
}

pub(super) fn unsupported(name: &str) -> ApiError {
    ApiError::invalid(name, format!("`{name}` is not supported: leave it out")).with_code("unsupported_parameter")
}
