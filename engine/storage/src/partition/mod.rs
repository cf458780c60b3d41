//! The runtime state and request handlers of one partition in a shard.
//!
//! A batch is *staged* when it is assigned offsets, *written* when it is in the page cache, and
//! *synced* when its segment is on the disk. The high watermark is the written end, limited by the
//! first batch that must be durable and is not yet, and in a cluster by the other replicas. The
//! last stable offset is the high watermark, limited by the first unstable transaction. Only a
//! truncation decreases any of these offsets. [`invariants`] asserts their order.
//!
//! [`Partition`] owns the components in [`state`], whose fields are private. Each other submodule
//! handles one kind of request, by calling the components' methods. Requests, job results and
//! timers only change state; [`Partition::start_due_jobs`] then starts the jobs that are due.

mod append;
mod checkpoint;
pub(crate) mod context;
mod corruption;
mod gauges;
mod invariants;
mod lookup;
mod migration;
mod read;
mod replication;
mod segment_replacement;
mod state;

use std::io;

use self::context::{JournalRelease, PartitionEvent, PartitionTimer, ShardContext};
pub use self::corruption::ScrubCounters;
pub(crate) use self::corruption::{VerifyReason, VerifyStep, VerifyTask};
pub use self::gauges::PartitionGauges;
use self::state::append_queue::AppendQueue;
use self::state::checkpointer::Checkpointer;
use self::state::compactor::Compactor;
use self::state::corruption::CorruptionState;
use self::state::durability::DurabilityState;
use self::state::exclusive::ExclusiveState;
use self::state::health::PartitionHealth;
use self::state::pipeline_guard::PipelinedBatchGuard;
use self::state::reads::ReadState;
use self::state::replica::ReplicaState;
pub use self::state::replica::{IsrProgress, LeaderOffsets, ReplicaPosition, ReplicaRole};
use self::state::truncation::PendingTruncation;
use crate::error::{Error, ReplicationError};
use crate::ids::{LogOffsetMetadata, Offset, Watermarks};
use crate::log::LogState;
use crate::request::{Ack, FetchIsolation, RequestId, ShardRequest, ShardResponse};
use crate::resources::PermitKind;
use crate::topic::PartitionSpec;

pub(crate) struct Partition<T> {
    spec: PartitionSpec,
    /// The log state, including the batches that are staged but not yet written.
    log: LogState,
    health: PartitionHealth,
    high_watermark: LogOffsetMetadata,
    appends: AppendQueue<T>,
    pipeline_guard: PipelinedBatchGuard,
    durability: DurabilityState<T>,
    read_state: ReadState<T>,
    exclusive: ExclusiveState<T>,
    checkpointer: Checkpointer<T>,
    compactor: Compactor,
    /// The pending truncation, from its request until its response.
    truncation: Option<PendingTruncation<T>>,
    /// The replication state. `None` in standalone mode.
    replica: Option<Box<ReplicaState<T>>>,
    corruption_state: CorruptionState,
    /// Whether the partition is in the shard's `dirty_partitions`.
    is_dirty: bool,
    /// Whether the partition is about to move to another shard, which cancels its compaction and
    /// postpones its checkpoint.
    is_exporting: bool,
    /// The request that removes the partition once its jobs have ended.
    removal_request_id: Option<T>,
    /// Whether removal of the partition quarantines its files instead of deleting them.
    retains_files: bool,
}

impl<T: RequestId> Partition<T> {
    /// Creates a partition from `log`, which must be fully synced and checkpointed. If `log` is an
    /// error, the partition is offline.
    pub(crate) fn new(spec: PartitionSpec, log: Result<LogState, Error>) -> Self {
        let (mut log, health) = match log {
            Ok(log) => (log, PartitionHealth::Serving),
            Err(error) => {
                let empty_log = LogState::new(spec.id, Offset(0), &spec.config);
                (empty_log, PartitionHealth::Offline(error))
            }
        };
        let log_end = log.get_end_boundary();
        let high_watermark = log.durable_high_watermark.unwrap_or(log_end);
        log.transactions.remove_stable_transactions(high_watermark.offset);
        let replica = create_replica_state(&log);
        // Initialize `last_rejection` to `NotLeader`, because a cluster node may have rejected
        // batches before this replica existed.
        let last_rejection = replica.is_some().then(|| ReplicationError::NotLeader.into());
        Self {
            spec,
            health,
            high_watermark,
            appends: AppendQueue::new(log_end),
            pipeline_guard: PipelinedBatchGuard::new(last_rejection),
            durability: DurabilityState::new(log_end),
            read_state: ReadState::new(log.generation),
            exclusive: ExclusiveState::new(),
            checkpointer: Checkpointer::new(&log),
            compactor: Compactor::default(),
            truncation: None,
            replica,
            corruption_state: CorruptionState::default(),
            is_dirty: false,
            is_exporting: false,
            removal_request_id: None,
            retains_files: false,
            log,
        }
    }

