//! The whole edit pipeline, from given noise.

use specflow::backend::Device;
use specflow::engine::{EditOutput, EditRequest, Engine, Model};
use specflow::solver::FlowOverrides;
use specflow::weights::Lora;

use crate::case::{BF16_ERROR, Case, F32_ERROR, LIMITS, fixture, pipeline};
use crate::support::Tolerance;

on_every_device!(stock_edits, an_edit_at_the_true_sizes, lightning_and_diffthinker);

pub fn run(device: &Device, case: &Case) -> EditOutput {
    let mut model = Model { quantization: device.quantization(), ..pipeline() };
    let area: Option<u32> = case.get("vae_area");
    if area != model.manifest.workspace_area && area.is_some() {
        (model.manifest.workspace_area, model.manifest.encoder_area) = (area, case.get("encoder_area"));
    }
    model.manifest.transformer = case.path("transformer").to_str().unwrap().into();
    model.loras.extend(case.get::<Option<String>>("lora").map(|name| Lora { path: fixture(&name), strength: 1.0 }));
    let overrides = FlowOverrides {
        steps: case.get("steps"),
        guidance: case.get("guidance"),
        negative_prompt: case.get("negative_prompt"),
        shift: case.get::<bool>("lightning").then_some(3.0),
        step_cache: case.fields["step_cache"].as_f64().map(|threshold| threshold as f32),
        no_rescale: !case.get::<bool>("rescale"),
        no_resize: area.is_none(),
        no_picture_labels: area.is_none(),
        ..FlowOverrides::default()
    };
    let (settings, (width, height)) =
        (overrides.apply(model.manifest.settings().flow).unwrap(), case.get::<Option<(u32, u32)>>("size").unzip());
    let edit = EditRequest {
        n: 1,
        pictures: case.pictures(),
        prompt: case.get("prompt"),
        width,
        height,
        settings,
        noise: Some(case.latent("noise")),
    };
    Engine::load(device, &model, LIMITS).unwrap().edit(edit, || {}).unwrap()
}

fn check(device: &Device, name: &'static str) {
    let case = Case::open(name);
    let edited = run(device, &case);
    assert_eq!(serde_json::json!(edited.skipped_steps), case.fields["skipped_steps"]);
    // The stock pipeline keeps a LoRA apart from the weights. Merged, their sum is rounded to bf16 on the CPU too.
    let exact = device.kind() == "cpu" && case.fields["lora"].is_null();
    case.check_within(if exact { F32_ERROR } else { BF16_ERROR }, "latent", &edited.latent.planar());
    let expected = specflow::picture::open(fixture(&format!("expected/{name}.png"))).unwrap();
    assert_eq!(edited.picture.dimensions(), expected.dimensions());
    let [found, expected] =
        [edited.picture, expected].map(|picture| picture.iter().map(|&level| f32::from(level)).collect::<Vec<_>>());
    let levels = if exact { Tolerance { worst: 1.0, rms: 0.2 } } else { Tolerance { worst: 24.0, rms: 2.0 } };
    levels.check(&format!("{name} picture"), &found, &expected);
}

fn stock_edits(device: &Device) {
    ["edit-one-picture", "edit-two-pictures", "edit-2511"].into_iter().for_each(|name| check(device, name));
}

fn an_edit_at_the_true_sizes(device: &Device) {
    check(device, "edit-true-sizes");
}

fn lightning_and_diffthinker(device: &Device) {
    ["edit-lightning", "edit-diffthinker"].into_iter().for_each(|name| check(device, name));
}

/// In bf16 a decision near the threshold could go the other way.
#[test]
fn the_step_cache_of_cache_dit() {
    check(&Device::cpu(), "edit-step-cache");
}
