//! Wakes a waiting consumer, and detects without delay that a consumer's process has died.
//!
//! Each consumer has a random wakeup id. For a database on disk, that id names a pipe (FIFO) that
//! only the consumer keeps open for reading.

use std::collections::HashMap;
use std::fs;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use lina_spool::fs::{Fs, OsFs, inherit_owner};
use parking_lot::Mutex;
use rustix::fs::{FileType, Mode, OFlags};
use rustix::io::Errno;
use tokio::net::unix::pipe;
use tokio::sync::Notify;

/// This name is part of the on-disk format.
const PIPE_DIRECTORY: &str = "bells";

/// Finds the receiver for a wakeup id.
pub(super) enum WakeupRegistry {
    /// The directory that contains the pipes.
    Pipes(PathBuf),
    Memory(Mutex<HashMap<i64, Weak<Notify>>>),
}

pub(super) enum WakeupReceiver {
    Pipe { receiver: pipe::Receiver, path: PathBuf },
    Memory(Arc<Notify>),
}

impl WakeupRegistry {
    pub(super) fn new(queue_directory: Option<&Path>) -> Self {
        match queue_directory {
            Some(directory) => Self::Pipes(directory.join(PIPE_DIRECTORY)),
            None => Self::Memory(Mutex::default()),
        }
    }

    pub(super) fn create_receiver(&self, wakeup_id: i64) -> io::Result<WakeupReceiver> {
        match self {
            Self::Pipes(directory) => {
                OsFs.create_dir(directory)?;
                let path = get_pipe_path(directory, wakeup_id);
                let mode = Mode::RUSR | Mode::WUSR;
                rustix::fs::mknodat(rustix::fs::CWD, &path, FileType::Fifo, mode, 0)?;
                inherit_owner(&path)?;

                // The consumer also opens the pipe for writing, so that it never reads end-of-file.
                let receiver = pipe::Receiver::from_owned_fd(open_pipe(&path, OFlags::RDWR)?)?;
                Ok(WakeupReceiver::Pipe { receiver, path })
            }
            Self::Memory(receivers) => {
                let notify = Arc::new(Notify::new());
                receivers.lock().insert(wakeup_id, Arc::downgrade(&notify));
                Ok(WakeupReceiver::Memory(notify))
            }
        }
    }

    pub(super) fn notify(&self, wakeup_id: i64) {
        match self {
            Self::Pipes(directory) => {
                // Opening the pipe for reading as well prevents SIGPIPE.
                if let Ok(pipe) = open_pipe(&get_pipe_path(directory, wakeup_id), OFlags::RDWR) {
                    // The write fails if the pipe is full, but then a wakeup is already pending.
                    let _ = rustix::io::write(pipe, &[1]);
                }
            }
            Self::Memory(receivers) => {
                if let Some(notify) = receivers.lock().get(&wakeup_id).and_then(Weak::upgrade) {
                    notify.notify_one();
                }
            }
        }
    }

    /// Returns true if the receiver has been dropped or its process has died.
    pub(super) fn is_closed(&self, wakeup_id: i64) -> bool {
        match self {
            Self::Pipes(directory) => matches!(
                open_pipe(&get_pipe_path(directory, wakeup_id), OFlags::WRONLY),
                Err(Errno::NXIO | Errno::NOENT)
            ),
            Self::Memory(receivers) => {
                receivers.lock().get(&wakeup_id).and_then(Weak::upgrade).is_none()
            }
        }
    }

    pub(super) fn remove(&self, wakeup_id: i64) {
        match self {
            Self::Pipes(directory) => {
                let _ = fs::remove_file(get_pipe_path(directory, wakeup_id));
            }
            Self::Memory(receivers) => {
                receivers.lock().remove(&wakeup_id);
            }
        }
    }
}

impl WakeupReceiver {
    /// Waits for a wakeup that was sent after the previous wait ended. This method is cancel safe.
    pub(super) async fn wait_notified(&self) {
        match self {
            Self::Pipe { receiver, .. } => {
                while receiver.readable().await.is_ok()
                    && receiver.try_read(&mut [0; 4096]).is_err()
                {}
            }
            Self::Memory(notify) => notify.notified().await,
        }
    }
}

impl Drop for WakeupReceiver {
    fn drop(&mut self) {
        if let Self::Pipe { path, .. } = self {
            let _ = fs::remove_file(path);
        }
    }
}

fn get_pipe_path(directory: &Path, wakeup_id: i64) -> PathBuf {
    directory.join(format!("{wakeup_id:016x}"))
}

fn open_pipe(path: &Path, access: OFlags) -> rustix::io::Result<OwnedFd> {
    rustix::fs::open(path, access | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())
}
