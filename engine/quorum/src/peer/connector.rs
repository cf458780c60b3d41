//! Dialing and accepting connections between nodes. In the handshake, each end proves that it knows the cluster secret.
//!
//! 1. The acceptor sends `PROTOCOL_ID`, a challenge and its required `Encryption`.
//! 2. The dialer selects the stronger of the two required `Encryption` modes, and the TLS handshake
//!    follows if that mode uses TLS. Each end enforces its own required mode, so altering these
//!    messages cannot downgrade the connection.
//! 3. The dialer sends a `HelloMessage` with its own challenge, and an HMAC over both challenges and
//!    the TLS channel binding. A relay has a different binding on each side, so it cannot forward
//!    that HMAC.
//! 4. The acceptor sends the result, with an HMAC only if the dialer's HMAC was valid. So an
//!    unauthenticated peer receives no data derived from the secret, and cannot run an offline
//!    dictionary attack.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use aws_lc_rs::hmac;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::AsyncRead;
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::{Instant, timeout};
use uringlog_cluster::image::{MetadataImage, NodeId};
use uringlog_io::LogThrottle;
use uringlog_wire::{Address, format_cluster_id};
use uuid::Uuid;

use super::framing::{receive_message, send_message};
use super::resolver::Resolver;
use super::transport::{Encryption, PeerChannel, PeerSecurity, PeerStream};
use super::{RETRY_LOG_THROTTLE, format_node_ids};

/// The name and version of the inter-node protocol. The version increases whenever the encoding of a message changes.
const PROTOCOL_ID: &str = "uringlog nodes 2";
/// The lower bound of the handshake timeout, which otherwise equals `controller.quorum.fetch.timeout.ms`.
const HANDSHAKE_TIMEOUT_MIN: Duration = Duration::from_secs(1);
const HANDSHAKE_TIMEOUT_MAX: Duration = Duration::from_secs(10);
const HANDSHAKE_BYTES_MAX: usize = 4096;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum ConnectionPurpose {
    Rpc,
    Replication { from_core: u16, to_core: u16 },
}

#[derive(Serialize, Deserialize)]
struct HelloMessage {
    source_node: NodeId,
    target_node: NodeId,
    cluster_id: Option<Uuid>,
    voters: BTreeSet<NodeId>,
    purpose: ConnectionPurpose,
    challenge: Uuid,
}

type HandshakeResult = Result<(), String>;

/// An authenticated inbound connection from another node.
pub(crate) struct AcceptedPeer {
    pub(crate) node: NodeId,
    pub(crate) purpose: ConnectionPurpose,
    pub(crate) stream: PeerStream,
}

pub(crate) struct PeerConnector {
    pub(crate) local_node: NodeId,
    voters: BTreeMap<NodeId, Address>,
    security: PeerSecurity,
    resolver: Resolver,
    handshake_timeout: Duration,
    dial_failure_throttles: Mutex<BTreeMap<NodeId, LogThrottle>>,
    creation_time: Instant,
    pub(crate) cluster_id: OnceLock<Uuid>,
    image: watch::Receiver<Arc<MetadataImage>>,
}

async fn receive_handshake<M: DeserializeOwned>(
    stream: &mut (impl AsyncRead + Unpin),
) -> io::Result<M> {
    receive_message(stream, HANDSHAKE_BYTES_MAX).await
}

fn build_rejection_error(reason: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::PermissionDenied, reason.into())
}

/// An HMAC key and the handshake transcript that it signs.
struct HandshakeProof<'a> {
    key: &'a hmac::Key,
    transcript: Vec<u8>,
}

impl HandshakeProof<'_> {
    fn compute_mac(&self) -> Vec<u8> {
        hmac::sign(self.key, &self.transcript).as_ref().into()
    }

    fn verify_mac(&self, received_mac: &[u8]) -> Result<(), aws_lc_rs::error::Unspecified> {
        hmac::verify(self.key, &self.transcript, received_mac)
    }
}

