//! The binary as a user runs it: on the CPU, in an empty folder, on tiny levels.

#[path = "../support/mod.rs"]
mod support;

mod artifacts;
mod bad_input;
mod batch;
mod checkpoints;
mod dataset;
mod doctor;
mod emulated;
mod eval;
mod manifests;
mod measure;
mod pictures;
mod published;
mod sandbox;
mod solve;
#[cfg(unix)]
mod streams;
