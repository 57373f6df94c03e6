//! The agent, which forwards the data directory's spools and exposes the library over HTTP.

mod admission;
mod api;
mod authorization;
mod dashboard;
mod error;
mod leases;
mod listener;
mod open_queues;
mod peer;
mod shared_consumer;
mod target;
mod tls;
mod upload;

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use futures_util::future::join_all;
use lina::Lina;
use lina::admin::SpoolHandle;
use metrics_exporter_prometheus::PrometheusHandle;
use parking_lot::Mutex;
use tokio::task::spawn_blocking;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::output::print_status;
use authorization::{AuthorizedRouter, Authorizer};
use error::ApiError;
use leases::Leases;
use listener::Listener;
use target::Target;
pub use tls::TlsPaths;
use upload::UploadLimiter;

const MAINTENANCE_INTERVAL: Duration = Duration::from_secs(4);
/// The minimum timeout for closing the listener, and again for closing the targets. It lets the
/// last acks complete even if the grace period has ended.
const MIN_CLOSE_TIMEOUT: Duration = Duration::from_secs(2);

/// The agent's settings. `Debug` is not derived, because it would print `token`.
pub struct Settings {
    /// `HOST:PORT` or `unix:PATH`.
    pub listen_address: String,
    pub token: Option<String>,
    pub tls: Option<TlsPaths>,
    pub max_connections: usize,
    pub client_timeout: Duration,
    pub grace_period: Duration,
}

/// The state that all requests share.
struct Agent {
    /// The first target is the default.
    targets: Vec<Target>,
    leases: Leases,
    uploads: UploadLimiter,
    authorizer: Authorizer,
    metrics: PrometheusHandle,
    /// The spools at the last `/metrics` request, kept to clear the metrics of deleted spools.
    last_scraped_spools: Mutex<Vec<SpoolHandle>>,
    /// Cancelled by SIGINT or SIGTERM.
    stop: CancellationToken,
}

impl Agent {
    /// Returns the target called `name`, or the default target if `name` is `None`.
    fn find_target(&self, name: Option<&str>) -> Result<&Target, ApiError> {
        let is_match = |target: &&Target| name.is_none_or(|name| name == target.lina.target());
        self.targets.iter().find(is_match).ok_or_else(|| {
            // The error omits `name`, because it can be a URL with a password.
            let names: Vec<_> = self.targets.iter().map(|target| target.lina.target()).collect();
            ApiError::not_found(format_args!(
                "unknown target; expected one of: {}",
                names.join(", ")
            ))
        })
    }

    /// Runs `operation`, which blocks on disk I/O, on the blocking thread pool.
    async fn run_blocking<T: Send + 'static>(
        self: &Arc<Self>,
        operation: impl FnOnce(&Self) -> lina::Result<T> + Send + 'static,
    ) -> Result<T, ApiError> {
        let agent = self.clone();
        let result =
            spawn_blocking(move || operation(&agent)).await.map_err(|_| ApiError::stopping())?;
        Ok(result?)
    }

    async fn run_maintenance_loop(self: Arc<Self>) {
        loop {
            let agent = self.clone();
            let _ = spawn_blocking(move || agent.targets.iter().for_each(Target::run_maintenance))
                .await;
            for target in &self.targets {
                target.reopen_stopped_spools().await;
            }
            tokio::time::sleep(MAINTENANCE_INTERVAL).await;
        }
    }
}

/// Serves until SIGINT or SIGTERM. `clients` has one client per target, the default first.
pub async fn run_agent(
    clients: Vec<Lina>,
    settings: Settings,
    metrics: PrometheusHandle,
) -> Result<()> {
    let stop = crate::signals::install_stop_handler()?;
    let listener = Listener::bind(&settings).await?;
    let agent = Arc::new(Agent {
        targets: clients.into_iter().map(Target::new).collect(),
        leases: Leases::default(),
        uploads: UploadLimiter::new(settings.client_timeout),
        authorizer: Authorizer::new(settings.token, listener.socket_kind()),
        metrics,
        last_scraped_spools: Mutex::default(),
        stop,
    });
    let _maintenance_task =
        AbortOnDropHandle::new(tokio::spawn(agent.clone().run_maintenance_loop()));
    print_status!("listening on {}", listener.format_address());

    let stop_listener = CancellationToken::new();
    let router = AuthorizedRouter::new(agent.clone(), api::create_router(agent.clone()));
    let server = listener.serve_connections(router, stop_listener.clone());
    let mut server_task = AbortOnDropHandle::new(tokio::spawn(server));

    let grace_period = settings.grace_period;
    let graceful_stop = async {
        agent.stop.cancelled().await;
        let stopped_at = Instant::now();
        let get_close_timeout =
            || grace_period.saturating_sub(stopped_at.elapsed()).max(MIN_CLOSE_TIMEOUT);

        // The listener stays open until the clients have settled their leases through it.
        let _ = tokio::time::timeout(grace_period, agent.leases.wait_until_settled()).await;
        stop_listener.cancel();
        let _ = tokio::time::timeout(get_close_timeout(), &mut server_task).await;
        get_close_timeout()
    };
    let close_timeout = tokio::select! {
        close_timeout = graceful_stop => close_timeout,
        never = agent.leases.run_expiry_loop() => never,
    };

    agent.leases.release_all();
    join_all(agent.targets.iter().map(|target| target.shut_down(close_timeout))).await;
    Ok(())
}
