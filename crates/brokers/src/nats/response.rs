//! Parses a stream's responses to published messages.

use lina_core::{Error, ErrorKind};
use serde_json::Value;

use super::connection::{Connection, NO_RESPONDERS_STATUS};
use super::frames::{self, Packet};
use super::jetstream;
use super::pipeline::Framing;

/// The error codes for a full ingest queue, an incomplete or oversized atomic batch, and too many
/// open batches.
const OVERLOAD_CODES: [u64; 5] = [10167, 10176, 10199, 10210, 10211];

/// Each `number` identifies a message. A publisher numbers its messages from 1.
pub(super) enum Response {
    Stored {
        number: u64,
    },
    /// A fast batch has ended at a gap or an error.
    BatchEnded {
        last_stored_number: u64,
    },
    /// The stream dropped the message, which a smaller window would have prevented.
    Overloaded {
        number: u64,
        error: Error,
    },
    Rejected {
        number: u64,
        error: Error,
    },
}

/// Returns `None` if `packet` is neither a confirm nor a rejection, such as a reply from a core
/// NATS subscriber of the subject.
pub(super) fn parse_response(
    connection: &Connection,
    packet: &Packet,
    framing: Framing,
) -> Option<Response> {
    if let Framing::Fast { batch_id, first_number } = framing {
        return parse_fast_response(connection, packet, batch_id, first_number);
    }

    let number = packet.parse_request_number()?;
    if packet.body.starts_with(br#"{"stream":"#)
        && !packet.body.windows(8).any(|part| part == br#""error":"#)
    {
        return Some(Response::Stored { number });
    }
    parse_error(connection, packet, number)
}

fn parse_fast_response(
    connection: &Connection,
    packet: &Packet,
    batch_id: u64,
    first_number: u64,
) -> Option<Response> {
    // The subject ends in BATCH_ID.FLOW.GAP_MODE.SEQUENCE.OPERATION.$FI.
    let mut tokens = packet.subject.rsplit(|byte| *byte == b'.');
    let sequence: u64 = frames::parse_number(tokens.nth(2)?)?;
    if frames::parse_number(tokens.nth(2)?) != Some(batch_id) {
        return None;
    }
    let to_message_number = |sequence: u64| (first_number - 1).checked_add(sequence);

    // Fast path: nearly every response has this form, so avoid the JSON parser.
    if let Some(fields) = packet.body.strip_prefix(br#"{"type":"ack","seq":"#) {
        let sequence = frames::parse_number(fields.split(|byte| !byte.is_ascii_digit()).next()?)?;
        return Some(Response::Stored { number: to_message_number(sequence)? });
    }

    let body: Value = serde_json::from_slice(&packet.body).unwrap_or_default();
    if body["type"] == "ack" {
        Some(Response::Stored { number: to_message_number(body["seq"].as_u64()?)? })
    } else if body["error"].is_null() && body["batch"].is_string() {
        let stored_count = body["count"].as_u64().unwrap_or(0);
        Some(Response::BatchEnded { last_stored_number: to_message_number(stored_count)? })
    } else {
        parse_error(connection, packet, to_message_number(sequence)?)
    }
}

fn parse_error(connection: &Connection, packet: &Packet, number: u64) -> Option<Response> {
    if packet.parse_status().is_some_and(|status| status.code == NO_RESPONDERS_STATUS) {
        let error = connection.create_error(ErrorKind::Unreachable, "no stream stores the queue");
        return Some(Response::Rejected { number, error });
    }

    let body: Value = serde_json::from_slice(&packet.body).ok()?;
    let details = body.get("error").filter(|details| details["code"].is_number())?;
    if OVERLOAD_CODES.iter().any(|code| details["err_code"] == *code) {
        let description = details["description"].as_str().unwrap_or_default();
        let cause = format_args!("the stream is overloaded: {description}");
        return Some(Response::Overloaded {
            number,
            error: connection.create_error(ErrorKind::Unreachable, cause),
        });
    }
    Some(Response::Rejected { number, error: jetstream::convert_error(connection, details) })
}
