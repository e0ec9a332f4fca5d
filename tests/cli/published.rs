//! `edit`, `chat` and `solve` on tiny random checkpoints in the published layouts.

use std::path::Path;

use image::{Rgb, RgbImage};
use serde_json::{Value, json};

use crate::sandbox::{Run, Sandbox};

/// With the fixtures linked in, and a picture of awkward size.
fn sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    std::os::unix::fs::symlink(Path::new("tests/fixtures").canonicalize().unwrap(), sandbox.path("fixtures")).unwrap();
    RgbImage::from_fn(50, 35, |x, y| Rgb([5 * x as u8, 7 * y as u8, 90])).save(sandbox.path("in.png")).unwrap();
    sandbox
}

const EDIT: &str = "edit --model fixtures/edit --no-resize --steps 2 -p red";

#[test]
fn an_edit_is_seeded_and_follows_its_lora() {
    let sandbox = sandbox();
    let edit = |flags: &str| {
        let result = sandbox.run(&format!("{EDIT} --image in.png -o out.png --json {flags}")).json(0);
        assert_eq!((&result["width"], &result["height"]), (&json!(48), &json!(32)));
        sandbox.read("out.png")
    };
    let plain = edit("");
    assert_eq!(edit("--lora fixtures/lora.safetensors:0"), plain);
    for flags in ["--seed 1", "--lora fixtures/lora.safetensors", "--transformer fixtures/transformer-2511"] {
        assert_ne!(edit(flags), plain, "{flags}");
    }
}

#[test]
fn tiny_and_thin_pictures_are_edited_or_refused() {
    let sandbox = sandbox();
    let edit = |width, height| {
        RgbImage::new(width, height).save(sandbox.path("odd.png")).unwrap();
        sandbox.run(&format!("{EDIT} --image odd.png -o out.jpg --json"))
    };
    assert_eq!(edit(1, 1).json(0)["width"], 16);
    assert_eq!(edit(300, 2).json(0)["height"], 16);
    edit(500, 2).assert_refused(&["500 x 2", "thinner"]);
}

#[test]
fn a_bad_edit_leaves_the_output_alone() {
    let sandbox = sandbox();
    sandbox.write("out.png", "older");
    for (flags, cause) in [
        ("-W 8000 -H 8000", "the limit"),
        ("--max-model-len 20", "too long"),
        ("--lora lake.txt", "lake.txt"),
        ("--image lake.txt", "not a PNG"),
    ] {
        sandbox.run(&format!("{EDIT} --image in.png -o out.png {flags}")).assert_refused(&[cause]);
    }
    assert_eq!(sandbox.read("out.png"), b"older");
    sandbox.run(&format!("{EDIT} --image in.png -o out.bmp")).assert_refused(&["out.bmp", ".png"]);
    sandbox.run(&format!("{EDIT} --image in.png -o absent/out.png")).assert_refused(&["absent/out.png"]);
    sandbox.run("edit --model fixtures/qwen3 --image in.png -o out.png -p red").assert_refused(&["cannot draw"]);
}

#[test]
fn an_edit_replaces_its_own_picture_only_when_asked() {
    let (sandbox, line) = (sandbox(), format!("{EDIT} --image in.png -o ./in.png"));
    let before = sandbox.read("in.png");
    sandbox.run(&line).assert_refused(&["would replace in.png"]);
    assert_eq!(sandbox.read("in.png"), before);
    sandbox.run(&format!("{line} --overwrite")).assert_exit(0);
    sandbox.run(&format!("{EDIT} -o out.png {}", "--image absent.png ".repeat(9))).assert_refused(&["8 pictures"]);
}

