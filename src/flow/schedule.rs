//! Which band each step of a hop works in.

use std::f64::consts::FRAC_PI_2;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

pub const MAX_STEPS: usize = 1000;
/// The dense schedule keeps every coefficient, so any block gives the same picture. This one needs no padding.
const DENSE_BLOCK: usize = 2;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Schedule {
    /// Stays long in the lowest band
    #[default]
    Cosine,
    /// Opens the bands at an even pace
    Linear,
    /// Never leaves the lowest band
    Fixed,
    /// Every coefficient at every step
    Dense,
}

/// The highest band that a hop may open.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Detail {
    Low,
    Mid,
    #[default]
    High,
}

/// One Euler step.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Step {
    /// Of the active corner.
    pub side: usize,
    pub sigma: f32,
    pub next_sigma: f32,
    /// Multiplies the corner after the step.
    pub gain: f32,
}

/// The noise that a band's new coefficients start with.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct NoiseBand {
    pub side: usize,
    pub deviation: f32,
}

/// A valid choice of block, bands and schedule.
#[derive(Clone, Debug)]
pub struct Spectral {
    block: usize,
    bands: Vec<usize>,
    schedule: Schedule,
}

impl Spectral {
    pub fn default_bands(block: usize) -> Vec<usize> {
        vec![block / 4, block / 2, block]
    }

    pub fn new(block: usize, bands: &[usize], schedule: Schedule) -> Result<Self> {
        ensure!(matches!(block, 4 | 8 | 16), "the block is {block}, but must be 4, 8 or 16");
        let rising = !bands.is_empty() && bands.is_sorted_by(|low, high| low < high);
        ensure!(
            rising && bands[0] >= 1 && bands[bands.len() - 1] <= block,
            "the bands {bands:?} must rise within 1 to {block}"
        );
        Ok(match schedule {
            Schedule::Dense => Self { block: DENSE_BLOCK, bands: vec![DENSE_BLOCK], schedule },
            _ => Self { block, bands: bands.to_vec(), schedule },
        })
    }

    pub fn block(&self) -> usize {
        self.block
    }

    /// The blocks along a side of this many pixels, so that every band's picture is whole tokens.
    pub fn blocks(&self, pixels: usize) -> usize {
        let any_odd = self.bands.iter().any(|side| side % 2 == 1);
        pixels.div_ceil(self.block).next_multiple_of(if any_odd { 2 } else { 1 })
    }

    /// A step from each of `sigmas` to the next.
    pub fn steps(&self, sigmas: &[f64], detail: Detail) -> Vec<Step> {
        let count = sigmas.len() - 1;
        let top = self.bands.len() - 1;
        let highest = match detail {
            Detail::Low => 0,
            Detail::Mid => top / 2,
            Detail::High => top,
        };
        let step = |index: usize| {
            let progress = if count == 1 { 1.0 } else { index as f64 / (count - 1) as f64 };
            let opened = match self.schedule {
                Schedule::Cosine => 1.0 - (FRAC_PI_2 * progress).cos(),
                Schedule::Linear => progress,
                Schedule::Fixed => 0.0,
                Schedule::Dense => 1.0,
            };
            // The nudge keeps a product that is whole on paper, such as 3 * (1 / 3), from rounding down.
            let band = (self.bands.len() as f64 * opened + 1e-9) as usize;
            Step {
                side: self.bands[band.min(highest)],
                sigma: sigmas[index] as f32,
                next_sigma: sigmas[index + 1] as f32,
                gain: 1.0,
            }
        };
        (0..count).map(step).collect()
    }

