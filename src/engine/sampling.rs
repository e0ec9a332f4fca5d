//! Drawing a token, in the order that transformers applies its settings. The device has applied penalties and masks.

use anyhow::{Result, ensure};

use super::declare::declare_settings;

/// The longest list that the device makes, and the one that it makes when `top_k` does not say how many are needed.
const MAX_LISTED: usize = 1024;
const USUAL_LISTED: usize = 128;

declare_settings! {
    /// The defaults are those of transformers.
    #[derive(Copy)]
    pub struct Sampling {
        /// Zero is greedy.
        pub temperature: f32,
        /// The length of a reply for which none is asked.
        pub max_new_tokens: Option<usize>,
    }
    pub struct SamplingOverrides {}
    values {
        /// Draw from this many of the likeliest tokens; 0 is all
        top_k: usize = 50,
        /// Draw from the likeliest tokens that make up this share
        top_p: f32 = 1.0,
        /// Draw from the tokens that have at least this share of the likeliest one's probability
        min_p: f32 = 0.0,
        /// Above 1, makes the tokens of the prompt and of the reply less likely
        repetition_penalty: f32 = 1.0,
        /// Is subtracted from the logit of each token that the reply has; from -2 to 2
        presence_penalty: f32 = 0.0,
        /// Is subtracted from a token's logit once for each time that the reply has it; from -2 to 2
        frequency_penalty: f32 = 0.0,
    }
    optional {}
    switches {}
}

impl Default for Sampling {
    fn default() -> Self {
        Self::take(&mut serde_json::Map::new(), 1.0, None).expect("every setting has a default")
    }
}

impl SamplingOverrides {
    pub fn apply(&self, defaults: Sampling) -> Result<Sampling> {
        let sampling = self.overlay(defaults);
        sampling.check().map(|()| sampling)
    }
}

impl Sampling {
    /// The limit of a reply that is asked for with no other.
    pub fn max_tokens(&self) -> usize {
        self.max_new_tokens.unwrap_or(1024)
    }

    pub fn check(&self) -> Result<()> {
        let ranges = [
            ("min-p", self.min_p, 0.0, 1.0),
            ("the temperature", self.temperature, 0.0, 100.0),
            ("the repetition penalty", self.repetition_penalty, 0.01, 100.0),
            ("the presence penalty", self.presence_penalty, -2.0, 2.0),
            ("the frequency penalty", self.frequency_penalty, -2.0, 2.0),
        ];
        for (name, value, low, high) in ranges {
            ensure!((low..=high).contains(&value), "{name} is {value}, but must be from {low} to {high}");
        }
        ensure!(self.top_p > 0.0 && self.top_p <= 1.0, "top-p is {}, but must be above 0 and at most 1", self.top_p);
        Ok(())
    }

    pub(super) fn has_penalties(&self) -> bool {
        self.repetition_penalty != 1.0 || self.presence_penalty != 0.0 || self.frequency_penalty != 0.0
    }

    /// What is subtracted from the logit of a token that the reply has `count` times.
    pub(super) fn penalty(&self, count: u32) -> f32 {
        if count == 0 { 0.0 } else { self.presence_penalty + self.frequency_penalty * count as f32 }
    }

    /// How many of the best tokens can be drawn.
    fn kept(&self, vocabulary: usize) -> usize {
        match self.top_k {
            _ if self.temperature == 0.0 => 1,
            0 => vocabulary,
            count => count.min(vocabulary),
        }
    }

    /// How many tokens the device is to list, and the factor of the row's total if a draw needs that.
    pub(super) fn listing(&self, vocabulary: usize) -> (usize, Option<f32>) {
        match self.kept(vocabulary) {
            kept if kept == vocabulary && kept > USUAL_LISTED => (USUAL_LISTED, Some(self.inverse_temperature())),
            kept => (if kept <= MAX_LISTED { kept } else { 1 }, None),
        }
    }

    fn inverse_temperature(&self) -> f32 {
        self.temperature.max(1e-30).recip()
    }

