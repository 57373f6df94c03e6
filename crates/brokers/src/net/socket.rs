//! A TCP or TLS connection with heartbeats, whose reads and writes are cancel safe.

use std::fmt::Display;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use bytes::BytesMut;
use futures_util::FutureExt;
use lina_core::{Error, ErrorKind, Result};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::time::{Instant, MissedTickBehavior, interval_at, timeout, timeout_at};
use tokio_rustls::rustls::pki_types::InvalidDnsNameError;
use tokio_util::task::AbortOnDropHandle;

use super::url::BrokerUrl;
use crate::common::{DecodeError, MAX_INCOMING_BYTES, MAX_RECEIVE_BYTES};

/// The capacity that is reserved when the read buffer grows.
const READ_RESERVE_BYTES: usize = 128 << 10;
/// The read buffer grows when its spare capacity is less than this.
const MIN_SPARE_READ_BYTES: usize = READ_RESERVE_BYTES / 8;
/// The number of unfinished writes at which a further sender must wait.
const MAX_QUEUED_WRITES: usize = 3;
/// Some brokers enforce their own idle timeout, regardless of the interval that a client requests.
const MAX_HEARTBEAT_INTERVAL: Duration = Duration::from_secs(5);
/// How long a dropped socket stays open to send its close frame.
const CLOSE_TIMEOUT: Duration = Duration::from_millis(100);

/// The read half of a connection.
pub type ReadHalf = Box<dyn AsyncRead + Send + Sync + Unpin>;
/// The write half of a connection.
pub type WriteHalf = Box<dyn AsyncWrite + Send + Sync + Unpin>;

/// The properties of a wire protocol that a [`Socket`] needs.
pub(crate) struct Protocol {
    /// The name to use in error messages.
    pub(crate) name: &'static str,
    /// The encoded heartbeat frame.
    pub(crate) heartbeat_frame: &'static [u8],
}

struct QueuedWrite {
    frames: Vec<u8>,
    /// Released when `frames` has been written.
    _permit: Option<OwnedSemaphorePermit>,
}

/// Queues frames for a socket's writer task.
///
/// Cancelling a sender never leaves a frame partially written. Write errors are not returned here:
/// the next read of the socket fails with the cause.
#[derive(Clone)]
pub(crate) struct WriteQueue {
    sender: mpsc::UnboundedSender<QueuedWrite>,
    permits: Arc<Semaphore>,
}

impl WriteQueue {
    /// Waits until the queue has capacity, then queues `frames`.
    pub(crate) async fn enqueue(&self, frames: Vec<u8>) {
        let permit = self.permits.clone().acquire_owned().await.ok();
        let _ = self.sender.send(QueuedWrite { frames, _permit: permit });
    }

    /// Queues `frames` without waiting for capacity. Use this only for small frames whose number is
    /// bounded by the incoming frames, such as acks.
    pub(crate) fn enqueue_unbounded(&self, frames: impl Into<Vec<u8>>) {
        let _ = self.sender.send(QueuedWrite { frames: frames.into(), _permit: None });
    }
}

/// The state that a socket shares with its writer task.
#[derive(Default)]
struct HeartbeatState {
    is_enabled: AtomicBool,
    sent_count: AtomicU64,
}

/// A connection to a broker. Its owner reads, and a background task writes frames and heartbeats.
pub(crate) struct Socket {
    pub(crate) write_queue: WriteQueue,
    /// The bytes that have been read but not yet decoded.
    pub(crate) read_buffer: BytesMut,
    /// Whether the server has sent a valid handshake response in the expected protocol.
    pub(crate) is_handshake_complete: bool,
    /// The frame to send when the socket is dropped. If it is empty, nothing is sent.
    pub(crate) close_frame: Vec<u8>,
    url: Arc<BrokerUrl>,
    protocol: &'static Protocol,
    read_half: ReadHalf,
    last_read_at: Instant,
    heartbeat_state: Arc<HeartbeatState>,
    writer_task: Option<AbortOnDropHandle<()>>,
}

/// Opens a TCP connection to the host and port of `url`.
pub async fn connect_tcp(url: &BrokerUrl) -> Result<TcpStream> {
    let stream = TcpStream::connect((url.host.as_str(), url.port))
        .await
        .map_err(|error| convert_io_error(url, error))?;
    stream.set_nodelay(true).map_err(|error| convert_io_error(url, error))?;
    Ok(stream)
}

