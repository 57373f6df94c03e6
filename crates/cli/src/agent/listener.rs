//! Accepts and serves TCP or Unix socket connections, with a connection limit and timeouts.

use std::fs::Permissions;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};
use tokio::sync::Semaphore;
use tokio_rustls::TlsAcceptor;
use tokio_util::either::Either;
use tokio_util::sync::CancellationToken;

use super::admission::{Admission, ConnectionLimits};
use super::authorization::AuthorizedRouter;
use super::{Settings, tls};

/// This is also the size limit for the headers of a request.
const READ_BUFFER_BYTES: usize = 128 << 10;
/// How long to discard a client's remaining input before closing its connection.
const LINGER_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq)]
pub enum SocketKind {
    Tcp,
    Unix,
}

enum Socket {
    Tcp(TcpListener),
    Unix(UnixListener, PathBuf),
}

pub struct Listener {
    socket: Socket,
    tls_acceptor: Option<TlsAcceptor>,
    max_connections: usize,
    client_timeout: Duration,
}

impl Listener {
    pub async fn bind(settings: &Settings) -> Result<Self> {
        let tls_acceptor = settings.tls.as_ref().map(tls::create_acceptor).transpose()?;
        let address = &settings.listen_address;
        let socket = match address.strip_prefix("unix:") {
            Some(path) => bind_unix_socket(Path::new(path)).await,
            None => bind_tcp_socket(settings).await,
        };
        Ok(Self {
            socket: socket.with_context(|| format!("cannot listen on {address}"))?,
            tls_acceptor,
            max_connections: settings.max_connections,
            client_timeout: settings.client_timeout,
        })
    }

    pub fn socket_kind(&self) -> SocketKind {
        match self.socket {
            Socket::Tcp(_) => SocketKind::Tcp,
            Socket::Unix(..) => SocketKind::Unix,
        }
    }

    pub fn format_address(&self) -> String {
        let scheme = if self.tls_acceptor.is_some() { "https" } else { "http" };
        match &self.socket {
            Socket::Tcp(listener) => listener
                .local_addr()
                .map_or(scheme.into(), |address| format!("{scheme}://{address}")),
            Socket::Unix(_, path) => format!("unix:{}", path.display()),
        }
    }

    /// Accepts connections until `stop` is cancelled, and then waits for the requests in progress.
    pub async fn serve_connections(mut self, router: AuthorizedRouter, stop: CancellationToken) {
        let limits = Arc::new(ConnectionLimits::new(self.max_connections));
        let connection_permits = Arc::new(Semaphore::new(limits.max_open_count));
        loop {
            let accept_next = async {
                let permit = connection_permits.clone().acquire_owned().await;
                let stream = self.socket.accept_connection().await;
                (permit, stream)
            };
            let Some((permit, stream)) = stop.run_until_cancelled(accept_next).await else { break };

            let tls_acceptor = self.tls_acceptor.clone();
            let timeout = self.client_timeout;
            let router = router.clone();
            let stop = stop.clone();
            let admission = Arc::new(Admission::new(limits.clone()));
            tokio::spawn(async move {
                let _permit = permit;
                let router = match &stream {
                    Either::Left(tcp_stream) => router.with_tcp_peer(tcp_stream),
                    Either::Right(_) => router,
                };
                let Some(tls_acceptor) = tls_acceptor else {
                    return serve_connection(stream, timeout, router, admission, stop).await;
                };
                let handshake = tokio::time::timeout(timeout, tls_acceptor.accept(stream));
                if let Ok(Ok(stream)) = handshake.await {
                    Box::pin(serve_connection(stream, timeout, router, admission, stop)).await;
                }
            });
        }

        drop(self.socket);
        // Each connection holds a permit, so this waits until all connections are closed.
        let _ = connection_permits.acquire_many(limits.max_open_count as u32).await;
    }
}

impl Socket {
    /// Uses axum's `Listener` trait, which retries after errors such as `EMFILE`.
    async fn accept_connection(&mut self) -> Either<TcpStream, UnixStream> {
        match self {
            Self::Tcp(listener) => {
                let (stream, _) = axum::serve::Listener::accept(listener).await;
                let _ = stream.set_nodelay(true);
                Either::Left(stream)
            }
            Self::Unix(listener, _) => {
                let (stream, _) = axum::serve::Listener::accept(listener).await;
                Either::Right(stream)
            }
        }
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        if let Self::Unix(_, path) = self {
            let _ = std::fs::remove_file(path);
        }
    }
}

/// Serves HTTP/1 on `stream`. `timeout` applies to each write, and to reading a request's headers.
async fn serve_connection(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    timeout: Duration,
    router: AuthorizedRouter,
    admission: Arc<Admission>,
    stop: CancellationToken,
) {
    let mut stream = tokio_io_timeout::TimeoutWriter::new(stream);
    stream.set_timeout(Some(timeout));
    let mut stream = Box::pin(stream);

    let mut http = hyper::server::conn::http1::Builder::new();
    http.timer(TokioTimer::new())
        .header_read_timeout(timeout)
        .max_buf_size(READ_BUFFER_BYTES)
        .writev(false);
    let mut connection = http.serve_connection(
        TokioIo::new(&mut stream),
        hyper::service::service_fn(move |request| router.handle_request(request, &admission)),
    );

    let result = stop.run_until_cancelled(&mut connection).await;
    match result {
        None => {
            std::pin::Pin::new(&mut connection).graceful_shutdown();
            let _ = connection.await;
        }
        Some(Ok(())) => {
            drop(connection);
            // Closing with unread input sends a TCP reset, and a client that is still sending would
            // not receive the error response.
            let mut sink = tokio::io::sink();
            let _ =
                tokio::time::timeout(LINGER_TIMEOUT, tokio::io::copy(&mut stream, &mut sink)).await;
        }
        Some(Err(_)) => {}
    }
}

async fn bind_tcp_socket(settings: &Settings) -> Result<Socket> {
    let addresses: Vec<_> = tokio::net::lookup_host(&settings.listen_address)
        .await
        .context("expected HOST:PORT or unix:PATH")?
        .collect();
    ensure!(
        settings.token.is_some() || addresses.iter().all(|address| address.ip().is_loopback()),
        "a non-loopback address requires a token: set LINA_AGENT_TOKEN"
    );
    Ok(Socket::Tcp(TcpListener::bind(&addresses[..]).await?))
}

async fn bind_unix_socket(path: &Path) -> Result<Socket> {
    let is_socket = path.symlink_metadata().is_ok_and(|metadata| metadata.file_type().is_socket());
    let is_refused = |error: std::io::Error| error.kind() == std::io::ErrorKind::ConnectionRefused;
    // Remove the stale socket file of an agent that was killed.
    if is_socket && UnixStream::connect(path).await.is_err_and(is_refused) {
        std::fs::remove_file(path)?;
    }

    let socket = Socket::Unix(UnixListener::bind(path)?, path.into());
    std::fs::set_permissions(path, Permissions::from_mode(0o660))?;
    Ok(socket)
}
