//! Work that is left out: exactly, or because a setting asks for it.

use specflow::engine::{EditOutput, GenerateRequest, Sampling};

use super::*;

on_every_device!(what_rows_share_is_encoded_once, the_step_cache_decides_for_each_row_alone);

fn load(device: &Device, name: &str, prefix_caching: bool) -> Engine {
    Engine::load(device, &fixture(name), Limits { prefix_caching, ..SMALL }).unwrap()
}

fn is_same(one: &EditOutput, other: &EditOutput) -> bool {
    one.latent.values == other.latent.values
}

fn what_rows_share_is_encoded_once(device: &Device) {
    let edits = |prefix_caching| {
        let mut engine = load(device, "edit", prefix_caching);
        let mut outputs = together(&mut engine, ["red", "red", "blue"].map(|prompt| edit(prompt, |_| {})));
        let other_picture = EditRequest { pictures: vec![picture(1)], ..edit("red", |_| {}) };
        outputs.extend(together(&mut engine, [edit("red", |_| {}), other_picture]));
        outputs
    };
    let (shared, apart) = (edits(true), edits(false));
    assert!(shared.iter().zip(&apart).all(|(shared, apart)| is_same(shared, apart)));
    let saved: Vec<_> = shared.iter().zip(&apart).map(|(shared, apart)| apart.flops - shared.flops).collect();
    assert!(
        saved[0] == 0.0 && saved[1] > saved[2] && saved[2] > 0.0 && saved[3] == saved[1] && saved[4] == 0.0,
        "{saved:?}"
    );

    let mut engine = load(device, "qwen3-vl", true);
    let [first, again, other] = [0, 0, 1].map(|shade| {
        let request = GenerateRequest::new(vec![picture(shade)], "What?", Sampling::default(), 1);
        engine.finish(GenerateRequest { record: true, ..request }, drop).unwrap()
    });
    assert!(first.logits == again.logits && first.logits != other.logits);
    assert!(again.flops.total < first.flops.total && other.flops.total == first.flops.total);
}

fn cached(prompt: &str, threshold: f32) -> EditRequest {
    edit(prompt, |settings| (settings.steps, settings.step_cache) = (10, Some(threshold)))
}

fn the_step_cache_decides_for_each_row_alone(device: &Device) {
    let mut engine = load(device, "edit", false);
    let requests =
        || [cached("red", 1.0), cached("red", 1e-9), edit("red", |settings| settings.steps = 10), cached("blue", 1.0)];
    let outputs = together(&mut engine, requests());
    let [eager, strict, plain, _] = &outputs[..] else { panic!() };
    // Four steps warm up, and at most three in a row are skipped.
    assert!(
        eager.skipped_steps.as_ref().unwrap().iter().all(|steps| steps.starts_with(&[4, 5, 6]) && !steps.contains(&7))
    );
    assert!(eager.flops < plain.flops && !is_same(eager, plain));
    assert!(
        strict.skipped_steps == Some(Default::default()) && is_same(strict, plain) && plain.skipped_steps.is_none()
    );
    assert!(
        requests()
            .into_iter()
            .zip(&outputs)
            .all(|(request, output)| is_same(&engine.finish(request, drop).unwrap(), output))
    );
}

#[test]
fn outside_the_guidance_interval_the_null_branch_does_not_run() {
    let within = |interval| edit("red", |settings| settings.guidance_interval = Some(interval));
    let requests = [
        edit("red", |_| {}),
        within([0.0, 1.0]),
        within([0.99, 1.0]),
        within([0.0, 0.0]),
        edit("red", |settings| settings.guidance = 1.0),
    ];
    let [plain, always, first_step, never, unguided] =
        &together(&mut load(&Device::cpu(), "edit", false), requests)[..]
    else {
        panic!()
    };
    assert!(is_same(plain, always) && is_same(never, unguided) && !is_same(first_step, plain));
    assert_eq!(2.0 * first_step.flops, always.flops + never.flops);
}

#[test]
fn each_picture_of_an_edit_is_that_of_its_seed() {
    let seeded = |seed, n| EditRequest { n, ..edit("red", |settings| settings.seed = seed) };
    let outputs =
        together(&mut load(&Device::cpu(), "edit", true), [seeded(5, 3), seeded(5, 1), seeded(6, 1), seeded(7, 1)]);
    assert!(outputs[0].pictures().eq(outputs[1..].iter().map(|alone| &alone.picture)));
    assert!(outputs[1].picture != outputs[2].picture && outputs[0].settings.seed == 5);
}
