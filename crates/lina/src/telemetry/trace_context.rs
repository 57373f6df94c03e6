//! Propagates W3C trace context in the message headers `traceparent` and `tracestate`.

use lina_core::Message;
use opentelemetry::Context;
use opentelemetry::propagation::{Extractor, Injector, TextMapPropagator};
use opentelemetry::trace::TraceContextExt;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use tracing::Span;
use tracing_opentelemetry::OpenTelemetrySpanExt;

struct HeaderCarrier<M>(M);

impl Injector for HeaderCarrier<&mut Message> {
    fn set(&mut self, name: &str, value: String) {
        if !value.is_empty() {
            *self.0 = std::mem::take(self.0).with_header(name, value);
        }
    }
}

impl Extractor for HeaderCarrier<&Message> {
    fn get(&self, name: &str) -> Option<&str> {
        self.0.header(name)?.as_str()
    }

    fn keys(&self) -> Vec<&str> {
        self.0.headers().map(|(name, _)| name).collect()
    }
}

/// Writes the context of `span` to `message`. An existing `traceparent` is not overwritten, so a
/// replayed or relayed message stays in its original trace.
pub(super) fn inject_context(span: &Span, message: &mut Message) {
    let span = span.clone().or_current();
    if !span.is_disabled() && message.header("traceparent").is_none() {
        TraceContextPropagator::new().inject_context(&span.context(), &mut HeaderCarrier(message));
    }
}

/// Sets the context of a single message as the parent of `span`. For a batch, adds a span link for
/// each message instead.
pub(super) fn attach_contexts<'a>(
    span: &Span,
    messages: impl ExactSizeIterator<Item = &'a Message>,
) {
    let is_single_message = messages.len() == 1;
    for message in messages {
        let context = TraceContextPropagator::new()
            .extract_with_context(&Context::new(), &HeaderCarrier(message));
        if is_single_message {
            // This fails if no OpenTelemetry layer is installed.
            let _ = span.set_parent(context);
        } else {
            span.add_link(context.span().span_context().clone());
        }
    }
}
