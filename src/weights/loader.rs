//! Brings named tensors to a device in the forms that ops take.

use std::borrow::Cow;
use std::cell::RefCell;
use std::collections::HashMap;

use anyhow::Result;

use super::Checkpoint;
use crate::backend::ops::{GATED_GROUP, Weight};
use crate::backend::{DType, Device, Quantization, Tensor, fp8};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Bias {
    With,
    Without,
}

/// A network's large weights on the device, each with the named adapter that is merged into it.
///
/// Loading the network again with another adapter overwrites those that differ, and keeps the rest. Each is merged anew
/// from the mapped files, so no number of swaps makes it drift.
#[derive(Default)]
pub struct Resident(RefCell<HashMap<String, (Option<String>, Weight)>>);

/// Reads the tensors below one module of a checkpoint. Every read states the shape that the config implies.
#[derive(Clone)]
pub struct Loader<'a> {
    pub device: &'a Device,
    checkpoint: &'a Checkpoint,
    resident: Option<&'a Resident>,
    prefix: String,
    quantization: Quantization,
}

impl<'a> Loader<'a> {
    pub fn new(device: &'a Device, checkpoint: &'a Checkpoint) -> Self {
        Self { device, checkpoint, resident: None, prefix: String::new(), quantization: Quantization::None }
    }

    pub fn with_resident(self, resident: &'a Resident) -> Self {
        Self { resident: Some(resident), ..self }
    }

    /// The weight of these modules. `build` runs only if it is not on the device with the right adapter.
    fn resident(&self, modules: &[&str], build: impl FnOnce() -> Result<Weight>) -> Result<Weight> {
        let Some(Resident(weights)) = self.resident else { return build() };
        let tensors =
            modules.iter().flat_map(|module| ["weight", "bias"].map(|kind| format!("{}{module}.{kind}", self.prefix)));
        let (tensors, mut weights) = (tensors.collect::<Vec<_>>(), weights.borrow_mut());
        let adapter = tensors.iter().find_map(|name| self.checkpoint.adapter_of(name)).map(String::from);
        let Some((merged, weight)) = weights.get_mut(&tensors[0]) else {
            return build().inspect(|weight| _ = weights.insert(tensors[0].clone(), (adapter, weight.clone())));
        };
        if *merged != adapter {
            let parts = |weight: Weight| [Some(weight.packed), weight.scale, weight.bias].into_iter().flatten();
            parts(build()?).zip(parts(weight.clone())).try_for_each(|(new, old)| self.device.copy(&new, &old))?;
            *merged = adapter;
        }
        tensors.iter().for_each(|name| self.checkpoint.mark_used(name));
        Ok(weight.clone())
    }

    /// The loader of layers that take the device's quantization, as far as their shapes suit it.
    pub fn quantisable(&self) -> Self {
        Self { quantization: self.device.quantization(), ..self.clone() }
    }

    /// The loader of a submodule.
    pub fn at(&self, name: impl std::fmt::Display) -> Self {
        Self { prefix: format!("{}{name}.", self.prefix), ..*self }
    }

    /// The first of several spellings of a submodule that has the tensor `probe`, or else this module.
    pub fn find(&self, spellings: &[&str], probe: &str) -> Self {
        spellings.iter().map(|name| self.at(name)).find(|module| module.contains(probe)).unwrap_or_else(|| self.clone())
    }

    pub fn contains(&self, name: &str) -> bool {
        self.checkpoint.contains(&format!("{}{name}", self.prefix))
    }

    /// A dry run checks the shape and gets zeros.
    pub fn floats(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        if self.checkpoint.is_random() {
            return Ok(vec![if name.ends_with("bias") { 0.0 } else { 1.0 }; shape.iter().product()]);
        }
        let stored = self.checkpoint.tensor(&format!("{}{name}", self.prefix), shape)?;
        Ok(if self.device.is_dry_run() { vec![0.0; stored.raw.elements()] } else { stored.floats() })
    }

