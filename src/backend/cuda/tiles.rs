//! Which kernel and tile a linear gets, unless it streams its weights. This is plain arithmetic, and needs no GPU.

use crate::backend::fp8::SCALE_BLOCK;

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
pub(super) struct Problem<'a> {
    /// Of each product.
    pub rows: &'a [usize],
    pub outputs: usize,
    pub inputs: usize,
    pub quantised_input: bool,
    pub quantised_output: bool,
}

impl Problem<'_> {
    pub fn tiles(&self, [rows, cols]: [usize; 2]) -> usize {
        self.rows.iter().map(|count| count.div_ceil(rows)).sum::<usize>() * self.outputs.div_ceil(cols)
    }

    /// `wgmma`: whether the card and the epilogue allow it.
    pub fn choose(&self, wgmma: bool, multiprocessors: usize) -> Choice {
        if self.quantised_input || wgmma && self.inputs.min(self.outputs) >= WGMMA_WIDTH {
            // All tiles of a wave take as long, so what counts is how evenly the last wave fills the card.
            let time = |tile: &WgmmaTile| {
                let waves = self.tiles([WGMMA_ROWS * tile.cluster, tile.cols]).div_ceil(multiprocessors / tile.cluster);
                (waves * tile.cols) as f64 / tile.efficiency
            };
            // A scale is found within one tile.
            let tiles = WGMMA_TILES.into_iter().filter(|tile| !self.quantised_output || tile.cols % SCALE_BLOCK == 0);
            return Choice::Wgmma(tiles.min_by(|a, b| time(a).total_cmp(&time(b))).unwrap_or(WGMMA_TILES[0]));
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
        Problem { rows, outputs, inputs, ..Problem::default() }.choose(wgmma, 132)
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
