//! Keeps backups of redelivered messages, for a HornetQ queue that may have a delivery limit.
//!
//! STOMP has a `redelivered` flag, but no delivery count. Each redelivered message is therefore
//! copied to the dead-letter queue, and the copy is removed after the ack. If the broker drops the
//! original at the delivery limit, the copy remains as the dead letter.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use lina_core::transport::Order;
use lina_core::{Destination, ErrorKind, Message, Result};
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio::time::timeout;

use super::connection::{AUTO_ACK, Connection, RECEIPT};
use super::dialect::Dialect;
use super::frames::Frame;
use super::mapping::{self, DecodedMessage, SendTarget};
use super::{BrokerContext, hornetq};

/// The header that contains the backup id. The broker stores only one message for each value, and a
/// selector on this header finds the copy.
const DUPLICATE_ID_HEADER: &str = "_HQ_DUPL_ID";
const DEAD_LETTER_REASON: &str = "the message was redelivered and not acknowledged, and the broker \
                                  drops the original at the delivery limit";
const MAX_BATCH_JOBS: usize = 200;
const MAX_ATTEMPTS: u32 = 5;
const RETRY_DELAY: Duration = Duration::from_secs(1);
/// A copy that is not received within this time is assumed to be replayed or purged.
const REMOVAL_TIMEOUT: Duration = Duration::from_secs(2);

/// Jobs are idempotent, so a failed batch can be retried.
enum BackupJob {
    Store { backup_id: String, copy: Message },
    Remove { backup_id: String },
}

pub(super) struct RedeliveryBackups {
    /// The backup id of each unacknowledged, redelivered message, keyed by its ack id.
    backup_ids: HashMap<String, String>,
    job_sender: mpsc::UnboundedSender<BackupJob>,
    /// Finishes the queued jobs even if this struct is dropped.
    worker: JoinHandle<()>,
}

impl RedeliveryBackups {
    pub(super) fn spawn_worker(broker: Arc<BrokerContext>, queue: &Destination) -> Self {
        // The acceptor's consumer window limits the number of queued copies.
        let (job_sender, mut job_receiver) = mpsc::unbounded_channel();
        let dead_letter_queue = queue.dead_letter_queue();
        let worker = tokio::spawn(async move {
            let mut jobs = Vec::new();
            while job_receiver.recv_many(&mut jobs, MAX_BATCH_JOBS).await > 0 {
                run_jobs_with_retry(&broker, &dead_letter_queue, &jobs).await;
                jobs.clear();
            }
        });
        Self { backup_ids: HashMap::new(), job_sender, worker }
    }

    pub(super) fn store_if_redelivered(&mut self, dialect: &Dialect, frame: &Frame) {
        if frame.get_header("redelivered").as_deref() != Some("true") {
            return;
        }
        let Some(message_id) = frame.get_numeric_header("message-id") else { return };
        let DecodedMessage { message, decode_error } = mapping::decode_message(dialect, frame);
        // An unreadable message has no body to copy, and a caller resends a lost request.
        if decode_error.is_some() || message.deadline().is_some() {
            return;
        }
        let ack_id = message_id.to_string();
        if self.backup_ids.contains_key(&ack_id) {
            return;
        }

        let timestamp = frame.get_numeric_header("timestamp").unwrap_or(0);
        let backup_id = format!("lina-backup-{message_id}-{timestamp}");
        self.backup_ids.insert(ack_id, backup_id.clone());
        let copy = message.with_expiry(None).with_header("lina-dead-reason", DEAD_LETTER_REASON);
        let _ = self.job_sender.send(BackupJob::Store { backup_id, copy });
    }

    pub(super) fn remove_backup(&mut self, ack_id: &str) {
        if let Some(backup_id) = self.backup_ids.remove(ack_id) {
            let _ = self.job_sender.send(BackupJob::Remove { backup_id });
        }
    }

    pub(super) async fn finish_jobs(self) {
        drop(self.job_sender);
        let _ = self.worker.await;
    }
}

/// Logs each failure, and retries only if the broker is unreachable.
async fn run_jobs_with_retry(
    broker: &BrokerContext,
    dead_letter_queue: &Destination,
    jobs: &[BackupJob],
) {
    for attempt in 1..=MAX_ATTEMPTS {
        let Err(error) = run_jobs(broker, dead_letter_queue, jobs).await else { return };
        tracing::warn!(
            queue = %dead_letter_queue,
            "cannot update the backups of redelivered messages (attempt {attempt} of \
             {MAX_ATTEMPTS}): {error}"
        );
        if error.kind() != ErrorKind::Unreachable {
            return;
        }
        tokio::time::sleep(RETRY_DELAY).await;
    }
}

async fn run_jobs(
    broker: &BrokerContext,
    dead_letter_queue: &Destination,
    jobs: &[BackupJob],
) -> Result<()> {
    hornetq::declare_destination(broker, dead_letter_queue, None).await?;
    let target = SendTarget::for_destination(broker.dialect, dead_letter_queue);
    let mut connection = Connection::open(broker).await?;

    let mut quoted_ids_to_remove = Vec::new();
    for job in jobs {
        match job {
            BackupJob::Store { backup_id, copy } => {
                let mut request = Vec::new();
                let headers = [(DUPLICATE_ID_HEADER, backup_id.as_str()), RECEIPT];
                mapping::put_send(&mut request, &target, &headers, copy, Order::Fifo);
                connection.send_with_receipt(request).await?;
            }
            BackupJob::Remove { backup_id } => quoted_ids_to_remove.push(format!("'{backup_id}'")),
        }
    }

    // Consuming a copy removes it.
    if !quoted_ids_to_remove.is_empty() {
        let selector = format!("{DUPLICATE_ID_HEADER} IN ({})", quoted_ids_to_remove.join(","));
        connection.subscribe(&target.wire_name, &[AUTO_ACK, ("selector", &selector)]).await?;
        for _ in &quoted_ids_to_remove {
            let Ok(result) = timeout(REMOVAL_TIMEOUT, connection.read_message()).await else {
                break;
            };
            result?;
        }
    }
    connection.close().await
}
