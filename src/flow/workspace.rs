//! Workspaces: pictures that stay on the device as block-DCT coefficients.

use anyhow::Result;
use bytemuck::cast_slice;
use rayon::prelude::*;

use super::{NoiseBand, Spectral};
use crate::backend::ops::{BlockDct, Direction, Op, PictureJob, Spectra, Spectrum};
use crate::backend::{DType, Device, Tensor};
use crate::models::arena::{Arena, Lease};
use crate::models::graph::{Passes, capacity, columns};
use crate::models::latent::Latent;

const INITIAL_COEFFICIENTS: usize = 1 << 20;

pub struct Workspace {
    lease: Lease,
    pub(super) block: usize,
    /// Rows and columns of blocks, padding included.
    pub(super) blocks: [usize; 2],
    /// Height and width.
    pub size: [usize; 2],
}

impl Workspace {
    pub(super) fn spectrum(&self) -> Spectrum {
        Spectrum {
            offset: self.lease.rows().start as i32,
            block_rows: self.blocks[0] as i32,
            block_cols: self.blocks[1] as i32,
        }
    }

    /// The rows and columns of tokens in a band.
    pub(super) fn grid(&self, side: usize) -> [usize; 2] {
        self.blocks.map(|blocks| blocks * side / 2)
    }
}

#[derive(Clone, Hash, PartialEq, Eq)]
struct Transform {
    direction: Direction,
    block: usize,
    side: usize,
    most_blocks: usize,
    jobs: usize,
    floats: usize,
    arena_address: u64,
}

/// All the workspaces on a device.
pub struct Workspaces {
    device: Device,
    channels: usize,
    arena: Arena,
    transforms: Passes<Transform, Tensor>,
}

impl Workspaces {
    pub fn new(device: &Device, channels: usize) -> Result<Self> {
        let arena = Arena::new(device, DType::F32, INITIAL_COEFFICIENTS, 1)?;
        Ok(Self { device: device.clone(), channels, arena, transforms: Passes::new(device) })
    }

    pub(super) fn address(&self) -> u64 {
        self.arena.tensor().address()
    }

    pub(super) fn spectra(&self, block: usize, side: usize, most_blocks: usize) -> Spectra {
        Spectra { coefficients: self.arena.tensor().clone(), channels: self.channels, block, side, most_blocks }
    }

    pub fn channels(&self) -> usize {
        self.channels
    }

    pub(super) fn release_buffers(&mut self) {
        self.transforms.release();
        self.arena.shrink();
    }

    fn allocate(&mut self, size: [usize; 2], spectral: &Spectral) -> Result<Workspace> {
        let (block, blocks) = (spectral.block(), size.map(|pixels| spectral.blocks(pixels)));
        Ok(Workspace {
            lease: self.arena.lease(blocks[0] * blocks[1] * block * block * self.channels)?,
            block,
            blocks,
            size,
        })
    }

    pub fn create(&mut self, latent: &Latent, spectral: &Spectral) -> Result<Workspace> {
        let workspace = self.allocate(latent.size, spectral)?;
        self.write(&workspace, workspace.block, latent)?;
        Ok(workspace)
    }

    /// `draw` gives unit noise of a size. Bands above the last of `bands` are zero.
    pub fn create_noise(
        &mut self,
        size: [usize; 2],
        spectral: &Spectral,
        bands: &[NoiseBand],
        draw: impl FnOnce([usize; 2]) -> Result<Latent>,
    ) -> Result<Workspace> {
        let workspace = self.allocate(size, spectral)?;
        // The padding gets noise of its own: replicated edges would not be white.
        let noise = draw(workspace.blocks.map(|blocks| blocks * workspace.block))?;
        let closed = bands
            .iter()
            .all(|band| band.side < workspace.block)
            .then_some(NoiseBand { side: workspace.block, deviation: 0.0 });
        // The DCT of white noise is white, and each smaller corner overwrites its part of the larger one.
        for NoiseBand { side, deviation } in bands.iter().copied().chain(closed).rev() {
            self.write(
                &workspace,
                side,
                &Latent { size: noise.size, values: noise.values.iter().map(|value| value * deviation).collect() },
            )?;
        }
        Ok(workspace)
    }

    /// Waits for the steps that are under way, once for each block side among them.
    pub fn read(&mut self, workspaces: &[&Workspace]) -> Result<Vec<Latent>> {
        let (channels, mut latents) = (self.channels, Vec::new());
        for alike in workspaces.chunk_by(|one, other| one.block == other.block) {
            let lens = alike.iter().map(|workspace| workspace.size[0] * workspace.size[1] * channels);
            let starts = lens.clone().scan(0, |end, len| Some(std::mem::replace(end, *end + len)));
            let jobs = alike
                .iter()
                .zip(starts.clone())
                .map(|(workspace, start)| picture_job(workspace, start, workspace.size));
            let pictures = self.transform(Direction::Inverse, [alike[0].block; 2], jobs.collect(), |_| Ok(()))?;
            let mut parts: Vec<_> = starts.zip(lens).map(|(start, len)| (start..start + len, Vec::new())).collect();
            self.device.visit_rows(&pictures, |first, piece| {
                parts.par_iter_mut().for_each(|(range, values)| {
                    let [start, end] = [range.start, range.end].map(|at| at.saturating_sub(first).min(piece.len()));
                    values.extend_from_slice(&piece[start..end]);
                });
            })?;
            latents
                .extend(alike.iter().zip(parts).map(|(&&Workspace { size, .. }, (_, values))| Latent { size, values }));
        }
        Ok(latents)
    }

    fn write(&mut self, workspace: &Workspace, side: usize, latent: &Latent) -> Result<()> {
        let (device, jobs) = (self.device.clone(), vec![picture_job(workspace, 0, latent.size)]);
        self.transform(Direction::Forward, [workspace.block, side], jobs, |pictures| {
            device.write(pictures, &latent.values)
        })
        .map(drop)
    }

    /// Returns the pictures, which lie end to end. `fill` gets them first.
    fn transform(
        &mut self,
        direction: Direction,
        [block, side]: [usize; 2],
        mut jobs: Vec<PictureJob>,
        fill: impl FnOnce(&Tensor) -> Result<()>,
    ) -> Result<Tensor> {
        let len = jobs.iter().map(|job| (job.height * job.width) as usize * self.channels).sum();
        let most_blocks = capacity(
            jobs.iter().map(|job| job.spectrum.block_rows * job.spectrum.block_cols).max().unwrap_or(0) as usize,
        );
        jobs.resize(jobs.len().next_power_of_two(), PictureJob::default());
        let key = Transform {
            direction,
            block,
            side,
            most_blocks,
            jobs: jobs.len(),
            floats: usize::next_power_of_two(len),
            arena_address: self.address(),
        };
        let spectra = self.spectra(block, side, most_blocks);
        let pass = self.transforms.get(&key, |graph| {
            let pictures = graph.buffer("pictures", DType::F32, 1, key.floats)?.reshape(key.floats, 1, 1);
            let [jobs] = graph.tables([(key.jobs, columns::<PictureJob>())])?;
            graph.push(Op::BlockDct(BlockDct { direction, spectra, pictures: pictures.clone(), jobs }));
            Ok(pictures)
        })?;
        fill(&pass.ports)?;
        pass.run(&[cast_slice(&jobs)])?;
        Ok(pass.ports.slice_rows(0..len))
    }
}

fn picture_job(workspace: &Workspace, offset: usize, [height, width]: [usize; 2]) -> PictureJob {
    PictureJob { spectrum: workspace.spectrum(), offset: offset as i32, height: height as i32, width: width as i32 }
}
