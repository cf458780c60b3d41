//! A blocking connection to one broker, for requests that are not on a data path.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use bytes::Bytes;
use kafka_protocol::messages::{ApiKey, ApiVersionsRequest};
use kafka_protocol::protocol::{Request, VersionRange};
use rustls::ClientConnection;

use crate::security::{ClientSecurity, describe_tls_error};
use crate::{Address, ProtocolError, decode_response, encode_request};

/// The maximum response length. A larger length prefix indicates that the peer is not a Kafka broker.
const RESPONSE_BYTES_MAX: usize = 256 << 20;

/// The reason that a request got no valid response. Each variant holds the broker's address.
#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    /// A connect, read or write on the broker connection failed.
    #[error("no response from the broker at {}: {}{}", .0, .1, get_error_hint(.1))]
    Io(Address, io::Error),
    /// The broker's response is malformed.
    #[error("{0} is not a Kafka listener, or requires TLS (security.protocol): {1}")]
    Protocol(Address, ProtocolError),
    /// The TLS handshake or SASL authentication failed. A retry would fail too.
    #[error("cannot authenticate with {0}: {1}")]
    Authentication(Address, String),
    /// The broker and the client have no common version of an API. The second field is the API key.
    #[error("the broker at {0} supports no compatible version of API {1}")]
    UnsupportedApi(Address, i16),
}

fn get_error_hint(error: &io::Error) -> &'static str {
    use io::ErrorKind::*;
    match error.kind() {
        ConnectionRefused => {
            "; nothing listens on that port, so check the address and that the broker is running"
        }
        TimedOut | HostUnreachable | NetworkUnreachable => {
            "; a firewall may be blocking the port, or the broker may be stalled"
        }
        UnexpectedEof | ConnectionReset => {
            "; the broker may have stopped, or security.protocol may not match its listener"
        }
        _ => "",
    }
}

/// A blocking connection to one broker.
#[derive(Debug)]
pub struct Client {
    address: Address,
    stream: TcpStream,
    tls_session: Option<Box<ClientConnection>>,
    client_id: String,
    correlation_id: i32,
    api_versions: Vec<(i16, VersionRange)>,
}

impl Client {
    /// Connects in plaintext, and fetches the broker's API versions.
    ///
    /// `timeout` applies to the connect, and to each later read and write.
    pub fn connect(
        address: &Address,
        client_id: &str,
        timeout: Duration,
    ) -> Result<Self, ClientError> {
        Self::connect_with_security(&ClientSecurity::default(), address, client_id, timeout)
    }

    /// Like [`Self::connect`], but with the TLS and SASL settings in `security`.
    pub fn connect_with_security(
        security: &ClientSecurity,
        address: &Address,
        client_id: &str,
        timeout: Duration,
    ) -> Result<Self, ClientError> {
        let build_io_error = |error| ClientError::Io(address.clone(), error);
        let stream = open_stream(address, timeout).map_err(build_io_error)?;
        let tls_session =
            security.create_tls_session(&address.host).map_err(build_io_error)?.map(Box::new);
        let address = address.clone();
        let client_id = client_id.into();
        let mut client = Self {
            address,
            stream,
            tls_session,
            client_id,
            correlation_id: 0,
            api_versions: Vec::new(),
        };
        let mut login_step = security.start_login();
        while let Some((mut login, frame)) = login_step {
            client.write_frame(&frame)?;
            let next_frame = login
                .handle_response(client.read_frame()?)
                .map_err(|reason| ClientError::Authentication(client.address.clone(), reason))?;
            login_step = next_frame.map(|frame| (login, frame));
        }
        for api_version in client.call_with_version(&ApiVersionsRequest::default(), 0)?.api_keys {
            let version_range =
                VersionRange { min: api_version.min_version, max: api_version.max_version };
            client.api_versions.push((api_version.api_key, version_range));
        }
        Ok(client)
    }

    /// Returns the broker `Address` that was passed to `connect` or `connect_with_security`.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// Returns the resolved socket address of the broker.
    pub fn get_peer_address(&self) -> Result<std::net::SocketAddr, ClientError> {
        self.stream.peer_addr().map_err(|error| self.convert_io_error(error))
    }

    /// Returns the highest version of `api` that the broker supports within `client_versions`.
    pub fn negotiate_version(
        &self,
        api: ApiKey,
        client_versions: VersionRange,
    ) -> Result<i16, ClientError> {
        self.negotiate_version_by_key(api as i16, client_versions)
    }

    fn negotiate_version_by_key(
        &self,
        api_key: i16,
        client_versions: VersionRange,
    ) -> Result<i16, ClientError> {
        let broker_versions = self.api_versions.iter().find(|(key, _)| *key == api_key);
        let common_versions = broker_versions.map(|(_, range)| range.intersect(&client_versions));
        let common_versions = common_versions.filter(|range| !range.is_empty());
        common_versions
            .map(|range| range.max)
            .ok_or_else(|| ClientError::UnsupportedApi(self.address.clone(), api_key))
    }

    /// Sends `request` at the highest API version that both the client and the broker support, and
    /// waits for the response.
    pub fn call<R: Request>(&mut self, request: &R) -> Result<R::Response, ClientError> {
        self.call_with_version(request, self.negotiate_version_by_key(R::KEY, R::VERSIONS)?)
    }

