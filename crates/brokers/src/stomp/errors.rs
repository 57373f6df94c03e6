//! Converts `ERROR` frames to Lina's errors.
//!
//! STOMP has no error codes, so the error kind is derived from the text that the broker sends.

use lina_core::{Error, ErrorKind};

use super::frames::Frame;
use crate::common::error_condition::ErrorCondition;
use crate::net::socket::Socket;

const MAX_CAUSE_CHARS: usize = 300;
/// Part of the text with which ActiveMQ rejects a client id that is in use.
const CLIENT_ID_IN_USE_TEXT: &str = "already connected";
const SIZE_LIMIT_TEXTS: &[&str] = &["maximum frame size", "maximum data length", "maximum header"];
const TRANSIENT_ERROR_TEXTS: &[&str] =
    &[CLIENT_ID_IN_USE_TEXT, "stopped", "stopping", "shutting down", "destroyed"];

pub(super) fn convert_error_frame(socket: &Socket, frame: &Frame) -> Error {
    let summary = frame.get_header("message").unwrap_or_default();
    let body = String::from_utf8_lossy(&frame.body);
    let is_not_found =
        summary.contains("doesnt exist") || body.contains("DestinationDoesNotExistException");
    let is_stack_trace = body.contains("\tat ");
    let cause = if is_not_found {
        "the queue does not exist".into()
    } else if body.is_empty() || is_stack_trace || body == summary {
        summary
    } else {
        format!("{summary}: {body}")
    };

    let contains_any = |texts: &[&str]| texts.iter().any(|text| cause.contains(text));
    let kind = if contains_any(SIZE_LIMIT_TEXTS) {
        ErrorKind::Undeliverable
    } else if is_not_found || contains_any(TRANSIENT_ERROR_TEXTS) {
        ErrorKind::Unreachable
    } else {
        ErrorKind::Refused
    };

    // Remove the dump of the message and its headers that HornetQ appends.
    let cause = cause.split("ServerMessage[").next().unwrap_or_default().trim();
    let cause: String = cause.chars().take(MAX_CAUSE_CHARS).collect();

    let error = socket.create_error(kind, &cause);
    if is_not_found {
        ErrorCondition::DestinationNotFound.attach_to(error, cause)
    } else if cause.contains(CLIENT_ID_IN_USE_TEXT) {
        ErrorCondition::ClientIdInUse.attach_to(error, cause)
    } else {
        error
    }
}
