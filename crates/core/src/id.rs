//! Message ids, and their generation.

use std::cell::RefCell;
use std::fmt;

use bytestring::ByteString;
use uuid::Uuid;

/// The identifier of a message. It does not change when the message is resent. Two ids are equal
/// if their text is equal.
#[derive(Clone, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Id(pub(crate) IdRepr);

/// A canonical UUID string is always stored as `Uuid`, so equal ids have equal representations.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum IdRepr {
    Uuid(Uuid),
    Text(ByteString),
}

impl Id {
    /// Generates a UUIDv7. Its uniqueness depends on its 74 random bits, not on `unix_millis`.
    #[inline]
    pub(crate) fn generate(unix_millis: u64) -> Self {
        reseed_after_fork();
        let random_bytes = rand::random::<u128>().to_le_bytes();
        let random_bytes = random_bytes.first_chunk().unwrap_or(&[0; 10]);
        let builder = uuid::Builder::from_unix_timestamp_millis(unix_millis, random_bytes);
        Self(IdRepr::Uuid(builder.into_uuid()))
    }

    /// Calls `callback` with the id as text, without allocating.
    pub fn with_text<T>(&self, callback: impl FnOnce(&str) -> T) -> T {
        match &self.0 {
            IdRepr::Uuid(uuid) => {
                callback(uuid.hyphenated().encode_lower(&mut Uuid::encode_buffer()))
            }
            IdRepr::Text(text) => callback(text),
        }
    }
}

/// Reseeds the thread's random number generator if the process has forked. A child process inherits
/// the generator's state, and would otherwise generate the same ids as its parent.
#[inline]
fn reseed_after_fork() {
    thread_local! {
        static GUARD: RefCell<Option<forkguard::Guard>> = const { RefCell::new(None) };
    }
    GUARD.with_borrow_mut(|guard| {
        // Also reseed on the first call: the thread may have used the generator and then forked.
        if guard.as_mut().is_none_or(forkguard::Guard::detected_fork) {
            *guard = Some(forkguard::new());
            // Reseeding fails only if the operating system has no random source. In that case,
            // creating the generator would already have failed.
            let _ = rand::rng().reseed();
        }
    });
}

impl From<ByteString> for Id {
    fn from(text: ByteString) -> Self {
        let is_canonical = text.len() == 36 && !text.bytes().any(|byte| byte.is_ascii_uppercase());
        if is_canonical && let Ok(uuid) = Uuid::try_parse(&text) {
            return Self(IdRepr::Uuid(uuid));
        }
        Self(IdRepr::Text(text))
    }
}

impl From<String> for Id {
    fn from(text: String) -> Self {
        ByteString::from(text).into()
    }
}

impl From<&str> for Id {
    fn from(text: &str) -> Self {
        ByteString::from(text).into()
    }
}

impl From<&String> for Id {
    fn from(text: &String) -> Self {
        text.as_str().into()
    }
}

impl fmt::Display for Id {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.with_text(|text| formatter.pad(text))
    }
}

impl fmt::Debug for Id {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.with_text(|text| fmt::Debug::fmt(text, formatter))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Message;

    #[test]
    fn id_round_trips_through_text_in_either_representation() {
        let generated_id = Message::new("").prepare_for_send().unwrap();
        assert_eq!(Id::from(generated_id.to_string()), generated_id);

        let uppercase_uuid = "0190A5C8-7B3E-7000-8000-00000000000A";
        assert_eq!(Id::from(uppercase_uuid).to_string(), uppercase_uuid);
    }
}
