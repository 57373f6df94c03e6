//! Queries the kernel about the reader of a pipe or socket.

use std::fs::{File, FileType};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::FileTypeExt;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;

#[derive(Clone, Copy, PartialEq)]
pub enum OutputKind {
    RegularFile,
    Pipe,
    Socket,
    /// A terminal or another device, which consumes what is written to it.
    Device,
}

impl From<FileType> for OutputKind {
    fn from(file_type: FileType) -> Self {
        if file_type.is_file() {
            Self::RegularFile
        } else if file_type.is_fifo() {
            Self::Pipe
        } else if file_type.is_socket() {
            Self::Socket
        } else {
            Self::Device
        }
    }
}

pub fn is_closed(output: impl AsFd) -> bool {
    poll_events(output, PollFlags::empty(), Some(&Timespec::default()))
        .intersects(PollFlags::ERR | PollFlags::HUP)
}

/// Blocks until `output` is writable. The parent process may have set `O_NONBLOCK` on it.
pub fn wait_until_writable(output: impl AsFd) {
    poll_events(output, PollFlags::OUT, None);
}

/// Returns an upper bound on the number of bytes that are written but unread, or `None` if it is
/// unknown. Other writers to `output` can only increase the bound.
pub fn count_unread_bytes(output: &File, kind: OutputKind) -> io::Result<Option<u64>> {
    match kind {
        OutputKind::RegularFile | OutputKind::Device => Ok(Some(0)),
        OutputKind::Pipe => Ok(Some(rustix::io::ioctl_fionread(output)?)),
        OutputKind::Socket => {
            let queued_bytes = get_send_queue_size(output);
            // If the peer closes with unread data, the kernel sets the socket error and then
            // empties the queue. So `queued_bytes` is valid only if no error is set afterwards.
            let events = poll_events(output, PollFlags::empty(), Some(&Timespec::default()));
            Ok((!events.contains(PollFlags::ERR)).then_some(queued_bytes))
        }
    }
}

/// For a Unix socket, returns the size of the buffers that the peer has not read. For TCP, returns
/// the number of unacknowledged bytes. Returns 0 if the socket does not support the query.
#[allow(unsafe_code)]
fn get_send_queue_size(socket: &File) -> u64 {
    use std::os::fd::AsRawFd;
    let mut size: libc::c_int = 0;
    // SAFETY: `TIOCOUTQ`, which is `SIOCOUTQ` on a socket, writes one `c_int` to the pointer.
    unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut size) };
    size.try_into().unwrap_or(0)
}

fn poll_events(output: impl AsFd, interest: PollFlags, timeout: Option<&Timespec>) -> PollFlags {
    let mut descriptors = [PollFd::new(&output, interest)];
    let _ = retry_on_intr(|| poll(&mut descriptors, timeout));
    descriptors[0].revents()
}
