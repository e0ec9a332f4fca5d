//! Pipes on the standard streams.

use std::io::{self, PipeWriter, Write};

use crate::sandbox::{Run, Sandbox, golden};

/// What a program writes to once `head` has left.
fn closed_pipe() -> PipeWriter {
    io::pipe().unwrap().1
}

#[test]
fn a_closed_standard_output_ends_only_work_that_has_no_other_result() {
    let sandbox = Sandbox::new();
    for (line, code) in [
        ("solve lake.txt", 141),
        ("solve lake.txt --out run", 0),
        ("solve lake.txt --max-hops 1 --json", 1),
        ("eval lake.txt", 0),
    ] {
        assert_eq!(Run::of(sandbox.command(line).stdout(closed_pipe())).assert_exit(code).stderr, "");
    }
}

#[test]
fn a_closed_standard_error_changes_no_exit_code() {
    let sandbox = Sandbox::new();
    for (line, code) in [("solve lake.txt --mode text", 1), ("eval lake.txt --mode text", 0), ("solve missing.txt", 2)]
    {
        Run::of(sandbox.command(line).stderr(closed_pipe())).assert_exit(code);
    }
}

#[test]
fn a_level_or_its_picture_can_come_through_a_pipe() {
    for file in ["lake4.txt", "lake4.png"] {
        let (reader, mut writer) = io::pipe().unwrap();
        writer.write_all(&golden(file)).unwrap();
        drop(writer);
        Run::of(Sandbox::new().command("solve /dev/stdin --json").stdin(reader)).assert_solves_the_lake();
    }
}
