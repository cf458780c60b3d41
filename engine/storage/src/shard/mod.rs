//! [`ShardState`] serves the partitions of one core. It reads no clock and takes no lock, so its
//! behavior is determined by its inputs.

mod commit;
mod maintenance;
mod migration;
#[cfg(test)]
mod permit_tests;
mod replicas;
mod scrub;

use std::cmp::Reverse;
use std::collections::HashMap;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use foldhash::fast::FixedState;
use uringlog_io::{Completion, FileSlice, Io, block_on, run_jobs};

use self::maintenance::MaintenanceSchedule;
pub use self::migration::PartitionExport;
pub use self::scrub::ScrubOptions;
use self::scrub::Scrubber;
use crate::error::Error;
use crate::ids::{Offset, PartitionId};
use crate::journal::{JournalSet, JournalWriter};
use crate::log::offset_map::compute_compaction_key_count;
use crate::log::{LogState, files};
use crate::node;
use crate::partition::context::{JobClass, JobResult, ShardContext};
use crate::partition::{Partition, PartitionGauges};
use crate::recovery::{RecoveredLog, RecoveryOptions, RecoveryOutcome, recover_partition};
use crate::request::{Ack, RequestId, ShardRequest, ShardResponse};
use crate::resources::{DiskSpaceMonitor, PermitKind};
use crate::time::ClockReading;
use crate::topic::PartitionSpec;

const RECOVERY_CONCURRENCY: usize = 16;
/// The default memory limit of a compaction pass, which equals that of Kafka's log cleaner.
pub const COMPACTION_BUFFER_BYTES: usize = 128 << 20;

/// The maximum number of timers that fire in one event loop iteration.
const TIMERS_PER_ITERATION_MAX: usize = 256;

/// The options of a [`ShardState`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ShardOptions {
    /// The directory that contains the shard's partitions and journal files.
    pub data_directory: Arc<Path>,
    /// The first of the 2^40 consecutive I/O tokens that the shard uses.
    pub first_token: u64,
    /// The seed of the journal file ids. It must be unique across shards and across runs.
    pub seed: u64,
    /// The size in bytes at which a journal file is rotated.
    pub journal_file_bytes: u64,
    /// The maximum total size of pending durable appends that use the journal regardless of the
    /// number of partitions.
    pub single_partition_journal_bytes: u64,
    /// The maximum time for which a partition postpones a checkpoint that would save recovery
    /// little work.
    pub checkpoint_delay_max: Duration,
    /// The maximum number of keys in one compaction pass. See [`compute_compaction_key_count`].
    pub compaction_key_count_max: usize,
    /// The number of aborted transactions in one page file of their index.
    pub abort_page_entry_count: usize,
    /// The interval between retention passes.
    pub retention_interval: Duration,
    /// The free disk space below which appends are rejected. The default is 256 MiB or 5% of the
    /// disk, whichever is smaller.
    pub min_free_bytes: Option<u64>,
    /// Whether the partitions are replicas in a cluster. If true, each partition starts as a
    /// follower.
    pub has_replicas: bool,
    /// The rate limit of the background verification of segments.
    pub scrub: ScrubOptions,
    /// Whether recovery of a standalone log skips the offsets of the complete batches in a torn
    /// tail.
    pub skips_torn_offsets: bool,
}

impl ShardOptions {
    /// Returns the default options for a shard of `data_directory`.
    pub fn new(data_directory: &Path) -> Self {
        Self {
            data_directory: data_directory.into(),
            first_token: 0,
            seed: uuid::Uuid::new_v4().as_u64_pair().1,
            journal_file_bytes: 32 << 20,
            single_partition_journal_bytes: 256 << 10,
            checkpoint_delay_max: Duration::from_secs(60),
            compaction_key_count_max: compute_compaction_key_count(COMPACTION_BUFFER_BYTES),
            abort_page_entry_count: 1024,
            retention_interval: Duration::from_secs(300),
            min_free_bytes: None,
            has_replicas: false,
            scrub: ScrubOptions::default(),
            skips_torn_offsets: true,
        }
    }
}

