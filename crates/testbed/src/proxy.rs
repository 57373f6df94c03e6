//! A TCP proxy that injects network faults.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

const BUFFER_BYTES: usize = 64 << 10;

/// A loopback TCP proxy that can close, stall, delay, throttle and blackhole connections.
pub struct Proxy {
    port: u16,
    state: Arc<ProxyState>,
}

#[derive(Default)]
struct ProxyState {
    connections: Mutex<Vec<Arc<Connection>>>,
    is_stalled: AtomicBool,
    is_dropped: AtomicBool,
    latency: Mutex<Option<Duration>>,
    bytes_to_server: AtomicU64,
    bandwidth_limit: Mutex<Option<BandwidthLimit>>,
    disconnect_trigger: Mutex<Option<DisconnectTrigger>>,
    triggered_disconnect_count: AtomicU64,
    close_delay: Mutex<Duration>,
}

/// Limits the total traffic from clients to the server.
struct BandwidthLimit {
    bytes_per_second: u64,
    /// When the bytes that have been admitted so far finish transmitting.
    busy_until: Instant,
}

/// Fires on every `interval`th client write that contains `pattern`.
struct DisconnectTrigger {
    pattern: &'static [u8],
    interval: u64,
    match_count: u64,
}

/// The two sockets of one proxied connection.
struct Connection {
    client: TcpStream,
    server: TcpStream,
    is_blackholed: AtomicBool,
    is_closed: AtomicBool,
}

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    ToServer,
    ToClient,
}

impl Proxy {
    /// Starts a proxy that forwards connections to the loopback port `server_port`.
    pub fn start(server_port: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let proxy = Self { port: listener.local_addr().unwrap().port(), state: Arc::default() };
        let state = proxy.state.clone();
        thread::spawn(move || accept_connections(&listener, server_port, &state));
        proxy
    }

    /// The port that the proxy listens on.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// The number of open connections.
    pub fn connection_count(&self) -> usize {
        let connections = self.state.connections.lock();
        connections.iter().filter(|connection| !connection.is_closed.load(SeqCst)).count()
    }

    /// Closes both sockets of every connection.
    pub fn disconnect_all(&self) {
        for connection in self.state.connections.lock().drain(..) {
            let _ = connection.client.shutdown(Shutdown::Both);
            let _ = connection.server.shutdown(Shutdown::Both);
        }
    }

    /// Pauses or resumes forwarding on all connections. No data is lost.
    pub fn set_stalled(&self, is_stalled: bool) {
        self.state.is_stalled.store(is_stalled, SeqCst);
    }

    /// Adds `latency` to each round trip of new connections, without limiting their bandwidth.
    pub fn set_latency(&self, latency: Duration) {
        *self.state.latency.lock() = Some(latency);
    }

    /// Limits the total traffic from all clients to the server to `bytes_per_second`.
    pub fn set_bandwidth_limit(&self, bytes_per_second: u64) {
        let limit = BandwidthLimit { bytes_per_second, busy_until: Instant::now() };
        *self.state.bandwidth_limit.lock() = Some(limit);
    }

    /// Discards all further traffic of the open connections, including their close, like a firewall
    /// that has lost its connection table. New connections are not affected.
    pub fn blackhole_connections(&self) {
        for connection in self.state.connections.lock().iter() {
            connection.is_blackholed.store(true, SeqCst);
        }
    }

    /// Closes the client socket of every connection. The server sockets stay open.
    pub fn disconnect_clients(&self) {
        for connection in self.state.connections.lock().iter() {
            connection.is_blackholed.store(true, SeqCst);
            let _ = connection.client.shutdown(Shutdown::Both);
        }
    }

    /// Closes the connection on every `interval`th client write that contains `pattern`.
    ///
    /// The proxy alternates between forwarding that write and discarding it, and forwards the first
    /// one. The client never receives the response.
    pub fn set_disconnect_trigger(&self, pattern: &'static str, interval: u64) {
        let trigger = DisconnectTrigger { pattern: pattern.as_bytes(), interval, match_count: 0 };
        *self.state.disconnect_trigger.lock() = Some(trigger);
    }

    /// Keeps the server socket open for `delay` after `set_disconnect_trigger` closes the client socket, because an
    /// HTTP server cancels a request when its connection closes.
    pub fn set_close_delay(&self, delay: Duration) {
        *self.state.close_delay.lock() = delay;
    }

    /// The number of connections that `set_disconnect_trigger` has closed.
    pub fn triggered_disconnect_count(&self) -> u64 {
        self.state.triggered_disconnect_count.load(SeqCst)
    }

    /// The number of bytes that have been forwarded to the server.
    pub fn bytes_to_server(&self) -> u64 {
        self.state.bytes_to_server.load(SeqCst)
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.state.is_dropped.store(true, SeqCst);
        self.set_stalled(false);
        self.disconnect_all();
        // Unblock the accept loop, so that it reads `is_dropped`.
        let _ = TcpStream::connect(("127.0.0.1", self.port));
    }
}

