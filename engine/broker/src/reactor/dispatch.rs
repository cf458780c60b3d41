//! Dispatches I/O completions, messages and responses to the components of a reactor.

use std::io;

use uringlog_cluster::CoordinatorMessage;
use uringlog_io::{Completion, Op};

use super::load_meter::read_busy_time;
use super::{Reactor, ReactorPhase};
use crate::context::{
    CONTROLLER_CORE, CompletionSource, EmbedderCommand, InternalResponse, MetricsRequest,
    MetricsSnapshot, REQUEST_COST_BYTES, ReactorContext, ReactorMessage, RequestId, Requester,
};
use crate::metadata::PartitionRoute;

impl Reactor {
    pub(super) fn dispatch_completion(&mut self, completion: Completion) -> io::Result<()> {
        let context = &mut self.context;
        let (source, key) = CompletionSource::decode_token(completion.token);
        match source {
            CompletionSource::Shard => context.router.shard.handle_completion(completion),
            CompletionSource::Receive => {
                self.connections
                    .schedule_connection(key)
                    .expect("a connection is not removed while it has I/O in flight")
                    .handle_receive_completion(context, completion.result);
            }
            CompletionSource::Send => {
                self.connections
                    .schedule_connection(key)
                    .expect("a connection is not removed while it has I/O in flight")
                    .handle_send_completion(context, completion.result);
            }
            CompletionSource::PeerReceive => {
                context
                    .peer_connections
                    .handle_peer_receive_completion(key as usize, completion.result);
                self.replication
                    .as_mut()
                    .expect("peer connections exist only in cluster mode")
                    .dispatch_peer_packets(context, key as usize);
            }
            CompletionSource::PeerSend => context
                .peer_connections
                .handle_peer_send_completion(key as usize, completion.result),
            CompletionSource::Notifier => {
                completion.result?;
                context.io.submit(
                    completion.token,
                    Op::Wait { notifier: context.router.mailbox.notifier() },
                );
            }
            CompletionSource::Accept => {
                if let Some(acceptor) = self.acceptors.get_mut(key as usize) {
                    acceptor.handle_accept_completion(context, completion.result);
                }
            }
            CompletionSource::Controller => {
                if let Some(controller) = &mut self.controller {
                    controller.handle_completion(completion);
                }
            }
        }
        Ok(())
    }

    /// Dispatches the shard's responses and `router.local_messages`. Returns whether any response
    /// or message was dispatched.
    pub(super) fn dispatch_local_messages(&mut self) -> bool {
        let mut made_progress = false;
        loop {
            let router = &mut self.context.router;
            match router.shard.poll_response() {
                Some((request_id, shard_response))
                    if usize::from(request_id.core) == router.core =>
                {
                    self.dispatch_response(request_id, InternalResponse::Shard(shard_response));
                }
                Some((request_id, shard_response)) => {
                    router.send_response(request_id, InternalResponse::Shard(shard_response))
                }
                None => match router.local_messages.pop_front() {
                    Some(message) => self.dispatch_message(message),
                    None => return made_progress,
                },
            }
            made_progress = true;
        }
    }

