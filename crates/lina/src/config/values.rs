//! Deserializes and validates durations, sizes and counts. The errors do not quote the value.

use std::num::NonZeroU16;
use std::time::Duration;

use bytesize::ByteSize;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};

use super::MAX_CONCURRENCY;

pub(super) fn deserialize_duration<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<Duration>, D::Error> {
    humantime_serde::deserialize(deserializer)
        .map_err(|_| D::Error::custom("expected a quoted duration, such as \"500ms\" or \"5s\""))
}

pub(super) fn deserialize_positive_duration<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<Duration>, D::Error> {
    match deserialize_duration(deserializer)? {
        Some(duration) if !duration.is_zero() => Ok(Some(duration)),
        _ => Err(D::Error::custom("expected a duration greater than zero")),
    }
}

pub(super) fn deserialize_size<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<ByteSize>, D::Error> {
    Option::deserialize(deserializer)
        .map_err(|_| D::Error::custom("expected a quoted size, such as \"32MiB\""))
}

pub(super) fn deserialize_spool_size<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<ByteSize>, D::Error> {
    match deserialize_size(deserializer)? {
        Some(size) if size.as_u64() >= lina_spool::Settings::MIN_SIZE_LIMIT => Ok(Some(size)),
        _ => Err(D::Error::custom("expected a spool size of at least \"64KiB\"")),
    }
}

pub(super) fn deserialize_concurrency<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<NonZeroU16>, D::Error> {
    match NonZeroU16::deserialize(deserializer) {
        Ok(concurrency) if usize::from(concurrency.get()) <= MAX_CONCURRENCY => {
            Ok(Some(concurrency))
        }
        _ => Err(D::Error::custom(format_args!("expected an integer from 1 to {MAX_CONCURRENCY}"))),
    }
}
