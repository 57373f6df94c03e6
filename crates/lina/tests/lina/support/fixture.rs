//! Setup for tests that use a single broker.

use lina::testing::{Faulty, Harness};
use lina::transport::Embedded;
use lina::{Builder, Lina, Message};
use tempfile::TempDir;

use super::send_messages;

/// A temporary data directory, and an in-memory broker with fault injection.
pub struct Fixture {
    pub directory: TempDir,
    pub broker: Faulty,
}

impl Fixture {
    pub fn new() -> Self {
        Self { directory: tempfile::tempdir().unwrap(), broker: Faulty::new(Embedded::in_memory()) }
    }

    pub fn with_broker_down() -> Self {
        let fixture = Self::new();
        fixture.broker.set_down(true);
        fixture
    }

    /// Creates a builder for this directory and broker. The name of its target is `test`.
    pub fn create_builder(&self) -> Builder {
        Lina::builder().data(&self.directory).transport("test", self.broker.clone())
    }

    pub async fn open_lina(&self) -> Lina {
        self.create_builder().open().await.unwrap()
    }
}

/// Opens a `Lina` on the broker at `url`, with a temporary data directory.
pub async fn open_lina(url: &str) -> (TempDir, Lina) {
    let directory = tempfile::tempdir().unwrap();
    let lina = Lina::builder().data(&directory).broker(url).open().await.unwrap();
    (directory, lina)
}

/// Opens a `Lina` on the embedded queue, in a temporary data directory.
pub async fn open_embedded() -> (TempDir, Lina) {
    let directory = tempfile::tempdir().unwrap();
    let lina = Lina::builder().data(&directory).open().await.unwrap();
    (directory, lina)
}

/// Opens a `Lina` on a new in-memory broker.
pub async fn open_in_memory() -> Lina {
    Lina::builder().broker("memory:").open().await.unwrap()
}

/// Creates a harness whose queue `q` contains `messages`.
pub async fn create_harness_with(messages: impl IntoIterator<Item = Message>) -> Harness {
    let harness = Harness::new().await.unwrap();
    send_messages(harness.lina(), "q", messages).await;
    harness
}
