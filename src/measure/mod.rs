//! Instruments for performance work: timed workloads on the real engine, and profiles against the roofline.

mod bench;
mod profile;
mod roofline;
mod trace;
mod workload;

pub use bench::Benchmark;
pub use profile::{Ceilings, Profile};
pub use roofline::roofline_svg;
pub use trace::write_trace;
pub use workload::{Target, Workload};
