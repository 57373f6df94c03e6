//! Detects poison messages, which crash the process, from files in the data directory.
//!
//! Each consumer records its running messages in a memory-mapped journal, at the cost of one memory
//! write. The messages in the journal of a crashed consumer become suspects. A suspect runs with no
//! concurrent job, so a further crash is attributed to that message only.
//!
//! The journal is never synced. Losing any of these files only delays the detection.
//!
//! | File | Content, as little-endian `u64` values |
//! |---|---|
//! | `INSTANCE/in-hand` | `max_batch_size` entries per worker: 0, or a fingerprint with an optional `SUSPECT_FLAG` |
//! | `suspects` | Records of a fingerprint, and either a crash count to add or `CLEARED` |

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use lina_spool::fs::{self, Access, File, Fs, Lock, OsFs};

use super::dispatch::{CrashCounts, MAX_CRASH_COUNT, PendingDelivery, SUSPECT_FLAG};

const JOURNAL_FILE_NAME: &str = "in-hand";
const JOURNAL_ENTRY_BYTES: usize = 8;
const SUSPECTS_FILE_NAME: &str = "suspects";
const SUSPECT_RECORD_BYTES: u64 = 16;
/// Only this many of the most recent records are read.
const MAX_SUSPECT_RECORDS: usize = 1 << 17;
/// The crash count of a record that removes its suspect.
const CLEARED: u64 = u64::MAX;

/// A fingerprint and a crash count.
type SuspectRecord = [u64; 2];

/// The directory of one consumer instance. It is locked for as long as that consumer runs.
struct InstanceSlot {
    directory: PathBuf,
    _lock: Lock,
}

impl InstanceSlot {
    fn create(queue_directory: &Path) -> io::Result<Self> {
        let directory = queue_directory.join(format!("{:016x}", OsFs.random()));
        OsFs.create_dir(&directory)?;
        Ok(Self { _lock: OsFs.lock(&directory)?, directory })
    }

    /// Locks and returns the slots that no running consumer owns.
    fn lock_unused(queue_directory: &Path) -> io::Result<Vec<Self>> {
        let mut slots = Vec::new();
        for entry in OsFs.list(queue_directory)? {
            let is_directory = entry.size.is_none();
            let directory = queue_directory.join(entry.name);
            if is_directory && let Some(lock) = OsFs.try_lock(&directory)? {
                slots.push(Self { directory, _lock: lock });
            }
        }
        Ok(slots)
    }

    fn get_journal_path(&self) -> PathBuf {
        self.directory.join(JOURNAL_FILE_NAME)
    }
}

/// Records the messages that the workers of one consumer are running.
pub(super) struct InFlightJournal {
    queue_directory: PathBuf,
    file: Arc<dyn File>,
    file_bytes: usize,
    bytes_per_worker: usize,
    _slot: InstanceSlot,
}

impl InFlightJournal {
    /// Adds the journals of crashed consumers to the suspects in `queue_directory`, and creates an
    /// empty journal. Also returns all suspects.
    pub(super) fn open(
        queue_directory: &Path,
        worker_count: usize,
        max_batch_size: usize,
    ) -> io::Result<(Self, CrashCounts)> {
        OsFs.create_dir(queue_directory)?;
        let _directory_lock = OsFs.lock(queue_directory)?;

        let mut unused_slots = InstanceSlot::lock_unused(queue_directory)?;
        let crash_counts = compact_suspects(queue_directory, &read_crash_records(&unused_slots)?)?;
        for slot in &unused_slots {
            // Truncate the journal, so that its crash is counted only once.
            OsFs.open(&slot.get_journal_path(), Access::Create)?;
        }

        let slot = match unused_slots.pop() {
            Some(slot) => slot,
            None => InstanceSlot::create(queue_directory)?,
        };
        let path = slot.get_journal_path();
        let bytes_per_worker = max_batch_size * JOURNAL_ENTRY_BYTES;
        let file_bytes = worker_count * bytes_per_worker;
        OsFs.open(&path, Access::Create)?.allocate(file_bytes as u64)?;
        let journal = Self {
            queue_directory: queue_directory.to_owned(),
            file: OsFs.open(&path, Access::Mapped)?,
            file_bytes,
            bytes_per_worker,
            _slot: slot,
        };
        Ok((journal, crash_counts))
    }

