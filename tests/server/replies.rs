//! Chat requests to a plain language model.

use serde_json::{Value, json};

use crate::harness::{CHAT, LANGUAGE_MODEL, Server, ask, picture_part, read};

/// What transformers computes, and the request for the same.
fn case(name: &str, mut extra: Value) -> (Value, Value) {
    let case: Value = serde_json::from_slice(&read(&format!("fixtures/expected/qwen3-vl-{name}.json"))).unwrap();
    let pictures = case["pictures"].as_array().unwrap().iter();
    let parts = pictures.map(|file| picture_part(&read(&format!("fixtures/{}", file.as_str().unwrap()))));
    extra["max_tokens"] = case["tokens"].as_array().unwrap().len().into();
    let body = ask(parts.chain([json!({"type": "text", "text": case["prompt"]})]).collect::<Value>(), extra);
    (case, body)
}

#[test]
fn replies_are_those_of_transformers() {
    let server = Server::start(LANGUAGE_MODEL);
    for name in ["no-picture", "one-picture", "two-pictures"] {
        let (expected, body) = case(name, json!({}));
        let whole = server.chat(&body).json();
        assert_eq!(whole["choices"][0]["message"], json!({"role": "assistant", "content": expected["text"]}));
        assert_eq!(whole["choices"][0]["finish_reason"], "length");
        assert_eq!(whole["usage"]["prompt_tokens"], expected["ids"].as_array().unwrap().len());
        assert_eq!(server.chat(&case(name, json!({"stream": true})).1).deltas("content").concat(), expected["text"]);
    }
}

#[test]
fn a_stop_sequence_may_span_tokens() {
    let server = Server::start(LANGUAGE_MODEL);
    // The tokens begin "ac", "j", "per", "u".
    let request = |mut extra: Value| {
        extra["stop"] = json!(["never", "jpe"]);
        server.chat(&case("no-picture", extra).1)
    };
    let whole = request(json!({})).json();
    assert!(whole["choices"][0]["message"]["content"] == "ac" && whole["choices"][0]["finish_reason"] == "stop");
    assert_eq!(whole["usage"]["completion_tokens"], 3);
    for include_usage in [false, true] {
        let streamed = request(json!({"stream": true, "stream_options": {"include_usage": include_usage}}));
        assert_eq!(streamed.deltas("content").concat(), "ac");
        assert_eq!(streamed.chunks().iter().filter(|chunk| chunk["choices"][0]["finish_reason"] == "stop").count(), 1);
        assert_eq!(streamed.chunks().last().unwrap()["usage"] == whole["usage"], include_usage);
    }
    assert_eq!(server.metric("generation_tokens_total"), 3 * 3);
}

#[test]
fn log_probabilities_are_the_same_whole_and_streamed() {
    let server = Server::start(LANGUAGE_MODEL);
    let request = |stream| case("no-picture", json!({"logprobs": true, "top_logprobs": 3, "stream": stream})).1;
    let entries = |body: &Value| body["choices"][0]["logprobs"]["content"].as_array().cloned().unwrap_or_default();
    let whole = server.chat(&request(false));
    let listed = entries(&whole.json());
    assert_eq!(listed.iter().map(|entry| entry["token"].as_str().unwrap()).collect::<String>(), whole.content());
    for entry in &listed {
        let likeliest = entry["top_logprobs"].as_array().unwrap();
        assert!(likeliest.len() == 3 && likeliest[0]["logprob"] == entry["logprob"], "{entry}");
        assert_eq!(entry["bytes"], json!(entry["token"].as_str().unwrap().as_bytes()));
    }
    let tokens = |entries: &[Value]| entries.iter().map(|entry| entry["token"].clone()).collect::<Vec<_>>();
    let streamed: Vec<_> = server.chat(&request(true)).chunks().iter().flat_map(entries).collect();
    assert_eq!(tokens(&streamed), tokens(&listed));
}

