//! Merged weights against f64 arithmetic, dialect by dialect.

use anyhow::Result;
use safetensors::Dtype::{self, BF16, F8_E4M3, F16, F32};
use serde_json::{Value, json};
use specflow::backend::Device;
use specflow::weights::{Checkpoint, Loader, Lora};

use crate::assert_refused;
use crate::tensors::{Model, Named, Tensor, assert_weight, named, serialize};

const RANK: usize = 4;
const SHAPE: [usize; 2] = [21, 35];
const MODULE: &str = "transformer_blocks.0.attn.to_out.0";
const PEFT: &str = "base_model.model.transformer_blocks.0.attn.to_out.0.lora_*.weight";

pub struct Pair {
    down: Tensor,
    up: Tensor,
}

impl Pair {
    pub fn new(dtype: Dtype, weight: &[usize], rank: usize) -> Self {
        let (mut down, mut up) = (weight.to_vec(), vec![1; weight.len()]);
        (down[0], up[0], up[1]) = (rank, weight[0], rank);
        Self { down: Tensor::random(dtype, &down, 1), up: Tensor::random(dtype, &up, 2) }
    }

    /// In `key`, `*` stands for A and B, and `?` for down and up.
    pub fn keyed(&self, key: &str) -> Named {
        let spell = |letter, word| key.replace('*', letter).replace('?', word);
        vec![(spell("A", "down"), self.down.clone()), (spell("B", "up"), self.up.clone())]
    }

    pub fn added_to(&self, weight: &[f64], scale: f64) -> Vec<f64> {
        let rank = self.down.shape[0];
        let cols = self.down.values.len() / rank;
        let product = |row, col| -> f64 {
            (0..rank).map(|inner| self.up.values[row * rank + inner] * self.down.values[inner * cols + col]).sum()
        };
        weight.iter().enumerate().map(|(index, value)| value + scale * product(index / cols, index % cols)).collect()
    }
}

/// A model of one weight, and a pair that fits it.
pub struct Case {
    module: String,
    weight: Tensor,
    pub pair: Pair,
    model: Model,
}

impl Case {
    pub fn new(module: &str) -> Self {
        Self::shaped(module, &SHAPE)
    }

    fn shaped(module: &str, shape: &[usize]) -> Self {
        let weight = Tensor::random(BF16, shape, 0);
        let model = Model::new(&vec![(format!("{module}.weight"), weight.clone())]);
        Self { module: module.into(), weight, pair: Pair::new(F32, shape, RANK), model }
    }

    fn with_config(self, config: &Value) -> Self {
        self.model.write("lora/adapter_config.json", config.to_string());
        self
    }

    pub fn open(&self, tensors: &Named, header: &[(&str, &str)]) -> Result<Checkpoint> {
        let path = self.model.write("lora/style.safetensors", serialize(tensors, header));
        self.model.open(&[Lora { path, strength: 1.0 }])
    }

    #[track_caller]
    pub fn assert_scale(&self, checkpoint: Result<Checkpoint>, scale: f64) {
        let expected = self.pair.added_to(&self.weight.values, scale);
        assert_weight(&checkpoint.unwrap(), &self.module, &self.weight.shape, &expected);
    }

    #[track_caller]
    fn assert_key(&self, key: &str, scale: f64) {
        self.assert_scale(self.open(&self.pair.keyed(key), &[]), scale);
    }
}

#[test]
fn dialects_without_an_alpha_have_a_scale_of_one() {
    // The config is another adapter's.
    let case = Case::new(MODULE).with_config(&json!({"lora_alpha": 32}));
    for key in [
        format!("transformer.{MODULE}.lora_*.weight"),
        format!("transformer.{MODULE}.lora.?.weight"),
        format!("{MODULE}.lora_*.default.weight"),
        format!("diffusion_model.{MODULE}.lora_*.weight"),
        format!("diffusion_model.{MODULE}.lora_?.weight"),
    ] {
        case.assert_key(&key, 1.0);
    }
}

