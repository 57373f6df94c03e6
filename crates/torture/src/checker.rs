//! Checks a history against Lina's guarantees, using only the definition of the workload.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Duration;

use crate::child_process::ResourceUsage;
use crate::history::{CallRecord, DeadLetterRecord, History, SoakPeaks};
use crate::roles::Call;
use crate::workload::{self, ACTIONS_PER_CALL, CALL_TIMEOUT};

pub const MESSAGE_LOST: &str = "an accepted message was lost";
pub const DUPLICATE_EFFECT: &str = "an effect was committed more than once";

const MAX_MEMORY_MIB: u64 = 256;
const MAX_DESCRIPTOR_COUNT: u64 = 256;
/// Added to `CALL_TIMEOUT` to allow for scheduling delays on an overloaded machine.
const CALL_TIMEOUT_TOLERANCE: Duration = Duration::from_secs(4);
const MAX_PRINTED_EXAMPLES: usize = 4;

/// Maps each kind of violation to the details of its occurrences.
#[derive(Default)]
struct Violations(BTreeMap<&'static str, Vec<String>>);

impl Violations {
    fn add(&mut self, kind: &'static str, details: impl Into<String>) {
        self.0.entry(kind).or_default().push(details.into());
    }
}

/// Returns one line for each kind of violation, with its count and its first occurrences.
pub fn find_violations(history: &History) -> Vec<String> {
    let mut violations = Violations::default();
    check_messages(history, &mut violations);
    check_producers(history, &mut violations);
    check_calls(history, &mut violations);
    check_processes(history, &mut violations);

    let log_directory = history.log_directory.display();
    let mut lines = Vec::new();
    for (kind, occurrences) in violations.0 {
        let count = occurrences.len();
        let examples = &occurrences[..count.min(MAX_PRINTED_EXAMPLES)];
        lines.push(format!("{kind}: {count} times, for example {examples:?}; see {log_directory}"));
    }
    lines
}

/// Checks that each accepted message has an effect or a dead letter.
fn check_messages(history: &History, violations: &mut Violations) {
    let mut handled_ids = check_effects(history, violations);

    for DeadLetterRecord { id, reason } in &history.dead_letters {
        let is_poison =
            workload::parse_id(id).is_some_and(|(_, number)| workload::is_poison(number));
        // Lina also dead-letters a message if its consumer is killed three times in a row while
        // handling it.
        if !is_poison && !reason.contains("died") {
            violations.add("a valid message was dead-lettered", format!("{id}: {reason}"));
        }
        handled_ids.insert(id);
    }

    for (producer_index, producer) in history.producers.iter().enumerate() {
        for number in 0..producer.accepted_count {
            let id = workload::format_id(producer_index, number);
            if !handled_ids.contains(id.as_str()) {
                violations.add(MESSAGE_LOST, id);
            }
        }
    }
}

/// Checks the content, uniqueness, order and receipt of each effect. Returns the effects' ids.
fn check_effects<'a>(history: &'a History, violations: &mut Violations) -> HashSet<&'a str> {
    let mut receipt_counts = HashMap::<&str, u32>::new();
    for id in &history.receipt_ids {
        *receipt_counts.entry(id).or_default() += 1;
    }

    let mut handled_ids = HashSet::new();
    let mut last_number_by_key = HashMap::new();
    for row in &history.effect_rows {
        let id = row.split('\t').next().unwrap();
        let (producer_index, number) = workload::parse_id(id).unwrap();
        let key = workload::compute_key(number);
        let body_hex: String =
            workload::generate_body(number).iter().map(|byte| format!("{byte:02x}")).collect();

        if *row != format!("{id}\t{key}\t{body_hex}") {
            violations.add("a message's key or body was altered", row);
        }
        if workload::is_poison(number) {
            violations.add("a failed handler's effect was committed", id);
        }
        if !handled_ids.insert(id) {
            violations.add(DUPLICATE_EFFECT, id);
            continue;
        }

        let previous = last_number_by_key.insert((producer_index, key), number);
        if let Some(previous) = previous
            && previous >= number
        {
            let details = format!("{id} after number {previous}");
            violations.add("messages with the same key were reordered", details);
        }

        let receipt_count = receipt_counts.remove(id).unwrap_or(0);
        let expected_count = u32::from(workload::has_receipt(number));
        if receipt_count != expected_count {
            let details = format!("{id}: expected {expected_count}, found {receipt_count}");
            violations.add("an effect has the wrong number of receipts", details);
        }
    }

    if !receipt_counts.is_empty() {
        let details = format!("{receipt_counts:?}");
        violations.add("a rolled-back transaction published a receipt", details);
    }
    handled_ids
}

fn check_producers(history: &History, violations: &mut Violations) {
    for (producer, spool) in history.producers.iter().zip(&history.spools) {
        if spool.accepted < producer.accepted_count || spool.forwarded != spool.accepted {
            let details = format!("{} sent, {spool:?}", producer.accepted_count);
            violations.add("a spool's counts are inconsistent", details);
        }
        for error in &producer.send_errors {
            violations.add("a send failed for a reason other than a full disk", error);
        }
    }
}

fn check_calls(history: &History, violations: &mut Violations) {
    let records = history.producers.iter().flat_map(|producer| &producer.calls);
    for CallRecord { call: Call { first, results, elapsed }, was_suspended } in records {
        let are_results_correct = (*first..)
            .zip(results)
            .all(|(input, result)| result.is_none_or(|output| output == 2 * input));
        if !are_results_correct || results.len() as u64 != ACTIONS_PER_CALL {
            violations.add("a call returned wrong results", format!("{first}: {results:?}"));
        }
        if !was_suspended && *elapsed >= CALL_TIMEOUT + CALL_TIMEOUT_TOLERANCE {
            violations.add("a call exceeded its deadline", format!("{elapsed:?}"));
        }
    }
}

fn check_processes(history: &History, violations: &mut Violations) {
    for ResourceUsage { memory_mib, descriptor_count } in &history.usage_samples {
        if *memory_mib > MAX_MEMORY_MIB || *descriptor_count > MAX_DESCRIPTOR_COUNT {
            let details = format!(
                "{memory_mib} of {MAX_MEMORY_MIB} MiB, \
                 {descriptor_count} of {MAX_DESCRIPTOR_COUNT} descriptors"
            );
            violations.add("a process exceeded a resource limit", details);
        }
    }
    for SoakPeaks { resource, first_half, second_half } in history.compute_soak_peaks() {
        if second_half > first_half + first_half / 10 + 8 {
            let details = format!("{first_half} to {second_half} {resource}");
            violations.add("resource usage grew during the soak", details);
        }
    }
    for exit_status in &history.unexpected_exits {
        violations.add("a process exited unexpectedly", exit_status);
    }
    if let Some(last_counts) = &history.drain_error {
        violations.add("draining the backlog timed out", last_counts);
    }
}
