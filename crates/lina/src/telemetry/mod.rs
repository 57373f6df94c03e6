//! Spans and metrics, whose cost is negligible unless a subscriber or a recorder is installed.

pub(crate) mod metrics;
mod spans;
#[cfg(feature = "opentelemetry")]
mod trace_context;

pub(crate) use spans::{MessagingSystem, SpanFactory};