    pub(crate) fn handle_request(
        &mut self,
        context: &mut ShardContext<T>,
        request_id: T,
        request: ShardRequest,
    ) {
        match (&mut self.truncation, &request) {
            (Some(truncation), ShardRequest::CancelRead) => {
                truncation.cancel_deferred_request(request_id)
            }
            (None, ShardRequest::Trim(offset)) => {
                if self.exclusive.defer_trim(request_id, *offset) {
                    return;
                }
            }
            (_, ShardRequest::Remove) | (None, _) => {}
            (Some(truncation), _) => return truncation.defer_request(request_id, request),
        }
        if let Err(error) = self.dispatch_request(context, request_id, request) {
            context.send_response(request_id, Err(error));
        }
    }

    /// Runs the handler of `request`. If the result is `Err`, the caller must send the response;
    /// otherwise the handler sends it.
    #[inline(always)]
    fn dispatch_request(
        &mut self,
        context: &mut ShardContext<T>,
        request_id: T,
        request: ShardRequest,
    ) -> Result<(), Error> {
        match request {
            ShardRequest::CancelRead => self.read_state.cancel_read(request_id),
            ShardRequest::Remove if self.removal_request_id.is_none() => {
                self.removal_request_id = Some(request_id);
                self.set_health(context, PartitionHealth::Offline(Error::UnknownPartition));
            }
            ShardRequest::Configure(config) => {
                self.spec.config = config;
                self.run_maintenance(context);
                context.send_response(request_id, Ok(ShardResponse::Completed));
            }
            _ if self.health.is_offline() => self.health.check_writable()?,
            ShardRequest::GetSize => context
                .send_response(request_id, Ok(ShardResponse::Size(self.log.get_size_bytes()))),
            ShardRequest::DescribeProducers => {
                let producer_descriptions =
                    self.log.producers.describe_producers(&self.log.transactions);
                context
                    .send_response(request_id, Ok(ShardResponse::Producers(producer_descriptions)));
            }
            ShardRequest::Truncate(offset) => {
                self.request_truncation(context, request_id, offset)?
            }
            ShardRequest::Verify(offset) => {
                self.request_verification(context, offset..offset.plus(1));
                context.send_response(request_id, Ok(ShardResponse::Completed));
            }
            _ if self.is_follower() => return Err(ReplicationError::NotLeader.into()),
            ShardRequest::Sync => self.wait_for_sync(context, request_id, None)?,
            ShardRequest::SyncProducer(id) => {
                self.wait_for_sync(context, request_id, self.log.producers.get_end_offset(id))?
            }
            ShardRequest::AppendFromZero(batch) => {
                self.append_from_sequence_zero(context, request_id, batch)?
            }
            ShardRequest::Append { batch, ack } => {
                self.append_batch(context, request_id, batch, ack, ack == Ack::Durable)?
            }
            ShardRequest::AppendReplicated(batch) => {
                self.append_batch(context, request_id, batch, Ack::Written, true)?
            }
            ShardRequest::Trim(offset) => self.handle_trim(context, request_id, offset)?,
            ShardRequest::Read(request) => self.handle_read(context, request_id, request)?,
            ShardRequest::FindOffset(query) => self.find_offset(context, request_id, query),
            ShardRequest::FindEpochEnd(epoch) => self.find_epoch_end(context, request_id, epoch),
            ShardRequest::Create(_)
            | ShardRequest::CreateReplica(..)
            | ShardRequest::Remove
            | ShardRequest::LoadSlice(_) => {
                let reason = format!("partition {} already exists", self.spec.path.display());
                return Err(Error::Unavailable(reason.into()));
            }
        }
        Ok(())
    }

