//! `specflow serve` as a client sees it: the real binary, on the CPU and a free loopback port.

#[path = "../support/mod.rs"]
mod support;

mod access;
mod connections;
mod edits;
mod episodes;
mod harness;
mod lifecycle;
mod replies;
mod vllm;
