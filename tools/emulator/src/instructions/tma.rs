//! Tensor copies between global and shared memory.

use anyhow::{Result, bail, ensure};

use super::barrier::split_cluster_address;
use super::scalar::{to_bf16, unpack_bf16};
use super::{Address, Decoded, Operands, Step, effect};
use crate::cluster::{Cluster, TensorLoad};
use crate::global::{self, Access, PARAMETER_WINDOW};
use crate::ptx::Operand;
use crate::registers::{Slot, lanes_of};
use crate::shared::{BEING_STORED, IN_FLIGHT, Proxy, WRITTEN, swizzle};
use crate::tensor_map::{BoxRow, TensorMap};
use crate::warp::{Wait, Warp};

/// The swizzle moves runs of this many bytes, and a store is clipped only between them.
const CHUNK_BYTES: usize = 16;

/// `[map, {coordinates}]`.
struct BoxOperand {
    map: Address,
    corner: Vec<Slot>,
}

impl BoxOperand {
    fn new(operands: &mut Operands, index: usize) -> Result<Self> {
        let Operand::Address { parts, .. } = operands.at(index)? else { bail!("operand {index} is no box") };
        let [_, Operand::List(corner)] = &parts[..] else { bail!("operand {index} has no coordinates") };
        let corner = corner.iter().map(|part| operands.names.slot(part)).collect::<Result<_>>()?;
        Ok(Self { map: operands.address(index)?, corner })
    }

    fn get(&self, warp: &Warp, cluster: &mut Cluster, lane: usize) -> Result<(TensorMap, Vec<i32>)> {
        let (window, offset) = global::split(self.map.get(&warp.registers)[lane]);
        let bytes = cluster.parameters.get(offset..offset + 128);
        let Some(bytes) = bytes.filter(|_| window == PARAMETER_WINDOW && offset.is_multiple_of(64)) else {
            bail!("the tensor map is no aligned part of the kernel's parameters")
        };
        // SAFETY: a map fits in these bytes, and is made of integers.
        let map = unsafe { bytes.as_ptr().cast::<TensorMap>().read_unaligned() };
        Ok((map, self.corner.iter().map(|&slot| warp.registers.row(slot)[lane] as i32).collect()))
    }
}

fn check_alignment(shared_address: usize) -> Result<()> {
    ensure!(shared_address.is_multiple_of(128), "the box at {shared_address:#x} of shared memory is misaligned");
    Ok(())
}

/// The source is read at once, which is as early as it may be. The scheduler decides when the box has landed.
fn load(operands: &mut Operands, multicasts: bool) -> Decoded {
    let (target, source, mbarrier) = (operands.address(0)?, BoxOperand::new(operands, 1)?, operands.address(2)?);
    let receivers = multicasts.then(|| operands.slot(3)).transpose()?;
    effect(move |warp, cluster, mask| {
        for lane in lanes_of(mask) {
            let [(rank, start), (_, mbarrier)] =
                [target, mbarrier].map(|address| split_cluster_address(address.get(&warp.registers)[lane], warp.rank));
            check_alignment(start)?;
            let (map, corner) = source.get(warp, cluster, lane)?;
            let (rows, width) = (map.rows(&corner)?, map.row_bytes());
            // An H100 faults on this even if the box itself lies in mapped memory.
            ensure!(global::pointer(map.address, 1).is_ok(), "the tensor map starts in unmapped memory");
            let mut bytes = vec![0; rows.len() * width];
            for (BoxRow { address, inside }, bytes) in rows.into_iter().zip(bytes.chunks_mut(width)) {
                if !inside.is_empty() {
                    let first = address.wrapping_add(inside.start as u64);
                    let source = cluster.global.access(first, inside.len(), Access::Read, warp.has_waited)?;
                    // SAFETY: `access` has checked these bytes.
                    bytes[inside.clone()].copy_from_slice(unsafe { std::slice::from_raw_parts(source, inside.len()) });
                }
            }
            for rank in lanes_of(receivers.map_or(1 << rank, |slot| warp.registers.row(slot)[lane] & 0xffff)) {
                let shared = cluster.shared_of(rank)?;
                shared.mbarrier(mbarrier)?;
                let landing = shared.write(start, bytes.len(), IN_FLIGHT)?;
                for (at, chunk) in (start..).step_by(CHUNK_BYTES).zip(bytes.as_chunks::<CHUNK_BYTES>().0) {
                    landing[swizzle(at, width) - start..][..CHUNK_BYTES].copy_from_slice(chunk);
                }
                cluster.loads.push(TensorLoad { rank, target: start..start + bytes.len(), mbarrier });
            }
        }
        Ok(Step::Next)
    })
}

