//! One guided Euler step for a ragged batch: corners to tokens, the MMDiT, tokens back into the corners.

use std::collections::BTreeMap;

use anyhow::Result;
use bytemuck::cast_slice;

use super::arena::{Arena, Lease};
use super::workspace::Workspaces;
use super::{MAX_STEPS, Step, Workspace};
use crate::backend::ops::{BandToTokens, EulerStep, JointSequence, Op, StepJob};
use crate::backend::{Device, Tensor};
use crate::models::graph::{Graph, Passes, capacity, columns};
use crate::models::mmdit::{self, Branch, Inputs, Mmdit};

const INITIAL_TEXT_ROWS: usize = 1024;
/// These bound the activations of a pass, in image rows times the width and in rows. Larger passes are no faster.
const MAX_PASS_ELEMENTS: usize = 1 << 27;
const MAX_PASS_ROWS: usize = 1 << 17;

/// One episode's part in a step.
pub struct Drawing<'a> {
    pub workspace: &'a Workspace,
    /// Pictures that the network sees beside it, cut to the same band unless they are kept whole.
    pub references: &'a [Workspace],
    pub whole_references: bool,
    /// This step, then the rest of the hop.
    pub steps: &'a [Step],
    /// From [`Sampler::keep_text`]. Without a null text there is no guidance.
    pub text: &'a Lease,
    pub null_text: Option<&'a Lease>,
    pub guidance: f32,
    pub rescale: bool,
}

impl Drawing<'_> {
    /// The workspace and the references, each with its side in this step.
    fn pictures(&self) -> Vec<(&Workspace, usize)> {
        let side = self.steps[0].side;
        let references = self
            .references
            .iter()
            .map(|reference| (reference, if self.whole_references { reference.block } else { side }));
        [(self.workspace, side)].into_iter().chain(references).collect()
    }

    fn image_rows(&self) -> usize {
        let tokens: usize =
            self.pictures().iter().map(|(picture, side)| picture.grid(*side).iter().product::<usize>()).sum();
        tokens * (1 + usize::from(self.null_text.is_some()))
    }
}

/// The jobs that share a block and a side, and so a launch of each spectral kernel.
#[derive(Clone, Hash, PartialEq, Eq)]
struct Band {
    block: usize,
    side: usize,
    /// References become tokens, and are not stepped.
    is_reference: bool,
    jobs: usize,
    most_blocks: usize,
}

#[derive(Clone, Hash, PartialEq, Eq)]
struct Shape {
    network: mmdit::Shape,
    bands: Vec<Band>,
    arena_addresses: [u64; 2],
}

pub struct Sampler {
    device: Device,
    pub workspaces: Workspaces,
    /// The most image rows in a pass, unless one drawing has more.
    pub pass_rows: usize,
    network: Mmdit,
    texts: Arena,
    passes: Passes<Shape, ()>,
}

impl Sampler {
    pub fn new(device: &Device, network: Mmdit) -> Result<Self> {
        Ok(Self {
            device: device.clone(),
            workspaces: Workspaces::new(device, network.config.out_channels)?,
            texts: Arena::new(device, device.activation_type(), INITIAL_TEXT_ROWS, network.config.joint_attention_dim)?,
            pass_rows: (MAX_PASS_ELEMENTS / network.config.width()).min(MAX_PASS_ROWS),
            network,
            passes: Passes::new(device),
        })
    }

    /// Copies the text encoder's output for one condition to where steps can use it.
    pub fn keep_text(&mut self, hidden: &Tensor) -> Result<Lease> {
        let lease = self.texts.lease(hidden.rows())?;
        self.device.copy(hidden, &self.texts.tensor().slice_rows(lease.rows()))?;
        Ok(lease)
    }

    /// Frees the activations, and the room that no drawing holds.
    pub fn release_buffers(&mut self) {
        self.passes.release();
        self.workspaces.release_buffers();
        self.texts.shrink();
    }

    /// How many of the drawings, from the first, share one pass.
    pub fn sharing(&self, drawings: &[Drawing]) -> usize {
        let totals = drawings.iter().scan(0, |total, drawing| {
            *total += drawing.image_rows();
            Some(*total)
        });
        totals.take_while(|&total| total <= self.pass_rows).count().max(1)
    }

