//! Chat requests to SpecFlow models.

use serde_json::{Value, json};

use crate::harness::{LAKE, LAKE_PLAN, Server, ask, picture_part, read};
use crate::support::test_file;

#[test]
fn the_plan_is_the_content_and_the_thoughts_are_the_reasoning() {
    let server = Server::start("");
    let golden: Value = serde_json::from_slice(&read("golden/lake4.json")).unwrap();
    let thoughts = serde_json::from_value::<Vec<String>>(golden["thoughts"].clone()).unwrap().join("\n\n");
    let whole = server.chat(&ask(LAKE, json!({"max_tokens": 32768, "user": "someone", "n": 1, "stop": null}))).json();
    let choice = &whole["choices"][0];
    assert_eq!(choice["message"], json!({"role": "assistant", "content": LAKE_PLAN, "reasoning_content": thoughts}));
    assert!(choice["finish_reason"] == "stop" && whole["specflow"]["solved"] == true && whole["model"] == "nano");

    let streamed = server.chat(&ask(LAKE, json!({"stream": true, "stream_options": {"include_usage": true}})));
    assert_eq!(streamed.deltas("content").concat(), LAKE_PLAN);
    assert_eq!(streamed.deltas("reasoning_content").concat(), thoughts);
    assert!(streamed.deltas("reasoning_content").len() > 3, "thoughts come token by token");
    let [.., closing, usage] = &streamed.chunks()[..] else { panic!("{streamed:?}") };
    assert!(closing["choices"][0]["finish_reason"] == "stop" && closing["specflow"]["solved"] == true);
    assert!(usage["usage"] == whole["usage"] && usage["choices"] == json!([]));
    assert_eq!(server.metric("generation_tokens_total"), 2 * whole["usage"]["completion_tokens"].as_u64().unwrap());
    assert_eq!(server.metric("request_latency_seconds_count"), 2);
}

#[test]
fn a_level_is_found_however_it_is_sent() {
    let server = Server::start("");
    let picture = picture_part(&read("golden/lake4.png"));
    for content in [
        json!(format!("```text\n{LAKE}\n```")),
        json!(format!("Solve this:\n```\n{LAKE}\n```\nThank you.")),
        json!(format!("Find a path to the goal.\n\n{LAKE}\n").replace('\n', "\r\n")),
        json!("Solve it\n[\"HHFH\", \"FSFF\", \"FHFF\", \"FGHF\"]"),
        json!([{"type": "text", "text": "Cross the lake."}, {"type": "text", "text": LAKE}]),
        json!(format!("```{LAKE}``` \nFind the way, in as many steps as needed.")),
        json!([picture]),
        json!([picture, {"type": "text", "text": "Find the way."}]),
    ] {
        assert_eq!(server.chat(&ask(content.clone(), json!({}))).content(), LAKE_PLAN, "{content}");
    }
}

#[test]
fn limits_and_stop_sequences_apply_to_episodes() {
    let server = Server::start("--max-hops 3");
    assert_eq!(server.chat(&ask(LAKE, json!({"stop": " R"}))).content(), "L D D");
    let cut = server.chat(&ask(LAKE, json!({"max_completion_tokens": 2}))).json();
    assert!(cut["choices"][0]["finish_reason"] == "length" && cut["specflow"]["solved"] == false, "{cut}");
}

#[test]
fn a_request_has_the_settings_of_an_episode() {
    let server = Server::start("");
    let report =
        server.chat(&ask(LAKE, json!({"steps": 2, "schedule": "Linear", "max_hops": 1}))).json()["specflow"].take();
    assert!(
        report["settings"]["steps"] == 2 && report["settings"]["schedule"] == "linear" && report["hops"] == 1,
        "{report}"
    );
    for (name, value) in [("steps", json!(101)), ("mode", json!("dream"))] {
        assert_eq!(server.chat(&ask(LAKE, json!({name: value}))).assert_refused(400, name)["param"], name);
    }
    server
        .chat(&ask(format!("How many holes?\n{LAKE}"), json!({"question": true})))
        .assert_refused(400, "answers no questions");
}

#[test]
fn nano_says_what_it_cannot_do() {
    let server = Server::start("");
    let (lake, photo) = (picture_part(&read("golden/lake4.png")), picture_part(&read("fixtures/pictures/wide.png")));
    for (content, cause) in [
        (json!("What is the capital of France?"), "only solves levels"),
        (json!("Solve this:\nSFF\nFF\nFFG"), "ragged rows"),
        (json!("FQF\nSFF\nFFG"), "unknown character 'Q'"),
        (json!(format!("{LAKE}\n\n{LAKE}")), "2 levels"),
        (json!("Solve this: FFF\nSHG\nFHF"), "may be a row"),
        (json!([lake, lake]), "one picture"),
        (json!([photo]), "not a picture of a level"),
    ] {
        server.chat(&ask(content, json!({"stream": true}))).assert_refused(400, cause);
    }
}

#[test]
fn earlier_messages_are_never_dropped_in_silence() {
    let server = Server::start("");
    let after = |role| json!({"messages": [{"role": role, "content": "Be brief."}, {"role": "user", "content": LAKE}]});
    server.chat(&after("assistant")).assert_refused(400, "no history");
    assert!(server.chat(&after("system")).json()["specflow"]["warnings"].to_string().contains("system message"));
}

#[test]
fn a_model_that_reads_any_picture_thinks_about_pictures_and_replies_to_text() {
    let (fixtures, folder) = (test_file("fixtures").canonicalize().unwrap(), tempfile::tempdir().unwrap());
    let mut manifest: Value = serde_json::from_slice(&read("../models/qwen/specflow.json")).unwrap();
    manifest["controller"] = json!(fixtures.join("qwen3-vl"));
    for part in ["transformer", "text_encoder", "processor", "vae", "scheduler"] {
        manifest[part] = json!(fixtures.join("edit").join(part));
    }
    std::fs::write(folder.path().join("specflow.json"), manifest.to_string()).unwrap();
    let flags = "--no-resize --steps 1 --max-hops 2 --max-tokens 3 --model";
    let server = Server::spawn(crate::harness::command(flags).arg(folder.path()));

    let question =
        json!([picture_part(&read("fixtures/pictures/aligned.png")), {"type": "text", "text": "Is it red?"}]);
    let mut body = ask(question, json!({}));
    let plain = server.chat(&body).json();
    assert!(plain["specflow"]["hops"] == 2 && plain["choices"][0]["finish_reason"] == "length", "{plain}");
    body["messages"].as_array_mut().unwrap().insert(0, json!({"role": "system", "content": "Be brief."}));
    assert!(server.chat(&body).json()["usage"]["prompt_tokens"].as_u64() > plain["usage"]["prompt_tokens"].as_u64());

    let reply = server.chat(&ask("Hello there", json!({}))).json();
    assert!(reply["specflow"].is_null() && reply["usage"]["completion_tokens"] == 3, "{reply}");
}
