//! Redrawing a workspace in block-DCT space: bands, schedules and the guided Euler sampler.

mod sampler;
mod schedule;
mod sigmas;
mod step_cache;
mod workspace;

pub use sampler::{Drawing, Sampler};
pub use schedule::{Detail, MAX_STEPS, NoiseBand, Schedule, Spectral, Step};
pub use sigmas::{Scheduler, shifted_sigmas};
pub use step_cache::StepCache;
pub use workspace::{Workspace, Workspaces};
