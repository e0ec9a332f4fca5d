//! The hop: look at the workspace, write a thought, redraw the workspace. Edits and plain replies are its two halves.
//!
//! [`Engine::submit`] queues work and [`Engine::step`] moves all of it on together, as ragged batches.
//! A [`Service`] does that on threads of its own.

mod adapters;
mod chat;
mod conditions;
mod constraint;
mod controller_runner;
mod core;
mod declare;
mod decode_state;
mod encoder;
mod episode;
mod flow_runner;
mod generation_config;
#[cfg(feature = "python")]
mod hop_inputs;
mod job;
mod limits;
mod loading;
mod manifest;
mod model;
mod model_runner;
mod platform;
mod preprocessor;
mod requests;
mod sampling;
mod scheduler;
mod service;
mod settings;
mod sizing;
mod stop;
mod submission;
#[cfg(test)]
mod tests;
mod text;
mod thought;
mod worker;

pub use self::core::{Engine, Load};
pub use crate::models::chat_template::TemplateOptions;
pub use crate::models::latent::Latent;
pub use crate::models::patches::PixelLimits;
pub use crate::models::tokenizer::Role;
pub use conditions::Conditioner;
pub use constraint::Constraint;
pub use encoder::TextEncoder;
pub use limits::Limits;
pub use loading::{Inspector, MemoryPlan};
pub use manifest::{Manifest, Pictures, Start};
pub use model::{LoraModule, Model};
pub use platform::Platform;
pub use requests::*;
pub use sampling::{Sampling, SamplingOverrides};
pub use service::Service;
pub use settings::{Condition, DecodingOverrides, FlowOverrides, FlowSettings, Mode, Overrides, Settings};
pub use sizing::{fit, view_size};
pub use stop::StopFilter;
pub use submission::{Handle, Submission};
pub use thought::Thought;
