//! Enforces `max.waiting.fetch.partitions`: the number of partitions in one reactor's fetch sessions.

use std::time::Duration;

use uringlog_io::LogThrottle;

const WARNING_INTERVAL: Duration = Duration::from_secs(10);
const EVICTION_INTERVAL: Duration = Duration::from_millis(250);

pub(crate) struct WaitingFetchLimiter {
    partition_count_max: usize,
    partition_count: usize,
    /// Whether `try_acquire` has failed since the last eviction.
    has_rejected_session: bool,
    next_eviction_time: Duration,
    log_throttle: LogThrottle,
}

impl WaitingFetchLimiter {
    pub(crate) fn new(partition_count_max: usize) -> Self {
        Self {
            partition_count_max,
            partition_count: 0,
            has_rejected_session: false,
            next_eviction_time: Duration::ZERO,
            log_throttle: LogThrottle::new(WARNING_INTERVAL),
        }
    }

    /// Reserves `partition_count` partitions for a fetch session. Returns false if the total would exceed
    /// `partition_count_max`.
    pub(crate) fn try_acquire(&mut self, partition_count: usize, now: Duration) -> bool {
        let has_capacity = self.partition_count + partition_count <= self.partition_count_max;
        self.has_rejected_session |= !has_capacity;
        if has_capacity {
            self.partition_count += partition_count;
        } else if self.log_throttle.try_acquire(now) {
            tracing::warn!(
                "responding to fetches without waiting: fetch sessions hold {} partitions, and {partition_count} more would exceed max.waiting.fetch.partitions={}",
                self.partition_count,
                self.partition_count_max
            );
        }
        has_capacity
    }

    /// Returns whether the reactor must evict its idle fetch sessions now, to admit a rejected one.
    #[inline]
    pub(crate) fn poll_eviction(&mut self, now: Duration) -> bool {
        let is_due = self.has_rejected_session && now >= self.next_eviction_time;
        if is_due {
            self.has_rejected_session = false;
            self.next_eviction_time = now + EVICTION_INTERVAL;
        }
        is_due
    }

    /// Returns the fraction of `partition_count_max` that is reserved.
    pub(crate) fn get_utilization(&self) -> f32 {
        self.partition_count as f32 / self.partition_count_max as f32
    }

    pub(crate) fn release(&mut self, partition_count: usize) {
        self.partition_count -= partition_count;
    }
}