/// Performs the TLS handshake if `url` has a TLS scheme, and splits `stream` into its two halves.
pub async fn secure_and_split(stream: TcpStream, url: &BrokerUrl) -> Result<(ReadHalf, WriteHalf)> {
    let Some(tls) = &url.tls else {
        let (read_half, write_half) = stream.into_split();
        return Ok((Box::new(read_half), Box::new(write_half)));
    };

    let server_name = tls.server_name.as_ref().unwrap_or(&url.host).clone();
    let server_name = server_name.try_into().map_err(|error: InvalidDnsNameError| {
        Error::new(ErrorKind::Refused, &error).with_source(error)
    })?;
    let connector = tls.build_connector()?;
    let tls_stream = connector
        .connect(server_name, stream)
        .await
        .map_err(|error| convert_io_error(url, error))?;

    let (read_half, write_half) = tokio::io::split(tls_stream);
    Ok((Box::new(read_half), Box::new(write_half)))
}

impl Socket {
    /// Connects to `url`.
    pub(crate) async fn connect(url: &Arc<BrokerUrl>, protocol: &'static Protocol) -> Result<Self> {
        // Report an unreadable certificate file even if the broker is unreachable.
        if let Some(tls) = &url.tls {
            tls.validate_certificate_files()?;
        }
        Self::from_stream(connect_tcp(url).await?, url, protocol).await
    }

    /// Creates a socket from a connected `stream`, and starts TLS if `url` has a TLS scheme.
    pub(crate) async fn from_stream(
        stream: TcpStream,
        url: &Arc<BrokerUrl>,
        protocol: &'static Protocol,
    ) -> Result<Self> {
        let (read_half, write_half) = secure_and_split(stream, url).await?;

        let (sender, receiver) = mpsc::unbounded_channel();
        let heartbeat_interval = MAX_HEARTBEAT_INTERVAL.min(url.heartbeat_interval / 2);
        let heartbeat_state = Arc::<HeartbeatState>::default();
        let writer_task = tokio::spawn(run_writer(
            write_half,
            receiver,
            protocol.heartbeat_frame,
            heartbeat_interval,
            heartbeat_state.clone(),
        ));

        Ok(Self {
            write_queue: WriteQueue {
                sender,
                permits: Arc::new(Semaphore::new(MAX_QUEUED_WRITES)),
            },
            read_buffer: BytesMut::new(),
            is_handshake_complete: false,
            close_frame: Vec::new(),
            url: url.clone(),
            protocol,
            read_half,
            last_read_at: Instant::now(),
            heartbeat_state,
            writer_task: Some(AbortOnDropHandle::new(writer_task)),
        })
    }

    /// Waits for more bytes, and appends them to the read buffer. This method is cancel safe.
    pub(crate) async fn fill_buffer(&mut self) -> Result<()> {
        if self.read_buffer.capacity() - self.read_buffer.len() < MIN_SPARE_READ_BYTES {
            self.read_buffer.reserve(READ_RESERVE_BYTES);
        }

        let idle_timeout = self.url.heartbeat_interval * 3 / 2 + Duration::from_secs(1);
        let read = self.read_half.read_buf(&mut self.read_buffer);
        match timeout_at(self.last_read_at + idle_timeout, read).await {
            Ok(Ok(0)) => Err(self.create_disconnect_error("the connection was closed")),
            Ok(Ok(_)) => {
                self.last_read_at = Instant::now();
                Ok(())
            }
            Ok(Err(error)) if error.kind() == io::ErrorKind::InvalidData => {
                Err(convert_io_error(&self.url, error))
            }
            Ok(Err(error)) => Err(self.create_disconnect_error(&error).with_source(error)),
            Err(_) => {
                Err(self.create_disconnect_error(format_args!("no heartbeat for {idle_timeout:?}")))
            }
        }
    }

    fn create_disconnect_error(&self, cause: impl Display) -> Error {
        if self.is_handshake_complete {
            return self.create_error(ErrorKind::Unreachable, cause);
        }
        let protocol_name = self.protocol.name;
        self.create_error(
            ErrorKind::Unreachable,
            format_args!("{cause} before the {protocol_name} handshake completed"),
        )
    }

    /// Reads the available bytes without waiting, unless the read buffer is full. This lets a
    /// subscription detect a lost connection while it has no capacity for deliveries.
    pub(crate) fn check_connection(&mut self) -> Result<()> {
        if self.read_buffer.len() >= MAX_RECEIVE_BYTES {
            return Ok(());
        }
        self.fill_buffer().now_or_never().unwrap_or(Ok(()))
    }