#[test]
fn comfyui_kohya_and_lightning_divide_their_alpha_by_the_rank() {
    let case = Case::new(MODULE);
    for path in [&format!("diffusion_model.{MODULE}"), "lora_unet_transformer_blocks_0_attn_to_out_0", MODULE] {
        for dtype in [BF16, F16, F32, Dtype::F64, Dtype::I64, Dtype::I32, Dtype::U8] {
            let mut tensors = case.pair.keyed(&format!("{path}.lora_?.weight"));
            tensors.push((format!("{path}.alpha"), Tensor::new(dtype, &[], [3.0])));
            case.assert_scale(case.open(&tensors, &[]), 0.75);
        }
    }
}

#[test]
fn peft_takes_its_alpha_from_the_config() {
    for (config, scale) in [
        (json!({"peft_type": "LORA", "r": 4, "lora_alpha": 6, "alpha_pattern": {}}), 1.5),
        (json!({"r": 4, "lora_alpha": 6, "use_rslora": true}), 3.0),
        (json!({"r": 16, "lora_alpha": 6, "rank_pattern": {"to_out.0": 4}}), 1.5),
        (json!({"lora_alpha": 6, "alpha_pattern": {"to_out.0": 2, "attn.to_out.0": 10}}), 0.5),
        (json!({"lora_alpha": 6, "alpha_pattern": {r"^transformer_blocks\.\d+\..*": 10}}), 2.5),
        (json!({"lora_alpha": 6, "alpha_pattern": {"out.0": 2, "attn": 2, "^to_out.0": 2}}), 1.5),
    ] {
        let case = Case::new(MODULE).with_config(&config);
        case.assert_key(PEFT, scale);
        case.assert_key(&PEFT.replace('*', "*.my_style"), scale);
    }
}

#[test]
fn diffusers_takes_its_alpha_from_the_header() {
    let case = Case::new(MODULE);
    let tensors = case.pair.keyed(&format!("transformer.{MODULE}.lora_*.weight"));
    for (header, scale) in [
        (json!({"transformer.r": 4, "transformer.lora_alpha": 2, "text_encoder.lora_alpha": 64}), 0.5),
        (json!({"transformer.lora_alpha": 2, "transformer.alpha_pattern": {format!("^{MODULE}"): 12}}), 3.0),
        (json!({"lora_alpha": 3, "use_rslora": true}), 1.5),
    ] {
        case.assert_scale(case.open(&tensors, &[("lora_adapter_metadata", &header.to_string())]), scale);
    }
}

#[test]
fn ms_swift_adapts_the_decoder_and_the_vision_tower() {
    for (module, trained_as, shape) in [
        (
            "model.language_model.layers.3.self_attn.q_proj",
            "model.language_model.layers.3.self_attn.q_proj",
            &SHAPE[..],
        ),
        ("model.language_model.layers.3.mlp.up_proj", "model.layers.3.mlp.up_proj", &SHAPE),
        ("model.visual.blocks.0.attn.qkv", "visual.blocks.0.attn.qkv", &SHAPE),
        ("visual.merger.linear_fc1", "model.visual.merger.linear_fc1", &SHAPE),
        ("model.visual.patch_embed.proj", "model.visual.patch_embed.proj", &[8, 3, 2, 4, 4]),
    ] {
        let case = Case::shaped(module, shape).with_config(&json!({"r": 4, "lora_alpha": 16}));
        case.assert_key(&format!("base_model.model.{trained_as}.lora_*.weight"), 4.0);
    }
}

#[test]
fn an_adapter_folder_stands_for_its_file() {
    for (file, scale) in [("adapter_model", 2.0), ("pytorch_lora_weights", 1.0)] {
        let case = Case::new(MODULE).with_config(&json!({"lora_alpha": 8}));
        let lora = [Lora { path: case.model.0.path().join("lora"), strength: -0.5 }];
        assert_refused(case.model.open(&lora), &["has neither adapter_model.safetensors"]);
        let tensors = case.pair.keyed(&format!("{MODULE}.lora_*.weight"));
        case.model.write(&format!("lora/{file}.safetensors"), serialize(&tensors, &[]));
        case.assert_scale(case.model.open(&lora), -0.5 * scale);
    }
}

