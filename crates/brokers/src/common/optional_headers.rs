//! Selects the headers to omit from a message that exceeds the broker's size limit.
//!
//! Lina adds headers to another client's message when it dead-letters or replays that message. If
//! the size limit includes headers, a message at the limit fits only without the added headers.

use lina_core::Message;

use super::header_names;

pub(crate) const DEAD_REASON_HEADER: &str = "lina-dead-reason";

/// Returns the headers that may be omitted from `message`, in the order in which to omit them.
/// `is_position_id` returns true for an id that the adapter derived from a position on the broker.
pub(crate) fn list_optional_headers(
    message: &Message,
    is_position_id: fn(&str) -> bool,
) -> &'static [&'static str] {
    if message.header(DEAD_REASON_HEADER).is_some() {
        // If the dead letter is rejected, the consumer publishes it again without the reason
        // header. That header is less important than the id and the creation time.
        &[]
    } else if message.id().is_some_and(|id| id.with_text(is_position_id)) {
        &[header_names::CREATED, header_names::ID]
    } else {
        &[header_names::CREATED]
    }
}
