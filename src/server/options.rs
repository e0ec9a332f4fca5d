//! The server's settings. They double as command-line flags.

use std::num::NonZeroU16;
use std::time::Duration;

use clap::builder::NonEmptyStringValueParser;

/// For idle clients, health checks and refusals, beyond the connections of the requests that are admitted.
const SPARE_CONNECTIONS: usize = 512;

#[derive(Clone, clap::Args)]
#[group(id = "server")]
#[command(next_help_heading = "Server")]
pub struct Options {
    /// The address to listen on; 0.0.0.0 lets other machines in
    #[arg(long, default_value = "127.0.0.1")]
    pub host: String,
    /// 0 takes a free one
    #[arg(long, default_value_t = 8000)]
    pub port: u16,
    /// The bearer token that every request but /health must carry
    #[arg(long, env = "SPECFLOW_API_KEY", hide_env_values = true, value_parser = NonEmptyStringValueParser::new())]
    pub api_key: Option<String>,
    /// The model's name, which requests must then use [default: that of --model, and any name is served]
    #[arg(long, value_name = "NAME")]
    pub served_model_name: Option<String>,
    /// The most requests that wait beyond those that run; more get a 429
    #[arg(long, default_value_t = 2048)]
    pub max_queue: u16,
    /// The most of those that have pictures, or a body above 128 KiB
    #[arg(long, default_value_t = 128)]
    pub max_picture_queue: u16,
    /// The largest request, in MiB; a larger one gets a 413
    #[arg(long, default_value = "32")]
    pub max_body_mib: NonZeroU16,
    /// The most open connections; more wait to be accepted [default: 512 more than the requests that run or wait]
    #[arg(long)]
    pub max_connections: Option<NonZeroU16>,
    /// How long a client may stay idle, take over a request's head or its body, or leave a response unread
    #[arg(long, default_value = "120")]
    pub client_timeout_seconds: NonZeroU16,
    /// How long requests may take to finish after SIGTERM
    #[arg(long, default_value_t = 300)]
    pub drain_seconds: u64,
}

impl Options {
    pub(super) fn most_connections(&self, places: usize) -> usize {
        self.max_connections.map_or(places + SPARE_CONNECTIONS, |most| most.get().into())
    }

    pub(super) fn client_timeout(&self) -> Duration {
        Duration::from_secs(self.client_timeout_seconds.get().into())
    }
}
