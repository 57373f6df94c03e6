//! Starts and stops the receive loop of a consumer.

use std::sync::Arc;

use futures_util::FutureExt;
use lina_core::Result;
use tokio::task::JoinHandle;

use super::Consumer;
use super::dispatch::CrashCounts;
use super::engine::Engine;
use super::poison::InFlightJournal;
use super::receiver::run_receive_loop;
use super::subscribe_options::SubscribeOptions;
use crate::context::OwnedContext;

/// A started consumer. When it is dropped, the receive loop sends its last acks and ends.
pub(super) struct ConsumerHandle {
    pub(super) engine: Arc<Engine>,
    receive_task: JoinHandle<Result<()>>,
    /// Keeps the client open.
    _context: OwnedContext,
}

impl ConsumerHandle {
    /// Starts `consumer`, whose options must have been validated.
    pub(super) fn start(
        consumer: Consumer,
        crash_detection: Option<(InFlightJournal, CrashCounts)>,
    ) -> Result<Self> {
        let Consumer { context, options, stop_signal, .. } = consumer;

        // Fail now if a node that is already known does not support these options.
        let subscribe_options = SubscribeOptions::new(&options, options.prefetch);
        for node in context.topology.get_source_nodes(&options.queue).unwrap_or_default() {
            subscribe_options.select_source(&node)?;
        }
        if context.stop_token.is_cancelled() {
            return Err(crate::runtime::closed_error());
        }

        let engine = Arc::new(Engine::new(options, &context, crash_detection));
        if let Some(stop_signal) = stop_signal {
            let engine_to_stop = engine.clone();
            engine.context.spawn(stop_signal.map(move |()| engine_to_stop.stop()));
        }
        let receive_task = context
            .consumer_tasks
            .spawn_on(run_receive_loop(engine.clone()), context.runtime.tokio_handle());
        Ok(Self { engine, receive_task, _context: context })
    }

    /// Stops the consumer, and waits until its last acks are sent.
    pub(super) async fn close(mut self) -> Result<()> {
        self.request_close();
        (&mut self.receive_task).await.map_err(crate::runtime::map_join_error)?
    }

    fn request_close(&self) {
        self.engine.stop();
        self.engine.close_token.cancel();
    }
}

impl Drop for ConsumerHandle {
    fn drop(&mut self) {
        self.request_close();
    }
}
