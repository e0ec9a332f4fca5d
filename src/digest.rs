//! A short hash that is the same on every machine and in every release.

use std::fmt;
use std::hash::{BuildHasher, RandomState};

use ring::digest::{Context, SHA256};
use serde::{Deserialize, Serialize};

/// The first 64 bits of a SHA-256. In JSON it is 16 hexadecimal digits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Digest([u8; 8]);

impl Digest {
    pub fn of(bytes: impl AsRef<[u8]>) -> Self {
        Self([0; 8]).and(bytes)
    }

    #[must_use]
    pub fn and(self, bytes: impl AsRef<[u8]>) -> Self {
        let mut context = Context::new(&SHA256);
        context.update(&self.0);
        context.update(bytes.as_ref());
        let hash = context.finish();
        Self(std::array::from_fn(|index| hash.as_ref()[index]))
    }

    pub fn of_picture(picture: &image::RgbImage) -> Self {
        Self::of(picture.as_raw()).and(picture.width().to_le_bytes())
    }

    /// The seed of the item with this digest, in a run with `seed`. It has 53 bits, which JSON readers keep exactly.
    pub fn seed(self, seed: u64) -> u64 {
        self.and(seed.to_le_bytes()).number() >> (u64::BITS - f64::MANTISSA_DIGITS)
    }

    pub fn number(self) -> u64 {
        u64::from_be_bytes(self.0)
    }
}

/// Another at each call and in each process.
pub fn random_seed() -> u64 {
    Digest::of("").seed(RandomState::new().hash_one(()))
}

impl AsRef<[u8]> for Digest {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:016x}", self.number())
    }
}

impl From<Digest> for String {
    fn from(digest: Digest) -> Self {
        digest.to_string()
    }
}

impl TryFrom<String> for Digest {
    type Error = std::num::ParseIntError;

    fn try_from(digits: String) -> Result<Self, Self::Error> {
        u64::from_str_radix(&digits, 16).map(|number| Self(number.to_be_bytes()))
    }
}