/// Serves a set of partitions, with no thread, lock or clock. In each iteration of its event loop,
/// the caller passes in [completions](Self::handle_completion) and
/// [requests](Self::handle_request), calls [`run_iteration`](Self::run_iteration), and polls the
/// [responses](Self::poll_response).
///
/// A request holds its memory until its response, so the caller must bound its outstanding
/// requests.
pub struct ShardState<T> {
    first_token: u64,
    /// The shard's partitions. The fixed hasher makes the iteration order deterministic, so that a
    /// simulation can be replayed.
    partitions: HashMap<PartitionId, Box<Partition<T>>, FixedState>,
    journal_writer: JournalWriter,
    single_partition_journal_bytes: u64,
    maintenance_schedule: MaintenanceSchedule,
    scrubber: Scrubber,
    /// The partitions whose state has changed since their due jobs were last started.
    dirty_partitions: Vec<PartitionId>,
    /// The partitions whose files are being created.
    pending_creations: foldhash::HashSet<PartitionId>,
    /// An upper bound on the generation of any journal entry of a removed partition.
    last_generation: u32,
    /// The id and `RecoveryOutcome` of each online partition whose files recovery modified.
    pub(crate) recovery_outcomes: Vec<(PartitionId, RecoveryOutcome)>,
    context: ShardContext<T>,
}

impl<T: RequestId> ShardState<T> {
    /// Recovers `partitions`, and returns the shard and each offline partition with its error. `io`
    /// must have no operation in flight.
    pub fn recover(
        io: &mut Io,
        options: &ShardOptions,
        partitions: impl IntoIterator<Item = PartitionSpec>,
        journals: &JournalSet,
        now: ClockReading,
    ) -> io::Result<(Self, Vec<(PartitionId, Error)>)> {
        let mut shard = Self {
            first_token: options.first_token,
            partitions: HashMap::default(),
            journal_writer: JournalWriter::new(
                options.data_directory.clone(),
                options.journal_file_bytes,
                options.seed,
            ),
            single_partition_journal_bytes: options.single_partition_journal_bytes,
            maintenance_schedule: MaintenanceSchedule::new(options.retention_interval),
            scrubber: Scrubber::new(options),
            dirty_partitions: Vec::new(),
            pending_creations: Default::default(),
            last_generation: journals.get_latest_generation(),
            recovery_outcomes: Vec::new(),
            context: ShardContext::new(
                options.first_token,
                options.compaction_key_count_max,
                options.abort_page_entry_count,
                options.checkpoint_delay_max,
                DiskSpaceMonitor::new(options.data_directory.clone(), options.min_free_bytes),
            ),
        };
        let run_recovery_job = async |disk: &_, spec: PartitionSpec| {
            (
                recover_partition(
                    disk,
                    &spec,
                    journals.get_partition_journal(spec.id),
                    RecoveryOptions {
                        now_ms: now.unix_ms,
                        is_replica: options.has_replicas,
                        skips_torn_offsets: options.skips_torn_offsets,
                    },
                )
                .await,
                spec,
            )
        };
        let mut offline_partitions = Vec::new();
        for (recovery_result, spec) in
            run_jobs(io, RECOVERY_CONCURRENCY, partitions, run_recovery_job)?
        {
            let log = recovery_result.map(|RecoveredLog { log, outcome }| {
                shard.recovery_outcomes.extend(outcome.map(|outcome| (spec.id, outcome)));
                log
            });
            offline_partitions.extend(log.as_ref().err().map(|error| (spec.id, error.clone())));
            shard.insert_partition(spec, log);
        }
        shard.set_time(now);
        if let Some(space_check_job) =
            shard.context.disk_space_monitor.create_check_job(now.monotonic)
        {
            shard.handle_space_check(block_on(io, async |disk| {
                space_check_job(disk.clone()).await
            })?);
        }
        Ok((shard, offline_partitions))
    }

