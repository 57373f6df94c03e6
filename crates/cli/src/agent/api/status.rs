//! The status, health and metrics endpoints.

use std::time::Duration;

use axum::Json;
use axum::extract::State;
use futures_util::future::join_all;
use serde::Serialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use super::AgentState;
use super::params::{QueryParams, QueuePath, TargetParam};
use crate::agent::{Agent, ApiError, Target};
use crate::report::queue::fetch_queue_status;
use crate::report::ring::convert_rings_to_json;
use crate::report::spool::SpoolReport;
use crate::value_parsers::parse_queue_name;

const NODE_CHECK_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Serialize, ToSchema)]
#[schema(as = Status)]
pub struct AgentStatus {
    /// The names of the brokers that this agent forwards to. The first is the default.
    targets: Vec<String>,
    /// Every spool in the data directory, for any target, and every producer that has no spool.
    spools: Vec<SpoolReport>,
    /// The queues that clients are receiving from.
    #[serde(rename = "receiving")]
    consumers: Vec<ConsumerStatus>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Reading)]
struct ConsumerStatus {
    queue: String,
    target: String,
    /// Why delivery is blocked, or null if it is not.
    #[serde(rename = "trouble")]
    blocked_reason: Option<String>,
}

/// Blocks on disk I/O.
fn read_status(agent: &Agent) -> lina::Result<AgentStatus> {
    let mut status = AgentStatus { targets: Vec::new(), spools: Vec::new(), consumers: Vec::new() };
    // All targets share one data directory, so the default target lists every spool.
    for spool in agent.targets[0].lina.spools()? {
        let report = SpoolReport::from_spool(&spool)
            .unwrap_or_else(|error| SpoolReport::from_read_error(&spool, &error));
        status.spools.push(report);
    }

    for target in &agent.targets {
        let target_name = target.lina.target();
        status.targets.push(target_name.into());
        add_orphan_errors(&mut status.spools, target);
        status.consumers.extend(target.map_consumers(|queue, consumer| ConsumerStatus {
            queue: queue.into(),
            target: target_name.into(),
            blocked_reason: consumer.get_blocked_reason(),
        }));
        for backlog in target.read_producer_backlogs() {
            if !backlog.is_spooled {
                status.spools.push(SpoolReport::from_backlog(backlog, target_name));
            }
        }
    }
    Ok(status)
}

/// Sets `last_error` in the reports of the orphaned spools of `target`. While the broker is
/// unreachable, no process locks an orphaned spool, so the error is not recorded on disk.
fn add_orphan_errors(reports: &mut [SpoolReport], target: &Target) {
    for backlog in target.read_orphan_backlogs() {
        let is_same_spool = |report: &&mut SpoolReport| {
            report.queue == backlog.queue && report.target == target.lina.target()
        };
        if backlog.waiting > 0
            && let Some(error) = &backlog.last_error
            && let Some(report) = reports.iter_mut().find(is_same_spool)
        {
            report.last_error = Some(error.to_string());
        }
    }
}

/// Get the status of the spools and consumers
#[utoipa::path(
    get,
    path = "/v1/status",
    operation_id = "status",
    responses((status = 200, description = "The local status. No broker is queried.", body = AgentStatus))
)]
pub(super) async fn get_status(State(agent): AgentState) -> Result<Json<AgentStatus>, ApiError> {
    agent.run_blocking(read_status).await.map(Json)
}

/// Get the broker's message counts for a queue
#[utoipa::path(
    get,
    path = "/v1/queues/{queue}/status",
    operation_id = "queue_status",
    params(QueuePath, TargetParam),
    responses((status = 200, description = "The `broker` object of `lina status QUEUE --json`.", body = Object))
)]
pub(super) async fn get_queue_status(
    State(agent): AgentState,
    QueuePath { queue }: QueuePath,
    QueryParams(params): QueryParams<TargetParam>,
) -> Result<Json<Value>, ApiError> {
    let target = agent.find_target(params.target.as_deref())?;
    let queue = parse_queue_name(&queue)?;
    Ok(Json(fetch_queue_status(&target.lina, &queue).await))
}

/// Get the rings and the health of their nodes
///
/// A ring is a set of nodes that queues are sharded across. A node is a broker and its backups.
#[utoipa::path(
    get,
    path = "/v1/rings",
    operation_id = "rings",
    params(TargetParam),
    responses((status = 200, description = "The output of `lina ring show --json`. Each node also has `error`, which is null if the node is healthy.", body = Object))
)]
pub(super) async fn get_rings(
    State(agent): AgentState,
    QueryParams(params): QueryParams<TargetParam>,
) -> Result<Json<Value>, ApiError> {
    let lina = &agent.find_target(params.target.as_deref())?.lina;
    let layout = lina.rings().await?;
    let ring_checks = layout.rings.iter().map(|ring| {
        join_all(ring.nodes.iter().map(|node| lina.check_node(node, NODE_CHECK_TIMEOUT)))
    });

    let mut response = convert_rings_to_json(&layout);
    for (ring_index, node_results) in join_all(ring_checks).await.into_iter().enumerate() {
        for (node_index, result) in node_results.into_iter().enumerate() {
            let error = result.err().map(|error| error.to_string());
            response["rings"][ring_index]["nodes"][node_index]["error"] = json!(error);
        }
    }
    Ok(Json(response))
}

/// Check that the agent accepts requests
///
/// No token is required. A broker outage does not fail the check, because sends still succeed.
#[utoipa::path(
    get,
    path = "/healthz",
    operation_id = "health",
    responses((status = 200, description = "The agent is healthy.", body = String))
)]
pub(super) async fn check_health(State(agent): AgentState) -> Result<&'static str, ApiError> {
    if agent.stop.is_cancelled() {
        return Err(ApiError::stopping());
    }
    if agent.targets.iter().any(Target::has_stopped_spool) {
        return Err(ApiError::unavailable(
            "a spool has stopped: an fsync failed, or its files were deleted",
        ));
    }
    Ok("ok\n")
}

/// Get the Prometheus metrics
#[utoipa::path(
    get,
    path = "/metrics",
    operation_id = "metrics",
    responses((status = 200, description = "The metrics, in the Prometheus text format.", body = String))
)]
pub(super) async fn get_metrics(State(agent): AgentState) -> Result<String, ApiError> {
    agent.run_blocking(render_metrics).await
}

/// Blocks on disk I/O.
fn render_metrics(agent: &Agent) -> lina::Result<String> {
    let mut last_scraped_spools = agent.last_scraped_spools.lock();
    let spools = agent.targets[0].lina.spools()?;
    for deleted_spool in last_scraped_spools.iter().filter(|spool| !spool.path().exists()) {
        deleted_spool.clear_metrics();
    }
    for spool in &spools {
        // `/v1/status` reports the error of an unreadable spool.
        let _ = spool.record_metrics();
    }
    *last_scraped_spools = spools;
    Ok(agent.metrics.render())
}
