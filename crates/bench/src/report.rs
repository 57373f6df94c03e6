//! Runs the contenders of each case in child processes, and checks the results against the goals.

use std::process::{Command, Stdio};

use crate::measure::Sample;
use crate::support::create_temp_directory;

/// The fraction of the upper-bound peer's rate that satisfies [`Goal::MinRateOrUpperBound`].
const UPPER_BOUND_FRACTION: f64 = 0.85;

/// A requirement on the subject of a case.
#[derive(Clone, Copy)]
pub enum Goal {
    /// The minimum rate, as a multiple of the fastest peer's rate. With no peers, it is absolute.
    MinRate(f64),
    /// Like `MinRate`, but also met at `UPPER_BOUND_FRACTION` of the rate of the named peer, which
    /// represents the highest achievable rate.
    MinRateOrUpperBound(f64, &'static str),
    /// The minimum rate, as a multiple of the slowest peer's rate.
    MinRateVsSlowest(f64),
    /// No requirement. The ratio to the fastest peer's rate is printed.
    ReportOnly,
    /// The maximum median latency, as a multiple of the peer's.
    MaxP50(f64),
    /// The maximum 99th-percentile latency, as a multiple of the peer's.
    MaxP99(f64),
    /// An exclusive upper limit for `Sample::custom_value`, and its unit.
    Below(f64, &'static str),
}

pub struct Case {
    name: String,
    /// In bytes, or 0 if the case has no fixed body size.
    body_size: usize,
    /// The contender that the goals apply to.
    subject: &'static str,
    /// Each goal, with the names of the peers that the subject is compared with.
    goals: Vec<(Goal, &'static [&'static str])>,
}

impl Case {
    pub fn new(
        title: &str,
        body_size: usize,
        subject: &'static str,
        goal: Goal,
        peers: &'static [&'static str],
    ) -> Self {
        let name = if body_size == 0 {
            title.into()
        } else if body_size < 1024 {
            format!("{title}, {body_size} B")
        } else {
            format!("{title}, {} KiB", body_size / 1024)
        };
        Self { name, body_size, subject, goals: vec![(goal, peers)] }
    }

    pub fn with_goal(mut self, goal: Goal, peers: &'static [&'static str]) -> Self {
        self.goals.push((goal, peers));
        self
    }
}

struct Contender {
    name: &'static str,
    /// One sample per round.
    samples: Vec<Sample>,
}

impl Contender {
    fn compute_median(&self, get_value: impl Fn(&Sample) -> f64) -> f64 {
        summarize_values(self.samples.iter().map(get_value)).median
    }
}

/// Measures one contender in a child process, with the argument as its `BENCH_BROKER` variable.
pub type MeasureFn<'a> = &'a dyn Fn(Option<&str>) -> Sample;

/// Returns true if `filters` is empty or one of them is a substring of `case_name`.
pub fn matches_filters(case_name: &str, filters: &[&str]) -> bool {
    filters.is_empty() || filters.iter().any(|filter| case_name.contains(filter))
}