    pub(crate) fn handle_event(&mut self, context: &mut ShardContext<T>, event: PartitionEvent) {
        match event {
            PartitionEvent::WriteFinished(result) => self.finish_write(context, result),
            PartitionEvent::WritebackFinished => self.durability.finish_writeback(),
            PartitionEvent::SyncFinished(result) => self.finish_sync(context, result),
            PartitionEvent::CheckpointFinished(result) => {
                self.finish_checkpointer_job(context, result)
            }
            PartitionEvent::TruncationFinished(result) => self.finish_truncation(context, result),
            PartitionEvent::CompactionAdvanced(step) => self.finish_compaction_step(context, step),
        }
    }

    pub(crate) fn handle_timer(&mut self, context: &mut ShardContext<T>, timer: PartitionTimer) {
        match timer {
            PartitionTimer::RetryWrite => self.appends.handle_retry_timer(),
            PartitionTimer::RetrySync => self.durability.handle_retry_timer(),
            PartitionTimer::Sync => self.durability.handle_sync_timer(),
            PartitionTimer::Checkpoint => self.checkpointer.handle_timer(context, &self.log),
        }
    }

    /// Requests a sync and a checkpoint of the whole log.
    pub(crate) fn request_flush(&mut self) {
        self.durability.request_sync();
        self.checkpointer.request_checkpoint();
    }

    /// Runs the periodic maintenance: producer expiration, retention and the scheduling of
    /// compaction.
    pub(crate) fn run_maintenance(&mut self, context: &ShardContext<T>) {
        self.log.expire_producers(context.now.unix_ms, self.spec.config.producer_expiration_ms);
        self.apply_retention(context, true);
        self.schedule_compaction(context);
    }

    pub(crate) fn start_due_jobs(&mut self, context: &mut ShardContext<T>) {
        self.drive_compaction(context);
        if self.health.can_modify_files() && !self.exclusive.is_truncating() {
            self.start_write(context);
            self.drive_checkpointer(context);
            self.durability.start_sync_if_due(
                context,
                &self.spec,
                self.appends.get_written_end(),
                self.exclusive.get_captured_recovery_point(),
            );
            self.start_truncation(context);
        }
        if self.read_state.record_log_start(self.log.start_offset) && self.truncation.is_none() {
            self.complete_delayed_reads(context);
        }
        self.report_position_change(context);
        self.assert_invariants();
    }

    pub(crate) fn get_spec(&self) -> &PartitionSpec {
        &self.spec
    }

    /// Returns [`LogState::generation`], which each truncation increments.
    pub(crate) fn get_generation(&self) -> u32 {
        self.log.generation
    }

    /// Sets `is_dirty`. Returns `true` if it was clear, in which case the shard must add the
    /// partition to `dirty_partitions`.
    pub(crate) fn mark_dirty(&mut self) -> bool {
        !std::mem::replace(&mut self.is_dirty, true)
    }

    pub(crate) fn clear_dirty(&mut self) {
        self.is_dirty = false;
    }

    /// Returns the id of the removal request, once no job modifies the partition's files.
    pub(crate) fn get_ready_removal_request_id(&self) -> Option<T> {
        self.removal_request_id.filter(|_| !self.has_running_job())
    }

    /// Makes a later removal quarantine the files instead of deleting them.
    pub(crate) fn retain_files(&mut self) {
        self.retains_files = true;
    }

    pub(crate) fn retains_files(&self) -> bool {
        self.retains_files
    }

    /// Returns the base offset of the next append, or the error that would reject the append.
    pub(crate) fn get_next_offset(&self) -> Result<Offset, Error> {
        self.health.check_writable()?;
        match &self.truncation {
            None => Ok(self.log.get_end_boundary().offset),
            Some(truncation) => Err(self.build_truncating_error(truncation.get_offset())),
        }
    }

    #[cold]
    fn build_truncating_error(&self, offset: Offset) -> Error {
        let path = self.spec.path.display();
        Error::Unavailable(format!("{path} is being truncated to offset {offset}").into())
    }

    /// Returns whether the record at `offset` has reached the durability level `ack`. Fails if
    /// `offset` is at or above the log end offset, or if `health.get_waiter_error()` returns an
    /// error.
    pub(crate) fn has_reached(&self, offset: Offset, ack: Ack) -> Result<bool, Error> {
        let acked_offset = match ack {
            Ack::Written => self.appends.get_written_end().offset,
            Ack::Durable => self.durability.get_durable_offset(),
        };
        if offset < acked_offset {
            return Ok(true);
        }
        if offset >= self.log.get_end_boundary().offset {
            return Err(Error::OffsetOutOfRange(self.get_watermarks()));
        }
        self.health.get_waiter_error().map_or(Ok(false), Err)
    }

