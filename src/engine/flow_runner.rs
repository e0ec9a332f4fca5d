//! The flow's half of a hop, which is also all of an edit: conditions, noise, steps, and the VAE around them.

use std::collections::{HashMap, VecDeque};
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use image::RgbImage;
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;
use rand_distr::{Distribution, StandardNormal};
use rayon::prelude::*;

use super::conditions::Conditions;
use super::encoder::TextEncoder;
use super::sizing::Geometry;
use super::{FlowSettings, Limits, Manifest, Model, NotFinite, Start};
use crate::backend::Device;
use crate::digest::Digest;
use crate::flow::{Drawing, Sampler, Schedule, Scheduler, Spectral, Step, StepCache, Workspace, shifted_sigmas};
use crate::lru::Lru;
use crate::models::arena::Lease;
use crate::models::latent::Latent;
use crate::models::mmdit::Mmdit;
use crate::models::vae::Vae;

/// What a flow state starts from.
#[derive(Clone)]
pub(super) struct FlowInputs {
    pub settings: FlowSettings,
    pub spectral: Spectral,
    /// At their sizes as workspaces.
    pub pictures: Vec<Arc<RgbImage>>,
    /// It takes the place of the first draws.
    pub forced_noise: VecDeque<Latent>,
    /// The hop that is next, until its steps are planned.
    pub next_conditions: Option<Conditions>,
}

/// One picture being drawn, hop after hop.
pub(super) struct FlowState {
    pub inputs: FlowInputs,
    /// The picture being drawn, then its references.
    workspaces: Vec<Workspace>,
    /// The features of the guide and of the null text, with their keys.
    conditions: [Option<(u64, Rc<Lease>)>; 2],
    pub step_cache: Option<StepCache>,
    /// Those of this hop that are still to run.
    steps: Vec<Step>,
    /// The side of the last step's active corner.
    pub band: usize,
    random: ChaCha8Rng,
}

impl FlowState {
    pub fn new(inputs: FlowInputs) -> Self {
        let random = ChaCha8Rng::seed_from_u64(inputs.settings.seed);
        Self {
            inputs,
            workspaces: Vec::new(),
            conditions: [None, None],
            step_cache: None,
            steps: Vec::new(),
            band: 0,
            random,
        }
    }

    pub fn is_drawn(&self) -> bool {
        self.steps.is_empty()
    }

    /// There is none until its conditions are encoded.
    pub fn drawing(&self) -> Option<Drawing<'_>> {
        let [text, null_text] = self.conditions.each_ref().map(|encoded| Some(&*encoded.as_ref()?.1));
        let (settings, (workspace, references)) = (&self.inputs.settings, self.workspaces.split_first()?);
        Some(Drawing {
            workspace,
            references,
            whole_references: settings.whole_references,
            steps: &self.steps,
            text: text?,
            null_text: null_text.filter(|_| self.steps.first().is_some_and(|step| settings.guides_at(step.sigma))),
            guidance: settings.guidance,
            rescale: settings.rescale,
            step_cache: self.step_cache.as_ref(),
        })
    }
}

fn noise(size: [usize; 2], channels: usize, forced: Option<&Latent>, random: &mut ChaCha8Rng) -> Result<Latent> {
    let len = size[0] * size[1] * channels;
    let drawn = || Latent { size, values: StandardNormal.sample_iter(random).take(len).collect() };
    let noise = forced.cloned().unwrap_or_else(drawn);
    ensure!(
        noise.size == size && noise.values.len() == len,
        "the given noise is not {size:?} with {channels} channels"
    );
    Ok(noise)
}

/// A flow state as a latent and as a picture. An error is the flow state's own, not the device's.
pub(super) type FlowOutput = Result<(Latent, RgbImage)>;

/// A method that fails leaves its flow states fit for another try.
pub(super) struct FlowRunner {
    pub encoder: TextEncoder,
    pub sampler: Sampler,
    vae: Option<Vae>,
    scheduler: Scheduler,
    pub geometry: Geometry,
    /// Whether requests share what has been encoded for the same picture or prompt.
    shares: bool,
    latents: Lru<Rc<Latent>>,
    features: Lru<Rc<Lease>>,
}