#[test]
fn several_loras_add_up_on_a_scaled_fp8_weight_and_are_rounded_once() {
    // Tall enough for several bands of rows, the last of them partial.
    let shape = [203, 701];
    let weight = Tensor::random(F8_E4M3, &shape, 0);
    let model = Model::new(&named(&[("img_mod.1.weight", &weight), ("img_mod.1.scale_weight", &Tensor::scalar(0.3))]));
    let mut expected: Vec<_> = weight.values.iter().map(|value| value * 0.3).collect();
    let loras = [(BF16, 1, 0.7), (F16, 9, -1.25), (F32, 64, 0.1)].map(|(dtype, rank, strength)| {
        let pair = Pair::new(dtype, &shape, rank);
        expected = pair.added_to(&expected, f64::from(strength));
        Lora { path: model.write(&format!("{rank}"), serialize(&pair.keyed("img_mod.1.lora_*.weight"), &[])), strength }
    });
    assert_weight(&model.open(&loras).unwrap(), "img_mod.1", &shape, &expected);
}

#[test]
fn differences_and_whole_tensors_follow_the_strength() {
    let [weight, bias, other, other_bias] = [(&SHAPE[..], 0), (&SHAPE[..1], 1), (&SHAPE, 2), (&SHAPE[..1], 3)]
        .map(|(shape, seed)| Tensor::random(BF16, shape, seed));
    let model = Model::new(&named(&[("img_in.weight", &weight), ("img_in.bias", &bias)]));
    for (keys, kept) in [
        (["diffusion_model.img_in.diff", "diffusion_model.img_in.diff_b"], 1.0),
        (["base_model.model.img_in.weight", "base_model.model.img_in.base_layer.bias"], 0.75),
    ] {
        let path = model.write("lora", serialize(&named(&[(keys[0], &other), (keys[1], &other_bias)]), &[]));
        let checkpoint = model.open(&[Lora { path, strength: 0.25 }]).unwrap();
        let mix = |own: &Tensor, other: &Tensor| -> Vec<f64> {
            own.values.iter().zip(&other.values).map(|(own, other)| kept * own + 0.25 * other).collect()
        };
        assert_weight(&checkpoint, "img_in", &SHAPE, &mix(&weight, &other));
        let found = Loader::new(&Device::cpu(), &checkpoint).floats("img_in.bias", &SHAPE[..1]).unwrap();
        assert!(
            found
                .iter()
                .zip(mix(&bias, &other_bias))
                .all(|(&found, expected)| (f64::from(found) - expected).abs() < 1e-6)
        );
    }
}

#[test]
fn lycoris_scales_a_kronecker_product_only_if_a_factor_has_a_rank() {
    // Tall enough for several bands of rows.
    let (case, outer) = (Case::shaped("img_in", &[210, 700]), Tensor::random(F32, &[3, 20], 5));
    let (whole, pair, alpha) =
        (Tensor::random(F32, &[70, 35], 6), Pair::new(F32, &[70, 35], RANK), Tensor::scalar(2.0));
    for (second, inner) in [
        (named(&[("lycoris_img_in.lokr_w2", &whole)]), whole.values.clone()),
        (
            named(&[("img_in.lokr_w2_a", &pair.up), ("img_in.lokr_w2_b", &pair.down)]),
            pair.added_to(&[0.0; 70 * 35], 0.5),
        ),
    ] {
        let tensors = [named(&[("img_in.lokr_w1", &outer), ("img_in.alpha", &alpha)]), second].concat();
        let product = |row: usize, col: usize| outer.values[row / 70 * 20 + col / 35] * inner[row % 70 * 35 + col % 35];
        let expected: Vec<_> =
            (0..).zip(&case.weight.values).map(|(at, value)| value + product(at / 700, at % 700)).collect();
        assert_weight(&case.open(&tensors, &[]).unwrap(), "img_in", &[210, 700], &expected);
    }
}

#[test]
fn a_dry_run_merges_nothing_and_counts_as_use() {
    let case = Case::new(MODULE);
    let checkpoint = case.open(&case.pair.keyed(&format!("{MODULE}.lora_*.weight")), &[]).unwrap();
    assert_refused(checkpoint.ensure_all_used(&["to_out"]), &["a LoRA changes", MODULE]);
    let load = |dry: &Device| {
        let loader = Loader::new(dry, &checkpoint);
        assert!(loader.weight_bytes(MODULE, &SHAPE)?.is_empty());
        assert!(loader.at(MODULE).floats("weight", &SHAPE)?.iter().all(|&value| value == 0.0));
        Ok(())
    };
    Device::cpu().dry_run(load).unwrap();
    checkpoint.ensure_all_used(&[]).unwrap();
}