#[test]
fn a_single_transformer_file_takes_the_config_of_the_model() {
    let sandbox = sandbox();
    sandbox.write("2511/model_index.json", sandbox.read("fixtures/edit/model_index.json"));
    sandbox.write("2511/transformer/config.json", sandbox.read("fixtures/transformer-2511/config.json"));
    for part in ["text_encoder", "processor", "vae", "scheduler"] {
        std::os::unix::fs::symlink(sandbox.path("fixtures/edit").join(part), sandbox.path("2511").join(part)).unwrap();
    }
    let edit = |model: &str, file: &str| {
        let flags = format!("--image in.png -o out.png --transformer fixtures/transformer-2511/{file}");
        sandbox.run(&format!("{} {flags}", EDIT.replace("fixtures/edit", model))).assert_exit(0);
        sandbox.read("out.png")
    };
    assert_eq!(edit("2511", "diffusion_pytorch_model.safetensors"), edit("fixtures/edit", ""));

    std::fs::remove_file(sandbox.path("2511/transformer/config.json")).unwrap();
    let flags = "--image in.png -o out.png --transformer fixtures/transformer-2511/diffusion_pytorch_model.safetensors";
    sandbox.run(&format!("{} {flags}", EDIT.replace("fixtures/edit", "2511"))).assert_refused(&["needs the config"]);
}

#[test]
fn a_chat_without_a_seed_draws_one_that_repeats_it() {
    let sandbox = sandbox();
    let chat = |flags: &str| {
        sandbox
            .run(&format!("chat --model fixtures/qwen3 -p hi --temperature 9 --max-tokens 20 --json {flags}"))
            .json(0)
    };
    let first = chat("");
    assert_ne!(chat("")["seed"], first["seed"]);
    assert_eq!(chat(&format!("--seed {}", first["seed"]))["token_ids"], first["token_ids"]);
}

/// A reply that ran to its limit would say so on standard error.
#[test]
fn a_chat_ends_with_its_reader() {
    let sandbox = sandbox();
    let mut chat = sandbox.command("chat --model fixtures/llama -p hi --max-tokens 8 --device cpu");
    assert!(Run::of(&mut chat).stderr.contains("cut off"));
    let closed_pipe = std::io::pipe().unwrap().1;
    assert_eq!(Run::of(chat.stdout(closed_pipe)).assert_exit(0).stderr, "");
}

#[test]
fn chat_gives_the_stock_tokens() {
    let sandbox = sandbox();
    let case: Value = serde_json::from_slice(&sandbox.read("fixtures/expected/qwen3-vl-one-picture.json")).unwrap();
    let line = "chat --model fixtures/qwen3-vl --image fixtures/pictures/wide.png --max-tokens 12 --json";
    let reply = sandbox.ask(line, case["prompt"].as_str().unwrap()).json(0);
    assert_eq!((&reply["text"], &reply["token_ids"]), (&case["text"], &case["tokens"]));
    sandbox.ask("chat --model fixtures/qwen3 --image in.png", "hi").assert_refused(&["no pictures"]);
    sandbox.ask("chat --model fixtures/qwen3 --max-model-len 8", "hi").assert_refused(&["too long"]);
}

#[test]
fn the_shipped_manifest_runs_levels_questions_and_image_mode() {
    let sandbox = sandbox();
    let mut manifest: Value = serde_json::from_str(include_str!("../../models/qwen/specflow.json")).unwrap();
    for part in ["transformer", "text_encoder", "processor", "vae", "scheduler"] {
        manifest[part] = format!("fixtures/edit/{part}").into();
    }
    manifest["controller"] = "fixtures/qwen3-vl".into();
    for (field, value) in [("workspace_area", 4096), ("encoder_area", 4096), ("max_thought_tokens", 4), ("steps", 2)] {
        manifest[field] = value.into();
    }
    sandbox.write("specflow.json", manifest.to_string());

    // The weights are random, so nothing is solved or answered.
    let level = sandbox.run("solve lake.txt --model . --max-hops 2 --json").json(1);
    assert_eq!((&level["solved"], &level["hops"]), (&json!(false), &json!(2)));
    let question = sandbox.ask("solve in.png --model . --max-hops 2 --json", "What is this?").json(1);
    assert_eq!((&question["solved"], &question["finish_reason"]), (&Value::Null, &json!("max_hops")));
    let image = sandbox.run("solve lake.txt --model . --mode image --json --out drawn").json(1);
    assert_eq!((&image["thoughts"], &image["flops"]["prefill"]), (&json!([]), &json!(0.0)));
    assert_eq!(image::open(sandbox.path("drawn/hop-000.png")).unwrap().width(), 64);
}