    /// Records that a worker is running `deliveries`, until the guard is dropped.
    pub(super) fn record_job(
        &self,
        worker_index: usize,
        deliveries: &[PendingDelivery],
    ) -> InFlightGuard<'_> {
        let guard = InFlightGuard { journal: self, worker_index, entry_count: deliveries.len() };
        guard.write_entries(|index| {
            let delivery = &deliveries[index];
            delivery.fingerprint | if delivery.is_suspect { SUSPECT_FLAG } else { 0 }
        });
        guard
    }

    /// Erases the entries of all workers.
    pub(super) fn clear(&self) {
        let _ = self.file.write_at(0, &vec![0; self.file_bytes]);
    }

    /// Records that the suspect with this `fingerprint` has run without a crash.
    pub(super) fn clear_crash_count(&self, fingerprint: u64) {
        if let Err(error) = append_suspect_record(&self.queue_directory, [fingerprint, CLEARED]) {
            let path = self.queue_directory.join(SUSPECTS_FILE_NAME);
            tracing::warn!("cannot reset a message's crash count in {}: {error}", path.display());
        }
    }
}

/// Erases the journal entries of one job when it is dropped.
pub(super) struct InFlightGuard<'a> {
    journal: &'a InFlightJournal,
    worker_index: usize,
    entry_count: usize,
}

impl InFlightGuard<'_> {
    fn write_entries(&self, get_entry: impl Fn(usize) -> u64) {
        let file = &self.journal.file;
        let offset = (self.worker_index * self.journal.bytes_per_worker) as u64;
        if self.entry_count == 1 {
            // The common case needs no allocation.
            let _ = file.write_at(offset, &get_entry(0).to_le_bytes());
        } else {
            let bytes: Vec<u8> =
                (0..self.entry_count).flat_map(|index| get_entry(index).to_le_bytes()).collect();
            let _ = file.write_at(offset, &bytes);
        }
    }
}

impl Drop for InFlightGuard<'_> {
    fn drop(&mut self) {
        self.write_entries(|_| 0);
    }
}

/// Returns a record for each message in the journals of `slots`. The crash counts against a message
/// only if it was already a suspect, because only then did it run by itself.
fn read_crash_records(slots: &[InstanceSlot]) -> io::Result<Vec<SuspectRecord>> {
    let mut entries = Vec::new();
    for slot in slots {
        entries.extend(read_u64_values(&slot.get_journal_path())?);
    }
    entries.retain(|entry| *entry != 0);
    entries.sort_unstable();
    entries.dedup();

    let create_record = |entry: u64| {
        let crash_count = u64::from(entry & SUSPECT_FLAG != 0);
        [entry & !SUSPECT_FLAG, crash_count]
    };
    Ok(entries.into_iter().map(create_record).collect())
}

fn append_suspect_record(queue_directory: &Path, record: SuspectRecord) -> io::Result<()> {
    let _directory_lock = OsFs.lock(queue_directory)?;
    let file = OsFs.open(&queue_directory.join(SUSPECTS_FILE_NAME), Access::Write)?;
    // Rounding down overwrites a partially written last record.
    let offset = file.size()? / SUSPECT_RECORD_BYTES * SUSPECT_RECORD_BYTES;
    file.write_at(offset, record.map(u64::to_le_bytes).as_flattened())
}

/// Sums the stored records and `new_records`, and stores one record for each suspect.
fn compact_suspects(
    queue_directory: &Path,
    new_records: &[SuspectRecord],
) -> io::Result<CrashCounts> {
    let stored_values = read_u64_values(&queue_directory.join(SUSPECTS_FILE_NAME))?;
    let stored_records: &[SuspectRecord] = stored_values.as_chunks().0;
    let recent_records =
        &stored_records[stored_records.len().saturating_sub(MAX_SUSPECT_RECORDS)..];

    let mut crash_counts = HashMap::<u64, u64>::new();
    for &[fingerprint, crash_count] in recent_records.iter().chain(new_records) {
        if crash_count == CLEARED {
            crash_counts.remove(&fingerprint);
        } else {
            *crash_counts.entry(fingerprint).or_default() += crash_count.min(MAX_CRASH_COUNT);
        }
    }

    let is_compact = crash_counts.len() * 2 == stored_values.len();
    if !new_records.is_empty() || !is_compact {
        let values = crash_counts.iter().flat_map(|(fingerprint, count)| [*fingerprint, *count]);
        let bytes: Vec<u8> = values.flat_map(u64::to_le_bytes).collect();
        fs::replace_file(&OsFs, queue_directory, SUSPECTS_FILE_NAME, &bytes)
            .map_err(io::Error::other)?;
    }
    Ok(CrashCounts::new(crash_counts))
}

/// A missing file has no values.
fn read_u64_values(path: &Path) -> io::Result<Vec<u64>> {
    let bytes = fs::read_file(&OsFs, path).map_err(io::Error::other)?.unwrap_or_default();
    Ok(bytes.as_chunks().0.iter().map(|chunk| u64::from_le_bytes(*chunk)).collect())
}
