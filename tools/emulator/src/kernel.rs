//! A kernel that is ready to run: its names have become registers and addresses, and its statements closures.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};

use crate::global::{LOCAL_WINDOW, PARAMETER_WINDOW};
use crate::instructions::{self, Operation};
use crate::ptx::{Entry, Module, Operand, Statement};
use crate::registers::{LANES, Row, Slot};
use crate::settings::SETTINGS;
use crate::shared::RESERVED_BYTES;

pub struct Instruction {
    /// The predicate, and whether it is negated.
    pub guard: Option<(Slot, bool)>,
    pub operation: Operation,
}

#[derive(Default)]
pub struct Layout {
    pub parameter_bytes: usize,
    pub local_bytes: usize,
    /// Static shared memory ends here.
    pub static_end: usize,
    pub dynamic_start: usize,
}

pub struct Kernel {
    pub name: String,
    pub instructions: Vec<Instruction>,
    pub constants: Vec<Row>,
    pub register_rows: usize,
    pub layout: Layout,
    pub entry: Entry,
    files: HashMap<u32, String>,
}

impl Kernel {
    /// `globals` has the addresses of the module's variables in device memory.
    pub fn new(module: &Module, name: &str, globals: &HashMap<String, (u64, usize)>) -> Result<Self> {
        let mut text = module.entries.get(name).context("the module has no such kernel")?.clone();
        for patch in SETTINGS.patches.iter().filter(|patch| patch.kernels.is_match(name)) {
            ensure!(patch.pattern.is_match(&text), "the patch `{}` finds nothing to replace", patch.pattern);
            text = patch.pattern.replace_all(&text, &patch.replacement).into_owned();
        }
        let mut entry = Entry::parse(&text)?;
        let mut addresses = globals.iter().map(|(name, &(address, _))| (name.clone(), address)).collect();
        let layout = lay_out(module, &entry, &text, &mut addresses);
        let (slots, register_rows) = allocate_registers(&mut entry);
        let mut names = Names { entry: &entry, slots, addresses, constants: Vec::new(), interned: HashMap::new() };
        let decode = |statement: &Statement| {
            let guard = statement.guard.as_ref().map(|(name, negated)| anyhow::Ok((names.slot(name)?, *negated)));
            let operation = instructions::decode(statement, &mut names);
            Ok(Instruction { guard: guard.transpose()?, operation: operation.context(statement.opcode.clone())? })
        };
        let instructions = entry.statements.iter().map(decode).collect::<Result<_>>()?;
        let (constants, files) = (names.constants, module.files.clone());
        Ok(Self { name: name.into(), instructions, constants, register_rows, layout, entry, files })
    }

    /// An instruction's opcode and its source line, with the lines into which that was inlined. The toolkit's own
    /// headers are left out.
    pub fn describe(&self, pc: usize) -> String {
        let (statement, locations) = (&self.entry.statements[pc], &self.entry.locations);
        let chain = std::iter::successors(statement.location, |&index| locations[index].inlined_at);
        let lines = chain.map(|index| format!("{}:{}", self.files[&locations[index].file], locations[index].line));
        let lines: Vec<_> = lines.filter(|line| line.starts_with("kernels/")).collect();
        format!("{} at {}", statement.opcode, lines.join(", from "))
    }
}

/// Gives addresses to the variables that the kernel's `text` uses.
fn lay_out(module: &Module, entry: &Entry, text: &str, addresses: &mut HashMap<String, u64>) -> Layout {
    let mut layout = Layout { static_end: RESERVED_BYTES, ..Layout::default() };
    let used = module.variables.iter().filter(|variable| variable.space == "shared" && text.contains(&variable.name));
    let (dynamic, sized): (Vec<_>, Vec<_>) = entry.variables.iter().chain(used).partition(|array| array.bytes == 0);
    for variable in sized {
        let (window, end) = match variable.space.as_str() {
            "param" => (PARAMETER_WINDOW, &mut layout.parameter_bytes),
            "local" => (LOCAL_WINDOW, &mut layout.local_bytes),
            _ => (0, &mut layout.static_end),
        };
        let start = end.next_multiple_of(variable.alignment);
        *end = start + variable.bytes;
        addresses.insert(variable.name.clone(), window + start as u64);
    }
    layout.dynamic_start = layout.static_end.next_multiple_of(dynamic.first().map_or(1, |array| array.alignment));
    addresses.extend(dynamic.iter().map(|array| (array.name.clone(), layout.dynamic_start as u64)));
    layout
}