    /// Queues the first step of as many drawings as share one pass, and returns the FLOPs of each of those.
    pub fn step(&mut self, drawings: &[Drawing]) -> Result<Vec<f64>> {
        let sigmas = |ahead: usize| drawings.iter().filter_map(move |drawing| Some(drawing.steps.get(ahead)?.sigma));
        self.network.prepare(sigmas(0).collect(), (1..MAX_STEPS).flat_map(sigmas))?;
        self.pass(&drawings[..self.sharing(drawings)])
    }

    fn pass(&mut self, drawings: &[Drawing]) -> Result<Vec<f64>> {
        let (mut branches, mut flops, mut next_row) = (Vec::new(), Vec::new(), 0);
        let mut jobs_by_band: BTreeMap<_, Vec<StepJob>> = BTreeMap::new();
        for drawing in drawings {
            let (Step { sigma, next_sigma, gain, .. }, pictures) = (drawing.steps[0], drawing.pictures());
            let grids: Vec<_> = pictures.iter().map(|(picture, side)| picture.grid(*side)).collect();
            let texts = [drawing.text].into_iter().chain(drawing.null_text);
            let own: Vec<_> = texts.map(|text| Branch { grids: grids.clone(), text: text.rows(), sigma }).collect();

            let (branch_rows, mut guided_row) = (own[0].image_tokens() as i32, next_row);
            for (index, ((picture, side), [rows, cols])) in pictures.into_iter().zip(grids).enumerate() {
                jobs_by_band.entry((picture.block, side, index > 0)).or_default().push(StepJob {
                    spectrum: picture.spectrum(),
                    guided_row,
                    null_row: drawing.null_text.map_or(-1, |_| guided_row + branch_rows),
                    step: next_sigma - sigma,
                    guidance: drawing.guidance,
                    rescale: drawing.rescale.into(),
                    gain,
                });
                guided_row += (rows * cols) as i32;
            }
            next_row += branch_rows * own.len() as i32;
            flops.push(own.iter().map(|branch| self.network.flops(branch)).sum());
            branches.extend(own);
        }
        let (mut bands, mut all_jobs) = (Vec::new(), Vec::new());
        for ((block, side, is_reference), mut jobs) in jobs_by_band {
            let most_blocks =
                jobs.iter().map(|job| job.spectrum.block_rows * job.spectrum.block_cols).max().unwrap_or(0);
            jobs.resize(capacity(jobs.len()), StepJob::default());
            bands.push(Band {
                block,
                side,
                is_reference,
                jobs: jobs.len(),
                most_blocks: capacity(most_blocks as usize),
            });
            all_jobs.extend(jobs);
        }
        let layout = self.network.layout(&branches)?;
        let shape = Shape {
            network: layout.shape,
            bands,
            arena_addresses: [self.workspaces.address(), self.texts.tensor().address()],
        };
        let pass = self
            .passes
            .get(&shape, |graph| record(graph, &shape, &self.network, &self.workspaces, self.texts.tensor()))?;
        pass.run(&[cast_slice(&layout.rows), cast_slice(&layout.sequences), cast_slice(&all_jobs)])?;
        Ok(flops)
    }
}

fn record(graph: &mut Graph, shape: &Shape, network: &Mmdit, workspaces: &Workspaces, text: &Tensor) -> Result<()> {
    let [rows, sequences, all_jobs] = graph.tables([
        (shape.network.image_rows + shape.network.text_rows, columns::<mmdit::TokenEntry>()),
        (shape.network.sequences, columns::<JointSequence>()),
        (shape.bands.iter().map(|band| band.jobs).sum(), columns::<StepJob>()),
    ])?;
    let bands = shape.bands.iter().scan(0, |end, band| {
        *end += band.jobs;
        Some((workspaces.spectra(band.block, band.side, band.most_blocks), all_jobs.slice_rows(*end - band.jobs..*end)))
    });
    let tokens = graph.activations("tokens", shape.network.image_rows, network.config.in_channels)?;
    graph.label("sampler", None);
    for (spectra, jobs) in bands.clone() {
        graph.push(Op::BandToTokens(BandToTokens { spectra, jobs, tokens: tokens.clone() }));
    }
    let velocity =
        network.record(graph, &shape.network, &Inputs { tokens: &tokens, text, rows: &rows, sequences: &sequences })?;
    graph.label("sampler", None);
    for ((spectra, jobs), _) in bands.zip(&shape.bands).filter(|(_, band)| !band.is_reference) {
        graph.push(Op::EulerStep(EulerStep { spectra, jobs, velocity: velocity.clone() }));
    }
    Ok(())
}
