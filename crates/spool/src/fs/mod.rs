//! The file system interface through which the spool does all its I/O.

mod mapped;
mod os;
mod ownership;

use std::io;
use std::path::Path;
use std::sync::Arc;

pub use os::OsFs;
pub use ownership::inherit_owner;

use crate::Result;
use crate::error::{IoResultExt, ignore_not_found};

/// A file system. Directory entries are durable after [`Fs::sync_dir`], and file contents after
/// [`File::sync`].
pub trait Fs: Send + Sync {
    /// Creates `directory` and its parents durably, with access for the owning user only.
    fn create_dir(&self, directory: &Path) -> io::Result<()>;
    /// Lists the entries of `directory`. Returns an empty list if it does not exist.
    fn list(&self, directory: &Path) -> io::Result<Vec<Entry>>;
    /// Opens a file.
    fn open(&self, path: &Path, access: Access) -> io::Result<Arc<dyn File>>;
    /// Renames a file or a directory atomically.
    fn rename(&self, from: &Path, to: &Path) -> io::Result<()>;
    /// Removes a file.
    fn remove(&self, path: &Path) -> io::Result<()>;
    /// Makes the entries of `directory` durable.
    fn sync_dir(&self, directory: &Path) -> io::Result<()>;
    /// Waits for an exclusive lock on `directory`. It is released on drop or on process exit.
    fn lock(&self, directory: &Path) -> io::Result<Lock>;
    /// Like [`Fs::lock`], but returns `None` if `directory` is already locked.
    fn try_lock(&self, directory: &Path) -> io::Result<Option<Lock>>;
    /// Returns an unpredictable number, for file names and salts.
    fn random(&self) -> u64;
}

/// An open file.
pub trait File: Send + Sync {
    /// Reads `len` bytes, or fewer at the end of the file.
    fn read_at(&self, offset: u64, len: usize) -> io::Result<Vec<u8>>;
    /// Fills `buffer`, or part of it at the end of the file. Returns the number of bytes read.
    fn read_into(&self, offset: u64, buffer: &mut [u8]) -> io::Result<usize> {
        let bytes = self.read_at(offset, buffer.len())?;
        buffer[..bytes.len()].copy_from_slice(&bytes);
        Ok(bytes.len())
    }
    /// Writes all of `bytes` to the page cache.
    fn write_at(&self, offset: u64, bytes: &[u8]) -> io::Result<()>;
    /// Makes the contents and the length durable.
    fn sync(&self) -> io::Result<()>;
    /// Returns the length in bytes.
    fn size(&self) -> io::Result<u64>;
    /// Extends the file to `len` bytes and reserves disk blocks for them.
    fn allocate(&self, len: u64) -> io::Result<()>;
    /// Advises the kernel to evict the file's synced pages from the page cache.
    fn evict(&self) {}
    /// Truncates the file to `len` bytes.
    fn truncate(&self, len: u64) -> io::Result<()>;
    /// Returns false if `path` no longer refers to this file.
    fn is_at_path(&self, _path: &Path) -> io::Result<bool> {
        Ok(true)
    }
}

/// The mode in which a file is opened.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Read only.
    Read,
    /// Read and write.
    Write,
    /// Like `Write`, but optimized for many small writes within the file's current length.
    Mapped,
    /// Like `Write`, but creates or truncates the file. Only the owning user can access a new file.
    Create,
}

/// A directory entry.
#[derive(Clone, Debug)]
pub struct Entry {
    /// The name of the file or subdirectory.
    pub name: String,
    /// The length of a file in bytes, or `None` for a directory.
    pub size: Option<u64>,
}

/// A guard that unlocks a directory when it is dropped.
pub type Lock = Box<dyn Send + Sync>;

/// Reads a whole file. Returns `None` if it does not exist.
pub fn read_file(fs: &dyn Fs, path: &Path) -> Result<Option<Vec<u8>>> {
    let contents =
        fs.open(path, Access::Read).and_then(|file| file.read_at(0, file.size()? as usize));
    ignore_not_found(contents.with_path("read", path))
}

/// Replaces the contents of `directory/file_name` durably and atomically: after a crash, the file
/// has either the old or the new contents.
pub fn replace_file(fs: &dyn Fs, directory: &Path, file_name: &str, contents: &[u8]) -> Result<()> {
    let path = directory.join(file_name);
    let temp_path = directory.join(format!("{file_name}.draft"));
    let result = fs
        .create_dir(directory)
        .and_then(|()| write_and_rename(fs, &temp_path, &path, contents))
        .and_then(|()| fs.sync_dir(directory));
    if result.is_err() {
        let _ = fs.remove(&temp_path);
    }
    result.with_path("write", &path)
}

fn write_and_rename(fs: &dyn Fs, temp_path: &Path, path: &Path, contents: &[u8]) -> io::Result<()> {
    let file = fs.open(temp_path, Access::Create)?;
    file.write_at(0, contents)?;
    file.sync()?;
    fs.rename(temp_path, path)
}

/// Removes a file if it exists.
pub(crate) fn remove_file(fs: &dyn Fs, path: &Path) -> Result<()> {
    ignore_not_found(fs.remove(path).with_path("remove", path))?;
    Ok(())
}

/// Returns the total size in bytes of the files under `directory`, recursively, except for those
/// under `excluded_directory`.
pub(crate) fn sum_file_sizes(
    fs: &dyn Fs,
    directory: &Path,
    excluded_directory: Option<&Path>,
) -> Result<u64> {
    let mut total_bytes = 0;
    for entry in fs.list(directory).with_path("list", directory)? {
        let path = directory.join(entry.name);
        total_bytes += match entry.size {
            Some(size) => size,
            None if excluded_directory == Some(&path) => 0,
            None => sum_file_sizes(fs, &path, excluded_directory)?,
        };
    }
    Ok(total_bytes)
}
