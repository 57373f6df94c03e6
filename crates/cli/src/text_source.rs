//! Reads line-based input, and converts it to UTF-8 if it starts with a UTF-16 byte order mark.

use std::fs::File;
use std::io::{self, Cursor, Read};

use encoding_rs_io::DecodeReaderBytesBuilder;
use rustix::buffer::spare_capacity;
use rustix::io::Errno;

const READ_CHUNK_BYTES: usize = 1 << 20;
const DECODE_CHUNK_BYTES: usize = 256 << 10;

pub struct TextSource {
    file: File,
    is_at_start: bool,
    decoder: Option<Box<dyn Read>>,
}

impl TextSource {
    pub fn new(file: File) -> Self {
        // A larger pipe buffer avoids most context switches between the writer and this process.
        #[cfg(target_os = "linux")]
        let _ = rustix::pipe::fcntl_setpipe_size(&file, READ_CHUNK_BYTES);
        Self { file, is_at_start: true, decoder: None }
    }

    /// Appends the available bytes to `buffer` and returns their count, which is 0 at end of file.
    pub fn read_chunk(&mut self, buffer: &mut Vec<u8>) -> io::Result<usize> {
        let start = buffer.len();
        if let Some(decoder) = &mut self.decoder {
            buffer.resize(start + DECODE_CHUNK_BYTES, 0);
            let len = decoder.read(&mut buffer[start..])?;
            buffer.truncate(start + len);
            return Ok(len);
        }

        let len = self.read_file(buffer)?;
        // The decoder blocks until it has three bytes, which would delay a short first line from a
        // slow pipe. So it is used only if the first byte can start a UTF-16 byte order mark.
        if std::mem::take(&mut self.is_at_start) && matches!(buffer[start..], [0xFE | 0xFF, ..]) {
            let input = Cursor::new(buffer.split_off(start)).chain(self.file.try_clone()?);
            let decoder = DecodeReaderBytesBuilder::new()
                .strip_bom(true)
                .build_with_buffer(input, vec![0; DECODE_CHUNK_BYTES])?;
            self.decoder = Some(Box::new(decoder));
            return self.read_chunk(buffer);
        }
        Ok(len)
    }

    fn read_file(&self, buffer: &mut Vec<u8>) -> io::Result<usize> {
        buffer.reserve(READ_CHUNK_BYTES);
        loop {
            match rustix::io::read(&self.file, spare_capacity(buffer)) {
                Err(Errno::INTR) => {}
                Err(Errno::IO) if crate::job_control::wait_for_foreground(&self.file) => {}
                result => return Ok(result?),
            }
        }
    }
}
