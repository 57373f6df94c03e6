//! The message type: a body and its metadata.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use bytes::Bytes;
use bytestring::ByteString;
use serde::{Deserialize, Serialize};

use crate::id::IdRepr;
use crate::timestamp::{
    MAX_UNIX_MILLIS, duration_to_millis, get_current_millis, millis_to_system_time,
    system_time_to_millis,
};
use crate::{Error, Id, Result, Value, codec};

/// A body and its metadata. Clones share their memory, so cloning is cheap.
///
/// ```
/// # use lina_core::Message;
/// let message = Message::json(&["Middlemarch"])?.with_key("customer-7").with_header("shop", 3);
/// assert_eq!(message.parse_json::<Vec<String>>()?, ["Middlemarch"]);
/// assert_eq!(message.key(), Some("customer-7"));
/// # Ok::<(), lina_core::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Message {
    pub(crate) id: Option<Id>,
    pub(crate) key: Option<ByteString>,
    pub(crate) content_type: Option<ByteString>,
    pub(crate) body: Bytes,
    /// The creation time in milliseconds since the Unix epoch, or 0 if it is unknown.
    pub(crate) created_millis: u64,
    pub(crate) optional_fields: Option<Arc<OptionalFields>>,
    pub(crate) retry_count: u32,
}

/// The fields that most messages do not use. They are allocated separately to keep `Message` small.
/// Before adding a stored field, read "Adding a field" in [`codec`].
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct OptionalFields {
    pub(crate) headers: BTreeMap<ByteString, Value>,
    /// The expiry time in milliseconds since the Unix epoch.
    pub(crate) expiry_millis: Option<u64>,
    pub(crate) priority: Option<u8>,
    pub(crate) correlation_id: Option<ByteString>,
    pub(crate) reply_to: Option<ByteString>,
    pub(crate) deadline: Option<Instant>,
    pub(crate) source_node: Option<ByteString>,
}

impl Message {
    /// The maximum size of the body.
    pub const MAX_BODY_BYTES: usize = 64 << 20;
    /// The maximum total encoded size of the id, the key, the headers and the other fields.
    pub const MAX_METADATA_BYTES: usize = 512 << 10;

    /// Creates a message with `body` and no metadata.
    #[inline]
    pub fn new(body: impl Into<Bytes>) -> Self {
        Self { body: body.into(), ..Self::default() }
    }

    /// Creates a message whose body is `value` as JSON, with content type `application/json`.
    pub fn json<T: Serialize + ?Sized>(value: &T) -> Result<Self> {
        let body = serde_json::to_vec(value).map_err(|error| {
            Error::invalid(format_args!("cannot serialize the value as JSON: {error}"))
        })?;
        let content_type = Some(ByteString::from_static("application/json"));
        Ok(Self { content_type, ..Self::new(body) })
    }

    /// Replaces the body.
    #[must_use]
    pub fn with_body(mut self, body: impl Into<Bytes>) -> Self {
        self.body = body.into();
        self
    }

    /// Sets the id. If no id is set, sending generates a UUIDv7.
    #[must_use]
    pub fn with_id(mut self, id: impl Into<Id>) -> Self {
        self.id = Some(id.into());
        self
    }

    /// Sets the key. Messages with the same key are handled one at a time and in order.
    #[must_use]
    pub fn with_key(mut self, key: impl AsRef<str>) -> Self {
        self.key = Some(key.as_ref().into());
        self
    }

    /// Sets a header, replacing any header with the same `name`.
    #[must_use]
    pub fn with_header(mut self, name: impl AsRef<str>, value: impl Into<Value>) -> Self {
        self.optional_fields_mut().headers.insert(name.as_ref().into(), value.into());
        self
    }

    /// Removes a header.
    #[must_use]
    pub fn without_header(mut self, name: &str) -> Self {
        if self.header(name).is_some() {
            self.optional_fields_mut().headers.remove(name);
            self.normalize_optional_fields();
        }
        self
    }

    /// Sets the media type of the body.
    #[must_use]
    pub fn with_content_type(mut self, content_type: impl AsRef<str>) -> Self {
        self.content_type = Some(content_type.as_ref().into());
        self
    }

    /// Sets the expiry time to `ttl` from now. An expired message is parked or dead-lettered,
    /// never deleted.
    #[must_use]
    pub fn with_ttl(mut self, ttl: Duration) -> Self {
        let expiry_millis = get_current_millis().saturating_add(duration_to_millis(ttl));
        self.optional_fields_mut().expiry_millis = Some(expiry_millis.min(MAX_UNIX_MILLIS));
        self
    }

