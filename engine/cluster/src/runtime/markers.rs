//! Executes marker actions on local partitions, for a transaction coordinator or an administrator.
//!
//! A marker for an offsets topic partition is appended by that partition's group coordinator, which
//! orders the marker among its own records.

use uringlog_storage::Ack;
use uringlog_storage::batch::TransactionMarker;
use uringlog_storage::raw::{PartitionId, ProducerState, ShardRequest};
use uringlog_wire::ResponseError;

use super::{
    CoordinatorEvent, CoordinatorManager, CoordinatorOutput, CoordinatorResponse, PendingOperation,
    RuntimeContext,
};
use crate::transactions::{GuardKey, MarkerAction};

impl<T: Copy + Send + 'static> CoordinatorManager<T> {
    /// Executes `action` on `partition`, and sends `ack_output` once the action's writes are durable.
    pub(super) fn execute_marker_action(
        &mut self,
        context: RuntimeContext<'_>,
        partition: PartitionId,
        action: MarkerAction,
        ack_output: CoordinatorOutput<T>,
    ) {
        if self
            .coordinators
            .get(&partition)
            .is_some_and(|coordinator| coordinator.spec.is_group_coordinator)
        {
            return self.dispatch_event(
                context,
                partition,
                CoordinatorEvent::MarkerAction(action, ack_output),
            );
        }
        let request = match action {
            MarkerAction::SyncProducer(producer) => ShardRequest::SyncProducer(producer),
            MarkerAction::AppendMarker(marker) => ShardRequest::Append {
                batch: marker.to_batch(context.now.unix_ms),
                ack: Ack::Durable,
            },
        };
        self.shared_state.send_storage_request(
            PendingOperation::MarkerAction(ack_output),
            partition,
            request,
        );
    }

    /// Validates an administrator's `marker` against `producer_states` and appends it.
    /// `marker.coordinator_epoch` is capped at the producer's stored coordinator epoch, so that the
    /// marker cannot fence the transaction coordinator.
    pub(super) fn write_admin_marker(
        &mut self,
        context: RuntimeContext<'_>,
        request_id: T,
        partition: PartitionId,
        mut marker: TransactionMarker,
        producer_states: &[ProducerState],
    ) {
        let producer_state =
            producer_states.iter().find(|producer_state| producer_state.id == marker.producer_id);
        let coordinator_epoch =
            producer_state.and_then(|producer_state| producer_state.coordinator_epoch);
        // A rejected append would unload a group coordinator, so if `has_coordinator` is true, the
        // marker's producer epoch must match exactly.
        let has_coordinator = self.coordinators.contains_key(&partition);
        let response = match producer_state {
            Some(producer_state)
                if marker.producer_epoch < producer_state.epoch
                    || (has_coordinator && marker.producer_epoch > producer_state.epoch) =>
            {
                CoordinatorResponse::Rejected(ResponseError::InvalidProducerEpoch)
            }
            _ if coordinator_epoch > Some(marker.coordinator_epoch) => {
                CoordinatorResponse::Rejected(ResponseError::TransactionCoordinatorFenced)
            }
            None if has_coordinator => CoordinatorResponse::MarkerWritten,
            _ => {
                marker.coordinator_epoch =
                    marker.coordinator_epoch.min(coordinator_epoch.unwrap_or(0));
                self.guards.invalidate_guard(
                    &mut self.shared_state.create_guard_context(context),
                    GuardKey { partition, producer_id: marker.producer_id },
                    None,
                );
                return self.execute_marker_action(
                    context,
                    partition,
                    MarkerAction::AppendMarker(marker),
                    CoordinatorOutput::Respond(request_id, CoordinatorResponse::MarkerWritten),
                );
            }
        };
        self.shared_state.outputs.push(CoordinatorOutput::Respond(request_id, response));
    }
}
