//! The byte stream between two nodes, with or without TLS, and the keys that protect it.

use std::io;
use std::net::IpAddr;
use std::num::NonZeroU32;

use aws_lc_rs::{hmac, pbkdf2};
use rustls::pki_types::ServerName;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};
use uringlog_io::Socket;
use uringlog_wire::Stream;
use uringlog_wire::security::{PeerTls, describe_tls_error, parse_subject};

/// The PBKDF2 iteration count, which slows offline guessing of the cluster secret from an intercepted handshake.
const PBKDF2_ITERATIONS: NonZeroU32 = NonZeroU32::new(600_000).unwrap();
const PBKDF2_SALT: &[u8] = b"uringlog cluster secret";
/// The label of RFC 9266's `tls-exporter` channel binding.
const CHANNEL_BINDING_LABEL: &[u8] = b"EXPORTER-Channel-Binding";

/// A value that only the two ends of one TLS session share.
pub(super) type ChannelBinding = [u8; 32];

/// The encryption mode of an inter-node connection. The variants are ordered from weakest to strongest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum Encryption {
    Plaintext,
    /// TLS that is authenticated by the cluster secret alone.
    SecretTls,
    CertificateTls,
}

pub(crate) type PeerStream = Box<dyn Transport>;

pub(crate) trait Transport: AsyncRead + AsyncWrite + Unpin + Send + Sync {
    /// Converts this Tokio connection to a `Stream` that a reactor can use.
    fn into_reactor_stream(self: Box<Self>) -> io::Result<Box<Stream>>;
}

impl Transport for TcpStream {
    fn into_reactor_stream(self: Box<Self>) -> io::Result<Box<Stream>> {
        Ok(Stream::new(Socket::from_stream(self.into_std()?), None).into())
    }
}

impl Transport for TlsStream<TcpStream> {
    /// Any plaintext that the session has already decrypted is delivered with the reactor's first receive.
    fn into_reactor_stream(self: Box<Self>) -> io::Result<Box<Stream>> {
        let (stream, session) = match *self {
            Self::Client(tls) => {
                let (stream, session) = tls.into_inner();
                (stream, session.into())
            }
            Self::Server(tls) => {
                let (stream, session) = tls.into_inner();
                (stream, session.into())
            }
        };
        Ok(Stream::new(Socket::from_stream(stream.into_std()?), Some(session)).into())
    }
}

/// A connection whose TLS handshake, if it has one, is complete.
pub(super) struct PeerChannel {
    pub(super) stream: PeerStream,
    pub(super) channel_binding: Option<ChannelBinding>,
    /// The subject of the peer's verified TLS certificate.
    pub(super) peer_subject: Option<String>,
}

impl PeerChannel {
    pub(super) fn from_plaintext(stream: TcpStream) -> Self {
        Self { stream: Box::new(stream), channel_binding: None, peer_subject: None }
    }

    fn from_tls(stream: TlsStream<TcpStream>) -> io::Result<Self> {
        let binding_buffer = ChannelBinding::default();
        let channel_binding = match &stream {
            TlsStream::Client(tls) => {
                tls.get_ref().1.export_keying_material(binding_buffer, CHANNEL_BINDING_LABEL, None)
            }
            TlsStream::Server(tls) => {
                tls.get_ref().1.export_keying_material(binding_buffer, CHANNEL_BINDING_LABEL, None)
            }
        };
        let channel_binding = Some(channel_binding.map_err(io::Error::other)?);
        let (_, session) = stream.get_ref();
        let peer_subject = session
            .peer_certificates()
            .and_then(|certificate_chain| parse_subject(certificate_chain.first()?));
        Ok(Self { stream: Box::new(stream), channel_binding, peer_subject })
    }
}

/// Adds a troubleshooting hint to `error` if it wraps a rustls error.
fn add_tls_error_hint(error: io::Error) -> io::Error {
    match error.get_ref().and_then(|source_error| source_error.downcast_ref::<rustls::Error>()) {
        Some(tls_error) => {
            io::Error::new(error.kind(), format!("TLS failed: {}", describe_tls_error(tls_error)))
        }
        None => error,
    }
}

