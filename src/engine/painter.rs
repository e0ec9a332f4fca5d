//! The flow's half of a hop, which is also all of an edit: conditions, noise, steps, and the VAE around them.

use std::collections::VecDeque;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use image::RgbImage;
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;
use rand_distr::{Distribution, StandardNormal};
use rayon::prelude::*;

use super::conditions::Commission;
use super::encoder::TextEncoder;
use super::sizing::Geometry;
use super::{FlowSettings, Limits, Manifest, Model, NotFinite, Start};
use crate::backend::Device;
use crate::flow::{Drawing, Lease, Sampler, Schedule, Scheduler, Spectral, Step, Workspace, shifted_sigmas};
use crate::models::latent::Latent;
use crate::models::mmdit::Mmdit;
use crate::models::vae::Vae;

/// A condition on the device. Without pictures it serves again for as long as its text stays the same.
struct Encoded {
    text: String,
    features: Lease,
}

/// What a canvas starts from.
#[derive(Clone)]
pub(super) struct Sketch {
    pub settings: FlowSettings,
    pub spectral: Spectral,
    /// At their sizes as workspaces.
    pub pictures: Vec<Arc<RgbImage>>,
    /// It takes the place of the first draws.
    pub forced_noise: VecDeque<Latent>,
    /// The hop that is next, until its steps are planned.
    pub commission: Option<Commission>,
}

/// One picture being drawn, hop after hop.
pub(super) struct Canvas {
    pub sketch: Sketch,
    /// The picture being drawn, then its references.
    workspaces: Vec<Workspace>,
    /// The guide, then the null text.
    conditions: [Option<Encoded>; 2],
    /// Those of this hop that are still to run.
    steps: Vec<Step>,
    /// The side of the last step's active corner.
    pub band: usize,
    random: ChaCha8Rng,
}

impl Canvas {
    pub fn new(sketch: Sketch) -> Self {
        let random = ChaCha8Rng::seed_from_u64(sketch.settings.seed);
        Self { sketch, workspaces: Vec::new(), conditions: [None, None], steps: Vec::new(), band: 0, random }
    }

    pub fn is_drawn(&self) -> bool {
        self.steps.is_empty()
    }

