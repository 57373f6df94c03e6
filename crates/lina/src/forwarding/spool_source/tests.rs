//! Checks that a spool source on a stalled disk does not block the runtime.

use std::io;
use std::path::Path;
use std::sync::RwLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use lina_spool::fs::{Access, Entry, File, Fs, Lock, OsFs};
use lina_spool::{Settings, Spool};

use super::*;
use crate::runtime::RuntimeHandle;

const TIMEOUT: Duration = Duration::from_secs(60);

/// Reads and writes block while `lock` is locked for writing.
#[derive(Default)]
struct Stall {
    lock: RwLock<()>,
    blocked_count: AtomicUsize,
}

impl Stall {
    fn wait_until_released(&self) {
        self.blocked_count.fetch_add(1, Ordering::SeqCst);
        drop(self.lock.read());
        self.blocked_count.fetch_sub(1, Ordering::SeqCst);
    }
}

struct StallingFs(Arc<Stall>);

struct StallingFile(Arc<dyn File>, Arc<Stall>);

impl Fs for StallingFs {
    fn create_dir(&self, dir: &Path) -> io::Result<()> {
        OsFs.create_dir(dir)
    }
    fn list(&self, dir: &Path) -> io::Result<Vec<Entry>> {
        OsFs.list(dir)
    }
    fn open(&self, path: &Path, access: Access) -> io::Result<Arc<dyn File>> {
        Ok(Arc::new(StallingFile(OsFs.open(path, access)?, self.0.clone())))
    }
    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        OsFs.rename(from, to)
    }
    fn remove(&self, path: &Path) -> io::Result<()> {
        OsFs.remove(path)
    }
    fn sync_dir(&self, dir: &Path) -> io::Result<()> {
        OsFs.sync_dir(dir)
    }
    fn lock(&self, dir: &Path) -> io::Result<Lock> {
        OsFs.lock(dir)
    }
    fn try_lock(&self, dir: &Path) -> io::Result<Option<Lock>> {
        OsFs.try_lock(dir)
    }
    fn random(&self) -> u64 {
        OsFs.random()
    }
}

impl File for StallingFile {
    fn read_at(&self, offset: u64, len: usize) -> io::Result<Vec<u8>> {
        self.1.wait_until_released();
        self.0.read_at(offset, len)
    }
    fn write_at(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.1.wait_until_released();
        self.0.write_at(offset, bytes)
    }
    fn sync(&self) -> io::Result<()> {
        self.0.sync()
    }
    fn size(&self) -> io::Result<u64> {
        self.0.size()
    }
    fn allocate(&self, len: u64) -> io::Result<()> {
        self.0.allocate(len)
    }
    fn truncate(&self, len: u64) -> io::Result<()> {
        self.0.truncate(len)
    }
}

fn create_source_with_one_message(directory: &Path, stall: &Arc<Stall>) -> SpoolSource {
    let spool = Spool::new(Arc::new(StallingFs(stall.clone())), directory);
    spool.create("test").unwrap();
    let slot = spool.claim_slot(Settings::default()).unwrap();
    let message = Message::new("body");
    slot.reserve_space(message.size()).unwrap();
    slot.append(message.size(), |out| codec::encode(&message, out)).unwrap();
    slot.commit(|| ()).unwrap();
    SpoolSource::new(SlotHandle::new(slot), Arc::default(), SlotRole::Producer)
}

#[test]
fn stalled_disks_do_not_block_background_timers() {
    // Twice the largest worker count, for each of the three operations.
    const SPOOL_COUNT: usize = 24;
    let runtime = RuntimeHandle::get_or_start().unwrap().tokio_handle();
    let directory = tempfile::tempdir().unwrap();
    let stall = Arc::new(Stall::default());
    let mut sources = Vec::new();
    for index in 0..SPOOL_COUNT {
        let path = directory.path().join(index.to_string());
        sources.push(create_source_with_one_message(&path, &stall));
    }

    let stall_guard = stall.lock.write().unwrap();
    for (index, mut source) in sources.into_iter().enumerate() {
        runtime.spawn(async move {
            match index % 3 {
                0 => {
                    let _ = source.read_batch(1).await;
                }
                1 => {
                    let _ = source.settle_forwarded(1);
                }
                _ => source.set_last_error(Some(&Error::invalid("injected error"))),
            }
        });
    }
    let (sender, receiver) = std::sync::mpsc::channel();
    let observed_stall = stall.clone();
    runtime.spawn(async move {
        while observed_stall.blocked_count.load(Ordering::SeqCst) < SPOOL_COUNT {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        sender.send(()).unwrap();
    });
    let result = receiver.recv_timeout(TIMEOUT);
    drop(stall_guard);
    assert_eq!(result, Ok(()), "the timer task did not run while the disks were stalled");
}
