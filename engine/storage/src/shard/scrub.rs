//! Background verification of a shard's segments, one step at a time.
//!
//! The scrub reads every synced byte with `O_DIRECT`, so it checks the device and not the page
//! cache, and evicts nothing. It runs in bursts, which bound its rate, and pauses between passes.
//! Requested verifications have priority, and are not rate limited.

use std::io;
use std::ops::Range;
use std::time::Duration;

use super::{ShardOptions, ShardState};
use crate::ids::{LogOffsetMetadata, PartitionId};
use crate::partition::context::{JobClass, JobResult};
use crate::partition::{ScrubCounters, VerifyReason, VerifyStep, VerifyTask};
use crate::request::RequestId;

/// The delay from startup to the first scrub pass in standalone mode. A cluster node has no delay,
/// so that a corrupt replica is replaced before it is elected leader.
const INITIAL_SCRUB_DELAY: Duration = Duration::from_secs(30);
/// The minimum number of bytes that a verification step adds to `consumed_bytes`, which accounts
/// for opening a file.
const STEP_COST_BYTES_MIN: u64 = 64 << 10;
/// The number of bytes that each partition adds to `consumed_bytes`, which bounds the number of
/// empty partitions in one burst.
const PARTITION_COST_BYTES: u64 = 4 << 10;

/// The rate limit of a shard's scrub.
#[derive(Clone, Copy, Debug)]
pub struct ScrubOptions {
    /// The number of bytes that one burst reads. 0 disables the scrub.
    pub burst_bytes: u64,
    /// The time from the start of one burst to the start of the next.
    pub burst_interval: Duration,
    /// The time from the start of a pass's last burst to the start of the next pass.
    pub pass_interval: Duration,
}

impl Default for ScrubOptions {
    /// Returns a rate limit of one 64 MiB burst every 300 s, which minimizes the wakeups of an idle
    /// embedded event loop.
    fn default() -> Self {
        let interval = Duration::from_secs(300);
        Self { burst_bytes: 64 << 20, burst_interval: interval, pass_interval: interval }
    }
}

impl ScrubOptions {
    /// Returns options for bursts of 1 MiB at `bytes_per_second`. A `bytes_per_second` of 0
    /// disables the scrub.
    pub fn with_rate(bytes_per_second: u64, pass_interval: Duration) -> Self {
        let burst_bytes = if bytes_per_second == 0 { 0 } else { 1 << 20 };
        let burst_interval =
            Duration::from_secs_f64(burst_bytes as f64 / bytes_per_second.max(1) as f64);
        Self { burst_bytes, burst_interval, pass_interval }
    }
}

pub(super) struct Scrubber {
    options: ScrubOptions,
    start_delay: Duration,
    /// The seed that selects the first partition of a scrub pass, so that frequent restarts do not
    /// always scrub the same partitions.
    seed: u64,
    /// The partitions that the current scrub pass has not started to verify.
    remaining_partition_ids: Vec<PartitionId>,
    current_task: Option<VerifyTask>,
    is_step_running: bool,
    /// The time at which the next scrub burst is due. `None` until the first event loop iteration.
    next_burst_deadline: Option<Duration>,
    /// The start time of the scrub burst in progress.
    burst_start_time: Option<Duration>,
    /// The bytes counted against `burst_bytes` in the current burst, including the excess of the
    /// previous burst.
    consumed_bytes: u64,
}

impl Scrubber {
    pub(super) fn new(options: &ShardOptions) -> Self {
        let start_delay = if options.has_replicas { Duration::ZERO } else { INITIAL_SCRUB_DELAY };
        Self {
            options: options.scrub,
            start_delay: start_delay.min(options.scrub.pass_interval),
            seed: options.seed,
            remaining_partition_ids: Vec::new(),
            current_task: None,
            is_step_running: false,
            next_burst_deadline: None,
            burst_start_time: None,
            consumed_bytes: 0,
        }
    }

    /// Ends the burst in progress, and schedules the next burst `min_interval` after `burst_start_time`,
    /// or later if `consumed_bytes` exceeds `burst_bytes`.
    fn end_burst(&mut self, min_interval: Duration) {
        let burst_count = (self.consumed_bytes / self.options.burst_bytes) as u32;
        let interval = min_interval.max(self.options.burst_interval * burst_count);
        self.consumed_bytes %= self.options.burst_bytes;
        self.next_burst_deadline =
            self.burst_start_time.take().map(|start_time| start_time + interval);
    }
}

impl<T: RequestId> ShardState<T> {
    /// Returns the shard's counts of scrubbed bytes and detected corrupt ranges.
    pub fn get_scrub_counters(&self) -> ScrubCounters {
        self.context.scrub_counters
    }

    /// Sets [`ScrubOptions::burst_interval`], and so the rate limit of the scrub.
    pub fn set_scrub_interval(&mut self, burst_interval: Duration) {
        self.scrubber.options.burst_interval = burst_interval;
    }

