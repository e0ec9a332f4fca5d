//! OpenAI's requests as [`Work`](crate::engine::Work), and the results as its responses, apart from HTTP.
//!
//! ```
//! use serde_json::json;
//! use specflow::backend::Device;
//! use specflow::engine::{Engine, Event, Limits, Model};
//! use specflow::openai::{ChatRequest, Deployment};
//! use specflow::solver::Overrides;
//!
//! let model = Model::nano()?;
//! let mut engine = Engine::load(&Device::cpu(), &model, Limits::default())?;
//! let deployment = Deployment::new("nano", model, Overrides::default(), engine.sampling(), engine.platform());
//! let body = json!({"messages": [{"role": "user", "content": "HHFH\nFSFF\nFHFF\nFGHF"}]});
//! let (work, completion) = ChatRequest::new(body)?.prepare(&deployment, 0)?;
//! let mut tokens = Vec::new();
//! let output = engine.finish(work, |event| {
//!     if let Event::Token(token) = event {
//!         tokens.push(token);
//!     }
//! })?;
//! assert_eq!(completion.respond(&output, &tokens)?["choices"][0]["message"]["content"], "L D D R");
//! # anyhow::Ok(())
//! ```

mod chunks;
mod completion;
mod deployment;
mod edit;
mod episode;
mod error;
mod messages;
mod pictures;
mod request;
mod unsupported;

pub use chunks::Chunks;
pub use completion::{Completion, token_counts};
pub use deployment::{DEFAULT_MAX_TOKENS, Deployment, unix_time};
pub use edit::{EditForm, EditResponder};
pub use error::ApiError;
pub use messages::{picture_files, read_conversation};
pub use request::ChatRequest;
