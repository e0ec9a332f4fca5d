//! No kernel runs for a job before it has matched the CPU on this card, driver and build.
//!
//! A fault leaves a process's CUDA context unusable, and a hang cannot be interrupted, so the check runs in a child
//! process. That is this same program, which [`run_if_child`] takes over before its `main` starts.

use std::io::{self, BufRead, BufReader, Write};
use std::process::{self, Stdio};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;
use std::{env, thread};

use anyhow::{Context, Result, anyhow, bail};
use crossbeam_channel::RecvTimeoutError;
use serde::{Deserialize, Serialize};

use super::backend::{Cuda, Verdicts};
use super::child;
use super::store::Store;
use crate::backend::Device;
use crate::backend::cases::compare::{Frames, check};
use crate::backend::cases::stage::{Purpose, Stage};
use crate::backend::cases::{Case, representative};

/// Holds the GPU's number and the first trial to run. A trial is one variant on one case.
const CHILD_VARIABLE: &str = "SPECFLOW_KERNEL_CHECK";
const FILE: &str = "checks.json";
/// A trial takes milliseconds.
const TRIAL_LIMIT: Duration = Duration::from_secs(10);
/// The driver may have to compile a module from PTX.
const LOADING_LIMIT: Duration = Duration::from_secs(600);
/// With so few SMs to fill, small cases give a persistent kernel several turns.
const MULTIPROCESSORS: usize = 2;

/// What the child tells its parent, a line each.
#[derive(Serialize, Deserialize)]
enum Report {
    Loading {
        trial: usize,
        kernel: String,
    },
    Running,
    Passed,
    Failed(String),
    /// The check itself cannot go on, as when the GPU has no free memory. This is no kernel's fault.
    Error(String),
    Done,
}

pub fn verdicts(ordinal: usize, store: &Store) -> Result<Arc<Verdicts>> {
    // This spares a process with no writable cache a second check.
    static KNOWN: Mutex<Vec<(Store, Arc<Verdicts>)>> = Mutex::new(Vec::new());
    let mut known = KNOWN.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some((_, verdicts)) = known.iter().find(|(key, _)| key == store) {
        return Ok(verdicts.clone());
    }
    let _lock = store.lock();
    let verdicts: Verdicts = match store.read(FILE) {
        Some(verdicts) => verdicts,
        None => {
            let verdicts = check_all(ordinal).context("cannot check the kernels on this GPU")?;
            // Without a cache, the next start checks again.
            let _ = store.write(FILE, &verdicts);
            verdicts
        }
    };
    for (kernel, reason) in verdicts.iter().filter_map(|(kernel, failure)| Some((kernel, failure.as_ref()?))) {
        let _ = writeln!(io::stderr(), "warning: {kernel} failed its check on this GPU, and will not run: {reason}");
    }
    known.push((store.clone(), Arc::new(verdicts)));
    Ok(known[known.len() - 1].1.clone())
}

pub fn forget(store: &Store) -> Result<()> {
    store.remove(FILE)
}

fn check_all(ordinal: usize) -> Result<Verdicts> {
    let (mut verdicts, mut next) = (Verdicts::new(), Some(0));
    while let Some(first) = next {
        let (mut command, _library) = child::command()?;
        let mut child = command
            .arg("--specflow-kernel-check")
            .env(CHILD_VARIABLE, serde_json::to_string(&(ordinal, first, failed(&verdicts)))?)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()?;
        let outcome = follow(child.stdout.take().context("the child has no output")?, &mut verdicts);
        child.kill()?;
        let status = child.wait()?;
        next = outcome.with_context(|| format!("the process that checks them has ended ({status})"))?;
    }
    Ok(verdicts)
}

fn failed(verdicts: &Verdicts) -> Vec<&String> {
    verdicts.iter().filter(|(_, failure)| failure.is_some()).map(|(kernel, _)| kernel).collect()
}

