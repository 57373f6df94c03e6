//! Inspects and repairs the spools in the data directory.

use std::fmt;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use lina_core::{Destination, Error, Message, Result, codec};
use lina_spool::{Disposition, ParkedRecord, ReadLimits, ReadResult, Slot, Spool};

use crate::context::Context;
#[cfg(feature = "etcd")]
use crate::discovery::etcd::EtcdClient;
use crate::node::NodeFactory;
use crate::storage::{
    self, OverflowDirectory, QueueSpool, SpoolEntry, SpoolKey, SpoolStatus, convert_spool_error,
    visit_slot,
};
use crate::topology::Topology;

pub(crate) fn list_spools(context: &Context) -> Result<Vec<SpoolHandle>> {
    let Some(data_directory) = &context.data_directory else { return Ok(Vec::new()) };
    let create_handle = |(key, spool): (SpoolKey, Spool)| SpoolHandle {
        data_directory: data_directory.clone(),
        inner: QueueSpool::new(&context.queue_configs, key, spool),
        topology: context.topology.clone(),
    };
    Ok(storage::list_spools(data_directory)?.into_iter().map(create_handle).collect())
}

/// A handle to the spool of one queue for one target, from [`Lina::spools`](crate::Lina::spools).
///
/// The spool can be read while producers are running. Methods that return a `Result` block on disk
/// I/O.
#[derive(Clone)]
pub struct SpoolHandle {
    data_directory: PathBuf,
    pub(super) inner: QueueSpool,
    topology: Arc<Topology>,
}

impl SpoolHandle {
    /// Updates the `lina_spool_*` gauges of this spool. A producer does this for its spool every
    /// 15 s.
    pub fn record_metrics(&self) -> Result<()> {
        self.inner.record_metrics()
    }

    /// Sets the gauges for this spool's contents to zero.
    ///
    /// Call it after the spool has been moved or deleted. Otherwise the gauges keep the values from
    /// the last [`record_metrics`](Self::record_metrics).
    pub fn clear_metrics(&self) {
        self.inner.set_gauges(&SpoolStatus::default());
    }

    /// Returns the name of the queue.
    pub fn queue(&self) -> &str {
        &self.inner.key.queue
    }

    pub(super) fn has_queue(&self, queue: &Destination) -> bool {
        self.queue().parse().is_ok_and(|parsed: Destination| parsed == *queue)
    }

    /// Returns the [target](crate::Lina::target) to which the messages are forwarded.
    pub fn target(&self) -> &str {
        &self.inner.key.target
    }

    /// Returns the directory of the spool.
    pub fn path(&self) -> &Path {
        self.inner.spool.directory()
    }

    /// Reads the spool's message counts, size and last error.
    pub fn status(&self) -> Result<SpoolStatus> {
        self.inner.read_status()
    }

    /// Calls `visit` for each waiting message until it returns `Break`. Checksums are verified, and
    /// damaged records are also passed to `visit`.
    pub fn visit_waiting(
        &self,
        mut visit: impl FnMut(SpoolEntry) -> ControlFlow<()>,
    ) -> Result<()> {
        for view in self.inner.list_slot_views()? {
            if visit_slot(&view, &mut visit)?.is_break() {
                break;
            }
        }
        Ok(())
    }

    /// Parks the next waiting message and returns it. It fails if a running process holds all
    /// waiting messages.
    pub fn park_next_message(&self) -> Result<Message> {
        let mut slots = Vec::new();
        for spool in self.inner.list_overflow_spools()?.iter().chain([&self.inner.spool]) {
            slots.extend(spool.adopt_orphans().map_err(convert_spool_error)?);
        }
        let park_result = slots.iter().find_map(|slot| park_next_record(slot).transpose());
        for slot in &slots {
            slot.close().map_err(convert_spool_error)?;
        }

        match park_result {
            Some(result) => Ok(decode_or_wrap(result.map_err(convert_spool_error)?)),
            None if self.status()?.waiting == 0 => {
                Err(Error::invalid("the spool has no waiting messages"))
            }
            None => Err(Error::invalid("the spool is in use by a running process: stop it first")),
        }
    }

    /// Moves the messages and their counts to the spool for `target`, which is a broker's URL or
    /// name. Returns that spool. It fails if a process is using this spool.
    pub fn move_to(&self, target: &str) -> Result<Self> {
        let target = if target.contains(':') && target != self.topology.target {
            get_target_name(&self.topology.node_factory, target)?
        } else {
            target.to_owned()
        };
        let old_spool = &self.inner.spool;
        let new_key = SpoolKey { queue: self.inner.key.queue.clone(), target };
        let new_spool = new_key.create_spool(&self.data_directory)?;

        let mut overflow_moves = Vec::new();
        for overflow in OverflowDirectory::new(old_spool).list_spools()? {
            let node_name =
                overflow.spool.read_label().map_err(convert_spool_error)?.unwrap_or_default();
            let new_overflow =
                OverflowDirectory::new(&new_spool).create_matching_spool(&overflow, &node_name)?;
            overflow_moves.push((overflow.spool, new_overflow));
        }
        // Overflow spools contain the older messages, so they are moved before the main spool.
        let move_overflow_spools =
            || overflow_moves.iter().try_for_each(|(old, new)| old.move_slots_to(new, || Ok(())));
        old_spool.move_slots_to(&new_spool, move_overflow_spools).map_err(convert_spool_error)?;

        let inner = QueueSpool { key: new_key, spool: new_spool, ..self.inner.clone() };
        Ok(Self { inner, ..self.clone() })
    }
}

impl fmt::Debug for SpoolHandle {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("SpoolHandle")
            .field("queue", &self.queue())
            .field("target", &self.target())
            .field("path", &self.path())
            .finish_non_exhaustive()
    }
}

/// Parks the next readable record of `slot`, and returns its payload. Damaged records before it are
/// counted and skipped.
fn park_next_record(slot: &Slot) -> Result<Option<Bytes>, lina_spool::Error> {
    loop {
        match slot.read(ReadLimits { max_records: 1, max_bytes: 1 })? {
            ReadResult::Records { first, mut payloads } => {
                let record = ParkedRecord {
                    reason: "an operator skipped it".into(),
                    payload: payloads.remove(0),
                };
                slot.settle(first..first + 1, Disposition::Parked(std::slice::from_ref(&record)))?;
                return Ok(Some(record.payload));
            }
            ReadResult::Damaged(range) => slot.settle(range, Disposition::Damaged)?,
            ReadResult::BlockedByBarrier | ReadResult::Empty => return Ok(None),
        }
    }
}

/// If `payload` cannot be decoded, it becomes the body, so that an operator can still inspect it.
fn decode_or_wrap(payload: Bytes) -> Message {
    codec::decode(payload.clone()).unwrap_or_else(|_| Message::new(payload))
}

/// Returns the target name of a client that has `url` as its broker, and no broker name.
fn get_target_name(node_factory: &NodeFactory, url: &str) -> Result<String> {
    #[cfg(feature = "etcd")]
    if lina_brokers::is_etcd_url(url) {
        return Ok(EtcdClient::from_urls(&node_factory.split_host_lists(&[url])?)?.address());
    }
    Ok(node_factory.create_broker(url)?.address)
}