impl FlowRunner {
    pub fn load(device: &Device, model: &Model, limits: Limits) -> Result<Self> {
        let Model { folder, manifest, .. } = model;
        let scheduler = manifest.scheduler.as_ref().map(|name| Scheduler::read(&folder.part(name)?)).transpose()?;
        let vae = manifest.vae.as_ref().map(|name| Vae::load(device, &folder.part(name)?)).transpose()?;
        let (weights, config) = model.transformer()?;
        let network = Mmdit::load(device, config, &weights, &model.loras)?;
        let encoder = TextEncoder::load(device, model, limits)?;
        let (drawn, decoded) = (network.config.out_channels, vae.as_ref().map_or(3, |vae| vae.config.z_dim));
        ensure!(drawn == decoded, "the transformer draws {drawn} channels, and the model's pictures have {decoded}");
        let (given, taken) = (encoder.width(), network.config.joint_attention_dim);
        ensure!(given == taken, "the text encoder is {given} wide, and the transformer takes {taken}");
        let &Manifest { start, workspace_area, view_area, .. } = manifest;
        let vae_scale = vae.as_ref().map(|vae| vae.config.scale());
        let (sampler, geometry) =
            (Sampler::new(device, network)?, Geometry { start, vae_scale, workspace_area, view_area });
        let (scheduler, shares, (latents, features)) =
            (scheduler.unwrap_or_default(), limits.prefix_caching, Default::default());
        Ok(Self { encoder, sampler, vae, scheduler, geometry, shares, latents, features })
    }

    /// About the share of a pass that these inputs fill in its narrowest band.
    pub fn pass_share(&self, FlowInputs { settings, pictures, .. }: &FlowInputs) -> f64 {
        let tokens = pictures.iter().map(|picture| self.geometry.tokens(picture.dimensions()));
        let from_noise = tokens.clone().next_back().filter(|_| self.geometry.start == Start::Noise);
        let rows = tokens.chain(from_noise).sum::<usize>() * (1 + usize::from(settings.null_text().is_some()));
        let side = settings.bands.first().filter(|_| settings.schedule != Schedule::Dense);
        let band_share = side.map_or(1.0, |&side| (side as f64 / settings.block as f64).powi(2));
        rows as f64 * band_share / self.sampler.pass_rows as f64
    }

    pub fn release_buffers(&mut self) {
        self.encoder.model.release_buffers();
        self.vae.iter_mut().for_each(Vae::release_buffers);
        self.features.clear();
        self.sampler.release_buffers();
    }

    /// The picture as the flow takes it, and the FLOPs that this took.
    fn latent(&mut self, picture: &RgbImage) -> Result<(Rc<Latent>, f64)> {
        let Some(vae) = &mut self.vae else { return Ok((Latent::from_pixels(picture).into(), 0.0)) };
        let key = self.shares.then(|| Digest::of_picture(picture).number());
        if let Some(latent) = key.and_then(|key| self.latents.get(key)) {
            return Ok((latent, 0.0));
        }
        let (latent, flops) = vae.encode(&Latent::from_pixels(picture))?;
        let latent = Rc::new(latent);
        key.inspect(|&key| self.latents.insert(key, latent.clone(), size_of_val(&latent.values[..])));
        Ok((latent, flops))
    }

    /// Brings a flow state's pictures to the device. Returns the last one's latent, and the FLOPs.
    pub fn upload(&mut self, flow_state: &mut FlowState) -> Result<(Option<Rc<Latent>>, f64)> {
        let (mut workspaces, mut last, mut flops) = (Vec::new(), None, 0.0);
        for picture in &flow_state.inputs.pictures {
            let (latent, cost) = self.latent(picture)?;
            workspaces.push(self.sampler.workspaces.create(&latent, &flow_state.inputs.spectral)?);
            (last, flops) = (Some(latent), flops + cost);
        }
        flow_state.workspaces = workspaces;
        Ok((last, flops))
    }

    /// Each flow state's result and its FLOPs.
    pub fn read(&mut self, flow_states: &[&mut FlowState]) -> Result<Vec<(FlowOutput, f64)>> {
        let latents = self
            .sampler
            .workspaces
            .read(&flow_states.iter().map(|flow_state| &flow_state.workspaces[0]).collect::<Vec<_>>())?;
        let checked = |picture: Option<RgbImage>, latent: Latent| {
            let picture = picture.filter(|_| latent.is_finite()).ok_or(NotFinite("the workspace"))?;
            Ok((latent, picture))
        };
        let Some(vae) = &mut self.vae else {
            return Ok(latents
                .into_par_iter()
                .map(|latent| (checked(Some(latent.to_pixels()), latent), 0.0))
                .collect());
        };
        let decode = |latent| {
            let decoded = vae.decode(&latent)?;
            Ok((checked(decoded.picture()?, latent), decoded.flops))
        };
        latents.into_iter().map(decode).collect()
    }

