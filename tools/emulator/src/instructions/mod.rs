//! Turns each statement into a closure. Every file here knows one family of instructions.

mod barrier;
mod collective;
mod memory;
mod mma;
mod scalar;
mod tma;
mod wgmma;

use anyhow::{Context, Result, bail};

pub use self::tma::TensorStore;
pub use self::wgmma::Wgmmas;
use crate::cluster::Cluster;
use crate::kernel::Names;
use crate::ptx::{Operand, Statement};
use crate::registers::{LANES, Lanes, Mask, Registers, Slot, lanes_of};
use crate::warp::{Wait, Warp};

/// What the lanes that ran an instruction do next.
pub enum Step {
    Next,
    Jump(usize),
    Exit,
    /// They wait, and then run the instruction again.
    Retry(Wait),
}

type Compute = Box<dyn Fn(&mut Registers, Mask) + Send + Sync>;
type Effect = Box<dyn Fn(&mut Warp, &mut Cluster, Mask) -> Result<Step> + Send + Sync>;

pub enum Operation {
    /// It touches only registers, and cannot fail.
    Compute(Compute),
    Effect(Effect),
    /// An effect that all 32 lanes must reach together.
    Collective(Effect),
    Branch(usize),
}

/// A family's answer: nothing if the opcode is not one of its own.
type Decoded = Result<Option<Operation>>;

fn compute(run: impl Fn(&mut Registers, Mask) + Send + Sync + 'static) -> Decoded {
    Ok(Some(Operation::Compute(Box::new(run))))
}

fn effect(run: impl Fn(&mut Warp, &mut Cluster, Mask) -> Result<Step> + Send + Sync + 'static) -> Decoded {
    Ok(Some(Operation::Effect(Box::new(run))))
}

fn collective(run: impl Fn(&mut Warp, &mut Cluster) -> Result<Step> + Send + Sync + 'static) -> Decoded {
    Ok(Some(Operation::Collective(Box::new(move |warp, cluster, _| run(warp, cluster)))))
}

pub fn decode(statement: &Statement, names: &mut Names) -> Result<Operation> {
    let opcode: Vec<_> = statement.opcode.split('.').collect();
    let mut operands = Operands { list: &statement.operands, names };
    let families =
        [scalar::decode, memory::decode, collective::decode, barrier::decode, mma::decode, wgmma::decode, tma::decode];
    let decoded = families.into_iter().find_map(|family| family(&opcode, &mut operands).transpose());
    decoded.context("this instruction is not implemented")?
}

#[derive(Clone, Copy)]
struct Address {
    base: Slot,
    is_wide: bool,
    offset: i64,
}

impl Address {
    #[inline(always)]
    fn get(self, registers: &Registers) -> Lanes<u64> {
        match self.is_wide {
            true => registers.get(self.base).map(|base: u64| base.wrapping_add_signed(self.offset)),
            false => registers.get(self.base).map(|base: u32| base.wrapping_add_signed(self.offset as i32).into()),
        }
    }
}

struct Operands<'a, 'names> {
    list: &'a [Operand],
    names: &'a mut Names<'names>,
}

impl<'a> Operands<'a, '_> {
    fn at(&self, index: usize) -> Result<&'a Operand> {
        self.list.get(index).context("an operand is missing")
    }

    fn slot(&mut self, index: usize) -> Result<Slot> {
        self.names.slot(self.at(index)?)
    }

    /// All operands, of which there must be `N`.
    fn slots<const N: usize>(&mut self) -> Result<[Slot; N]> {
        let slots = (0..self.list.len()).map(|index| self.slot(index)).collect::<Result<Vec<_>>>()?;
        slots.try_into().ok().with_context(|| format!("it is implemented for {N} operands"))
    }

    /// A list, or a single operand as a list of one.
    fn vector(&mut self, index: usize) -> Result<Vec<Slot>> {
        match self.at(index)? {
            Operand::List(parts) => parts.iter().map(|part| self.names.slot(part)).collect(),
            single => Ok(vec![self.names.slot(single)?]),
        }
    }

    fn array<const N: usize>(&mut self, index: usize) -> Result<[Slot; N]> {
        self.vector(index)?.try_into().ok().with_context(|| format!("operand {index} must have {N} parts"))
    }

    fn number(&self, index: usize) -> Result<u64> {
        match self.at(index)? {
            Operand::Number(bits) => Ok(*bits),
            other => bail!("{other:?} is no number"),
        }
    }

    fn address(&mut self, index: usize) -> Result<Address> {
        let Operand::Address { parts, offset } = self.at(index)? else { bail!("operand {index} is no address") };
        Ok(Address { base: self.names.slot(&parts[0])?, is_wide: self.names.is_wide(&parts[0]), offset: *offset })
    }
}

/// Asynchronous work, in the groups that each lane commits and waits for.
pub struct AsyncGroups<Work> {
    committed: Lanes<u32>,
    /// Each with its lane and its group.
    pending: Vec<(u8, u32, Work)>,
}

impl<Work> Default for AsyncGroups<Work> {
    fn default() -> Self {
        Self { committed: [0; LANES], pending: Vec::new() }
    }
}

impl<Work> AsyncGroups<Work> {
    pub fn is_empty(&self) -> bool {
        self.pending.is_empty()
    }

    fn issue(&mut self, lane: usize, work: Work) {
        self.pending.push((lane as u8, self.committed[lane], work));
    }

    fn commit(&mut self, mask: Mask) {
        lanes_of(mask).for_each(|lane| self.committed[lane] += 1);
    }

    /// Takes these lanes' work but for their `newest` groups. Gives nothing if the warp must first wait for its turn.
    fn take_due(&mut self, mask: Mask, newest: u32, may_complete: &mut bool) -> Option<Vec<Work>> {
        let committed = self.committed;
        let is_due = |lane: u8, group: u32| mask & 1 << lane != 0 && group + newest < committed[usize::from(lane)];
        if !std::mem::take(may_complete) && self.pending.iter().any(|&(lane, group, _)| is_due(lane, group)) {
            return None;
        }
        Some(self.pending.extract_if(.., |&mut (lane, group, _)| is_due(lane, group)).map(|entry| entry.2).collect())
    }
}
