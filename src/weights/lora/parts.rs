//! Putting together the tensors that an adapter has for one weight.

use std::collections::BTreeMap;

use anyhow::{Result, bail};

use super::keys::{Key, Role};
use super::update::{Change, Factor, Pair};
use crate::weights::file::RawTensor;

#[derive(Default)]
pub struct Parts(BTreeMap<Role, (Key, RawTensor)>);

impl Parts {
    pub fn insert(&mut self, key: Key, tensor: RawTensor) -> Result<()> {
        if let Some((twin, _)) = self.0.get(&key.role) {
            bail!("{key} and {twin} are two spellings of one tensor");
        }
        self.0.insert(key.role, (key, tensor));
        Ok(())
    }

    pub fn take(&mut self, role: Role) -> Option<(Key, RawTensor)> {
        self.0.remove(&role)
    }

    /// Each with one of its keys. Every tensor but the alpha goes into one of them.
    pub fn into_changes(mut self) -> Result<Vec<(Key, Change)>> {
        let kronecker = match [self.factor(0)?, self.factor(1)?] {
            [Some((key, first)), Some((_, second))] => Some((key, Change::Kronecker([first, second]))),
            [Some((key, _)), None] | [None, Some((key, _))] => bail!("{key} has no other LoKr factor to go with it"),
            [None, None] => None,
        };
        let changes = [
            self.pair(Role::Down, Role::Up)?.map(|(key, pair)| (key, Change::LowRank(pair))),
            self.pair(Role::EmbeddingDown, Role::EmbeddingUp)?.map(|(key, pair)| (key, Change::Embedding(pair))),
            kronecker,
            self.take(Role::Difference).map(|(key, tensor)| (key, Change::Difference(tensor))),
            self.take(Role::Replacement).map(|(key, tensor)| (key, Change::Replacement(tensor))),
        ];
        Ok(changes.into_iter().flatten().collect())
    }

    fn pair(&mut self, down: Role, up: Role) -> Result<Option<(Key, Pair)>> {
        match (self.take(down), self.take(up)) {
            (Some((key, down)), Some((_, up))) => Ok(Some((key, Pair { down, up }))),
            (Some((key, _)), None) => bail!("{key} has no up matrix to go with it"),
            (None, Some((key, _))) => bail!("{key} has no down matrix to go with it"),
            (None, None) => Ok(None),
        }
    }

    fn factor(&mut self, index: usize) -> Result<Option<(Key, Factor)>> {
        match (self.take(Role::Kronecker(index)), self.pair(Role::KroneckerDown(index), Role::KroneckerUp(index))?) {
            (Some((key, _)), Some((twin, _))) => bail!("{key} and {twin} are two forms of one factor"),
            (Some((key, matrix)), None) => Ok(Some((key, Factor::Whole(matrix)))),
            (None, pair) => Ok(pair.map(|(key, pair)| (key, Factor::LowRank(pair)))),
        }
    }
}
