//! Writes to stdout and stderr, without panicking if either is closed.

use std::fs::File;
use std::io::{ErrorKind, Seek, SeekFrom, Write};
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, ensure};
use lina::Message;

use crate::stdout_reader::{self, OutputKind};

/// `PIPE_BUF`. A pipe write of up to this size is atomic, so SIGKILL cannot leave a partial line.
const MAX_ATOMIC_WRITE_BYTES: usize = 4096;

/// Prints a line to stderr with the prefix `lina: `, and ignores write errors.
macro_rules! print_status {
    ($($format_arguments:tt)+) => {{
        use std::io::Write;
        let _ = writeln!(std::io::stderr(), "lina: {}", format_args!($($format_arguments)+));
    }};
}
pub(crate) use print_status;

static STDOUT_WAS_CLOSED: AtomicBool = AtomicBool::new(false);

/// A static constructor that sets `STDOUT_WAS_CLOSED`. It must run before the Rust runtime
/// replaces a closed stdout with /dev/null, where printed messages would be acknowledged and lost.
#[allow(unsafe_code)]
#[used]
#[cfg_attr(target_os = "macos", unsafe(link_section = "__DATA,__mod_init_func"))]
#[cfg_attr(not(target_os = "macos"), unsafe(link_section = ".init_array"))]
static DETECT_CLOSED_STDOUT: extern "C" fn() = {
    extern "C" fn detect_closed_stdout() {
        let is_closed = rustix::io::fcntl_getfd(rustix::stdio::stdout()).is_err();
        STDOUT_WAS_CLOSED.store(is_closed, Ordering::Relaxed);
    }
    detect_closed_stdout
};

/// How a message is printed.
#[derive(Clone, Copy, PartialEq)]
pub enum MessageFormat {
    /// Only the body, unchanged.
    Body,
    /// A JSON object with the body and the metadata.
    Jsonl,
}

impl MessageFormat {
    pub fn from_jsonl_flag(is_jsonl: bool) -> Self {
        if is_jsonl { Self::Jsonl } else { Self::Body }
    }
}

/// The error of a write to a pipe or socket that its reader has closed, as `head` does. If a
/// subcommand returns this error, the process prints nothing and exits with 0.
#[derive(Debug)]
pub struct ReaderClosed;

impl std::fmt::Display for ReaderClosed {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("cannot write to stdout: its reader has closed it")
    }
}

impl std::error::Error for ReaderClosed {}

/// A buffered writer for stdout that writes only complete lines.
pub struct Output {
    file: File,
    kind: OutputKind,
    buffer: Vec<u8>,
    written_bytes: u64,
    consumed_bytes: u64,
    is_reader_closed: bool,
    ignores_closed_reader: bool,
    has_warned_of_boundaries: bool,
}

impl Output {
    pub fn open_stdout() -> Result<Self> {
        ensure!(!STDOUT_WAS_CLOSED.load(Ordering::Relaxed), "stdout is closed");
        let file: File = std::io::stdout()
            .as_fd()
            .try_clone_to_owned()
            .context("cannot duplicate stdout")?
            .into();
        Self::from_file(file)
    }

    pub fn from_file(file: File) -> Result<Self> {
        let kind = OutputKind::from(file.metadata().context("cannot stat stdout")?.file_type());
        Ok(Self {
            file,
            kind,
            buffer: Vec::new(),
            written_bytes: 0,
            consumed_bytes: 0,
            is_reader_closed: false,
            ignores_closed_reader: false,
            has_warned_of_boundaries: false,
        })
    }

    /// Discards output instead of failing with [`ReaderClosed`], for a subcommand that must run to
    /// completion to determine its exit code.
    pub fn ignore_closed_reader(mut self) -> Self {
        self.ignores_closed_reader = true;
        self
    }

    /// The end offset of the last line, including lines that are still buffered.
    pub fn end_offset(&self) -> u64 {
        self.written_bytes + self.buffer.len() as u64
    }

    pub fn written_bytes(&self) -> u64 {
        self.written_bytes
    }

    /// The number of bytes that the reader had read at the last [`poll_reader`](Self::poll_reader).
    /// For a file or a terminal, every written byte counts as read.
    pub fn consumed_bytes(&self) -> u64 {
        self.consumed_bytes
    }

    /// Returns true for a pipe or socket, whose unread bytes are lost if the reader closes it.
    pub fn has_reader(&self) -> bool {
        matches!(self.kind, OutputKind::Pipe | OutputKind::Socket)
    }

    pub fn is_reader_closed(&self) -> bool {
        self.is_reader_closed
    }