    /// Like [`Self::call`], but at no version above `max_version`.
    pub fn call_with_max_version<R: Request>(
        &mut self,
        request: &R,
        max_version: i16,
    ) -> Result<R::Response, ClientError> {
        self.call_with_version(
            request,
            self.negotiate_version_by_key(
                R::KEY,
                VersionRange { max: max_version, ..R::VERSIONS },
            )?,
        )
    }

    /// Runs `operation` with the read timeout increased by `extra_timeout`.
    pub fn with_extended_timeout<T>(
        &mut self,
        extra_timeout: Duration,
        operation: impl FnOnce(&mut Self) -> Result<T, ClientError>,
    ) -> Result<T, ClientError> {
        let original_timeout =
            self.stream.read_timeout().map_err(|error| self.convert_io_error(error))?;
        self.stream
            .set_read_timeout(
                original_timeout
                    .map(|original_timeout| original_timeout.saturating_add(extra_timeout)),
            )
            .map_err(|error| self.convert_io_error(error))?;
        let result = operation(self);
        self.stream
            .set_read_timeout(original_timeout)
            .map_err(|error| self.convert_io_error(error))
            .and(result)
    }

    /// Sends `request` at `version`, and waits for the response.
    pub fn call_with_version<R: Request>(
        &mut self,
        request: &R,
        version: i16,
    ) -> Result<R::Response, ClientError> {
        let correlation_id = self.send_request(request, version)?;
        self.receive_response::<R>(version, correlation_id)
    }

    /// Sends `request` without waiting for the response, and returns its correlation id.
    pub fn send_request<R: Request>(
        &mut self,
        request: &R,
        version: i16,
    ) -> Result<i32, ClientError> {
        self.correlation_id = self.correlation_id.wrapping_add(1);
        let frame = encode_request(request, version, self.correlation_id, &self.client_id);
        let frame = frame.map_err(|error| self.convert_protocol_error(error))?;
        self.write_frame(&frame)?;
        Ok(self.correlation_id)
    }

    /// Reads the next response, which must have `correlation_id`.
    pub fn receive_response<R: Request>(
        &mut self,
        version: i16,
        correlation_id: i32,
    ) -> Result<R::Response, ClientError> {
        match decode_response(self.read_frame()?, version) {
            Ok((response_id, response)) if response_id == correlation_id => Ok(response),
            Ok((response_id, _)) => Err(self.convert_protocol_error(ProtocolError::new(format!(
                "the response has correlation id {response_id}, expected {correlation_id}"
            )))),
            Err(error) => Err(self.convert_protocol_error(error)),
        }
    }

    fn write_frame(&mut self, frame: &[u8]) -> Result<(), ClientError> {
        let result = match &mut self.tls_session {
            Some(tls_session) => {
                let mut stream = rustls::Stream::new(&mut **tls_session, &mut self.stream);
                stream.write_all(frame).and_then(|()| stream.flush())
            }
            None => self.stream.write_all(frame),
        };
        result.map_err(|error| self.convert_io_error(error))
    }

    fn read_exact(&mut self, bytes: &mut [u8]) -> Result<(), ClientError> {
        let result = match &mut self.tls_session {
            Some(tls_session) => {
                rustls::Stream::new(&mut **tls_session, &mut self.stream).read_exact(bytes)
            }
            None => self.stream.read_exact(bytes),
        };
        result.map_err(|error| self.convert_io_error(error))
    }

    fn read_frame(&mut self) -> Result<Bytes, ClientError> {
        let mut length_prefix = [0; 4];
        self.read_exact(&mut length_prefix)?;
        let frame_length = u32::from_be_bytes(length_prefix) as usize;
        if frame_length > RESPONSE_BYTES_MAX {
            return Err(self.convert_protocol_error(ProtocolError::new(format!(
                "the response length {frame_length} exceeds {RESPONSE_BYTES_MAX} bytes"
            ))));
        }
        let mut frame = vec![0; frame_length];
        self.read_exact(&mut frame).map(|()| frame.into())
    }

    fn convert_io_error(&self, error: io::Error) -> ClientError {
        if let Some(source) =
            error.get_ref().and_then(|source_error| source_error.downcast_ref::<rustls::Error>())
        {
            return ClientError::Authentication(
                self.address.clone(),
                format!("TLS failed: {}", describe_tls_error(source)),
            );
        }
        let error = match error.kind() {
            io::ErrorKind::WouldBlock => io::ErrorKind::TimedOut.into(),
            kind @ io::ErrorKind::UnexpectedEof => {
                io::Error::new(kind, "the broker closed the connection")
            }
            _ => error,
        };
        ClientError::Io(self.address.clone(), error)
    }

    fn convert_protocol_error(&self, error: ProtocolError) -> ClientError {
        ClientError::Protocol(self.address.clone(), error)
    }
}

impl AsFd for Client {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}

fn open_stream(address: &Address, timeout: Duration) -> io::Result<TcpStream> {
    let mut stream = Err(io::ErrorKind::NotFound.into());
    for socket_address in address.resolve_socket_addresses()? {
        stream =
            stream.or_else(|_: io::Error| TcpStream::connect_timeout(&socket_address, timeout));
    }
    let stream = stream?;
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(timeout))?;
    stream.set_write_timeout(Some(timeout))?;
    Ok(stream)
}