/// Records one child's reports up to its first failure. Returns the trial at which the next child is to start.
fn follow(output: process::ChildStdout, verdicts: &mut Verdicts) -> Result<Option<usize>> {
    let (sender, lines) = crossbeam_channel::unbounded();
    thread::spawn(move || BufReader::new(output).lines().map_while(Result::ok).try_for_each(|line| sender.send(line)));
    let (mut current, mut limit) = ((0, String::new()), LOADING_LIMIT);
    loop {
        let report = match lines.recv_timeout(limit) {
            // Libraries that a cluster preloads may print lines of their own.
            Ok(line) if let Ok(report) = serde_json::from_str(&line) => report,
            Ok(_) => continue,
            Err(RecvTimeoutError::Timeout) if limit == TRIAL_LIMIT => Report::Failed(format!("it hung for {limit:?}")),
            Err(RecvTimeoutError::Timeout) => bail!("it gave no answer for {limit:?}"),
            Err(RecvTimeoutError::Disconnected) => bail!("it was interrupted"),
        };
        limit = if matches!(report, Report::Running) { TRIAL_LIMIT } else { LOADING_LIMIT };
        match report {
            Report::Loading { trial, kernel } => current = (trial, kernel),
            Report::Running => {}
            Report::Passed => drop(verdicts.insert(current.1.clone(), None)),
            Report::Failed(reason) => {
                verdicts.insert(current.1, Some(reason));
                return Ok(Some(current.0 + 1));
            }
            Report::Error(reason) => return Err(anyhow!(reason)),
            Report::Done => return Ok(None),
        }
    }
}

/// The loader calls it before `main`, so that a program which embeds the library needs to do nothing.
#[cfg(target_os = "linux")]
#[used]
#[unsafe(link_section = ".init_array")]
static RUN_IF_CHILD: extern "C" fn() = run_if_child;

#[cfg_attr(not(target_os = "linux"), expect(dead_code, reason = "CUDA is supported on Linux"))]
extern "C" fn run_if_child() {
    let Ok(request) = env::var(CHILD_VARIABLE) else { return };
    // The pipe closes if the parent dies, and a hung kernel must not outlive it.
    thread::spawn(|| {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        process::abort()
    });
    let outcome = serde_json::from_str(&request).map_err(Into::into).and_then(run_trials);
    let _ = send(&outcome.unwrap_or_else(|error| Report::Error(format!("{error:#}"))));
    process::exit(0);
}

fn send(report: &Report) -> Result<()> {
    Ok(writeln!(io::stdout(), "{}", serde_json::to_string(report)?)?)
}

/// Returns the last report.
fn run_trials((ordinal, first, failed): (usize, usize, Vec<String>)) -> Result<Report> {
    let mut cuda = Cuda::unchecked(ordinal)?;
    cuda.multiprocessors = MULTIPROCESSORS;
    let (device, mut trial) = (Device::new(cuda.clone()), 0);
    for case in representative(&device) {
        let case: &dyn Case = &*case;
        let (op, mut expected) = (case.build(&mut Stage::new(&device, Purpose::Timing))?, None);
        for variant in cuda.candidates(&op).variants {
            trial += 1;
            let is_due = |kernel: &&str| trial > first && !failed.iter().any(|failed| failed == kernel);
            let Some(kernel) = variant.kernel.filter(is_due) else { continue };
            let expected = match &mut expected {
                Some(frames) => frames,
                None => expected.insert(Frames::from_cpu_backend(case)?),
            };
            send(&Report::Loading { trial: trial - 1, kernel: kernel.into() })?;
            let run = |_| send(&Report::Running).and_then(|()| check(&device.preferring(&variant), case, expected));
            if let Err(error) = cuda.library.kernel(kernel).and_then(run) {
                return Ok(Report::Failed(error.root_cause().to_string()));
            }
            send(&Report::Passed)?;
        }
    }
    Ok(Report::Done)
}
