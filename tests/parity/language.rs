//! Language models, from the chat template to greedy text.

use specflow::backend::Device;
use specflow::engine::{Engine, Event, GenerateRequest, Limits, Model, Output, Sampling, Work};
use specflow::weights::Folder;

use crate::case::{Case, LIMITS};

on_every_device!(
    text_models,
    qwen3_vl_with_one_picture,
    qwen3_vl_with_other_pictures,
    replies_do_not_depend_on_their_batch
);

fn load(device: &Device, case: &Case) -> Engine {
    Engine::load(device, &Model::open(Folder::new(case.path("model"))).unwrap(), LIMITS).unwrap()
}

fn turn(case: &Case, sampling: Sampling, seed: u64) -> GenerateRequest {
    GenerateRequest {
        seed,
        record: true,
        ..GenerateRequest::new(case.pictures(), case.get::<String>("prompt"), sampling, 12)
    }
}

fn check(device: &Device, name: &'static str) {
    let (case, mut streamed) = (Case::open(name), String::new());
    let mut chat = load(device, &case);
    let reply = chat.generate(turn(&case, chat.sampling(), 0), |piece| streamed += piece).unwrap();
    assert_eq!(reply.prompt_tokens, case.get::<Vec<u32>>("ids").len(), "{name}");
    assert_eq!(reply.token_ids, case.get::<Vec<u32>>("tokens"), "{name}");
    assert_eq!([&reply.text, &streamed], [&case.get::<String>("text"); 2], "{name}");
    case.check(device, "logits", &reply.logits);
}

fn text_models(device: &Device) {
    ["llama", "qwen2", "qwen3"].into_iter().for_each(|name| check(device, name));
}

fn qwen3_vl_with_one_picture(device: &Device) {
    check(device, "qwen3-vl-one-picture");
}

fn qwen3_vl_with_other_pictures(device: &Device) {
    ["qwen3-vl-no-picture", "qwen3-vl-two-pictures"].into_iter().for_each(|name| check(device, name));
}

#[test]
fn a_seed_fixes_a_sampled_reply() {
    let case = Case::open("qwen2");
    let mut chat = load(&Device::cpu(), &case);
    let [first, again, other] =
        [1, 1, 2].map(|seed| chat.generate(turn(&case, Sampling::default(), seed), |_| {}).unwrap().token_ids);
    assert_eq!(first, again);
    assert_ne!(first, other);
}

/// Sampled, with pictures and DeepStack, in small chunks and with too few pages for all at once.
fn replies_do_not_depend_on_their_batch(device: &Device) {
    let cases = ["qwen3-vl-two-pictures", "qwen3-vl-no-picture", "qwen3-vl-one-picture"].map(Case::open);
    let turns = || (0..20).map(|seed| turn(&cases[seed % 3], Sampling::default(), seed as u64));
    let mut engine = load(device, &cases[0]);
    let alone: Vec<_> = turns().map(|turn| engine.generate(turn, |_| {}).unwrap().logits).collect();

    for (max_model_len, memory_utilization) in [(1024, 0.9), (200, 1e-9)] {
        let limits =
            Limits { max_model_len, max_num_seqs: 20, max_num_batched_tokens: 23, memory_utilization, ..LIMITS };
        let mut engine =
            Engine::load(device, &Model::open(Folder::new(cases[0].path("model"))).unwrap(), limits).unwrap();
        let tickets: Vec<_> = turns().map(|turn| engine.submit(Work::Generate(turn))).collect();
        let mut together = vec![Vec::new(); tickets.len()];
        while !engine.is_idle() {
            for (ticket, event) in engine.step().unwrap().into_iter().filter(|told| !matches!(told.1, Event::Started)) {
                let Event::Finished(Ok(Output::Generate(reply))) = event else { panic!("a reply failed") };
                together[tickets.binary_search(&ticket).unwrap()] = reply.logits;
            }
        }
        assert!(together == alone);
    }
}
