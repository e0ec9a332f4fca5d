use crate::backend::ops::{
    BandToTokens, BlockDct, Direction, EulerStep, Op, PictureJob, Span, Spectra, Spectrum, StepJob,
};
use crate::backend::{DType, Tensor};
use anyhow::Result;

use super::Case;
use super::stage::{Normal, POISON, Stage};

/// Gaps between workspaces and between pictures keep 16-byte alignment wherever their own sizes do.
const GAP_UNIT: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SpectralOp {
    Dct(Direction),
    BandToTokens,
    EulerStep,
}

#[derive(Clone, Copy, Debug)]
pub struct Workspace {
    /// Down and across.
    pub blocks: [usize; 2],
    /// The pixels by which the picture falls short of whole blocks.
    pub padding: [usize; 2],
    pub null_branch: bool,
    pub rescale: bool,
}

impl Workspace {
    pub fn block_count(&self) -> usize {
        self.blocks[0] * self.blocks[1]
    }
}

#[derive(Clone, Debug)]
pub struct SpectralCase {
    pub op: SpectralOp,
    pub block: usize,
    pub side: usize,
    pub channels: usize,
    pub workspaces: Vec<Workspace>,
}

impl SpectralCase {
    /// Only the active coefficients are numbers, and only if the op reads them.
    fn spectra(&self, stage: &mut Stage) -> Result<(Spectra, Vec<Spectrum>)> {
        let Self { block, side, channels, .. } = *self;
        let sizes: Vec<_> =
            self.workspaces.iter().map(|space| block * block * space.block_count() * channels).collect();
        let (spans, len) = stage.scatter(&sizes, GAP_UNIT);
        let (coefficients, inactive) = match self.op {
            SpectralOp::Dct(Direction::Forward) => (stage.output("coefficients", DType::F32, [len, 1], false)?, POISON),
            SpectralOp::EulerStep => (stage.output("coefficients", DType::F32, [len, 1], true)?, POISON),
            _ => (stage.input(DType::F32, [len, 1], Normal::UNIT)?, f32::NAN),
        };
        let active = spans.iter().flat_map(|span| {
            let plane = span.len / (block * block) as i32;
            (0..side).map(move |u| Span { start: span.start + (u * block) as i32 * plane, len: side as i32 * plane })
        });
        stage.spoil(&coefficients, inactive, active)?;
        let spectrum = |(space, span): (&Workspace, &Span)| Spectrum {
            offset: span.start,
            block_rows: space.blocks[0] as i32,
            block_cols: space.blocks[1] as i32,
        };
        let most_blocks = self.workspaces.iter().map(Workspace::block_count).fold(1, usize::max) + 5 * stage.gap();
        let spectra = Spectra { coefficients, channels, block, side, most_blocks };
        Ok((spectra, self.workspaces.iter().zip(&spans).map(spectrum).collect()))
    }

    fn block_dct(&self, stage: &mut Stage, direction: Direction) -> Result<Op> {
        let (spectra, places) = self.spectra(stage)?;
        let sides = |space: &Workspace| [0, 1].map(|axis| space.blocks[axis] * self.block - space.padding[axis]);
        let sizes: Vec<_> =
            self.workspaces.iter().map(sides).map(|[height, width]| height * width * self.channels).collect();
        let (spans, len) = stage.scatter(&sizes, GAP_UNIT);
        let job = |index: usize| {
            let [height, width] = sides(&self.workspaces[index]).map(|side| side as i32);
            PictureJob { spectrum: places[index], offset: spans[index].start, height, width }
        };
        let jobs = stage.device.table(&(0..places.len()).map(job).collect::<Vec<_>>())?;
        let pictures = match direction {
            Direction::Forward => sparse_input(stage, [len, 1], spans)?,
            Direction::Inverse => stage.output("pictures", DType::F32, [len, 1], false)?,
        };
        Ok(Op::BlockDct(BlockDct { direction, spectra, pictures, jobs }))
    }

    fn step(&self, stage: &mut Stage) -> Result<Op> {
        let (spectra, places) = self.spectra(stage)?;
        let branches = |space: &Workspace| {
            let tokens = space.block_count() * self.side * self.side / 4;
            [tokens, if space.null_branch { tokens } else { 0 }]
        };
        let (spans, rows) = stage.scatter(&self.workspaces.iter().flat_map(branches).collect::<Vec<_>>(), 1);
        let job = |(index, space): (usize, &Workspace)| StepJob {
            spectrum: places[index],
            guided_row: spans[2 * index].start,
            null_row: if space.null_branch { spans[2 * index + 1].start } else { -1 },
            step: -0.125 * (1 + index % 3) as f32,
            guidance: 4.0 - 0.5 * (index % 4) as f32,
            rescale: space.rescale.into(),
            gain: 1.0 - 0.25 * (index % 2) as f32,
        };
        let jobs = stage.device.table(&self.workspaces.iter().enumerate().map(job).collect::<Vec<_>>())?;
        let shape = [rows, 4 * self.channels];
        if self.op == SpectralOp::EulerStep {
            return Ok(Op::EulerStep(EulerStep { spectra, jobs, velocity: sparse_input(stage, shape, spans)? }));
        }
        let tokens = stage.output("tokens", stage.activations(), shape, false)?;
        Ok(Op::BandToTokens(BandToTokens { spectra, jobs, tokens }))
    }
}

fn sparse_input(stage: &mut Stage, shape: [usize; 2], used: Vec<Span>) -> Result<Tensor> {
    let input = stage.input(DType::F32, shape, Normal::UNIT)?;
    stage.spoil(&input, f32::NAN, used)?;
    Ok(input)
}

impl Case for SpectralCase {
    fn build(&self, stage: &mut Stage) -> Result<Op> {
        match self.op {
            SpectralOp::Dct(direction) => self.block_dct(stage, direction),
            SpectralOp::BandToTokens | SpectralOp::EulerStep => self.step(stage),
        }
    }
}
