//! Loads, stores, atomics and `cp.async`.

use anyhow::{Result, bail, ensure};

use super::{Address, Decoded, Operands, Step, compute, effect};
use crate::cluster::Cluster;
use crate::global::{self, Access, LOCAL_WINDOW, PARAMETER_WINDOW, SHARED_WINDOW};
use crate::ptx::Operand;
use crate::registers::{LANES, Lanes, Mask, Slot, lanes_of};
use crate::shared::{IN_FLIGHT, Proxy, written_by};
use crate::warp::{Wait, Warp};

/// `cp.async` is implemented for this size alone.
const COPY_BYTES: usize = 16;

/// The pointer is good for `len` bytes until the next access. `address` is generic.
#[inline(always)]
pub fn locate(
    warp: &mut Warp,
    cluster: &mut Cluster,
    lane: usize,
    address: u64,
    len: usize,
    access: Access,
) -> Result<*mut u8> {
    ensure!(address.is_multiple_of(len as u64), "a misaligned access of {len} bytes, at {address:#x}");
    let (window, offset) = global::split(address);
    let shared = &mut cluster.blocks[warp.rank].shared;
    let (memory, size) = match (window, access) {
        (SHARED_WINDOW, Access::Read) => return Ok(shared.read(offset, len, Proxy::Generic)?.as_ptr().cast_mut()),
        (SHARED_WINDOW, Access::Write) => {
            let start = if warp.unfenced.is_empty() { offset } else { warp.unfenced.start.min(offset) };
            warp.unfenced = start..warp.unfenced.end.max(offset + len);
            return Ok(shared.write(offset, len, written_by(warp.index))?.as_mut_ptr());
        }
        (PARAMETER_WINDOW, Access::Read) => (cluster.parameters.as_ptr().cast_mut(), cluster.parameters.len()),
        (LOCAL_WINDOW, _) => {
            let size = warp.local.len() / LANES;
            (warp.local[lane * size..].as_mut_ptr(), size)
        }
        _ => return cluster.global.access(address, len, access, warp.has_waited),
    };
    ensure!(offset + len <= size, "out of bounds: {len} bytes at offset {offset} of {size} local or parameter bytes");
    Ok(memory.wrapping_add(offset))
}

/// A load or a store, as whole registers.
struct Transfer {
    address: Address,
    /// What makes the address generic.
    window: u64,
    rows: Vec<Slot>,
    /// `ld.global.nc`, which ptxas may move ahead of `griddepcontrol.wait`.
    may_be_hoisted: bool,
}

impl Transfer {
    fn addresses(&self, warp: &Warp) -> Lanes<u64> {
        self.address.get(&warp.registers).map(|address| address.wrapping_add(self.window))
    }

    fn load<const BYTES: usize>(&self, warp: &mut Warp, cluster: &mut Cluster, mask: Mask) -> Result<Step> {
        let (addresses, has_waited) = (self.addresses(warp), warp.has_waited);
        warp.has_waited &= !self.may_be_hoisted;
        let mut read = |lane: usize| {
            let (source, mut words) = (locate(warp, cluster, lane, addresses[lane], BYTES, Access::Read)?, [0u32; 4]);
            // SAFETY: `locate` has checked these bytes, and they fit in the words.
            unsafe { source.copy_to_nonoverlapping(words.as_mut_ptr().cast(), BYTES) };
            anyhow::Ok(words)
        };
        let is_uniform = addresses == [addresses[0]; LANES] && global::split(addresses[0]).0 != LOCAL_WINDOW;
        let mut values = if is_uniform { read(0)? } else { [0; 4] }.map(|word| [word; LANES]);
        for lane in lanes_of(if is_uniform { 0 } else { mask }) {
            let words = read(lane)?;
            (0..BYTES.div_ceil(4)).for_each(|word| values[word][lane] = words[word]);
        }
        warp.has_waited = has_waited;
        self.rows.iter().zip(&values).for_each(|(&row, &values)| warp.registers.set(row, mask, values));
        Ok(Step::Next)
    }

