//! Benchmarks and sweeps, on small files in each benchmark's format and on the CPU.

#[allow(dead_code, reason = "the tests of the other commands use the rest")]
#[path = "../cli/sandbox.rs"]
mod sandbox;
#[path = "../support/mod.rs"]
mod support;

mod asking;
mod custom;
mod downloads;
mod properties;
mod readers;
mod runner;
mod scores;
mod sweeps;
