//! Adapts a [`TxnCoordinator`] to [`CoordinatorShard`]: converts its outputs and encodes its batches.

use std::time::Duration;

use uringlog_storage::batch::{BatchHeader, CheckedBatch};
use uringlog_storage::raw::LogEntry;
use uringlog_wire::ResponseError;

use super::{CoordinatorEvent, CoordinatorOutput, CoordinatorShard, ShardContext};
use crate::encoding::RecordDecodeError;
use crate::transactions::{TxnConfig, TxnCoordinator, TxnOutput, TxnShardContext};

pub(super) struct TxnShard<T> {
    coordinator: TxnCoordinator<T>,
    /// An output buffer that each call of `with_coordinator` reuses. It is empty between calls.
    deferred_outputs: Vec<TxnOutput<T>>,
    immediate_outputs: Vec<TxnOutput<T>>,
}

impl<T: Copy> TxnShard<T> {
    pub(super) fn new(config: TxnConfig) -> Self {
        Self {
            coordinator: TxnCoordinator::new(config),
            deferred_outputs: Vec::new(),
            immediate_outputs: Vec::new(),
        }
    }

    /// Runs `action`, and moves the outputs that it produced to `shard_context`, in order.
    fn with_coordinator(
        &mut self,
        shard_context: &mut ShardContext<'_, T>,
        action: impl FnOnce(&mut TxnCoordinator<T>, &mut TxnShardContext<'_, T>),
    ) {
        let mut context = TxnShardContext {
            now: shard_context.now,
            topic_lookup: shard_context.topic_lookup,
            partition: shard_context.partition,
            leader_epoch: shard_context.leader_epoch,
            appended_batch_count: shard_context.appended_batch_count,
            stored_batch_count: shard_context.stored_batch_count,
            deferred_outputs: &mut self.deferred_outputs,
            immediate_outputs: &mut self.immediate_outputs,
        };
        action(&mut self.coordinator, &mut context);
        shard_context.deferred_outputs.extend(self.deferred_outputs.drain(..).map(Into::into));
        shard_context.immediate_outputs.extend(self.immediate_outputs.drain(..).map(Into::into));
    }
}

impl<T: Copy + Send> CoordinatorShard<T> for TxnShard<T> {
    fn replay_entry(
        &mut self,
        _: &BatchHeader,
        log_entry: LogEntry<'_>,
    ) -> Result<(), RecordDecodeError> {
        let LogEntry::Record(entry) = log_entry else { return Ok(()) };
        self.coordinator.replay_record(entry.key.unwrap_or_default(), entry.value)
    }

    fn start_coordinator(&mut self, shard_context: &mut ShardContext<'_, T>) {
        self.with_coordinator(shard_context, TxnCoordinator::start_coordinator);
    }

    fn handle_event(
        &mut self,
        shard_context: &mut ShardContext<'_, T>,
        event: CoordinatorEvent<T>,
    ) {
        match event {
            CoordinatorEvent::Transaction(requester, envelope) => self
                .with_coordinator(shard_context, |coordinator, context| {
                    coordinator.handle_request(context, requester, envelope)
                }),
            CoordinatorEvent::WriteMarkerAck(partition, marker_request) => {
                self.with_coordinator(shard_context, |coordinator, context| {
                    coordinator.handle_marker_ack(context, partition, &marker_request)
                })
            }
            CoordinatorEvent::ProducerId(id) => self
                .with_coordinator(shard_context, |coordinator, context| {
                    coordinator.add_producer_id(context, id)
                }),
            unexpected_event => shard_context
                .immediate_outputs
                .extend(unexpected_event.into_error(ResponseError::NotCoordinator)),
        }
    }

    fn poll_timeouts_and_flush(
        &mut self,
        shard_context: &mut ShardContext<'_, T>,
    ) -> Option<Duration> {
        self.with_coordinator(shard_context, TxnCoordinator::handle_timeouts);
        if let Some((builder, ack)) = self.coordinator.take_batch(shard_context.now.unix_ms) {
            shard_context
                .batches
                .push((CheckedBatch::from_builder(builder, shard_context.log_config), ack));
        }
        self.coordinator.next_deadline()
    }

    fn into_error_responses(
        self: Box<Self>,
        error_code: ResponseError,
    ) -> Vec<CoordinatorOutput<T>> {
        self.coordinator
            .into_requesters()
            .map(|requester| requester.build_response(Err(error_code)).into())
            .collect()
    }
}
