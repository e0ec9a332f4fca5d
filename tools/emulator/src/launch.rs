//! One launch: what the driver would refuse, and its clusters in a seeded random order.

use std::cell::RefCell;
use std::io::Write;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;

use crate::cluster::{Block, Cluster};
use crate::global::GlobalMemory;
use crate::kernel::Kernel;
use crate::registers::{LANES, Row};
use crate::settings::SETTINGS;
use crate::shared::RESERVED_BYTES;
use crate::warp::Warp;

/// A kernel must ask for more dynamic shared memory than this.
pub const DEFAULT_SHARED_BYTES: usize = 48 << 10;

pub struct Function {
    pub kernel: &'static Kernel,
    pub max_dynamic_shared: AtomicUsize,
    pub is_logged: AtomicBool,
}

#[derive(Clone)]
pub struct Launch {
    pub function: &'static Function,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub cluster: [u32; 3],
    pub shared_bytes: usize,
    /// Whether it may start before the previous kernel has ended.
    pub pdl: bool,
    pub parameters: Vec<u8>,
}

/// The launches of one stream so far.
#[derive(Default)]
pub struct History {
    launches: u32,
    /// The earliest launch that may still be running when the next one starts with PDL.
    oldest_running: Option<u32>,
    /// Warp instructions, which stand in for time.
    pub instructions: u64,
}

impl History {
    /// Whatever is not a kernel waits for all that came before it.
    pub fn drain(&mut self) {
        self.oldest_running = None;
    }
}

thread_local! {
    /// Their registers are used again by later launches.
    static WARPS: RefCell<Vec<Warp>> = RefCell::default();
}

impl Launch {
    pub fn check(&self) -> Result<()> {
        let Self { function, grid, block, cluster, shared_bytes, .. } = self;
        let most_threads = function.kernel.entry.max_threads.unwrap_or(1024);
        ensure!((1..=most_threads).contains(&block[0]), "{} threads, and it is built for {most_threads}", block[0]);
        ensure!(block[0].is_multiple_of(32) && block[1..] == [1, 1], "the block {block:?} is not implemented");
        let fits = !grid.contains(&0) && grid[0] < 1 << 31 && grid[1].max(grid[2]) < 1 << 16;
        ensure!(fits, "the grid {grid:?} is out of range");
        let allowed = function.max_dynamic_shared.load(Relaxed);
        ensure!(*shared_bytes <= allowed, "{shared_bytes} bytes of shared memory, and it has asked for {allowed}");
        ensure!(cluster[1..] == [1, 1] && (1..=8).contains(&cluster[0]), "the cluster {cluster:?} is out of range");
        ensure!(grid[0].is_multiple_of(cluster[0]), "the grid {grid:?} is not made of clusters of {}", cluster[0]);
        ensure!(SETTINGS.card.architecture >= 90 || cluster[0] == 1 && !self.pdl, "clusters and PDL need sm_90");
        Ok(())
    }

    fn log(&self) -> Result<()> {
        if let Some(path) = SETTINGS.launch_log.as_ref().filter(|_| !self.function.is_logged.swap(true, Relaxed)) {
            let mut log = std::fs::File::options().create(true).append(true).open(path)?;
            log.write_all(format!("{}\n", self.function.kernel.name).as_bytes())?;
        }
        Ok(())
    }

    /// Readies the blocks and warps of the cluster whose first block is at `corner`.
    fn start(&self, cluster: &mut Cluster, warps: &mut [Warp], [x, y, z]: [u32; 3]) {
        let (layout, warps_per_block) = (&cluster.kernel.layout, self.block[0] as usize / LANES);
        let dynamic = layout.dynamic_start..layout.dynamic_start + self.shared_bytes;
        for block in &mut cluster.blocks {
            block.shared.reset([RESERVED_BYTES..layout.static_end, dynamic.clone()]);
            (block.barriers, block.live_warps, block.has_triggered) = (Default::default(), warps_per_block, false);
        }
        for (number, warp) in warps.iter_mut().enumerate() {
            let (rank, index) = (number / warps_per_block, number % warps_per_block);
            warp.start(cluster.kernel, rank, index);
            // These are in the order of `Slot::SPECIAL`.
            let thread = Row(std::array::from_fn(|lane| (LANES * index + lane) as u32));
            let uniform = [self.block[0], x + rank as u32, y, z, self.grid[0], self.grid[1], self.grid[2], 0, 0];
            let special = [thread].into_iter().chain(uniform.map(|value| Row([value; LANES])));
            warp.registers.rows[1..].iter_mut().zip(special).for_each(|(row, value)| *row = value);
        }
    }

    pub fn run(&self, history: &mut History) -> Result<()> {
        if SETTINGS.skips_kernels {
            history.instructions += 1;
            return Ok(());
        }
        self.log()?;
        history.launches += 1;
        let (number, size) = (history.launches, self.cluster[0]);
        let oldest_running = history.oldest_running.filter(|_| self.pdl).unwrap_or(number);
        let mut cluster = Cluster {
            kernel: self.function.kernel,
            parameters: &self.parameters,
            global: GlobalMemory::new(number, oldest_running),
            blocks: (0..size).map(|_| Block::default()).collect(),
            loads: Vec::new(),
            dependence: Default::default(),
            instructions: 0,
        };
        let [across, down, deep] = self.grid.map(u64::from);
        let mut firsts: Vec<_> = (0..across * down * deep).step_by(size as usize).collect();
        let mut random = Rng::with_seed(SETTINGS.seed << 32 | u64::from(number));
        random.shuffle(&mut firsts);
        WARPS.with_borrow_mut(|pool| {
            let count = (size * self.block[0]) as usize / LANES;
            pool.resize_with(pool.len().max(count), Warp::default);
            firsts.into_iter().try_for_each(|first| {
                let corner = [first % across, first / across % down, first / across / down].map(|at| at as u32);
                self.start(&mut cluster, &mut pool[..count], corner);
                cluster.run(&mut pool[..count], &mut random).with_context(|| format!("the cluster at block {corner:?}"))
            })
        })?;
        let is_ordered = cluster.dependence.has_waited || oldest_running == number;
        ensure!(is_ordered, "no block runs griddepcontrol.wait, so later kernels may overtake the previous one");
        history.oldest_running = Some(if cluster.dependence.holds_back_next { number } else { oldest_running });
        history.instructions += cluster.instructions;
        Ok(())
    }
}
