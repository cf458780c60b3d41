//! The state that the partitions of a shard share: the current time, job queues, timers, resources
//! and the response queue. A partition affects the shard only through this context.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::io;
use std::ops::Range;
use std::time::Duration;

use foldhash::HashMap;
use uringlog_io::{Disk, DiskSpace, File, JobSet};

use super::corruption::{ScrubCounters, VerifyStep, VerifyTask};
use super::read::SeekResult;
use super::state::append_queue::WriteResult;
use super::state::checkpointer::CheckpointerResult;
use super::state::compactor::CompactionStep;
use super::state::durability::SyncResult;
use crate::error::Error;
use crate::ids::{LogOffsetMetadata, Offset, PartitionId};
use crate::journal::JournalEvent;
use crate::log::LogState;
use crate::log::truncate::TruncationResult;
use crate::request::{RequestId, ShardResponse};
use crate::resources::{DiskSpaceMonitor, FdPressure, FileCache, PermitKind, PermitPool};
use crate::time::ClockReading;
use crate::topic::PartitionSpec;

/// The class of a shard's job. Each class has its own queue and concurrency limit, so that one
/// class cannot delay another.
#[derive(Clone, Copy)]
pub(crate) enum JobClass {
    /// Writes, syncs, checkpoints, segment swaps and journal jobs. The limit in
    /// `JOB_CONCURRENCY_LIMITS` is `usize::MAX`, because partitions and the journal writer limit
    /// their own concurrency.
    Partition,
    /// The reads on which an append can wait: those for a follower or a loading coordinator.
    InternalRead,
    /// Other reads, and offset lookups.
    Seek,
    /// The creation and removal of partitions, and background verification.
    Background,
    /// The scans and rewrites of a compaction pass, which a permit limits.
    Compaction,
}

/// The maximum number of concurrent jobs of each [`JobClass`].
const JOB_CONCURRENCY_LIMITS: [usize; 5] = [usize::MAX, 32, 32, 16, usize::MAX];

/// The result of a job of class [`JobClass::Partition`] or [`JobClass::Compaction`] that belongs to
/// one partition.
pub(crate) enum PartitionEvent {
    WriteFinished(WriteResult),
    WritebackFinished,
    SyncFinished(SyncResult),
    CheckpointFinished(CheckpointerResult),
    TruncationFinished(TruncationResult),
    CompactionAdvanced(CompactionStep),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum PartitionTimer {
    RetryWrite,
    RetrySync,
    Sync,
    Checkpoint,
}

pub(crate) enum JobResult<T> {
    Partition(PartitionId, PartitionEvent),
    Seek(PartitionId, T, Box<SeekResult>),
    PartitionCreated(T, Box<(PartitionSpec, io::Result<LogState>)>),
    SliceLoaded(T, Result<ShardResponse, Error>),
    PartitionRemoved(T, io::Result<()>),
    Journal(JournalEvent),
    DiskSpaceChecked(io::Result<(File, DiskSpace)>),
    RangeVerified(Box<(VerifyStep, io::Result<Range<LogOffsetMetadata>>)>),
    /// The result of a cleanup job, which changes no state.
    CleanupFinished,
}

/// A partition's notification to the journal writer of which journal entries can be deleted.
#[derive(Clone, Copy)]
pub(crate) enum JournalRelease {
    /// The partition's journal entries that end at or before the given offset can be deleted.
    UpToOffset(Offset),
    /// The partition will never sync again, so its entries must be kept for the next recovery.
    RetainForRecovery,
}

pub(crate) struct ShardContext<T> {
    pub(crate) now: ClockReading,
    pub(crate) partition_count: usize,
    pub(crate) compaction_key_count_max: usize,
    pub(crate) abort_page_entry_count: usize,
    pub(crate) checkpoint_delay_max: Duration,
    pub(crate) file_cache: FileCache,
    pub(crate) disk_space_monitor: DiskSpaceMonitor,
    pub(crate) fd_pressure: FdPressure,
    pub(crate) is_closing: bool,
    /// The partitions whose journal tails are queued for the next journal commit.
    pub(crate) journal_commit_queue: VecDeque<PartitionId>,
    /// The number of in-flight syncs on which an append's acknowledgment depends.
    pub(crate) foreground_sync_count: usize,
    /// The replicas whose positions have changed since they were last polled.
    pub(crate) changed_replicas: Vec<PartitionId>,
    pub(crate) journal_releases: Vec<(PartitionId, JournalRelease)>,
    /// The tasks from `request_verification`, which have priority over the periodic scrub.
    pub(crate) verification_requests: VecDeque<VerifyTask>,
    pub(crate) scrub_counters: ScrubCounters,
    /// The number of queued and running seek jobs of each partition that has any.
    pub(crate) seek_counts: HashMap<PartitionId, usize>,
    /// The files of deleted segments that a fetch still references. The last `close` frees the disk
    /// blocks and can block, so the shard holds a reference to each file and closes it in a job.
    pub(crate) deferred_closes: Vec<File>,
    /// One job queue for each [`JobClass`].
    pub(crate) job_queues: [JobSet<'static, JobResult<T>>; 5],
    pub(crate) responses: VecDeque<(T, Result<ShardResponse, Error>)>,
    pub(crate) timers: BinaryHeap<Reverse<(Duration, PartitionId, PartitionTimer)>>,
    permit_pools: [PermitPool; 3],
}

impl<T: RequestId> ShardContext<T> {
    pub(crate) fn new(
        first_token: u64,
        compaction_key_count_max: usize,
        abort_page_entry_count: usize,
        checkpoint_delay_max: Duration,
        disk_space_monitor: DiskSpaceMonitor,
    ) -> Self {
        let create_job_queue = |queue_index| {
            JobSet::new(
                first_token + ((queue_index as u64) << 32),
                JOB_CONCURRENCY_LIMITS[queue_index],
            )
        };
        Self {
            now: ClockReading::default(),
            partition_count: 0,
            compaction_key_count_max,
            abort_page_entry_count,
            checkpoint_delay_max,
            file_cache: FileCache::default(),
            disk_space_monitor,
            fd_pressure: FdPressure::new(),
            is_closing: false,
            journal_commit_queue: VecDeque::new(),
            foreground_sync_count: 0,
            changed_replicas: Vec::new(),
            journal_releases: Vec::new(),
            verification_requests: VecDeque::new(),
            scrub_counters: ScrubCounters::default(),
            seek_counts: HashMap::default(),
            deferred_closes: Vec::new(),
            job_queues: std::array::from_fn(create_job_queue),
            responses: VecDeque::new(),
            timers: BinaryHeap::new(),
            permit_pools: PermitKind::ALL.map(PermitPool::new),
        }
    }

