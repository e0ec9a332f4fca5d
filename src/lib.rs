//! SpecFlow inference: a vision-language model thinks in text while a flow model redraws one picture.
//!
//! ```
//! use specflow::backend::Device;
//! use specflow::engine::{Engine, Limits, Model};
//! use specflow::solver::{Overrides, Problem, Report};
//! use specflow::tasks::{Level, Task};
//!
//! let mut engine = Engine::load(&Device::cpu(), &Model::nano()?, Limits::default())?;
//! let level = Level::generate(Task::Maze, 4, 0, 0)?;
//! let problem = Problem::level(level, None, engine.manifest(), &Overrides::default())?;
//! let outcome = engine.run(problem.request(), |thought| println!("{thought}"))?;
//! assert_eq!(Report::new(&problem, &outcome, engine.platform()).solved, Some(true));
//! # anyhow::Ok(())
//! ```
//!
//! [`engine::Service`] runs many requests at once, on threads of its own. The features `cli`, `server` and `plots` are
//! on by default, and an embedder can turn them off.

// Some helpers serve only the commands.
#![cfg_attr(not(feature = "cli"), allow(dead_code))]

pub mod backend;
pub mod engine;
pub mod openai;
pub mod picture;
#[cfg(feature = "server")]
pub mod server;
pub mod solver;
pub mod tasks;
pub mod weights;

// These are public only for the binary and the tests, and may change in any release.
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
#[doc(hidden)]
pub mod evaluation;
#[doc(hidden)]
pub mod flow;
#[doc(hidden)]
pub mod kv;
#[doc(hidden)]
pub mod models;

#[cfg(feature = "cli")]
mod batch;
#[cfg(feature = "cli")]
mod dataset;
mod digest;
mod json;
mod lru;
#[cfg(feature = "cli")]
mod measure;
mod panics;
mod paths;
#[cfg(feature = "python")]
mod python;
mod signature;
mod staging;