    /// Sets whether other replicas have a copy of partition `id`. If `is_redundant` is true,
    /// corruption takes the partition offline, and [`Self::get_replica_position`] fails. Otherwise
    /// only the reads of the corrupt range fail.
    pub fn set_redundant(&mut self, id: PartitionId, is_redundant: bool) {
        self.update_partition(id, |partition, context| {
            partition.set_redundancy(context, is_redundant)
        });
    }

    pub(super) fn get_scrub_deadline(&self) -> Option<Duration> {
        if self.context.is_closing || self.scrubber.is_step_running {
            return None;
        }
        if self.context.verification_requests.is_empty() {
            self.scrubber.next_burst_deadline
        } else {
            Some(Duration::ZERO)
        }
    }

    /// Starts the next step of a task in `verification_requests`, or else of the scrub if a burst
    /// is due. Does nothing while `is_step_running` is true.
    #[inline]
    pub(super) fn drive_scrub(&mut self) {
        if self.context.is_closing || self.scrubber.is_step_running {
            return;
        }
        if let Some(task) = self.context.verification_requests.pop_front() {
            // `task` is dropped while its segments are being replaced. If the corrupt bytes remain,
            // the next failed scan requests the verification again.
            if !self.is_replacing_segments(task.partition_id) {
                self.start_verify_step(task);
            }
            return;
        }
        let now = self.context.now.monotonic;
        let scrubber = &mut self.scrubber;
        if scrubber.options.burst_bytes > 0
            && *scrubber.next_burst_deadline.get_or_insert(now + scrubber.start_delay) <= now
        {
            self.continue_burst(now);
        }
    }

    fn continue_burst(&mut self, now: Duration) {
        let scrubber = &mut self.scrubber;
        let is_between_passes =
            scrubber.current_task.is_none() && scrubber.remaining_partition_ids.is_empty();
        if scrubber.burst_start_time.is_none() && is_between_passes {
            scrubber.remaining_partition_ids = self.partitions.keys().copied().collect();
            let first_partition_index = scrubber.seed % self.partitions.len().max(1) as u64;
            scrubber.remaining_partition_ids.rotate_left(first_partition_index as usize);
        }
        scrubber.burst_start_time.get_or_insert(now);
        let ScrubOptions { burst_bytes, burst_interval, pass_interval } = scrubber.options;
        while !self.scrubber.is_step_running {
            let Some(task) = self.take_scrub_task() else {
                return self.scrubber.end_burst(pass_interval);
            };
            if self.scrubber.consumed_bytes >= burst_bytes
                || self.is_replacing_segments(task.partition_id)
            {
                self.scrubber.current_task = Some(task);
                return self.scrubber.end_burst(burst_interval);
            }
            self.start_verify_step(task);
        }
    }

    /// Returns the unfinished task of the current pass, or else a task for the next partition.
    fn take_scrub_task(&mut self) -> Option<VerifyTask> {
        let scrubber = &mut self.scrubber;
        while scrubber.current_task.is_none() {
            let partition = self.partitions.get(&scrubber.remaining_partition_ids.pop()?);
            scrubber.current_task = partition.map(|partition| partition.create_scrub_task());
            scrubber.consumed_bytes += PARTITION_COST_BYTES;
        }
        scrubber.current_task.take()
    }

    fn is_replacing_segments(&self, id: PartitionId) -> bool {
        self.partitions.get(&id).is_some_and(|partition| partition.is_replacing_segments())
    }

    /// Starts the next step of `task`, unless `task` is complete or its partition has been removed.
    fn start_verify_step(&mut self, task: VerifyTask) {
        let Some(partition) = self.partitions.get(&task.partition_id) else { return };
        let Some(mut step) = partition.create_verify_step(&mut self.context, task) else { return };
        self.scrubber.is_step_running = true;
        self.context.spawn_job(JobClass::Background, async move |disk| {
            let result = step.verify_next_range(&disk).await;
            JobResult::RangeVerified(Box::new((step, result)))
        });
    }

    pub(super) fn finish_verify_step(
        &mut self,
        step: VerifyStep,
        result: io::Result<Range<LogOffsetMetadata>>,
    ) {
        self.scrubber.is_step_running = false;
        let VerifyTask { partition_id, reason, .. } = step.task;
        let verified_bytes = result.as_ref().map_or(0, |verified_range| {
            verified_range.end.position - verified_range.start.position
        });
        let mut remaining_task = None;
        self.update_partition(partition_id, |partition, context| {
            remaining_task = Some(partition.finish_verify_step(context, step, result));
        });
        match reason {
            VerifyReason::Requested => self.context.verification_requests.extend(remaining_task),
            VerifyReason::Scrub => {
                self.context.scrub_counters.scrubbed_bytes += verified_bytes;
                self.scrubber.consumed_bytes += verified_bytes.max(STEP_COST_BYTES_MIN);
                self.scrubber.current_task = remaining_task;
            }
        }
    }
}
