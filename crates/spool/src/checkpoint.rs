//! Stores a slot's cursor and counters in a file of two pages.
//!
//! Writes go to one page until it is synced, and then to the other page. A torn write therefore
//! never affects the page that was synced last.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::{Buf, BufMut};

use crate::error::IoResultExt;
use crate::fs::{self, Access, File, Fs};
use crate::segment::Log;
use crate::{Error, FORMAT_VERSION, PAGE_BYTES, Result, Seq, parked};

const FILE_NAME: &str = "checkpoint";
const MAGIC: &[u8; 8] = b"LINASLOT";
const CHECKSUM_BYTES: usize = 4;
const MAX_LAST_ERROR_BYTES: usize = 2000;
/// Stored numbers are clamped to this value, so that adding them cannot overflow.
const MAX_NUMBER: u64 = u64::MAX / 4;
const MAX_READ_ATTEMPTS: u32 = 3;
pub(crate) const FILE_BYTES: u64 = 2 * PAGE_BYTES;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Checkpoint {
    /// The sequence number of the first unsettled record.
    pub(crate) cursor: Seq,
    /// Records below this number are acknowledged. Unless `is_closed`, the log can contain more.
    pub(crate) accepted_end: Seq,
    /// The end of the log when the slot was last opened. Records below it are from earlier runs.
    pub(crate) recovered_end: Seq,
    /// The number of records ever parked, including those that were removed later.
    pub(crate) parked_count: u64,
    pub(crate) damaged_count: u64,
    pub(crate) dropped_count: u64,
    /// True if the last owner closed the slot cleanly.
    pub(crate) is_closed: bool,
    /// The error that prevents the owner from forwarding records. Empty if there is none.
    pub(crate) last_error: String,
}

impl Checkpoint {
    /// Reads a slot's checkpoint without locking the slot. Returns `None` if no page is valid.
    pub(crate) fn read(fs: &dyn Fs, slot_directory: &Path) -> Result<Option<Self>> {
        Ok(read_newest_page(fs, &slot_directory.join(FILE_NAME))?.map(|page| page.checkpoint))
    }

    /// Builds a replacement for a lost checkpoint. All records that are still in `log` become
    /// unsettled again. If `log` is empty, the cursor is set after the parked records, so that
    /// they remain parked.
    pub(crate) fn rebuild_from_log(fs: &dyn Fs, slot_directory: &Path, log: &Log) -> Result<Self> {
        let parked_files = parked::list_files(fs, slot_directory)?;
        let cursor = if let Some(first_seq) = log.first_seq() {
            first_seq
        } else if let Some(&first_seq) = parked_files.last() {
            let record_count = parked::read_record_count(fs, slot_directory, first_seq)?;
            first_seq.saturating_add(record_count).min(MAX_NUMBER)
        } else {
            0
        };
        Ok(Self { cursor, ..Self::default() })
    }

    fn encode_page(&self, generation: u64) -> Vec<u8> {
        let mut page = Vec::with_capacity(PAGE_BYTES as usize);
        page.put_slice(MAGIC);
        page.put_u32_le(FORMAT_VERSION);
        page.put_u64_le(generation);
        page.put_u64_le(self.cursor);
        page.put_u64_le(self.accepted_end);
        page.put_u64_le(self.recovered_end);
        page.put_u64_le(self.parked_count);
        page.put_u64_le(self.damaged_count);
        page.put_u64_le(self.dropped_count);
        page.put_u8(self.is_closed.into());

        let last_error_len = self.last_error.floor_char_boundary(MAX_LAST_ERROR_BYTES);
        page.put_u16_le(last_error_len as u16);
        page.put_slice(&self.last_error.as_bytes()[..last_error_len]);

        page.resize(PAGE_BYTES as usize - CHECKSUM_BYTES, 0);
        page.put_u32_le(crc_fast::crc32_iscsi(&page));
        page
    }
}

struct Page {
    /// The position in the file: 0 or 1.
    index: u64,
    /// Incremented by every write, so the newer page has the higher generation.
    generation: u64,
    checkpoint: Checkpoint,
}

