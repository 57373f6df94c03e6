//! The storage behind the blob store: a directory, or a prefix in an S3 bucket.

use std::fmt::Display;
use std::fs::Permissions;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use lina_core::{Error, ErrorKind, Result};
use lina_spool::fs::{Fs, OsFs, inherit_owner};
use object_store::ObjectStore;
use object_store::local::LocalFileSystem;

#[cfg(feature = "s3")]
use super::s3;
use crate::config::blob_store::parse_blob_directory;

const MAX_CAUSE_CHARS: usize = 400;

pub(super) struct BlobBackend {
    /// The path or URL for error messages, without credentials or options.
    pub(super) name: String,
    storage: Storage,
}

enum Storage {
    Directory(PathBuf),
    #[cfg(feature = "s3")]
    Bucket(Arc<dyn ObjectStore>),
}

impl BlobBackend {
    /// Parses the value of the setting `blob_store`.
    pub(super) fn parse(url: &str) -> Result<Self> {
        match parse_blob_directory(url) {
            Some(path) => {
                let path = std::path::absolute(path).map_err(invalid_setting_error)?;
                Ok(Self { name: path.display().to_string(), storage: Storage::Directory(path) })
            }
            #[cfg(feature = "s3")]
            None if url.starts_with("s3://") => {
                let bucket = s3::parse_bucket(url)?;
                Ok(Self { name: bucket.name, storage: Storage::Bucket(bucket.store) })
            }
            #[cfg(not(feature = "s3"))]
            None if url.starts_with("s3://") => {
                Err(invalid_setting_error("an s3:// URL requires the Cargo feature s3"))
            }
            None => Err(invalid_setting_error("expected a directory or s3://BUCKET/PREFIX")),
        }
    }

    /// Stores `body` durably as the blob `name`.
    pub(super) async fn write_blob(&self, name: String, body: Bytes) -> Result<()> {
        match &self.storage {
            Storage::Directory(directory) => {
                let directory = directory.clone();
                tokio::task::spawn_blocking(move || write_blob_file(&directory, &name, &body))
                    .await
                    .map_err(crate::runtime::map_join_error)?
                    .map_err(|error| self.create_error(ErrorKind::Storage, error))
            }
            #[cfg(feature = "s3")]
            Storage::Bucket(store) => {
                use object_store::ObjectStoreExt;
                match store.put(&name.into(), body.into()).await {
                    Ok(_) => Ok(()),
                    Err(error) => Err(self.convert_error(&error)),
                }
            }
        }
    }

    /// Opens the store for reading and pruning. A missing directory is an error of the store, not
    /// of one reference, because its file system may not be mounted yet.
    pub(super) fn open_store(&self) -> Result<Arc<dyn ObjectStore>> {
        match &self.storage {
            Storage::Directory(path) => match LocalFileSystem::new_with_prefix(path) {
                Ok(store) => Ok(Arc::new(store)),
                Err(error) => Err(self.convert_error(&error)),
            },
            #[cfg(feature = "s3")]
            Storage::Bucket(store) => Ok(store.clone()),
        }
    }

    /// Converts a failure of the store to an error that contains no secret.
    pub(super) fn convert_error(&self, error: &object_store::Error) -> Error {
        use object_store::Error::{NotFound, PermissionDenied, Unauthenticated};
        match (&self.storage, error) {
            // S3's response to a bad signature quotes the request, including its session token.
            (_, PermissionDenied { .. } | Unauthenticated { .. }) => {
                self.create_error(ErrorKind::Refused, "access is denied")
            }
            (_, NotFound { .. }) => {
                self.create_error(ErrorKind::Refused, "the directory or bucket does not exist")
            }
            (Storage::Directory(_), _) => self.create_error(ErrorKind::Storage, error),
            #[cfg(feature = "s3")]
            (Storage::Bucket(_), _) => {
                self.create_error(ErrorKind::Unreachable, s3::format_without_xml(error))
            }
        }
    }

    fn create_error(&self, kind: ErrorKind, cause: impl Display) -> Error {
        let cause: String = cause.to_string().chars().take(MAX_CAUSE_CHARS).collect();
        Error::new(kind, format_args!("the blob store {}: {cause}", self.name))
    }
}

/// Returns true if `error` means that the store exists and does not contain the requested blob.
pub(super) fn is_missing_blob(error: &object_store::Error) -> bool {
    #[cfg(feature = "s3")]
    if s3::is_missing_bucket(error) {
        return false;
    }
    matches!(error, object_store::Error::NotFound { .. })
}

pub(super) fn invalid_setting_error(cause: impl Display) -> Error {
    Error::invalid(format_args!("blob_store is invalid: {cause}"))
}

/// Writes a blob atomically. `LocalFileSystem` is not used, since its files are world-readable.
fn write_blob_file(directory: &Path, name: &str, body: &[u8]) -> std::io::Result<()> {
    OsFs.create_dir(directory)?;
    let mut temp_file = tempfile::Builder::new()
        .permissions(Permissions::from_mode(0o640))
        .tempfile_in(directory)?;
    inherit_owner(temp_file.path())?;

    temp_file.write_all(body)?;
    temp_file.as_file().sync_all()?;
    temp_file.persist(directory.join(name))?;
    OsFs.sync_dir(directory)
}