    /// Updates `consumed_bytes` and `is_reader_closed`.
    pub fn poll_reader(&mut self) -> Result<()> {
        // A failed write can clear the socket error that marks its unread bytes as discarded.
        if self.kind == OutputKind::Socket && self.is_reader_closed {
            return Ok(());
        }

        // Check for a closed reader before counting, so that the count is final if it has closed.
        self.is_reader_closed |= self.has_reader() && stdout_reader::is_closed(&self.file);
        let unread_bytes = stdout_reader::count_unread_bytes(&self.file, self.kind)
            .context("cannot count the unread bytes of stdout")?;
        if let Some(unread_bytes) = unread_bytes {
            let consumed_bytes = self.written_bytes.saturating_sub(unread_bytes);
            self.consumed_bytes = self.consumed_bytes.max(consumed_bytes);
        }
        Ok(())
    }

    /// Buffers the bytes that `append_line` appends to its argument, followed by a newline.
    pub fn write_line_with(
        &mut self,
        append_line: impl FnOnce(&mut Vec<u8>) -> Result<()>,
    ) -> Result<()> {
        let line_start = self.buffer.len();
        append_line(&mut self.buffer)?;
        self.buffer.push(b'\n');
        if self.buffer.len() > MAX_ATOMIC_WRITE_BYTES {
            self.flush_prefix(line_start)?;
        }
        Ok(())
    }

    pub fn write_line(&mut self, line: impl std::fmt::Display) -> Result<()> {
        self.write_line_with(|buffer| Ok(write!(buffer, "{line}")?))
    }

    pub fn write_message(&mut self, message: &Message, format: MessageFormat) -> Result<()> {
        if format == MessageFormat::Body
            && !self.has_warned_of_boundaries
            && !self.is_single_line(message.body())
        {
            self.has_warned_of_boundaries = true;
            print_status!(
                "a body is empty or contains a line break or byte order mark, so it cannot be read back as one line; --jsonl keeps message boundaries"
            );
        }
        self.write_line_with(|buffer| match format {
            MessageFormat::Body => Ok(buffer.write_all(message.body())?),
            MessageFormat::Jsonl => crate::jsonl::write_message(buffer, message, None),
        })
    }

    /// Returns true if `send` would parse `body`, printed as the next line, as the same message.
    fn is_single_line(&self, body: &[u8]) -> bool {
        let byte_order_marks = [crate::lines::UTF8_BOM, b"\xFF\xFE", b"\xFE\xFF"];
        let sets_encoding =
            self.end_offset() == 0 && byte_order_marks.iter().any(|mark| body.starts_with(mark));
        let has_line_break = body.ends_with(b"\r") || memchr::memchr(b'\n', body).is_some();
        !(body.is_empty() || has_line_break || sets_encoding)
    }

    pub fn flush(&mut self) -> Result<()> {
        self.flush_prefix(self.buffer.len())
    }

    /// Calls `fdatasync` if stdout is a regular file. Otherwise durability is up to the reader.
    pub fn sync_file(&self) -> Result<()> {
        if self.kind == OutputKind::RegularFile {
            self.file.sync_data().context("cannot sync stdout")?;
        }
        Ok(())
    }

    /// Removes the last `byte_count` bytes after a failed write, such as on a full disk. Otherwise
    /// a later run would append to the partial line.
    fn truncate_partial_write(&mut self, byte_count: u64) -> std::io::Result<()> {
        let end_offset = self.file.stream_position()?;
        if byte_count > 0 && self.file.metadata()?.len() == end_offset {
            self.file.set_len(end_offset - byte_count)?;
            self.file.seek(SeekFrom::End(0))?;
        }
        Ok(())
    }

    /// Writes the first `len` bytes of the buffer, and removes them from it.
    fn flush_prefix(&mut self, len: usize) -> Result<()> {
        let mut flushed_len = 0;
        while flushed_len < len {
            let error = match self.file.write(&self.buffer[flushed_len..len]) {
                Ok(0) => ErrorKind::WriteZero.into(),
                Ok(written_len) => {
                    flushed_len += written_len;
                    self.written_bytes += written_len as u64;
                    continue;
                }
                Err(error) => error,
            };
            match error.kind() {
                ErrorKind::Interrupted => {}
                ErrorKind::WouldBlock => stdout_reader::wait_until_writable(&self.file),
                ErrorKind::BrokenPipe | ErrorKind::ConnectionReset => {
                    self.is_reader_closed = true;
                    if self.ignores_closed_reader {
                        break;
                    }
                    return Err(ReaderClosed.into());
                }
                _ => {
                    if self.kind == OutputKind::RegularFile {
                        self.written_bytes -= flushed_len as u64;
                        let _ = self.truncate_partial_write(flushed_len as u64);
                    }
                    return Err(error).context("cannot write to stdout");
                }
            }
        }
        self.buffer.drain(..len);
        Ok(())
    }
}
