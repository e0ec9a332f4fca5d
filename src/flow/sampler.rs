//! One guided Euler step for a ragged batch: corners to tokens, the MMDiT, tokens back into the corners.

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

use anyhow::Result;
use bytemuck::cast_slice;

use super::step_cache::{Buffers, Kept};
use super::workspace::Workspaces;
use super::{MAX_STEPS, Step, StepCache, Workspace};
use crate::backend::ops::{BandToTokens, EulerStep, JointSequence, Op, Span, StepJob};
use crate::backend::{Device, Tensor};
use crate::models::arena::{Arena, Lease};
use crate::models::graph::{Graph, Passes, capacity, columns};
use crate::models::mmdit::{self, Branch, Hidden, Layout, Mmdit};
use crate::weights::Checkpoint;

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
    /// With one, the drawing takes its steps in passes of its own.
    pub step_cache: Option<&'a StepCache>,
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

/// The jobs that share a block and a side, and so a launch of a spectral kernel.
#[derive(Clone, Hash, PartialEq, Eq)]
struct Band {
    /// Whether it is for the Euler step, and not for making tokens.
    is_stepped: bool,
    block: usize,
    side: usize,
    jobs: usize,
    most_blocks: usize,
}

/// The part of a step that a pass runs.
#[derive(Clone, Hash, PartialEq, Eq)]
struct Stage {
    embeds: bool,
    layers: Range<usize>,
    steps: bool,
}

#[derive(Clone, Hash, PartialEq, Eq)]
struct Shape {
    network: mmdit::Shape,
    bands: Vec<Band>,
    stage: Stage,
    /// Of the workspaces, the texts, and the hidden states if those outlive the pass.
    addresses: [u64; 3],
}

/// The tables of a step.
struct Plan {
    branches: Vec<Branch>,
    layout: Layout,
    bands: Vec<Band>,
    jobs: Vec<StepJob>,
}

