//! Tracing spans and metrics.
//!
//! This is a separate test binary, because the metrics recorder and the subscriber are global.
#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

use std::sync::LazyLock;
use std::time::Duration;

use lina::testing::Harness;
use lina::{Failure, Message};
use lina_testbed::{WAIT_TIMEOUT, wait_until};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use opentelemetry::trace::{SpanKind, TraceContextExt, TracerProvider};
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::trace::{SdkTracerProvider, SpanData, SpanExporter};
use parking_lot::Mutex;
use tracing::Instrument;
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::prelude::*;

static EXPORTED_SPANS: Mutex<Vec<SpanData>> = Mutex::new(Vec::new());

#[derive(Debug)]
struct InMemoryExporter;

impl SpanExporter for InMemoryExporter {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        EXPORTED_SPANS.lock().extend(batch);
        Ok(())
    }
}

/// Installs the global subscriber and metrics recorder on first use.
static METRICS: LazyLock<PrometheusHandle> = LazyLock::new(|| {
    let tracer =
        SdkTracerProvider::builder().with_simple_exporter(InMemoryExporter).build().tracer("test");
    tracing_subscriber::registry().with(tracing_opentelemetry::layer().with_tracer(tracer)).init();
    PrometheusBuilder::new().install_recorder().unwrap()
});

async fn create_harness() -> Harness {
    LazyLock::force(&METRICS);
    Harness::new().await.unwrap()
}

/// Waits until a span named `name` is exported, and returns it.
#[track_caller]
fn wait_for_span(name: &str) -> SpanData {
    let find_span = || EXPORTED_SPANS.lock().iter().find(|span| span.name == name).cloned();
    wait_until(&format!("span {name:?} is exported"), || find_span().is_some());
    find_span().unwrap()
}

/// Waits until the Prometheus output contains `expected_line`.
#[track_caller]
fn wait_for_metric(expected_line: &str) {
    let description = format!("the metrics contain {expected_line}");
    wait_until(&description, || METRICS.render().lines().any(|line| line == expected_line));
}

#[tokio::test(flavor = "multi_thread")]
async fn trace_context_propagates_through_spool_outbox_and_calls() {
    LazyLock::force(&METRICS);
    let directory = tempfile::tempdir().unwrap();
    let lina = lina::Lina::builder().data(&directory).open().await.unwrap();
    let url = format!("sqlite:{}?mode=rwc", directory.path().join("shop.db").display());
    let pool = lina::sqlx::SqlitePool::connect(&url).await.unwrap();
    tokio::spawn(lina.consumer("prices").run_replying(async |request| Ok(request)));
    tokio::spawn(lina.consumer("orders").once("billing", pool).run(async |tx, order| {
        tx.send("invoices", Message::new(order.body().clone()))?;
        Ok(())
    }));

    let root_span = tracing::info_span!("checkout");
    let producer = lina.producer("orders").await.unwrap();
    let id = producer.send(Message::new("Emma")).instrument(root_span.clone()).await.unwrap();
    let caller = lina.caller("prices");
    let request_price = async move |_| {
        let replies = caller.stream_requests([Message::new("?")], WAIT_TIMEOUT)?;
        futures_util::StreamExt::count(replies).await;
        Ok(())
    };
    lina.consumer("invoices").limit(1).run(request_price).await.unwrap();

    let mut parent = root_span.context().span().span_context().clone();
    for queue in ["orders", "invoices", "prices"] {
        for (operation, kind) in [("send", SpanKind::Producer), ("process", SpanKind::Consumer)] {
            let span = wait_for_span(&format!("{operation} {queue}"));
            assert_eq!(span.span_context.trace_id(), parent.trace_id(), "{}", span.name);
            assert_eq!(span.parent_span_id, parent.span_id(), "{}", span.name);
            assert_eq!(span.span_kind, kind, "{}", span.name);
            parent = span.span_context;
        }
    }

    let attributes = wait_for_span("process orders").attributes;
    for (name, value) in
        [("messaging.destination.name", "orders"), ("messaging.message.id", &id.to_string())]
    {
        assert!(
            attributes.iter().any(|pair| pair.key.as_str() == name && pair.value.as_str() == value),
            "{attributes:?}"
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn gauges_report_reason_for_paused_consumer_and_blocked_key() {
    let harness = create_harness().await;
    for queue in ["paused", "blocked"] {
        harness.send(queue, Message::new("x").with_key("k")).await.unwrap();
    }
    let paused_task = tokio::spawn(
        harness.lina().consumer("paused").run(async |_| Err(Failure::unavailable("down"))),
    );
    let blocking_consumer = harness
        .lina()
        .consumer("blocked")
        .block_key_on_failure()
        .backoff(Duration::from_secs(600), Duration::MAX);
    let blocked_task =
        tokio::spawn(blocking_consumer.run(async |_| Err(Failure::permanent("rejected"))));

    let gauges = [
        r#"lina_stalled{queue="paused",activity="consuming",reason="dependency"}"#,
        r#"lina_blocked_keys{queue="blocked",reason="attempts_spent"}"#,
    ];
    for gauge in gauges {
        wait_for_metric(&format!("{gauge} 1"));
    }
    wait_for_metric(r#"lina_handler_failures_total{queue="blocked"} 1"#);

    paused_task.abort();
    blocked_task.abort();
    for gauge in gauges {
        wait_for_metric(&format!("{gauge} 0"));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn stalled_gauge_is_set_only_during_outage() {
    let harness = create_harness().await;
    harness.broker().set_down(true);
    let producer = harness.lina().producer("outage").await.unwrap();
    producer.enqueue(Message::new("x")).await.unwrap();
    let gauge = r#"lina_stalled{queue="outage",activity="forwarding",reason="unreachable"}"#;
    wait_for_metric(&format!("{gauge} 1"));

    harness.broker().set_down(false);
    wait_for_metric(&format!("{gauge} 0"));
    for counter in ["sent", "forwarded"] {
        wait_for_metric(&format!(
            r#"lina_{counter}_total{{queue="outage",target="{}"}} 1"#,
            harness.lina().target()
        ));
    }
}
