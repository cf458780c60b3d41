//! Parses, formats and resolves `HOST:PORT` addresses.

use std::fmt;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::str::FromStr;

/// A host name or IP address, and a port.
#[derive(
    Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize,
)]
pub struct Address {
    /// The host, without brackets. An empty host means every interface, over IPv4 and IPv6.
    pub host: String,
    /// The TCP port. When binding, 0 selects an ephemeral port.
    pub port: u16,
}

impl Address {
    /// Returns whether `port` is nonzero, and `host` is neither empty nor an unspecified IP address
    /// such as `0.0.0.0`.
    pub fn is_connectable(&self) -> bool {
        self.port != 0
            && !self.host.is_empty()
            && !self.host.parse().is_ok_and(|ip: std::net::IpAddr| ip.is_unspecified())
    }

    /// Returns the socket addresses, IPv4 first. This may block on a DNS lookup.
    pub fn resolve_socket_addresses(&self) -> io::Result<Vec<SocketAddr>> {
        if self.host.is_empty() {
            let ipv4_address = SocketAddr::from((Ipv4Addr::UNSPECIFIED, self.port));
            return Ok(vec![ipv4_address, (Ipv6Addr::UNSPECIFIED, self.port).into()]);
        }
        let mut addresses: Vec<_> = (&*self.host, self.port).to_socket_addrs()?.collect();
        addresses.sort_by_key(SocketAddr::is_ipv6);
        if addresses.is_empty() { Err(io::ErrorKind::NotFound.into()) } else { Ok(addresses) }
    }
}

impl From<SocketAddr> for Address {
    fn from(address: SocketAddr) -> Self {
        Self { host: address.ip().to_canonical().to_string(), port: address.port() }
    }
}

impl FromStr for Address {
    type Err = String;

    /// Parses `HOST:PORT` or `[IPV6]:PORT`. As in Kafka, an empty host means every interface.
    fn from_str(address_text: &str) -> Result<Self, String> {
        let build_error = || "expected HOST:PORT, such as 127.0.0.1:9092 or [::1]:9092".to_string();
        let (host, port) = address_text.trim().rsplit_once(':').ok_or_else(build_error)?;
        let ipv6_host = host.strip_prefix('[').and_then(|host| host.strip_suffix(']'));
        let is_valid_char = |c: char| {
            c.is_alphanumeric() || "._-%".contains(c) || (c == ':' && ipv6_host.is_some())
        };
        let host = ipv6_host.unwrap_or(host);
        if ipv6_host == Some("") || host.len() > 255 || !host.chars().all(is_valid_char) {
            return Err(build_error());
        }
        Ok(Self { host: host.into(), port: port.parse().map_err(|_| build_error())? })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.host.contains(':') {
            true => write!(formatter, "[{}]:{}", self.host, self.port),
            false => write!(formatter, "{}:{}", self.host, self.port),
        }
    }
}
