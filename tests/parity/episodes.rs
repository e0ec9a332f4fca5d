//! Multi-hop episodes in VAE latents, with both kinds of start.

use serde_json::json;
use specflow::backend::Device;
use specflow::engine::{Engine, Model, Outcome, Request};
use specflow::weights::Folder;

use crate::case::{BF16_ERROR, Case, LIMITS, fixture};

on_every_device!(from_the_workspace, from_noise);

fn model(case: &Case) -> Model {
    let mut manifest = json!({"version": 1, "controller": fixture("qwen3-vl")});
    for part in ["transformer", "text_encoder", "processor", "vae", "scheduler"] {
        manifest[part] = json!(fixture("edit").join(part));
    }
    let settings = case.fields["settings"].as_object().unwrap();
    for (name, value) in settings.iter().filter(|(name, _)| *name != "seed") {
        manifest[if name == "dropped_tokens" { "condition_skip" } else { name }] = value.clone();
    }
    if manifest["start"] == "noise" {
        let built_in: serde_json::Value = Folder::built_in("qwen").json("specflow.json").unwrap();
        for name in ["condition_template", "picture_template"] {
            manifest[name] = built_in[name].clone();
        }
    }
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("specflow.json"), manifest.to_string()).unwrap();
    Model::open(Folder::new(folder.path())).unwrap()
}

pub fn run(device: &Device, case: &Case, noisy_hops: usize, forced_thoughts: Vec<String>) -> Outcome {
    let model = Model { quantization: device.quantization(), ..model(case) };
    let mut engine = Engine::load(device, &model, LIMITS).unwrap();
    let mut settings = engine.manifest().settings();
    // A workspace is recorded when a thought looks at it, so the last one takes another hop.
    settings.max_hops += 1;
    let forced_noise = (0..noisy_hops).map(|hop| case.latent(&format!("noise.{hop}"))).collect();
    let request = Request {
        record: true,
        forced_noise,
        forced_thoughts,
        ..Request::new(case.picture(), case.get::<String>("query"), settings)
    };
    engine.run(request, |_| {}).unwrap()
}

fn check(device: &Device, case: &Case, noisy_hops: usize) {
    let (hops, thoughts) = (run(device, case, noisy_hops, Vec::new()).hops, case.get::<Vec<String>>("thoughts"));
    assert_eq!(hops.len(), thoughts.len() + 1);
    // Views are rounded to 8 bits, where the least difference can become a whole level.
    let multiples = if device.kind() == "cpu" { [0.05, 0.05] } else { BF16_ERROR };
    for (index, hop) in hops.iter().enumerate() {
        let recording = hop.recording.as_ref().unwrap();
        case.check_within(multiples, &format!("workspace.{index}"), &recording.workspace.planar());
        if let Some(thought) = thoughts.get(index) {
            assert_eq!(hop.thought, *thought);
            case.check_within(multiples, &format!("logits.{index}"), &recording.logits);
        }
    }
}

fn from_the_workspace(device: &Device) {
    check(device, &Case::open("episode-workspace"), 0);
}

fn from_noise(device: &Device) {
    check(device, &Case::open("episode-noise"), 3);
}
