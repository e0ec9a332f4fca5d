//! Warpgroup products. Each warp computes its own 16 rows, and only when it waits for them.
//!
//! Until then its accumulator's registers hold NaNs that name their place in a buffer. The compiler may move those to
//! other registers, so a wait looks for them in all.

use std::array::from_fn;
use std::sync::LazyLock;

use anyhow::{Result, ensure};

use super::scalar::unpack_bf16;
use super::{AsyncGroups, Decoded, Operands, Step, collective};
use crate::ptx::Operand;
use crate::registers::{ALL_LANES, LANES, Lanes, Registers, Slot};
use crate::shared::{Proxy, SharedMemory, swizzle};
use crate::warp::{Wait, Warp};

const ROWS: usize = 16;
/// Of each row of A and of B.
const DEPTH_BYTES: usize = 32;
/// A NaN. Its second byte numbers an accumulator, and its first a register of that.
const PENDING: u32 = 0x7fe7_0000;

/// One column of a warp's rows.
type Column = [f32; ROWS];

static E4M3: LazyLock<[f32; 256]> = LazyLock::new(|| {
    from_fn(|code| {
        let (exponent, mantissa) = (code as i32 >> 3 & 15, (code & 7) as f32);
        let magnitude = if exponent == 0 { mantissa / 512.0 } else { (8.0 + mantissa) * 2f32.powi(exponent - 10) };
        if code & 127 == 127 {
            f32::NAN
        } else if code < 128 {
            magnitude
        } else {
            -magnitude
        }
    })
});

/// A matrix in shared memory, with the 128-byte swizzle.
#[derive(Clone, Copy)]
struct Descriptor {
    start: usize,
    leading_bytes: usize,
    stride_bytes: usize,
}

impl Descriptor {
    fn new(lanes: Lanes<u64>) -> Result<Self> {
        let bits = lanes[0];
        ensure!(lanes == [bits; LANES], "the lanes have different descriptors");
        ensure!(bits >> 46 == 1 << 16, "the descriptor {bits:#x} has no 128-byte swizzle, and no other is implemented");
        let field = |first: u32| 16 * (bits >> first & 0x3fff) as usize;
        Ok(Self { start: field(0), leading_bytes: field(16), stride_bytes: field(32) })
    }

    /// 16 bytes of one of its rows of 128.
    #[inline(always)]
    fn chunk(self, shared: &SharedMemory, row: usize, byte: usize) -> Result<&[u8]> {
        shared.read(swizzle(self.start + row / 8 * self.stride_bytes + row % 8 * 128 + byte, 128), 16, Proxy::Async)
    }

    #[inline(always)]
    fn k_major_row(self, shared: &SharedMemory, row: usize) -> Result<[u8; DEPTH_BYTES]> {
        let mut bytes = [0; DEPTH_BYTES];
        bytes[..16].copy_from_slice(self.chunk(shared, row, 0)?);
        bytes[16..].copy_from_slice(self.chunk(shared, row, 16)?);
        Ok(bytes)
    }

    /// The inputs of eight columns from `first` on, of a bf16 matrix whose rows are inputs.
    fn mn_major_columns(self, shared: &SharedMemory, first: usize) -> Result<[[u8; DEPTH_BYTES]; 8]> {
        let (mut columns, part) =
            ([[0; DEPTH_BYTES]; 8], Self { start: self.start + first / 64 * self.leading_bytes, ..self });
        for input in 0..DEPTH_BYTES / 2 {
            for (column, element) in
                columns.iter_mut().zip(part.chunk(shared, input, first % 64 * 2)?.as_chunks::<2>().0)
            {
                column[2 * input..][..2].copy_from_slice(element);
            }
        }
        Ok(columns)
    }
}

enum Left {
    Shared(Descriptor),
    Registers(Box<[[u8; DEPTH_BYTES]; ROWS]>),
}

struct Product {
    accumulator: usize,
    a: Left,
    b: Descriptor,
    is_fp8: bool,
    is_mn_major: bool,
    accumulates: bool,
}