/// A register's first and last statement, and whether its value must outlast its basic block.
struct Usage {
    block: usize,
    last: usize,
    is_lasting: bool,
}

/// PTX names every value anew. Those that live within one basic block share rows, so that a warp fits in the cache.
fn allocate_registers(entry: &mut Entry) -> (HashMap<String, Slot>, usize) {
    let mut starts_block = vec![false; entry.statements.len() + 1];
    entry.labels.values().for_each(|&target| starts_block[target] = true);
    let (mut usages, mut mentions, mut block) = (HashMap::<String, Usage>::new(), Vec::new(), 0);
    for (pc, statement) in entry.statements.iter_mut().enumerate() {
        block += usize::from(starts_block[pc]);
        let overwrites = statement.guard.is_none() && !statement.opcode.starts_with("wgmma");
        let mut names = Vec::new();
        // The sources come first, so that a register that is both read and written counts as read.
        let guard = statement.guard.as_mut().map(|guard| (1, &mut guard.0));
        for (index, operand) in guard.into_iter().chain(statement.operands.iter_mut().enumerate().rev()) {
            operand.visit_names(&mut |name| {
                let fresh = Usage { block, last: pc, is_lasting: !(overwrites && index == 0) };
                let usage = usages.entry(name.clone()).or_insert(fresh);
                (usage.last, usage.is_lasting) = (pc, usage.is_lasting || usage.block != block);
                names.push(name.clone());
            });
        }
        mentions.push(names);
    }

    let special = Slot::SPECIAL.iter().zip(1..).map(|(&name, row)| (name.into(), Slot(row)));
    let mut slots: HashMap<String, Slot> = special.chain([("_".into(), Slot::SINK)]).collect();
    let (mut rows, mut free) = (slots.len() as u32, [Vec::new(), Vec::new()]);
    for (pc, mut names) in mentions.into_iter().enumerate() {
        names.sort();
        names.dedup();
        let registers: Vec<_> = names.iter().filter_map(|name| Some((name, entry.is_wide(name)?))).collect();
        for &(name, is_wide) in &registers {
            slots.entry(name.clone()).or_insert_with(|| {
                let reused = if usages[name].is_lasting { None } else { free[usize::from(is_wide)].pop() };
                reused.unwrap_or_else(|| {
                    let first = rows;
                    rows += 1 + u32::from(is_wide);
                    Slot(first)
                })
            });
        }
        for (name, is_wide) in registers {
            if !usages[name].is_lasting && usages[name].last == pc {
                free[usize::from(is_wide)].push(slots[name]);
            }
        }
    }
    (slots, rows as usize)
}

/// What a kernel's operands stand for.
pub struct Names<'a> {
    entry: &'a Entry,
    slots: HashMap<String, Slot>,
    addresses: HashMap<String, u64>,
    constants: Vec<Row>,
    interned: HashMap<u64, Slot>,
}

impl Names<'_> {
    pub fn slot(&mut self, operand: &Operand) -> Result<Slot> {
        let value = match operand {
            Operand::Name(name) if let Some(&slot) = self.slots.get(name) => return Ok(slot),
            Operand::Name(name) if let Some(&address) = self.addresses.get(name) => address,
            Operand::Number(bits) => *bits,
            _ => bail!("the operand {operand:?} is not implemented"),
        };
        Ok(*self.interned.entry(value).or_insert_with(|| {
            self.constants.extend([value as u32, (value >> 32) as u32].map(|half| Row([half; LANES])));
            Slot(Slot::CONSTANT | (self.constants.len() as u32 - 2))
        }))
    }

    pub fn is_wide(&self, operand: &Operand) -> bool {
        !matches!(operand, Operand::Name(name) if self.entry.is_wide(name) == Some(false))
    }

    pub fn label(&self, operand: &Operand) -> Result<usize> {
        match operand {
            Operand::Name(name) if let Some(&target) = self.entry.labels.get(name) => Ok(target),
            _ => bail!("{operand:?} is no label"),
        }
    }
}
