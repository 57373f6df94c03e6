//! Converts the AMQP errors and delivery outcomes that Artemis sends to Lina's errors.

use lina_core::{Error, ErrorKind, Result};

use crate::amqp10::frames::code;
use crate::amqp10::types::AmqpValue;
use crate::common::error_condition::ErrorCondition;
use crate::net::socket::Socket;

/// The error condition with which Artemis rejects a container id that is in use.
const INVALID_FIELD: &str = "amqp:invalid-field";
const NOT_FOUND: &str = "amqp:not-found";

/// Converts the `error` field of a frame or of a `rejected` outcome. The field can be null.
pub(super) fn convert_broker_error(socket: &Socket, error_field: AmqpValue<'_>) -> Error {
    let [condition, description] =
        error_field.fields().map(|field| field.as_str().unwrap_or_default());
    let (kind, cause) = match condition {
        "" => (ErrorKind::Unreachable, "the broker closed the link or the connection".into()),
        NOT_FOUND | "amqp:resource-deleted" | "amqp:connection:forced" => {
            (ErrorKind::Unreachable, format!("{condition} {description}"))
        }
        _ if description.contains("does not exist") => (ErrorKind::Unreachable, description.into()),
        "amqp:link:message-size-exceeded" => (ErrorKind::Undeliverable, description.into()),
        _ => (ErrorKind::Refused, format!("{condition} {description}")),
    };

    let error = socket.create_error(kind, &cause);
    match (condition, kind) {
        (NOT_FOUND, _) => ErrorCondition::DestinationNotFound.attach_to(error, cause),
        (INVALID_FIELD, ErrorKind::Refused) => {
            ErrorCondition::ClientIdInUse.attach_to(error, cause)
        }
        _ => error,
    }
}

/// Returns an error unless the outcome in `delivery_state`, the `state` field of a disposition, is
/// `accepted` or `declared`. The delivery can be part of a transaction.
pub(super) fn check_outcome(socket: &Socket, delivery_state: AmqpValue<'_>) -> Result<()> {
    let outcome = if delivery_state.descriptor() == Some(code::TRANSACTIONAL_STATE) {
        let [_transaction_id, outcome] = delivery_state.fields();
        outcome
    } else {
        delivery_state
    };

    match outcome.descriptor() {
        Some(code::ACCEPTED | code::DECLARED) => Ok(()),
        Some(code::REJECTED) => {
            let [error_field] = outcome.fields();
            Err(convert_broker_error(socket, error_field))
        }
        _ => Err(socket.create_error(ErrorKind::Refused, "the broker did not accept the message")),
    }
}