    /// Draws from the best scores and their tokens, which are sorted. `total` is the weight of the whole row.
    /// Gives nothing if the draw depends on tokens that are not listed.
    pub(super) fn draw(&self, best: &[(f32, u32)], vocabulary: usize, total: Option<f32>, uniform: f64) -> Option<u32> {
        let weight = |&(score, _): &(f32, u32)| f64::from((score - best[0].0) * self.inverse_temperature()).exp();
        let cumulative = best.iter().scan(0.0, |sum, entry| {
            *sum += weight(entry);
            Some(*sum)
        });
        let (cumulative, count) = (cumulative.collect::<Vec<f64>>(), best.len());
        let is_whole = count == self.kept(vocabulary) || best[count - 1].0 == f32::NEG_INFINITY;
        let total = if is_whole { cumulative[count - 1] } else { total?.into() };
        let reaching = |mass: f64| cumulative.partition_point(|&sum| sum < mass);
        let likely = best.partition_point(|entry| weight(entry) >= self.min_p.into());
        let last = reaching(f64::from(self.top_p) * total).min(if likely < count { likely.max(1) - 1 } else { count });
        let is_cut = self.top_p < 1.0 || self.min_p > 0.0;
        let nucleus = cumulative.get(last).copied().or((!is_cut).then_some(total))?;
        best.get(reaching(uniform * nucleus)).map(|entry| entry.1)
    }

    /// Draws from a whole row.
    pub(super) fn draw_from_all(&self, scores: &[f32], uniform: f64) -> u32 {
        let mut best = scores.iter().copied().zip(0..).collect();
        keep_likeliest(&mut best, self.kept(scores.len()));
        self.draw(&best, scores.len(), None, uniform).unwrap_or(best[0].1)
    }
}

/// Sorts them too. Of equal logits the lower id comes first, as in the device's argmax.
fn keep_likeliest(candidates: &mut Vec<(f32, u32)>, count: usize) {
    let likelier = |a: &(f32, u32), b: &(f32, u32)| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1));
    if count < candidates.len() {
        candidates.select_nth_unstable_by(count, likelier);
        candidates.truncate(count);
    }
    candidates.sort_unstable_by(likelier);
}

/// Of `chosen`, then of the `count` likeliest tokens.
pub(super) fn log_probabilities(logits: &[f32], chosen: u32, count: usize) -> Vec<(u32, f32)> {
    let best = logits.iter().copied().fold(f32::MIN, f32::max);
    let normaliser = best + logits.iter().map(|logit| f64::from((logit - best).exp())).sum::<f64>().ln() as f32;
    let mut likeliest = logits.iter().copied().zip(0..).collect();
    keep_likeliest(&mut likeliest, count);
    [(logits[chosen as usize], chosen)]
        .into_iter()
        .chain(likeliest)
        .map(|(logit, id)| (id, logit - normaliser))
        .collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    fn shares(sampling: Sampling) -> [f64; 4] {
        let (scores, mut counts) = ([0.1_f32, 0.4, 0.2, 0.3].map(f32::ln), [0.0_f64; 4]);
        (0..1000).for_each(|draw| counts[sampling.draw_from_all(&scores, f64::from(draw) / 1e3) as usize] += 1.0);
        counts.map(|count| (count / 50.0).round() / 20.0)
    }

    #[test]
    fn draws_follow_the_filtered_distribution() {
        let plain = Sampling::default();
        assert_eq!(shares(plain), [0.1, 0.4, 0.2, 0.3]);
        assert_eq!(shares(Sampling { top_k: 3, ..plain }), [0.0, 0.45, 0.2, 0.35]);
        assert_eq!(shares(Sampling { min_p: 0.6, ..plain }), [0.0, 0.55, 0.0, 0.45]);
        assert_eq!(shares(Sampling { top_p: 0.6, temperature: 0.5, ..plain }), [0.0, 0.65, 0.0, 0.35]);
        assert_eq!(shares(Sampling { temperature: 0.0, ..plain }), [0.0, 1.0, 0.0, 0.0]);
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() })]

        #[test]
        fn a_draw_from_the_list_is_the_draw_from_the_whole_row(
            scores in prop::collection::vec(prop_oneof![9 => -9.0_f32..9.0, 1 => Just(f32::NEG_INFINITY)], 200..400),
            temperature in prop::sample::select(vec![0.0, 0.7, 5.0]),
            top_k in prop::sample::select(vec![0, 20, 150, 5000]),
            top_p in prop::sample::select(vec![0.5, 0.95, 1.0]),
            min_p in prop::sample::select(vec![0.0, 0.05]),
            uniform in 0.0..1.0,
        ) {
            let sampling = Sampling { temperature, top_k, top_p, min_p, ..Sampling::default() };
            let ((count, factor), mut best) = (sampling.listing(scores.len()), scores.iter().copied().zip(0..).collect());
            keep_likeliest(&mut best, count);
            let total = factor.map(|factor| scores.iter().map(|score| ((score - best[0].0) * factor).exp()).sum());
            match sampling.draw(&best, scores.len(), total, uniform) {
                Some(token) => prop_assert_eq!(token, sampling.draw_from_all(&scores, uniform)),
                None => prop_assert!(temperature > 1.0 && total.is_some()),
            }
        }
    }
}
