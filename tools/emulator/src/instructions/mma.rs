//! A warp's tensor-core product, and the moves of its fragments to and from shared memory.

use std::array::from_fn;

use super::memory::locate;
use super::scalar::unpack_bf16;
use super::{Decoded, Operands, Step, collective};
use crate::global::{Access, SHARED_WINDOW};
use crate::registers::{ALL_LANES, LANES, Lanes};

/// Each lane gives the address of one row of an 8 x 8 matrix.
const ROW_BYTES: usize = 16;

/// A row of the 16 x 8 product has its even columns first, as the accumulator's registers do.
type ProductRow = [f32; 8];

/// Adds the eight inputs of one register of `b` to eight rows. Lane `l` has inputs 2 (`l` % 4) and the next, of row or
/// column `l` / 4. These are plain loops, since `array::map` would not be inlined and vectorised.
#[inline(always)]
fn accumulate(sums: &mut [ProductRow; 8], a: &Lanes<u32>, b: &[[ProductRow; 2]; 4]) {
    let mut inputs = [[0.0; LANES]; 2];
    for lane in 0..LANES {
        [inputs[0][lane], inputs[1][lane]] = unpack_bf16(a[lane]);
    }
    for (pair, b) in b.iter().enumerate() {
        for (inputs, b) in inputs.iter().zip(b) {
            for (row, sums) in sums.iter_mut().enumerate() {
                sums.iter_mut().zip(b).for_each(|(sum, b)| *sum = inputs[4 * row + pair].mul_add(*b, *sum));
            }
        }
    }
}

#[inline(always)]
fn right_operand(b: &Lanes<u32>) -> [[ProductRow; 2]; 4] {
    let mut rows = [[[0.0; 8]; 2]; 4];
    for (pair, [low, high]) in rows.iter_mut().enumerate() {
        for (place, column) in [0, 2, 4, 6, 1, 3, 5, 7].into_iter().enumerate() {
            [low[place], high[place]] = unpack_bf16(b[4 * column + pair]);
        }
    }
    rows
}

fn multiply(operands: &mut Operands) -> Decoded {
    let (d, a, b) = (operands.array::<4>(0)?, operands.array::<4>(1)?, operands.array::<2>(2)?);
    let c = operands.array::<4>(3)?;
    collective(move |warp, _| {
        let registers = &mut warp.registers;
        let b = [right_operand(registers.row(b[0])), right_operand(registers.row(b[1]))];
        let mut results = [[0f32; LANES]; 4];
        // The upper eight rows, and then the lower.
        for (half, results) in results.as_chunks_mut::<2>().0.iter_mut().enumerate() {
            let mut sums = [[0.0; 8]; 8];
            let (even, odd) = (registers.get::<f32>(c[2 * half]), registers.get::<f32>(c[2 * half + 1]));
            for (row, sums) in sums.iter_mut().enumerate() {
                sums[..4].copy_from_slice(&even[4 * row..][..4]);
                sums[4..].copy_from_slice(&odd[4 * row..][..4]);
            }
            accumulate(&mut sums, registers.row(a[half]), &b[0]);
            accumulate(&mut sums, registers.row(a[2 + half]), &b[1]);
            for (row, sums) in sums.iter().enumerate() {
                results[0][4 * row..][..4].copy_from_slice(&sums[..4]);
                results[1][4 * row..][..4].copy_from_slice(&sums[4..]);
            }
        }
        d.iter().zip(&results).for_each(|(&slot, &sums)| registers.set(slot, ALL_LANES, sums));
        Ok(Step::Next)
    })
}

fn transposed(matrix: Lanes<u32>) -> Lanes<u32> {
    let element = |row: usize, column: usize| matrix[4 * row + column / 2] >> (16 * (column % 2)) & 0xffff;
    from_fn(|lane| element(lane % 4 * 2, lane / 4) | element(lane % 4 * 2 + 1, lane / 4) << 16)
}

/// `ldmatrix` or `stmatrix`, of four matrices.
fn move_matrices(operands: &mut Operands, access: Access, transposes: bool) -> Decoded {
    let (value, address) = if access == Access::Read { (0, 1) } else { (1, 0) };
    let (slots, address) = (operands.array::<4>(value)?, operands.address(address)?);
    collective(move |warp, cluster| {
        let (addresses, mut matrices) = (address.get(&warp.registers), slots.map(|slot| *warp.registers.row(slot)));
        for (lane, row) in (0..LANES).zip(matrices.as_flattened_mut().as_chunks_mut::<4>().0) {
            let memory = locate(warp, cluster, lane, SHARED_WINDOW + addresses[lane], ROW_BYTES, access)?.cast();
            // SAFETY: `locate` has checked these bytes.
            match access {
                Access::Read => *row = unsafe { std::ptr::read_unaligned(memory) },
                Access::Write => unsafe { std::ptr::write_unaligned(memory, *row) },
            }
        }
        for (slot, matrix) in slots.into_iter().zip(matrices).filter(|_| access == Access::Read) {
            warp.registers.set(slot, ALL_LANES, if transposes { transposed(matrix) } else { matrix });
        }
        Ok(Step::Next)
    })
}

pub fn decode(opcode: &[&str], operands: &mut Operands) -> Decoded {
    match *opcode {
        ["mma", "sync", "aligned", "m16n8k16", "row", "col", "f32", "bf16", "bf16", "f32"] => multiply(operands),
        ["ldmatrix", "sync", "aligned", "m8n8", "x4", "shared", "b16"] => move_matrices(operands, Access::Read, false),
        ["ldmatrix", "sync", "aligned", "m8n8", "x4", "trans", "shared", "b16"] => {
            move_matrices(operands, Access::Read, true)
        }
        ["stmatrix", "sync", "aligned", "m8n8", "x4", "shared", "b16"] => move_matrices(operands, Access::Write, false),
        _ => Ok(None),
    }
}
