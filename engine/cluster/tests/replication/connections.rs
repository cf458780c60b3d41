//! Simulated connections between nodes. A connection delivers frames in order, may delay them, and
//! drops its queued frames on disconnect. Its two endpoints detect a disconnect at different times.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use bytes::Bytes;
use uringlog_cluster::image::NodeId;
use uringlog_cluster::replicas::{PeerConnectionId, ReplicationFrame};

pub(crate) enum ConnectionEvent {
    /// A received frame: its id, the `Frame`, and its batches, which are `None` until read from
    /// disk.
    Frame(u64, ReplicationFrame, Option<Bytes>),
    Disconnect,
}

/// One node's endpoint of a simulated connection.
#[derive(Default)]
struct Endpoint {
    receive_queue: VecDeque<(Duration, ConnectionEvent)>,
    is_disconnected: bool,
}

/// All endpoints, keyed by the owning node and its connection id.
#[derive(Default)]
pub(crate) struct SimulatedConnections {
    endpoints: BTreeMap<(NodeId, PeerConnectionId), Endpoint>,
    pub(crate) sent_frame_count: u64,
}

fn get_remote_endpoint(node: NodeId, connection: PeerConnectionId) -> (NodeId, PeerConnectionId) {
    (
        connection.node,
        PeerConnectionId { node, remote_core_index: 0, is_outbound: !connection.is_outbound },
    )
}

impl SimulatedConnections {
    pub(crate) fn send_frame(
        &mut self,
        node: NodeId,
        connection: PeerConnectionId,
        arrival_time: Duration,
        frame: ReplicationFrame,
        batches: Option<Bytes>,
    ) {
        let source_key = (node, connection);
        let destination_key = get_remote_endpoint(node, connection);
        self.sent_frame_count += 1;
        if connection.is_outbound && !self.endpoints.contains_key(&source_key) {
            self.endpoints.insert(source_key, Endpoint::default());
            // If the peer has not yet detected the previous disconnect, queues the `Disconnect`
            // event for immediate delivery.
            let remote_endpoint = self.endpoints.entry(destination_key).or_default();
            remote_endpoint.receive_queue = std::mem::take(&mut remote_endpoint.is_disconnected)
                .then_some((Duration::ZERO, ConnectionEvent::Disconnect))
                .into_iter()
                .collect();
        }
        if self.endpoints.get(&source_key).is_some_and(|endpoint| {
            !endpoint.is_disconnected
                && !matches!(endpoint.receive_queue.front(), Some((_, ConnectionEvent::Disconnect)))
        }) && let Some(remote_endpoint) = self.endpoints.get_mut(&destination_key)
        {
            remote_endpoint.receive_queue.push_back((
                arrival_time,
                ConnectionEvent::Frame(self.sent_frame_count, frame, batches),
            ));
        }
    }

    pub(crate) fn set_frame_batches(&mut self, frame_id: u64, batch_bytes: Bytes) {
        for (_, event) in
            self.endpoints.values_mut().flat_map(|endpoint| endpoint.receive_queue.iter_mut().rev())
        {
            if let ConnectionEvent::Frame(queued_frame_id, _, batches) = event
                && *queued_frame_id == frame_id
            {
                return *batches = Some(batch_bytes);
            }
        }
    }

    /// Disconnects each connection whose two node ids match `predicate`, in either order.
    pub(crate) fn disconnect_nodes(
        &mut self,
        predicate: impl Fn(NodeId, NodeId) -> bool,
        mut get_detection_time: impl FnMut() -> Duration,
    ) {
        for ((node, connection), endpoint) in &mut self.endpoints {
            if (predicate(*node, connection.node) || predicate(connection.node, *node))
                && !std::mem::replace(&mut endpoint.is_disconnected, true)
            {
                endpoint.receive_queue =
                    [(get_detection_time(), ConnectionEvent::Disconnect)].into();
            }
        }
    }

    /// Removes the endpoints of the crashed `node`. The caller must call `disconnect_nodes` first.
    pub(crate) fn remove_node(&mut self, node: NodeId) {
        self.endpoints.retain(|(owner, _), _| *owner != node);
    }

    pub(crate) fn receive_event(
        &mut self,
        node: NodeId,
        now: Duration,
        can_reach: impl Fn(NodeId) -> bool,
    ) -> Option<(PeerConnectionId, ConnectionEvent)> {
        let (&key, endpoint) =
            self.endpoints.iter_mut().find(|((owner, connection), endpoint)| {
                match endpoint.receive_queue.front() {
                    Some((arrival_time, event)) if *owner == node && *arrival_time <= now => {
                        matches!(event, ConnectionEvent::Disconnect)
                            || (can_reach(connection.node)
                                && matches!(event, ConnectionEvent::Frame(.., Some(_))))
                    }
                    _ => false,
                }
            })?;
        let (_, event) = endpoint.receive_queue.pop_front()?;
        if endpoint.is_disconnected {
            self.endpoints.remove(&key);
        }
        Some((key.1, event))
    }
}
