//! The thread that serves `/metrics`, `/healthz` and `/readyz`.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread::JoinHandle;
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;
use tokio::sync::{Mutex, oneshot};
use tokio::task::AbortHandle;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use uringlog_cluster::image::{BrokerState, NodeId};
use uringlog_io::Socket;

use super::exposition;
use crate::context::{MetricsRequest, MetricsSnapshot, ReactorMessage, SharedState};

const CONNECTION_COUNT_MAX: usize = 64;
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(10);
const ACCEPT_RETRY_INTERVAL: Duration = Duration::from_millis(100);
const HEADER_BYTES_MAX: usize = 16 << 10;
/// The timeout for a reactor's response to a `MetricsRequest`, after which the reactor is reported
/// as unhealthy.
const REACTOR_TIMEOUT: Duration = Duration::from_secs(5);
/// The longest wait for a running migration, which a stalled disk can delay indefinitely.
const MIGRATION_TIMEOUT: Duration = Duration::from_secs(3);
const RETRY_INTERVAL: Duration = Duration::from_millis(1);
/// The minimum interval between full snapshots, regardless of the number of scrapers.
const SNAPSHOT_INTERVAL: Duration = Duration::from_millis(100);

/// The handle of the HTTP server thread. Dropping the handle stops and joins the thread.
pub(crate) struct MetricsServer {
    pub(crate) address: SocketAddr,
    /// The sender whose drop makes `server_thread` exit.
    stop_sender: Option<oneshot::Sender<()>>,
    server_thread: Option<JoinHandle<()>>,
}

struct MetricsService {
    shared: Arc<SharedState>,
    next_snapshot_time: Mutex<Instant>,
}

impl MetricsServer {
    pub(crate) fn start(socket: &Socket, shared: Arc<SharedState>) -> io::Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let (stop_sender, stop_receiver) = oneshot::channel();
        let listener = {
            let _runtime_guard = runtime.enter();
            TcpListener::from_std(socket.to_listener()?)?
        };
        let address = listener.local_addr()?;
        let service = MetricsService { shared, next_snapshot_time: Instant::now().into() };
        let run_server = move || {
            runtime.block_on(async {
                tokio::select! { () = Arc::new(service).accept_connections(listener) => {}, _ = stop_receiver => {} }
            })
        };
        tracing::info!(%address, "serving /metrics, /healthz and /readyz");
        let server_thread =
            std::thread::Builder::new().name("uringlog-http".into()).spawn(run_server)?;
        Ok(Self { address, stop_sender: Some(stop_sender), server_thread: Some(server_thread) })
    }
}

impl Drop for MetricsServer {
    fn drop(&mut self) {
        self.stop_sender = None;
        if let Some(thread) = self.server_thread.take() {
            let _ = thread.join();
        }
    }
}

impl MetricsService {
    async fn accept_connections(self: Arc<Self>, listener: TcpListener) {
        let mut connection_tasks = VecDeque::<AbortHandle>::new();
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                sleep(ACCEPT_RETRY_INTERVAL).await;
                continue;
            };
            connection_tasks.retain(|task| !task.is_finished());
            // Closes the oldest connection at `CONNECTION_COUNT_MAX`, so that idle connections cannot
            // block a health check.
            connection_tasks
                .drain(..connection_tasks.len().saturating_sub(CONNECTION_COUNT_MAX - 1))
                .for_each(|task| task.abort());
            let service = self.clone();
            let task = tokio::spawn(async move {
                let request_handler = service_fn(|request: Request<_>| {
                    service.handle_http_request(request.uri().path().into())
                });
                let connection = http1::Builder::new()
                    .keep_alive(false)
                    .max_buf_size(HEADER_BYTES_MAX)
                    .serve_connection(TokioIo::new(stream), request_handler);
                let _ = timeout(CONNECTION_TIMEOUT, connection).await;
            });
            connection_tasks.push_back(task.abort_handle());
        }
    }

    async fn handle_http_request(&self, path: String) -> Result<Response<String>, Infallible> {
        let build_status_and_body = |result: Result<String, String>| match result {
            Ok(body) => (StatusCode::OK, body),
            Err(reason) => (StatusCode::SERVICE_UNAVAILABLE, reason + "\n"),
        };
        let (status, body) = match &*path {
            "/metrics" => build_status_and_body(self.render_metrics().await),
            "/healthz" => build_status_and_body(self.check_health().await.map(|()| "ok\n".into())),
            "/readyz" => {
                build_status_and_body(self.check_readiness().await.map(|()| "ok\n".into()))
            }
            _ => (
                StatusCode::NOT_FOUND,
                "unknown path; expected /metrics, /healthz or /readyz\n".into(),
            ),
        };
        let response = Response::builder()
            .status(status)
            .header("content-type", "text/plain; version=0.0.4; charset=utf-8")
            .header("x-content-type-options", "nosniff");
        Ok(response.body(body).expect("the status and headers are valid"))
    }

    async fn render_metrics(&self) -> Result<String, String> {
        let mut next_snapshot_time = self.next_snapshot_time.lock().await;
        sleep_until(*next_snapshot_time).await;
        *next_snapshot_time = Instant::now() + SNAPSHOT_INTERVAL;
        exposition::encode_metrics(&self.shared, &self.collect_full_snapshots().await?)
            .map_err(|error| error.to_string())
    }

    /// Collects the snapshots between migrations, because a migrating partition is on no reactor.
    async fn collect_full_snapshots(&self) -> Result<Vec<MetricsSnapshot>, String> {
        let migration_pause = self.shared.slot_directory.pause_migrations();
        let deadline = Instant::now() + MIGRATION_TIMEOUT;
        while migration_pause.has_running_migration() && Instant::now() < deadline {
            sleep(RETRY_INTERVAL).await;
        }
        self.collect_snapshots(true).await
    }

    async fn collect_snapshots(
        &self,
        is_full_snapshot: bool,
    ) -> Result<Vec<MetricsSnapshot>, String> {
        let request_snapshot = async |(index, core)| {
            let (sender, receiver) = oneshot::channel();
            let send_snapshot = Box::new(move |snapshot| _ = sender.send(snapshot));
            let mut message =
                ReactorMessage::CollectMetrics(MetricsRequest { is_full_snapshot, send_snapshot });
            let response = timeout(REACTOR_TIMEOUT, async {
                while let Err(unsent_message) = self.shared.mailbox_sender.send(index, message) {
                    message = unsent_message;
                    sleep(RETRY_INTERVAL).await;
                }
                receiver.await.ok()
            });
            response.await.ok().flatten().ok_or(format!(
                "the reactor on core {core} did not respond within {REACTOR_TIMEOUT:?}"
            ))
        };
        futures_util::future::try_join_all(
            self.shared.settings.cores.iter().copied().enumerate().map(request_snapshot),
        )
        .await
    }

    async fn check_health(&self) -> Result<(), String> {
        self.collect_snapshots(false).await.map(drop)
    }

    async fn check_readiness(&self) -> Result<(), String> {
        self.check_health().await?;
        let metadata = self.shared.metadata.load();
        let node_id = NodeId(self.shared.settings.node_id);
        let reason = match metadata.image.get_broker_state(node_id) {
            _ if self.shared.is_stopping.load(Ordering::Relaxed) => "it is shutting down",
            _ if !metadata.has_joined() => "it has not joined its cluster",
            BrokerState::ShuttingDown => "it is shutting down",
            BrokerState::Fenced => "the controller has fenced it",
            BrokerState::Live => return Ok(()),
        };
        Err(format!("node {node_id} is not ready: {reason}"))
    }
}
