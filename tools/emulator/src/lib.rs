//! A stand-in for `libcuda.so.1` that interprets the PTX in specflow's fatbins. It is for tests, and gives no timing.
//!
//! It implements only what those kernels use, and anything else is an error. `docs/emulator.md` says what it checks.

mod cluster;
mod driver;
mod fatbin;
mod global;
mod instructions;
mod kernel;
mod launch;
mod ptx;
mod registers;
mod settings;
mod shared;
mod tensor_map;
mod warp;
