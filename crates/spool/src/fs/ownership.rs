//! Keeps a user's directory usable by that user after root has created entries in it.

use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{AtFlags, Gid, Mode, OFlags, Uid};

/// If this process runs as root, sets the owner and group of the newly created entry at `path` to
/// those of its parent directory. It does not follow a symbolic link at `path`, because the
/// directory's owner could have replaced the entry with one.
pub fn inherit_owner(path: &Path) -> io::Result<()> {
    if !rustix::process::geteuid().is_root() {
        return Ok(());
    }

    let path = std::path::absolute(path)?;
    let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else { return Ok(()) };
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let directory = fs::File::from(rustix::fs::open(parent, flags, Mode::empty())?);
    let metadata = directory.metadata()?;
    if metadata.uid() == 0 {
        return Ok(());
    }

    let owner = Uid::from_raw(metadata.uid());
    let group = Gid::from_raw(metadata.gid());
    match rustix::fs::chownat(&directory, name, Some(owner), Some(group), AtFlags::SYMLINK_NOFOLLOW)
    {
        // A container may lack CAP_CHOWN, and a file system may not support changing owners.
        Ok(()) | Err(rustix::io::Errno::PERM | rustix::io::Errno::INVAL) => Ok(()),
        Err(error) => Err(error.into()),
    }
}
