//! Fault-injection test of producers, brokers, `once` consumers and PostgreSQL.
//!
//! It injects a seeded schedule of faults, records the history, and checks the history against
//! Lina's guarantees. Run it with `scripts/torture`, which installs the servers.
#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

mod campaign;
mod checker;
mod child_process;
mod cluster;
mod environment;
mod fault;
mod history;
mod injected_bug;
mod roles;
mod workload;

use std::collections::BTreeMap;
use std::process::ExitCode;
use std::time::Duration;

use clap::{Parser, ValueEnum};

use campaign::{Campaign, Mode};
use cluster::BrokerKind;
use history::{History, SoakPeaks};
use injected_bug::InjectedBug;

#[derive(Parser)]
#[command(name = "scripts/torture")]
struct Options {
    /// Random seed that determines the faults and their order
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Total duration of fault injection, divided equally among the brokers
    #[arg(long, default_value_t = 2.0)]
    minutes: f64,
    /// Messages per second from each of the two producers
    #[arg(long, default_value_t = 2000, value_parser = clap::value_parser!(u64).range(10..))]
    rate: u64,
    /// Inject a bug into Lina, and succeed only if the checker detects it
    #[arg(long = "plant", value_name = "BUG")]
    injected_bug: Option<InjectedBug>,
    /// Inject no faults, and fail if memory, file descriptor or disk usage grows
    #[arg(long)]
    soak: bool,
    /// The brokers to test [default: all]
    brokers: Vec<BrokerKind>,
}

fn main() -> ExitCode {
    if let Ok(role_json) = std::env::var(roles::ROLE_VARIABLE) {
        roles::run_role(serde_json::from_str(&role_json).unwrap());
    }

    let Options { seed, minutes, rate, injected_bug, soak, mut brokers } = Options::parse();
    if brokers.is_empty() {
        brokers = BrokerKind::value_variants().into();
    }
    let mode = if soak { Mode::Soak } else { Mode::InjectFaults { seed } };
    let duration = Duration::from_secs_f64(minutes * 60.0 / brokers.len() as f64);

    let mut fault_counts = BTreeMap::<String, u64>::new();
    let mut message_count = 0;
    let mut all_violations = Vec::new();
    for broker_kind in brokers {
        let campaign =
            Campaign { broker_kind, mode, duration, messages_per_second: rate, injected_bug };
        let history = campaign.run();
        let violations = checker::find_violations(&history);
        if violations.is_empty() {
            // The logs are only needed to diagnose a violation.
            let _ = std::fs::remove_dir_all(&history.log_directory);
        }
        print_summary(broker_kind, &history, &violations);

        for fault in &history.faults {
            *fault_counts.entry(format!("{fault:?}")).or_default() += 1;
        }
        message_count += history.count_accepted_messages();
        all_violations.extend(violations);
    }
    println!("faults injected: {} {fault_counts:?}", fault_counts.values().sum::<u64>());
    println!("messages checked: {message_count}");
    println!("violations found: {}", all_violations.len());

    let has_passed = match injected_bug {
        None => all_violations.is_empty() && message_count > 0,
        Some(bug) => all_violations.iter().any(|text| text.contains(bug.expected_violation())),
    };
    if has_passed { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn print_summary(broker_kind: BrokerKind, history: &History, violations: &[String]) {
    let samples = &history.usage_samples;
    let peak_memory_mib = samples.iter().map(|usage| usage.memory_mib).max().unwrap_or(0);
    let peak_descriptors = samples.iter().map(|usage| usage.descriptor_count).max().unwrap_or(0);
    println!(
        "{broker_kind:?}: {} faults, {} messages, {} calls, at most {peak_memory_mib} MiB and \
         {peak_descriptors} descriptors in a process, {} violations",
        history.faults.len(),
        history.count_accepted_messages(),
        history.producers.iter().map(|producer| producer.calls.len()).sum::<usize>(),
        violations.len()
    );

    for SoakPeaks { resource, first_half, second_half } in history.compute_soak_peaks() {
        println!(
            "  {resource}: at most {first_half} in the first half, and {second_half} in the second"
        );
    }
    for violation in violations {
        println!("  {violation}");
    }
}
