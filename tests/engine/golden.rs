//! Episodes from stock diffusers and transformers, in f32.

use serde::Deserialize;
use specflow::backend::{Device, Precision};
use specflow::engine::{EpisodeRequest, FinishReason};

use crate::support::{Tolerance, tensor, test_file};
use crate::{nano, thoughts};

on_every_device!(episodes_match);

#[test]
fn episodes_match_with_bf16_dot_products() {
    episodes_match(&Device::cpu_in(Precision::Bfloat16));
}

#[derive(Deserialize)]
struct Golden {
    query: String,
    thoughts: Vec<String>,
    plan: Vec<String>,
}

/// For workspaces, which lie in [-1, 1], and for logits, which reach about 20. See docs/testing.md.
/// One pixel that rounds to another 8-bit level moves the logits by 0.015.
fn tolerances(device: &Device) -> [Tolerance; 2] {
    match device.precision() {
        Precision::Float32 => [Tolerance { worst: 1e-4, rms: 1e-5 }, Tolerance { worst: 5e-2, rms: 1e-2 }],
        _ => [Tolerance { worst: 0.15, rms: 0.015 }, Tolerance { worst: 6.0, rms: 1.3 }],
    }
}

fn episodes_match(device: &Device) {
    let (mut engine, [workspaces, logits]) = (nano(device), tolerances(device));
    for name in ["lake4", "maze5", "maze8", "room4", "room5"] {
        let file = |extension| test_file(&format!("golden/{name}.{extension}"));
        let golden: Golden = serde_json::from_slice(&std::fs::read(file("json")).unwrap()).unwrap();
        let request = EpisodeRequest::new(
            specflow::picture::open(file("png")).unwrap(),
            golden.query,
            engine.manifest().settings(),
        );
        let outcome = engine.run(EpisodeRequest { record: true, ..request }, |_| {}).unwrap();

        assert_eq!(thoughts(&outcome), golden.thoughts, "{name}");
        assert_eq!((outcome.plan, outcome.finish_reason), (golden.plan, FinishReason::Done), "{name}");
        for (index, hop) in outcome.hops.iter().enumerate() {
            let recording = hop.recording.as_ref().unwrap();
            let expected = |kind| tensor(&file("safetensors"), &format!("{kind}.{index}"));
            workspaces.check(
                &format!("{name} workspace {index}"),
                &recording.workspace.planar(),
                &expected("workspace"),
            );
            logits.check(&format!("{name} logits {index}"), &recording.logits, &expected("logits"));
        }
    }
}
