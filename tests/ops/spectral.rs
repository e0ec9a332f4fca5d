use specflow::backend::ops::{BLOCK_SIDES, Direction};

use specflow::backend::cases::spectral::{SpectralCase, SpectralOp, Workspace};

on_every_device!(cases: forward_dct, inverse_dct, band_to_tokens, euler_step);

fn workspaces(block: usize, side: usize) -> Vec<Workspace> {
    // The small picture's sides must be even.
    let whole = |blocks: usize| if side.is_multiple_of(2) { blocks } else { blocks.next_multiple_of(2) };
    let workspace = |blocks: [usize; 2], padding, null_branch, rescale| Workspace {
        blocks: blocks.map(whole),
        padding,
        null_branch,
        rescale,
    };
    vec![
        workspace([3, 5], [1, block - 1], true, true),
        workspace([1, 1], [0, 0], true, false),
        workspace([0, 0], [0, 0], true, false),
        workspace([2, 3], [block + 1, 0], false, true),
        workspace([2, 1], [0, 1], false, false),
        workspace([32 / block + 1, 72 / block], [0, 0], true, false),
    ]
}

fn every_band(op: SpectralOp) -> Vec<SpectralCase> {
    let bands = BLOCK_SIDES.into_iter().flat_map(|block| (1..=block).map(move |side| (block, side)));
    let cases = |(block, side)| {
        [3, 16].map(|channels| SpectralCase { op, block, side, channels, workspaces: workspaces(block, side) })
    };
    bands.flat_map(cases).collect()
}

fn forward_dct() -> Vec<SpectralCase> {
    every_band(SpectralOp::Dct(Direction::Forward))
}

fn inverse_dct() -> Vec<SpectralCase> {
    every_band(SpectralOp::Dct(Direction::Inverse))
}

fn band_to_tokens() -> Vec<SpectralCase> {
    every_band(SpectralOp::BandToTokens)
}

fn euler_step() -> Vec<SpectralCase> {
    every_band(SpectralOp::EulerStep)
}
