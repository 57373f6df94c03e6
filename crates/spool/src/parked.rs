//! Stores parked records: those that can never be forwarded, each with the reason.
//!
//! One file contains the records that were parked together, and is named after the sequence number
//! of the first. The file is valid only after the cursor has passed that number, which makes
//! parking and advancing the cursor one atomic step.
//!
//! The file starts with a record count, followed by two frames per record: the reason, then the
//! payload.

use std::io;
use std::path::{Path, PathBuf};

use bytes::{Buf, BufMut, Bytes};

use crate::error::{IoResultExt, ignore_not_found};
use crate::fs::{self, Access, Fs};
use crate::scanner::Scanner;
use crate::{Result, Seq, frame};

pub(crate) const DIRECTORY_NAME: &str = "parked";
const SALT: u64 = u64::from_le_bytes(*b"LINAPARK");

/// A record that was moved out of the log because it can never be forwarded.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ParkedRecord {
    /// The reason that the record cannot be forwarded.
    pub reason: String,
    /// The payload of the record.
    pub payload: Bytes,
}

fn format_file_name(first_seq: Seq) -> String {
    format!("{first_seq:020}")
}

fn build_path(slot_directory: &Path, first_seq: Seq) -> PathBuf {
    slot_directory.join(DIRECTORY_NAME).join(format_file_name(first_seq))
}

/// Returns the first sequence number of each parked file of a slot, in ascending order.
pub(crate) fn list_files(fs: &dyn Fs, slot_directory: &Path) -> Result<Vec<Seq>> {
    let directory = slot_directory.join(DIRECTORY_NAME);
    let entries = fs.list(&directory).with_path("list", &directory)?;
    let mut first_seqs: Vec<Seq> =
        entries.iter().filter_map(|entry| entry.name.parse().ok()).collect();
    first_seqs.sort_unstable();
    Ok(first_seqs)
}

/// Creates or replaces a parked file durably. If `records` is empty, removes the file.
pub(crate) fn write_file(
    fs: &dyn Fs,
    slot_directory: &Path,
    first_seq: Seq,
    records: &[ParkedRecord],
) -> Result<()> {
    if records.is_empty() {
        return remove_file(fs, slot_directory, first_seq);
    }
    let mut contents = Vec::new();
    contents.put_u64_le(records.len() as u64);
    let fields = records.iter().flat_map(|record| [record.reason.as_bytes(), &record.payload]);
    for (seq, field) in (0..).zip(fields) {
        frame::append(&mut contents, seq, SALT, |buffer| buffer.put_slice(field));
    }
    fs::replace_file(
        fs,
        &slot_directory.join(DIRECTORY_NAME),
        &format_file_name(first_seq),
        &contents,
    )
}

/// Removes a parked file durably.
pub(crate) fn remove_file(fs: &dyn Fs, slot_directory: &Path, first_seq: Seq) -> Result<()> {
    let directory = slot_directory.join(DIRECTORY_NAME);
    fs::remove_file(fs, &directory.join(format_file_name(first_seq)))?;
    fs.sync_dir(&directory).with_path("sync", &directory)
}

/// Returns the count at the start of a parked file, or 0 if the file is missing or too short.
pub(crate) fn read_record_count(fs: &dyn Fs, slot_directory: &Path, first_seq: Seq) -> Result<u64> {
    let path = build_path(slot_directory, first_seq);
    let header = fs.open(&path, Access::Read).and_then(|file| file.read_at(0, 8));
    let header = ignore_not_found(header.with_path("read", &path))?.unwrap_or_default();
    Ok(header.as_slice().try_get_u64_le().unwrap_or(0))
}

/// Returns the valid records of a parked file. A missing file has no records.
pub(crate) fn read_file(
    fs: &dyn Fs,
    slot_directory: &Path,
    first_seq: Seq,
) -> Result<Vec<ParkedRecord>> {
    let path = build_path(slot_directory, first_seq);
    Ok(ignore_not_found(scan_records(fs, &path).with_path("read", &path))?.unwrap_or_default())
}

fn scan_records(fs: &dyn Fs, path: &Path) -> io::Result<Vec<ParkedRecord>> {
    let file = fs.open(path, Access::Read)?;
    let file_size = file.size()?;
    let mut scanner = Scanner::new(file, 0, SALT, file_size);

    let mut records = Vec::new();
    let mut reason = String::new();
    while let Some(seq) = scanner.peek_seq(file_size)? {
        let payload = scanner.take_payload();
        if seq % 2 == 0 {
            reason = String::from_utf8_lossy(&payload).into_owned();
        } else {
            records.push(ParkedRecord { reason: std::mem::take(&mut reason), payload });
        }
    }
    Ok(records)
}
