//! One reactor's replication connections to the reactors of other nodes. The quorum thread opens or
//! accepts each connection, authenticates the peer, and transfers the connection to the reactor.
//!
//! A frame consists of a 4-byte length, a [`PeerPacket`] and optional record batches. The batches are sent as in a
//! Fetch response: zero-copy over plaintext, and read and encrypted in chunks over TLS.

use std::io;
use std::time::Duration;

use bytes::{Buf, Bytes};
use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use slab::Slab;
use uringlog_cluster::TxnMessage;
use uringlog_cluster::replicas::{PeerConnectionId, ReplicationFrame};
use uringlog_io::{FileSlice, Io, Op, OpOutput, SendQueue};
use uringlog_storage::raw::{LeaderEpoch, PartitionId};
use uringlog_wire::{FrameBuffer, Stream};

use super::{CompletionSource, QuorumEvent, QuorumHandle};

const PING_INTERVAL: Duration = Duration::from_millis(500);
/// The number of `PING_INTERVAL`s without received bytes after which a peer connection is closed.
const IDLE_INTERVALS_MAX: u32 = 8;
const RECEIVE_BYTES_MAX: usize = 512 << 10;

/// A message on a replication connection. It is encoded with postcard, so the order of variants and
/// fields must not change.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum PeerPacket {
    Replicas(ReplicationFrame),
    TxnMessage(PartitionId, LeaderEpoch, TxnMessage),
    Ping,
}

#[derive(Default)]
struct PeerConnectionState {
    /// The remote endpoint. `None` after a disconnect, while operations in flight may still refer
    /// to the connection's key.
    peer: Option<PeerConnectionId>,
    stream: Option<Box<Stream>>,
    /// The next operation of a multi-step TLS send.
    next_send_op: Option<Op>,
    frame_buffer: FrameBuffer,
    send_queue: SendQueue,
    /// Whether a receive or an outbound connection attempt is in flight.
    is_receiving: bool,
    is_sending: bool,
    /// Whether a send was submitted in the current `PING_INTERVAL`.
    has_sent_packet: bool,
    idle_interval_count: u32,
}

#[derive(Default)]
pub(crate) struct PeerConnections {
    connections: Slab<PeerConnectionState>,
    keys_by_peer: HashMap<PeerConnectionId, usize>,
    /// The keys of the connections that `submit_operations` must check for an operation to submit.
    scheduled_keys: Vec<usize>,
    /// The peers whose disconnects have not been reported to the replica manager.
    pub(crate) disconnected_peers: Vec<PeerConnectionId>,
    next_ping_time: Duration,
    encode_buffer: Vec<u8>,
}

impl PeerConnections {
    /// Queues `packet` and `batch_slice`, and opens a connection if an outbound `peer` has none.
    /// `packet` is dropped if an inbound `peer` has no connection, or if an unconnected `peer` is
    /// still in `disconnected_peers`.
    pub(crate) fn enqueue_packet(
        &mut self,
        peer: PeerConnectionId,
        packet: &PeerPacket,
        batch_slice: Option<FileSlice>,
    ) {
        let connection_key = match self.keys_by_peer.get(&peer) {
            Some(connection_key) => *connection_key,
            None if peer.is_outbound && !self.disconnected_peers.contains(&peer) => {
                self.add_connection(peer, None)
            }
            None => return,
        };
        self.encode_buffer.clear();
        postcard::to_extend(packet, &mut self.encode_buffer)
            .expect("postcard encoding of a PeerPacket into a Vec cannot fail");
        let connection = &mut self.connections[connection_key];
        if connection.send_queue.is_empty() {
            self.scheduled_keys.push(connection_key);
        }
        let frame_length =
            self.encode_buffer.len() + batch_slice.as_ref().map_or(0, |slice| slice.length);
        connection.send_queue.extend_from_slice(&(frame_length as u32).to_be_bytes());
        connection.send_queue.extend_from_slice(&self.encode_buffer);
        batch_slice.into_iter().for_each(|slice| connection.send_queue.push_file(slice));
    }

    /// Adds a connection to `peer`, replacing any previous connection, and returns its key. If
    /// `stream` is `None`, `submit_operations` requests an outbound connection.
    pub(crate) fn add_connection(
        &mut self,
        peer: PeerConnectionId,
        stream: Option<Box<Stream>>,
    ) -> usize {
        if let Some(&previous_key) = self.keys_by_peer.get(&peer) {
            self.disconnect(previous_key);
        }
        let connection_key = self.connections.insert(PeerConnectionState {
            peer: Some(peer),
            stream,
            ..PeerConnectionState::default()
        });
        self.keys_by_peer.insert(peer, connection_key);
        self.scheduled_keys.push(connection_key);
        connection_key
    }

    fn disconnect(&mut self, connection_key: usize) {
        let connection = &mut self.connections[connection_key];
        if let Some(peer) = connection.peer.take() {
            self.keys_by_peer.remove(&peer);
            self.disconnected_peers.push(peer);
        }
        connection.stream.take().iter().for_each(|stream| stream.socket().shutdown());
        self.scheduled_keys.push(connection_key);
    }

    pub(crate) fn handle_connect_result(
        &mut self,
        connection_key: usize,
        stream: Option<Box<Stream>>,
    ) {
        let connection = &mut self.connections[connection_key];
        connection.is_receiving = false;
        connection.stream = stream;
        if connection.stream.is_none() || connection.peer.is_none() {
            self.disconnect(connection_key)
        } else {
            self.scheduled_keys.push(connection_key)
        }
    }