    /// Starts sending heartbeats. Call this after authentication, because a slow broker treats a
    /// heartbeat during authentication as a malformed frame.
    pub(crate) fn start_heartbeats(&self) {
        self.heartbeat_state.is_enabled.store(true, SeqCst);
    }

    /// Returns the number of heartbeats sent, including one that is still being written.
    pub(crate) fn sent_heartbeat_count(&self) -> u64 {
        self.heartbeat_state.sent_count.load(SeqCst)
    }

    /// Creates an error whose message starts with the broker's address.
    pub(crate) fn create_error(&self, kind: ErrorKind, cause: impl Display) -> Error {
        self.url.create_error(kind, cause)
    }

    /// Creates the error for a frame that cannot be decoded. Before the handshake completes, such a
    /// frame means that the server uses another protocol.
    pub(crate) fn convert_decode_error(&self, decode_error: DecodeError) -> Error {
        if !self.is_handshake_complete {
            return create_protocol_mismatch_error(&self.url, self.protocol.name);
        }
        match decode_error {
            DecodeError::Malformed => {
                self.create_error(ErrorKind::Unreachable, "the server sent a malformed frame")
            }
            DecodeError::Oversized => {
                let limit_mib = MAX_INCOMING_BYTES >> 20;
                self.create_error(
                    ErrorKind::Refused,
                    format_args!(
                        "the server sent an oversized frame; the limit is {limit_mib} MiB"
                    ),
                )
            }
        }
    }
}

impl Drop for Socket {
    /// Sends the close frame, and keeps the writer task alive until the server closes the
    /// connection or `CLOSE_TIMEOUT` expires.
    fn drop(&mut self) {
        let Some(writer_task) = self.writer_task.take() else { return };
        if self.close_frame.is_empty() {
            return;
        }
        let Ok(runtime) = tokio::runtime::Handle::try_current() else { return };

        self.write_queue.enqueue_unbounded(std::mem::take(&mut self.close_frame));
        let mut read_half = std::mem::replace(&mut self.read_half, Box::new(tokio::io::empty()));
        runtime.spawn(async move {
            let _writer_task = writer_task;
            timeout(CLOSE_TIMEOUT, tokio::io::copy(&mut read_half, &mut tokio::io::sink())).await
        });
    }
}

/// Creates the error for a server that does not respond in the protocol `protocol_name`.
pub fn create_protocol_mismatch_error(url: &BrokerUrl, protocol_name: &str) -> Error {
    url.create_error(
        ErrorKind::Refused,
        format_args!(
            "the server does not use {protocol_name} on this port; check the port, the scheme and TLS"
        ),
    )
}

/// Converts an I/O error of the connection to `url`. Only a TLS failure has the kind `Refused`.
pub(crate) fn convert_io_error(url: &BrokerUrl, error: io::Error) -> Error {
    let converted_error = match error.kind() {
        // rustls uses this kind when either peer rejects a certificate.
        io::ErrorKind::InvalidData => {
            url.create_error(ErrorKind::Refused, format_args!("TLS failed: {error}"))
        }
        io::ErrorKind::ConnectionRefused => url.create_error(
            ErrorKind::Unreachable,
            format_args!("{error}; check the host and port, and that a server is listening"),
        ),
        _ => url.create_error(ErrorKind::Unreachable, &error),
    };
    converted_error.with_source(error)
}

/// Writes queued frames and heartbeats, until a write fails or every sender is dropped.
async fn run_writer(
    mut write_half: WriteHalf,
    mut receiver: mpsc::UnboundedReceiver<QueuedWrite>,
    heartbeat_frame: &[u8],
    heartbeat_interval: Duration,
    heartbeat_state: Arc<HeartbeatState>,
) {
    let mut heartbeat_timer = interval_at(Instant::now() + heartbeat_interval, heartbeat_interval);
    heartbeat_timer.set_missed_tick_behavior(MissedTickBehavior::Delay);

    loop {
        let write_result = tokio::select! {
            queued_write = receiver.recv() => match queued_write {
                Some(queued_write) => write_half.write_all(&queued_write.frames).await,
                None => return,
            },
            _ = heartbeat_timer.tick() => {
                if !heartbeat_state.is_enabled.load(SeqCst) {
                    continue;
                }
                heartbeat_state.sent_count.fetch_add(1, SeqCst);
                write_half.write_all(heartbeat_frame).await
            }
        };
        if write_result.is_err() || write_half.flush().await.is_err() {
            return;
        }
    }
}