    pub(super) fn dispatch_message(&mut self, reactor_message: ReactorMessage) {
        let Some(reactor_message) = self.context.router.hold_if_incoming(reactor_message) else {
            return;
        };
        match reactor_message {
            ReactorMessage::PartitionRequest(request_id, partition, request) => {
                self.context.router.handle_partition_request(request_id, partition, request)
            }
            // `propagate_metadata` runs first, because the sender may have a newer `Metadata`
            // snapshot than this reactor.
            ReactorMessage::CoordinatorRequest(partition, coordinator_message) => {
                self.context.router.add_partition_cost(partition, REQUEST_COST_BYTES);
                self.propagate_metadata();
                self.coordinator_runtime.handle_coordinator_message(
                    &mut self.context,
                    partition,
                    *coordinator_message,
                )
            }
            ReactorMessage::TxnMessage(partition, epoch, txn_message) => {
                self.propagate_metadata();
                // Another node may have computed the partition's core from an outdated core count.
                let is_local = |route: PartitionRoute| {
                    self.replication.is_none() || self.context.router.serves_slot(route.slot)
                };
                let leader_route = self.context.metadata.find_leader_route(partition);
                if leader_route
                    .is_some_and(|(route, current_epoch)| current_epoch == epoch && is_local(route))
                {
                    self.coordinator_runtime.handle_coordinator_message(
                        &mut self.context,
                        partition,
                        CoordinatorMessage::Txn(*txn_message),
                    );
                }
            }
            ReactorMessage::PeerAccepted(peer, stream) => {
                _ = self.context.peer_connections.add_connection(peer, Some(stream))
            }
            ReactorMessage::PeerConnectCompleted { key, stream } => {
                self.context.peer_connections.handle_connect_result(key as usize, stream)
            }
            ReactorMessage::Response(request_id, response) => {
                self.dispatch_response(request_id, response)
            }
            ReactorMessage::ControllerCommand(request_id, command) => {
                let controller =
                    self.controller.as_mut().expect("commands are routed to CONTROLLER_CORE");
                controller.enqueue_command(request_id, *command);
            }
            ReactorMessage::AssignConnection(handoff) if self.phase == ReactorPhase::Serving => {
                self.connections.add_connection(&mut self.context, *handoff)
            }
            ReactorMessage::EmbedderCommand(embedder_command)
                if self.phase == ReactorPhase::Serving =>
            {
                let EmbedderCommand { command, result_sender } = *embedder_command;
                let sender_key = self.embedder_result_senders.insert(result_sender) as u32;
                let request_id =
                    RequestId::new(CONTROLLER_CORE, Requester::EmbedderCommand, sender_key);
                self.context.router.send_controller_command(request_id, command);
            }
            ReactorMessage::AssignConnection(_) | ReactorMessage::EmbedderCommand(_) => {}
            ReactorMessage::Migration(message) => self.handle_migration_message(*message),
            ReactorMessage::CollectMetrics(MetricsRequest { is_full_snapshot, send_snapshot }) => {
                send_snapshot(if is_full_snapshot {
                    self.collect_metrics()
                } else {
                    MetricsSnapshot::default()
                })
            }
        }
    }

    /// Passes `response` to the component of this reactor that sent `request_id`.
    fn dispatch_response(&mut self, request_id: RequestId, response: InternalResponse) {
        match (request_id.requester, response, &mut self.controller) {
            (Requester::Controller, response, Some(controller)) => {
                controller.handle_shard_response(request_id, response)
            }
            (Requester::EmbedderRequest, InternalResponse::Shard(shard_response), _) => {
                self.request_receiver.handle_response(
                    &mut self.context.router.shard,
                    request_id.to_embedder_id(),
                    request_id,
                    shard_response,
                );
            }
            (Requester::Coordinators, response, _) => self
                .coordinator_runtime
                .handle_internal_response(&mut self.context, request_id, response),
            (Requester::Replicas, InternalResponse::Shard(shard_response), _) => self
                .replication
                .as_mut()
                .expect("replica requests exist only in cluster mode")
                .handle_replica_storage_response(&mut self.context, request_id.key, shard_response),
            (Requester::Detached, ..) => {}
            (Requester::EmbedderCommand, InternalResponse::Controller(result), _) => {
                let _ = self.embedder_result_senders.remove(request_id.key as usize).send(result);
            }
            // The other responses go to the client connection `request_id.key`.
            (_, response, _) => {
                if let Some(connection) = self.connections.schedule_connection(request_id.key) {
                    connection.route_internal_response(request_id, response);
                }
            }
        }
    }

    fn collect_metrics(&self) -> MetricsSnapshot {
        let ReactorContext { io, metrics, router, .. } = &self.context;
        MetricsSnapshot {
            request_metrics: metrics.clone(),
            busy_time: read_busy_time(io),
            sync_latencies: io.get_sync_latencies(),
            partition_gauges: router.shard.collect_gauges(),
            scrub_counters: router.shard.get_scrub_counters(),
            group_offsets: self.coordinator_runtime.get_group_offsets(),
        }
    }
}
