//! Runs one coordinator on its partition of an internal topic: loads the partition, appends the
//! coordinator's records, and defers its outputs until those records are stored.
//!
//! The in-memory state is ahead of the log, so a failed append discards the state and reloads it.

use std::collections::VecDeque;
use std::time::Duration;

use uringlog_storage::batch::{BatchHeader, CheckedBatch};
use uringlog_storage::config::LogConfig;
use uringlog_storage::raw::{
    ClockReading, FetchIsolation, LeaderEpoch, LogEntry, PartitionId, ReadRecords, ReadRequest,
    SegmentPosition, ShardRequest, ShardResponse, read_entries,
};
use uringlog_storage::{Ack, Error, Offset};
use uringlog_wire::ResponseError;

use super::{
    CoordinatorEvent, CoordinatorOutput, CoordinatorSpec, PendingOperation, RuntimeContext,
    SharedCoordinatorState,
};
use crate::TopicLookup;
use crate::encoding::RecordDecodeError;
use crate::groups::GroupTopicOffsets;

const LOAD_BUFFER_BYTES: usize = 256 << 10;
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
const TRANSIENT_RETRY_INTERVAL: Duration = Duration::from_millis(250);

/// The state machine of a group or transaction coordinator.
pub(super) trait CoordinatorShard<T>: Send {
    /// Replays a stored record or marker from the batch with `header`.
    fn replay_entry(
        &mut self,
        header: &BatchHeader,
        log_entry: LogEntry<'_>,
    ) -> Result<(), RecordDecodeError>;
    /// Starts the shard's timers. Called once, after the last log entry has been replayed.
    fn start_coordinator(&mut self, shard_context: &mut ShardContext<'_, T>);
    fn handle_event(&mut self, shard_context: &mut ShardContext<'_, T>, event: CoordinatorEvent<T>);
    /// Handles expired timers, moves the pending records into `shard_context.batches`, and returns
    /// the next deadline.
    fn poll_timeouts_and_flush(
        &mut self,
        shard_context: &mut ShardContext<'_, T>,
    ) -> Option<Duration>;
    /// Returns the committed offsets of every group. Empty for a transaction coordinator.
    fn list_committed_offsets(&self) -> Vec<GroupTopicOffsets> {
        Vec::new()
    }
    /// Consumes the shard, and rejects its pending requests with `error_code`.
    fn into_error_responses(
        self: Box<Self>,
        error_code: ResponseError,
    ) -> Vec<CoordinatorOutput<T>>;
}

/// The inputs and output queues of a [`CoordinatorShard`] during one call.
pub(super) struct ShardContext<'a, T> {
    pub(super) now: ClockReading,
    pub(super) topic_lookup: &'a dyn TopicLookup,
    pub(super) partition: PartitionId,
    pub(super) leader_epoch: LeaderEpoch,
    pub(super) log_config: &'a LogConfig,
    /// Number of batches appended by earlier polls.
    pub(super) appended_batch_count: u64,
    /// Number of leading batches among `appended_batch_count` that are stored.
    pub(super) stored_batch_count: u64,
    pub(super) batches: &'a mut Vec<(CheckedBatch, Ack)>,
    /// Outputs to send once `batches` and all earlier batches are stored.
    pub(super) deferred_outputs: &'a mut Vec<CoordinatorOutput<T>>,
    /// Outputs to send without waiting for an append.
    pub(super) immediate_outputs: &'a mut Vec<CoordinatorOutput<T>>,
}

enum CoordinatorState<T> {
    /// The shard is not loaded. `retry_at` is the time of the next load attempt, or `None` once the
    /// coordinator is stopped.
    Unloaded {
        retry_at: Option<Duration>,
    },
    Loading {
        shard: Box<dyn CoordinatorShard<T>>,
        /// The first offset that has not been replayed.
        next_offset: Offset,
        /// The segment position of the log slice that is being loaded.
        start_position: Option<SegmentPosition>,
    },
    Active(Box<dyn CoordinatorShard<T>>),
}

struct InFlightAppend<T> {
    is_stored: bool,
    /// The outputs to send once this append and all earlier appends are stored.
    deferred_outputs: Vec<CoordinatorOutput<T>>,
}

pub(super) struct CoordinatorContext<T> {
    partition: PartitionId,
    pub(super) spec: CoordinatorSpec,
    state: CoordinatorState<T>,
    /// Identifies the current load of the partition, so that storage responses for an earlier load
    /// are ignored.
    load_id: u64,
    has_failed: bool,
    /// The time at which `poll` must next be called.
    pub(super) next_deadline: Option<Duration>,
    /// The events that were received before the partition finished loading.
    queued_events: Vec<CoordinatorEvent<T>>,
    batches: Vec<(CheckedBatch, Ack)>,
    deferred_outputs: Vec<CoordinatorOutput<T>>,
    stored_batch_count: u64,
    /// The appends after the first `stored_batch_count` batches, in log order.
    in_flight_appends: VecDeque<InFlightAppend<T>>,
}

impl<T: Copy + Send + 'static> CoordinatorContext<T> {
    pub(super) fn list_committed_offsets(&self) -> Vec<GroupTopicOffsets> {
        if let CoordinatorState::Active(shard) = &self.state {
            shard.list_committed_offsets()
        } else {
            Vec::new()
        }
    }

