//! Accepting connections, within a limit on their number and on how long a client may keep one waiting.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use axum::Router;
use axum::serve::Listener;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio_io_timeout::TimeoutWriter;

/// Closes the port when `stop` ends, and returns when the requests under way have been answered.
pub(super) async fn serve(
    mut listener: TcpListener,
    router: Router,
    (most_connections, client_timeout): (usize, Duration),
    stop: impl Future,
) -> Result<()> {
    let (room, graceful, mut stop) = (Arc::new(Semaphore::new(most_connections)), GracefulShutdown::new(), pin!(stop));
    let mut http = http1::Builder::new();
    // Its clock starts when the connection falls idle, so it closes idle connections too.
    http.timer(TokioTimer::new()).header_read_timeout(client_timeout);
    loop {
        let accept = async { (room.clone().acquire_owned().await, Listener::accept(&mut listener).await.0) };
        let (permit, stream) = tokio::select! {
            (permit, stream) = accept => (permit?, stream),
            _ = &mut stop => break,
        };
        // A stream's small chunks must not wait for one another.
        _ = stream.set_nodelay(true);
        let mut stream = TimeoutWriter::new(stream);
        stream.set_timeout(Some(client_timeout));
        let connection =
            http.serve_connection(TokioIo::new(Box::pin(stream)), TowerToHyperService::new(router.clone()));
        let connection = graceful.watch(connection);
        tokio::spawn(async move { drop((connection.await, permit)) });
    }
    drop(listener);
    graceful.shutdown().await;
    Ok(())
}
