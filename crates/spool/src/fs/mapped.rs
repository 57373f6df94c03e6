//! A file that is written through a shared memory mapping, so a write needs no system call.
#![allow(unsafe_code)]

use std::fs;
use std::io;
use std::path::Path;

use memmap2::MmapRaw;

use super::File;

pub(super) struct MappedFile {
    file: fs::File,
    mapping: MmapRaw,
}

impl MappedFile {
    /// Reserves disk blocks for `file`. Returns true if writes through a mapping then need no
    /// further disk space. Otherwise, as on a copy-on-write file system, the file must not be
    /// mapped, because a write to a full disk would raise SIGBUS.
    #[cfg(target_os = "linux")]
    pub(super) fn try_reserve_blocks(file: &fs::File) -> bool {
        const EXT4: u64 = 0xEF53;
        const XFS: u64 = 0x5846_5342;
        const TMPFS: u64 = 0x0102_1994;
        // `UNSHARE_RANGE` copies any blocks that the file shares with a reflinked copy.
        let flags = match rustix::fs::fstatfs(file).map(|stats| stats.f_type as u64) {
            Ok(EXT4 | TMPFS) => rustix::fs::FallocateFlags::empty(),
            Ok(XFS) => rustix::fs::FallocateFlags::UNSHARE_RANGE,
            _ => return false,
        };
        file.size().is_ok_and(|size| rustix::fs::fallocate(file, flags, 0, size).is_ok())
    }

    #[cfg(not(target_os = "linux"))]
    pub(super) fn try_reserve_blocks(_: &fs::File) -> bool {
        false
    }

    pub(super) fn new(file: fs::File) -> io::Result<Self> {
        let mapping = MmapRaw::map_raw(&file)?;
        // Prefault the mapping, so that appending does not cause one page fault per page. The
        // error is ignored because older kernels do not support this advice.
        #[cfg(target_os = "linux")]
        let _ = mapping.advise(memmap2::Advice::PopulateWrite);
        Ok(Self { file, mapping })
    }
}

impl File for MappedFile {
    fn write_at(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        if offset.saturating_add(bytes.len() as u64) > self.mapping.len() as u64 {
            return self.file.write_at(offset, bytes);
        }
        // SAFETY: the range is within the mapping, which is valid as long as `self`. No reference
        // into the mapping is ever created, so `bytes` cannot overlap it and nothing aliases it.
        unsafe {
            let target = self.mapping.as_mut_ptr().add(offset as usize);
            target.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
        }
        Ok(())
    }

    fn read_at(&self, offset: u64, len: usize) -> io::Result<Vec<u8>> {
        self.file.read_at(offset, len)
    }

    fn read_into(&self, offset: u64, buffer: &mut [u8]) -> io::Result<usize> {
        self.file.read_into(offset, buffer)
    }

    fn sync(&self) -> io::Result<()> {
        self.file.sync()
    }

    fn size(&self) -> io::Result<u64> {
        self.file.size()
    }

    fn allocate(&self, len: u64) -> io::Result<()> {
        self.file.allocate(len)
    }

    fn truncate(&self, _: u64) -> io::Result<()> {
        // A later write past the new end would raise SIGBUS.
        Err(io::ErrorKind::Unsupported.into())
    }

    fn is_at_path(&self, path: &Path) -> io::Result<bool> {
        self.file.is_at_path(path)
    }
}