#[test]
fn sampling_follows_the_request() {
    let server = Server::start(LANGUAGE_MODEL);
    let reply = |extra| server.chat(&case("no-picture", extra).1).content();
    let seeded = |seed: i64| reply(json!({"temperature": 2, "top_k": -1, "seed": seed}));
    assert_eq!(seeded(-7), seeded(-7));
    assert_ne!(seeded(-7), seeded(8));
    assert_ne!(reply(json!({"temperature": 2})), reply(json!({"temperature": 2})));
    let greedy = reply(json!({}));
    assert_eq!(reply(json!({"temperature": 2, "top_k": 1})), greedy);
    assert_eq!(reply(json!({"temperature": 2, "top_p": 0.001})), greedy);
}

#[test]
fn a_server_repeats_its_draws_only_if_it_is_given_a_seed() {
    let request = ask("Hello", json!({"temperature": 50, "max_tokens": 30}));
    let first_reply = |flags| Server::start(&format!("{LANGUAGE_MODEL} {flags}")).chat(&request).content();
    assert_ne!(first_reply(""), first_reply(""));
    assert_eq!(first_reply("--seed 0"), first_reply("--seed 0"));
}

#[test]
fn every_message_is_read_and_the_context_is_bounded() {
    let server = Server::start(&format!("{LANGUAGE_MODEL} --max-model-len 128 --max-tokens 4"));
    let messages = ["system", "user", "assistant", "user"].map(|role| json!({"role": role, "content": "Hello"}));
    let usage = |from| server.chat(&json!({"messages": messages[from..], "max_tokens": 32768})).json()["usage"].take();
    assert!([0, 1, 3].map(|from| usage(from)["prompt_tokens"].as_u64()).is_sorted_by(|long, short| long > short));
    assert_eq!(usage(0)["completion_tokens"], 4);
    let error = server.chat(&ask("word ".repeat(200), json!({"stream": true}))).assert_refused(400, "too long");
    assert_eq!(error["code"], "context_length_exceeded");
}

#[test]
fn what_is_lacking_or_malformed_is_named() {
    let server = Server::start(LANGUAGE_MODEL);
    for (name, value) in [
        ("n", json!(2)),
        ("tools", json!([{"type": "function"}])),
        ("response_format", json!({"type": "structural_tag"})),
        ("mm_processor_kwargs", json!({"fps": 2})),
        ("logit_bias", json!({"7": 1})),
        ("add_generation_prompt", json!(3)),
        ("allowed_token_ids", json!([5])),
        ("a_parameter_of_tomorrow", json!(1)),
        ("stream_options", json!({"continuous_usage_stats": true})),
        ("steps", json!(3)),
        ("max_tokens", json!(0)),
        ("max_tokens", json!(-1)),
        ("temperature", json!("hot")),
        ("top_logprobs", json!(2)),
        ("seed", json!(0.5)),
        ("stop", json!(3)),
        ("messages", json!([])),
    ] {
        assert_eq!(server.chat(&ask("Hello", json!({name: value}))).assert_refused(400, name)["param"], name);
    }
    server.chat(&ask("Hello", json!({"top_p": 0}))).assert_refused(400, "top-p");
    server.chat(&ask(json!([{"type": "input_audio"}]), json!({}))).assert_refused(400, "input_audio");
    server.chat(&ask(json!([{"type": "text", "text": "a", "weight": 2}]), json!({}))).assert_refused(400, "`weight`");
    server.chat(&ask("Hello", json!({"metadata": vec![0; 100_000]}))).assert_refused(400, "100000 JSON values");
    server.chat(&json!({})).assert_refused(400, "messages");
    server.send("POST", CHAT, &[], b"{").assert_refused(400, "not valid JSON");
    server.get(CHAT).assert_refused(405, "GET");
    server.get("/v1/embeddings").assert_refused(404, "/v1/embeddings");
}
