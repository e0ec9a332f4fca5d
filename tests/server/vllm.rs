//! What clients of vLLM send.

use std::io::Read;
use std::process::Stdio;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::*;
use crate::support::{test_file, write_lora};

fn greedy(extra: Value) -> Value {
    let mut body = ask("Where?", extra);
    body.as_object_mut().unwrap().entry("max_tokens").or_insert(12.into());
    body["temperature"] = 0.into();
    body
}

/// The fixture `qwen3`, with `<think>` and `</think>` as tokens, and with this at the end of its template.
fn thinking_model(template_end: &str) -> TempDir {
    let folder = TempDir::new().unwrap();
    for file in test_file("fixtures/qwen3").read_dir().unwrap().map(Result::unwrap) {
        let mut bytes = std::fs::read(file.path()).unwrap();
        if file.file_name() == "tokenizer.json" {
            let mut tokenizer: Value = serde_json::from_slice(&bytes).unwrap();
            let added = tokenizer["added_tokens"].as_array_mut().unwrap();
            for (id, content) in [(388, "<think>"), (389, "</think>")] {
                let mut token = added[0].clone();
                (token["id"], token["content"], token["special"]) = (id.into(), content.into(), false.into());
                added.push(token);
            }
            bytes = tokenizer.to_string().into();
        } else if file.file_name() == "chat_template.jinja" {
            bytes.extend(template_end.bytes());
        }
        std::fs::write(folder.path().join(file.file_name()), bytes).unwrap();
    }
    folder
}

#[test]
fn reasoning_has_its_own_field_and_a_constraint_waits_for_its_end() {
    let model = thinking_model("{% if enable_thinking is not false %}{{ '<think>\n' }}{% endif %}{{ note }}");
    let server = Server::start(&format!("--model {}", model.path().display()));
    // At this temperature a random model comes upon `</think>` within some hundred tokens.
    let body = ask("Where?", json!({"temperature": 100, "top_k": -1, "seed": 1, "guided_choice": ["here", "there"]}));
    let message = server.chat(&body).json()["choices"][0]["message"].take();
    let reasoning = message["reasoning"].as_str().unwrap();
    assert!(!reasoning.is_empty() && message["reasoning_content"] == reasoning && !reasoning.contains("</think>"));
    assert!(["here", "there"].contains(&message["content"].as_str().unwrap()), "{message}");
    let mut streamed = body;
    streamed["stream"] = true.into();
    let stream = server.chat(&streamed);
    assert!(
        stream.deltas("reasoning").concat() == reasoning && message["content"] == stream.deltas("content").concat()
    );

    let with = |variables: Value| server.chat(&greedy(json!({"chat_template_kwargs": variables})));
    assert!(with(json!({"enable_thinking": false})).json()["choices"][0]["message"].get("reasoning").is_none());
    let tokens = |note: &str| with(json!({"note": note})).json()["usage"]["prompt_tokens"].as_u64().unwrap();
    assert!(tokens("<|im_end|>") > tokens("") + 1);
    with(json!({"messages": []})).assert_refused(400, "cannot set");
}

#[test]
fn a_final_message_is_continued() {
    let server = Server::start("--model tests/fixtures/qwen3");
    let tokens = |last: &str, mut options: Value| {
        options["messages"] = json!([{"role": "user", "content": "Where?"}, {"role": "assistant", "content": last}]);
        server.chat(&greedy(options))
    };
    let opened = server.chat(&greedy(json!({}))).json();
    let continued = tokens("", json!({"continue_final_message": true, "add_generation_prompt": false})).json();
    assert_eq!((&continued["usage"], &continued["choices"]), (&opened["usage"], &opened["choices"]));
    let longer = tokens("123", json!({"continue_final_message": true})).json();
    assert_eq!(longer["usage"]["prompt_tokens"], opened["usage"]["prompt_tokens"].as_u64().unwrap() + 3);
    tokens("1", json!({"continue_final_message": true, "add_generation_prompt": true})).assert_refused(400, "needs");
}

