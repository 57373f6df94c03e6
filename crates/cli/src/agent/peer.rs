//! Identifies the user at the other end of a loopback TCP connection, with Linux's `sock_diag`.

use std::io;

use tokio::net::TcpStream;

/// Returns true if the peer runs as root or as this process's user. Both can already read the data
/// directory.
pub fn is_trusted(stream: &TcpStream) -> bool {
    get_peer_uid(stream).is_ok_and(|uid| uid == 0 || uid == rustix::process::geteuid().as_raw())
}

#[cfg(target_os = "linux")]
fn get_peer_uid(stream: &TcpStream) -> io::Result<u32> {
    use std::net::IpAddr;

    use bytes::{Buf, BufMut};
    use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

    const REQUEST_BYTES: u32 = 72;
    const SOCK_DIAG_BY_FAMILY: u16 = 20;
    const NLM_F_REQUEST: u16 = 1;
    const IPPROTO_TCP: u8 = 6;
    const TCP_LISTEN: u8 = 10;

    // The source and destination addresses of the peer's socket.
    let endpoints = [stream.peer_addr()?, stream.local_addr()?];
    let family = if endpoints[0].is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };

    // An `nlmsghdr`, then an `inet_diag_req_v2` for one socket in any state and with any cookie.
    let mut request = Vec::new();
    request.put_u32_ne(REQUEST_BYTES);
    request.put_u16_ne(SOCK_DIAG_BY_FAMILY);
    request.put_u16_ne(NLM_F_REQUEST);
    request.put_bytes(0, 8);
    request.put_slice(&[family.as_raw() as u8, IPPROTO_TCP, 0, 0]);
    request.put_u32_ne(u32::MAX);
    for endpoint in endpoints {
        request.put_u16(endpoint.port());
    }
    for endpoint in endpoints {
        match endpoint.ip() {
            IpAddr::V4(address) => request.put_u128(u128::from(address.to_bits()) << 96),
            IpAddr::V6(address) => request.put_u128(address.to_bits()),
        }
    }
    request.put_u32_ne(0);
    request.put_u64_ne(u64::MAX);

    let netlink_socket = net::socket_with(
        AddressFamily::NETLINK,
        SocketType::DGRAM,
        SocketFlags::CLOEXEC,
        Some(net::netlink::SOCK_DIAG),
    )?;
    net::send(&netlink_socket, &request, SendFlags::empty())?;
    let mut response = [0; 512];
    net::recv(&netlink_socket, &mut response, RecvFlags::DONTWAIT)?;

    // An `nlmsghdr`, then an `inet_diag_msg`.
    let message_type = (&response[4..]).get_u16_ne();
    let tcp_state = response[17];
    let uid = (&response[80..]).get_u32_ne();
    let inode = (&response[84..]).get_u32_ne();
    // A socket that its process has closed is reported with inode 0 and root's uid.
    if message_type != SOCK_DIAG_BY_FAMILY || tcp_state == TCP_LISTEN || inode == 0 {
        return Err(io::ErrorKind::NotFound.into());
    }
    Ok(uid)
}

#[cfg(not(target_os = "linux"))]
fn get_peer_uid(_: &TcpStream) -> io::Result<u32> {
    Err(io::ErrorKind::Unsupported.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn peer_uid_is_available_until_peer_closes_socket() {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let client = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let (server_stream, _) = listener.accept().await.unwrap();
        assert_eq!(get_peer_uid(&server_stream).unwrap(), rustix::process::geteuid().as_raw());
        drop(client);
        assert!(!is_trusted(&server_stream));
    }
}