    pub(crate) fn send_response(&mut self, request_id: T, response: Result<ShardResponse, Error>) {
        self.responses.push_back((request_id, response));
    }

    pub(crate) fn check_accepts_appends(&self, uses_disk_reserve: bool) -> Result<(), Error> {
        match (self.is_closing, self.disk_space_monitor.is_full() && !uses_disk_reserve) {
            (true, _) => Err(Error::Closed),
            (_, true) => Err(Error::DiskFull),
            _ => Ok(()),
        }
    }

    /// Removes the segment at `base_offset` of partition `id` from `file_cache`, before its files
    /// are unlinked.
    pub(crate) fn evict_segment(&mut self, id: PartitionId, base_offset: Offset) {
        let [log_file, ..] = self.file_cache.remove(id, base_offset);
        self.deferred_closes.extend(log_file.filter(File::is_shared));
    }

    /// Removes every segment of partition `id` from `file_cache`.
    pub(crate) fn evict_partition(&mut self, id: PartitionId) {
        for base_offset in self.file_cache.list_base_offsets(id) {
            self.evict_segment(id, base_offset);
        }
    }

    pub(crate) fn spawn_journal_job(
        &mut self,
        job: impl AsyncFnOnce(Disk) -> JournalEvent + 'static,
    ) {
        self.spawn_job(JobClass::Partition, async move |disk| JobResult::Journal(job(disk).await));
    }

    pub(crate) fn get_permit_pool(&mut self, permit_kind: PermitKind) -> &mut PermitPool {
        &mut self.permit_pools[permit_kind as usize]
    }

    pub(crate) fn set_timer(&mut self, delay: Duration, id: PartitionId, timer: PartitionTimer) {
        self.timers.push(Reverse((self.now.monotonic + delay, id, timer)));
    }

    pub(crate) fn spawn_partition_job(
        &mut self,
        id: PartitionId,
        job: impl AsyncFnOnce(Disk) -> PartitionEvent + 'static,
    ) {
        self.spawn_job(JobClass::Partition, async move |disk| {
            JobResult::Partition(id, job(disk).await)
        });
    }

    pub(crate) fn spawn_compaction_job(
        &mut self,
        id: PartitionId,
        job: impl AsyncFnOnce(Disk) -> PartitionEvent + 'static,
    ) {
        self.spawn_job(JobClass::Compaction, async move |disk| {
            JobResult::Partition(id, job(disk).await)
        });
    }

    pub(crate) fn spawn_seek_job(
        &mut self,
        id: PartitionId,
        request_id: T,
        job_class: JobClass,
        job: impl AsyncFnOnce(Disk) -> SeekResult + 'static,
    ) {
        let job = async move |disk| JobResult::Seek(id, request_id, Box::new(job(disk).await));
        *self.seek_counts.entry(id).or_default() += 1;
        self.spawn_job(job_class, job);
    }

    pub(crate) fn finish_seek_job(&mut self, id: PartitionId) {
        if let Some(seek_count @ 2..) = self.seek_counts.remove(&id) {
            self.seek_counts.insert(id, seek_count - 1);
        }
    }

    pub(crate) fn spawn_job(
        &mut self,
        job_class: JobClass,
        job: impl AsyncFnOnce(Disk) -> JobResult<T> + 'static,
    ) {
        self.job_queues[job_class as usize].spawn(|disk| async move { job(disk).await });
    }
}
