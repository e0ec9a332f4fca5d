//! Reading a workspace back as a picture, with no network loaded but the VAE.

use anyhow::{Result, ensure};
use image::RgbImage;

use crate::backend::Device;
use crate::engine::{FlowSettings, Latent, Model};
use crate::flow::{Workspace, Workspaces};
use crate::models::vae::Vae;

pub struct View {
    vae: Option<Vae>,
    workspaces: Workspaces,
    batch: Vec<Workspace>,
}

impl View {
    /// Each of the `batch` workspaces has the size that `picture` would have, and repeats its values.
    pub fn load(device: &Device, model: &Model, flow: &FlowSettings, picture: &RgbImage, batch: u32) -> Result<Self> {
        ensure!(model.draws, "this model cannot draw: it is only a language model");
        let vae = model.manifest.vae.as_ref().map(|name| Vae::load(device, &model.folder.part(name)?)).transpose()?;
        let mut latent = Latent::from_pixels(picture);
        if let Some(Vae { config, .. }) = &vae {
            // A token is 2 x 2 latent pixels, and the engine cuts a picture to whole tokens.
            let size = latent.size.map(|pixels| 2 * (pixels / config.scale() / 2).max(1));
            let values = latent.values.into_iter().cycle().take(size[0] * size[1] * config.z_dim).collect();
            latent = Latent { size, values };
        }
        let (mut workspaces, spectral) = (Workspaces::new(device, latent.channels())?, flow.check()?);
        let batch = (0..batch).map(|_| workspaces.create(&latent, &spectral)).collect::<Result<_>>()?;
        Ok(Self { vae, workspaces, batch })
    }

    pub fn run(&mut self) -> Result<()> {
        for latent in self.workspaces.read(&Vec::from_iter(&self.batch))? {
            let picture = match &mut self.vae {
                Some(vae) => vae.decode(&latent)?.picture()?,
                None => Some(latent.to_pixels()),
            };
            ensure!(std::hint::black_box(picture).is_some(), "the picture is not finite");
        }
        Ok(())
    }
}