    /// Removes the partition from the wait queue for a permit of `permit_kind`. Returns whether it was
    /// queued.
    pub(crate) fn dequeue_permit_request(&mut self, permit_kind: PermitKind) -> bool {
        match permit_kind {
            PermitKind::Sync => self.durability.dequeue_permit_request(),
            PermitKind::Checkpoint => self.checkpointer.dequeue_permit_request(),
            PermitKind::Compaction => self.compactor.dequeue_permit_request(),
        }
    }

    pub(crate) fn has_any_permit(&self) -> bool {
        self.durability.has_permit()
            || self.checkpointer.has_permit()
            || self.compactor.has_permit()
    }

    /// Returns whether a job that modifies the partition's files is in progress.
    fn has_running_job(&self) -> bool {
        self.appends.is_writing()
            || self.durability.is_syncing()
            || self.durability.is_journaling()
            || self.exclusive.is_job_running()
            || !self.compactor.is_idle()
    }

    /// Returns whether every accepted batch is synced in its segment.
    pub(crate) fn is_synced(&self) -> bool {
        self.durability.get_synced_end() == self.log.get_end_boundary()
    }

    pub(crate) fn collect_gauges(&self) -> PartitionGauges {
        let has_no_fault =
            self.health.is_serving() && self.corruption_state.get_ranges().is_empty();
        PartitionGauges {
            id: self.spec.id,
            log_start_offset: self.log.start_offset,
            high_watermark: self.high_watermark.offset,
            size_bytes: self.log.get_size_bytes(),
            is_healthy: has_no_fault || self.removal_request_id.is_some(),
            follower_lag: self.get_follower_lag(),
        }
    }

    fn get_watermarks(&self) -> Watermarks {
        let log_start = self.log.start_offset;
        Watermarks {
            log_start,
            high_watermark: self.high_watermark.offset.max(log_start),
            last_stable: self.get_visible_end(FetchIsolation::LastStable).offset.max(log_start),
        }
    }

    /// Returns the end of the batches that a read with `isolation` may return.
    fn get_visible_end(&self, isolation: FetchIsolation) -> LogOffsetMetadata {
        match (isolation, self.log.transactions.get_first_unstable_boundary()) {
            (FetchIsolation::Written, _) => self.appends.get_written_end(),
            (FetchIsolation::LastStable, Some(start)) => start.min(self.high_watermark),
            _ => self.high_watermark,
        }
    }

    /// Makes the partition read-only, after `operation` has left the state of its files unknown.
    fn mark_failed(&mut self, context: &mut ShardContext<T>, operation: &str, error: &io::Error) {
        let reason = format!("{operation} in {} failed: {error}", self.spec.path.display());
        if self.health.can_modify_files() {
            tracing::error!("{reason}; the partition rejects writes until a restart");
            self.set_health(context, PartitionHealth::Failed(reason.into()));
        }
    }

    /// Sets `health`, which must not be `Serving`, and fails all pending appends, trims and reads,
    /// and a truncation that has not started.
    fn set_health(&mut self, context: &mut ShardContext<T>, health: PartitionHealth) {
        let Some(error) = health.get_waiter_error() else { return };
        self.fail_waiters(context, &error);
        self.checkpointer.fail_trims(context, &error);
        // Abort a captured checkpoint, because the log may never be synced up to its recovery
        // point.
        self.abort_captured_checkpoint(context);
        self.durability.clear_journal_tail();
        if health.is_stalled() {
            // Request a sync although the written batches have no waiters, because they become
            // readable only once they are durable.
            self.durability.request_sync();
        } else {
            self.appends.discard_staged_extents();
            let journal_release = match self.removal_request_id {
                Some(_) => JournalRelease::UpToOffset(Offset(i64::MAX)),
                None => JournalRelease::RetainForRecovery,
            };
            context.journal_releases.push((self.spec.id, journal_release));
        }
        if let Some(read_error) = health.get_delayed_read_error() {
            self.read_state.fail_delayed_reads(context, &read_error);
        }
        self.health = health;
        if let Err(rejection) = self.health.check_writable() {
            self.abort_truncation(context, rejection);
        }
    }
}

/// Returns the initial replica state for `log`, or `None` in standalone mode.
fn create_replica_state<T: RequestId>(log: &LogState) -> Option<Box<ReplicaState<T>>> {
    let durable_high_watermark = log.durable_high_watermark?;
    Some(Box::new(ReplicaState::new(durable_high_watermark, log.get_end_boundary())))
}