#[test]
fn stop_tokens_and_special_tokens_can_be_kept() {
    let server = Server::start("--model tests/fixtures/qwen3");
    let reply = |ignore_eos: bool, skip_special_tokens: bool| {
        let options = json!({"temperature": 100, "top_k": 0, "seed": 2, "max_tokens": 2000, "ignore_eos": ignore_eos, "skip_special_tokens": skip_special_tokens});
        server.chat(&ask("Where?", options))
    };
    let endings = [false, true].map(|ignore_eos| reply(ignore_eos, true).json()["choices"][0]["finish_reason"].take());
    assert_eq!(endings, ["stop", "length"]);
    assert_eq!([true, false].map(|skip| reply(true, skip).content().contains("<|im_end|>")), [false, true]);
}

#[test]
fn a_request_chooses_an_adapter_by_its_model() {
    let folder = TempDir::new().unwrap();
    let file = folder.path().join("a.safetensors");
    write_lora(&test_file("fixtures/qwen3"), &["proj"], 1, &file);
    let start = |flag: &str| {
        Server::start(&format!("--model tests/fixtures/qwen3 --served-model-name base {flag}{}:9", file.display()))
    };
    let (server, merged) = (start("--lora-modules a="), start("--controller-lora "));
    let listed = server.get("/v1/models").json();
    assert_eq!(
        [&listed["data"][0]["id"], &listed["data"][1]["id"], &listed["data"][1]["parent"]],
        ["base", "a", "base"]
    );
    let [adapted, base, unknown] = ["a", "base", "b"].map(|model| server.chat(&greedy(json!({"model": model}))));
    assert!(adapted.content() == merged.chat(&greedy(json!({}))).content() && adapted.content() != base.content());
    assert_eq!((adapted.json()["model"].take(), server.metric("adapter_swaps_total")), ("a".into(), 2));
    unknown.assert_refused(404, r#"only "base", "a""#);
}

#[test]
fn refusals_are_logged_without_the_text_and_tokens_are_timed() {
    let mut server = Server::spawn(command("--model tests/fixtures/qwen3").stderr(Stdio::piped()));
    server.chat(&greedy(json!({"ignore_eos": true}))).json();
    assert_eq!(
        ["time_to_first_token", "inter_token_latency"].map(|name| server.metric(&format!("{name}_seconds_count"))),
        [1, 11]
    );

    server.chat(&ask("secret", json!({"top_p": "secret"}))).assert_refused(400, "secret");
    server.chat(&ask("secret", json!({"my secret": 1}))).assert_refused(400, "secret");
    let impossible = json!({"type": "json_schema", "json_schema": {"schema": {"enum": []}}});
    server.chat(&ask("secret", json!({"response_format": impossible}))).assert_refused(400, "structured output");
    assert_eq!(server.get("/secret").status, 404);
    let (mut errors, mut log) = (server.process.stderr.take().unwrap(), String::new());
    drop(server);
    errors.read_to_string(&mut log).unwrap();
    assert!(log.contains("route=/v1/chat/completions status=400 param=top_p") && !log.contains("secret"), "{log}");
    assert_eq!(log.matches(" status=").count(), 4, "{log}");
}

#[test]
fn many_texts_may_wait_but_only_few_pictures() {
    let server = Server::start(&format!("{LANGUAGE_MODEL} --max-num-seqs 1 --max-picture-queue 0"));
    let endless = json!({"ignore_eos": true, "max_tokens": 4096});
    let picture = ask(json!([picture_part(&read("fixtures/pictures/wide.png"))]), endless.clone());
    let mut waiting: Vec<_> = (0..200).map(|_| server.begin_chat(&ask("Where?", endless.clone()))).collect();
    waiting.push(server.begin_chat(&picture));
    wait_until("all wait", || {
        server.metric("requests_waiting") > 150
            && server.metric("requests_admitted") + server.metric("generation_tokens_total") / 4096 == 201
    });
    wait_until("a second picture is refused", || {
        server.chat(&ask(json!([{"type": "image_url", "image_url": "x"}]), json!({}))).status == 429
    });
}
