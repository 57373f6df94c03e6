//! The transport under test, and the operations that several checks perform on it.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use lina::admin::{DeadLetter, Decision};
use lina::transport::{Capabilities, Destination, Source, Subscription, Transport};
use lina::{Builder, ErrorKind, Failure, Lina, Message};
use tempfile::TempDir;

use crate::messages::{HandlerLog, create_message_with_id, parse_number};
use crate::wait::{TIMEOUT, wait_until, with_timeout};

/// The input of one check: a transport, a [`Lina`] client that uses the transport, and a random
/// queue name. Dropping the fixture deletes the client's temporary data directory.
pub struct Fixture {
    pub(crate) transport: Arc<dyn Transport>,
    pub(crate) lina: Lina,
    pub(crate) queue: Destination,
    directory: TempDir,
}

impl Fixture {
    /// Creates a fixture for `transport`.
    ///
    /// # Panics
    ///
    /// Panics if the temporary directory cannot be created, or the client cannot be opened.
    pub async fn new(transport: impl Transport + 'static) -> Self {
        Self::from_factory(|_| transport).await
    }

    /// Creates a fixture for the transport that `factory` returns. `factory` receives the
    /// fixture's temporary directory, in which the transport may create its own subdirectory.
    ///
    /// ```
    /// # #[tokio::main] async fn main() {
    /// let fixture = lina_conformance::Fixture::from_factory(|directory| {
    ///     let url = format!("file:{}/queue", directory.display());
    ///     lina::transport::from_url(&url).unwrap().transport
    /// })
    /// .await;
    /// # }
    /// ```
    ///
    /// # Panics
    ///
    /// Panics if the temporary directory cannot be created, or the client cannot be opened.
    pub async fn from_factory<T: Transport + 'static>(factory: impl FnOnce(&Path) -> T) -> Self {
        let directory = tempfile::tempdir().expect("failed to create a temporary directory");
        let transport: Arc<dyn Transport> = Arc::new(factory(directory.path()));
        let builder = create_builder(&transport, directory.path());
        let lina = builder.open().await.expect("failed to open a client on the transport");
        let queue = generate_queue_name().parse().unwrap();
        Self { transport, lina, queue, directory }
    }

    pub(crate) fn queue_name(&self) -> &str {
        self.queue.name()
    }

    pub(crate) fn capabilities(&self) -> Capabilities {
        self.transport.capabilities()
    }

    /// Publishes through the transport, without the client, and waits for the confirms.
    pub(crate) async fn publish(
        &self,
        destination: &Destination,
        messages: impl IntoIterator<Item = Message>,
    ) {
        let mut publisher = self.transport.publisher().await.unwrap();
        let confirms = publisher.publish(destination, messages.into_iter().collect()).await;
        confirms.unwrap().await.unwrap();
    }

    /// Declares the fixture's queue, and publishes the messages `0..count` to it.
    pub(crate) async fn populate_queue(&self, count: u64) {
        self.transport.declare(&self.queue, None).await.unwrap();
        self.publish(&self.queue, (0..count).map(create_message_with_id)).await;
    }

    /// Subscribes to the fixture's queue. `source` is a variant of [`Source`].
    pub(crate) async fn subscribe(
        &self,
        source: fn(Destination) -> Source,
        prefetch: usize,
    ) -> Box<dyn Subscription> {
        self.transport.subscribe(&source(self.queue.clone()), prefetch).await.unwrap()
    }

    /// Waits until the fixture's queue has `expected` ready messages. If the broker reports only a
    /// lower bound, any count up to `expected` is accepted.
    pub(crate) async fn wait_for_ready_count(&self, expected: u64) {
        wait_until(&format!("{expected} messages are ready"), async || {
            let info = self.transport.inspect(&self.queue).await.unwrap().unwrap();
            if info.is_lower_bound { info.ready <= expected } else { info.ready == expected }
        })
        .await;
    }

    /// Returns 0 if `queue` does not exist.
    pub(crate) async fn get_ready_count(&self, queue: &str) -> u64 {
        self.lina.inspect(queue).await.unwrap().map_or(0, |info| info.ready)
    }

    /// Runs a consumer that dead-letters `count` messages of `queue` with `reason`.
    pub(crate) async fn reject_messages(&self, queue: &str, count: usize, reason: &'static str) {
        let log = HandlerLog::default();
        let consumer = self.lina.consumer(queue).until(log.stop_signal_at(count));
        let reject = async move |message: Message| {
            log.record(&message);
            Err(Failure::permanent(reason))
        };
        consumer.run(reject).await.unwrap();
    }

    pub(crate) async fn list_dead_letters(&self, queue: &str) -> Vec<DeadLetter> {
        let mut letters = Vec::new();
        let keep = |letter: &DeadLetter| {
            letters.push(letter.clone());
            Decision::Keep
        };
        self.lina.dead_letters(queue, keep).await.unwrap();
        letters
    }

    /// For a transport without the capability `exclusive`.
    pub(crate) fn assert_exclusive_is_refused(&self) {
        let result = self.lina.consumer(self.queue_name()).ordered().stream();
        assert_unsupported("exclusive", result);
    }

    /// For a transport without the capability `browse`.
    pub(crate) async fn assert_browse_is_refused(&self) {
        let result = self.lina.dead_letters(self.queue_name(), |_| Decision::Keep).await;
        assert_unsupported("browse", result);
    }

    /// For a transport without the capability `topics`.
    pub(crate) async fn assert_topics_are_refused(&self) {
        let subscription = format!("topic:{}/a", self.queue_name());
        assert_unsupported("topics", self.lina.declare(&subscription, None).await);
    }
}

