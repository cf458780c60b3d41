//! Drives one reactor's group and transaction coordinators, and routes their outputs to the shard, other reactors,
//! other nodes and the controller.

use std::sync::Arc;
use std::time::Duration;

use uringlog_cluster::admin::{AdminCommand, CommandOutput};
use uringlog_cluster::groups::GroupTopicOffsets;
use uringlog_cluster::{
    CoordinatorExport, CoordinatorManager, CoordinatorMessage, CoordinatorOutput, CoordinatorSpec,
    OFFSETS_TOPIC, TRANSACTIONS_TOPIC,
};
use uringlog_storage::raw::{PartitionId, TopicId};

use crate::context::{
    InternalResponse, PeerPacket, ReactorContext, ReactorMessage, RequestId, Requester, Router,
};
use crate::internal_topics;
use crate::metadata::{Metadata, PartitionRoute};
use crate::settings::Settings;

pub(super) struct CoordinatorRuntime {
    coordinators: CoordinatorManager<RequestId>,
    /// The metadata snapshot that was last applied to `coordinators`.
    metadata: Arc<Metadata>,
    is_stopped: bool,
}

impl CoordinatorRuntime {
    pub(super) fn new(settings: &Settings) -> Self {
        let coordinators =
            CoordinatorManager::new(settings.coordinators.clone(), fastrand::u64(..));
        Self { coordinators, metadata: Arc::default(), is_stopped: false }
    }

    pub(super) fn handle_coordinator_message(
        &mut self,
        context: &mut ReactorContext,
        partition: PartitionId,
        message: CoordinatorMessage<RequestId>,
    ) {
        self.coordinators.handle_message(context.now, &*context.metadata, partition, message);
        self.dispatch_outputs(context);
    }

    /// Handles the response to a coordinator's storage request or producer id allocation.
    pub(super) fn handle_internal_response(
        &mut self,
        context: &mut ReactorContext,
        request_id: RequestId,
        response: InternalResponse,
    ) {
        match (response, context.metadata.find_topic_by_name(TRANSACTIONS_TOPIC)) {
            (InternalResponse::Shard(shard_response), _) => {
                self.coordinators.handle_storage_response(
                    context.now,
                    &*context.metadata,
                    request_id.key,
                    shard_response,
                )
            }
            (InternalResponse::Controller(Ok(CommandOutput::ProducerId(id))), Ok(topic)) => {
                // The coordinator may have moved to another reactor since its request.
                if let Ok(route) = topic.get_local_route(request_id.key as i32) {
                    context
                        .router
                        .send_coordinator_message(route, CoordinatorMessage::ProducerId(id));
                }
            }
            // The producer id allocation failed. The pending InitProducerId request times out, and
            // the client retries.
            _ => {}
        }
        self.dispatch_outputs(context);
    }

    #[inline]
    pub(super) fn poll_coordinators(&mut self, context: &mut ReactorContext) {
        if self.next_deadline().is_some_and(|deadline| deadline <= context.now.monotonic) {
            self.coordinators.poll(context.now, &*context.metadata);
            self.dispatch_outputs(context);
        }
    }

    pub(super) fn get_group_offsets(&self) -> Vec<GroupTopicOffsets> {
        self.coordinators.list_committed_offsets()
    }

    pub(super) fn next_deadline(&self) -> Option<Duration> {
        self.coordinators.next_deadline()
    }

    /// Fails all pending coordinator requests, and rejects later ones.
    pub(super) fn stop(&mut self, context: &mut ReactorContext) {
        self.is_stopped = true;
        self.coordinators.stop_coordinators(context.now, &*context.metadata);
        self.dispatch_outputs(context);
    }