    /// There is none until its conditions are encoded.
    pub fn drawing(&self) -> Option<Drawing<'_>> {
        let [text, null_text] = self.conditions.each_ref().map(|encoded| Some(&encoded.as_ref()?.features));
        let FlowSettings { guidance, rescale, whole_references, .. } = self.sketch.settings;
        let ((workspace, references), steps) = (self.workspaces.split_first()?, &self.steps);
        Some(Drawing { workspace, references, whole_references, steps, text: text?, null_text, guidance, rescale })
    }

    pub fn encoded_texts(&self) -> [Option<&str>; 2] {
        self.conditions.each_ref().map(|encoded| Some(encoded.as_ref()?.text.as_str()))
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

/// A canvas as a latent and as a picture. An error is the canvas's own, not the device's.
pub(super) type Drawn = Result<(Latent, RgbImage)>;

/// A method that fails leaves its canvases fit for another try.
pub(super) struct Painter {
    pub encoder: TextEncoder,
    pub sampler: Sampler,
    vae: Option<Vae>,
    scheduler: Scheduler,
    pub geometry: Geometry,
}

impl Painter {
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
        Ok(Self { encoder, sampler, vae, scheduler: scheduler.unwrap_or_default(), geometry })
    }

    /// About the share of a pass that a sketch fills in its narrowest band.
    pub fn pass_share(&self, Sketch { settings, pictures, .. }: &Sketch) -> f64 {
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
        self.sampler.release_buffers();
    }

    /// Brings a canvas's pictures to the device. Returns the last one's latent, and the FLOPs.
    pub fn upload(&mut self, canvas: &mut Canvas) -> Result<(Option<Latent>, f64)> {
        let (mut workspaces, mut last, mut flops) = (Vec::new(), None, 0.0);
        for picture in &canvas.sketch.pictures {
            let pixels = Latent::from_pixels(picture);
            let (latent, cost) = self.vae.as_mut().map(|vae| vae.encode(&pixels)).transpose()?.unwrap_or((pixels, 0.0));
            workspaces.push(self.sampler.workspaces.create(&latent, &canvas.sketch.spectral)?);
            (last, flops) = (Some(latent), flops + cost);
        }
        canvas.workspaces = workspaces;
        Ok((last, flops))
    }

    /// Each canvas's result and its FLOPs.
    pub fn read(&mut self, canvases: &[&Canvas]) -> Result<Vec<(Drawn, f64)>> {
        let latents =
            self.sampler.workspaces.read(&canvases.iter().map(|canvas| &canvas.workspaces[0]).collect::<Vec<_>>())?;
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

    /// Encodes the commissions' conditions together, and plans their steps. Returns each canvas's FLOPs.
    pub fn encode(&mut self, canvases: &mut [&mut Canvas]) -> Result<Vec<f64>> {
        let mut pending = Vec::new();
        for (index, canvas) in canvases.iter().enumerate() {
            let conditions = canvas.sketch.commission.iter().flat_map(|commission| commission.conditions.clone());
            pending.extend(conditions.enumerate().filter_map(|(slot, condition)| Some((index, slot, condition?))));
        }
        let prompts: Vec<_> = pending.iter().map(|(.., (_, prompt))| &**prompt).collect();
        let (mut flops, mut places) = (vec![0.0; canvases.len()], pending.iter());
        self.encoder.encode(&prompts, |features, cost| {
            let (index, slot, (text, _)) = places.next().context("the text encoder gave too many results")?;
            canvases[*index].conditions[*slot] =
                Some(Encoded { text: text.clone(), features: self.sampler.keep_text(features)? });
            flops[*index] += cost;
            Ok(())
        })?;
        // Noise is drawn while the device encodes.
        canvases.iter_mut().try_for_each(|canvas| self.plan_steps(canvas))?;
        Ok(flops)
    }

    /// With a start from noise, the canvas's pictures become the references of a new one.
    fn plan_steps(&mut self, canvas: &mut Canvas) -> Result<()> {
        let Sketch { settings, spectral, forced_noise, commission, .. } = &mut canvas.sketch;
        let Some(&Commission { detail, size, .. }) = commission.as_ref() else { return Ok(()) };
        let size = size.unwrap_or(canvas.workspaces[0].size);
        let sigmas = match (settings.shift, self.geometry.start, settings.schedule) {
            (None, Start::Noise, Schedule::Dense) => {
                self.scheduler.sigmas(settings.steps, size[0].div_ceil(2) * size[1].div_ceil(2))
            }
            _ => shifted_sigmas(settings.steps, settings.shift.unwrap_or(1.0)),
        };
        canvas.steps = spectral.steps(&sigmas, detail);
        if self.geometry.start == Start::Noise {
            let (bands, workspaces) = (spectral.start_from_noise(&mut canvas.steps), &mut self.sampler.workspaces);
            let (channels, mut random) = (workspaces.channels(), canvas.random.clone());
            let draw = |size| noise(size, channels, forced_noise.front(), &mut random);
            canvas.workspaces.insert(0, workspaces.create_noise(size, spectral, &bands, draw)?);
            canvas.random = random;
            forced_noise.pop_front();
        }
        *commission = None;
        Ok(())
    }

    /// Queues the next step of as many canvases as share a pass, and returns the FLOPs of each of those.
    pub fn step(&mut self, canvases: &mut [&mut Canvas]) -> Result<Vec<f64>> {
        let drawings = canvases.iter().map(|canvas| canvas.drawing());
        let flops = self.sampler.step(&drawings.collect::<Option<Vec<_>>>().context("a canvas was not prepared")?)?;
        for canvas in &mut canvases[..flops.len()] {
            canvas.band = canvas.steps.remove(0).side;
            if canvas.steps.is_empty() {
                canvas.workspaces.truncate(1);
            }
        }
        Ok(flops)
    }
}
