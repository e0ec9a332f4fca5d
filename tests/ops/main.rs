//! Every op on every device. The CPU is held against a plain f64 definition, and each GPU path against the CPU.
//!
//! With a GPU: `cargo test --release --test ops -- --include-ignored`.

#[macro_use]
#[path = "../support/mod.rs"]
mod support;

mod attention;
mod bfloat16;
mod cpu;
mod definition;
mod fp8;
mod fused;
mod head_codes;
mod linear;
mod rope;
mod rowwise;
mod spectral;
mod variants;

use std::panic::{AssertUnwindSafe, catch_unwind};

use anyhow::{Result, anyhow};
use specflow::backend::Device;

use specflow::backend::cases::Case;
use specflow::backend::cases::compare::{Frames, check};

fn check_one(device: &Device, case: &dyn Case) -> Result<()> {
    let expected = match device.kind() {
        "cpu" => Frames::after(case, definition::evaluate)?,
        _ => Frames::from_cpu_backend(case)?,
    };
    check(device, case, &expected)
}

/// Goes through every case before it fails, so that one run shows the whole pattern.
fn check_all(device: &Device, cases: &[impl Case]) {
    assert!(!cases.is_empty());
    let failure = |case| {
        let outcome = catch_unwind(AssertUnwindSafe(|| check_one(device, case)));
        outcome.unwrap_or_else(|_| Err(anyhow!("panicked"))).err().map(|error| format!("{case:?}\n    {error:#}"))
    };
    let failures: Vec<_> = cases.iter().filter_map(|case| failure(case as &dyn Case)).collect();
    assert!(failures.is_empty(), "{} of {} cases failed:\n{}", failures.len(), cases.len(), failures.join("\n"));
}