    fn store<const BYTES: usize>(&self, warp: &mut Warp, cluster: &mut Cluster, mask: Mask) -> Result<Step> {
        let (addresses, mut values) = (self.addresses(warp), [[0; LANES]; 4]);
        self.rows.iter().zip(&mut values).for_each(|(&row, values)| *values = *warp.registers.row(row));
        for lane in lanes_of(mask) {
            let target = locate(warp, cluster, lane, addresses[lane], BYTES, Access::Write)?;
            // SAFETY: `locate` has checked these bytes, and the words have as many.
            unsafe { target.copy_from_nonoverlapping(values.map(|row| row[lane]).as_ptr().cast(), BYTES) };
        }
        Ok(Step::Next)
    }
}

fn transfer(access: Access, modifiers: &[&str], kind: &str, operands: &mut Operands) -> Decoded {
    const KNOWN: [&str; 10] =
        ["global", "shared", "local", "param", "volatile", "nc", "v2", "v4", "L1::no_allocate", "L2::128B"];
    let (value, address) = if access == Access::Read { (0, 1) } else { (1, 0) };
    let (registers, element_bytes) = (operands.vector(value)?, kind[1..].parse::<usize>()? / 8);
    let is_short = element_bytes < 4 && (registers.len() > 1 || kind.starts_with('s') || element_bytes < 2);
    if is_short || !modifiers.iter().all(|modifier| KNOWN.contains(modifier)) {
        return Ok(None);
    }
    let rows = registers.iter().flat_map(|&slot| [slot, slot.high()].into_iter().take(element_bytes.div_ceil(4)));
    let transfer = Transfer {
        address: operands.address(address)?,
        window: if modifiers.contains(&"shared") { SHARED_WINDOW } else { 0 },
        rows: rows.collect(),
        may_be_hoisted: modifiers.contains(&"nc"),
    };
    let run = match (access, element_bytes * registers.len()) {
        (Access::Read, 2) => Transfer::load::<2>,
        (Access::Read, 4) => Transfer::load::<4>,
        (Access::Read, 8) => Transfer::load::<8>,
        (Access::Read, 16) => Transfer::load::<16>,
        (Access::Write, 2) => Transfer::store::<2>,
        (Access::Write, 4) => Transfer::store::<4>,
        (Access::Write, 8) => Transfer::store::<8>,
        (Access::Write, 16) => Transfer::store::<16>,
        _ => return Ok(None),
    };
    // A load of 32 bits into a register of 64 extends the value.
    let target = operands.at(value)?;
    let extends = access == Access::Read && element_bytes == 4 && matches!(target, Operand::Name(_));
    let extended = (extends && operands.names.is_wide(target)).then_some((registers[0], kind == "s32"));
    effect(move |warp, cluster, mask| {
        let step = run(&transfer, warp, cluster, mask);
        if let Some((slot, is_signed)) = extended {
            let high = warp.registers.get(slot).map(|low: i32| if is_signed { low >> 31 } else { 0 });
            warp.registers.set(slot.high(), mask, high);
        }
        step
    })
}

fn atomic(space: &str, update: fn(u32, u32) -> u32, operands: &mut Operands) -> Decoded {
    let (target, address, operand) = (operands.slot(0)?, operands.address(1)?, operands.slot(2)?);
    let window = if space == "shared" { SHARED_WINDOW } else { 0 };
    effect(move |warp, cluster, mask| {
        let (addresses, mut values) = (address.get(&warp.registers), *warp.registers.row(operand));
        for lane in lanes_of(mask) {
            locate(warp, cluster, lane, window + addresses[lane], 4, Access::Read)?;
            let word = locate(warp, cluster, lane, window + addresses[lane], 4, Access::Write)?.cast::<u32>();
            // SAFETY: `locate` has checked these bytes.
            unsafe {
                let old = word.read_unaligned();
                word.write_unaligned(update(old, values[lane]));
                values[lane] = old;
            }
        }
        warp.registers.set(target, mask, values);
        Ok(Step::Next)
    })
}

