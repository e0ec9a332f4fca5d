//! Files of JSON lines, run so that each row ends with exactly one line of results however often the job is cut short.
//!
//! Each result carries a hash of its row. A job hashes its input, strikes out the hashes that its output has already,
//! and streams the rows that are left through the engines. The results file is thus the only record of progress.

mod answer;
mod audit;
mod dry_run;
mod files;
mod fingerprint;
mod input;
mod job;
mod lines;
mod merge;
mod pictures;
mod pipeline;
mod prepare;
mod progress;
mod results;
mod row;
mod signals;
#[cfg(test)]
mod tests;

pub use input::Shard;
#[cfg(feature = "python")]
pub(crate) use input::unique_names;
pub use job::{Batch, Options};
pub use merge::merge;
pub use progress::{Tally, Tell};
pub use results::Resume;
pub use signals::stop_on_signals;
