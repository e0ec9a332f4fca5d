//! A warp's registers. An instruction works on all 32 lanes at once, which the compiler vectorises.

use std::array::from_fn;

pub const LANES: usize = 32;
pub type Lanes<T> = [T; LANES];
/// A bit for each lane.
pub type Mask = u32;
pub const ALL_LANES: Mask = !0;

#[derive(Clone, Copy, Default)]
#[repr(align(64))]
pub struct Row(pub Lanes<u32>);

/// Where an operand lies. One of 64 bits has its high half in the next row.
#[derive(Clone, Copy, PartialEq)]
pub struct Slot(pub u32);

impl Slot {
    /// Marks a row of the kernel's constants.
    pub const CONSTANT: u32 = 1 << 31;
    /// Takes what is written to `_`.
    pub const SINK: Self = Self(0);
    /// These follow the sink. A clock that stands still never times out.
    pub const SPECIAL: [&str; 10] = [
        "%tid.x",
        "%ntid.x",
        "%ctaid.x",
        "%ctaid.y",
        "%ctaid.z",
        "%nctaid.x",
        "%nctaid.y",
        "%nctaid.z",
        "%clock64",
        "",
    ];

    pub fn high(self) -> Self {
        Self(self.0 + 1)
    }
}

pub fn lanes_of(mask: Mask) -> impl Iterator<Item = usize> {
    let rest = std::iter::successors(Some(mask), |mask| Some(mask & mask.wrapping_sub(1)));
    rest.take_while(|&mask| mask != 0).map(|mask| mask.trailing_zeros() as usize % LANES)
}

#[derive(Default)]
pub struct Registers {
    pub rows: Vec<Row>,
    pub constants: &'static [Row],
}

impl Registers {
    #[inline(always)]
    pub fn row(&self, slot: Slot) -> &Lanes<u32> {
        let rows = if slot.0 & Slot::CONSTANT == 0 { &self.rows[..] } else { self.constants };
        &rows[(slot.0 & !Slot::CONSTANT) as usize].0
    }

    #[inline(always)]
    fn set_row(&mut self, slot: Slot, mask: Mask, values: Lanes<u32>) {
        let row = &mut self.rows[slot.0 as usize].0;
        if mask == ALL_LANES {
            *row = values;
        } else {
            for (lane, (old, new)) in row.iter_mut().zip(values).enumerate() {
                *old = if mask & 1 << lane != 0 { new } else { *old };
            }
        }
    }

    #[inline(always)]
    pub fn get<T: Value>(&self, slot: Slot) -> Lanes<T> {
        let low = self.row(slot);
        let high = if size_of::<T>() == 8 { self.row(slot.high()) } else { low };
        from_fn(|lane| T::from_bits(u64::from(low[lane]) | u64::from(high[lane]) << 32))
    }

    #[inline(always)]
    pub fn set<T: Value>(&mut self, slot: Slot, mask: Mask, values: Lanes<T>) {
        self.set_row(slot, mask, from_fn(|lane| values[lane].bits() as u32));
        if size_of::<T>() == 8 {
            self.set_row(slot.high(), mask, from_fn(|lane| (values[lane].bits() >> 32) as u32));
        }
    }

    /// The lanes in which a predicate holds.
    #[inline(always)]
    pub fn mask(&self, slot: Slot) -> Mask {
        self.row(slot).iter().enumerate().fold(0, |mask, (lane, &value)| mask | if value != 0 { 1 << lane } else { 0 })
    }
}

/// A type that a register can hold.
pub trait Value: Copy + 'static {
    fn from_bits(bits: u64) -> Self;
    fn bits(self) -> u64;
}

macro_rules! values {
    ($($type:ty: $from:expr, $to:expr;)+) => {$(
        impl Value for $type {
            #[inline(always)]
            fn from_bits(bits: u64) -> Self {
                $from(bits)
            }

            #[inline(always)]
            fn bits(self) -> u64 {
                $to(self)
            }
        }
    )+};
}

values! {
    bool: |bits| bits as u32 != 0, u64::from;
    u16: |bits| bits as u16, u64::from;
    i16: |bits| bits as i16, |value| u64::from(value as u16);
    u32: |bits| bits as u32, u64::from;
    i32: |bits| bits as i32, |value| u64::from(value as u32);
    u64: |bits| bits, |value| value;
    i64: |bits| bits as i64, |value| value as u64;
    f32: |bits| f32::from_bits(bits as u32), |value: f32| u64::from(value.to_bits());
    f64: f64::from_bits, f64::to_bits;
}