    fn insert_partition(&mut self, spec: PartitionSpec, log: Result<LogState, Error>) {
        self.partitions.insert(spec.id, Box::new(Partition::new(spec, log)));
        self.context.partition_count = self.partitions.len();
    }

    /// Returns the base offset of the next append to partition `id`, or the error that would reject
    /// the append. The result is valid until the next request, completion or iteration.
    pub(crate) fn get_next_offset(&self, id: PartitionId) -> Result<Offset, Error> {
        let partition = self.partitions.get(&id).ok_or(Error::UnknownPartition)?;
        let offset = partition.get_next_offset()?;
        self.context
            .check_accepts_appends(partition.get_spec().config.uses_reserve)
            .map(|()| offset)
    }

    pub(crate) fn has_reached(
        &self,
        id: PartitionId,
        offset: Offset,
        ack: Ack,
    ) -> Result<bool, Error> {
        self.partitions.get(&id).ok_or(Error::UnknownPartition)?.has_reached(offset, ack)
    }

    /// Sets the shard's clock to `now` for subsequent calls.
    pub fn set_time(&mut self, now: ClockReading) {
        self.context.now = now;
    }

    /// Handles `request` for partition `id`. Appends to one partition keep their order.
    pub fn handle_request(&mut self, request_id: T, id: PartitionId, request: ShardRequest) {
        let is_mutating = !matches!(
            request,
            ShardRequest::Read(_) | ShardRequest::CancelRead | ShardRequest::FindOffset(_)
        );
        match (self.partitions.get_mut(&id), request) {
            (_, ShardRequest::LoadSlice(slice)) => self.load_slice(request_id, slice),
            (Some(partition), request) => {
                partition.handle_request(&mut self.context, request_id, request);
                partition.assert_invariants();
                if is_mutating && partition.mark_dirty() {
                    self.dirty_partitions.push(id);
                }
            }
            (None, ShardRequest::Create(spec)) => self.create_partition(request_id, *spec),
            (None, ShardRequest::CreateReplica(spec, origin)) => {
                self.create_replica(request_id, *spec, origin)
            }
            (None, ShardRequest::CancelRead) => {}
            (None, _) => self.context.send_response(request_id, Err(Error::UnknownPartition)),
        }
    }

    /// Handles the completion of an I/O operation that the shard submitted.
    pub fn handle_completion(&mut self, completion: Completion) {
        let queue_index = (completion.token - self.first_token) >> 32;
        self.context.job_queues[queue_index as usize].handle_completion(completion);
        self.apply_job_results();
    }

    /// Returns whether `token` belongs to one of the shard's jobs on which no append depends.
    pub fn is_background_token(&self, token: u64) -> bool {
        let queue_index = token.wrapping_sub(self.first_token) >> 32;
        (JobClass::Seek as u64..=JobClass::Compaction as u64).contains(&queue_index)
    }

    /// Fires timers, and submits the writes, syncs and reads that are due.
    pub fn run_iteration(&mut self, io: &mut Io) {
        self.fire_timers();
        self.run_maintenance();
        self.drive_scrub();
        self.check_fd_pressure();
        loop {
            self.drive_partitions();
            self.drive_journal();
            // A job can complete without any I/O, and its result can make more jobs due.
            if !self.apply_job_results() && self.dirty_partitions.is_empty() {
                break;
            }
        }
        self.context.job_queues.iter_mut().for_each(|job_queue| job_queue.submit_ops(io));
    }

    /// Returns the next response that is ready, with its request id.
    pub fn poll_response(&mut self) -> Option<(T, Result<ShardResponse, Error>)> {
        self.context.responses.pop_front()
    }

    /// Returns the monotonic time at which the next iteration is due, even without new input.
    pub fn next_deadline(&self) -> Option<Duration> {
        [
            self.get_timer_deadline(),
            self.get_maintenance_deadline(),
            self.context.disk_space_monitor.next_deadline(),
            self.get_scrub_deadline(),
            self.journal_writer.next_deadline(),
        ]
        .into_iter()
        .flatten()
        .min()
    }