pub struct Sampler {
    device: Device,
    pub workspaces: Workspaces,
    /// The most image rows in a pass, unless one drawing has more.
    pub pass_rows: usize,
    network: Mmdit,
    texts: Arena,
    passes: Passes<Shape, ()>,
    /// There are none until a drawing has a step cache.
    cache_buffers: Option<Buffers>,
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
            cache_buffers: None,
        })
    }

    /// Copies the text encoder's output for one condition to where steps can use it.
    pub fn keep_text(&mut self, hidden: &Tensor) -> Result<Lease> {
        self.texts.keep(hidden)
    }

    /// See [`Mmdit::swap_weights`]. No drawing may be under way.
    pub fn swap_weights(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        self.passes.release();
        self.network.swap_weights(&self.device, checkpoint)
    }

    /// Frees the activations, and the room that no drawing holds.
    pub fn release_buffers(&mut self) {
        self.passes.release();
        self.workspaces.release_buffers();
        self.texts.shrink();
        self.cache_buffers.iter_mut().for_each(|buffers| buffers.residuals.shrink());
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
        if let Some(cache) = drawings[0].step_cache {
            let width = self.network.config.width();
            let mut buffers = self.cache_buffers.take().map_or_else(|| Buffers::new(&self.device, width), Ok)?;
            let flops = self.cached_step(&drawings[0], cache, &mut buffers);
            self.cache_buffers = Some(buffers);
            return Ok(vec![flops?]);
        }
        let plain = drawings.iter().take(self.sharing(drawings)).take_while(|drawing| drawing.step_cache.is_none());
        let (drawings, layers) = (&drawings[..plain.count()], self.network.config.num_layers);
        let plan = self.plan(drawings, true)?;
        self.pass(&plan, Stage { embeds: true, layers: 0..layers, steps: true }, None)?;
        let mut flops = plan.branches.iter().map(|branch| self.network.flops(branch, layers, true));
        Ok(drawings
            .iter()
            .map(|drawing| flops.by_ref().take(1 + usize::from(drawing.null_text.is_some())).sum())
            .collect())
    }

    /// The cache changes only once the step is queued whole, so that one which fails can be tried again.
    fn cached_step(&mut self, drawing: &Drawing, cache: &StepCache, buffers: &mut Buffers) -> Result<f64> {
        let (plan, side) = (self.plan(std::slice::from_ref(drawing), false)?, drawing.steps[0].side);
        let (all_layers, only) =
            (self.network.config.num_layers, |layers| Stage { embeds: false, layers, steps: false });
        buffers.reserve(plan.layout.shape.rows())?;
        let [both, single] = buffers.hidden.clone();
        let rows = |x: &Tensor, span: Span| x.slice_rows(span.start as usize..(span.start + span.len) as usize);
        let sequences = &plan.layout.sequences[..plan.branches.len()];

        self.pass(&plan, Stage { embeds: true, ..only(0..0) }, Some(&both))?;
        let inputs = sequences.iter().map(|&[image, _]| buffers.residuals.keep(&rows(&both, image)));
        let inputs: Vec<_> = inputs.collect::<Result<_>>()?;
        self.pass(&plan, only(0..1), Some(&both))?;

        let (mut all_kept, mut flops) = (Vec::new(), 0.0);
        for (index, (branch, spans, first)) in itertools::izip!(&plan.branches, sequences, inputs).enumerate() {
            let (x, residual) = (rows(&both, spans[0]), buffers.residuals.rows_of(&first));
            let (norm, alone) = (buffers.distance(&x, &residual, &residual)?, single.slice_rows(0..x.rows()));
            if let Some(kept) = cache.usable(index, side)
                && buffers.distance(&residual, &buffers.residuals.rows_of(&kept.first), &alone)?
                    < cache.threshold * kept.norm
            {
                buffers.subtract(&x, &buffers.residuals.rows_of(&kept.others), &x)?;
                all_kept.push(Kept { skips: kept.skips + 1, ..kept });
                flops += self.network.flops(branch, 1, false);
                continue;
            }
            let layout = self.network.layout(std::slice::from_ref(branch), false)?;
            for (&from, to) in spans.iter().zip(layout.sequences[0]) {
                self.device.copy(&rows(&both, from), &rows(&single, to))?;
            }
            let own = Plan { branches: Vec::new(), layout, bands: Vec::new(), jobs: Vec::new() };
            self.pass(&own, only(1..all_layers), Some(&single))?;
            let others = buffers.residuals.lease(x.rows())?;
            buffers.subtract(&x, &alone, &buffers.residuals.rows_of(&others))?;
            self.device.copy(&alone, &x)?;
            all_kept.push(Kept { first: Rc::new(first), norm, others: Rc::new(others), skips: 0 });
            flops += self.network.flops(branch, all_layers, false);
        }
        self.pass(&plan, Stage { steps: true, ..only(0..0) }, Some(&both))?;
        cache.commit(side, all_kept);
        Ok(flops)
    }

    fn plan(&self, drawings: &[Drawing], drops_references: bool) -> Result<Plan> {
        let (mut branches, mut token_row, mut output_row) = (Vec::new(), 0, 0);
        let mut jobs_by_band: BTreeMap<_, Vec<StepJob>> = BTreeMap::new();
        for drawing in drawings {
            let (Step { sigma, next_sigma, gain, side }, pictures) = (drawing.steps[0], drawing.pictures());
            let grids: Vec<_> = pictures.iter().map(|(picture, side)| picture.grid(*side)).collect();
            let texts = [drawing.text].into_iter().chain(drawing.null_text);
            let own: Vec<_> = texts.map(|text| Branch { grids: grids.clone(), text: text.rows(), sigma }).collect();
            let job = |picture: &Workspace, guided_row: usize, branch_rows: usize| StepJob {
                spectrum: picture.spectrum(),
                guided_row: guided_row as i32,
                null_row: drawing.null_text.map_or(-1, |_| (guided_row + branch_rows) as i32),
                step: next_sigma - sigma,
                guidance: drawing.guidance,
                rescale: drawing.rescale.into(),
                gain,
            };
            let (tokens, mut row) = (own[0].image_tokens(), token_row);
            for ((picture, side), [rows, cols]) in pictures.into_iter().zip(&grids) {
                jobs_by_band.entry((false, picture.block, side)).or_default().push(job(picture, row, tokens));
                row += rows * cols;
            }
            let outputs = if drops_references { own[0].drawn_tokens() } else { tokens };
            let stepped = jobs_by_band.entry((true, drawing.workspace.block, side)).or_default();
            stepped.push(job(drawing.workspace, output_row, outputs));
            (token_row, output_row) = (token_row + tokens * own.len(), output_row + outputs * own.len());
            branches.extend(own);
        }
        let (mut bands, mut all_jobs) = (Vec::new(), Vec::new());
        for ((is_stepped, block, side), mut jobs) in jobs_by_band {
            let most_blocks =
                jobs.iter().map(|job| job.spectrum.block_rows * job.spectrum.block_cols).max().unwrap_or(0);
            jobs.resize(capacity(jobs.len()), StepJob::default());
            bands.push(Band { is_stepped, block, side, jobs: jobs.len(), most_blocks: capacity(most_blocks as usize) });
            all_jobs.extend(jobs);
        }
        Ok(Plan { layout: self.network.layout(&branches, drops_references)?, branches, bands, jobs: all_jobs })
    }

    /// Without `x` the hidden states last only for this pass.
    fn pass(&mut self, Plan { layout, bands, jobs, .. }: &Plan, stage: Stage, x: Option<&Tensor>) -> Result<()> {
        let (network, workspaces, text) = (&self.network, &self.workspaces, self.texts.tensor());
        let addresses = [workspaces.address(), text.address(), x.map_or(0, Tensor::address)];
        let shape = Shape { network: layout.shape.clone(), bands: bands.clone(), stage, addresses };
        let pass = self.passes.get(&shape, |graph| record(graph, &shape, network, workspaces, text, x))?;
        pass.run(&[cast_slice(&layout.rows), cast_slice(&layout.sequences), cast_slice(jobs)])
    }
}