impl fmt::Debug for Fixture {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Fixture")
            .field("queue", &self.queue)
            .field("directory", &self.directory.path())
            .finish_non_exhaustive()
    }
}

pub(crate) fn create_builder(transport: &Arc<dyn Transport>, data_directory: &Path) -> Builder {
    Lina::builder().data(data_directory).transport("conformance", transport.clone())
}

pub(crate) fn generate_queue_name() -> String {
    format!("q{:x}", rand::random::<u64>())
}

/// Asserts that `result`, from an operation that needs `capability`, is an `Unsupported` error.
#[track_caller]
pub(crate) fn assert_unsupported<T>(capability: &str, result: lina::Result<T>) {
    assert_eq!(
        result.err().map(|error| error.kind()),
        Some(ErrorKind::Unsupported),
        "the transport does not declare the capability `{capability}`"
    );
}

/// Sends through a producer, and waits until the broker has confirmed every message.
pub(crate) async fn send_messages(
    lina: &Lina,
    destination: &str,
    messages: impl IntoIterator<Item = Message>,
) {
    let producer = lina.producer(destination).await.unwrap();
    producer.send_batch(messages).await.unwrap();
    producer.flush(TIMEOUT).await.unwrap();
}

/// Receives and acknowledges messages, up to and including the first for which `is_last` is true.
pub(crate) async fn consume_until(
    lina: &Lina,
    queue: &str,
    mut is_last: impl FnMut(&Message) -> bool,
) -> Vec<Message> {
    let mut deliveries = lina.consumer(queue).stream().unwrap();
    let mut messages = Vec::new();
    loop {
        let received = with_timeout(deliveries.receive()).await.unwrap().unwrap();
        messages.push(received.clone());
        received.ack();
        if messages.last().is_some_and(&mut is_last) {
            deliveries.close().await.unwrap();
            return messages;
        }
    }
}

/// Consumes up to and including the message `last_number`, and returns the numbers.
pub(crate) async fn consume_numbers_until(lina: &Lina, queue: &str, last_number: u64) -> Vec<u64> {
    let messages = consume_until(lina, queue, |message| parse_number(message) == last_number).await;
    messages.iter().map(parse_number).collect()
}
