//! Stores large message bodies outside the broker (the claim check pattern).
//!
//! A blob is named by the SHA-256 of its content. A resent message therefore reuses its blob, and
//! a forged reference cannot name any other file.

mod backend;
#[cfg(feature = "s3")]
mod s3;
mod subscription;

use std::fmt::Write;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use futures_util::TryStreamExt;
use lina_core::{Error, Message, Result, Value};
use object_store::ObjectStoreExt;
use object_store::path::Path;
use sha2::{Digest, Sha256};
use tokio_util::task::TaskTracker;

use backend::{BlobBackend, is_missing_blob};
pub(crate) use subscription::{BlobSubscription, StoreErrorPolicy};

/// The header of a reference. Its value is the name of the blob.
const BLOB_HEADER: &str = "lina-blob";
const NAME_PREFIX: &str = "sha256-";
const DIGEST_HEX_LEN: usize = 64;

/// The blob store.
pub(crate) struct BlobStore {
    backend: BlobBackend,
    /// A larger body is sent by reference, even if the broker would accept it.
    pub(crate) threshold_bytes: usize,
    /// Counts the fetches in progress, including those that wait to retry.
    active_fetches: TaskTracker,
}

/// The result of [`Lina::prune_blobs`](crate::Lina::prune_blobs).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Pruned {
    /// The number of blobs that were deleted, or that a dry run would have deleted.
    pub blobs: u64,
    /// The total size of those blobs.
    pub bytes: u64,
}

impl BlobStore {
    /// Parses `url`, without network or disk I/O.
    pub(crate) fn new(url: &str, threshold_bytes: usize) -> Result<Self> {
        let backend = BlobBackend::parse(url)?;
        Ok(Self { backend, threshold_bytes, active_fetches: TaskTracker::new() })
    }

    pub(crate) fn has_active_fetch(&self) -> bool {
        !self.active_fetches.is_empty()
    }

    /// Stores the body of `message` durably, and returns the reference to send. Storing the same
    /// body again resets the age of its blob.
    pub(crate) async fn store_body(&self, message: Message) -> Result<Message> {
        let digest = compute_digest(message.body()).await?;
        self.backend.write_blob(format_blob_name(&digest), message.body().clone()).await?;
        Ok(create_reference(message, &digest))
    }

    /// Returns the original message for `reference`. An `Invalid` error means that this reference
    /// is unusable. Any other error is a failure of the store.
    async fn fetch_body(&self, reference: &Message) -> Result<Message> {
        let name = get_blob_name(reference)?;
        let unusable_blob_error = |problem| {
            Error::invalid(format_args!("blob {name} in {} {problem}", self.backend.name))
        };
        let convert_error = |error| {
            if is_missing_blob(&error) {
                unusable_blob_error("is missing")
            } else {
                self.backend.convert_error(&error)
            }
        };

        let store = self.backend.open_store()?;
        let object = store.get(&Path::from(name)).await.map_err(convert_error)?;
        if object.meta.size > Message::MAX_BODY_BYTES as u64 {
            return Err(unusable_blob_error("is larger than 64 MiB"));
        }

        let body = object.bytes().await.map_err(convert_error)?;
        if format_blob_name(&compute_digest(&body).await?) != name {
            return Err(unusable_blob_error("fails its checksum"));
        }
        Ok(reference.clone().without_header(BLOB_HEADER).with_body(body))
    }

    /// Deletes the blobs that are older than `max_age`. A dry run only counts them.
    pub(crate) async fn prune_blobs(&self, max_age: Duration, is_dry_run: bool) -> Result<Pruned> {
        let store = self.backend.open_store()?;
        let is_expired = |stored_at: SystemTime| stored_at.elapsed().is_ok_and(|age| age > max_age);
        let convert_error = |error| self.backend.convert_error(&error);

        let mut summary = Pruned::default();
        let mut listing = store.list(None);
        while let Some(blob) = listing.try_next().await.map_err(convert_error)? {
            if !is_blob_name(blob.location.as_ref()) || !is_expired(blob.last_modified.into()) {
                continue;
            }
            if !is_dry_run {
                // The body may have been stored again since the listing started.
                match store.head(&blob.location).await {
                    Ok(metadata) if is_expired(metadata.last_modified.into()) => {
                        store.delete(&blob.location).await.map_err(convert_error)?;
                    }
                    Ok(_) | Err(object_store::Error::NotFound { .. }) => continue,
                    Err(error) => return Err(convert_error(error)),
                }
            }
            summary.blobs += 1;
            summary.bytes += blob.size;
        }
        Ok(summary)
    }
}

/// Replaces the body of `message` with a reference to the blob whose SHA-256 is `digest`.
pub(crate) fn create_reference(message: Message, digest: &[u8]) -> Message {
    message.with_body(Bytes::new()).with_header(BLOB_HEADER, format_blob_name(digest))
}

#[inline]
fn is_reference(message: &Message) -> bool {
    message.body().is_empty() && message.header(BLOB_HEADER).is_some()
}

fn get_blob_name(reference: &Message) -> Result<&str> {
    match reference.header(BLOB_HEADER).and_then(Value::as_str) {
        Some(name) if is_blob_name(name) => Ok(name),
        _ => Err(Error::invalid(format_args!(
            "invalid blob name in the header {BLOB_HEADER}: expected {NAME_PREFIX} and \
             {DIGEST_HEX_LEN} lowercase hexadecimal digits"
        ))),
    }
}

fn format_blob_name(digest: &[u8]) -> String {
    let mut name = String::from(NAME_PREFIX);
    for byte in digest {
        // Writing to a `String` cannot fail.
        let _ = write!(name, "{byte:02x}");
    }
    name
}

fn is_blob_name(text: &str) -> bool {
    let digits = text.strip_prefix(NAME_PREFIX).unwrap_or_default();
    digits.len() == DIGEST_HEX_LEN
        && digits.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

async fn compute_digest(body: &Bytes) -> Result<Vec<u8>> {
    let body = body.clone();
    tokio::task::spawn_blocking(move || Sha256::digest(&body).to_vec())
        .await
        .map_err(crate::runtime::map_join_error)
}
