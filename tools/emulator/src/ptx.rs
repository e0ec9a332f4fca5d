//! Reads the PTX that nvcc writes.

use std::collections::HashMap;

use anyhow::{Context, Result, bail};

/// An array in one of the state spaces.
#[derive(Clone, Debug)]
pub struct Variable {
    pub name: String,
    /// `global`, `shared`, `local` or `param`.
    pub space: String,
    pub alignment: usize,
    /// Zero for dynamic shared memory.
    pub bytes: usize,
    pub initial: Vec<u8>,
}

impl Variable {
    /// Such as `.global .align 4 .b8 name[28] = {1, 2}`.
    fn parse(text: &str) -> Result<Self> {
        let (declaration, values) = text.split_once('=').unwrap_or((text, ""));
        let words: Vec<_> = declaration.split_whitespace().collect();
        let [.., space, ".align", alignment, element, name] = words[..] else { bail!("cannot read `{text}`") };
        let (name, count) = name.trim_end_matches(']').split_once('[').unwrap_or((name, "1"));
        let count = if count.is_empty() { 0 } else { count.parse()? };
        let values = values.split(['{', '}', ',', ' ']).filter(|value| !value.is_empty());
        Ok(Self {
            name: name.into(),
            space: space[1..].into(),
            alignment: alignment.parse()?,
            bytes: count * element[2..].parse::<usize>()? / 8,
            initial: values.map(str::parse).collect::<Result<_, _>>()?,
        })
    }
}

#[derive(Default)]
pub struct Module {
    pub variables: Vec<Variable>,
    pub files: HashMap<u32, String>,
    /// Each kernel's text, which is parsed only if the kernel is asked for.
    pub entries: HashMap<String, String>,
}

impl Module {
    pub fn parse(text: &str) -> Result<Self> {
        let (mut module, mut entry) = (Self::default(), None::<(String, String)>);
        let lines = text.lines().map(|line| line.split("//").next().unwrap_or_default());
        let mut depth = 0;
        for line in lines {
            if let Some((_, body)) = &mut entry {
                body.extend([line, "\n"]);
                depth += line.matches('{').count();
                depth -= line.matches('}').count();
                if depth == 0 && line.contains('}') {
                    module.entries.extend(entry.take());
                }
                continue;
            }
            match line.split_whitespace().collect::<Vec<_>>()[..] {
                [".visible", ".entry", name] => entry = Some((name.trim_end_matches('(').into(), String::new())),
                [".file", number, ..] => {
                    let path = line.split('"').nth(1).context("a file has no name")?;
                    module.files.insert(number.parse()?, path.rfind("kernels/").map_or(path, |at| &path[at..]).into());
                }
                [".global" | ".shared" | ".extern", ..] => {
                    module.variables.push(Variable::parse(line.trim().trim_end_matches(';'))?)
                }
                [".func" | ".const", ..] => bail!("`{line}` is not implemented"),
                _ => {}
            }
        }
        Ok(module)
    }
}

#[derive(Clone, Debug)]
pub enum Operand {
    /// A register, a label or a variable. One that is declared in an inner scope has that scope's number after a `#`.
    Name(String),
    /// The bits of a number.
    Number(u64),
    /// `{a, b}`, or `a|b`.
    List(Vec<Operand>),
    /// `[base+offset]`, or `[map, {coordinates}]`.
    Address { parts: Vec<Operand>, offset: i64 },
}

impl Operand {
    pub fn visit_names(&mut self, visit: &mut impl FnMut(&mut String)) {
        match self {
            Self::Name(name) => visit(name),
            Self::Number(_) => {}
            Self::List(parts) | Self::Address { parts, .. } => {
                parts.iter_mut().for_each(|part| part.visit_names(visit))
            }
        }
    }

    fn parse(text: &str) -> Result<Self> {
        let inner = || &text[1..text.len() - 1];
        Ok(match text.as_bytes() {
            [b'{', ..] => Self::List(Self::parse_list(inner())?),
            [b'[', ..] => {
                let (base, offset) = inner().split_once('+').unwrap_or((inner(), "0"));
                Self::Address { parts: Self::parse_list(base)?, offset: offset.trim().parse()? }
            }
            [b'0', b'x' | b'f' | b'F' | b'd' | b'D', ..] => {
                Self::Number(u64::from_str_radix(text[2..].trim_end_matches('U'), 16)?)
            }
            [b'-' | b'0'..=b'9', ..] => Self::Number(text.trim_end_matches('U').parse::<i128>()? as u64),
            _ if text.contains('|') => Self::List(Self::parse_list(&text.replace('|', ","))?),
            _ => Self::Name(text.into()),
        })
    }

    fn parse_list(text: &str) -> Result<Vec<Self>> {
        let mut depth = 0;
        let is_separator = |character| {
            depth += i32::from("[{".contains(character)) - i32::from("]}".contains(character));
            character == ',' && depth == 0
        };
        let parts: Vec<_> = text.split(is_separator).map(str::trim).filter(|part| !part.is_empty()).collect();
        parts.into_iter().map(Self::parse).collect()
    }
}

pub struct Statement {
    /// The predicate, and whether it is negated.
    pub guard: Option<(Operand, bool)>,
    pub opcode: String,
    pub operands: Vec<Operand>,
    /// An index into [`Entry::locations`].
    pub location: Option<usize>,
}

