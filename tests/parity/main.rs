//! The published architectures against stock diffusers and transformers: each part, whole edits, whole episodes.
//!
//! `SPECFLOW_FIXTURES` names another folder of cases, such as full-width blocks. See docs/testing.md.

#[macro_use]
#[path = "../support/mod.rs"]
mod support;

mod case;
mod edits;
mod episodes;
mod hopper;
mod language;
mod noise;
mod parts;
mod published;
mod saved;