#[inline(always)]
fn bf16_values(bytes: &[u8; DEPTH_BYTES]) -> [f32; 16] {
    from_fn(|index| unpack_bf16(u16::from_le_bytes([bytes[2 * index], bytes[2 * index + 1]]).into())[0])
}

#[inline(always)]
fn power_of_two(value: f32) -> f32 {
    f32::from_bits(value.to_bits() & 0x7f80_0000)
}

/// Hopper aligns the 32 products and the old sum to the largest exponent among them, and keeps 13 bits below it.
#[inline(always)]
fn add_truncated(sums: &mut Column, a: &[Column; DEPTH_BYTES], b: &[f32; DEPTH_BYTES]) {
    const FRACTION_BITS: u32 = 13;
    let mut largest = sums.map(|sum| power_of_two(sum).to_bits().max(1e-30f32.to_bits()));
    for (a, &b) in a.iter().zip(b) {
        largest = from_fn(|row| largest[row].max((power_of_two(a[row]) * power_of_two(b)).to_bits()));
    }
    let scales = largest.map(|largest| (1 << FRACTION_BITS) as f32 / power_of_two(f32::from_bits(largest)));
    let mut units: Column = from_fn(|row| (sums[row] * scales[row]).trunc());
    for (a, &b) in a.iter().zip(b) {
        units = from_fn(|row| units[row] + (a[row] * b * scales[row]).trunc());
    }
    *sums = from_fn(|row| f32::from_bits((units[row] / scales[row]).to_bits() & !0 << (23 - FRACTION_BITS)));
}

impl Product {
    /// `first_row` is the warp's, among the warpgroup's 64.
    fn compute(&self, shared: &SharedMemory, first_row: usize, sums: &mut [Column]) -> Result<()> {
        let (mut a, e4m3) = ([[0.0; ROWS]; DEPTH_BYTES], &*E4M3);
        for row in 0..ROWS {
            let bytes = match &self.a {
                Left::Shared(matrix) => matrix.k_major_row(shared, first_row + row)?,
                Left::Registers(rows) => rows[row],
            };
            match self.is_fp8 {
                true => a.iter_mut().zip(bytes).for_each(|(inputs, code)| inputs[row] = e4m3[usize::from(code)]),
                false => a.iter_mut().zip(bf16_values(&bytes)).for_each(|(inputs, value)| inputs[row] = value),
            }
        }
        if !self.accumulates {
            sums.fill([0.0; ROWS]);
        }
        for (first, sums) in (0..).step_by(8).zip(sums.as_chunks_mut::<8>().0) {
            let mut b = [[0; DEPTH_BYTES]; 8];
            match self.is_mn_major {
                true => b = self.b.mn_major_columns(shared, first)?,
                false => {
                    (0..8).try_for_each(|index| self.b.k_major_row(shared, first + index).map(|row| b[index] = row))?
                }
            }
            for (sums, b) in sums.iter_mut().zip(&b) {
                match self.is_fp8 {
                    true => add_truncated(sums, &a, &b.map(|code| e4m3[usize::from(code)])),
                    false => add_bf16(sums, &a, &bf16_values(b)),
                }
            }
        }
        Ok(())
    }
}

/// Not inlined, so that it is vectorised along the rows.
#[inline(never)]
fn add_bf16(sums: &mut Column, a: &[Column; DEPTH_BYTES], b: &[f32; 16]) {
    *sums = a.iter().zip(b).fold(*sums, |sums, (a, &b)| from_fn(|row| a[row].mul_add(b, sums[row])));
}

/// The row and the column that a lane holds in an accumulator's register number `index`.
#[inline(always)]
fn place(index: usize, lane: usize) -> (usize, usize) {
    (lane / 4 + 8 * (index / 2 % 2), 8 * (index / 4) + 2 * (lane % 4) + index % 2)
}

#[derive(Default)]
struct Accumulator {
    sums: Vec<Column>,
    /// With none under way, the buffer is free.
    products: usize,
}