pub struct Location {
    pub file: u32,
    pub line: u32,
    pub inlined_at: Option<usize>,
}

#[derive(Default)]
pub struct Entry {
    pub max_threads: Option<u32>,
    pub variables: Vec<Variable>,
    /// Whether each register, or numbered family of registers, has 64 bits.
    registers: HashMap<String, bool>,
    pub labels: HashMap<String, usize>,
    pub statements: Vec<Statement>,
    pub locations: Vec<Location>,
}

/// A pair of braces: its first statement, and the names that it declares.
type Scope = (usize, Vec<String>);

impl Entry {
    pub fn parse(text: &str) -> Result<Self> {
        let (mut entry, mut scopes, mut inner_scopes) = (Self::default(), Vec::<Scope>::new(), 0);
        let mut latest_at = HashMap::new();
        let mut rest = text.trim_start();
        while let Some(first) = rest.chars().next() {
            let line = rest.lines().next().unwrap_or_default();
            let word = line.split_whitespace().next().unwrap_or_default();
            let statement = &rest[..rest.find(';').unwrap_or(0)];
            let length = match (first, word) {
                (')', _) => 1,
                ('{', _) => {
                    scopes.push((entry.statements.len(), Vec::new()));
                    1
                }
                ('}', _) => {
                    inner_scopes += 1;
                    let scope = scopes.pop().context("a brace closes nothing")?;
                    if !scopes.is_empty() {
                        entry.make_unique(scope, inner_scopes);
                    }
                    1
                }
                (_, ".loc" | ".param" | ".maxntid" | ".minnctapersm") => {
                    entry.directive(word, line, &mut latest_at)?;
                    line.len()
                }
                (_, ".pragma") => statement.len() + 1,
                (_, ".shared" | ".local") => {
                    entry.variables.push(Variable::parse(statement)?);
                    statement.len() + 1
                }
                (_, ".reg") => {
                    let mut words = statement.split([' ', '\t', ',']).filter(|word| !word.is_empty()).skip(1);
                    let is_wide = words.next().is_some_and(|kind| kind.ends_with("64"));
                    for name in words.filter_map(|word| word.split('<').next()) {
                        entry.registers.insert(name.into(), is_wide);
                        scopes.last_mut().context("a register is outside the kernel")?.1.push(name.into());
                    }
                    statement.len() + 1
                }
                _ if let Some(label) =
                    word.split_once(':').map(|split| split.0).filter(|label| !label.contains('.')) =>
                {
                    entry.labels.insert(label.into(), entry.statements.len());
                    scopes.last_mut().context("a label is outside the kernel")?.1.push(label.into());
                    label.len() + 1
                }
                _ => {
                    entry.statement(statement).with_context(|| format!("cannot read `{line}`"))?;
                    statement.len() + 1
                }
            };
            rest = rest[length..].trim_start();
        }
        Ok(entry)
    }

    /// Whether the register of this name has 64 bits, unless there is none.
    pub fn is_wide(&self, name: &str) -> Option<bool> {
        let family = name.trim_end_matches(|character: char| character.is_ascii_digit());
        self.registers.get(name).or_else(|| self.registers.get(family)).copied()
    }

    /// Inline assembly declares the same names each time that it is inlined.
    fn make_unique(&mut self, (first, names): Scope, number: usize) {
        let unique = |name: &str| format!("{name}#{number}");
        for statement in &mut self.statements[first..] {
            for operand in statement.operands.iter_mut().chain(statement.guard.as_mut().map(|guard| &mut guard.0)) {
                operand.visit_names(&mut |name| {
                    if names.contains(name) {
                        *name = unique(name);
                    }
                });
            }
        }
        for name in &names {
            if let Some(target) = self.labels.remove(name) {
                self.labels.insert(unique(name), target);
            } else if let Some(is_wide) = self.registers.remove(name) {
                self.registers.insert(unique(name), is_wide);
            }
        }
    }

    /// `latest_at` has the latest location of each file, line and column, which is the one that `inlined_at` means.
    fn directive(&mut self, word: &str, line: &str, latest_at: &mut HashMap<Vec<u32>, usize>) -> Result<()> {
        let numbers: Vec<u32> = line.split([' ', '\t', ',']).filter_map(|word| word.parse().ok()).collect();
        match word {
            ".param" => self.variables.push(Variable::parse(line)?),
            ".maxntid" => self.max_threads = Some(numbers.iter().product()),
            ".loc" => {
                let inlined_at = latest_at.get(&numbers[3..]).copied();
                latest_at.insert(numbers[..3].to_vec(), self.locations.len());
                self.locations.push(Location { file: numbers[0], line: numbers[1], inlined_at });
            }
            _ => {}
        }
        Ok(())
    }

    fn statement(&mut self, text: &str) -> Result<()> {
        fn split(text: &str) -> (&str, &str) {
            text.trim().split_once(char::is_whitespace).unwrap_or((text.trim(), ""))
        }
        let (guard, text) = match text.strip_prefix('@').map(split) {
            Some((guard, text)) => {
                (Some((Operand::parse(guard.trim_start_matches('!'))?, guard.starts_with('!'))), text)
            }
            None => (None, text),
        };
        let (opcode, operands) = split(text);
        let (operands, location) = (Operand::parse_list(operands)?, self.locations.len().checked_sub(1));
        self.statements.push(Statement { guard, opcode: opcode.into(), operands, location });
        Ok(())
    }
}
