//! Monitors free disk space. Appends are rejected below `log.min.free.bytes`, which reserves space
//! for the writes in flight and for checkpoints, without which no segment can be deleted.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use uringlog_io::{Disk, DiskSpace, File, OpenMode};

use crate::ballast;

/// The default for `log.min.free.bytes`, unless 5% of the disk is smaller.
const RESERVE_BYTES: u64 = 256 << 20;
/// The interval between free space checks while there are appends or the disk is full.
const CHECK_INTERVAL: Duration = Duration::from_millis(500);

pub(crate) struct DiskSpaceMonitor {
    data_directory: Arc<Path>,
    directory_file: Option<File>,
    reserve_bytes: Option<u64>,
    is_full: bool,
    /// Whether `is_full` became false in the last check, in which case the ballast file may need to
    /// be recreated.
    has_space_recovered: bool,
    /// The number of appended bytes after which a free space check is due before
    /// `next_check_deadline`.
    append_budget_bytes: u64,
    is_check_requested: bool,
    is_check_running: bool,
    next_check_deadline: Duration,
}

impl DiskSpaceMonitor {
    pub(crate) fn new(data_directory: Arc<Path>, reserve_bytes: Option<u64>) -> Self {
        Self {
            data_directory,
            directory_file: None,
            reserve_bytes,
            is_full: false,
            has_space_recovered: false,
            append_budget_bytes: 0,
            is_check_requested: true,
            is_check_running: false,
            next_check_deadline: Duration::ZERO,
        }
    }

    pub(crate) fn is_full(&self) -> bool {
        self.is_full
    }

    pub(crate) fn record_append(&mut self, size_bytes: u64) {
        self.append_budget_bytes = self.append_budget_bytes.saturating_sub(size_bytes);
        self.request_check();
    }

    /// Makes a check due at the first `create_check_job` call from `next_check_deadline` on.
    pub(crate) fn request_check(&mut self) {
        self.is_check_requested = true;
    }

    /// Returns `next_check_deadline` if `is_full` is true and no check is running. While `is_full`
    /// is false, only `request_check` triggers a check.
    pub(crate) fn next_deadline(&self) -> Option<Duration> {
        (self.is_full && !self.is_check_running).then_some(self.next_check_deadline)
    }

    /// Returns the job that checks the free space, if a check is due at `now`.
    pub(crate) fn create_check_job(
        &mut self,
        now: Duration,
    ) -> Option<impl AsyncFnOnce(Disk) -> io::Result<(File, DiskSpace)> + use<>> {
        let is_check_due = (self.is_check_requested && self.append_budget_bytes == 0)
            || ((self.is_check_requested || self.is_full) && now >= self.next_check_deadline);
        if !is_check_due || std::mem::replace(&mut self.is_check_running, true) {
            return None;
        }
        self.is_check_requested = false;
        self.next_check_deadline = now + CHECK_INTERVAL;
        let data_directory = self.data_directory.clone();
        let directory_file = self.directory_file.clone();
        let has_space_recovered = std::mem::take(&mut self.has_space_recovered);
        Some(async move |disk: Disk| {
            let directory_file = match directory_file {
                Some(directory_file) => directory_file,
                None => disk.open(&data_directory, OpenMode::Read).await?,
            };
            if has_space_recovered {
                ballast::create_file_if_missing(&disk, &data_directory).await?;
            }
            let disk_space =
                ballast::check_disk_space(&disk, &data_directory, &directory_file).await?;
            Ok((directory_file, disk_space))
        })
    }

    /// Applies the `result` of a free space check. Returns whether `is_full` changed from false to
    /// true.
    pub(crate) fn finish_check(&mut self, result: io::Result<(File, DiskSpace)>) -> bool {
        self.is_check_running = false;
        // A failed free space check leaves `is_full` unchanged. A write that fails with `ENOSPC`
        // still loses no data.
        let Ok((directory_file, DiskSpace { free_bytes, total_bytes })) = result else {
            return false;
        };
        let reserve_bytes = self.reserve_bytes.unwrap_or(RESERVE_BYTES.min(total_bytes / 20));
        let was_full = std::mem::replace(&mut self.is_full, free_bytes < reserve_bytes);
        self.has_space_recovered = was_full && !self.is_full;
        // `append_budget_bytes` is 1/64 of the free bytes above `reserve_bytes / 2`, because other
        // shards and the journal write to the same disk.
        self.append_budget_bytes = free_bytes.saturating_sub(reserve_bytes / 2) / 64;
        self.directory_file = Some(directory_file);
        match (was_full, self.is_full) {
            (false, true) => tracing::warn!(
                "the disk of {} has {free_bytes} bytes free, below the reserve of {reserve_bytes} \
                 bytes (log.min.free.bytes); appends are rejected until space is freed",
                self.data_directory.display()
            ),
            (true, false) => {
                tracing::info!(
                    "the disk of {} has {free_bytes} bytes free; appends are accepted again",
                    self.data_directory.display()
                )
            }
            _ => {}
        }
        self.is_full && !was_full
    }
}