    /// Sets or clears the time at which the message expires.
    #[must_use]
    pub fn with_expiry(mut self, expiry: Option<SystemTime>) -> Self {
        self.optional_fields_mut().expiry_millis = expiry.map(system_time_to_millis);
        self.normalize_optional_fields();
        self
    }

    /// Sets the creation time. If it is not set, sending sets it to the current time.
    #[must_use]
    pub fn with_created(mut self, created: SystemTime) -> Self {
        self.created_millis = system_time_to_millis(created);
        self
    }

    /// Sets the priority. A queue that orders by priority delivers higher values first.
    #[must_use]
    pub fn with_priority(mut self, priority: u8) -> Self {
        self.optional_fields_mut().priority = Some(priority);
        self
    }

    /// Sets the correlation id, which matches a reply to its request.
    #[must_use]
    pub fn with_correlation_id(mut self, id: impl AsRef<str>) -> Self {
        self.optional_fields_mut().correlation_id = Some(id.as_ref().into());
        self
    }

    /// Sets the address to which a reply should be sent.
    #[must_use]
    pub fn with_reply_to(mut self, address: impl AsRef<str>) -> Self {
        self.optional_fields_mut().reply_to = Some(address.as_ref().into());
        self
    }

    /// Sets or clears the [deadline](Self::deadline). Adapters call this for a received request.
    /// Sending clears the deadline.
    #[must_use]
    pub fn with_deadline(mut self, deadline: Option<Instant>) -> Self {
        self.optional_fields_mut().deadline = deadline;
        self.normalize_optional_fields();
        self
    }

    /// Sets the node that [`Message::source_node`] returns. Lina calls this when it receives a request
    /// from a ring.
    #[must_use]
    pub fn with_source_node(mut self, node_name: &str) -> Self {
        self.optional_fields_mut().source_node = Some(node_name.into());
        self
    }

    /// For a request that was received from a ring, returns the name of the node that delivered it.
    /// The reply is sent through the same node. The name is not transmitted, and sending clears it.
    pub fn source_node(&self) -> Option<&str> {
        self.optional_fields.as_ref()?.source_node.as_deref()
    }

    /// Splits a message for [`Destination::Replies`](crate::Destination::Replies) into its reply
    /// address and the message to publish there, which has no reply address and no deadline.
    pub fn into_addressed_reply(mut self) -> (ByteString, Self) {
        let address = self.optional_fields_mut().reply_to.take();
        (address.unwrap_or_default(), self.with_deadline(None))
    }

    /// Sets the number that [`Message::attempt`] returns. It is not transmitted.
    #[must_use]
    pub fn with_attempt(mut self, attempt: u32) -> Self {
        self.retry_count = attempt.saturating_sub(1);
        self
    }

    /// Returns the body.
    #[inline]
    pub fn body(&self) -> &Bytes {
        &self.body
    }

    /// Returns the stored size in bytes, including the body, the headers and the other fields.
    #[inline]
    pub fn size(&self) -> usize {
        codec::encoded_len(self)
    }

    /// Returns the body as UTF-8 text. If a handler returns this method's error, the message is
    /// dead-lettered without a retry.
    pub fn text(&self) -> Result<&str> {
        str::from_utf8(&self.body)
            .map_err(|error| Error::invalid(format_args!("the body is not UTF-8 text: {error}")))
    }

    /// Deserializes the body from JSON. If a handler returns this method's error, the message is
    /// dead-lettered without a retry.
    pub fn parse_json<'a, T: Deserialize<'a>>(&'a self) -> Result<T> {
        serde_json::from_slice(&self.body).map_err(|error| {
            Error::invalid(format_args!("the body is not the expected JSON: {error}"))
        })
    }

    /// Returns the id. It can be `None` only before sending, or if the sender does not use Lina.
    #[inline]
    pub fn id(&self) -> Option<&Id> {
        self.id.as_ref()
    }

    /// Returns the key.
    #[inline]
    pub fn key(&self) -> Option<&str> {
        self.key.as_deref()
    }

    /// Returns the namespace of the [key](Self::key). Messages are ordered relative to each other
    /// only if both their keys and their scopes are equal.
    ///
    /// The scope of a request is the id of its call, which is the correlation id up to the first
    /// `.`. The scope of any other message is the empty string.
    #[inline]
    pub fn key_scope(&self) -> &str {
        if self.deadline().is_none() {
            return "";
        }
        self.correlation_id().and_then(|id| id.split('.').next()).unwrap_or_default()
    }

    /// Returns the value of the header `name`.
    pub fn header(&self, name: &str) -> Option<&Value> {
        self.optional_fields.as_ref()?.headers.get(name)
    }

