//! A pool of reusable read buffers.
//!
//! Successive reads run on different threads, whose allocator arenas return freed memory to the
//! kernel. Allocating a buffer per read would therefore cause one page fault per page.

use std::io;

use bytes::Bytes;
use parking_lot::Mutex;

use crate::fs::File;

pub(crate) const CHUNK_BYTES: usize = 256 << 10;
/// A smaller read allocates an exact-size buffer, because each payload retains its whole buffer.
const MIN_POOLED_BYTES: usize = CHUNK_BYTES / 4;
const MAX_POOLED_COUNT: usize = 16;

/// Accessed only with `try_lock`, because a forked child process can inherit the mutex locked.
static POOL: Mutex<Vec<Vec<u8>>> = Mutex::new(Vec::new());

/// Reads `len` bytes, or fewer at the end of the file.
pub(crate) fn read_chunk(file: &dyn File, offset: u64, len: usize) -> io::Result<Bytes> {
    if !(MIN_POOLED_BYTES..=CHUNK_BYTES).contains(&len) {
        return Ok(file.read_at(offset, len)?.into());
    }
    let pooled_buffer = POOL.try_lock().and_then(|mut pool| pool.pop());
    let mut chunk = PooledChunk(pooled_buffer.unwrap_or_else(|| vec![0; CHUNK_BYTES]));
    let read_len = file.read_into(offset, &mut chunk.0[..len])?;
    Ok(Bytes::from_owner(chunk).slice(..read_len))
}

struct PooledChunk(Vec<u8>);

impl AsRef<[u8]> for PooledChunk {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for PooledChunk {
    fn drop(&mut self) {
        if let Some(mut pool) = POOL.try_lock()
            && pool.len() < MAX_POOLED_COUNT
        {
            pool.push(std::mem::take(&mut self.0));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::Write;

    #[test]
    fn read_chunk_returns_no_stale_bytes_when_buffer_is_reused() {
        let contents: Vec<u8> = (0..CHUNK_BYTES + 100).map(|index| (index % 251) as u8).collect();
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(&contents).unwrap();
        let first_chunk = read_chunk(&file, 0, CHUNK_BYTES).unwrap();
        for offset in [7, CHUNK_BYTES, contents.len()] {
            let chunk = read_chunk(&file, offset as u64, CHUNK_BYTES).unwrap();
            assert_eq!(chunk, contents[offset..contents.len().min(offset + CHUNK_BYTES)]);
        }
        assert_eq!(first_chunk, contents[..CHUNK_BYTES]);
    }
}
