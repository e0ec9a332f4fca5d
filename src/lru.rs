//! A cache that forgets what has gone unused the longest.

use std::collections::VecDeque;

/// So few are searched in no time.
const MAX_ENTRIES: usize = 256;
const MAX_BYTES: usize = 256 << 20;

/// Its keys are hashes of what the values were made from.
pub struct Lru<T>(VecDeque<(u64, T, usize)>);

impl<T> Default for Lru<T> {
    fn default() -> Self {
        Self(VecDeque::new())
    }
}

impl<T: Clone> Lru<T> {
    pub fn get(&mut self, key: u64) -> Option<T> {
        let entry = self.0.remove(self.0.iter().rposition(|entry| entry.0 == key)?)?;
        Some(self.0.push_back_mut(entry).1.clone())
    }

    pub fn insert(&mut self, key: u64, value: T, bytes: usize) {
        self.0.push_back((key, value, bytes));
        while self.0.len() > MAX_ENTRIES || self.0.iter().map(|entry| entry.2).sum::<usize>() > MAX_BYTES {
            self.0.pop_front();
        }
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_keeps_what_was_used_last_within_its_size() {
        let mut cache = Lru::default();
        (0..3).for_each(|key| cache.insert(key, key, MAX_BYTES / 3));
        cache.get(0);
        cache.insert(3, 3, MAX_BYTES / 3);
        assert_eq!([0, 1, 2, 3].map(|key| cache.get(key)), [Some(0), None, Some(2), Some(3)]);
    }
}