    /// Returns the headers, sorted by name.
    pub fn headers(&self) -> impl Iterator<Item = (&str, &Value)> {
        let headers = self.optional_fields.iter().flat_map(|fields| &fields.headers);
        headers.map(|(name, value)| (&**name, value))
    }

    /// Returns the media type of the body.
    pub fn content_type(&self) -> Option<&str> {
        self.content_type.as_deref()
    }

    /// Returns the time at which the message was sent, according to the sender's clock.
    pub fn created(&self) -> Option<SystemTime> {
        (self.created_millis != 0).then(|| millis_to_system_time(self.created_millis))
    }

    /// Returns the time at which the message expires.
    pub fn expiry(&self) -> Option<SystemTime> {
        self.optional_fields.as_ref()?.expiry_millis.map(millis_to_system_time)
    }

    /// Returns true if the message has expired, according to this machine's clock.
    #[inline]
    pub fn is_expired(&self) -> bool {
        let expiry_millis = self.optional_fields.as_ref().and_then(|fields| fields.expiry_millis);
        expiry_millis.is_some_and(|expiry_millis| expiry_millis <= get_current_millis())
    }

    /// Returns the priority.
    pub fn priority(&self) -> Option<u8> {
        self.optional_fields.as_ref()?.priority
    }

    /// Returns the correlation id, which matches a reply to its request.
    pub fn correlation_id(&self) -> Option<&str> {
        self.optional_fields.as_ref()?.correlation_id.as_deref()
    }

    /// Returns the address to which a reply should be sent.
    pub fn reply_to(&self) -> Option<&str> {
        self.optional_fields.as_ref()?.reply_to.as_deref()
    }

    /// For a request, returns the time at which its caller stops waiting.
    ///
    /// A request carries its remaining time, so clock differences between machines have no effect.
    /// The result can be later than the caller's actual deadline, but never earlier.
    #[inline]
    pub fn deadline(&self) -> Option<Instant> {
        self.optional_fields.as_ref()?.deadline
    }

    /// Returns true if this is a request whose [deadline](Self::deadline) has passed. Lina discards
    /// such a request.
    #[inline]
    pub fn is_past_deadline(&self) -> bool {
        self.deadline().is_some_and(|deadline| deadline <= Instant::now())
    }

    /// Returns the number of the current attempt to handle the message, starting at 1.
    pub fn attempt(&self) -> u32 {
        self.retry_count + 1
    }

    /// Prepares the message for sending, and returns its id. Every send calls this method, so call
    /// it directly only to get the id or to validate the message beforehand.
    ///
    /// It generates an id and sets the creation time if they are missing, and it clears the
    /// deadline and the source node.
    ///
    /// # Errors
    ///
    /// Fails with [`ErrorKind::Invalid`](crate::ErrorKind::Invalid) if the id is empty, or if the
    /// message exceeds [`Message::MAX_BODY_BYTES`] or [`Message::MAX_METADATA_BYTES`].
    #[inline]
    pub fn prepare_for_send(&mut self) -> Result<Id> {
        // A request that is resent as an ordinary message must not be discarded at its deadline.
        if self.deadline().is_some() || self.source_node().is_some() {
            let fields = self.optional_fields_mut();
            fields.deadline = None;
            fields.source_node = None;
            self.normalize_optional_fields();
        }
        if self.created_millis == 0 {
            self.created_millis = get_current_millis();
        }
        let id = self.id.get_or_insert_with(|| Id::generate(self.created_millis)).clone();

        let body_len = self.body.len();
        let metadata_len = codec::encoded_len(self) - body_len;
        if body_len > Self::MAX_BODY_BYTES {
            return Err(Error::invalid(format_args!(
                "the body has {body_len} bytes, and the limit is 64 MiB"
            )));
        }
        if metadata_len > Self::MAX_METADATA_BYTES {
            return Err(Error::invalid(format_args!(
                "the id, key and headers have {metadata_len} bytes, and the limit is 512 KiB"
            )));
        }
        if matches!(&id.0, IdRepr::Text(text) if text.is_empty()) {
            return Err(Error::invalid("the id is empty: expected at least one character"));
        }
        Ok(id)
    }

    /// Allocates the optional fields if they are absent, and copies them if they are shared.
    pub(crate) fn optional_fields_mut(&mut self) -> &mut OptionalFields {
        Arc::make_mut(self.optional_fields.get_or_insert_default())
    }

    /// Replaces empty optional fields with `None`, so that equal messages compare as equal.
    fn normalize_optional_fields(&mut self) {
        self.optional_fields.take_if(|fields| **fields == OptionalFields::default());
    }
}
