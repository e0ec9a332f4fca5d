//! Which kernel and tile a linear gets, unless it streams its weights. This is plain arithmetic, and needs no GPU.

use crate::backend::DType;
use crate::backend::fp8::SCALE_BLOCK;
use crate::backend::ops::Linear;

/// Below this many inputs or outputs, wgmma's set-up costs more than it saves.
const WGMMA_WIDTH: usize = 256;
const WGMMA_ROWS: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct WgmmaTile {
    pub cols: usize,
    pub cluster: usize,
    /// The share of the best tile's rate that it sustains on an H100, with all SMs busy.
    efficiency: f64,
}

const WGMMA_TILES: [WgmmaTile; 5] = [
    WgmmaTile { cols: 192, cluster: 2, efficiency: 1.0 },
    WgmmaTile { cols: 256, cluster: 2, efficiency: 0.98 },
    WgmmaTile { cols: 192, cluster: 1, efficiency: 0.95 },
    WgmmaTile { cols: 128, cluster: 1, efficiency: 0.82 },
    WgmmaTile { cols: 96, cluster: 2, efficiency: 0.85 },
];
/// Rows and columns, largest first.
const MMA_TILES: [[usize; 2]; 3] = [[128, 64], [64, 64], [32, 32]];

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Choice {
    Mma([usize; 2]),
    Wgmma(WgmmaTile),
}

#[derive(Default)]
pub(super) struct Problem {
    /// Of each product.
    pub rows: Vec<usize>,
    pub outputs: usize,
    pub inputs: usize,
    pub quantised_input: bool,
    pub quantised_output: bool,
}

impl From<&Linear> for Problem {
    fn from(op: &Linear) -> Self {
        let first = &op.products[0];
        Self {
            rows: op.products.iter().map(|product| product.output.rows()).collect(),
            outputs: first.weight.outputs,
            inputs: first.weight.inputs,
            quantised_input: first.input.dtype() == DType::E4m3,
            quantised_output: first.output.dtype() == DType::E4m3,
        }
    }
}

impl Problem {
    /// Each is the work of a whole cluster.
    pub fn wgmma_tiles(&self, tile: WgmmaTile) -> usize {
        self.tiles([WGMMA_ROWS * tile.cluster, tile.cols])
    }

    fn tiles(&self, [rows, cols]: [usize; 2]) -> usize {
        self.rows.iter().map(|count| count.div_ceil(rows)).sum::<usize>() * self.outputs.div_ceil(cols)
    }

    /// Among those with columns that are `allowed`.
    pub fn best_wgmma_tile(&self, multiprocessors: usize, allowed: impl Fn(usize) -> bool) -> WgmmaTile {
        // All tiles of a wave take as long, so what counts is how evenly the last wave fills the card.
        let time = |tile: &WgmmaTile| {
            let waves = self.wgmma_tiles(*tile).div_ceil(multiprocessors / tile.cluster);
            (waves * tile.cols) as f64 / tile.efficiency
        };
        let tiles = WGMMA_TILES.into_iter().filter(|tile| allowed(tile.cols));
        tiles.min_by(|a, b| time(a).total_cmp(&time(b))).unwrap_or(WGMMA_TILES[0])
    }

    /// `wgmma`: whether the card and the epilogue allow it.
    pub fn choose(&self, wgmma: bool, multiprocessors: usize) -> Choice {
        if self.quantised_input || wgmma && self.inputs.min(self.outputs) >= WGMMA_WIDTH {
            // A scale is found within one tile.
            return Choice::Wgmma(
                self.best_wgmma_tile(multiprocessors, |cols| !self.quantised_output || cols % SCALE_BLOCK == 0),
            );
        }
        // The largest tile has few blocks to an SM, which only a long product keeps busy.
        let mut tiles = MMA_TILES.into_iter().skip(usize::from(self.inputs < 1024));
        Choice::Mma(tiles.find(|&tile| self.tiles(tile) >= multiprocessors).unwrap_or(MMA_TILES[2]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn choose(rows: &[usize], outputs: usize, inputs: usize, wgmma: bool) -> Choice {
        Problem { rows: rows.to_vec(), outputs, inputs, ..Problem::default() }.choose(wgmma, 132)
    }

    #[test]
    fn shapes_get_the_kernel_that_suits_them() {
        assert_eq!(choose(&[512, 16], 128, 512, true), Choice::Mma([32, 32]));
        assert_eq!(choose(&[8192, 512], 12288, 3072, false), Choice::Mma([128, 64]));
        assert!(matches!(
            choose(&[8192, 512], 12288, 3072, true),
            Choice::Wgmma(WgmmaTile { cluster: 2, cols: 192.., .. })
        ));
        assert!(matches!(choose(&[512], 3072, 3072, true), Choice::Wgmma(WgmmaTile { cols: 96, .. })));
    }
}
