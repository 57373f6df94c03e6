//! Implements [`Fs`] and [`File`] with system calls.

use std::fs;
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;

use rustix::buffer::spare_capacity;

use super::mapped::MappedFile;
use super::{Access, Entry, File, Fs, Lock, inherit_owner};

/// The operating system's file system.
#[derive(Clone, Copy, Debug, Default)]
pub struct OsFs;

impl Fs for OsFs {
    fn create_dir(&self, directory: &Path) -> io::Result<()> {
        if directory.is_dir() {
            return Ok(());
        }
        let directory = std::path::absolute(directory)?;
        let parent = directory.parent().unwrap_or(&directory);
        self.create_dir(parent)?;
        match fs::DirBuilder::new().mode(0o700).create(&directory) {
            Ok(()) => inherit_owner(&directory)?,
            // Another process created the directory concurrently.
            Err(_) if directory.is_dir() => {}
            Err(error) => return Err(error),
        }
        self.sync_dir(parent)
    }

    fn list(&self, directory: &Path) -> io::Result<Vec<Entry>> {
        let Some(listing) = ignore_not_found(fs::read_dir(directory))? else {
            return Ok(Vec::new());
        };
        let mut entries = Vec::new();
        for entry in listing {
            let entry = entry?;
            // Another process can remove a file while the directory is being listed.
            if let Some(metadata) = ignore_not_found(entry.metadata())? {
                let name = entry.file_name().to_string_lossy().into_owned();
                entries.push(Entry { name, size: (!metadata.is_dir()).then_some(metadata.len()) });
            }
        }
        Ok(entries)
    }

    fn open(&self, path: &Path, access: Access) -> io::Result<Arc<dyn File>> {
        let mut options = fs::File::options();
        options.read(true).write(access != Access::Read).mode(0o600);
        let file = if access == Access::Create {
            match options.clone().create_new(true).open(path) {
                Ok(file) => {
                    inherit_owner(path)?;
                    file
                }
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                    options.create(true).truncate(true).open(path)?
                }
                Err(error) => return Err(error),
            }
        } else {
            options.open(path)?
        };

        if access == Access::Mapped && MappedFile::try_reserve_blocks(&file) {
            return Ok(Arc::new(MappedFile::new(file)?));
        }
        Ok(Arc::new(file))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        fs::rename(from, to)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        fs::remove_file(path)
    }

    fn sync_dir(&self, directory: &Path) -> io::Result<()> {
        fs::File::open(directory)?.sync_all()
    }

    fn lock(&self, directory: &Path) -> io::Result<Lock> {
        let file = fs::File::open(directory)?;
        file.lock()?;
        Ok(Box::new(DirectoryLock(file)))
    }

    fn try_lock(&self, directory: &Path) -> io::Result<Option<Lock>> {
        let file = fs::File::open(directory)?;
        match file.try_lock() {
            Ok(()) => Ok(Some(Box::new(DirectoryLock(file)))),
            Err(fs::TryLockError::WouldBlock) => Ok(None),
            Err(fs::TryLockError::Error(error)) => Err(error),
        }
    }

    fn random(&self) -> u64 {
        rand::random()
    }
}

/// Converts a `NotFound` error to `Ok(None)`.
fn ignore_not_found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error),
    }
}

struct DirectoryLock(fs::File);

impl Drop for DirectoryLock {
    fn drop(&mut self) {
        // Closing the file would not release the lock while a child process, between fork and
        // exec, shares the descriptor.
        let _ = self.0.unlock();
    }
}

impl File for fs::File {
    fn read_at(&self, offset: u64, len: usize) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(len);
        while bytes.len() < len {
            let read_offset = offset + bytes.len() as u64;
            let read = || rustix::io::pread(self, spare_capacity(&mut bytes), read_offset);
            if rustix::io::retry_on_intr(read)? == 0 {
                break;
            }
        }
        bytes.truncate(len);
        Ok(bytes)
    }

    fn read_into(&self, offset: u64, buffer: &mut [u8]) -> io::Result<usize> {
        let mut filled_len = 0;
        while filled_len < buffer.len() {
            let read_offset = offset + filled_len as u64;
            let read = || rustix::io::pread(self, &mut buffer[filled_len..], read_offset);
            match rustix::io::retry_on_intr(read)? {
                0 => break,
                read_len => filled_len += read_len,
            }
        }
        Ok(filled_len)
    }

    fn write_at(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.write_all_at(bytes, offset)
    }

    fn sync(&self) -> io::Result<()> {
        self.sync_data()
    }

    fn size(&self) -> io::Result<u64> {
        Ok(self.metadata()?.len())
    }

    fn allocate(&self, len: u64) -> io::Result<()> {
        let allocate = || rustix::fs::fallocate(self, rustix::fs::FallocateFlags::empty(), 0, len);
        match rustix::io::retry_on_intr(allocate) {
            Err(rustix::io::Errno::OPNOTSUPP) => self.set_len(len),
            result => Ok(result?),
        }
    }

    #[cfg(target_os = "linux")]
    fn evict(&self) {
        let _ = rustix::fs::fadvise(self, 0, None, rustix::fs::Advice::DontNeed);
    }

    fn truncate(&self, len: u64) -> io::Result<()> {
        self.set_len(len)
    }

    fn is_at_path(&self, path: &Path) -> io::Result<bool> {
        let Some(at_path) = ignore_not_found(fs::metadata(path))? else { return Ok(false) };
        let opened = self.metadata()?;
        Ok((at_path.dev(), at_path.ino()) == (opened.dev(), opened.ino()))
    }
}
