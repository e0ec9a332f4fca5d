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
mod edit;
mod episode;
mod error;
mod messages;
mod pictures;
mod request;
mod unsupported;

use std::time::{SystemTime, UNIX_EPOCH};

pub use chunks::Chunks;
pub use completion::{Completion, token_counts};
pub use edit::{EditForm, EditResponder};
pub use error::ApiError;
pub use request::ChatRequest;

use crate::engine::{Model, Platform, Sampling};
use crate::solver::Overrides;

/// A reply holds pages for all of its limit from the start, so a whole context for each would let few run at once.
pub const DEFAULT_MAX_TOKENS: usize = 4096;

/// More would let one request hold a device for a long time, and gain nothing.
const MAX_STEPS: usize = 100;

/// The model that requests are put to, and their defaults.
pub struct Deployment {
    pub name: String,
    pub model: Model,
    pub overrides: Overrides,
    /// The controller checkpoint's own settings.
    pub sampling: Sampling,
    pub platform: Platform,
    /// A request's limit is clamped to this.
    pub max_tokens: usize,
}

impl Deployment {
    pub fn new(name: &str, model: Model, overrides: Overrides, sampling: Sampling, platform: Platform) -> Self {
        Self { name: name.into(), model, overrides, sampling, platform, max_tokens: DEFAULT_MAX_TOKENS }
    }
}

pub fn unix_time() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |elapsed| elapsed.as_secs())
}