/// Runs the cases that match `filters`, and returns true if all their goals are met.
///
/// `with_setup` is called with the contender's name for each measurement. It prepares the servers
/// and then calls the [`MeasureFn`].
pub fn run_cases(
    suite: &str,
    cases: Vec<Case>,
    filters: &[&str],
    with_setup: impl Fn(&str, MeasureFn<'_>) -> Sample,
) -> bool {
    let round_count: u32 = std::env::var("ROUNDS").map_or(5, |value| value.parse().unwrap());
    let mut are_goals_met = true;
    for case in cases.iter().filter(|case| matches_filters(&case.name, filters)) {
        let mut contenders = list_contenders(case);
        for _ in 0..round_count {
            for contender in &mut contenders {
                let name = contender.name;
                let sample = with_setup(name, &|broker_url| {
                    measure_in_child(suite, name, case.body_size, broker_url)
                });
                contender.samples.push(sample);
            }
        }

        println!("{}", case.name);
        for contender in &contenders {
            print_medians(contender);
        }
        for &(goal, peer_names) in &case.goals {
            are_goals_met &= check_goal(goal, &contenders, peer_names);
        }
    }
    are_goals_met
}

/// Returns the subject, followed by the peers.
fn list_contenders(case: &Case) -> Vec<Contender> {
    let mut names = vec![case.subject];
    for &(_, peer_names) in &case.goals {
        names.extend_from_slice(peer_names);
    }
    names.dedup();
    names.into_iter().map(|name| Contender { name, samples: Vec::new() }).collect()
}

fn print_medians(contender: &Contender) {
    let rate = contender.compute_median(|sample| sample.rate);
    let p50 = contender.compute_median(|sample| sample.p50_micros);
    let p99 = contender.compute_median(|sample| sample.p99_micros);
    let latencies =
        if p99 > 0.0 { format!("  p50 {p50:>9.1} µs  p99 {p99:>9.1} µs") } else { String::new() };
    println!("  {:<28} {rate:>10.0}/s{latencies}", contender.name);
}

/// Prints the result for the subject, which is `contenders[0]`. Returns true if `goal` is met.
fn check_goal(goal: Goal, contenders: &[Contender], peer_names: &[&'static str]) -> bool {
    let subject = &contenders[0];
    let peers: Vec<&Contender> =
        contenders.iter().filter(|contender| peer_names.contains(&contender.name)).collect();
    let Goal::MinRateOrUpperBound(min_ratio, upper_bound_name) = goal else {
        return compare_with_peers(goal, subject, &peers);
    };

    let (upper_bound, other_peers): (Vec<&Contender>, Vec<&Contender>) =
        peers.into_iter().partition(|peer| peer.name == upper_bound_name);
    let is_ratio_met = compare_with_peers(Goal::MinRate(min_ratio), subject, &other_peers);
    let is_near_upper_bound =
        compare_with_peers(Goal::MinRate(UPPER_BOUND_FRACTION), subject, &upper_bound);
    is_ratio_met || is_near_upper_bound
}

/// Prints the median of the per-round ratios to the reference peer, or the median of the subject's
/// values if `peers` is empty. Returns true if the median meets `goal`.
fn compare_with_peers(goal: Goal, subject: &Contender, peers: &[&Contender]) -> bool {
    let get_value = |sample: &Sample| match goal {
        Goal::MinRate(_)
        | Goal::MinRateOrUpperBound(..)
        | Goal::MinRateVsSlowest(_)
        | Goal::ReportOnly => sample.rate,
        Goal::MaxP50(_) => sample.p50_micros,
        Goal::MaxP99(_) => sample.p99_micros,
        Goal::Below(..) => sample.custom_value,
    };

    let mut sorted_peers = peers.to_vec();
    sorted_peers
        .sort_by(|a, b| a.compute_median(get_value).total_cmp(&b.compute_median(get_value)));
    let reference_peer = match goal {
        Goal::MinRateVsSlowest(_) => sorted_peers.first(),
        _ => sorted_peers.last(),
    };
    let Summary { min, median, max } = match reference_peer {
        Some(peer) => {
            let rounds = subject.samples.iter().zip(&peer.samples);
            summarize_values(rounds.map(|(a, b)| get_value(a) / get_value(b)))
        }
        None => summarize_values(subject.samples.iter().map(get_value)),
    };

    let peer_name = reference_peer.map_or("", |peer| peer.name);
    let unit = match goal {
        Goal::MinRate(_) if reference_peer.is_none() => "/s".to_owned(),
        Goal::MaxP50(_) => format!("× the p50 of {peer_name}"),
        Goal::MaxP99(_) => format!("× the p99 of {peer_name}"),
        Goal::Below(_, unit) => format!(" {unit}"),
        _ => format!("× {peer_name}"),
    };
    let (requirement, is_met) = match goal {
        Goal::MinRate(limit)
        | Goal::MinRateOrUpperBound(limit, _)
        | Goal::MinRateVsSlowest(limit) => (format!("at least {limit}"), median >= limit),
        Goal::MaxP50(limit) | Goal::MaxP99(limit) => (format!("at most {limit}"), median <= limit),
        Goal::Below(limit, _) => (format!("below {limit}"), median < limit),
        Goal::ReportOnly => ("none".to_owned(), true),
    };
    let suffix = if is_met { "" } else { "; MISSED" };
    println!("  => {median:.3}{unit} ({min:.3} to {max:.3}); goal: {requirement}{suffix}");
    is_met
}

struct Summary {
    min: f64,
    median: f64,
    max: f64,
}

fn summarize_values(values: impl Iterator<Item = f64>) -> Summary {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    Summary { min: values[0], median: values[values.len() / 2], max: values[values.len() - 1] }
}

fn measure_in_child(
    suite: &str,
    contender: &str,
    body_size: usize,
    broker_url: Option<&str>,
) -> Sample {
    // Flush the previous contender's dirty pages, so that their writeback does not slow this one.
    Command::new("sync").status().unwrap();

    let directory = create_temp_directory();
    let mut command = Command::new(std::env::current_exe().unwrap());
    command
        .args(["measure", suite, contender, &body_size.to_string()])
        .env("TMPDIR", directory.path())
        .env("WALRUS_DATA_DIR", directory.path())
        .env("WALRUS_QUIET", "1");
    if let Some(url) = broker_url {
        command.env("BENCH_BROKER", url);
    }

    let output = command.stderr(Stdio::inherit()).output().unwrap();
    Sample::parse(&String::from_utf8_lossy(&output.stdout))
        .unwrap_or_else(|| panic!("contender {contender} printed no sample: {}", output.status))
}
