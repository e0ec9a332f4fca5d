//! What `tools/emulate` was asked for, which reaches the library through the environment.

use std::env;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::PathBuf;
use std::sync::LazyLock;

use anyhow::{Context, Result, bail};
use regex_lite::Regex;

pub struct Card {
    pub name: &'static str,
    /// 90 for sm_90.
    pub architecture: u32,
    pub multiprocessors: i32,
    /// The most shared memory that one block may have.
    pub shared_bytes: usize,
    pub memory_bytes: usize,
}

const CARDS: [Card; 4] = [
    Card { name: "H100", architecture: 90, multiprocessors: 132, shared_bytes: 227 << 10, memory_bytes: 80 << 30 },
    Card { name: "A100", architecture: 80, multiprocessors: 108, shared_bytes: 163 << 10, memory_bytes: 80 << 30 },
    Card { name: "L40S", architecture: 89, multiprocessors: 142, shared_bytes: 99 << 10, memory_bytes: 45 << 30 },
    Card { name: "B200", architecture: 100, multiprocessors: 148, shared_bytes: 227 << 10, memory_bytes: 180 << 30 },
];

/// A deliberate fault: a replacement in the PTX of the kernels whose names match.
pub struct Patch {
    pub kernels: Regex,
    pub pattern: Regex,
    pub replacement: String,
}

pub struct Settings {
    pub card: &'static Card,
    /// As `cuDriverGetVersion` gives it: 12020 for CUDA 12.2.
    pub driver: i32,
    pub seed: u64,
    pub patches: Vec<Patch>,
    /// Ends the card's name, so that verdicts on patched kernels are cached apart from all others.
    pub patch_label: String,
    /// Gets a line with the name of each kernel that is launched.
    pub launch_log: Option<PathBuf>,
    /// Launches and copies within the device are checked and not run, so a model of any size takes no time or memory.
    pub skips_kernels: bool,
}

pub static SETTINGS: LazyLock<Settings> = LazyLock::new(|| {
    Settings::read().unwrap_or_else(|error| {
        eprintln!("emulator: {error:#}");
        std::process::exit(2)
    })
});

impl Settings {
    fn read() -> Result<Self> {
        let variable = |name: &str, default: &str| env::var(format!("CUDA_EMULATOR_{name}")).unwrap_or(default.into());
        let (card, driver) = (variable("CARD", "h100"), variable("DRIVER", "13.0"));
        let (major, minor) = driver.split_once('.').context("a driver is a CUDA version, such as 12.2")?;
        let patches = variable("PATCHES", "");
        let digest = BuildHasherDefault::<DefaultHasher>::new().hash_one(&patches);
        Ok(Self {
            card: CARDS
                .iter()
                .find(|known| known.name.eq_ignore_ascii_case(&card))
                .with_context(|| format!("the cards are h100, a100, l40s and b200, not {card}"))?,
            driver: 1000 * major.parse::<i32>()? + 10 * minor.parse::<i32>()?,
            seed: variable("SEED", "0").parse().context("the seed is no number")?,
            patches: patches.lines().map(Patch::parse).collect::<Result<_>>()?,
            patch_label: if patches.is_empty() { String::new() } else { format!(" with patches {digest:016x}") },
            launch_log: env::var_os("CUDA_EMULATOR_LAUNCH_LOG").map(Into::into),
            // The engine's self-check still runs them, or it would cache a failure for every kernel.
            skips_kernels: variable("KERNELS", "run") == "skip" && env::var_os("SPECFLOW_KERNEL_CHECK").is_none(),
        })
    }
}

impl Patch {
    fn parse(line: &str) -> Result<Self> {
        let [kernels, pattern, replacement] = line.splitn(3, '/').collect::<Vec<_>>()[..] else {
            bail!("a patch is KERNELS/PATTERN/REPLACEMENT, not {line}")
        };
        let kernels = Regex::new(&format!("^(?:{kernels})$"))?;
        Ok(Self { kernels, pattern: Regex::new(pattern)?, replacement: replacement.into() })
    }
}