    fn get_timer_deadline(&self) -> Option<Duration> {
        self.context.timers.peek().map(|Reverse((deadline, ..))| *deadline)
    }

    /// Rejects further appends, and starts to sync and checkpoint every partition.
    pub fn close(&mut self) {
        self.context.is_closing = true;
        let partition_ids: Vec<_> = self.partitions.keys().copied().collect();
        partition_ids
            .into_iter()
            .for_each(|id| self.update_partition(id, |partition, _| partition.request_flush()));
    }

    /// Returns whether the `cleanup.policy` of partition `id` includes `compact`.
    pub(crate) fn is_compacted(&self, id: PartitionId) -> bool {
        self.partitions.get(&id).is_some_and(|partition| partition.get_spec().config.is_compacted())
    }

    /// Returns the gauges of every partition.
    pub fn collect_gauges(&self) -> Vec<PartitionGauges> {
        self.partitions.values().map(|partition| partition.collect_gauges()).collect()
    }

    /// Returns whether no partition is dirty and no job is in flight. After `close`, `true` means
    /// that the shutdown is complete.
    pub fn is_idle(&self) -> bool {
        self.dirty_partitions.is_empty()
            && self.context.job_queues.iter().all(|job_queue| job_queue.is_idle())
    }

    /// Returns whether every accepted batch is synced in its segment.
    pub fn is_synced(&self) -> bool {
        self.partitions.values().all(|partition| partition.is_synced())
    }

    /// Runs `apply_update` on partition `id` if it exists, and marks the partition dirty.
    fn update_partition(
        &mut self,
        id: PartitionId,
        apply_update: impl FnOnce(&mut Partition<T>, &mut ShardContext<T>),
    ) {
        if let Some(partition) = self.partitions.get_mut(&id) {
            apply_update(partition, &mut self.context);
            partition.assert_invariants();
            if partition.mark_dirty() {
                self.dirty_partitions.push(id);
            }
        }
    }

    fn fire_timers(&mut self) {
        for _ in 0..TIMERS_PER_ITERATION_MAX {
            if self
                .get_timer_deadline()
                .is_some_and(|deadline| deadline <= self.context.now.monotonic)
                && let Some(Reverse((_, id, timer))) = self.context.timers.pop()
            {
                self.update_partition(id, |partition, context| {
                    partition.handle_timer(context, timer)
                });
            } else {
                break;
            }
        }
    }

    fn drive_partitions(&mut self) {
        // Partitions in a permit wait queue start their jobs before `dirty_partitions`.
        for permit_kind in PermitKind::ALL {
            while let Some(id) = self.context.get_permit_pool(permit_kind).pop_waiter() {
                // A partition that was truncated or recreated keeps its old `wait_queue` entry,
                // although its `PermitState` may no longer be `Queued`.
                if let Some(partition) = self.partitions.get_mut(&id)
                    && partition.dequeue_permit_request(permit_kind)
                {
                    partition.start_due_jobs(&mut self.context);
                }
            }
        }
        let mut dirty_partitions = std::mem::take(&mut self.dirty_partitions);
        for id in dirty_partitions.drain(..) {
            let Some(partition) = self.partitions.get_mut(&id) else { continue };
            partition.clear_dirty();
            match partition.get_ready_removal_request_id() {
                Some(request_id) => self.remove_partition(request_id, id),
                None => partition.start_due_jobs(&mut self.context),
            }
        }
        self.dirty_partitions = dirty_partitions;
    }