#[test]
fn a_key_that_cannot_be_merged_is_named() {
    let case = Case::new("img_in");
    let pair = case.pair.keyed("img_in.lora_*.weight");
    for (key, cause) in [
        ("img_in.dora_scale", "DoRA"),
        ("img_in.lora_magnitude_vector.weight", "DoRA"),
        ("img_in.lokr_w1", "no other LoKr factor"),
        ("img_in.hada_w1_a", "LoHa"),
        ("img_in.diff", "does not fit"),
        ("img_in.diff_b", "matches no weight"),
        ("img_in.lora_B.bias", "bias"),
        ("text_encoder.layers.0.q_proj.lora_A.weight", "text encoder"),
        ("lora_te_layers_0_q_proj.lora_down.weight", "text encoder"),
        ("txt_in.lora_A.weight", "matches no weight"),
        ("img.in.lora_A.weight", "matches no weight"),
        ("img_in.weight", "not a LoRA tensor"),
        ("img_in.lora_down.weight", "two spellings"),
        ("img_in.lora_B.other.weight", "second adapter"),
        ("img_in.alpha", "not one number"),
    ] {
        let tensors = [pair.clone(), named(&[(key, &case.pair.down)])].concat();
        assert_refused(case.open(&tensors, &[]), &[key, cause, "style.safetensors"]);
    }
    for (half, cause) in pair.iter().zip(["no up matrix", "no down matrix"]) {
        assert_refused(case.open(&vec![half.clone()], &[]), &[&half.0, cause]);
    }
    let alpha = named(&[("img_in.alpha", &Tensor::scalar(f64::NAN))]);
    assert_refused(case.open(&alpha, &[]), &["img_in.alpha", "no down matrix"]);
    assert_refused(case.open(&[pair, alpha].concat(), &[]), &["img_in.lora_A.weight", "NaN"]);
    assert_refused(case.open(&Vec::new(), &[]), &["no adapters"]);
    assert_refused(case.model.open(&["absent.safetensors".parse().unwrap()]), &["absent.safetensors", "not exist"]);
}

#[test]
fn a_pair_of_the_wrong_shape_or_type_is_refused() {
    let case = Case::new("img_in");
    let open = |pair: Pair| case.open(&pair.keyed("img_in.lora_*.weight"), &[]);
    let shapes: [[&[usize]; 2]; 6] = [
        [&[4, 34], &[21, 4]],
        [&[4, 35], &[20, 4]],
        [&[4, 35], &[21, 5]],
        [&[4, 35], &[21, 4, 2]],
        [&[0, 35], &[21, 0]],
        [&[], &[]],
    ];
    for shapes in shapes {
        let [down, up] = shapes.map(|shape| Tensor::random(F32, shape, 0));
        assert_refused(open(Pair { down, up }), &["img_in.lora_A.weight", "does not fit"]);
    }
    assert_refused(open(Pair::new(Dtype::I8, &SHAPE, RANK)), &["img_in.lora_A.weight", "I8"]);
}

#[test]
fn a_flattened_name_with_two_meanings_is_refused() {
    let mut case = Case::new("a.b_c");
    case.model = Model::new(&named(&[("a.b_c.weight", &case.weight), ("a_b.c.weight", &case.weight)]));
    case.assert_key("a.b_c.lora_?.weight", 1.0);
    assert_refused(case.open(&case.pair.keyed("lora_unet_a_b_c.lora_?.weight"), &[]), &["a.b_c", "a_b.c"]);
}

#[test]
fn a_peft_adapter_needs_a_config_that_can_be_merged() {
    let open = |case: Case| case.open(&case.pair.keyed(PEFT), &[]);
    assert_refused(open(Case::new(MODULE)), &["needs adapter_config.json"]);
    for (config, cause) in [
        (json!({"peft_type": "ADALORA"}), "ADALORA"),
        (json!({"init_lora_weights": "pissa_niter_4"}), "pissa"),
        (json!({"alora_invocation_tokens": [1]}), "aLoRA"),
        (json!({"layer_replication": [[0, 1], [0, 1]]}), "layer_replication"),
        (json!({"alpha_pattern": {"to_(": 1}}), "to_("),
        (json!({"lora_alpha": "high"}), "high"),
    ] {
        assert_refused(open(Case::new(MODULE).with_config(&config)), &["adapter_config.json", cause]);
    }
}
