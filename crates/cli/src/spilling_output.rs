//! Buffers stdout in a temporary file, so that a slow reader cannot keep messages locked.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::JoinHandle;

use anyhow::{Result, anyhow};

use crate::output::{Output, ReaderClosed};

/// Writes lines to an unnamed temporary file, from which a thread copies them to stdout.
pub struct SpillingOutput {
    /// The temporary file, or stdout if there is no copier.
    output: Output,
    copier: Option<Copier>,
}

struct Copier {
    /// Sends the file's length to `thread` after each write. The length is always a line boundary.
    end_offsets: Sender<u64>,
    sent_offset: u64,
    thread: JoinHandle<Result<()>>,
}

impl SpillingOutput {
    /// Writes directly to `stdout` if it is not a pipe or socket, or if `TMPDIR` is not writable.
    pub fn new(stdout: Output) -> Result<Self> {
        let Some(Ok(file)) = stdout.has_reader().then(tempfile::tempfile) else {
            return Ok(Self { output: stdout, copier: None });
        };
        let source = file.try_clone()?;
        let (end_offsets, receiver) = mpsc::channel();
        let thread =
            std::thread::Builder::new().spawn(move || copy_lines(&source, &receiver, stdout))?;
        let copier = Copier { end_offsets, sent_offset: 0, thread };
        Ok(Self { output: Output::from_file(file)?, copier: Some(copier) })
    }

    /// Calls `write_line` on the underlying output. If the copier thread has failed, this returns
    /// [`ReaderClosed`], and [`finish_output`](Self::finish_output) returns the actual error.
    pub fn write_with(&mut self, write_line: impl FnOnce(&mut Output) -> Result<()>) -> Result<()> {
        write_line(&mut self.output)?;
        let end_offset = self.output.written_bytes();
        if let Some(copier) = &mut self.copier
            && copier.sent_offset < end_offset
        {
            copier.sent_offset = end_offset;
            copier.end_offsets.send(end_offset).map_err(|_| ReaderClosed)?;
        }
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.output.end_offset() == 0
    }

    /// Blocks until every line has been written to stdout.
    pub fn finish_output(mut self) -> Result<()> {
        let flush_result = self.write_with(Output::flush);
        if let Some(Copier { end_offsets, thread, .. }) = self.copier {
            drop(end_offsets);
            thread.join().map_err(|_| anyhow!("the output thread panicked"))??;
        }
        flush_result
    }
}

fn copy_lines(source: &File, end_offsets: &Receiver<u64>, mut stdout: Output) -> Result<()> {
    let mut offset = 0;
    for end_offset in end_offsets {
        stdout.write_line_with(|buffer| {
            // Omit the last newline, which `write_line_with` appends.
            let start = buffer.len();
            buffer.resize(start + (end_offset - offset - 1) as usize, 0);
            Ok(source.read_exact_at(&mut buffer[start..], offset)?)
        })?;
        stdout.flush()?;
        offset = end_offset;
    }
    Ok(())
}
