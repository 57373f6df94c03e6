//! Benchmarks that compare Lina with peer libraries.
//!
//! `scripts/bench` builds and runs this program, and `docs/benchmarks.md` describes the method.
//! A suite is a list of cases. A case compares contenders: its subject, which uses Lina, and the
//! peers. A "bare" peer is a broker's client library with no framework on top.

mod actions;
mod agent;
mod brokers;
mod inputs;
mod measure;
mod once;
mod rabbitmq;
mod report;
mod ring;
mod spool;
mod support;
mod topics;

use std::process::ExitCode;

const USAGE: &str = "usage: scripts/bench spool|rabbitmq|once|actions|brokers|ring|topics|agent|inputs [CASE_NAME_SUBSTRING]...";

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let arguments: Vec<&str> = arguments.iter().map(String::as_str).collect();
    match arguments[..] {
        // A suite starts this program again with `measure` for each measurement.
        ["measure", "inputs", interface, input_index] => {
            inputs::measure_interface(interface, input_index.parse().unwrap());
            ExitCode::SUCCESS
        }
        ["measure", suite, contender, body_size] => {
            measure_contender(suite, contender, body_size.parse().unwrap())
        }
        [suite, ref filters @ ..] => run_suite(suite, filters),
        [] => print_usage(),
    }
}

fn run_suite(suite: &str, filters: &[&str]) -> ExitCode {
    let has_passed = match suite {
        "actions" => actions::run_suite(filters),
        "agent" => agent::run_suite(filters),
        "brokers" => brokers::run_suite(filters),
        "inputs" => inputs::run_suite(filters),
        "once" => once::run_suite(filters),
        "rabbitmq" => rabbitmq::run_suite(filters),
        "ring" => ring::run_suite(filters),
        "spool" => spool::run_suite(filters),
        "topics" => topics::run_suite(filters),
        _ => return print_usage(),
    };
    if has_passed { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn measure_contender(suite: &str, contender: &str, body_size: usize) -> ExitCode {
    let sample = match suite {
        "actions" => actions::measure_contender(contender),
        "agent" => agent::measure_contender(contender),
        "brokers" => brokers::measure_contender(contender),
        "once" => once::measure_contender(contender),
        "rabbitmq" => rabbitmq::measure_contender(contender),
        "ring" => ring::measure_contender(contender),
        "spool" => spool::measure_contender(contender, body_size),
        "topics" => topics::measure_contender(contender),
        _ => return print_usage(),
    };
    sample.print();
    ExitCode::SUCCESS
}

fn print_usage() -> ExitCode {
    eprintln!("{USAGE}");
    ExitCode::from(2)
}
