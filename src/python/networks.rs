//! A model's networks one at a time, with their raw outputs, for `specflow_tools.parity`.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use pyo3::prelude::*;

use super::training::{Rgb, manifest_json};
use super::{Pixels, detached, parse_flags, pixels};
use crate::backend::{Device, DeviceId};
use crate::cli::model::{DeviceArguments, ModelArguments};
use crate::engine::{
    EditRequest, Engine, EpisodeRequest, GenerateRequest, Inspector, Latent, Limits, Manifest, Model, Sampling,
    TextEncoder,
};
use crate::flow::{Drawing, Sampler, Schedule, Spectral, Step};
use crate::models::mmdit::Mmdit;
use crate::models::vae::Vae;
use crate::weights::Lora;

/// A shape, and the bytes of f32 values.
type Array = (Vec<usize>, Vec<u8>);

fn array(shape: &[usize], values: &[f32]) -> Array {
    (shape.to_vec(), bytemuck::cast_slice(values).to_vec())
}

fn matrix(rows: usize, values: &[f32]) -> Array {
    array(&[rows, values.len() / rows.max(1)], values)
}

fn planes(latent: &Latent) -> Array {
    array(&[latent.channels(), latent.size[0], latent.size[1]], &latent.planar())
}

fn values<const RANK: usize>((shape, bytes): &Array) -> Result<([usize; RANK], Vec<f32>)> {
    let is_whole = !bytes.is_empty() && shape.iter().product::<usize>() * size_of::<f32>() == bytes.len();
    let sides = shape[..].try_into().ok().filter(|_| is_whole).with_context(|| format!("bad shape {shape:?}"))?;
    Ok((sides, bytemuck::pod_collect_to_vec(bytes)))
}

fn latent(planes: &Array) -> Result<Latent> {
    values(planes).map(|([_, height, width], values)| Latent::from_planar([height, width], &values))
}

fn paths(loras: &[Lora]) -> Vec<(PathBuf, f32)> {
    loras.iter().map(|lora| (lora.path.clone(), lora.strength)).collect()
}

#[derive(Parser)]
#[command(no_binary_name = true, disable_help_flag = true)]
struct Flags {
    #[command(flatten)]
    model: ModelArguments,
    #[command(flatten)]
    device: DeviceArguments,
}

/// Each method loads what it needs and frees it again, which leaves the device to PyTorch afterwards.
#[pyclass]
pub(super) struct Networks {
    model: Model,
    device: DeviceId,
    limits: Limits,
}

impl Networks {
    fn open(&self) -> Result<Device> {
        self.device.open()?.with_quantization(self.model.quantization)
    }
}

#[pymethods]
impl Networks {
    /// `flags` are those of `specflow solve` for the model and the device.
    #[new]
    fn new(python: Python, flags: Vec<OsString>) -> PyResult<Self> {
        detached(python, || {
            let Flags { model, device } = parse_flags(flags)?;
            let model = model.open(Some(crate::engine::Mode::Specflow))?;
            Ok(Self { model, device: device.choose(), limits: device.limits() })
        })
    }

    /// As JSON, with every field.
    #[getter]
    fn manifest(&self, python: Python) -> PyResult<String> {
        detached(python, || manifest_json(&self.model.manifest))
    }

    #[setter]
    fn set_manifest(&mut self, python: Python, fields: &str) -> PyResult<()> {
        self.model.manifest = detached(python, || Manifest::parse(serde_json::from_str(fields)?))?;
        Ok(())
    }

    #[getter]
    fn draws(&self) -> bool {
        self.model.draws
    }

    #[getter]
    fn is_pipeline(&self) -> bool {
        self.model.draws && !self.model.folder.contains("specflow.json")
    }

    #[getter]
    fn is_on_gpu(&self) -> bool {
        self.device != DeviceId::Cpu
    }

    /// The flow's and the controller's.
    #[getter]
    fn loras(&self) -> [Vec<(PathBuf, f32)>; 2] {
        [paths(&self.model.loras), paths(&self.model.controller_loras)]
    }

    /// Where a part that the manifest names lies on disk. It is relative for a part that is built in.
    fn download(&self, python: Python, part: &str) -> PyResult<PathBuf> {
        detached(python, || self.model.folder.part(part)?.download())
    }

    fn encode_text(&self, python: Python, text: String, picture: Rgb) -> PyResult<Array> {
        detached(python, || {
            let (device, settings) = (self.open()?, self.model.manifest.settings());
            let inspector = Inspector::new(&self.model, self.limits)?;
            let (prompt, mut found) =
                (inspector.condition_prompt(text, picture.image()?, &settings)?, Array::default());
            TextEncoder::load(&device, &self.model, self.limits)?.encode(&[&prompt], |features, _| {
                device.read_floats(features).map(|values| found = matrix(features.rows(), &values))
            })?;
            Ok(found)
        })
    }

