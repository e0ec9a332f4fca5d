//! Named adapters, against engines that have one of them merged from the start.

use specflow::backend::Quantization;
use specflow::engine::{GenerateRequest, LoraModule, Sampling};
use specflow::weights::Lora;
use tempfile::TempDir;

use super::*;
use crate::support::{test_file, write_lora};

on_every_device!(shuffled_edits_equal_jobs_of_their_own, shuffled_replies_share_no_prefix_or_picture);
on_every_device!(fp8: fp8_weights_swap_with_their_scales);

const NAMES: [&str; 3] = ["a", "b", "c"];
/// Indexes of adapters. The last one is none.
const SHUFFLED: [usize; 12] = [0, 3, 1, 2, 1, 0, 3, 2, 2, 0, 1, 3];
/// They overlap only in part, and one changes the modulation.
const FLOW_TARGETS: [&[&str]; 3] = [&["to_q", "img_mlp"], &["img_mod", "to_q", "img_in"], &["add_k_proj", "to_out"]];

fn with_adapters(mut model: Model, weights: &str, targets: [&[&str]; 3]) -> (Model, TempDir) {
    let folder = TempDir::new().unwrap();
    for (seed, name, parts) in itertools::izip!(0.., NAMES, targets) {
        let path = folder.path().join(format!("{name}.safetensors"));
        write_lora(&test_file("fixtures").join(weights), parts, seed, &path);
        model.lora_modules.push(LoraModule { name: name.into(), lora: Lora { path, strength: 0.8 } });
    }
    (model, folder)
}

/// `run` gives each request's result as bits.
fn check(device: &Device, model: &Model, run: impl Fn(&mut Engine, &[Option<&str>]) -> Vec<Vec<u32>>) {
    let apart = |index: usize| {
        let mut alone = Model { lora_modules: Vec::new(), ..model.clone() };
        let loras = if model.draws { &mut alone.loras } else { &mut alone.controller_loras };
        loras.extend(model.lora_modules.get(index).map(|module| module.lora.clone()));
        run(&mut Engine::load(device, &alone, SMALL).unwrap(), &[None]).remove(0)
    };
    let expected = [0, 1, 2, 3].map(apart);
    assert!(itertools::Itertools::all_unique(&mut expected.iter()));
    let found = run(&mut Engine::load(device, model, SMALL).unwrap(), &SHUFFLED.map(|index| NAMES.get(index).copied()));
    assert!(found == SHUFFLED.map(|index| expected[index].clone()));
}

fn edits(engine: &mut Engine, names: &[Option<&str>]) -> Vec<Vec<u32>> {
    let requests = names.iter().map(|name| edit("red", |settings| settings.lora = name.map(String::from)));
    together(engine, requests).iter().map(|edited| bytemuck::pod_collect_to_vec(&edited.latent.values)).collect()
}

fn replies(engine: &mut Engine, names: &[Option<&str>]) -> Vec<Vec<u32>> {
    // The text before the picture fills pages that other requests could share.
    let request = |name: &Option<&str>| {
        let mut request = GenerateRequest::new(vec![picture(0)], "What is it?", Sampling::default(), 2);
        request.messages[0].1.insert(0, specflow::engine::Content::Text("0123456789".repeat(4)));
        GenerateRequest { lora: name.map(String::from), record: true, ..request }
    };
    together(engine, names.iter().map(request))
        .iter()
        .map(|reply| bytemuck::pod_collect_to_vec(&reply.logits))
        .collect()
}

fn shuffled_edits_equal_jobs_of_their_own(device: &Device) {
    check(device, &with_adapters(fixture("edit"), "edit/transformer", FLOW_TARGETS).0, edits);
}

fn shuffled_replies_share_no_prefix_or_picture(device: &Device) {
    let targets: [&[&str]; 3] = [&["k_proj", "up_proj"], &["visual.blocks", "lm_head"], &["v_proj", "embed_tokens"]];
    check(device, &with_adapters(fixture("qwen3-vl"), "qwen3-vl", targets).0, replies);
}

fn fp8_weights_swap_with_their_scales(device: &Device) {
    let model = Model { quantization: Quantization::Fp8, ..fixture("edit") };
    check(device, &with_adapters(model, "edit/transformer", FLOW_TARGETS).0, edits);
}

#[test]
fn nothing_drifts_in_a_thousand_swaps() {
    let (model, _folder) =
        with_adapters(fixture("qwen3"), "qwen3", [&["q_proj"], &["q_proj", "down_proj"], &["o_proj"]]);
    let mut engine = Engine::load(&Device::cpu(), &model, SMALL).unwrap();
    let mut logits = |turn: usize| {
        let lora = NAMES.get(turn % 4).map(|&name| name.into());
        let request =
            GenerateRequest { lora, record: true, ..GenerateRequest::new(Vec::new(), "Hi", Sampling::default(), 1) };
        engine.finish(request, drop).unwrap().logits
    };
    let first = [0, 1, 2, 3].map(&mut logits);
    assert!((4..1000).all(|turn| logits(turn) == first[turn % 4]));
    assert_eq!(engine.current_load().adapter_swaps, 1000);
}

#[test]
fn an_adapter_that_is_unknown_or_fits_nothing_is_an_error() {
    let (model, _folder) = with_adapters(fixture("edit"), "edit/transformer", FLOW_TARGETS);
    let mut engine = Engine::load(&Device::cpu(), &model, SMALL).unwrap();
    let error = engine.finish(edit("red", |settings| settings.lora = Some("d".into())), drop).err().unwrap();
    assert_eq!(error.to_string(), r#"there is no adapter "d", only "a", "b", "c""#);

    let other = Model { lora_modules: model.lora_modules, ..fixture("qwen3") };
    let error = Engine::load(&Device::cpu(), &other, SMALL).err().unwrap();
    assert!(error.to_string().starts_with(r#"cannot use the adapter "a""#), "{error}");
}
