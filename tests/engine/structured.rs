//! Constraints and penalties, on a random model that knows nothing of either.

use serde_json::{Value, json};
use specflow::engine::{Constraint, Ending, FinishReason, GenerateOutput, GenerateRequest, Sampling};

use super::*;

on_every_device!(replies_meet_their_constraints_whatever_shares_the_pass, penalties_are_those_of_the_definition);

fn ask(constraint: Option<Constraint>, sampling: Sampling, seed: u64) -> GenerateRequest {
    // The prompt has runs of tokens for prompt lookup to draft from.
    let prompt = r#"Like {"side": "left", "sure": true} or 12-12-12"#;
    GenerateRequest { constraint, seed, ..GenerateRequest::new(Vec::new(), prompt, sampling, 80) }
}

fn schema() -> Constraint {
    let properties = json!({"side": {"enum": ["left", "right"]}, "sure": {"type": "boolean"}});
    Constraint::Json(
        json!({"type": "object", "properties": properties, "required": ["side", "sure"], "additionalProperties": false}),
    )
}

fn replies_meet_their_constraints_whatever_shares_the_pass(device: &Device) {
    let choices = ["no", "not \"yet\"", "<|im_end|>", "é/\n"].map(String::from);
    let constraints = [schema(), Constraint::Choice(choices.to_vec()), Constraint::Regex(r"(12-){3}\d/".into())];
    let sampling = Sampling { presence_penalty: 0.5, top_k: 0, ..Sampling::default() };
    let requests = || (0..6).map(|seed| ask(Some(constraints[seed % 3].clone()), sampling, seed as u64));
    let run = |limits| together(&mut Engine::load(device, &fixture("qwen3"), limits).unwrap(), requests());
    let replies = run(Limits { max_num_seqs: 1, num_speculative_tokens: 0, ..SMALL });
    for [object, choice, matched] in replies.as_chunks().0 {
        let object: Value = serde_json::from_str(&object.text).unwrap();
        assert!(["left", "right"].contains(&object["side"].as_str().unwrap()) && object["sure"].is_boolean());
        assert!(choices.contains(&choice.text), "{}", choice.text);
        assert!(matched.text.starts_with("12-12-12-") && matched.text.len() == 11, "{}", matched.text);
    }
    assert!(replies.iter().all(|reply| reply.finish_reason == Ending::Stop));
    let ids = |replies: &[GenerateOutput]| replies.iter().map(|reply| reply.token_ids.clone()).collect::<Vec<_>>();
    for max_num_seqs in [1, 4] {
        assert_eq!(ids(&run(Limits { max_num_seqs, ..SMALL })), ids(&replies));
    }
}

#[test]
fn draft_tokens_that_a_grammar_allows_save_passes() {
    let passes = |num_speculative_tokens| {
        let mut engine =
            Engine::load(&Device::cpu(), &fixture("qwen3"), Limits { num_speculative_tokens, ..SMALL }).unwrap();
        engine.submit(ask(Some(Constraint::Regex("(12-){20}".into())), Sampling::default(), 0));
        std::iter::from_fn(|| (!engine.is_idle()).then(|| engine.step().unwrap())).count()
    };
    assert!(3 * passes(7) < passes(0), "{} against {}", passes(7), passes(0));
}

fn penalties_are_those_of_the_definition(device: &Device) {
    let sampling = Sampling { temperature: 0.0, presence_penalty: -2.0, frequency_penalty: 0.5, ..Sampling::default() };
    let request = GenerateRequest { record: true, ignore_eos: true, max_tokens: 24, ..ask(None, sampling, 0) };
    let reply = Engine::load(device, &fixture("qwen3"), SMALL).unwrap().finish(request, drop).unwrap();
    let mut changed = 0;
    for (step, logits) in reply.logits.chunks(reply.logits.len() / 24).enumerate() {
        let count =
            |id: usize| reply.token_ids[..step].iter().filter(|&&earlier| earlier as usize == id).count() as f32;
        let score = |id: usize| logits[id] - (0.5 * count(id) - 2.0 * count(id).min(1.0));
        let best = |score: &dyn Fn(usize) -> f32| {
            (0..logits.len()).rev().max_by(|&a, &b| score(a).total_cmp(&score(b))).unwrap()
        };
        assert_eq!(reply.token_ids[step] as usize, best(&score), "step {step}");
        changed += usize::from(best(&score) != best(&|id| logits[id]));
    }
    assert!(changed > 0);
}

#[test]
fn a_constraint_that_cannot_be_met_is_refused_and_one_that_is_cut_says_so() {
    let mut engine = Engine::load(&Device::cpu(), &fixture("qwen3"), SMALL).unwrap();
    let nested = (0..100).fold(json!({}), |inner, _| json!({"allOf": [{"type": "array", "items": inner}]}));
    for (constraint, cause) in [
        (Constraint::Json(json!({"type": "integer", "minimum": 3, "maximum": 2})), "satisfiable"),
        (Constraint::Json(json!({"$ref": "https://example.com/schema"})), "example.com"),
        (Constraint::Json(json!({"type": "array", "uniqueItems": true})), "uniqueItems"),
        (Constraint::Json(json!({"enum": ["x".repeat(300_000)]})), "256 KiB"),
        (Constraint::Json(nested), "limit"),
        (Constraint::Regex("a(".into()), "regex"),
        (Constraint::Regex(r"[^\s\S]".into()), "no text"),
        (Constraint::Choice(Vec::new()), "one choice"),
    ] {
        let error =
            format!("{:#}", engine.finish(ask(Some(constraint), Sampling::default(), 0), drop).err().expect(cause));
        assert!(error.starts_with("cannot use the structured output") && error.contains(cause), "{cause}: {error}");
    }
    let cut = GenerateRequest { max_tokens: 3, ..ask(Some(schema()), Sampling::default(), 0) };
    assert_eq!(engine.finish(cut, drop).unwrap().finish_reason, Ending::Length);
}

#[test]
fn an_episode_ends_in_a_structured_answer_or_says_that_it_did_not_fit() {
    let mut engine = nano(&Device::cpu());
    let mut overrides = Overrides { max_hops: Some(1), ..Overrides::default() };
    overrides.decoding.structured_outputs = Some(schema());
    let outcome = engine.run(request(&engine, &level("SG"), &overrides), |_| {}).unwrap();
    assert!(serde_json::from_str::<Value>(&outcome.answer.unwrap()).unwrap()["sure"].is_boolean());

    overrides.max_thought_tokens = Some(12);
    let outcome = engine.run(request(&engine, &level("SG"), &overrides), |_| {}).unwrap();
    assert_eq!((outcome.answer, outcome.finish_reason), (None, FinishReason::MaxTokens));
}
