//! The scales of FP8 checkpoints, as ComfyUI and Qwen store them.

use std::collections::{BTreeMap, HashMap};
use std::num::NonZeroUsize;

use anyhow::{Context, Result, bail, ensure};
use safetensors::Dtype;
use serde::Deserialize;
use serde_json::Value;

use super::Folder;
use super::file::RawTensor;

const COMFY_FORMAT: &str = "float8_e4m3fn";
const COMFY_HEADER: &str = "_quantization_metadata";
const COMFY_MARKER: &str = "scaled_fp8";
const DEFAULT_BLOCK: [usize; 2] = [128, 128];

#[derive(Clone)]
pub enum Scale {
    Whole(f32),
    /// One factor for each block of `[rows, columns]`. The last blocks may be partial.
    Blocks {
        factors: RawTensor,
        block: [usize; 2],
    },
}

impl Scale {
    /// Scales whole rows of a matrix, from `first_row` on.
    pub fn apply(&self, first_row: usize, cols: usize, values: &mut [f32]) {
        let multiply = |values: &mut [f32], factor: f32| values.iter_mut().for_each(|value| *value *= factor);
        match self {
            Self::Whole(factor) => multiply(values, *factor),
            Self::Blocks { factors, block: [height, width] } => {
                let mut row_factors = vec![0.0; cols.div_ceil(*width)];
                for (row, values) in (first_row..).zip(values.chunks_mut(cols)) {
                    factors.decode(row / height * row_factors.len(), &mut row_factors);
                    values.chunks_mut(*width).zip(&row_factors).for_each(|(values, factor)| multiply(values, *factor));
                }
            }
        }
    }
}

/// Refuses a header that lists another format for a layer that is in use.
pub fn check_header(metadata: &HashMap<String, String>, is_in_use: impl Fn(&str) -> bool) -> Result<()> {
    #[derive(Deserialize)]
    struct Header {
        layers: BTreeMap<String, Value>,
    }
    let Some(header) = metadata.get(COMFY_HEADER) else { return Ok(()) };
    let header: Header = serde_json::from_str(header).with_context(|| format!("{COMFY_HEADER} is malformed"))?;
    header.layers.iter().filter(|(module, _)| is_in_use(module)).try_for_each(|(module, how)| check_format(module, how))
}

fn check_format(module: &str, description: &Value) -> Result<()> {
    let format = description.get("format").unwrap_or(description);
    ensure!(format == COMFY_FORMAT, "{module} is quantised as {format}, and only {COMFY_FORMAT} is supported");
    ensure!(description["convrot"] != true, "{module} is quantised with a rotation (convrot), which is not supported");
    Ok(())
}

/// Takes all that describes quantisation out of `tensors`, and returns the scale of each FP8 weight that has one.
pub fn take_scales(tensors: &mut BTreeMap<String, RawTensor>, folder: &Folder) -> Result<BTreeMap<String, Scale>> {
    tensors.remove(COMFY_MARKER);
    let has_blocks = tensors.keys().any(|name| name.ends_with(".weight_scale_inv"));
    let block = has_blocks.then(|| block_size(folder)).transpose()?;
    let modules: Vec<_> = tensors.keys().filter_map(|name| name.strip_suffix(".weight")).map(str::to_owned).collect();
    let mut scales = BTreeMap::new();
    for module in modules {
        let mut take = |suffix| tensors.remove(&format!("{module}.{suffix}"));
        // Activations get their scales as they are computed, if at all, so a checkpoint's have no use.
        let [description, older, newer, blocks, ..] =
            ["comfy_quant", "scale_weight", "weight_scale", "weight_scale_inv", "scale_input", "input_scale"]
                .map(&mut take);
        if let Some(description) = description {
            let description = serde_json::from_slice(description.bytes());
            check_format(&module, &description.with_context(|| format!("{module}.comfy_quant is malformed"))?)?;
        }
        let name = format!("{module}.weight");
        let weight = &tensors[&name];
        if weight.dtype != Dtype::F8_E4M3 {
            continue;
        }
        let scale = match (older.or(newer), blocks.zip(block)) {
            (Some(factor), None) => whole_scale(&factor),
            (None, Some((factors, block))) => block_scale(factors, block, &weight.shape),
            (None, None) if has_blocks => bail!("{name} has no {module}.weight_scale_inv"),
            (None, None) => continue,
            (Some(_), Some(_)) => bail!("{name} has two kinds of scale"),
        };
        scales.insert(name, scale.with_context(|| format!("cannot use the scale of {module}"))?);
    }
    Ok(scales)
}

fn whole_scale(factor: &RawTensor) -> Result<Scale> {
    ensure!(factor.elements() == 1, "it is {:?}, and scales by row or group are not supported", factor.shape);
    let factor = factor.scalar()? as f32;
    ensure!(factor.is_finite(), "it is {factor}");
    Ok(Scale::Whole(factor))
}

fn block_scale(factors: RawTensor, block: [usize; 2], weight_shape: &[usize]) -> Result<Scale> {
    let &[rows, cols] = weight_shape else { bail!("its weight is {weight_shape:?}, not a matrix") };
    let grid = [rows.div_ceil(block[0]), cols.div_ceil(block[1])];
    ensure!(factors.shape == grid, "it is {:?}, and blocks of {block:?} need {grid:?}", factors.shape);
    ensure!(factors.is_float(), "it has the unsupported type {}", factors.dtype);
    Ok(Scale::Blocks { factors, block })
}

fn block_size(folder: &Folder) -> Result<[usize; 2]> {
    let config: Value = if folder.contains("config.json") { folder.json("config.json")? } else { Value::Null };
    let block = Option::<[NonZeroUsize; 2]>::deserialize(&config["quantization_config"]["weight_block_size"]);
    Ok(block.context("weight_block_size is malformed")?.map_or(DEFAULT_BLOCK, |block| block.map(NonZeroUsize::get)))
}