impl Page {
    /// Decodes `fields`, the part of a page between the format version and the checksum.
    fn decode(index: u64, mut fields: &[u8]) -> Option<Self> {
        let generation = read_number(&mut fields);
        let mut checkpoint = Checkpoint {
            cursor: read_number(&mut fields),
            accepted_end: read_number(&mut fields),
            recovered_end: read_number(&mut fields),
            parked_count: read_number(&mut fields),
            damaged_count: read_number(&mut fields),
            dropped_count: read_number(&mut fields),
            is_closed: fields.get_u8() != 0,
            last_error: String::new(),
        };
        let last_error_len = fields.get_u16_le().into();
        checkpoint.last_error = String::from_utf8_lossy(fields.get(..last_error_len)?).into_owned();
        Some(Self { index, generation, checkpoint })
    }
}

fn read_number(fields: &mut &[u8]) -> u64 {
    fields.get_u64_le().min(MAX_NUMBER)
}

fn read_newest_page(fs: &dyn Fs, path: &Path) -> Result<Option<Page>> {
    let mut pages = Vec::new();
    // A read that is concurrent with the owner's write can return a partly written page.
    for _ in 0..MAX_READ_ATTEMPTS {
        pages = decode_valid_pages(&fs::read_file(fs, path)?.unwrap_or_default(), path)?;
        if pages.len() == 2 {
            break;
        }
    }
    Ok(pages.into_iter().max_by_key(|page| page.generation))
}

fn decode_valid_pages(contents: &[u8], path: &Path) -> Result<Vec<Page>> {
    let mut pages = Vec::new();
    for (index, page) in (0..2).zip(contents.as_chunks::<{ PAGE_BYTES as usize }>().0) {
        let (data, mut checksum) = page.split_at(page.len() - CHECKSUM_BYTES);
        let Some(mut fields) = data.strip_prefix(MAGIC) else { continue };
        if crc_fast::crc32_iscsi(data) != checksum.get_u32_le() {
            continue;
        }
        let version = fields.get_u32_le();
        if version > FORMAT_VERSION {
            return Err(Error::NewerFormat { path: path.to_owned(), version });
        }
        pages.extend(Page::decode(index, fields));
    }
    Ok(pages)
}

/// The checkpoint file, opened for writing by the slot's owner.
pub(crate) struct CheckpointFile {
    pub(crate) path: PathBuf,
    pub(crate) file: Arc<dyn File>,
    generation: u64,
    /// The page that can be overwritten, because the other page is synced.
    writable_page_index: u64,
    pub(crate) last_written: Checkpoint,
    pub(crate) synced_cursor: Seq,
}

impl CheckpointFile {
    /// Opens the file. If it is missing or has no valid page, creates it from `fallback`.
    pub(crate) fn open(fs: &dyn Fs, slot_directory: &Path, fallback: Checkpoint) -> Result<Self> {
        let path = slot_directory.join(FILE_NAME);
        let newest_page = match read_newest_page(fs, &path)? {
            Some(page) => page,
            None => {
                fs::replace_file(
                    fs,
                    slot_directory,
                    FILE_NAME,
                    &fallback.encode_page(0).repeat(2),
                )?;
                Page { index: 0, generation: 0, checkpoint: fallback }
            }
        };

        let file = fs.open(&path, Access::Write).with_path("open", &path)?;
        let mut checkpoint_file = Self {
            path,
            file,
            generation: newest_page.generation,
            writable_page_index: newest_page.index,
            last_written: newest_page.checkpoint,
            synced_cursor: 0,
        };
        // If the previous owner was killed, the newest page may not be synced.
        checkpoint_file.sync().with_path("sync", &checkpoint_file.path)?;
        Ok(checkpoint_file)
    }

    pub(crate) fn write(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        self.generation += 1;
        let page = checkpoint.encode_page(self.generation);
        let offset = self.writable_page_index * PAGE_BYTES;
        self.file.write_at(offset, &page).with_path("write", &self.path)?;
        self.last_written.clone_from(checkpoint);
        Ok(())
    }

    /// Makes the last write durable and switches pages. Call it at most once per write: a second
    /// call would make the newest page writable again.
    pub(crate) fn sync(&mut self) -> io::Result<()> {
        self.file.sync()?;
        self.writable_page_index = 1 - self.writable_page_index;
        self.synced_cursor = self.last_written.cursor;
        Ok(())
    }
}
