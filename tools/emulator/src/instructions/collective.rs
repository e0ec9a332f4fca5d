//! Shuffles, votes and reductions. They are implemented for whole warps, which is all that the kernels use.

use std::array::from_fn;

use anyhow::ensure;

use super::{Decoded, Operands, Step, collective};
use crate::registers::{ALL_LANES, LANES, Registers, Slot};

/// `members` is the operand that names the lanes which take part.
fn whole_warp(members: Slot, run: impl Fn(&mut Registers) + Send + Sync + 'static) -> Decoded {
    collective(move |warp, _| {
        ensure!(*warp.registers.row(members) == [ALL_LANES; LANES], "a mask of only some lanes is not implemented");
        run(&mut warp.registers);
        Ok(Step::Next)
    })
}

/// `source` gives a lane's source from its own number and its operand. A lane whose source is past the end keeps its
/// own value.
fn shuffle(operands: &mut Operands, source: impl Fn(u32, u32) -> u32 + Send + Sync + 'static) -> Decoded {
    let (targets, value, operand, clamp) =
        (operands.vector(0)?, operands.slot(1)?, operands.slot(2)?, operands.slot(3)?);
    let members = operands.slot(4)?;
    collective(move |warp, _| {
        let registers = &mut warp.registers;
        let is_whole = *registers.row(members) == [ALL_LANES; LANES] && *registers.row(clamp) == [31; LANES];
        ensure!(is_whole, "a shuffle among only some lanes is not implemented");
        let (values, operands) = (*registers.row(value), registers.row(operand));
        let sources: [usize; LANES] = from_fn(|lane| source(lane as u32, operands[lane] & 31) as usize);
        registers.set(targets[0], ALL_LANES, from_fn(|lane| *values.get(sources[lane]).unwrap_or(&values[lane])));
        if let Some(&is_inside) = targets.get(1) {
            registers.set(is_inside, ALL_LANES, sources.map(|source| source < LANES));
        }
        Ok(Step::Next)
    })
}

fn reduce(operands: &mut Operands, combine: fn(u32, u32) -> u32) -> Decoded {
    let [target, value, members] = operands.slots()?;
    whole_warp(members, move |registers| {
        let values = registers.row(value);
        let result = values.iter().copied().fold(values[0], combine);
        registers.set(target, ALL_LANES, [result; LANES]);
    })
}

pub fn decode(opcode: &[&str], operands: &mut Operands) -> Decoded {
    match *opcode {
        ["shfl", "sync", "idx", "b32"] => shuffle(operands, |_, index| index),
        ["shfl", "sync", "bfly", "b32"] => shuffle(operands, |lane, bits| lane ^ bits),
        ["shfl", "sync", "down", "b32"] => shuffle(operands, |lane, distance| lane + distance),
        ["vote", "sync", "all", "pred"] | ["redux", "sync", "min", "u32"] => reduce(operands, u32::min),
        ["vote", "sync", "any", "pred"] | ["redux", "sync", "max", "u32"] => reduce(operands, u32::max),
        ["bar", "warp", "sync"] => whole_warp(operands.slot(0)?, |_| {}),
        ["elect", "sync"] => {
            // PTX promises the same lane every time, but not which. A kernel that counts on the first fails here.
            const ELECTED: usize = 13;
            let [number, is_elected] = operands.array(0)?;
            whole_warp(operands.slot(1)?, move |registers| {
                registers.set(number, ALL_LANES, [ELECTED as u32; LANES]);
                registers.set(is_elected, ALL_LANES, from_fn(|lane| lane == ELECTED));
            })
        }
        ["setmaxnreg", "inc" | "dec", "sync", "aligned", "u32"] => collective(|_, _| Ok(Step::Next)),
        _ => Ok(None),
    }
}
