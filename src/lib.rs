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

pub mod backend;
pub mod batch;
pub mod dataset;
pub mod digest;
pub mod engine;
pub mod evaluation;
pub mod flow;
mod json;
pub mod kv;
pub mod measure;
pub mod models;
pub mod openai;
mod panics;
pub mod picture;
pub mod server;
mod signature;
pub mod solver;
pub mod staging;
pub mod tasks;
pub mod weights;
