//! The data that one campaign records for the checker.

use std::path::PathBuf;

use lina::admin::SpoolStatus;
use lina_testbed::Database;

use crate::child_process::ResourceUsage;
use crate::fault::Fault;
use crate::roles::Call;
use crate::workload;

#[derive(Default)]
pub struct History {
    pub faults: Vec<Fault>,
    pub producers: Vec<ProducerHistory>,
    /// The final status of each producer's spool.
    pub spools: Vec<SpoolStatus>,
    /// The table `effects` in insertion order. A row is a tab-separated id, key and hex body.
    pub effect_rows: Vec<String>,
    pub receipt_ids: Vec<String>,
    pub dead_letters: Vec<DeadLetterRecord>,
    pub usage_samples: Vec<ResourceUsage>,
    /// One sample per second in a soak, and empty otherwise.
    pub soak_samples: Vec<SoakSample>,
    /// The exit status of each child process that exited before it was killed.
    pub unexpected_exits: Vec<String>,
    /// The last backlog and row counts, if draining timed out.
    pub drain_error: Option<String>,
    pub log_directory: PathBuf,
}

/// The reports of one producer, accumulated across its restarts.
#[derive(Clone, Default)]
pub struct ProducerHistory {
    pub accepted_count: u64,
    /// Send errors, except those that a full disk explains.
    pub send_errors: Vec<String>,
    pub calls: Vec<CallRecord>,
    pub was_disk_filled: bool,
    pub was_suspended_since_last_call: bool,
}

#[derive(Clone)]
pub struct CallRecord {
    pub call: Call,
    /// True if the process may have been suspended during the call.
    pub was_suspended: bool,
}

pub struct DeadLetterRecord {
    pub id: String,
    pub reason: String,
}

/// Resource usage, summed over all child processes.
pub struct SoakSample {
    pub memory_mib: u64,
    pub descriptor_count: u64,
    pub disk_mib: u64,
}

/// The peak usage of one resource in each half of a soak.
pub struct SoakPeaks {
    pub resource: &'static str,
    pub first_half: u64,
    pub second_half: u64,
}

impl History {
    pub fn count_accepted_messages(&self) -> u64 {
        self.producers.iter().map(|producer| producer.accepted_count).sum()
    }

    /// Returns an empty vector if there are fewer than two soak samples.
    pub fn compute_soak_peaks(&self) -> Vec<SoakPeaks> {
        let (first_half, second_half) = self.soak_samples.split_at(self.soak_samples.len() / 2);
        let find_peaks = |resource, get_value: fn(&SoakSample) -> u64| {
            Some(SoakPeaks {
                resource,
                first_half: first_half.iter().map(get_value).max()?,
                second_half: second_half.iter().map(get_value).max()?,
            })
        };
        let peaks = [
            find_peaks("MiB of memory", |sample| sample.memory_mib),
            find_peaks("descriptors", |sample| sample.descriptor_count),
            find_peaks("MiB on disk", |sample| sample.disk_mib),
        ];
        peaks.into_iter().flatten().collect()
    }

    /// Returns true if `database` has at least as many effects and receipts as the accepted
    /// messages should produce.
    pub fn has_expected_row_counts(&self, database: &Database) -> bool {
        let mut expected_effects = 0;
        let mut expected_receipts = 0;
        for number in self.producers.iter().flat_map(|producer| 0..producer.accepted_count) {
            if !workload::is_poison(number) {
                expected_effects += 1;
                expected_receipts += i64::from(workload::has_receipt(number));
            }
        }
        database.count_rows("effects") >= expected_effects
            && database.count_rows("receipts") >= expected_receipts
    }
}
