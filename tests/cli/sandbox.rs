//! A temporary folder to run the binary in, and what a run gives back.

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Output};

use serde_json::Value;
use tempfile::TempDir;
use walkdir::WalkDir;

use crate::support::test_file;

/// The golden episode `lake4`, which every sandbox holds as `lake.txt`.
pub const LAKE_PLAN: [&str; 4] = ["L", "D", "D", "R"];
pub const LAKE_WITHOUT_SOLUTION: &str = "SHF\nHHF\nFFG\n";

pub fn golden(file: &str) -> Vec<u8> {
    fs::read(test_file("golden").join(file)).unwrap()
}

pub struct Sandbox(TempDir);

impl Sandbox {
    pub fn new() -> Self {
        let sandbox = Self(TempDir::new().unwrap());
        sandbox.write("lake.txt", golden("lake4.txt"));
        sandbox
    }

    /// Also holds a copy of the nano model in `model`.
    pub fn with_model() -> Self {
        let sandbox = Self::new();
        for entry in WalkDir::new("models/nano").into_iter().map(Result::unwrap) {
            if entry.file_type().is_file() {
                let name = entry.path().strip_prefix("models/nano").unwrap();
                sandbox.write(&format!("model/{}", name.display()), fs::read(entry.path()).unwrap());
            }
        }
        sandbox
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    /// Runs the copied model on the lake with other content in one of its files, which is then put back.
    pub fn solve_with_file(&self, name: &str, content: impl AsRef<[u8]>) -> Run {
        let original = self.read(name);
        self.write(name, content);
        let run = self.solve_with_model();
        self.write(name, original);
        run
    }

    /// The same, with another value at a JSON pointer.
    pub fn solve_with_field(&self, name: &str, pointer: &str, value: impl Into<Value>) -> Run {
        let mut fields: Value = serde_json::from_slice(&self.read(name)).unwrap();
        *fields.pointer_mut(pointer).expect(pointer) = value.into();
        self.solve_with_file(name, fields.to_string())
    }

    pub fn solve_with_model(&self) -> Run {
        self.run("solve lake.txt --model model --json")
    }

    /// `line` is split at spaces. Commands that take a device get the CPU, and the CPU multiplies in f32.
    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_specflow"));
        command.current_dir(self.0.path()).args(line.split_whitespace()).env("SPECFLOW_CPU_DTYPE", "float32");
        if (line.starts_with("solve") || line.starts_with("eval")) && !line.contains("--device") {
            command.args(["--device", "cpu"]);
        }
        command
    }

    pub fn run(&self, line: &str) -> Run {
        Run::of(&mut self.command(line))
    }

    pub fn ask(&self, line: &str, prompt: &str) -> Run {
        Run::of(self.command(line).args(["--prompt", prompt]))
    }
}

#[derive(Debug)]
#[must_use]
pub struct Run {
    command: String,
    code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Run {
    pub fn of(command: &mut Command) -> Self {
        let Output { status, stdout, stderr } = command.output().unwrap();
        let [stdout, stderr] = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Self { command: format!("{command:?}"), code: status.code(), stdout, stderr }
    }

    #[track_caller]
    pub fn assert_exit(&self, code: i32) -> &Self {
        assert_eq!(self.code, Some(code), "{}\n{}{}", self.command, self.stdout, self.stderr);
        self
    }

    /// Standard output must be one JSON object and nothing else.
    #[track_caller]
    pub fn json(&self, code: i32) -> Value {
        let value: Value = serde_json::from_str(&self.assert_exit(code).stdout).unwrap();
        assert!(value.is_object(), "{self:#?}");
        value
    }

    #[track_caller]
    pub fn assert_prints(&self, code: i32, parts: &[&str]) {
        assert_in_order(&self.assert_exit(code).stdout, parts);
    }

    /// Exit 2 with a message that names the cause, before any thought or result.
    #[track_caller]
    pub fn assert_refused(&self, cause: &[&str]) {
        assert_in_order(&self.assert_exit(2).stderr, &[&["error: "], cause].concat());
        assert_eq!(self.stdout, "", "{}", self.command);
    }

    /// For a run with `--json`.
    #[track_caller]
    pub fn assert_solves_the_lake(&self) {
        let report = self.json(0);
        assert!(report["solved"] == true && report["plan"] == Value::from(LAKE_PLAN), "{self:#?}");
    }
}

#[track_caller]
pub fn assert_in_order(text: &str, parts: &[&str]) {
    let mut rest = text;
    for part in parts {
        let Some((_, after)) = rest.split_once(part) else { panic!("expected {part:?} of {parts:?} in:\n{text}") };
        rest = after;
    }
}

#[track_caller]
pub fn assert_positive(object: &Value, pointers: &[&str]) {
    for pointer in pointers {
        let number = object.pointer(pointer).and_then(Value::as_f64);
        assert!(number.is_some_and(|number| number > 0.0), "{pointer} in {object}");
    }
}

#[track_caller]
pub fn assert_fields(object: &Value, expected: Value) {
    for (name, value) in expected.as_object().unwrap() {
        assert_eq!(object.get(name), Some(value), "{name} in {object}");
    }
}
