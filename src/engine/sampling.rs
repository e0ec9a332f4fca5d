//! Drawing a token from logits, in the order that transformers applies its settings.

use anyhow::{Result, ensure};
use rand::RngExt;
use rand_chacha::ChaCha8Rng;
use serde::{Deserialize, Serialize};

/// The defaults are those of transformers.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Sampling {
    /// Zero is greedy.
    pub temperature: f32,
    /// Zero keeps every token.
    pub top_k: usize,
    pub top_p: f32,
    /// Tokens whose probability is less than this share of the likeliest one's are not drawn.
    pub min_p: f32,
    pub repetition_penalty: f32,
    /// The length of a reply for which none is asked.
    pub max_new_tokens: Option<usize>,
}

impl Default for Sampling {
    fn default() -> Self {
        Self { temperature: 1.0, top_k: 50, top_p: 1.0, min_p: 0.0, repetition_penalty: 1.0, max_new_tokens: None }
    }
}

impl Sampling {
    /// The limit of a reply that is asked for with no other.
    pub fn max_tokens(&self) -> usize {
        self.max_new_tokens.unwrap_or(1024)
    }

    pub fn check(&self) -> Result<()> {
        let Self { temperature, top_p, min_p, repetition_penalty, .. } = *self;
        ensure!((0.0..=1.0).contains(&min_p), "min-p is {min_p}, but must be from 0 to 1");
        ensure!((0.0..=100.0).contains(&temperature), "the temperature is {temperature}, but must be from 0 to 100");
        ensure!(top_p > 0.0 && top_p <= 1.0, "top-p is {top_p}, but must be above 0 and at most 1");
        ensure!(
            (0.01..=100.0).contains(&repetition_penalty),
            "the repetition penalty is {repetition_penalty}, but must be from 0.01 to 100"
        );
        Ok(())
    }

    /// Whether the device's argmax is the answer.
    pub(super) fn is_argmax(&self) -> bool {
        self.temperature == 0.0 && self.repetition_penalty == 1.0
    }

    /// Draws from `allowed`, unless that is empty. `context` has the tokens so far, repeats included.
    pub(super) fn draw(
        &self,
        logits: &[f32],
        allowed: &[u32],
        context: impl Iterator<Item = u32>,
        random: &mut ChaCha8Rng,
    ) -> u32 {
        let mut candidates: Vec<(f32, u32)> = logits.iter().copied().zip(0..).collect();
        for id in context.map(|id| id as usize) {
            candidates[id].0 = if logits[id] < 0.0 {
                logits[id] * self.repetition_penalty
            } else {
                logits[id] / self.repetition_penalty
            };
        }
        candidates.retain(|(_, id)| allowed.is_empty() || allowed.contains(id));
        let kept = if self.temperature == 0.0 { 1 } else { self.top_k };
        keep_likeliest(&mut candidates, if kept == 0 { usize::MAX } else { kept });
        let (best, temperature) = (candidates[0].0, self.temperature.max(f32::MIN_POSITIVE));
        let cumulative = candidates.iter().scan(0.0, |sum, (logit, _)| {
            *sum += f64::from((logit - best) / temperature).exp();
            Some(*sum)
        });
        let cumulative: Vec<f64> = cumulative.collect();
        let reaching = |mass: f64| cumulative.partition_point(|&sum| sum < mass).min(cumulative.len() - 1);
        let likely = candidates.partition_point(|(logit, _)| ((logit - best) / temperature).exp() >= self.min_p);
        let last = reaching(f64::from(self.top_p) * cumulative[cumulative.len() - 1]).min(likely.max(1) - 1);
        let nucleus = cumulative[last];
        candidates[reaching(random.random::<f64>() * nucleus)].1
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
    use rand::SeedableRng;

    use super::*;

    fn shares(sampling: Sampling, context: &[u32]) -> [f64; 4] {
        let (logits, mut random) = ([0.1_f32, 0.4, 0.2, 0.3].map(f32::ln), ChaCha8Rng::seed_from_u64(1));
        let mut counts = [0.0_f64; 4];
        (0..40_000)
            .for_each(|_| counts[sampling.draw(&logits, &[], context.iter().copied(), &mut random) as usize] += 1.0);
        counts.map(|count| (count / 2000.0).round() / 20.0)
    }

    #[test]
    fn draws_follow_the_filtered_distribution() {
        let plain = Sampling::default();
        assert_eq!(shares(plain, &[]), [0.1, 0.4, 0.2, 0.3]);
        assert_eq!(shares(Sampling { top_k: 3, ..plain }, &[]), [0.0, 0.45, 0.2, 0.35]);
        assert_eq!(shares(Sampling { min_p: 0.6, ..plain }, &[]), [0.0, 0.55, 0.0, 0.45]);
        assert_eq!(shares(Sampling { top_p: 0.6, temperature: 0.5, ..plain }, &[]), [0.0, 0.65, 0.0, 0.35]);
        assert_eq!(shares(Sampling { temperature: 0.0, ..plain }, &[1]), [0.0, 1.0, 0.0, 0.0]);
        assert_eq!(
            shares(Sampling { temperature: 0.0, repetition_penalty: 1.5, ..plain }, &[1, 1]),
            [0.0, 0.0, 0.0, 1.0]
        );
    }
}