fn record(
    graph: &mut Graph,
    Shape { network: shape, bands, stage, .. }: &Shape,
    network: &Mmdit,
    workspaces: &Workspaces,
    text: &Tensor,
    x: Option<&Tensor>,
) -> Result<()> {
    let [rows, sequences, all_jobs] = graph.tables([
        (shape.rows() + shape.drawn_rows, columns::<mmdit::TokenEntry>()),
        (shape.sequences, columns::<JointSequence>()),
        (bands.iter().map(|band| band.jobs).sum(), columns::<StepJob>()),
    ])?;
    let bands = |is_stepped: bool| {
        let ends = bands.iter().scan(0, |end, band| Some((band, std::mem::replace(end, *end + band.jobs))));
        ends.filter(move |(band, _)| band.is_stepped == is_stepped).map(|(band, start)| {
            (workspaces.spectra(band.block, band.side, band.most_blocks), all_jobs.slice_rows(start..start + band.jobs))
        })
    };
    let x = match x {
        Some(x) => x.slice_rows(0..shape.rows()),
        None => graph.activations("x", shape.rows(), network.config.width())?,
    };
    let mut hidden = Hidden { x, rows, sequences };
    if stage.embeds {
        let tokens = graph.activations("tokens", shape.image_rows, network.config.in_channels)?;
        for (spectra, jobs) in bands(false) {
            graph.push(Op::BandToTokens(BandToTokens { spectra, jobs, tokens: tokens.clone() }));
        }
        network.embed(graph, shape, [&tokens, text], &hidden)?;
    }
    if !stage.layers.is_empty() {
        network.blocks(graph, shape, stage.layers.clone(), &mut hidden)?;
    }
    if stage.steps {
        let velocity = network.head(graph, shape, &hidden)?;
        for (spectra, jobs) in bands(true) {
            graph.push(Op::EulerStep(EulerStep { spectra, jobs, velocity: velocity.clone() }));
        }
    }
    Ok(())
}