    /// The `weight` of a module as little-endian bf16, with its LoRAs. A dry run, or random weights, give no bytes.
    pub fn weight_bytes(&self, module: &str, shape: &[usize]) -> Result<Cow<'a, [u8]>> {
        if self.checkpoint.is_random() {
            return Ok(Cow::default());
        }
        let stored = self.checkpoint.tensor(&format!("{}{module}.weight", self.prefix), shape)?;
        Ok(if self.device.is_dry_run() { Cow::default() } else { stored.bf16_bytes() })
    }

    /// f32 `[1, len]`.
    pub fn vector(&self, name: &str, len: usize) -> Result<Tensor> {
        self.device.floats(DType::F32, len, &self.floats(name, &[len])?)
    }

    /// bf16 `[entries, width]`, to gather from.
    pub fn embedding(&self, module: &str, entries: usize, width: usize) -> Result<Tensor> {
        let build = || {
            let packed = self.device.matrix(&rows(&self.weight_bytes(module, &[entries, width])?, entries), width)?;
            self.if_random(|| self.device.scramble(&packed, 1.0))?;
            Ok(Weight { outputs: entries, inputs: width, packed, quantised: false, scale: None, bias: None })
        };
        Ok(self.resident(&[module], build)?.packed)
    }

    fn weight(&self, rows: &[&[u8]], inputs: usize, bias: Option<&[f32]>) -> Result<Weight> {
        let weight = if self.quantization.has_fp8_layers() && fp8::suits(rows.len(), inputs) {
            self.device.quantised_weight(rows, inputs, bias)?
        } else {
            self.device.weight(rows, inputs, bias)?
        };
        self.if_random(|| self.device.scramble_weight(&weight)).map(|()| weight)
    }

    fn if_random(&self, scramble: impl FnOnce() -> Result<()>) -> Result<()> {
        if self.checkpoint.is_random() && !self.device.is_dry_run() { scramble() } else { Ok(()) }
    }

    pub fn linear(&self, module: &str, outputs: usize, inputs: usize, bias: Bias) -> Result<Weight> {
        self.fused(&[(module, outputs)], inputs, bias)
    }

    /// Linears of one input, as one weight with their outputs side by side.
    pub fn fused(&self, modules: &[(&str, usize)], inputs: usize, bias: Bias) -> Result<Weight> {
        self.resident(&modules.iter().map(|module| module.0).collect::<Vec<_>>(), || {
            let read = |&(module, outputs): &(&str, usize)| self.weight_bytes(module, &[outputs, inputs]);
            let matrices = modules.iter().map(read).collect::<Result<Vec<_>>>()?;
            let stacked: Vec<_> =
                matrices.iter().zip(modules).flat_map(|(bytes, module)| rows(bytes, module.1)).collect();
            let biases = modules.iter().map(|&(module, outputs)| self.bias(module, outputs, bias));
            let biases = biases.collect::<Result<Option<Vec<_>>>>()?.map(|biases| biases.concat());
            self.weight(&stacked, inputs, biases.as_deref())
        })
    }

    /// The gate and up projections of a SwiGLU, interleaved and padded with zeros to whole groups.
    pub fn gated(&self, [gate, up]: [&str; 2], outputs: usize, inputs: usize, bias: Bias) -> Result<Weight> {
        self.resident(&[gate, up], || {
            let matrices = [self.weight_bytes(gate, &[outputs, inputs])?, self.weight_bytes(up, &[outputs, inputs])?];
            let stacked = interleave(&rows(&matrices[0], outputs), &rows(&matrices[1], outputs));
            let biases = self.bias(gate, outputs, bias)?.zip(self.bias(up, outputs, bias)?);
            self.weight(&stacked, inputs, biases.map(|(gate, up)| interleave(&gate, &up)).as_deref())
        })
    }

    /// A linear with a bias that the caller has worked out, from matrix bytes that it may have rearranged.
    pub fn assemble(&self, bytes: &[u8], outputs: usize, inputs: usize, bias: Option<&[f32]>) -> Result<Weight> {
        self.weight(&rows(bytes, outputs), inputs, bias)
    }

    pub fn bias(&self, module: &str, outputs: usize, bias: Bias) -> Result<Option<Vec<f32>>> {
        (bias == Bias::With).then(|| self.floats(&format!("{module}.bias"), &[outputs])).transpose()
    }
}

fn rows(bytes: &[u8], count: usize) -> Vec<&[u8]> {
    let len = bytes.len() / count.max(1);
    (0..count).map(|row| &bytes[row * len..][..len]).collect()
}

fn interleave<T: Copy + Default>(gate: &[T], up: &[T]) -> Vec<T> {
    let padded =
        |group: &[T]| -> [T; GATED_GROUP] { std::array::from_fn(|i| group.get(i).copied().unwrap_or_default()) };
    gate.chunks(GATED_GROUP)
        .zip(up.chunks(GATED_GROUP))
        .flat_map(|(gate, up)| [padded(gate), padded(up)])
        .flatten()
        .collect()
}
