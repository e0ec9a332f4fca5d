//! Checkpoints and adapters as the libraries save them today, and as people then edit them.

use std::fs;
use std::path::Path;

use anyhow::Result;
use safetensors::SafeTensors;
use serde_json::{Value, json};
use specflow::backend::Device;
use specflow::engine::{Ending, Engine, GenerateOutput, GenerateRequest, Model};
use specflow::models::chat_template::{ChatTemplate, Part};
use specflow::models::tokenizer::{Role, Tokenizer};
use specflow::weights::{Folder, Lora};
use tempfile::TempDir;

use crate::case::{Case, LIMITS};
use crate::support::{Tolerance, tensor, test_file};

fn saved(name: &str) -> std::path::PathBuf {
    test_file("fixtures/saved").join(name)
}

fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

struct Copy(TempDir);

impl Copy {
    fn of(fixture: &str) -> Self {
        Self(TempDir::new().unwrap()).with_files(fixture, "")
    }

    fn with_files(self, fixture: &str, prefix: &str) -> Self {
        let files = fs::read_dir(test_file("fixtures").join(fixture)).unwrap().map(Result::unwrap);
        for file in files.filter(|file| file.file_name().to_str().unwrap().starts_with(prefix)) {
            fs::copy(file.path(), self.0.path().join(file.file_name())).unwrap();
        }
        self
    }

    fn with_field(self, file: &str, name: &str, value: impl Into<Value>) -> Self {
        let path = self.0.path().join(file);
        let mut fields = read_json(&path);
        fields[name] = value.into();
        fs::write(path, fields.to_string()).unwrap();
        self
    }

    fn reply(&self, case: &Case) -> Result<GenerateOutput> {
        let mut engine = Engine::load(&Device::cpu(), &Model::open(Folder::new(self.0.path()))?, LIMITS)?;
        engine.generate(
            GenerateRequest::new(case.pictures(), case.get::<String>("prompt"), engine.sampling(), 12),
            |_| {},
        )
    }

    #[track_caller]
    fn assert_stock_tokens(&self, name: &'static str) {
        let case = Case::open(name);
        assert_eq!(self.reply(&case).unwrap().token_ids, case.get::<Vec<u32>>("tokens"));
    }
}

#[test]
fn a_processor_that_transformers_5_saved_wins_over_an_older_file() {
    let copy = Copy::of("saved/qwen3-vl").with_files("qwen3-vl", "model");
    copy.assert_stock_tokens("qwen3-vl-one-picture");
    let copy = copy.with_files("qwen3-vl", "preprocessor");
    copy.with_field("preprocessor_config.json", "image_mean", [9; 3]).assert_stock_tokens("qwen3-vl-one-picture");
}

#[test]
fn a_picture_setting_is_applied_or_refused() {
    let case = Case::open("qwen3-vl-one-picture");
    let reply =
        |name, value: Value| Copy::of("qwen3-vl").with_field("preprocessor_config.json", name, value).reply(&case);
    assert_ne!(reply("do_normalize", json!(false)).unwrap().token_ids, case.get::<Vec<u32>>("tokens"));
    assert_eq!(reply("rescale_factor", json!(1.0 / 255.0)).unwrap().token_ids, case.get::<Vec<u32>>("tokens"));
    assert!(reply("resample", json!(0)).err().unwrap().to_string().contains("resample"));
}

#[test]
fn a_stored_head_is_used_even_if_the_config_says_tied() {
    Copy::of("qwen2").with_field("config.json", "tie_word_embeddings", true).assert_stock_tokens("qwen2");
}

#[test]
fn a_tied_head_can_stand_for_the_embedding() {
    let (copy, bytes) = (Copy::of("qwen3"), fs::read(test_file("fixtures/qwen3/model.safetensors")).unwrap());
    let tensors = SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter();
    let renamed = tensors.map(|(name, tensor)| (name.replace("model.embed_tokens", "lm_head"), tensor));
    fs::write(copy.0.path().join("model.safetensors"), safetensors::serialize(renamed, None).unwrap()).unwrap();
    copy.assert_stock_tokens("qwen3");
}

#[test]
fn a_generation_setting_is_null_harmless_or_refused() {
    let with = |name, value: Value| Copy::of("qwen2").with_field("generation_config.json", name, value);
    for (name, value) in [("eos_token_id", Value::Null), ("top_k", Value::Null), ("num_beams", json!(1))] {
        with(name, value).assert_stock_tokens("qwen2");
    }
    for (name, value) in [("num_beams", json!(4)), ("no_repeat_ngram_size", json!(2)), ("suppress_tokens", json!([5]))]
    {
        let error = format!("{:#}", with(name, value).reply(&Case::open("qwen2")).err().unwrap());
        assert!(error.contains("generation_config.json") && error.contains(name), "{error}");
    }
}

#[test]
fn the_tokenizers_stop_token_ends_a_reply() {
    let (case, folder) = (Case::open("qwen2"), Folder::new(test_file("fixtures/qwen2")));
    let (tokens, tokenizer) = (case.get::<Vec<u32>>("tokens"), Tokenizer::read(&folder, 512).unwrap());
    let token = json!({"content": tokenizer.spell(tokens[2]).unwrap()});
    let reply = Copy::of("qwen2").with_field("tokenizer_config.json", "eos_token", token).reply(&case).unwrap();
    assert_eq!((&reply.token_ids[..], reply.finish_reason), (&tokens[..3], Ending::Stop));
}

#[test]
fn a_template_sees_its_texts_and_its_special_tokens() {
    let (folder, expected) = (Folder::new(saved("template")), read_json(&saved("expected.json")));
    let roles = [Role::System, Role::System, Role::User, Role::Assistant];
    let text = |index: usize| vec![Part::Text(expected["conversation"][index][1].as_str().unwrap())];
    let messages: Vec<_> = roles.into_iter().zip((0..).map(text)).collect();
    let ids = ChatTemplate::read(&folder, false).unwrap().encode(&Tokenizer::read(&folder, 512).unwrap(), &messages);
    assert_eq!(json!(ids.unwrap()), expected["ids"]);
}

/// PEFT adds its adapters in f32, and a merged weight is rounded to bf16.
#[test]
fn adapters_give_the_logits_that_peft_does() {
    let prompt = read_json(&saved("expected.json"))["prompt"].as_str().unwrap().to_owned();
    let logits = |loras| {
        let model = Model { controller_loras: loras, ..Model::open(Folder::new(test_file("fixtures/qwen3"))).unwrap() };
        let mut engine = Engine::load(&Device::cpu(), &model, LIMITS).unwrap();
        let turn = GenerateRequest { record: true, ..GenerateRequest::new(Vec::new(), &prompt, engine.sampling(), 1) };
        engine.generate(turn, |_| {}).unwrap().logits
    };
    let plain = logits(Vec::new());
    for name in ["head", "embedding", "lokr-whole", "lokr-low-rank"] {
        let expected = tensor(&saved("logits.safetensors"), name);
        let effect = plain.iter().zip(&expected).map(|(plain, adapted)| (plain - adapted).abs()).fold(0.0, f32::max);
        let tolerance = Tolerance { worst: effect / 20.0, rms: effect / 50.0 };
        tolerance.check(name, &logits(vec![Lora { path: saved(name), strength: 1.0 }]), &expected);
        assert_eq!(logits(vec![Lora { path: saved(name), strength: 0.0 }]), plain, "{name}");
    }
}
