//! Reports on stderr the messages that were not forwarded to the broker.

use lina::{Backlog, Lina};

use crate::formatting::format_message_count;
use crate::output::print_status;

/// Prints one line for each non-zero count of waiting, parked, damaged or dropped messages.
pub fn print_backlog(lina: &Lina, backlog: &Backlog) {
    let queue = &backlog.queue;
    let target = lina.target();
    let cause = backlog.last_error.as_ref().map(|error| format!(": {error}")).unwrap_or_default();

    if !backlog.is_spooled {
        if backlog.waiting > 0 {
            let messages = format_message_count(backlog.waiting);
            print_status!(
                "{messages} for {queue} not confirmed by {target}, and not spooled{cause}"
            );
        } else if let Some(error) = &backlog.last_error {
            print_status!("{error}");
        }
        return;
    }

    if backlog.waiting > 0 {
        let messages = format_message_count(backlog.waiting);
        print_status!("{messages} for {queue} waiting in the spool for {target}{cause}");
    }
    if backlog.parked > 0 {
        let messages = format_message_count(backlog.parked);
        print_status!("{messages} for {queue} parked; `lina dead list {queue}` shows the reasons");
    }
    if backlog.damaged > 0 {
        let messages = format_message_count(backlog.damaged);
        print_status!("{messages} for {queue} damaged in the spool");
    }
    if backlog.dropped > 0 {
        let messages = format_message_count(backlog.dropped);
        print_status!("{messages} for {queue} dropped at the spool's size limit");
    }
}

pub fn has_parked_or_damaged_messages(backlog: &Backlog) -> bool {
    backlog.is_spooled && backlog.parked + backlog.damaged > 0
}
