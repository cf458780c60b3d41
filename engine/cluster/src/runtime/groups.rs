//! Adapts a [`GroupCoordinator`] to [`CoordinatorShard`]: encodes its records as batches, and
//! orders transaction markers among them.

use std::time::Duration;

use uringlog_storage::Ack;
use uringlog_storage::batch::{BatchBuilder, BatchHeader, CheckedBatch};
use uringlog_storage::raw::{LogEntry, ProducerId};
use uringlog_wire::ResponseError;

use super::{
    CoordinatorEvent, CoordinatorOutput, CoordinatorResponse, CoordinatorShard, ShardContext,
};
use crate::encoding::RecordDecodeError;
use crate::groups::{GroupCoordinator, GroupOutput, GroupRecord, GroupTopicOffsets};
use crate::transactions::MarkerAction;

pub(super) struct GroupShard<T> {
    pub(super) coordinator: GroupCoordinator<T>,
    pub(super) output: GroupOutput<T>,
}

impl<T> GroupShard<T> {
    /// Encodes the pending records as one batch, so that they are stored atomically. If `producer`
    /// (id and epoch) is `Some`, the batch is transactional.
    fn flush_records(
        &mut self,
        shard_context: &mut ShardContext<'_, T>,
        producer: Option<(ProducerId, i16)>,
    ) {
        if !self.output.records.is_empty() {
            let mut batch_builder = BatchBuilder::default();
            for (key, value) in self.output.records.drain(..).map(|record| record.encode()) {
                batch_builder.push(shard_context.now.unix_ms, Some(&key), value.as_deref(), &[]);
            }
            shard_context.batches.push(match producer {
                Some((id, epoch)) => (
                    CheckedBatch::from_transactional_builder(batch_builder, id, epoch),
                    Ack::Durable,
                ),
                None if shard_context.log_config.sync_before_ack() => (
                    CheckedBatch::from_builder(batch_builder, shard_context.log_config),
                    Ack::Durable,
                ),
                None => (
                    CheckedBatch::from_builder(batch_builder, shard_context.log_config),
                    Ack::Written,
                ),
            });
        }
        let responses = self.output.responses.drain(..);
        shard_context.deferred_outputs.extend(responses.map(|(request_id, result)| {
            CoordinatorOutput::Respond(request_id, CoordinatorResponse::Group(Box::new(result)))
        }));
    }
}

impl<T: Copy + Send> CoordinatorShard<T> for GroupShard<T> {
    fn list_committed_offsets(&self) -> Vec<GroupTopicOffsets> {
        self.coordinator.iter_committed_offsets().collect()
    }

    fn replay_entry(
        &mut self,
        header: &BatchHeader,
        log_entry: LogEntry<'_>,
    ) -> Result<(), RecordDecodeError> {
        match log_entry {
            LogEntry::Marker(marker) => {
                self.coordinator.end_transaction(marker.producer_id, marker.is_commit)
            }
            LogEntry::Record(entry) => {
                let record = GroupRecord::decode(entry.key.unwrap_or_default(), entry.value)?;
                match header.producer().filter(|_| header.is_transactional()) {
                    Some(producer) => {
                        self.coordinator.replay_transactional_record(producer.id, record)
                    }
                    None => self.coordinator.replay_record(record),
                }
            }
        }
        Ok(())
    }

    fn start_coordinator(&mut self, shard_context: &mut ShardContext<'_, T>) {
        self.coordinator.start_coordinator(
            shard_context.now,
            shard_context.topic_lookup,
            &mut self.output,
        );
    }

    fn handle_event(
        &mut self,
        shard_context: &mut ShardContext<'_, T>,
        event: CoordinatorEvent<T>,
    ) {
        match event {
            CoordinatorEvent::Group(request_id, envelope) => self.coordinator.handle_request(
                shard_context.now,
                shard_context.topic_lookup,
                request_id,
                envelope,
                &mut self.output,
            ),
            CoordinatorEvent::TxnOffsetCommit(request_id, producer, envelope) => {
                self.flush_records(shard_context, None);
                self.coordinator.handle_request(
                    shard_context.now,
                    shard_context.topic_lookup,
                    request_id,
                    envelope,
                    &mut self.output,
                );
                self.flush_records(shard_context, Some(producer));
            }
            CoordinatorEvent::MarkerAction(action, ack) => {
                if let MarkerAction::AppendMarker(marker) = action {
                    self.flush_records(shard_context, None);
                    self.coordinator.end_transaction(marker.producer_id, marker.is_commit);
                    shard_context
                        .batches
                        .push((marker.to_batch(shard_context.now.unix_ms), Ack::Durable));
                }
                shard_context.deferred_outputs.push(ack);
            }
            CoordinatorEvent::TopicsDeleted => self.coordinator.handle_topic_deletion(),
            unexpected_event => shard_context
                .immediate_outputs
                .extend(unexpected_event.into_error(ResponseError::NotCoordinator)),
        }
    }

    fn poll_timeouts_and_flush(
        &mut self,
        shard_context: &mut ShardContext<'_, T>,
    ) -> Option<Duration> {
        self.coordinator.handle_timeouts(
            shard_context.now,
            shard_context.topic_lookup,
            &mut self.output,
        );
        self.flush_records(shard_context, None);
        self.coordinator.next_deadline()
    }

    fn into_error_responses(
        self: Box<Self>,
        error_code: ResponseError,
    ) -> Vec<CoordinatorOutput<T>> {
        let unsent_request_ids =
            self.output.responses.into_iter().map(|(request_id, _)| request_id);
        let request_ids = unsent_request_ids.chain(self.coordinator.into_pending_requests());
        request_ids
            .map(|request_id| {
                CoordinatorOutput::Respond(request_id, CoordinatorResponse::Rejected(error_code))
            })
            .collect()
    }
}
