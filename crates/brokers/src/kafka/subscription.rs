//! Implements `Subscription`. The thread in `reader` performs the I/O.

use std::sync::Arc;

use lina_core::Result;
use lina_core::transport::{Ack, Delivery, Subscription, Tag, async_trait};
use tokio::sync::oneshot;

use super::reader::Reader;
use super::reader_state::{ReadMode, ReaderState};
use super::topic::KafkaTopic;
use crate::common::create_task_exited_error;

pub(super) async fn open_subscription(
    topic: KafkaTopic,
    mode: ReadMode,
) -> Result<Box<dyn Subscription>> {
    let (open_sender, open_receiver) = oneshot::channel();
    let run_reader = move || match Reader::open(&topic, mode) {
        Ok(reader) => {
            let (exit_sender, exit_receiver) = oneshot::channel();
            let subscription = KafkaSubscription { state: reader.state.clone(), exit_receiver };
            // If the caller was cancelled, this drops the subscription, which stops the reader.
            let _ = open_sender.send(Ok(subscription));
            let _ = exit_sender.send(reader.run());
        }
        Err(error) => {
            let _ = open_sender.send(Err(error));
        }
    };
    std::thread::Builder::new()
        .name("lina-kafka".into())
        .spawn(run_reader)
        .map_err(create_task_exited_error)?;

    let subscription = open_receiver.await.map_err(create_task_exited_error)??;
    Ok(Box::new(subscription))
}

struct KafkaSubscription {
    state: Arc<ReaderState>,
    /// Receives the result of the reader thread.
    exit_receiver: oneshot::Receiver<Result<()>>,
}

impl Drop for KafkaSubscription {
    fn drop(&mut self) {
        self.state.request_close();
    }
}

#[async_trait]
impl Subscription for KafkaSubscription {
    async fn receive(&mut self, max: usize) -> Result<Vec<Delivery>> {
        self.state.buffer.receive(max).await
    }

    async fn ack(&mut self, acks: &[Ack]) -> Result<()> {
        self.state.record_acks(acks);
        self.state.buffer.check_error()
    }

    /// Kafka has no leases, so this only reports a failure of the reader.
    async fn renew_leases(&mut self, _: &[Tag]) -> Result<()> {
        self.state.buffer.check_error()
    }

    fn is_fetching(&self) -> bool {
        self.state.is_joining()
    }

    async fn close(mut self: Box<Self>) -> Result<()> {
        self.state.request_close();
        (&mut self.exit_receiver).await.map_err(create_task_exited_error)?
    }
}
