//! Named LoRAs. A network has one merged into its weights at a time, so their requests take turns.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;

use super::LoraModule;
use crate::weights::Checkpoint;

const MAX_ADAPTERS: usize = 256;
/// While others wait, an adapter stays this many times as long as its swap took. Swaps then take under 4% of the time.
const TURN_SWAPS: u32 = 25;

/// Indexes whatever there is one of for each network.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Network {
    Controller,
    Flow,
}

pub(super) const NETWORKS: [Network; 2] = [Network::Controller, Network::Flow];

/// For each network that a request runs, which of its checkpoints it needs. Number 0 has no named adapter.
pub(super) type Needs = [Option<usize>; 2];

/// Each adapter's checkpoint for each network.
#[derive(Default)]
pub(super) struct AdapterNames(BTreeMap<String, [usize; 2]>);

impl AdapterNames {
    /// `checkpoints` starts with the base of each network that the model has, and gets those of the adapters.
    pub fn new(modules: &[LoraModule], checkpoints: &mut [Vec<Checkpoint>; 2]) -> Result<Self> {
        let mut names = BTreeMap::<_, [usize; 2]>::new();
        for LoraModule { name, lora } in modules {
            let (numbers, mut failures) = (names.entry(name.clone()).or_default(), Vec::new());
            let mut apply = |network: Network| {
                let (all, number) = (&mut checkpoints[network as usize], &mut numbers[network as usize]);
                let Some(mut checkpoint) = all.get(*number).cloned() else { return false };
                if let Err(error) = checkpoint.apply(lora, Some(name)) {
                    failures.push(format!("{error:#}"));
                    return false;
                }
                match *number {
                    0 => {
                        *number = all.len();
                        all.push(checkpoint);
                    }
                    own => all[own] = checkpoint,
                }
                true
            };
            if !(apply(Network::Flow) || apply(Network::Controller)) {
                bail!("cannot use the adapter {name:?}: {}", failures.join("; and "));
            }
            ensure!(names.len() <= MAX_ADAPTERS, "there may be at most {MAX_ADAPTERS} named adapters");
        }
        Ok(Self(names))
    }

    /// `runs` says which networks the request runs.
    pub fn needs(&self, name: Option<&str>, runs: [bool; 2]) -> Result<Needs> {
        let unknown = |name| match self.0.len() {
            0 => format!("there is no adapter {name:?}, since none has been given a name"),
            _ => format!("there is no adapter {name:?}, only {:?}", self.0.keys().format(", ")),
        };
        let numbers = name.map_or(Ok(&[0; 2]), |name| self.0.get(name).with_context(|| unknown(name)))?;
        Ok([0, 1].map(|network| runs[network].then_some(numbers[network])))
    }
}

/// What one network holds.
#[derive(Clone, Copy)]
struct Turn {
    /// There is none after a swap that failed.
    loaded: Option<usize>,
    ends: Instant,
}

pub(super) struct Turns {
    turns: [Turn; 2],
    pub swaps: usize,
}

impl Turns {
    pub fn new() -> Self {
        Self { turns: [Turn { loaded: Some(0), ends: Instant::now() }; 2], swaps: 0 }
    }

    /// Calls `swap` for each network that lacks the checkpoint which is needed.
    pub fn provide(&mut self, needs: Needs, mut swap: impl FnMut(Network, usize) -> Result<()>) -> Result<()> {
        for (network, need, turn) in itertools::izip!(NETWORKS, needs, &mut self.turns) {
            let Some(number) = need.filter(|_| need != turn.loaded) else { continue };
            let began = Instant::now();
            turn.loaded = None;
            swap(network, number)?;
            *turn = Turn {
                loaded: need,
                ends: Instant::now() + began.elapsed().max(Duration::from_millis(1)) * TURN_SWAPS,
            };
            self.swaps += 1;
        }
        Ok(())
    }

    /// The place in `queue` of the request to start beside those `under_way`. Each comes with whether it may start.
    ///
    /// Requests that need no swap overtake older ones until the turn ends. From then on the network is kept for the oldest.
    pub fn choose(
        &self,
        under_way: impl Iterator<Item = Needs>,
        queue: impl Iterator<Item = (Needs, bool)>,
    ) -> Option<usize> {
        let in_use =
            under_way.fold([None; 2], |used: Needs, needs| [0, 1].map(|network| used[network].or(needs[network])));
        let (now, mut is_kept, mut early_swap) = (Instant::now(), [false; 2], None);
        for (place, (needs, may_start)) in queue.enumerate() {
            let current = |network: usize| in_use[network].or(self.turns[network].loaded);
            let needed = (0..2).filter(|&network| needs[network].is_some());
            let swapped = needed.clone().filter(|&network| needs[network] != current(network));
            if needed.clone().any(|network| is_kept[network]) {
                continue;
            }
            let can_start = may_start && swapped.clone().all(|network| in_use[network].is_none());
            if !swapped.clone().all(|network| now >= self.turns[network].ends) {
                early_swap = early_swap.or(can_start.then_some(place));
            } else if can_start {
                return Some(place);
            } else {
                swapped.for_each(|network| is_kept[network] = true);
            }
        }
        early_swap
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    fn turns(has_ended: bool) -> Turns {
        let ends = Instant::now() + Duration::from_secs(if has_ended { 0 } else { 3600 });
        Turns { turns: [Turn { loaded: Some(0), ends }; 2], swaps: 0 }
    }

    #[test]
    fn rows_of_the_loaded_adapter_overtake_only_during_its_turn() {
        let (edit, reply) = (|number| [None, Some(number)], [Some(0), None]);
        let choose = |has_ended, under_way: &[Needs], queue: &[Needs]| {
            turns(has_ended).choose(under_way.iter().copied(), queue.iter().map(|&needs| (needs, true)))
        };
        assert_eq!(choose(false, &[], &[edit(1), edit(0)]), Some(1));
        assert_eq!(choose(false, &[], &[edit(1), edit(2)]), Some(0));
        assert_eq!(choose(false, &[edit(0)], &[edit(1)]), None);
        assert_eq!(choose(true, &[], &[edit(1), edit(0)]), Some(0));
        assert_eq!(choose(true, &[edit(0)], &[edit(1), edit(0)]), None);
        assert_eq!(choose(true, &[edit(0)], &[edit(1), edit(0), reply]), Some(2));
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(9), failure_persistence: None, ..Config::default() })]

        #[test]
        fn no_network_is_shared_by_two_adapters_and_an_idle_device_takes_work(
            mut queue in prop::collection::vec(prop::array::uniform2(prop::option::of(0_usize..3)), 1..20),
            has_ended: bool,
        ) {
            let (turns, mut under_way) = (turns(has_ended), Vec::new());
            while let Some(place) = turns.choose(under_way.iter().copied(), queue.iter().map(|&needs| (needs, true))) {
                under_way.push(queue.remove(place));
            }
            prop_assert!(!under_way.is_empty());
            for network in 0..2 {
                prop_assert!(under_way.iter().filter_map(|needs| needs[network]).all_equal());
            }
        }
    }
}