impl PeerConnector {
    /// Creates a connector. `image` provides the addresses of the nodes that are not in `voters`.
    pub(crate) fn new(
        local_node: NodeId,
        voters: BTreeMap<NodeId, Address>,
        fetch_timeout: Duration,
        security: PeerSecurity,
        cluster_id: Option<Uuid>,
        image: watch::Receiver<Arc<MetadataImage>>,
    ) -> Self {
        Self {
            local_node,
            voters,
            security,
            resolver: Resolver::new(Address::resolve_socket_addresses),
            handshake_timeout: fetch_timeout.clamp(HANDSHAKE_TIMEOUT_MIN, HANDSHAKE_TIMEOUT_MAX),
            dial_failure_throttles: Mutex::default(),
            creation_time: Instant::now(),
            cluster_id: cluster_id.map_or_else(OnceLock::new, OnceLock::from),
            image,
        }
    }

    fn build_proof(
        &self,
        channel: &PeerChannel,
        challenge: Uuid,
        hello: &HelloMessage,
        handshake_result: Option<&HandshakeResult>,
    ) -> HandshakeProof<'_> {
        let transcript = postcard::to_vec(&(
            PROTOCOL_ID,
            channel.channel_binding,
            challenge,
            hello,
            handshake_result,
        ))
        .expect("serializing a handshake cannot fail");
        HandshakeProof { key: &self.security.proof_key, transcript }
    }

    /// Connects to `target_node`. Fails with `PermissionDenied` if either end rejects the other.
    pub(crate) async fn dial_node(
        &self,
        target_node: NodeId,
        purpose: ConnectionPurpose,
    ) -> io::Result<PeerStream> {
        let get_registered_address = || {
            Some(self.image.borrow().brokers.get(&target_node)?.registration.peer_address.clone())
        };
        let address = self
            .voters
            .get(&target_node)
            .cloned()
            .or_else(get_registered_address)
            .ok_or(io::ErrorKind::NotFound)?;
        let dial_result = async {
            let socket_addresses = self.resolver.resolve_address(&address).await?;
            let handshake_future = async {
                let stream = TcpStream::connect(&socket_addresses[..]).await?;
                self.run_dialer_handshake(stream, &address.host, target_node, purpose).await
            };
            timeout(self.handshake_timeout, handshake_future).await.map_err(|_| {
                let error_message = format!(
                    "no handshake within {:?} (controller.quorum.fetch.timeout.ms)",
                    self.handshake_timeout
                );
                io::Error::new(io::ErrorKind::TimedOut, error_message)
            })?
        }
        .await;
        self.log_dial_result(target_node, &address, dial_result.as_ref().err());
        dial_result
    }

    fn log_dial_result(&self, node: NodeId, address: &Address, error: Option<&io::Error>) {
        let mut dial_failure_throttles =
            self.dial_failure_throttles.lock().expect("a panic ends the quorum thread");
        let throttle = dial_failure_throttles.entry(node).or_insert(RETRY_LOG_THROTTLE);
        if let Some(error) = error {
            let now = self.creation_time.elapsed();
            if throttle.try_acquire(now) {
                let failure_duration = throttle.get_time_since_first_event(now);
                tracing::warn!(
                    "connections to node {node} at {address} have failed for {failure_duration:.0?}: {error}"
                );
            }
        } else if throttle.reset() {
            tracing::info!("connected to node {node} at {address} again");
        }
    }

    async fn run_dialer_handshake(
        &self,
        mut stream: TcpStream,
        host: &str,
        target_node: NodeId,
        purpose: ConnectionPurpose,
    ) -> io::Result<PeerStream> {
        stream.set_nodelay(true)?;
        let (protocol, challenge): (String, Uuid) = receive_handshake(&mut stream).await?;
        if protocol != PROTOCOL_ID {
            return Err(build_rejection_error(format!(
                "node {target_node} uses the protocol {protocol:?}, and this node uses {PROTOCOL_ID:?}; run the same release on all nodes"
            )));
        }
        let acceptor_encryption: Encryption = receive_handshake(&mut stream).await?;
        let local_encryption = self.security.get_required_encryption(stream.peer_addr()?.ip());
        let encryption = local_encryption.max(acceptor_encryption);
        if encryption == Encryption::CertificateTls && local_encryption != acceptor_encryption {
            return Err(build_rejection_error(
                "only one of the two nodes has certificates for connections between nodes; give both the same protocols for controller.listener.names and the inter-broker listener",
            ));
        }
        send_message(&mut stream, &encryption).await?;
        let mut channel = match encryption {
            Encryption::Plaintext => PeerChannel::from_plaintext(stream),
            _ => self.security.connect_tls(stream, host).await?,
        };
        self.security.authorize_peer(&channel).map_err(build_rejection_error)?;
        let hello = HelloMessage {
            source_node: self.local_node,
            target_node,
            cluster_id: self.cluster_id.get().copied(),
            voters: self.voters.keys().copied().collect(),
            purpose,
            challenge: Uuid::new_v4(),
        };
        let local_proof = self.build_proof(&channel, challenge, &hello, None).compute_mac();
        send_message(&mut channel.stream, &(&hello, local_proof)).await?;
        let (handshake_result, peer_proof): (HandshakeResult, Vec<u8>) =
            receive_handshake(&mut channel.stream).await?;
        self.build_proof(&channel, challenge, &hello, Some(&handshake_result))
            .verify_mac(&peer_proof)
            .map_err(|_| build_rejection_error(
                "the two nodes have different secrets (cluster.secret.file), or a relay between them terminates TLS"))?;
        handshake_result.map(|()| channel.stream).map_err(build_rejection_error)
    }

    /// Runs the acceptor's side of the handshake.
    pub(crate) async fn accept_handshake(&self, mut stream: TcpStream) -> io::Result<AcceptedPeer> {
        let handshake = async {
            stream.set_nodelay(true)?;
            let challenge = Uuid::new_v4();
            let required_encryption =
                self.security.get_required_encryption(stream.peer_addr()?.ip());
            // Every release sends `(PROTOCOL_ID, challenge)` first, so that the dialer can report a
            // protocol version mismatch.
            send_message(&mut stream, &(PROTOCOL_ID, challenge)).await?;
            send_message(&mut stream, &required_encryption).await?;
            let mut channel = match receive_handshake::<Encryption>(&mut stream).await? {
                selected_encryption if selected_encryption < required_encryption => {
                    return Err(build_rejection_error(format!(
                        "the peer chose {selected_encryption:?}, and this node requires {required_encryption:?}"
                    )));
                }
                Encryption::Plaintext => PeerChannel::from_plaintext(stream),
                _ => self.security.accept_tls(stream).await?,
            };
            let (hello, peer_proof): (HelloMessage, Vec<u8>) =
                receive_handshake(&mut channel.stream).await?;
            let (handshake_result, local_proof) =
                match self.build_proof(&channel, challenge, &hello, None).verify_mac(&peer_proof) {
                    Ok(()) => {
                        let handshake_result = self
                            .security
                            .authorize_peer(&channel)
                            .and_then(|()| self.validate_hello(&hello));
                        let local_proof = self
                            .build_proof(&channel, challenge, &hello, Some(&handshake_result))
                            .compute_mac();
                        (handshake_result, local_proof)
                    }
                    Err(_) => (Err("the dialing node did not prove that it has the secret in cluster.secret.file".into()), Vec::new()),
                };
            send_message(&mut channel.stream, &(&handshake_result, local_proof)).await?;
            handshake_result.map_err(build_rejection_error)?;
            Ok(AcceptedPeer {
                node: hello.source_node,
                purpose: hello.purpose,
                stream: channel.stream,
            })
        };
        timeout(self.handshake_timeout, handshake).await?
    }

    fn validate_hello(
        &self,
        HelloMessage { source_node, target_node, cluster_id, voters, .. }: &HelloMessage,
    ) -> Result<(), String> {
        let local_node = self.local_node;
        match (*cluster_id, self.cluster_id.get().copied()) {
            _ if *target_node != local_node => Err(format!(
                "node {source_node} dialed node {target_node} but reached node {local_node}; check node {target_node}'s address in --voters"
            )),
            (Some(peer_cluster_id), Some(local_cluster_id))
                if peer_cluster_id != local_cluster_id =>
            {
                Err(format!(
                    "the data directory of node {source_node} belongs to cluster {}, and that of node {local_node} belongs to cluster {}",
                    format_cluster_id(peer_cluster_id),
                    format_cluster_id(local_cluster_id)
                ))
            }
            _ if !voters.iter().eq(self.voters.keys()) => Err(format!(
                "nodes {source_node} and {local_node} have different voters: [{}] and [{}]; give both the same --voters",
                format_node_ids(voters),
                format_node_ids(self.voters.keys())
            )),
            _ => Ok(()),
        }
    }
}
