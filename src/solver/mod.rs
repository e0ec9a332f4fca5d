//! What users ask, as requests for the engine, and its outputs judged and reported. Every interface goes through here.

mod artifacts;
mod depiction;
mod edit;
mod fields;
mod problem;
mod reply;
mod report;

pub use crate::engine::{FlowOverrides, Overrides};
pub use artifacts::{
    artifacts, first_artifact, prepare_folder, write_artifacts, write_film_strip, write_pictures, write_route,
};
pub use depiction::{Provenance, View};
pub use edit::{EditOverrides, EditReport, edit_outputs};
pub use fields::set_field;
pub(crate) use fields::{BadField, Fields, field_names};
pub use problem::Problem;
#[cfg(feature = "python")]
pub(crate) use problem::{enlarged, enlarged_size, level_query};
pub use reply::{ReplyOverrides, ReplyReport};
pub use report::Report;
