//! Each reactor thread's [`LogThrottle`]s for the log lines that clients can trigger.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use uringlog_io::LogThrottle;

const WINDOW_LINES_MAX: u32 = 20;
const THROTTLE_WINDOW: Duration = Duration::from_secs(10);

/// A category of log lines. Each category has its own `LogThrottle`, so that rate-limiting
/// `ConnectionClosed` lines does not suppress `AccessDenied` lines, or vice versa.
#[derive(Clone, Copy, Debug)]
pub(crate) enum LogCategory {
    ConnectionClosed,
    AccessDenied,
}

thread_local! {
    static CLOCK_ORIGIN: Instant = Instant::now();
    /// This thread's throttles, indexed by `LogCategory`.
    static THROTTLES: RefCell<[LogThrottle; 2]> =
        const { RefCell::new([LogThrottle::new(THROTTLE_WINDOW).with_burst(WINDOW_LINES_MAX); 2]) };
}

/// Returns whether this thread may log another line of `category`.
pub(crate) fn try_acquire_log_permit(category: LogCategory) -> bool {
    THROTTLES.with_borrow_mut(|throttles| {
        let throttle = &mut throttles[category as usize];
        let is_allowed = throttle.try_acquire(CLOCK_ORIGIN.with(Instant::elapsed));
        if throttle.has_started_suppressing() {
            tracing::warn!(
                "suppressing {category:?} log lines for up to {THROTTLE_WINDOW:?}: this reactor has logged {WINDOW_LINES_MAX}"
            );
        }
        is_allowed
    })
}