impl ProxyState {
    /// Sleeps until the bandwidth limit, if one is set, admits `byte_count` more bytes.
    fn wait_for_bandwidth(&self, byte_count: usize) {
        // Allows a burst that compensates for a late wake-up, but not for a longer idle period.
        const MAX_BURST: Duration = Duration::from_millis(5);

        let send_time = {
            let Some(limit) = &mut *self.bandwidth_limit.lock() else { return };
            let start_time = limit.busy_until.max(Instant::now() - MAX_BURST);
            let transmit_seconds = byte_count as f64 / limit.bytes_per_second as f64;
            limit.busy_until = start_time + Duration::from_secs_f64(transmit_seconds);
            limit.busy_until
        };
        thread::sleep(send_time - Instant::now());
    }

    /// Matches the client write `bytes` against the trigger. Returns true if the trigger fires.
    fn check_disconnect_trigger(&self, bytes: &[u8]) -> bool {
        let Some(trigger) = &mut *self.disconnect_trigger.lock() else { return false };
        if !bytes.windows(trigger.pattern.len()).any(|window| window == trigger.pattern) {
            return false;
        }
        trigger.match_count += 1;
        trigger.match_count.is_multiple_of(trigger.interval)
    }
}

/// Starts two forwarding threads for each accepted connection, until the proxy is dropped.
fn accept_connections(listener: &TcpListener, server_port: u16, state: &Arc<ProxyState>) {
    for client in listener.incoming().flatten() {
        if state.is_dropped.load(SeqCst) {
            return;
        }
        let Ok(server) = TcpStream::connect(("127.0.0.1", server_port)) else { continue };
        let _ = client.set_nodelay(true);
        let _ = server.set_nodelay(true);
        let connection = Arc::new(Connection {
            client,
            server,
            is_blackholed: AtomicBool::new(false),
            is_closed: AtomicBool::new(false),
        });
        state.connections.lock().push(connection.clone());

        let latency = *state.latency.lock();
        for direction in [Direction::ToServer, Direction::ToClient] {
            let state = state.clone();
            let connection = connection.clone();
            thread::spawn(move || match (direction, latency) {
                (Direction::ToClient, Some(latency)) => forward_delayed(&connection, latency),
                _ => forward_bytes(&state, &connection, direction),
            });
        }
    }
}

/// Copies one `direction` of `connection` until it closes, and applies the faults in `state`.
fn forward_bytes(state: &ProxyState, connection: &Connection, direction: Direction) {
    let (mut source, mut destination) = match direction {
        Direction::ToServer => (&connection.client, &connection.server),
        Direction::ToClient => (&connection.server, &connection.client),
    };

    let mut buffer = vec![0; BUFFER_BYTES];
    while let Ok(byte_count @ 1..) = source.read(&mut buffer) {
        let bytes = &buffer[..byte_count];
        while state.is_stalled.load(SeqCst) {
            thread::sleep(Duration::from_millis(5));
        }
        if connection.is_blackholed.load(SeqCst) {
            continue;
        }

        if direction == Direction::ToServer {
            if state.check_disconnect_trigger(bytes) {
                disconnect_during_request(state, connection, bytes);
                return;
            }
            state.wait_for_bandwidth(byte_count);
        }
        if destination.write_all(bytes).is_err() {
            break;
        }
        if direction == Direction::ToServer {
            state.bytes_to_server.fetch_add(byte_count as u64, SeqCst);
        }
    }

    connection.is_closed.store(true, SeqCst);
    if !connection.is_blackholed.load(SeqCst) {
        let _ = destination.shutdown(Shutdown::Both);
    }
}

/// Closes `connection`. Every second call, starting with the first, forwards `request` to the server.
fn disconnect_during_request(state: &ProxyState, connection: &Connection, request: &[u8]) {
    connection.is_blackholed.store(true, SeqCst);
    let _ = connection.client.shutdown(Shutdown::Both);

    let previous_count = state.triggered_disconnect_count.fetch_add(1, SeqCst);
    if previous_count.is_multiple_of(2) {
        let _ = (&connection.server).write_all(request);
    }

    let close_delay = *state.close_delay.lock();
    thread::sleep(close_delay);
    let _ = connection.server.shutdown(Shutdown::Write);
}

/// Copies from the server to the client, and delays each read by `latency`.
fn forward_delayed(connection: &Connection, latency: Duration) {
    let (sender, receiver) = mpsc::sync_channel::<(Instant, Vec<u8>)>(4096);
    thread::scope(|scope| {
        scope.spawn(move || {
            for (delivery_time, bytes) in receiver {
                thread::sleep(delivery_time - Instant::now());
                if (&connection.client).write_all(&bytes).is_err() {
                    break;
                }
            }
            let _ = connection.client.shutdown(Shutdown::Both);
        });

        let mut buffer = vec![0; BUFFER_BYTES];
        while let Ok(byte_count @ 1..) = (&connection.server).read(&mut buffer) {
            if sender.send((Instant::now() + latency, buffer[..byte_count].to_vec())).is_err() {
                break;
            }
        }
        // End the writer thread, which the scope joins.
        drop(sender);
    });
}