/// The source is read at once, which is as early as it may be. The target is locked until the copy is waited for.
fn copy_async(operands: &mut Operands) -> Decoded {
    ensure!(operands.number(2)? == COPY_BYTES as u64, "it is implemented for {COPY_BYTES} bytes");
    let (target, source, source_bytes) = (operands.address(0)?, operands.address(1)?, operands.slot(3)?);
    effect(move |warp, cluster, mask| {
        let (targets, sources) = (target.get(&warp.registers), source.get(&warp.registers));
        for lane in lanes_of(mask) {
            let (target, len) = (targets[lane] as usize, warp.registers.row(source_bytes)[lane] as usize);
            if len > COPY_BYTES || !(target as u64 | sources[lane]).is_multiple_of(COPY_BYTES as u64) {
                bail!("a misaligned copy of {len} bytes, from {:#x} to {target:#x}", sources[lane]);
            }
            let bytes = cluster.blocks[warp.rank].shared.write(target, COPY_BYTES, IN_FLIGHT)?;
            bytes.fill(0);
            if len > 0 {
                let source = cluster.global.access(sources[lane], len, Access::Read, warp.has_waited)?;
                // SAFETY: `access` has checked these bytes. A copy of constant length is inlined.
                unsafe {
                    match len {
                        COPY_BYTES => source.copy_to_nonoverlapping(bytes.as_mut_ptr(), COPY_BYTES),
                        _ => source.copy_to_nonoverlapping(bytes.as_mut_ptr(), len),
                    }
                }
            }
            warp.copies.issue(lane, target);
        }
        Ok(Step::Next)
    })
}

/// It moves nothing here, but its bytes must be whole, aligned chunks of one allocation.
fn prefetch_bulk(operands: &mut Operands) -> Decoded {
    let (source, bytes) = (operands.address(0)?, operands.slot(1)?);
    effect(move |warp, cluster, mask| {
        for lane in lanes_of(mask) {
            let (address, len) = (source.get(&warp.registers)[lane], warp.registers.row(bytes)[lane]);
            let is_aligned = len > 0 && (address | u64::from(len)).is_multiple_of(COPY_BYTES as u64);
            ensure!(is_aligned, "a misaligned prefetch of {len} bytes, at {address:#x}");
            cluster.global.access(address, len as usize, Access::Read, true)?;
        }
        Ok(Step::Next)
    })
}

pub fn decode(opcode: &[&str], operands: &mut Operands) -> Decoded {
    match *opcode {
        ["ld", ref modifiers @ .., kind] => transfer(Access::Read, modifiers, kind, operands),
        ["st", ref modifiers @ .., kind] => transfer(Access::Write, modifiers, kind, operands),
        ["atom", space, "add", "u32"] => atomic(space, u32::wrapping_add, operands),
        ["atom", space, "inc", "u32"] => atomic(space, |old, most| if old >= most { 0 } else { old + 1 }, operands),
        // A prefetch never faults, and blocks run one after the other, so these change nothing.
        ["prefetch", ..] | ["membar", "gl"] | ["fence", "sc", "gpu"] => compute(|_, _| {}),
        ["cp", "async", "bulk", "prefetch", "L2", "global"] => prefetch_bulk(operands),
        ["cp", "async", "cg", "shared", "global"] => copy_async(operands),
        ["cp", "async", "commit_group"] => effect(|warp, _, mask| {
            warp.copies.commit(mask);
            Ok(Step::Next)
        }),
        ["cp", "async", "wait_group"] => {
            let newest = operands.number(0)? as u32;
            effect(move |warp, cluster, mask| {
                let Some(targets) = warp.copies.take_due(mask, newest, &mut warp.may_complete) else {
                    return Ok(Step::Retry(Wait::OwnWork));
                };
                let shared = &mut cluster.blocks[warp.rank].shared;
                targets.into_iter().for_each(|at| shared.set_state(at..at + COPY_BYTES, written_by(warp.index)));
                Ok(Step::Next)
            })
        }
        _ => Ok(None),
    }
}
