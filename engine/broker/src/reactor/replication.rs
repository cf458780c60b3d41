//! Drives one reactor's replica manager, and connects it to the shard, the peer connections and the quorum thread.

use std::sync::Arc;
use std::time::Duration;

use uringlog_cluster::image::NodeId;
use uringlog_cluster::replicas::{ReplicaManager, ReplicaManagerConfig, ReplicationOutput};
use uringlog_storage::Error;
use uringlog_storage::raw::{PartitionSpec, ShardResponse};

use crate::context::{
    PeerPacket, QuorumEvent, QuorumHandle, ReactorContext, ReactorMessage, RequestId, Requester,
};
use crate::metadata::Metadata;

/// The timeout for replicating accepted appends during a shutdown.
const STOP_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) struct ReplicationRuntime {
    replicas: ReplicaManager<RequestId>,
    quorum: QuorumHandle,
    /// The metadata snapshot that was last applied to `replicas`. `None` after `stop`.
    metadata: Option<Arc<Metadata>>,
    stop_deadline: Option<Duration>,
}

impl ReplicationRuntime {
    pub(super) fn new(
        context: &ReactorContext,
        quorum: QuorumHandle,
        partition_specs: &[PartitionSpec],
    ) -> Self {
        let settings = &context.shared.settings;
        let core = context.router.core;
        let manager_config = ReplicaManagerConfig {
            node: NodeId(settings.node_id),
            incarnation: quorum.incarnation,
            core_index: core,
            core_count: settings.cores.len(),
            data_directory: settings.data_directory.as_path().into(),
            replica_lag_max: settings.replication.replica_lag_max,
        };
        let replicas = ReplicaManager::new(manager_config, partition_specs, move |request_tag| {
            RequestId::new(core, Requester::Replicas, request_tag)
        });
        Self { replicas, quorum, metadata: Some(Arc::default()), stop_deadline: None }
    }

    #[inline]
    pub(super) fn update_replica_metadata(&mut self, context: &mut ReactorContext) {
        if let Some(applied_metadata) = &mut self.metadata
            && context.metadata.has_joined()
            && !Arc::ptr_eq(applied_metadata, &context.metadata)
        {
            *applied_metadata = context.metadata.clone();
            let get_config = |topic_id| {
                context
                    .metadata
                    .find_topic_by_id(topic_id)
                    .expect("the metadata contains every topic of its image")
                    .config
                    .clone()
            };
            self.replicas.set_image(
                context.now.monotonic,
                &mut context.router.shard,
                context.metadata.image.clone(),
                &context.metadata.delta,
                get_config,
            );
        }
    }

    pub(super) fn handle_replica_storage_response(
        &mut self,
        context: &mut ReactorContext,
        request_tag: u32,
        response: Result<ShardResponse, Error>,
    ) {
        self.replicas.handle_storage_response(
            context.now.monotonic,
            &mut context.router.shard,
            request_tag,
            response,
        );
    }

    /// Dispatches the complete packets received on peer connection `connection_key`.
    pub(super) fn dispatch_peer_packets(
        &mut self,
        context: &mut ReactorContext,
        connection_key: usize,
    ) {
        self.report_disconnects(context);
        while let Some((peer, packet, batches)) =
            context.peer_connections.take_next_packet(connection_key)
        {
            match packet {
                PeerPacket::Replicas(frame) => self.replicas.handle_frame(
                    context.now.monotonic,
                    &mut context.router.shard,
                    peer,
                    frame,
                    batches,
                ),
                PeerPacket::TxnMessage(partition, epoch, txn_message) => context
                    .router
                    .local_messages
                    .push_back(ReactorMessage::TxnMessage(partition, epoch, txn_message.into())),
                PeerPacket::Ping => {}
            }
        }
    }

    fn report_disconnects(&mut self, context: &mut ReactorContext) {
        for peer in context.peer_connections.disconnected_peers.drain(..) {
            self.replicas.handle_disconnect(context.now.monotonic, &mut context.router.shard, peer);
        }
    }

    /// Polls `replicas`, and queues its outgoing frames and partition reports. Returns whether
    /// `replicas.poll` reported progress or `stop_deadline` expired.
    pub(super) fn poll_replicas(&mut self, context: &mut ReactorContext) -> bool {
        context.peer_connections.send_pings(context.now.monotonic);
        self.report_disconnects(context);
        let is_stop_deadline_expired =
            self.stop_deadline.is_some_and(|deadline| deadline <= context.now.monotonic);
        if is_stop_deadline_expired {
            self.stop(context);
        }
        let made_progress = self.replicas.poll(context.now.monotonic, &mut context.router.shard);
        let mut partition_reports = Vec::new();
        for output in self.replicas.drain_outputs() {
            match output {
                ReplicationOutput::SendFrame(peer, frame, batches) => context
                    .peer_connections
                    .enqueue_packet(peer, &PeerPacket::Replicas(frame), batches),
                ReplicationOutput::SendReport(partition, report) => {
                    partition_reports.push((partition, report))
                }
            }
        }
        if !partition_reports.is_empty() {
            self.quorum.send(QuorumEvent::PartitionReports(partition_reports));
        }
        made_progress || is_stop_deadline_expired
    }

    pub(super) fn submit_peer_io(&mut self, context: &mut ReactorContext) {
        context.peer_connections.submit_operations(
            &mut context.io,
            &self.quorum,
            context.router.core,
        );
    }

    pub(super) fn schedule_stop(&mut self, now: Duration) {
        self.stop_deadline = Some(now + STOP_TIMEOUT);
    }

    pub(super) fn stop(&mut self, context: &mut ReactorContext) {
        self.metadata = None;
        self.stop_deadline = None;
        self.replicas.stop_replicas(context.now.monotonic, &mut context.router.shard);
    }

    pub(super) fn next_deadline(&self, context: &ReactorContext) -> Option<Duration> {
        [
            self.replicas.next_deadline(),
            context.peer_connections.next_deadline(),
            self.stop_deadline,
        ]
        .into_iter()
        .flatten()
        .min()
    }
}
