//! Detects that file descriptors are nearly exhausted.
//!
//! A written partition keeps a descriptor until its next checkpoint, which opens more files, and
//! the segment files of readers are cached. So once open files exceed two thirds of
//! `RLIMIT_NOFILE`, or an open fails, the shard clears its file cache, and each partition syncs and
//! closes its files.

use std::io;
use std::time::Duration;

use uringlog_io::descriptors;

/// The time for which `FdPressure::is_active` remains true after descriptors were last exhausted.
const PRESSURE_DURATION: Duration = Duration::from_secs(5);
const RELEASE_INTERVAL: Duration = Duration::from_millis(100);

pub(crate) struct FdPressure {
    open_file_count_max: u64,
    pressure_end_time: Duration,
    next_release_deadline: Duration,
    has_open_failed: bool,
}

impl FdPressure {
    pub(crate) fn new() -> Self {
        Self {
            open_file_count_max: descriptors::get_fd_limit() / 3 * 2,
            pressure_end_time: Duration::ZERO,
            next_release_deadline: Duration::ZERO,
            has_open_failed: false,
        }
    }

    pub(crate) fn is_active(&self, now: Duration) -> bool {
        now < self.pressure_end_time
    }

    /// Returns whether `is_active` is true at `now`, or the number of open files exceeds half of
    /// `open_file_count_max`.
    pub(crate) fn is_imminent(&self, now: Duration) -> bool {
        self.is_active(now) || descriptors::get_open_file_count() > self.open_file_count_max / 2
    }

    /// Returns whether `error` indicates file descriptor exhaustion, and sets `has_open_failed` if
    /// so.
    pub(crate) fn record_exhaustion_error(&mut self, error: &io::Error) -> bool {
        let is_exhausted = descriptors::is_fd_exhausted(error);
        self.has_open_failed |= is_exhausted;
        is_exhausted
    }

    /// Returns whether an open has failed since the last call, or the number of open files exceeds
    /// `open_file_count_max`.
    #[inline]
    pub(crate) fn poll_exhaustion(&mut self) -> bool {
        std::mem::take(&mut self.has_open_failed)
            || descriptors::get_open_file_count() > self.open_file_count_max
    }

    /// Starts or extends the pressure period. Returns whether the partitions must release their
    /// files now, which is true at most once per [`RELEASE_INTERVAL`].
    pub(crate) fn start_pressure_period(&mut self, now: Duration) -> bool {
        if !self.is_active(now) {
            tracing::warn!(
                limit = descriptors::get_fd_limit(),
                "file descriptors are nearly exhausted, so writes are slower and may be rejected; raise the limit (ulimit -n)"
            );
        }
        self.pressure_end_time = now + PRESSURE_DURATION;
        let is_release_due = now >= self.next_release_deadline;
        if is_release_due {
            self.next_release_deadline = now + RELEASE_INTERVAL;
        }
        is_release_due
    }
}
