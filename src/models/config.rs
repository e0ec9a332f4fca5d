//! The `config.json` files of transformers and diffusers, read loosely and then checked for what we can run.

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::backend::ops::{HEAD_SIZES, Heads, MAX_HEAD_GROUP, VAE_HEAD_SIZE};
use crate::weights::Folder;

fn read_checked<Raw: DeserializeOwned, Config>(
    folder: &Folder,
    check: impl FnOnce(Raw) -> Result<Config>,
) -> Result<Config> {
    check(folder.json("config.json")?).with_context(|| format!("cannot run {}", folder.join("config.json")))
}

fn check_heads(Heads { query, kv, size }: Heads) -> Result<()> {
    ensure!(HEAD_SIZES.contains(&size), "heads of size {size} are not supported, only {HEAD_SIZES:?}");
    let grouped = kv > 0 && query.is_multiple_of(kv) && (1..=MAX_HEAD_GROUP).contains(&(query / kv));
    ensure!(grouped, "{query} query heads cannot be grouped over {kv} KV heads");
    Ok(())
}

fn check_width(name: &str, width: usize) -> Result<()> {
    ensure!(width > 0 && width.is_multiple_of(8), "{name} is {width}, but must be a multiple of 8");
    Ok(())
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
pub enum Family {
    #[serde(rename = "llama")]
    Llama,
    #[serde(rename = "qwen2")]
    Qwen2,
    #[serde(rename = "qwen3")]
    Qwen3,
    #[serde(rename = "qwen2_5_vl")]
    Qwen25Vl,
    #[serde(rename = "qwen3_vl")]
    Qwen3Vl,
}

#[derive(Clone, Debug, Default, Deserialize)]
struct RopeConfig {
    rope_type: Option<String>,
    #[serde(rename = "type")]
    older_type: Option<String>,
    rope_theta: Option<f64>,
    mrope_section: Option<[usize; 3]>,
}

/// A language model, with or without a vision tower.
#[derive(Clone, Debug, Deserialize)]
pub struct LanguageConfig {
    #[serde(rename = "model_type")]
    pub family: Family,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_hidden_layers: usize,
    pub vocab_size: usize,
    pub rms_norm_eps: f32,
    #[serde(default)]
    pub tie_word_embeddings: bool,
    pub max_position_embeddings: Option<usize>,
    pub image_token_id: Option<u32>,
    pub vision_config: Option<VisionConfig>,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    hidden_act: Option<String>,
    #[serde(default)]
    use_sliding_window: bool,
    rope_theta: Option<f64>,
    rope_parameters: Option<RopeConfig>,
    rope_scaling: Option<RopeConfig>,
}

impl LanguageConfig {
    pub fn read(folder: &Folder) -> Result<Self> {
        read_checked(folder, |fields| Self::flatten(fields)?.checked())
    }

    fn flatten(mut fields: Map<String, Value>) -> Result<Self> {
        // Text fields stand at the top, under `text_config`, or in both places.
        if let Some(Value::Object(text)) = fields.remove("text_config") {
            for (name, value) in text {
                let field = fields.entry(name).or_insert(Value::Null);
                if field.is_null() {
                    *field = value;
                }
            }
        }
        fields.retain(|_, value| !value.is_null());
        Ok(serde_json::from_value(fields.into())?)
    }

    fn checked(self) -> Result<Self> {
        check_heads(self.heads())?;
        check_width("hidden_size", self.hidden_size)?;
        ensure!(self.num_hidden_layers > 0, "it has no layers");
        ensure!(!self.use_sliding_window, "sliding windows are not supported");
        let activation = self.hidden_act.as_deref().unwrap_or("silu");
        ensure!(activation == "silu", "the activation {activation} is not supported");
        let rope = self.rope();
        ensure!(self.rope_theta() >= 1.0, "rope_theta is below 1");
        let pairs = rope.mrope_section.map(|section| section.into_iter().fold(0, usize::saturating_add));
        ensure!(
            pairs.is_none_or(|pairs| pairs == self.heads().size / 2),
            "mrope_section does not add up to half a head"
        );
        let scaling = rope.rope_type.or(rope.older_type).unwrap_or("default".into());
        ensure!(matches!(&*scaling, "default" | "mrope"), "{scaling} RoPE scaling is not supported");
        if let Some(vision) = &self.vision_config {
            ensure!(self.image_token_id.is_some(), "it has a vision tower but no image_token_id");
            vision.check(self.hidden_size)?;
        }
        Ok(self)
    }

    pub fn heads(&self) -> Heads {
        let query = self.num_attention_heads;
        let size = self.head_dim.unwrap_or(self.hidden_size / query.max(1));
        Heads { query, kv: self.num_key_value_heads.unwrap_or(query), size }
    }

    fn rope(&self) -> RopeConfig {
        self.rope_parameters.clone().or(self.rope_scaling.clone()).unwrap_or_default()
    }

    pub fn rope_theta(&self) -> f64 {
        self.rope().rope_theta.or(self.rope_theta).unwrap_or(1e4)
    }

    /// Whether a pair follows a token's time (0), row (1) or column (2).
    pub fn rope_axis(&self, pair: usize) -> i32 {
        let Some(section) = self.rope().mrope_section else { return 0 };
        if self.family == Family::Qwen3Vl {
            let axis = pair % 3;
            if pair < 3 * section[axis] { axis as i32 } else { 0 }
        } else {
            i32::from(pair >= section[0]) + i32::from(pair >= section[0] + section[1])
        }
    }
}

#[derive(Clone, Debug, Deserialize)]
pub struct VisionConfig {
    pub depth: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub out_hidden_size: usize,
    pub patch_size: usize,
    pub temporal_patch_size: usize,
    pub spatial_merge_size: usize,
    /// Qwen3-VL: the entries of the square table of learned positions.
    pub num_position_embeddings: Option<usize>,
    #[serde(default)]
    pub deepstack_visual_indexes: Vec<usize>,
    /// Qwen2.5-VL: the side of an attention window, in pixels.
    pub window_size: Option<usize>,
    #[serde(default)]
    pub fullatt_block_indexes: Vec<usize>,
    num_heads: usize,
}

impl VisionConfig {
    fn check(&self, text_width: usize) -> Result<()> {
        check_heads(self.heads())?;
        ensure!(self.heads().query_width() == self.hidden_size, "the vision tower's heads do not divide its width");
        ensure!(self.out_hidden_size == text_width, "the vision tower's output is not as wide as the text");
        ensure!(self.token_side() * self.temporal_patch_size > 0, "the vision tower's patches are empty");
        ensure!(
            self.window_size.is_none_or(|window| window >= self.token_side()),
            "the window is smaller than a token"
        );
        ensure!(
            self.deepstack_visual_indexes.iter().all(|&block| block < self.depth),
            "a DeepStack block does not exist"
        );
        let square = |entries: usize| entries > 0 && entries.isqrt().pow(2) == entries;
        ensure!(self.num_position_embeddings.is_none_or(square), "the learned positions are not a square");
        Ok(())
    }

    pub fn heads(&self) -> Heads {
        Heads { query: self.num_heads, kv: self.num_heads, size: self.hidden_size / self.num_heads.max(1) }
    }

    /// The pixels along one side of a token.
    pub fn token_side(&self) -> usize {
        self.patch_size * self.spatial_merge_size
    }
}

/// A Qwen-Image transformer.
#[derive(Clone, Debug, Deserialize)]
pub struct MmditConfig {
    pub num_layers: usize,
    pub in_channels: usize,
    pub out_channels: usize,
    pub joint_attention_dim: usize,
    pub axes_dims_rope: [usize; 3],
    /// Whether reference pictures are modulated as if at sigma 0.
    #[serde(default)]
    pub zero_cond_t: bool,
    num_attention_heads: usize,
    attention_head_dim: usize,
    patch_size: usize,
    #[serde(default)]
    use_layer3d_rope: bool,
}

impl MmditConfig {
    pub fn read(folder: &Folder) -> Result<Self> {
        read_checked(folder, Self::checked)
    }

    /// Qwen-Image-Edit-2509's, for a single weight file, which has no config.
    pub fn published() -> Self {
        Self {
            num_layers: 60,
            in_channels: 64,
            out_channels: 16,
            joint_attention_dim: 3584,
            axes_dims_rope: [16, 56, 56],
            zero_cond_t: false,
            num_attention_heads: 24,
            attention_head_dim: 128,
            patch_size: 2,
            use_layer3d_rope: false,
        }
    }

    fn checked(self) -> Result<Self> {
        check_heads(self.heads())?;
        check_width("joint_attention_dim", self.joint_attention_dim)?;
        ensure!(self.patch_size == 2 && self.in_channels == 4 * self.out_channels, "tokens must be 2 x 2 patches");
        let rotated: usize = self.axes_dims_rope.iter().map(|dims| dims / 2 * 2).sum();
        ensure!(rotated == self.attention_head_dim, "axes_dims_rope does not add up to a head");
        ensure!(!self.use_layer3d_rope, "layered RoPE is not supported");
        Ok(self)
    }

    pub fn heads(&self) -> Heads {
        Heads { query: self.num_attention_heads, kv: self.num_attention_heads, size: self.attention_head_dim }
    }

    pub fn width(&self) -> usize {
        self.heads().query_width()
    }
}

/// The Qwen-Image VAE.
#[derive(Clone, Debug, Deserialize)]
pub struct VaeConfig {
    pub base_dim: usize,
    pub dim_mult: Vec<usize>,
    pub num_res_blocks: usize,
    pub z_dim: usize,
    pub latents_mean: Vec<f32>,
    pub latents_std: Vec<f32>,
    #[serde(default)]
    attn_scales: Vec<f32>,
}

impl VaeConfig {
    pub fn read(folder: &Folder) -> Result<Self> {
        read_checked(folder, Self::checked)
    }

    fn checked(self) -> Result<Self> {
        check_width("base_dim", self.base_dim)?;
        check_width("z_dim", self.z_dim)?;
        ensure!((1..=6).contains(&self.dim_mult.len()) && self.attn_scales.is_empty(), "its stages are not supported");
        let middle = self.base_dim.saturating_mul(self.dim_mult[self.dim_mult.len() - 1]);
        ensure!(
            middle == VAE_HEAD_SIZE || HEAD_SIZES.contains(&middle),
            "attention of width {middle} is not supported"
        );
        ensure!(
            [&self.latents_mean, &self.latents_std].iter().all(|values| values.len() == self.z_dim),
            "its latent statistics are incomplete"
        );
        Ok(self)
    }

    /// Pixels along one side of a latent pixel.
    pub fn scale(&self) -> usize {
        1 << (self.dim_mult.len() - 1)
    }
}
