//! Levels and questions put to the engine, and its answers judged and reported.

mod artifacts;
mod depiction;
mod edit_report;
mod overrides;
mod problem;
mod report;

pub use artifacts::{first_artifact, prepare_folder, write_artifacts, write_film_strip, write_route};
pub use depiction::{Provenance, View};
pub use edit_report::EditReport;
pub use overrides::{FlowOverrides, Overrides, set_field};
pub use problem::Problem;
#[cfg(feature = "python")]
pub(crate) use problem::{enlarged, enlarged_size, level_query};
pub use report::Report;