    /// Encodes the flow states' conditions together, and plans their steps. Returns each flow state's FLOPs.
    pub fn encode(&mut self, flow_states: &mut [&mut FlowState]) -> Result<Vec<f64>> {
        // Each prompt to encode has its key, and the flow states and slots that wait for it.
        let (mut pending, mut by_key) = (Vec::<(u64, Arc<_>, Vec<_>)>::new(), HashMap::new());
        for (index, flow_state) in flow_states.iter_mut().enumerate() {
            let Some(Conditions { conditions, .. }) = &flow_state.inputs.next_conditions else { continue };
            for (slot, (key, prompt)) in conditions.iter().flatten().cloned().enumerate() {
                let own = flow_state.conditions[slot].take().filter(|(own, _)| *own == key);
                flow_state.conditions[slot] = own.or_else(|| Some((key, self.features.get(key)?)));
                if flow_state.conditions[slot].is_none() {
                    let place = if self.shares { *by_key.entry(key).or_insert(pending.len()) } else { pending.len() };
                    pending.resize_with(pending.len().max(place + 1), || (key, prompt.clone(), Vec::new()));
                    pending[place].2.push((index, slot));
                }
            }
        }
        let prompts: Vec<_> = pending.iter().map(|(_, prompt, _)| &**prompt).collect();
        let (mut flops, mut results) = (vec![0.0; flow_states.len()], pending.iter());
        self.encoder.encode(&prompts, |hidden, cost| {
            let &(key, _, ref places) = results.next().context("the text encoder gave too many results")?;
            let features = Rc::new(self.sampler.keep_text(hidden)?);
            places
                .iter()
                .for_each(|&(index, slot)| flow_states[index].conditions[slot] = Some((key, features.clone())));
            if self.shares {
                self.features.insert(key, features, hidden.bytes());
            }
            flops[places[0].0] += cost;
            Ok(())
        })?;
        // Noise is drawn while the device encodes.
        flow_states.iter_mut().try_for_each(|flow_state| self.plan_steps(flow_state))?;
        Ok(flops)
    }

    /// With a start from noise, the flow state's pictures become the references of a new one.
    fn plan_steps(&mut self, flow_state: &mut FlowState) -> Result<()> {
        let FlowInputs { settings, spectral, forced_noise, next_conditions, .. } = &mut flow_state.inputs;
        let Some(&Conditions { detail, size, .. }) = next_conditions.as_ref() else { return Ok(()) };
        let size = size.unwrap_or(flow_state.workspaces[0].size);
        let sigmas = match (settings.shift, self.geometry.start, settings.schedule) {
            (None, Start::Noise, Schedule::Dense) => {
                self.scheduler.sigmas(settings.steps, size[0].div_ceil(2) * size[1].div_ceil(2))
            }
            _ => shifted_sigmas(settings.steps, settings.shift.unwrap_or(1.0)),
        };
        flow_state.steps = spectral.steps(&sigmas, detail);
        flow_state.step_cache = settings.step_cache.filter(|&threshold| threshold > 0.0).map(StepCache::new);
        if self.geometry.start == Start::Noise {
            let (bands, workspaces) = (spectral.start_from_noise(&mut flow_state.steps), &mut self.sampler.workspaces);
            let (channels, mut random) = (workspaces.channels(), flow_state.random.clone());
            let draw = |size| noise(size, channels, forced_noise.front(), &mut random);
            flow_state.workspaces.insert(0, workspaces.create_noise(size, spectral, &bands, draw)?);
            flow_state.random = random;
            forced_noise.pop_front();
        }
        *next_conditions = None;
        Ok(())
    }

    /// Queues the next step of as many flow states as share a pass, and returns the FLOPs of each of those.
    pub fn step(&mut self, flow_states: &mut [&mut FlowState]) -> Result<Vec<f64>> {
        let drawings = flow_states.iter().map(|flow_state| flow_state.drawing());
        let flops =
            self.sampler.step(&drawings.collect::<Option<Vec<_>>>().context("a flow state was not prepared")?)?;
        for flow_state in &mut flow_states[..flops.len()] {
            flow_state.band = flow_state.steps.remove(0).side;
            if flow_state.steps.is_empty() {
                flow_state.workspaces.truncate(1);
            }
        }
        Ok(flops)
    }
}