#[derive(Default)]
pub struct Wgmmas {
    groups: AsyncGroups<Product>,
    accumulators: Vec<Accumulator>,
    /// Whether `wgmma.fence` has run since the last wait, after which the kernel may have touched the registers.
    is_fenced: bool,
}

impl Wgmmas {
    pub fn is_idle(&self) -> bool {
        self.groups.is_empty()
    }

    /// The number of the accumulator that is in these registers, or that they are now moved to.
    fn accumulator(&mut self, registers: &mut Registers, slots: &[Slot]) -> Result<usize> {
        let first = registers.row(slots[0])[0];
        let is_busy = |number: &usize| self.accumulators.get(*number).is_some_and(|held| held.products > 0);
        let pending = |number: usize, index: usize| PENDING | (number << 8 | index) as u32;
        if let Some(number) =
            Some((first >> 8 & 0xff) as usize).filter(|number| first >> 16 == PENDING >> 16 && is_busy(number))
        {
            let is_whole =
                slots.iter().enumerate().all(|(index, &slot)| registers.row(slot)[0] == pending(number, index));
            ensure!(is_whole, "an accumulator was written while a wgmma was using it");
            return Ok(number);
        }
        ensure!(self.is_fenced, "a wgmma takes over registers with no wgmma.fence before it");
        let number = (0..).find(|number| !is_busy(number)).unwrap_or_default();
        self.accumulators.resize_with(self.accumulators.len().max(number + 1), Accumulator::default);
        let sums = &mut self.accumulators[number].sums;
        sums.resize(2 * slots.len(), [0.0; ROWS]);
        for (index, &slot) in slots.iter().enumerate() {
            for (lane, value) in registers.get(slot).into_iter().enumerate() {
                let (row, column) = place(index, lane);
                sums[column][row] = value;
            }
            registers.set(slot, ALL_LANES, [pending(number, index); LANES]);
        }
        Ok(number)
    }
}

fn issue(operands: &mut Operands, is_fp8: bool) -> Decoded {
    let (sums, b, accumulates) = (operands.vector(0)?, operands.slot(2)?, operands.slot(3)?);
    let (a, a_in_registers) = (operands.vector(1)?, matches!(operands.at(1)?, Operand::List(_)));
    let flags = (4..operands.list.len()).map(|index| operands.number(index)).collect::<Result<Vec<_>>>()?;
    let is_mn_major = match (&flags[..], a_in_registers) {
        ([1, 1] | [1, 1, 0], _) | ([1, 1, 0, 0], false) => false,
        ([1, 1, 1], true) | ([1, 1, 0, 1], false) => true,
        _ => return Ok(None),
    };
    collective(move |warp, _| {
        let Warp { registers, wgmmas, .. } = warp;
        let fragment_byte = |row: usize, byte: usize| {
            registers.row(a[byte / 16 * 2 + row / 8])[row % 8 * 4 + byte % 16 / 4].to_le_bytes()[byte % 4]
        };
        let product = Product {
            a: match a_in_registers {
                true => Left::Registers(Box::new(from_fn(|row| from_fn(|byte| fragment_byte(row, byte))))),
                false => Left::Shared(Descriptor::new(registers.get(a[0]))?),
            },
            b: Descriptor::new(registers.get(b))?,
            accumulates: registers.row(accumulates)[0] != 0,
            accumulator: wgmmas.accumulator(registers, &sums)?,
            is_fp8,
            is_mn_major,
        };
        wgmmas.accumulators[product.accumulator].products += 1;
        wgmmas.groups.issue(0, product);
        Ok(Step::Next)
    })
}

