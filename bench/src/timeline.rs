//! The clock, measurement window and stop flags of a run, which all of its concurrent loads share.

use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use nix::time::{ClockId, clock_gettime};
use uringlog_storage::raw::Clock;

use crate::stalls::StallLog;

pub(crate) fn to_nanos(duration: Duration) -> u64 {
    duration.as_nanos() as u64
}

/// Reads `CLOCK_MONOTONIC`, which is also the clock of the client drivers.
#[inline]
fn read_monotonic_ns() -> u64 {
    to_nanos(clock_gettime(ClockId::CLOCK_MONOTONIC).expect("Linux has CLOCK_MONOTONIC").into())
}

/// The start time of a run, on two clocks.
#[derive(Clone, Copy)]
pub(crate) struct StartTime {
    pub(crate) monotonic_ns: u64,
    pub(crate) unix_ms: i64,
}

/// Times are nanoseconds since `start_time`, which is set once all clients are ready.
#[derive(Default)]
pub(crate) struct RunTimeline {
    start_time: OnceLock<StartTime>,
    /// The start of the measurement window. `RunCoordinator` may lower `window_start_ns` and
    /// `window_end_ns`. No record is scheduled after `window_end_ns`.
    pub(crate) window_start_ns: AtomicU64,
    pub(crate) window_end_ns: AtomicU64,
    /// Whether disk usage has reached `log_bytes_max`. If true, fixed-rate producers stop even with
    /// scheduled records unsent.
    pub(crate) is_disk_limit_reached: AtomicBool,
    pub(crate) is_window_truncated: AtomicBool,
    /// The total time spent busy polling, which is excluded from the generator's CPU usage.
    pub(crate) busy_poll_ns: AtomicU64,
    pub(crate) stall_log: StallLog,
    is_stopped: AtomicBool,
}

impl RunTimeline {
    pub(crate) fn new(window_ns: Range<u64>) -> Self {
        Self {
            window_start_ns: window_ns.start.into(),
            window_end_ns: window_ns.end.into(),
            ..Self::default()
        }
    }

    pub(crate) fn start_clock(&self) {
        self.start_time.get_or_init(|| StartTime {
            monotonic_ns: read_monotonic_ns(),
            unix_ms: Clock::default().now().unix_ms,
        });
    }

    pub(crate) fn is_started(&self) -> bool {
        self.start_time.get().is_some()
    }

    /// Blocks until the run has started or stopped.
    #[inline]
    pub(crate) fn wait_for_start(&self) -> StartTime {
        *self.start_time.wait()
    }

    /// Returns the time since the start of the run, or 0 before the start.
    #[inline]
    pub(crate) fn get_elapsed_ns(&self) -> u64 {
        self.start_time.get().map_or(0, |start_time| read_monotonic_ns() - start_time.monotonic_ns)
    }

    pub(crate) fn get_window_ns(&self) -> Range<u64> {
        self.window_start_ns.load(Relaxed)..self.window_end_ns.load(Relaxed)
    }

    /// Requests that all threads of the run exit, including those in `wait_for_start`.
    pub(crate) fn stop_run(&self) {
        self.is_stopped.store(true, Relaxed);
        self.start_clock();
    }

    pub(crate) fn is_stopped(&self) -> bool {
        self.is_stopped.load(Relaxed)
    }
}
