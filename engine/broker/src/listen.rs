//! Binds the listening sockets for clients, metrics and other nodes.

use std::net::{Ipv6Addr, SocketAddr};
use std::time::Duration;
use std::{io, thread};

use uringlog_io::Socket;
use uringlog_wire::Address;

use crate::error::BrokerError;

/// The maximum number of retries of a bind that fails with `AddrInUse`. A killed process holds its
/// port until the kernel has destroyed its io_uring instances.
const LISTEN_RETRIES_MAX: u32 = 200;
const LISTEN_RETRY_INTERVAL: Duration = Duration::from_millis(10);

/// Binds a listening socket to `address`. Returns `non_loopback_error` if it is `Some` and
/// `address` is not a loopback address.
pub(crate) fn bind_address(
    address: &Address,
    non_loopback_error: Option<BrokerError>,
) -> Result<Socket, BrokerError> {
    let build_listen_error = |error| BrokerError::Listen(address.clone(), error);
    let socket_address = address.resolve_socket_addresses().map_err(build_listen_error)?[0];
    non_loopback_error
        .filter(|_| !socket_address.ip().to_canonical().is_loopback())
        .map_or(Ok(()), Err)?;
    if address.host.is_empty() {
        // One dual-stack socket serves IPv4 and IPv6. If IPv6 is unavailable, `socket_address` is
        // bound instead.
        match bind_socket_with_retries((Ipv6Addr::UNSPECIFIED, address.port).into()) {
            Err(error) if error.kind() != io::ErrorKind::AddrInUse => {}
            result => return result.map_err(build_listen_error),
        }
    }
    bind_socket_with_retries(socket_address).map_err(build_listen_error)
}

fn bind_socket_with_retries(address: SocketAddr) -> io::Result<Socket> {
    for _ in 0..LISTEN_RETRIES_MAX {
        match Socket::listen(address) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {
                thread::sleep(LISTEN_RETRY_INTERVAL)
            }
            result => return result,
        }
    }
    Socket::listen(address)
}