/// A store that has not yet read its source.
pub struct TensorStore {
    source: usize,
    rows: Vec<BoxRow>,
    width: usize,
    adds: bool,
}

impl TensorStore {
    fn complete(self, warp: &Warp, cluster: &mut Cluster) -> Result<()> {
        let shared = &mut cluster.blocks[warp.rank].shared;
        shared.set_state(self.source..self.source + self.rows.len() * self.width, WRITTEN);
        for (start, BoxRow { address, inside }) in (self.source..).step_by(self.width).zip(self.rows) {
            // An H100 writes a row's last chunk whole, even past the end of the tensor.
            for at in inside.step_by(CHUNK_BYTES) {
                let chunk = shared.read(swizzle(start + at, self.width), CHUNK_BYTES, Proxy::Async)?;
                let target = cluster.global.access(address + at as u64, CHUNK_BYTES, Access::Write, warp.has_waited)?;
                // SAFETY: `access` has checked these bytes, and they are aligned.
                let target = unsafe { &mut *target.cast::<[u32; CHUNK_BYTES / 4]>() };
                for (old, new) in target.iter_mut().zip(chunk.as_chunks().0.iter().copied().map(u32::from_le_bytes)) {
                    let sum = |half: usize| to_bf16(unpack_bf16(*old)[half] + unpack_bf16(new)[half]);
                    *old = if self.adds { sum(0) | sum(1) << 16 } else { new };
                }
            }
        }
        Ok(())
    }
}

fn store(operands: &mut Operands, adds: bool) -> Decoded {
    let (target, source) = (BoxOperand::new(operands, 0)?, operands.address(1)?);
    effect(move |warp, cluster, mask| {
        for lane in lanes_of(mask) {
            let (source, (map, corner)) =
                (source.get(&warp.registers)[lane] as usize, target.get(warp, cluster, lane)?);
            check_alignment(source)?;
            ensure!(corner.iter().all(|&at| at >= 0), "a store to the negative coordinates {corner:?}");
            ensure!(!adds || map.element_bytes == 2, "a sum is implemented for bf16");
            let (rows, width) = (map.rows(&corner)?, map.row_bytes());
            let shared = cluster.shared_of(warp.rank)?;
            shared.read(source, rows.len() * width, Proxy::Async)?;
            shared.set_state(source..source + rows.len() * width, BEING_STORED);
            warp.stores.issue(lane, TensorStore { source, rows, width, adds });
        }
        Ok(Step::Next)
    })
}

pub fn decode(opcode: &[&str], operands: &mut Operands) -> Decoded {
    const COMPLETION: &str = "mbarrier::complete_tx::bytes";
    match *opcode {
        ["cp", "async", "bulk", "tensor", _, "shared::cluster", "global", COMPLETION] => load(operands, false),
        ["cp", "async", "bulk", "tensor", _, "shared::cluster", "global", COMPLETION, "multicast::cluster"] => {
            load(operands, true)
        }
        ["cp", "async", "bulk", "tensor", _, "global", "shared::cta", "bulk_group"] => store(operands, false),
        ["cp", "reduce", "async", "bulk", "tensor", _, "global", "shared::cta", "add", "bulk_group"] => {
            store(operands, true)
        }
        ["cp", "async", "bulk", "commit_group"] => effect(|warp, _, mask| {
            warp.stores.commit(mask);
            Ok(Step::Next)
        }),
        ["cp", "async", "bulk", "wait_group", "read"] => {
            let newest = operands.number(0)? as u32;
            effect(move |warp, cluster, mask| match warp.stores.take_due(mask, newest, &mut warp.may_complete) {
                Some(stores) => {
                    stores.into_iter().try_for_each(|store| store.complete(warp, cluster)).map(|()| Step::Next)
                }
                None => Ok(Step::Retry(Wait::OwnWork)),
            })
        }
        ["fence", "proxy", "async", "shared::cta"] => effect(|warp, cluster, _| {
            cluster.blocks[warp.rank].shared.fence(warp.index, std::mem::take(&mut warp.unfenced));
            Ok(Step::Next)
        }),
        _ => Ok(None),
    }
}