    fn dispatch_outputs(&mut self, context: &mut ReactorContext) {
        let router = &mut context.router;
        let metadata = &context.metadata;
        let base_request_id = RequestId::new(router.core, Requester::Coordinators, 0);
        for output in self.coordinators.drain_outputs() {
            match output {
                CoordinatorOutput::Respond(request_id, response) => {
                    router.send_response(request_id, InternalResponse::Coordinator(response))
                }
                CoordinatorOutput::SendTxnMessage(partition, txn_message) => {
                    if let Some((route, epoch)) = metadata.find_leader_route(partition) {
                        router.send_message_to_core(
                            router.get_slot_owner(route.slot),
                            ReactorMessage::TxnMessage(partition, epoch, txn_message.into()),
                        );
                    } else if let Some((peer, epoch)) = metadata.find_leader_connection(partition) {
                        context.peer_connections.enqueue_packet(
                            peer,
                            &PeerPacket::TxnMessage(partition, epoch, txn_message),
                            None,
                        );
                    }
                }
                CoordinatorOutput::ForwardToStorage(request_id, partition, request) => {
                    router.handle_partition_request(request_id, partition, request)
                }
                CoordinatorOutput::StorageRequest(key, partition, request) => router
                    .shard
                    .handle_request(RequestId { key, ..base_request_id }, partition, request),
                CoordinatorOutput::AllocateProducerId(partition) => router.send_controller_command(
                    RequestId { key: partition.index, ..base_request_id },
                    AdminCommand::AllocateProducerId,
                ),
            }
        }
    }

    /// Applies a new `context.metadata`: unloads the coordinators whose leader epoch changed, and
    /// loads a coordinator for each internal partition that this reactor leads.
    #[inline]
    pub(super) fn update_coordinator_metadata(&mut self, context: &mut ReactorContext) {
        if Arc::ptr_eq(&self.metadata, &context.metadata) || self.is_stopped {
            return;
        }
        let previous_metadata = std::mem::replace(&mut self.metadata, context.metadata.clone());
        if self.metadata.deletion_count != previous_metadata.deletion_count {
            self.coordinators.handle_topic_deletion(context.now, &*context.metadata);
        }
        let image_delta = &context.metadata.delta;
        let is_delta_sufficient = image_delta.is_applicable_to(&previous_metadata.image);
        let may_have_changed = |topic| !is_delta_sufficient || image_delta.contains_topic(topic);
        if context.shared.settings.is_clustered() {
            let get_leader_epoch = |metadata: &Metadata, partition| {
                metadata.find_leader_route(partition).map(|(_, epoch)| epoch)
            };
            self.coordinators.resign_partitions(|partition| {
                may_have_changed(partition.topic)
                    && get_leader_epoch(&previous_metadata, partition)
                        != get_leader_epoch(&context.metadata, partition)
            });
        }
        self.load_coordinators(&context.router, may_have_changed);
        self.dispatch_outputs(context);
    }

    pub(super) fn iter_loading_partitions(&self) -> impl Iterator<Item = PartitionId> {
        self.coordinators.iter_loading_partitions()
    }

    /// Removes the coordinators and guards of the partitions that match `is_selected`, unless a
    /// storage request is in flight. Also returns the `deletion_count` that they have applied.
    pub(super) fn try_export(
        &mut self,
        is_selected: impl Fn(PartitionId) -> bool,
    ) -> Option<(CoordinatorExport<RequestId>, u64)> {
        Some((self.coordinators.try_export(is_selected)?, self.metadata.deletion_count))
    }

    /// Resumes the coordinators of `export`, and applies the metadata changes that they missed.
    pub(super) fn import_coordinators(
        &mut self,
        context: &mut ReactorContext,
        export: CoordinatorExport<RequestId>,
        deletion_count: u64,
    ) {
        self.coordinators.import_coordinators(export);
        if self.is_stopped {
            return self.stop(context);
        }
        if deletion_count != context.metadata.deletion_count {
            self.coordinators.handle_topic_deletion(context.now, &*context.metadata);
        }
        self.load_coordinators(&context.router, |_| true);
        self.dispatch_outputs(context);
    }

    /// Starts or reconfigures a coordinator for each partition that this reactor leads, in the
    /// internal topics that match `is_selected`.
    fn load_coordinators(&mut self, router: &Router, is_selected: impl Fn(TopicId) -> bool) {
        for topic in internal_topics::INTERNAL_TOPIC_NAMES
            .iter()
            .filter_map(|topic_name| self.metadata.find_topic_by_name(topic_name).ok())
            .filter(|topic| is_selected(topic.record.id))
        {
            let is_group_coordinator = topic.record.name == OFFSETS_TOPIC;
            for PartitionRoute { partition, .. } in
                topic.iter_leader_routes().filter(|route| router.serves_slot(route.slot))
            {
                self.coordinators.load_coordinator(
                    partition,
                    CoordinatorSpec {
                        is_group_coordinator,
                        log_config: topic.config.clone(),
                        leader_epoch: topic.get_leader_epoch(partition.index),
                    },
                );
            }
        }
    }
}