fn wait(newest: u32) -> Decoded {
    collective(move |warp, cluster| {
        let Some(products) = warp.wgmmas.groups.take_due(ALL_LANES, newest, &mut warp.may_complete) else {
            return Ok(Step::Retry(Wait::OwnWork));
        };
        warp.wgmmas.is_fenced = false;
        for product in products {
            let accumulator = &mut warp.wgmmas.accumulators[product.accumulator];
            product.compute(&cluster.blocks[warp.rank].shared, warp.index % 4 * ROWS, &mut accumulator.sums)?;
            accumulator.products -= 1;
            let rows = if accumulator.products == 0 { cluster.kernel.register_rows } else { 0 };
            for row in &mut warp.registers.rows[..rows] {
                let index = row.0[0].wrapping_sub(PENDING | (product.accumulator as u32) << 8) as usize;
                if index < accumulator.sums.len() / 2 {
                    let sum = |(row, column): (usize, usize)| accumulator.sums[column][row];
                    row.0 = from_fn(|lane| sum(place(index, lane)).to_bits());
                }
            }
        }
        Ok(Step::Next)
    })
}

pub fn decode(opcode: &[&str], operands: &mut Operands) -> Decoded {
    match *opcode {
        ["wgmma", "mma_async", "sync", "aligned", _, "f32", "bf16", "bf16"] => issue(operands, false),
        ["wgmma", "mma_async", "sync", "aligned", _, "f32", "e4m3", "e4m3"] => issue(operands, true),
        ["wgmma", "fence", "sync", "aligned"] => collective(|warp, _| {
            warp.wgmmas.is_fenced = true;
            Ok(Step::Next)
        }),
        ["wgmma", "commit_group", "sync", "aligned"] => collective(|warp, _| {
            warp.wgmmas.groups.commit(1);
            Ok(Step::Next)
        }),
        ["wgmma", "wait_group", "sync", "aligned"] => wait(operands.number(0)? as u32),
        _ => Ok(None),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The relative L2 error of sums of 12,288 products of e4m3 values, which are normal with this mean, and their mean
    /// ratio to the exact ones. Every `run` steps, the sum moves to an f32 register.
    fn error_and_ratio(mean: f32, run: usize) -> (f64, f64) {
        let mut random = fastrand::Rng::with_seed(0);
        let mut sample = || {
            let value = 64.0 * (mean + (0..12).map(|_| random.f32()).sum::<f32>() - 6.0);
            f32::from_bits((value.to_bits() + (1 << 19)) & !0 << 20)
        };
        let (mut found, mut exact) = ([[0f64; ROWS]; 8], [[0f64; ROWS]; 8]);
        for (found, exact) in found.iter_mut().zip(&mut exact) {
            for _ in 0..12_288 / DEPTH_BYTES / run {
                let mut sums = [0.0; ROWS];
                for _ in 0..run {
                    let (a, b) = (from_fn(|_| from_fn(|_| sample())), from_fn(|_| sample()));
                    add_truncated(&mut sums, &a, &b);
                    (0..ROWS).for_each(|row| exact[row] += (0..32).map(|k| f64::from(a[k][row] * b[k])).sum::<f64>());
                }
                (0..ROWS).for_each(|row| found[row] += f64::from(sums[row]));
            }
        }
        let pairs = || found.as_flattened().iter().zip(exact.as_flattened());
        let [errors, squares, products] = [|x: f64, y: f64| (x - y).powi(2), |_, y| y * y, |x, y| x * y]
            .map(|term: fn(f64, f64) -> f64| pairs().map(|(&x, &y)| term(x, y)).sum::<f64>());
        ((errors / squares).sqrt(), products / squares)
    }

    /// An H100 gave an error of 2.6e-3 with no mean, sums 10% too small with one, and 1.2e-4 or less with promotion.
    #[test]
    fn fp8_sums_are_as_wrong_as_an_h100s() {
        let [centred, offset, promoted] =
            [(0.0, 384), (1.0, 384), (0.0, 4)].map(|(mean, run)| error_and_ratio(mean, run));
        println!("{centred:?} {offset:?} {promoted:?}");
        assert!((1.8e-3..3.6e-3).contains(&centred.0), "{centred:?}");
        assert!((0.87..0.93).contains(&offset.1), "{offset:?}");
        assert!((0.8e-4..1.8e-4).contains(&promoted.0), "{promoted:?}");
    }
}