    /// The picture's latent, and the pixels that this decodes to.
    fn run_vae(&self, python: Python, picture: Rgb) -> PyResult<(Array, Array)> {
        detached(python, || {
            let (device, name) = (self.open()?, self.model.manifest.vae.as_ref().context("the model has no VAE")?);
            let mut vae = Vae::load(&device, &self.model.folder.part(name)?)?;
            let (latent, _) = vae.encode(&Latent::from_pixels(&picture.image()?))?;
            let decoded = vae.decode(&latent)?;
            Ok((planes(&latent), planes(&Latent { size: decoded.size, values: device.read_floats(&decoded.pixels)? })))
        })
    }

    /// The transformer's output for the first of `latents`. The others are its references.
    fn predict(&self, python: Python, latents: Vec<Array>, text: Array, sigma: f32) -> PyResult<Array> {
        detached(python, || {
            ensure!(!latents.is_empty(), "there is no latent");
            let (device, (folder, config)) = (self.open()?, self.model.transformer()?);
            let mut sampler = Sampler::new(&device, Mmdit::load(&device, config, &folder, &self.model.loras)?)?;
            let (latents, dense) =
                (latents.iter().map(latent).collect::<Result<Vec<_>>>()?, Spectral::new(8, &[8], Schedule::Dense)?);
            let workspaces =
                latents.iter().map(|latent| sampler.workspaces.create(latent, &dense)).collect::<Result<Vec<_>>>()?;
            let ([_, width], text) = values(&text)?;
            let text = &sampler.keep_text(&device.floats(device.activation_type(), width, &text)?)?;
            // A dense Euler step that raises sigma by one adds exactly the network's output.
            sampler.step(&[Drawing {
                workspace: &workspaces[0],
                references: &workspaces[1..],
                whole_references: false,
                steps: &[Step { side: dense.block(), sigma, next_sigma: sigma + 1.0, gain: 1.0 }],
                text,
                null_text: None,
                guidance: 1.0,
                rescale: false,
                step_cache: None,
            }])?;
            let mut output = sampler.workspaces.read(&[&workspaces[0]])?.remove(0);
            output.values.iter_mut().zip(&latents[0].values).for_each(|(after, before)| *after -= before);
            Ok(planes(&output))
        })
    }

    fn edit(&self, python: Python, prompt: &str, picture: Rgb, noise: Option<Array>) -> PyResult<Pixels> {
        detached(python, || {
            let mut request = EditRequest::new(vec![picture.image()?], prompt, self.model.manifest.settings().flow);
            request.noise = noise.as_ref().map(latent).transpose()?;
            let mut engine = Engine::load(&self.open()?, &self.model.clone().without_controller(), self.limits)?;
            Ok(pixels(&engine.finish(request, |_| {})?.picture))
        })
    }

    /// The greedy reply, its tokens and their logits.
    fn generate(&self, python: Python, prompt: &str, picture: Option<Rgb>) -> PyResult<(String, Vec<u32>, Array)> {
        detached(python, || {
            // With no repetition penalty, the logits alone decide.
            let greedy = Sampling { temperature: 0.0, ..Sampling::default() };
            let pictures = picture.iter().map(Rgb::image).collect::<Result<_>>()?;
            let mut request =
                GenerateRequest::new(pictures, prompt, greedy, self.model.manifest.settings().max_thought_tokens);
            request.record = true;
            let mut engine = Engine::load(&self.open()?, &self.model.clone().without_flow(), self.limits)?;
            let reply = engine.finish(request, |_| {})?;
            let logits = matrix(reply.token_ids.len(), &reply.logits);
            Ok((reply.text, reply.token_ids, logits))
        })
    }

    /// The greedy thoughts, and the logits of all their tokens.
    fn episode(&self, python: Python, query: &str, picture: Rgb, noises: Vec<Array>) -> PyResult<(Vec<String>, Array)> {
        detached(python, || {
            let mut request = EpisodeRequest::new(picture.image()?, query, self.model.manifest.settings());
            request.forced_noise = noises.iter().map(latent).collect::<Result<_>>()?;
            (request.record, request.sampling.repetition_penalty) = (true, Some(1.0));
            let hops = Engine::load(&self.open()?, &self.model, self.limits)?.finish(request, |_| {})?.hops;
            let logits: Vec<f32> =
                hops.iter().flat_map(|hop| &hop.recording).flat_map(|kept| &kept.logits).copied().collect();
            let logits = matrix(hops.iter().map(|hop| hop.thought_tokens).sum(), &logits);
            Ok((hops.into_iter().map(|hop| hop.thought).collect(), logits))
        })
    }
}
