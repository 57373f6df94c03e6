//! Warns when a subcommand falls back to the embedded queue and `--broker` was probably omitted.

use clap::ArgMatches;
use lina::Lina;
use lina::transport::Destination;

use crate::formatting::escape_control_characters;
use crate::output::print_status;

/// The target name of the embedded queue in the data directory.
pub const EMBEDDED_TARGET: &str = "embedded";

/// Returns the subcommand's queue argument, or `None` if `--from` selects a target explicitly.
pub fn find_queue_argument(matches: &ArgMatches) -> Option<&str> {
    if let Some((_, subcommand)) = matches.subcommand() {
        return find_queue_argument(subcommand);
    }
    let get_argument = |name| matches.try_get_one::<String>(name).ok().flatten();
    if get_argument("from").is_some() {
        return None;
    }
    get_argument("queue").or_else(|| get_argument("destination")).map(String::as_str)
}

/// Warns if `lina` uses the embedded queue although `queue` has a spool for another target.
pub fn warn_if_spool_has_other_target(lina: &Lina, queue: &str) {
    if lina.target() != EMBEDDED_TARGET {
        return;
    }

    // A dead-letter queue or subscription has no spool, so also check its source queue or topic.
    let source = queue.strip_suffix(Destination::DEAD_LETTER_SUFFIX).unwrap_or(queue);
    let topic = source.parse::<Destination>().ok().and_then(|source| source.topic());
    let topic = topic.map(|topic| topic.to_string());
    let spool_names = [Some(queue), Some(source), topic.as_deref()];

    // An unreadable spool directory is reported by the commands that need it.
    let spools = lina.spools().unwrap_or_default();
    let other_targets: Vec<_> = spools
        .iter()
        .filter(|spool| spool_names.contains(&Some(spool.queue())))
        .map(|spool| spool.target())
        .filter(|target| *target != EMBEDDED_TARGET)
        .collect();
    if !other_targets.is_empty() {
        print_status!(
            "using the embedded queue, since no --broker or --target is given; {queue} has a spool that is bound to {}",
            escape_control_characters(&other_targets.join(", "))
        );
    }
}