/// This node's keys, and its encryption and authorization policy for inter-node connections.
pub struct PeerSecurity {
    /// The HMAC key for handshake proofs, derived from the cluster secret. Without a secret, the key is all zeros.
    pub(super) proof_key: hmac::Key,
    tls: PeerTls,
    has_certificates: bool,
    encrypts_loopback: bool,
    /// The principals that are authorized as nodes. `Some` only if certificates are configured
    /// without a cluster secret.
    node_principals: Option<Vec<String>>,
}

impl PeerSecurity {
    /// Derives the handshake key from `secret`, which is empty if the cluster has none.
    ///
    /// Without `certificates`, TLS uses an ephemeral key. With `certificates` and no `secret`, a peer
    /// must have this node's principal or one of `super_users`. `encrypts_loopback` requires TLS on
    /// loopback connections too.
    pub fn new(
        secret: &str,
        certificates: Option<PeerTls>,
        super_users: &[String],
        encrypts_loopback: bool,
    ) -> Result<Self, String> {
        let has_certificates = certificates.is_some();
        let tls = match certificates {
            Some(tls) => tls,
            None => PeerTls::with_ephemeral_key()
                .map_err(|error| format!("cannot generate a key for TLS between nodes: {error}"))?,
        };
        // Clients often have certificates from the same authority, and must not authenticate as nodes.
        let node_principals = (has_certificates && secret.is_empty()).then(|| {
            let local_principal = tls.subject.iter().map(|subject| format!("User:{subject}"));
            local_principal.chain(super_users.iter().cloned()).collect()
        });
        let mut key_bytes = [0; 32];
        if !secret.is_empty() {
            let algorithm = pbkdf2::PBKDF2_HMAC_SHA256;
            let secret = secret.as_bytes();
            pbkdf2::derive(algorithm, PBKDF2_ITERATIONS, PBKDF2_SALT, secret, &mut key_bytes);
        }
        Ok(Self {
            proof_key: hmac::Key::new(hmac::HMAC_SHA256, &key_bytes),
            tls,
            has_certificates,
            encrypts_loopback,
            node_principals,
        })
    }

    /// Returns the weakest encryption that this node accepts on a connection with `peer_ip`.
    pub(super) fn get_required_encryption(&self, peer_ip: IpAddr) -> Encryption {
        if self.has_certificates {
            Encryption::CertificateTls
        } else if self.encrypts_loopback || !peer_ip.to_canonical().is_loopback() {
            Encryption::SecretTls
        } else {
            Encryption::Plaintext
        }
    }

    /// Runs the client's side of the TLS handshake. A certificate must be valid for `host`.
    pub(super) async fn connect_tls(
        &self,
        stream: TcpStream,
        host: &str,
    ) -> io::Result<PeerChannel> {
        let server_name = match self.has_certificates {
            true => ServerName::try_from(host.to_owned()).map_err(io::Error::other)?,
            false => stream.peer_addr()?.ip().into(),
        };
        let tls =
            TlsConnector::from(self.tls.client_config.clone()).connect(server_name, stream).await;
        PeerChannel::from_tls(tls.map_err(add_tls_error_hint)?.into())
    }

    /// Runs the server's side of the TLS handshake.
    pub(super) async fn accept_tls(&self, stream: TcpStream) -> io::Result<PeerChannel> {
        let tls = TlsAcceptor::from(self.tls.server_config.clone()).accept(stream).await;
        PeerChannel::from_tls(tls.map_err(add_tls_error_hint)?.into())
    }

    /// Checks that the principal of the peer's certificate is in `node_principals`. Always succeeds if
    /// `node_principals` is `None`.
    pub(super) fn authorize_peer(&self, channel: &PeerChannel) -> Result<(), String> {
        let Some(node_principals) = &self.node_principals else { return Ok(()) };
        let subject = channel.peer_subject.as_ref().ok_or("a node's certificate has no subject")?;
        let principal = format!("User:{subject}");
        node_principals.contains(&principal).then_some(()).ok_or_else(|| {
            format!(
                "{principal} is not authorized as a node; add it to super.users, or give every node cluster.secret.file"
            )
        })
    }
}
