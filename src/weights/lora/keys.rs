//! The tensor names of every adapter dialect.

use std::fmt;

use anyhow::{Context, Result, bail, ensure};

pub const PEFT_PREFIX: &str = "base_model.model.";
/// kohya's and LyCORIS's, after which a module has underscores in place of its dots.
const FLATTENED_PREFIXES: [&str; 2] = ["lora_unet_", "lycoris_"];
const TEXT_ENCODER_PREFIXES: [&str; 3] = ["text_encoder", "lora_te", "te."];
/// Each is followed by `[.ADAPTER].weight`.
const MATRIX_NAMES: [(&str, Role); 6] = [
    (".lora_A", Role::Down),
    (".lora_B", Role::Up),
    (".lora_down", Role::Down),
    (".lora_up", Role::Up),
    (".lora.down", Role::Down),
    (".lora.up", Role::Up),
];
const SUFFIXES: [(&str, Role, &str); 11] = [
    (".alpha", Role::Alpha, "weight"),
    (".diff", Role::Difference, "weight"),
    (".diff_b", Role::Difference, "bias"),
    (".lora_embedding_A", Role::EmbeddingDown, "weight"),
    (".lora_embedding_B", Role::EmbeddingUp, "weight"),
    (".lokr_w1", Role::Kronecker(0), "weight"),
    (".lokr_w2", Role::Kronecker(1), "weight"),
    (".lokr_w1_a", Role::KroneckerUp(0), "weight"),
    (".lokr_w1_b", Role::KroneckerDown(0), "weight"),
    (".lokr_w2_a", Role::KroneckerUp(1), "weight"),
    (".lokr_w2_b", Role::KroneckerDown(1), "weight"),
];
/// Parts of a name that give away a method that is not implemented.
const OTHER_METHODS: [(&str, &str); 6] = [
    ("dora_scale", "DoRA"),
    ("lora_magnitude_vector", "DoRA"),
    (".hada_", "LoHa"),
    (".lokr_t2", "a Tucker decomposition"),
    (".lora_mid", "a Tucker decomposition"),
    (".lora_B.bias", "a bias of the up matrix"),
];

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    Down,
    Up,
    EmbeddingDown,
    EmbeddingUp,
    /// The first or second factor of a LoKr, whole or as a low-rank pair.
    Kronecker(usize),
    KroneckerDown(usize),
    KroneckerUp(usize),
    Difference,
    /// A tensor that was trained whole.
    Replacement,
    Alpha,
}

pub struct Key {
    name: String,
    /// As the trainer knew it, which is what the patterns of a PEFT config match.
    pub module: String,
    /// `weight` or `bias`.
    pub parameter: &'static str,
    pub role: Role,
    /// What PEFT calls the adapter, such as `default`, in a raw dump.
    pub adapter: Option<String>,
    /// Whether the module has underscores in place of its dots.
    pub is_flattened: bool,
}

impl Key {
    pub fn parse(name: String) -> Result<Self> {
        if let Some((_, method)) = OTHER_METHODS.iter().find(|(sign, _)| name.contains(sign)) {
            bail!("{name} belongs to {method}, which is not supported");
        }
        ensure!(
            !TEXT_ENCODER_PREFIXES.iter().any(|prefix| name.starts_with(prefix)),
            "{name} adapts the text encoder, which is not supported"
        );
        let (path, role, parameter, adapter) =
            split_role(&name).with_context(|| format!("{name} is not a LoRA tensor"))?;
        let peft = path.strip_prefix(PEFT_PREFIX);
        let flattened = FLATTENED_PREFIXES.iter().find_map(|prefix| path.strip_prefix(prefix));
        let module = peft.or(flattened).or(path.strip_prefix("transformer.")).unwrap_or(path).to_owned();
        let (is_flattened, adapter) = (flattened.is_some(), adapter.map(str::to_owned));
        Ok(Self { name, module, parameter, role, adapter, is_flattened })
    }
}

/// The module's path, the role, the parameter and the adapter's name.
fn split_role(name: &str) -> Option<(&str, Role, &'static str, Option<&str>)> {
    let suffixed = |&(suffix, role, parameter)| Some((name.strip_suffix::<&str>(suffix)?, role, parameter, None));
    let matrix = |stem, adapter| {
        let find = |&(suffix, role)| Some((str::strip_suffix::<&str>(stem, suffix)?, role, "weight", adapter));
        MATRIX_NAMES.iter().find_map(find)
    };
    let low_rank = || {
        let stem = name.strip_suffix(".weight")?;
        matrix(stem, None).or_else(|| stem.rsplit_once('.').and_then(|(stem, adapter)| matrix(stem, Some(adapter))))
    };
    // PEFT saves `modules_to_save`, trained biases and adapted embeddings under the model's own names.
    let whole = |parameter| {
        let path = name.strip_suffix(parameter)?.strip_suffix('.').filter(|path| path.starts_with(PEFT_PREFIX))?;
        Some((path.trim_end_matches(".base_layer"), Role::Replacement, parameter, None))
    };
    SUFFIXES.iter().find_map(suffixed).or_else(low_rank).or_else(|| ["weight", "bias"].into_iter().find_map(whole))
}

impl fmt::Display for Key {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.name)
    }
}
