//! Creates spans that follow the OpenTelemetry semantic conventions for messaging.

use lina_core::{Destination, Id, Message, Result};
use tracing::field::{Empty, display};
use tracing::{Level, Span};

/// Without OpenTelemetry it is `DEBUG`, so that logging at `INFO` creates no span per message.
const LEVEL: Level = if cfg!(feature = "opentelemetry") { Level::INFO } else { Level::DEBUG };

/// Looks up the attribute `messaging.system`. It is called only for spans that are enabled.
pub(crate) trait MessagingSystem: Sync {
    fn get_system_name(&self, destination: &Destination) -> &'static str;
}

/// Creates the spans for one destination.
#[derive(Clone, Copy)]
pub(crate) struct SpanFactory<'a>(pub(crate) &'a dyn MessagingSystem, pub(crate) &'a Destination);

macro_rules! messaging_span {
    ($factory:expr, $operation:literal, $kind:expr, $message_count:expr) => {
        tracing::span!(
            target: "lina::spans",
            LEVEL,
            $operation,
            otel.name = format!("{} {}", $operation, $factory.1),
            otel.kind = $kind,
            otel.status_code = Empty,
            messaging.system = $factory.0.get_system_name($factory.1),
            messaging.operation.name = $operation,
            "messaging.operation.type" = $operation,
            messaging.destination.name = %$factory.1,
            messaging.batch.message_count = ($message_count > 1).then_some($message_count as i64),
            messaging.message.id = Empty,
            "error.type" = Empty,
        )
    };
}

impl SpanFactory<'_> {
    /// Creates the span for sending `message_count` messages. Pass each message to [`Self::prepare_for_send`].
    #[inline]
    pub(crate) fn create_send_span(self, message_count: usize) -> Span {
        messaging_span!(self, "send", "producer", message_count)
    }

    /// Writes the trace context to `message`, and assigns an id if the message has none.
    #[inline]
    pub(crate) fn prepare_message(_span: &Span, message: &mut Message) -> Result<Id> {
        #[cfg(feature = "opentelemetry")]
        super::trace_context::inject_context(_span, message);
        message.prepare_for_send()
    }

    /// Prepares `message` for sending. Returns its id and the send span.
    #[inline]
    pub(crate) fn prepare_single_send(self, message: &mut Message) -> Result<(Id, Span)> {
        let span = self.create_send_span(1);
        let id = Self::prepare_message(&span, message)?;
        if !span.is_disabled() {
            span.record("messaging.message.id", display(&id));
        }
        Ok((id, span))
    }

    /// Creates the span for one handler call.
    #[inline]
    pub(crate) fn create_process_span<'m>(
        self,
        messages: impl ExactSizeIterator<Item = &'m Message> + Clone,
    ) -> Span {
        let span = messaging_span!(self, "process", "consumer", messages.len());
        if !span.is_disabled() {
            let single_message = if messages.len() == 1 { messages.clone().next() } else { None };
            span.record("messaging.message.id", single_message.and_then(Message::id).map(display));
            #[cfg(feature = "opentelemetry")]
            super::trace_context::attach_contexts(&span, messages);
        }
        span
    }

    pub(crate) fn mark_failed(span: &Span) {
        span.record("otel.status_code", "error").record("error.type", "_OTHER");
    }
}