    /// Applies the results of all completed jobs. Returns whether any job had completed.
    fn apply_job_results(&mut self) -> bool {
        let mut has_results = false;
        while let Some(job_result) =
            self.context.job_queues.iter_mut().find_map(|job_queue| job_queue.pop_result())
        {
            has_results = true;
            match job_result {
                JobResult::Partition(id, event) => {
                    self.update_partition(id, |partition, context| {
                        partition.handle_event(context, event)
                    });
                }
                JobResult::Seek(id, request_id, seek_result) => {
                    self.context.finish_seek_job(id);
                    if !self.partitions.contains_key(&id) {
                        self.context.send_response(request_id, Err(Error::UnknownPartition));
                    }
                    self.update_partition(id, |partition, context| {
                        partition.finish_seek(context, request_id, *seek_result)
                    });
                }
                JobResult::PartitionCreated(request_id, creation_result) => {
                    let (spec, log) = *creation_result;
                    self.pending_creations.remove(&spec.id);
                    let result = log.map(|log| self.insert_partition(spec, Ok(log)));
                    self.finish_background_job(request_id, result);
                }
                JobResult::SliceLoaded(request_id, response) => {
                    self.context.send_response(request_id, response)
                }
                JobResult::PartitionRemoved(request_id, result) => {
                    self.finish_background_job(request_id, result)
                }
                JobResult::Journal(event) => self.handle_journal_event(event),
                JobResult::DiskSpaceChecked(space_result) => self.handle_space_check(space_result),
                JobResult::RangeVerified(verification_result) => {
                    let (step, result) = *verification_result;
                    self.finish_verify_step(step, result);
                }
                JobResult::CleanupFinished => {}
            }
        }
        has_results
    }

    fn load_slice(&mut self, request_id: T, FileSlice { file, position, length, .. }: FileSlice) {
        self.context.spawn_job(JobClass::InternalRead, async move |disk| {
            let response = match disk.read(&file, position, length).await {
                Ok(bytes) if bytes.len() == length => Ok(ShardResponse::SliceLoaded(bytes)),
                Ok(bytes) => {
                    let reason = format!(
                        "read {} of {length} bytes at position {position} of a segment",
                        bytes.len()
                    );
                    Err(Error::Corrupt(reason.into()))
                }
                Err(error) => Err(Error::Unavailable(format!("a read failed: {error}").into())),
            };
            JobResult::SliceLoaded(request_id, response)
        });
    }

    fn create_partition(&mut self, request_id: T, spec: PartitionSpec) {
        if self.context.disk_space_monitor.is_full() {
            return self.context.send_response(request_id, Err(Error::DiskFull));
        }
        self.pending_creations.insert(spec.id);
        self.context.spawn_job(JobClass::Background, async move |disk| {
            let mut log = LogState::new(spec.id, Offset(0), &spec.config);
            let log =
                files::create_partition_directory(&disk, &spec.path, &mut log).await.map(|()| log);
            if log.is_err() {
                // If the removal also fails, the next startup removes the directory, because the
                // topic's creation was not committed.
                let _ = files::remove_partition_directory(&disk, &spec.path).await;
            }
            JobResult::PartitionCreated(request_id, Box::new((spec, log)))
        });
    }

    fn remove_partition(&mut self, request_id: T, id: PartitionId) {
        let Some(partition) = self.partitions.remove(&id) else { return };
        debug_assert!(!partition.has_any_permit(), "removing the partition would leak a permit");
        self.context.partition_count = self.partitions.len();

        let partition_path = partition.get_spec().path.clone();
        let retains_files = partition.retains_files();
        self.last_generation = self.last_generation.max(partition.get_generation());
        // Close the partition's files first, so that their disk blocks are freed by the job's
        // unlink and not on the event loop.
        drop(partition);
        self.context.evict_partition(id);
        self.context.spawn_job(JobClass::Background, async move |disk| {
            let result = if retains_files {
                node::quarantine_replica(&disk, &partition_path, id).await
            } else {
                files::remove_partition_directory(&disk, &partition_path).await
            };
            JobResult::PartitionRemoved(request_id, result)
        });
    }

    fn finish_background_job(&mut self, request_id: T, result: io::Result<()>) {
        let response = result.map_err(|error| match error.into() {
            Error::Failed(reason) => Error::Unavailable(reason),
            disk_full_error => disk_full_error,
        });
        self.context.send_response(request_id, response.map(|()| ShardResponse::Completed));
    }
}
