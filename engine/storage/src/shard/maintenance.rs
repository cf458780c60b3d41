//! A shard's periodic tasks: applying retention, closing deleted files, and checking free disk
//! space and the open file count.

use std::io;
use std::time::Duration;

use uringlog_io::{DiskSpace, File};

use super::ShardState;
use crate::ids::PartitionId;
use crate::partition::context::{JobClass, JobResult};
use crate::request::RequestId;

/// The maximum delay from startup to the first retention pass, which equals Kafka's initial delay.
const INITIAL_RETENTION_DELAY: Duration = Duration::from_secs(30);
/// The maximum number of partitions that one iteration applies retention to.
const PARTITIONS_PER_ITERATION_MAX: usize = 128;
const DEFERRED_CLOSE_INTERVAL: Duration = Duration::from_millis(250);

pub(super) struct MaintenanceSchedule {
    retention_interval: Duration,
    /// The time of the next retention pass. `None` until the first event loop iteration.
    next_retention_deadline: Option<Duration>,
    remaining_partition_ids: Vec<PartitionId>,
    next_close_deadline: Duration,
}

impl MaintenanceSchedule {
    pub(super) fn new(retention_interval: Duration) -> Self {
        Self {
            retention_interval,
            next_retention_deadline: None,
            remaining_partition_ids: Vec::new(),
            next_close_deadline: Duration::ZERO,
        }
    }
}

impl<T: RequestId> ShardState<T> {
    pub(super) fn get_maintenance_deadline(&self) -> Option<Duration> {
        let retention_deadline = if self.maintenance_schedule.remaining_partition_ids.is_empty() {
            self.maintenance_schedule.next_retention_deadline
        } else {
            Some(Duration::ZERO)
        };
        let close_deadline = (!self.context.deferred_closes.is_empty())
            .then_some(self.maintenance_schedule.next_close_deadline);
        retention_deadline
            .into_iter()
            .chain(close_deadline)
            .min()
            .filter(|_| !self.context.is_closing)
    }

    pub(super) fn run_maintenance(&mut self) {
        let now = self.context.now.monotonic;
        let schedule = &mut self.maintenance_schedule;
        if self.context.is_closing {
            return;
        }
        if *schedule
            .next_retention_deadline
            .get_or_insert(now + schedule.retention_interval.min(INITIAL_RETENTION_DELAY))
            <= now
            && schedule.remaining_partition_ids.is_empty()
        {
            schedule.next_retention_deadline = Some(now + schedule.retention_interval);
            schedule.remaining_partition_ids = self.partitions.keys().copied().collect();
        }
        for _ in 0..PARTITIONS_PER_ITERATION_MAX {
            let Some(partition_id) = self.maintenance_schedule.remaining_partition_ids.pop() else {
                break;
            };
            self.update_partition(partition_id, |partition, context| {
                partition.run_maintenance(context)
            });
        }
        if !self.context.deferred_closes.is_empty()
            && self.maintenance_schedule.next_close_deadline <= now
        {
            self.maintenance_schedule.next_close_deadline = now + DEFERRED_CLOSE_INTERVAL;
            let unused_files: Vec<_> =
                self.context.deferred_closes.extract_if(.., |file| !file.is_shared()).collect();
            for file in unused_files {
                self.context.spawn_job(JobClass::Background, async move |disk| {
                    // The segment is deleted, so a write error reported by the close is irrelevant.
                    let _ = disk.close(file).await;
                    JobResult::CleanupFinished
                });
            }
        }
        if self.journal_writer.take_space_check_request(now) {
            self.context.disk_space_monitor.request_check();
        }
        if let Some(space_check_job) = self.context.disk_space_monitor.create_check_job(now) {
            self.context.spawn_job(JobClass::Partition, async move |disk| {
                JobResult::DiskSpaceChecked(space_check_job(disk).await)
            });
        }
    }

    #[inline]
    pub(super) fn check_fd_pressure(&mut self) {
        if self.context.fd_pressure.poll_exhaustion() {
            self.release_files();
        }
    }

    #[cold]
    fn release_files(&mut self) {
        self.context.file_cache.clear();
        if self.context.fd_pressure.start_pressure_period(self.context.now.monotonic) {
            for partition_id in Vec::from_iter(self.partitions.keys().copied()) {
                self.update_partition(partition_id, |partition, _| {
                    partition.close_files_if_synced();
                    partition.request_sync();
                });
            }
        }
    }

    pub(super) fn handle_space_check(&mut self, result: io::Result<(File, DiskSpace)>) {
        if self.context.disk_space_monitor.finish_check(result) {
            self.maintenance_schedule.next_retention_deadline = Some(self.context.now.monotonic);
        }
    }
}
