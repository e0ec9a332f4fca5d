//! Signals, a second job, and a disk that fills.

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};

use super::*;
use crate::sandbox::Run;

fn lines_of(stream: Option<impl std::io::Read>) -> impl Iterator<Item = String> {
    BufReader::new(stream.unwrap()).lines().map(Result::unwrap)
}

#[test]
fn a_job_keeps_its_lock_through_a_rewrite_and_loses_it_when_killed() {
    let rows = || [quick_row(0), with(quick_row(1), "steps", 0)];
    let sandbox = sandbox_with(rows());
    sandbox.run(BATCH).assert_exit(1);
    sandbox.write("in.jsonl", json_lines(rows().into_iter().chain([endless_row()])));
    let mut job = sandbox.command(&format!("{BATCH} --retry-errors")).stderr(Stdio::piped()).spawn().unwrap();
    let first_line = lines_of(job.stderr.take()).next();
    let rivals = [BATCH, "merge -i in.jsonl -o all out.jsonl"].map(|line| sandbox.run(line));
    job.kill().and_then(|()| job.wait()).unwrap();
    assert!(first_line.is_some_and(|line| line.ends_with("lines deleted: 1")));
    rivals.iter().for_each(|rival| rival.assert_refused(&["another job is using out.jsonl"]));

    sandbox.write("in.jsonl", json_lines(rows()));
    sandbox.run(BATCH).assert_exit(1);
    assert_eq!(column(&results(&sandbox), "/custom_id"), json!([0, 1]));
}

#[test]
fn a_pipe_answers_as_it_goes_and_a_signal_lets_the_running_row_finish() {
    let sandbox = Sandbox::new();
    for signal in ["TERM", "INT"] {
        let mut command = sandbox.command("batch -i - -o - --device cpu");
        let mut job = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let (mut input, mut output) = (job.stdin.take().unwrap(), lines_of(job.stdout.take()));
        // Any answer shows that the first row has started. On a pipe its id may come again.
        input.write_all(json_lines([with(quick_row(0), "max_hops", 3), quick_row(0)]).as_bytes()).unwrap();
        let first = output.next();
        Run::of(Command::new("sh").args(["-c", &format!("kill -{signal} {}", job.id())])).assert_exit(0);
        let results = parse_results(first.into_iter().chain(output).collect::<Vec<_>>().join("\n").as_bytes());
        assert_eq!((job.wait().unwrap().code(), column(&results, "/hops")), (Some(2), json!([3, 1])));
    }
}

#[test]
fn a_full_disk_stops_the_job_and_costs_no_row() {
    let sandbox = sandbox_with((0..8).map(quick_row));
    let script = format!("trap '' XFSZ; ulimit -f 4; exec \"$0\" {BATCH}");
    let mut limited = Command::new("sh");
    limited
        .args(["-c", &script, env!("CARGO_BIN_EXE_specflow")])
        .current_dir(sandbox.path(""))
        .env("SPECFLOW_CPU_DTYPE", "float32");
    Run::of(&mut limited).assert_refused(&["cannot write out.jsonl"]);
    sandbox.run(BATCH).assert_exit(0);
    assert_eq!(column(&results(&sandbox), "/custom_id"), Value::from_iter(0..8));
}
