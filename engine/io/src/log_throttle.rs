//! Rate limiting for log lines that a client or a retry loop can trigger without bound.

use std::time::Duration;

/// A rate limiter for the log lines of one kind of event.
///
/// The throttle reads no clock: each `now` argument is a monotonic time since a fixed origin.
#[derive(Clone, Copy, Debug)]
pub struct LogThrottle {
    window_duration: Duration,
    window_lines_max: u32,
    initial_delay: Duration,
    first_event_time: Option<Duration>,
    /// The start time of the current rate limit window. `None` until a line has been allowed.
    window_start_time: Option<Duration>,
    /// The number of events since `window_start_time`, including suppressed ones.
    window_event_count: u32,
}

impl LogThrottle {
    /// Creates a throttle that allows one line per `window_duration`.
    pub const fn new(window_duration: Duration) -> Self {
        Self {
            window_duration,
            window_lines_max: 1,
            initial_delay: Duration::ZERO,
            first_event_time: None,
            window_start_time: None,
            window_event_count: 0,
        }
    }

    /// Allows `window_lines_max` lines per window.
    pub const fn with_burst(self, window_lines_max: u32) -> Self {
        Self { window_lines_max, ..self }
    }

    /// Suppresses the events within `initial_delay` of the first event, so that a transient failure
    /// is not logged.
    pub const fn with_initial_delay(self, initial_delay: Duration) -> Self {
        Self { initial_delay, ..self }
    }

    /// Records an event at time `now`, and returns whether to log the event.
    pub fn try_acquire(&mut self, now: Duration) -> bool {
        self.first_event_time.get_or_insert(now);
        if self.get_time_since_first_event(now) < self.initial_delay {
            return false;
        }
        if self.window_start_time.is_none_or(|start_time| now >= start_time + self.window_duration)
        {
            self.window_start_time = Some(now);
            self.window_event_count = 0;
        }
        self.window_event_count = self.window_event_count.saturating_add(1);
        self.window_event_count <= self.window_lines_max
    }

    /// Returns whether the last recorded event was the first to exceed `window_lines_max` in its
    /// window.
    pub fn has_started_suppressing(&self) -> bool {
        self.window_event_count.checked_sub(1) == Some(self.window_lines_max)
    }

    /// Returns `now - first_event_time`, or zero if no event has been recorded since creation or
    /// [`reset`](Self::reset).
    pub fn get_time_since_first_event(&self, now: Duration) -> Duration {
        now.saturating_sub(self.first_event_time.unwrap_or(now))
    }

    /// Discards all recorded events. Returns whether `try_acquire` allowed any event, so that the
    /// caller logs a recovery only after a logged failure.
    pub fn reset(&mut self) -> bool {
        self.first_event_time = None;
        self.window_event_count = 0;
        self.window_start_time.take().is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_window_allows_one_burst() {
        let mut throttle = LogThrottle::new(Duration::from_secs(10)).with_burst(2);
        let mut logged_seconds = Vec::new();
        let mut first_suppressed_seconds = Vec::new();
        for second in 0..21 {
            if throttle.try_acquire(Duration::from_secs(second)) {
                logged_seconds.push(second);
            }
            if throttle.has_started_suppressing() {
                first_suppressed_seconds.push(second);
            }
        }
        assert_eq!(logged_seconds, [0, 1, 10, 11, 20]);
        assert_eq!(first_suppressed_seconds, [2, 12]);
    }

    #[test]
    fn only_persistent_failures_are_logged_and_at_a_limited_rate() {
        let mut throttle =
            LogThrottle::new(Duration::from_secs(30)).with_initial_delay(Duration::from_secs(3));
        assert!(!throttle.try_acquire(Duration::ZERO));
        assert!(!throttle.reset());
        let logged_seconds = (10..80).map(Duration::from_secs).filter_map(|now| {
            let is_logged = throttle.try_acquire(now);
            is_logged.then_some(throttle.get_time_since_first_event(now).as_secs())
        });
        assert_eq!(Vec::from_iter(logged_seconds), [3, 33, 63]);
        assert!(throttle.reset());
    }
}
