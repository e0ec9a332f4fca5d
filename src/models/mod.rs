//! The networks, each written once over the backend's ops.

pub mod arena;
pub mod chat_template;
pub mod config;
pub mod decoder;
pub mod graph;
pub mod language;
pub mod latent;
mod layers;
pub mod mmdit;
mod modulation;
pub mod patches;
pub mod prompt;
pub mod tokenizer;
pub mod top_k;
pub mod vae;
pub mod vision;