    /// Adapts `steps` to a start from noise, and returns that noise from the lowest band up.
    ///
    /// The first small picture is unit noise. When its side grows by r at noise level s, its coefficients grow by r,
    /// signal and noise alike. New ones get noise of deviation r s to match, and dividing everything by
    /// 1 + (r - 1) s makes it a plain mix of signal and noise again, at a higher level. A band waits untouched until
    /// it opens, so its noise can be put in place at the start.
    pub fn start_from_noise(&self, steps: &mut [Step]) -> Vec<NoiseBand> {
        let band =
            |side: usize, deviation: f32| NoiseBand { side, deviation: deviation * self.block as f32 / side as f32 };
        let mut bands = vec![band(steps[0].side, 1.0)];
        for index in 1..steps.len() {
            let ([.., before], later) = steps.split_at_mut(index) else { continue };
            if later[0].side > before.side {
                let (growth, level) = (later[0].side as f32 / before.side as f32, later[0].sigma);
                before.gain = 1.0 / (1.0 + (growth - 1.0) * level);
                let rise = growth * before.gain;
                bands.push(band(later[0].side, level * rise));
                later
                    .iter_mut()
                    .for_each(|step| (step.sigma, step.next_sigma) = (step.sigma * rise, step.next_sigma * rise));
            }
        }
        bands
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::flow::shifted_sigmas;

    fn sides(schedule: Schedule, count: usize, detail: Detail) -> Vec<usize> {
        Spectral::new(8, &[2, 4, 8], schedule)
            .unwrap()
            .steps(&shifted_sigmas(count, 1.0), detail)
            .iter()
            .map(|step| step.side)
            .collect()
    }

    #[test]
    fn schedules_open_their_bands() {
        assert_eq!(sides(Schedule::Cosine, 5, Detail::High), [2, 2, 2, 4, 8]);
        assert_eq!(sides(Schedule::Linear, 5, Detail::High), [2, 2, 4, 8, 8]);
        assert_eq!(sides(Schedule::Linear, 4, Detail::High), [2, 4, 8, 8]);
        assert_eq!(sides(Schedule::Fixed, 5, Detail::High), [2; 5]);
        assert_eq!(sides(Schedule::Cosine, 1, Detail::High), [8]);
    }

    #[test]
    fn detail_caps_a_progressive_schedule_only() {
        assert_eq!(sides(Schedule::Linear, 5, Detail::Mid), [2, 2, 4, 4, 4]);
        assert_eq!(sides(Schedule::Linear, 5, Detail::Low), [2; 5]);
        assert_eq!(sides(Schedule::Dense, 5, Detail::Low), [DENSE_BLOCK; 5]);
    }

    /// Gaussian data has a known velocity, which is linear, so a coefficient's variance can be followed exactly.
    #[test]
    fn a_start_from_noise_keeps_the_variance_of_gaussian_data() {
        let kept = |schedule, side: usize, variance: f32| {
            let spectral = Spectral::new(8, &[2, 4, 8], schedule).unwrap();
            let mut steps = spectral.steps(&shifted_sigmas(400, 1.0), Detail::High);
            let bands = spectral.start_from_noise(&mut steps);
            let mut deviation = bands.iter().find(|band| band.side >= side).unwrap().deviation;
            for &Step { side, sigma, next_sigma, gain } in steps.iter().filter(|step| step.side >= side) {
                let in_picture = variance * (side as f32 / spectral.block() as f32).powi(2);
                let velocity =
                    (sigma - (1.0 - sigma) * in_picture) / ((1.0 - sigma).powi(2) * in_picture + sigma * sigma);
                deviation *= gain * (1.0 + (next_sigma - sigma) * velocity);
            }
            deviation * deviation / variance
        };
        // A falling spectrum, as pictures have: a band opens without the signal that it would have had by then.
        for (side, variance) in [(2, 16.0), (4, 0.5), (8, 0.1)] {
            let share = kept(Schedule::Linear, side, variance);
            assert!((0.88..=1.0).contains(&share), "side {side} keeps {share}");
        }
        assert!((0.99..=1.0).contains(&kept(Schedule::Dense, 2, 1.0)));
    }

    #[test]
    fn padding_makes_every_band_whole_tokens() {
        assert_eq!(Spectral::new(8, &[2, 4, 8], Schedule::Cosine).unwrap().blocks(33), 5);
        assert_eq!(Spectral::new(4, &[1, 2, 4], Schedule::Cosine).unwrap().blocks(33), 10);
        let dense = Spectral::new(8, &[2, 4, 8], Schedule::Dense).unwrap();
        assert_eq!(dense.blocks(34) * dense.block(), 34);
    }
}