    pub(crate) fn handle_peer_send_completion(
        &mut self,
        connection_key: usize,
        result: io::Result<OpOutput>,
    ) {
        let connection = &mut self.connections[connection_key];
        connection.is_sending = false;
        let Some(stream) = &mut connection.stream else { return self.disconnect(connection_key) };
        let Ok(next_op) = result.and_then(|output| stream.continue_send(output)) else {
            return self.disconnect(connection_key);
        };
        connection.next_send_op = next_op;
        self.scheduled_keys.push(connection_key);
    }

    pub(crate) fn handle_peer_receive_completion(
        &mut self,
        connection_key: usize,
        result: io::Result<OpOutput>,
    ) {
        let connection = &mut self.connections[connection_key];
        connection.is_receiving = false;
        connection.idle_interval_count = 0;
        let (Ok(OpOutput::Bytes(bytes)), Some(peer), Some(stream)) =
            (result, connection.peer, &mut connection.stream)
        else {
            return self.disconnect(connection_key);
        };
        if let Err(error) = stream.complete_receive(&mut connection.frame_buffer, bytes) {
            tracing::warn!(
                "TLS failed on the replication connection to node {}: {error}",
                peer.node
            );
            return self.disconnect(connection_key);
        }
        self.scheduled_keys.push(connection_key);
    }

    /// Returns the next complete packet received on connection `connection_key`, and the batches that follow it.
    pub(crate) fn take_next_packet(
        &mut self,
        connection_key: usize,
    ) -> Option<(PeerConnectionId, PeerPacket, Bytes)> {
        let connection = &mut self.connections[connection_key];
        let peer = connection.peer?;
        let mut frame = connection.frame_buffer.take_frame()?;
        let Ok((packet, remaining_bytes)) = postcard::take_from_bytes(&frame) else {
            tracing::warn!(
                "closing the replication connection to node {}: cannot decode a {}-byte frame; the node may run an incompatible release",
                peer.node,
                frame.len()
            );
            self.disconnect(connection_key);
            return None;
        };
        frame.advance(frame.len() - remaining_bytes.len());
        Some((peer, packet, frame.freeze()))
    }

    pub(crate) fn next_deadline(&self) -> Option<Duration> {
        // Returns an expired deadline, so that `disconnected_peers` is reported without waiting for
        // an I/O event.
        if !self.disconnected_peers.is_empty() {
            return Some(Duration::ZERO);
        }
        (!self.keys_by_peer.is_empty()).then_some(self.next_ping_time)
    }

    /// Pings the connections that sent nothing in the last `PING_INTERVAL`, and closes the
    /// connections that exceed `IDLE_INTERVALS_MAX`.
    pub(crate) fn send_pings(&mut self, now: Duration) {
        if self.keys_by_peer.is_empty() || now < self.next_ping_time {
            return;
        }
        self.next_ping_time = now + PING_INTERVAL;
        for (peer, connection_key) in Vec::from_iter(
            self.keys_by_peer.iter().map(|(peer, connection_key)| (*peer, *connection_key)),
        ) {
            let connection = &mut self.connections[connection_key];
            connection.idle_interval_count += 1;
            if connection.idle_interval_count > IDLE_INTERVALS_MAX {
                self.disconnect(connection_key);
            } else if !std::mem::take(&mut connection.has_sent_packet)
                && connection.send_queue.is_empty()
            {
                self.enqueue_packet(peer, &PeerPacket::Ping, None);
            }
        }
    }

    /// Submits the connection attempts, sends and receives of `scheduled_keys`. The packets that
    /// one event loop iteration queued for a connection share one send.
    pub(crate) fn submit_operations(&mut self, io: &mut Io, quorum: &QuorumHandle, core: usize) {
        while let Some(connection_key) = self.scheduled_keys.pop() {
            let Some(connection) = self.connections.get_mut(connection_key) else { continue };
            match (connection.peer, &mut connection.stream) {
                (None, _) if !connection.is_receiving && !connection.is_sending => {
                    drop(self.connections.remove(connection_key))
                }
                (Some(peer), None) if !std::mem::replace(&mut connection.is_receiving, true) => {
                    quorum.send(QuorumEvent::ConnectToPeer {
                        core,
                        key: connection_key as u32,
                        peer,
                    })
                }
                (Some(_), Some(stream)) => {
                    let has_output = connection.next_send_op.is_some()
                        || !connection.send_queue.is_empty()
                        || stream.has_pending_tls_output();
                    if !connection.is_sending && has_output {
                        let send_op = match connection.next_send_op.take() {
                            Some(op) => Ok(op),
                            None => stream.prepare_send(std::mem::take(&mut connection.send_queue)),
                        };
                        let Ok(op) = send_op else {
                            self.disconnect(connection_key);
                            continue;
                        };
                        connection.is_sending = true;
                        connection.has_sent_packet = true;
                        io.submit(
                            CompletionSource::PeerSend.encode_token(connection_key as u32),
                            op,
                        );
                    }
                    if !std::mem::replace(&mut connection.is_receiving, true) {
                        io.submit(
                            CompletionSource::PeerReceive.encode_token(connection_key as u32),
                            stream.prepare_receive(&mut connection.frame_buffer, RECEIVE_BYTES_MAX),
                        );
                    }
                }
                _ => {}
            }
        }
    }
}
