//! An OpenAI-compatible HTTP server over a [`Service`]. `docs/server.md` is its manual.

mod access;
mod call;
mod chat;
mod connections;
mod edits;
mod errors;
mod metrics;
mod options;
mod routes;
mod state;

use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use tokio::sync::oneshot;

use crate::backend::DeviceId;
use crate::engine::{Limits, Model, Service};
use crate::openai::Deployment;
use crate::solver::{Overrides, ReplyOverrides};
use access::Access;
pub use options::Options;
use state::Shared;

/// It holds its port from the start, so that a busy one shows before a model is loaded.
pub struct Server {
    listener: TcpListener,
    address: SocketAddr,
    options: Options,
}

impl Server {
    pub fn bind(options: Options) -> Result<Self> {
        let Options { host, port, .. } = &options;
        let listener = TcpListener::bind((host.as_str(), *port));
        let listener = listener.with_context(|| format!("cannot listen on {host} port {port}"))?;
        listener.set_nonblocking(true)?;
        Ok(Self { address: listener.local_addr()?, listener, options })
    }

    pub fn warning(&self) -> Option<String> {
        (!self.is_local() && self.options.api_key.is_none())
            .then(|| format!("anyone who can reach {} can use this server: see --api-key", self.address))
    }

    fn is_local(&self) -> bool {
        self.address.ip().to_canonical().is_loopback()
    }

    /// Loads the model, calls `on_ready`, and serves until a signal has drained it.
    pub fn run(
        self,
        model: Model,
        (overrides, reply): (Overrides, ReplyOverrides),
        (devices, limits): (Vec<DeviceId>, Limits),
        on_ready: impl FnOnce(SocketAddr) -> Result<()>,
    ) -> Result<()> {
        overrides.apply(model.manifest.settings())?;
        reply.check()?;
        let options = &self.options;
        let name = options.served_model_name.clone().unwrap_or_else(|| default_name(&model));
        ensure!(model.adapter_names().all(|adapter| adapter != name), "an adapter has the model's own name, {name:?}");
        let service = Service::start(&devices, &model, limits)?;
        let deployment = Deployment {
            checks_name: options.served_model_name.is_some(),
            reply,
            ..Deployment::new(&name, model, overrides, service.sampling(), service.platform())
        };
        let shared = Arc::new(Shared::new(service, deployment, options));
        let places = shared.capacity();
        // The usual soft limit of 1024 files is below the connections of a full queue.
        _ = rlimit::increase_nofile_limit(u64::MAX);
        let access = Access::new(options.api_key.as_deref(), self.is_local());
        let router = routes::router(shared.clone(), access, options);
        // Each blocking thread may hold a picture that is being decoded.
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .max_blocking_threads(std::thread::available_parallelism().map_or(1, usize::from))
            .enable_all()
            .build()?;
        runtime.block_on(self.serve(router, places, on_ready))
    }

    async fn serve(
        self,
        router: axum::Router,
        places: usize,
        on_ready: impl FnOnce(SocketAddr) -> Result<()>,
    ) -> Result<()> {
        let mut signalled = signals()?;
        let listener = tokio::net::TcpListener::from_std(self.listener)?;
        let (drain, drained) = oneshot::channel::<()>();
        let limits = (self.options.most_connections(places), self.options.client_timeout());
        let serving = connections::serve(listener, router, limits, drained);
        on_ready(self.address)?;
        let patience = async {
            signalled().await;
            drop(drain);
            _ = tokio::time::timeout(Duration::from_secs(self.options.drain_seconds), signalled()).await;
        };
        tokio::select! {
            biased;
            served = serving => served,
            () = patience => bail!("stopped before all requests had finished"),
        }
    }
}

/// A built-in model is shown as `nano:`.
fn default_name(model: &Model) -> String {
    model.folder.to_string().trim_end_matches(':').into()
}

/// Each call waits for the next SIGTERM or SIGINT.
#[cfg(unix)]
fn signals() -> Result<impl AsyncFnMut()> {
    use tokio::signal::unix::{SignalKind, signal};
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move || {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

#[cfg(windows)]
fn signals() -> Result<impl AsyncFnMut()> {
    let mut interrupt = tokio::signal::windows::ctrl_c()?;
    Ok(async move || _ = interrupt.recv().await)
}
