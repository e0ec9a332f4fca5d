//! Instruments for performance work: timed workloads on the real engine, and profiles against the roofline.

mod bench;
mod comparison;
mod profile;
mod roofline;
mod trace;
mod view;
mod workload;

pub use bench::Benchmark;
pub use comparison::{Comparison, MIN_ROUNDS};
pub use profile::{Ceilings, Profile};
pub use roofline::roofline_svg;
pub use trace::write_trace;
pub use workload::{Target, Workload};

/// There must be at least one value.
fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values[(values.len() - 1) / 2].midpoint(values[values.len() / 2])
}
