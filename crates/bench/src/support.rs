//! Test data and helpers that several suites share.

use std::ffi::OsString;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bytes::Bytes;
use tempfile::TempDir;
use tokio::sync::Notify;

/// The timeout for flushes, calls and shutdowns. No working benchmark reaches it.
pub const OPERATION_TIMEOUT: Duration = Duration::from_secs(600);

/// Whether the messages of a benchmark have keys.
#[derive(Clone, Copy)]
pub enum KeyMode {
    Keyed,
    Keyless,
}

/// Runs `future` on a new runtime, which is shut down without waiting for its other tasks.
pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let output = runtime.block_on(future);
    runtime.shutdown_background();
    output
}

/// Returns the path of the `lina` executable.
pub fn get_lina_path() -> OsString {
    std::env::var_os("LINA_BIN").expect("LINA_BIN is not set: use scripts/bench")
}

/// Returns `len` pseudorandom lowercase letters.
pub fn generate_text(len: usize) -> String {
    let mut state = 0x9E37_79B9_u32;
    let generate_letter = |_| {
        state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        char::from(b'a' + (state >> 24) as u8 % 26)
    };
    (0..len).map(generate_letter).collect()
}

/// Returns [`generate_text`] as static bytes, so that a clone updates no reference count.
pub fn generate_body(len: usize) -> Bytes {
    Bytes::from_static(generate_text(len).leak().as_bytes())
}

/// Creates a directory in `TMPDIR`, which should be on the disk under test.
pub fn create_temp_directory() -> TempDir {
    tempfile::tempdir().unwrap()
}

/// Returns a function that overwrites `write_size` bytes of a preallocated file and calls
/// `fdatasync`, which is the minimum cost of a durable write. The directory contains the file.
pub fn create_synced_writer(write_size: usize) -> (impl FnMut() + Send, TempDir) {
    const FILE_SIZE: u64 = 16 << 20;
    let directory = create_temp_directory();
    let body = generate_body(write_size);
    let file = std::fs::File::create(directory.path().join("log")).unwrap();
    for page_offset in (0..FILE_SIZE).step_by(4096) {
        file.write_all_at(&[0; 4096], page_offset).unwrap();
    }
    file.sync_all().unwrap();

    let mut offset = 0;
    let write_and_sync = move || {
        file.write_all_at(&body, offset).unwrap();
        file.sync_data().unwrap();
        offset = (offset + write_size as u64) % (FILE_SIZE - write_size as u64);
    };
    (write_and_sync, directory)
}

/// A shared count of unhandled messages. One task can wait for it to reach zero.
#[derive(Clone)]
pub struct Countdown(Arc<CountdownInner>);

struct CountdownInner {
    remaining_count: AtomicU64,
    reached_zero: Notify,
}

impl Countdown {
    pub fn new(count: u64) -> Self {
        let remaining_count = AtomicU64::new(count);
        Self(Arc::new(CountdownInner { remaining_count, reached_zero: Notify::new() }))
    }

    #[inline]
    pub fn decrement(&self) {
        if self.0.remaining_count.fetch_sub(1, Ordering::Relaxed) == 1 {
            self.0.reached_zero.notify_one();
        }
    }

    pub async fn wait_for_zero(self) {
        self.0.reached_zero.notified().await;
    }
}
