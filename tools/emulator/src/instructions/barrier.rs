//! Barriers within a block and a cluster, mbarriers, and the order between kernels.

use std::array::from_fn;

use anyhow::{Result, ensure};

use super::{Decoded, Operands, Step, collective, compute, effect};
use crate::cluster::{CLUSTER_BARRIER, Cluster, NAMED_BARRIERS};
use crate::registers::{ALL_LANES, LANES, Slot, lanes_of};
use crate::warp::{Wait, Warp};

/// `mapa` puts one more than a block's rank above the offset. Without that, an address is in the thread's own block.
const RANK_SHIFT: u32 = 24;

/// A `shared::cluster` address as a block's rank and an offset.
pub fn split_cluster_address(address: u64, own_rank: usize) -> (usize, usize) {
    let address = address as usize;
    ((address >> RANK_SHIFT).checked_sub(1).unwrap_or(own_rank), address % (1 << RANK_SHIFT))
}

fn arrive(warp: &mut Warp, cluster: &mut Cluster, id: usize, expected: Option<usize>) -> Result<()> {
    let barrier = cluster.barrier(warp.rank, id);
    ensure!(barrier.arrived == 0 || barrier.expected == expected, "warps disagree on the threads of barrier {id}");
    (barrier.arrived, barrier.expected) = (barrier.arrived + 1, expected);
    warp.arrival = Some(barrier.openings);
    cluster.open_if_complete(warp.rank, id);
    Ok(())
}

/// Until the barrier at which the warp last arrived has opened.
fn wait(warp: &mut Warp, cluster: &mut Cluster, id: usize) -> Step {
    let now = cluster.barrier(warp.rank, id).openings;
    warp.arrival = warp.arrival.filter(|&openings| openings == now);
    warp.arrival.map_or(Step::Next, |openings| Step::Retry(Wait::Barrier { id, openings }))
}

/// `bar.sync`, or `bar.arrive` if it does not wait. `reduction` has the result and the predicate of `bar.red.or`.
fn named_barrier(id: Slot, threads: Option<Slot>, waits: bool, reduction: Option<[Slot; 2]>) -> Decoded {
    collective(move |warp, cluster| {
        let uniform = |slot| warp.registers.row(slot)[0] as usize;
        let (id, threads) = (uniform(id), threads.map(uniform));
        let is_valid = id < NAMED_BARRIERS && threads.is_none_or(|threads| threads.is_multiple_of(LANES));
        ensure!(is_valid, "there is no barrier {id} for {threads:?} threads");
        if warp.arrival.is_none() {
            cluster.barrier(warp.rank, id).any |= reduction.is_some_and(|[_, vote]| warp.registers.mask(vote) != 0);
            arrive(warp, cluster, id, threads.map(|threads| threads / LANES))?;
        }
        warp.arrival = warp.arrival.filter(|_| waits);
        let step = wait(warp, cluster, id);
        if let (Some([result, _]), Step::Next) = (reduction, &step) {
            warp.registers.set(result, ALL_LANES, [cluster.barrier(warp.rank, id).result; LANES]);
        }
        Ok(step)
    })
}

fn mbarrier(opcode: &[&str], operands: &mut Operands) -> Decoded {
    match *opcode {
        ["init", "shared::cta", "b64"] => {
            let (address, arrivals) = (operands.address(0)?, operands.slot(1)?);
            effect(move |warp, cluster, mask| {
                let (addresses, arrivals) = (address.get(&warp.registers), warp.registers.get(arrivals));
                let shared = cluster.shared_of(warp.rank)?;
                lanes_of(mask).try_for_each(|lane| shared.init_mbarrier(addresses[lane] as usize, arrivals[lane]))?;
                Ok(Step::Next)
            })
        }
        ["arrive", "shared::cta" | "shared::cluster", "b64"] | ["arrive", "expect_tx", "shared::cta", "b64"] => {
            let (address, bytes) = (operands.address(1)?, operands.slot(2).ok());
            effect(move |warp, cluster, mask| {
                let addresses = address.get(&warp.registers);
                for lane in lanes_of(mask) {
                    let (rank, offset) = split_cluster_address(addresses[lane], warp.rank);
                    let bytes = bytes.map_or(0, |bytes| warp.registers.row(bytes)[lane]);
                    cluster.shared_of(rank)?.mbarrier(offset)?.update(1, bytes.into())?;
                }
                Ok(Step::Next)
            })
        }
        // It never times out, so a wait that cannot end is found as a deadlock.
        ["try_wait", "parity", "shared::cta", "b64"] => {
            let (is_complete, address, parity) = (operands.slot(0)?, operands.address(1)?, operands.slot(2)?);
            effect(move |warp, cluster, mask| {
                let (addresses, parities) = (address.get(&warp.registers), warp.registers.row(parity));
                let mut waits: Vec<_> = lanes_of(mask).map(|lane| (addresses[lane] as usize, parities[lane])).collect();
                waits.dedup();
                for (address, parity) in waits {
                    ensure!(parity < 2, "a parity of {parity}");
                    if cluster.shared_of(warp.rank)?.mbarrier(address)?.parity == parity {
                        return Ok(Step::Retry(Wait::Mbarrier { address, parity }));
                    }
                }
                warp.registers.set(is_complete, mask, [true; LANES]);
                Ok(Step::Next)
            })
        }
        _ => Ok(None),
    }
}

pub fn decode(opcode: &[&str], operands: &mut Operands) -> Decoded {
    match *opcode {
        ["bar", kind @ ("sync" | "arrive")] => {
            named_barrier(operands.slot(0)?, operands.slot(1).ok(), kind == "sync", None)
        }
        ["bar", "red", "or", "pred"] => {
            let [result, id, vote] = operands.slots()?;
            named_barrier(id, None, true, Some([result, vote]))
        }
        ["barrier", "cluster", "arrive"] => {
            collective(|warp, cluster| arrive(warp, cluster, CLUSTER_BARRIER, None).map(|()| Step::Next))
        }
        ["barrier", "cluster", "wait"] => collective(|warp, cluster| Ok(wait(warp, cluster, CLUSTER_BARRIER))),
        ["mbarrier", ref rest @ ..] => mbarrier(rest, operands),
        ["fence", "mbarrier_init", "release", "cluster"] => compute(|_, _| {}),
        ["mapa", "shared::cluster", "u32"] => {
            let [target, address, rank] = operands.slots()?;
            compute(move |registers, mask| {
                let (addresses, ranks) = (*registers.row(address), *registers.row(rank));
                registers.set(
                    target,
                    mask,
                    from_fn(|lane| addresses[lane] | ranks[lane].wrapping_add(1) << RANK_SHIFT),
                );
            })
        }
        ["griddepcontrol", "wait"] => collective(|warp, cluster| {
            (warp.has_waited, cluster.dependence.has_waited) = (true, true);
            Ok(Step::Next)
        }),
        ["griddepcontrol", "launch_dependents"] => effect(|warp, cluster, _| {
            cluster.trigger(warp);
            Ok(Step::Next)
        }),
        _ => Ok(None),
    }
}
