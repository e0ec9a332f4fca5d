//! Random choices that a key decides, on every platform and in every release.

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

/// Uses only ChaCha's raw stream, since `rand`'s range sampling may change between its versions.
pub struct Dice(ChaCha8Rng);

impl Dice {
    pub fn new(key: [u64; 4]) -> Self {
        Self(ChaCha8Rng::from_seed(bytemuck::cast(key.map(u64::to_le_bytes))))
    }

    pub fn below(&mut self, bound: usize) -> usize {
        (self.0.next_u64() % bound as u64) as usize
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    pub fn chance(&mut self, probability: f64) -> bool {
        f64::from(self.0.next_u32()) < probability * 2f64.powi(32)
    }
}