    pub(super) fn new(partition: PartitionId, spec: CoordinatorSpec) -> Self {
        let next_deadline = Some(Duration::ZERO);
        Self {
            partition,
            spec,
            state: CoordinatorState::Unloaded { retry_at: next_deadline },
            load_id: 0,
            has_failed: false,
            next_deadline,
            queued_events: Vec::new(),
            batches: Vec::new(),
            deferred_outputs: Vec::new(),
            stored_batch_count: 0,
            in_flight_appends: VecDeque::new(),
        }
    }

    pub(super) fn is_loading(&self) -> bool {
        matches!(self.state, CoordinatorState::Loading { .. })
    }

    fn with_shard<R>(
        &mut self,
        RuntimeContext { now, topic_lookup }: RuntimeContext<'_>,
        shared_state: &mut SharedCoordinatorState<T>,
        action: impl FnOnce(&mut dyn CoordinatorShard<T>, &mut ShardContext<'_, T>) -> R,
    ) -> Option<R> {
        let CoordinatorState::Active(shard) = &mut self.state else { return None };
        let mut shard_context = ShardContext {
            now,
            topic_lookup,
            partition: self.partition,
            leader_epoch: self.spec.leader_epoch,
            log_config: &self.spec.log_config,
            appended_batch_count: self.stored_batch_count + self.in_flight_appends.len() as u64,
            stored_batch_count: self.stored_batch_count,
            batches: &mut self.batches,
            deferred_outputs: &mut self.deferred_outputs,
            immediate_outputs: &mut shared_state.outputs,
        };
        Some(action(&mut **shard, &mut shard_context))
    }

    pub(super) fn handle_event(
        &mut self,
        context: RuntimeContext<'_>,
        shared_state: &mut SharedCoordinatorState<T>,
        event: CoordinatorEvent<T>,
    ) {
        match self.state {
            CoordinatorState::Active(_) => {
                self.with_shard(context, shared_state, |shard, shard_context| {
                    shard.handle_event(shard_context, event)
                });
                self.next_deadline = Some(Duration::ZERO);
            }
            CoordinatorState::Unloaded { retry_at: None } => {
                shared_state.outputs.extend(event.into_error(ResponseError::NotCoordinator))
            }
            CoordinatorState::Unloaded { .. } if self.has_failed => shared_state
                .outputs
                .extend(event.into_error(ResponseError::CoordinatorNotAvailable)),
            _ => self.queued_events.push(event),
        }
    }

    /// Starts loading the partition if `retry_at` has passed, handles the shard's timers, and
    /// appends its pending batches.
    pub(super) fn poll(
        &mut self,
        context: RuntimeContext<'_>,
        shared_state: &mut SharedCoordinatorState<T>,
    ) {
        if let CoordinatorState::Unloaded { retry_at: Some(retry_at) } = self.state
            && retry_at <= context.now.monotonic
        {
            self.load_id = shared_state.rng.u64(..);
            self.state = CoordinatorState::Loading {
                shard: shared_state.create_shard(self.spec.is_group_coordinator),
                next_offset: Offset(0),
                start_position: None,
            };
            self.read_log(shared_state, Offset(0));
        }
        let shard_deadline = self
            .with_shard(context, shared_state, |shard, shard_context| {
                shard.poll_timeouts_and_flush(shard_context)
            })
            .flatten();
        self.next_deadline = if let CoordinatorState::Unloaded { retry_at } = self.state {
            retry_at
        } else {
            shard_deadline
        };
        for (batch, ack) in std::mem::take(&mut self.batches) {
            self.send_storage_request(
                shared_state,
                if ack == Ack::Written {
                    ShardRequest::AppendReplicated(batch)
                } else {
                    ShardRequest::Append { batch, ack }
                },
            );
            self.in_flight_appends
                .push_back(InFlightAppend { is_stored: false, deferred_outputs: Vec::new() });
        }
        self.in_flight_appends
            .back_mut()
            .map_or(&mut shared_state.outputs, |in_flight_append| {
                &mut in_flight_append.deferred_outputs
            })
            .append(&mut self.deferred_outputs);
    }

    fn send_storage_request(
        &self,
        shared_state: &mut SharedCoordinatorState<T>,
        request: ShardRequest,
    ) {
        let append_index = self.stored_batch_count + self.in_flight_appends.len() as u64;
        shared_state.send_storage_request(
            PendingOperation::Coordinator { load_id: self.load_id, append_index },
            self.partition,
            request,
        );
    }

    fn read_log(&self, shared_state: &mut SharedCoordinatorState<T>, offset: Offset) {
        let read_request = ReadRequest {
            offset,
            start_position: None,
            max_bytes: LOAD_BUFFER_BYTES,
            allows_seek: true,
            isolation: FetchIsolation::HighWatermark,
            wait_condition: None,
        };
        self.send_storage_request(shared_state, ShardRequest::Read(read_request));
    }

    /// Handles the response to a storage request that was sent during load `load_id`, after
    /// `append_index` appends. An error unloads the coordinator and schedules a reload.
    pub(super) fn handle_storage_response(
        &mut self,
        context: RuntimeContext<'_>,
        shared_state: &mut SharedCoordinatorState<T>,
        load_id: u64,
        append_index: u64,
        response: Result<ShardResponse, Error>,
    ) {
        if load_id == self.load_id
            && let Err(error) =
                self.apply_storage_response(context, shared_state, append_index, response)
        {
            // `Replication` and `UnknownPartition` errors are expected while the replica set
            // changes, so they are not logged, and are retried after `TRANSIENT_RETRY_INTERVAL`.
            let is_transient = matches!(error, Error::Replication(_) | Error::UnknownPartition);
            if !std::mem::replace(&mut self.has_failed, true) && !is_transient {
                let topic = context
                    .topic_lookup
                    .find_name_by_id(self.partition.topic.0)
                    .unwrap_or_default();
                tracing::error!(
                    "the coordinator of {topic}-{} is not available because a storage request failed: {error}",
                    self.partition.index
                );
            }
            let is_stopped = matches!(self.state, CoordinatorState::Unloaded { retry_at: None });
            let retry_interval =
                if is_transient { TRANSIENT_RETRY_INTERVAL } else { RETRY_INTERVAL };
            let retry_at = (!is_stopped).then_some(context.now.monotonic + retry_interval);
            self.abort_and_unload(shared_state, ResponseError::CoordinatorNotAvailable, retry_at);
        }
    }

    fn apply_storage_response(
        &mut self,
        context: RuntimeContext<'_>,
        shared_state: &mut SharedCoordinatorState<T>,
        append_index: u64,
        response: Result<ShardResponse, Error>,
    ) -> Result<(), Error> {
        match (response, &mut self.state) {
            (
                Ok(ShardResponse::Appended(append_result)),
                &mut CoordinatorState::Loading { next_offset, .. },
            ) if append_result.base_offset > next_offset => {
                self.read_log(shared_state, next_offset)
            }
            (Ok(ShardResponse::Appended(_)), CoordinatorState::Loading { .. }) => {
                self.activate_shard(context, shared_state)
            }
            (Ok(ShardResponse::Appended(_)), _) => {
                self.has_failed = false;
                // An append that needs no sync may complete before an earlier append that needs a
                // sync.
                self.in_flight_appends[(append_index - self.stored_batch_count) as usize]
                    .is_stored = true;
                while let Some(append) =
                    self.in_flight_appends.pop_front_if(|append| append.is_stored)
                {
                    self.stored_batch_count += 1;
                    shared_state.outputs.extend(append.deferred_outputs);
                }
            }
            (
                Err(Error::OffsetOutOfRange(watermarks)),
                CoordinatorState::Loading { next_offset, .. },
            ) if *next_offset < watermarks.log_start => {
                *next_offset = watermarks.log_start;
                self.read_log(shared_state, watermarks.log_start);
            }
            (
                Ok(ShardResponse::Read(read_result)),
                CoordinatorState::Loading { next_offset, start_position, .. },
            ) => match read_result.records {
                ReadRecords::Slice { slice, .. } => {
                    *start_position = read_result.start_position;
                    self.send_storage_request(shared_state, ShardRequest::LoadSlice(slice));
                }
                // An append from before the reload may be pending above `high_watermark`, so
                // `ShardRequest::Sync` is sent to obtain the log end offset.
                _ => {
                    *next_offset = read_result.watermarks.high_watermark.max(*next_offset);
                    self.send_storage_request(shared_state, ShardRequest::Sync);
                }
            },
            (
                Ok(ShardResponse::SliceLoaded(bytes)),
                CoordinatorState::Loading { shard, next_offset, start_position },
            ) => {
                let mut replay_result = Ok(());
                let end_offset =
                    read_entries(bytes, *start_position, *next_offset, |header, log_entry| {
                        replay_result = replay_result.and(shard.replay_entry(header, log_entry))
                    })?;
                replay_result.map_err(|error| Error::Corrupt(error.to_string().into()))?;
                *next_offset = end_offset;
                self.read_log(shared_state, end_offset);
            }
            (response, _) => drop(response?),
        }
        Ok(())
    }

    fn activate_shard(
        &mut self,
        context: RuntimeContext<'_>,
        shared_state: &mut SharedCoordinatorState<T>,
    ) {
        if let CoordinatorState::Loading { shard, .. } =
            std::mem::replace(&mut self.state, CoordinatorState::Unloaded { retry_at: None })
        {
            self.state = CoordinatorState::Active(shard);
            self.next_deadline = Some(Duration::ZERO);
            self.with_shard(context, shared_state, |shard, shard_context| {
                shard.start_coordinator(shard_context)
            });
            std::mem::take(&mut self.queued_events)
                .into_iter()
                .for_each(|event| self.handle_event(context, shared_state, event));
        }
    }

    /// Unloads the coordinator with no `retry_at`, so that it is never reloaded. The deferred
    /// outputs of `in_flight_appends` are still sent.
    pub(super) fn stop_coordinator(
        &mut self,
        context: RuntimeContext<'_>,
        shared_state: &mut SharedCoordinatorState<T>,
    ) {
        match self.state {
            CoordinatorState::Active(_) => {
                self.poll(context, shared_state);
                self.unload_shard(shared_state, ResponseError::NotCoordinator, None);
            }
            CoordinatorState::Unloaded { retry_at: None } => {}
            _ => self.abort_and_unload(shared_state, ResponseError::NotCoordinator, None),
        }
    }

    /// Unloads the coordinator, and fails with `error_code` every output that waits for an append.
    pub(super) fn abort_and_unload(
        &mut self,
        shared_state: &mut SharedCoordinatorState<T>,
        error_code: ResponseError,
        retry_at: Option<Duration>,
    ) {
        self.load_id = shared_state.rng.u64(..);
        self.batches.clear();
        let deferred_outputs = self
            .in_flight_appends
            .drain(..)
            .flat_map(|append| append.deferred_outputs)
            .chain(self.deferred_outputs.drain(..));
        shared_state
            .outputs
            .extend(deferred_outputs.filter_map(|output| output.into_error(error_code)));
        self.unload_shard(shared_state, error_code, retry_at);
    }

    fn unload_shard(
        &mut self,
        shared_state: &mut SharedCoordinatorState<T>,
        error_code: ResponseError,
        retry_at: Option<Duration>,
    ) {
        self.next_deadline = retry_at;
        shared_state
            .outputs
            .extend(self.queued_events.drain(..).filter_map(|event| event.into_error(error_code)));
        if let CoordinatorState::Active(shard) =
            std::mem::replace(&mut self.state, CoordinatorState::Unloaded { retry_at })
        {
            shared_state.outputs.extend(shard.into_error_responses(error_code));
        }
    }
}
