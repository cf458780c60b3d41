//! Rate limiters for client quotas. The connections that share a quota share one limiter, on any reactor.
//!
//! A limiter is a token bucket, stored as `consumed_until_ns`: the time up to which the recorded
//! bytes have consumed the rate. As in Kafka, an idle client accumulates a burst of
//! `quota.window.num - 1` windows, and a client that exceeds its rate is throttled until
//! `consumed_until_ns`.

use std::collections::HashMap;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use uringlog_cluster::access::{QuotaEntity, QuotaType};

use crate::settings::Settings;

/// Unused limiters are evicted when `limiters.len()` reaches both `EVICTION_THRESHOLD_MIN` and
/// `2 * retained_limiter_count`.
const EVICTION_THRESHOLD_MIN: usize = 1024;

#[derive(Debug)]
pub(crate) struct RateLimiter {
    bytes_per_second: f64,
    burst_window: Duration,
    creation_time: Instant,
    consumed_until_ns: AtomicI64,
}

impl RateLimiter {
    fn get_elapsed_ns(&self) -> i64 {
        self.creation_time.elapsed().as_nanos() as i64
    }

    /// Advances `consumed_until_ns` by `byte_count / bytes_per_second`, and returns the throttle
    /// time.
    pub(crate) fn record_bytes(&self, byte_count: usize) -> Duration {
        let now_ns = self.get_elapsed_ns();
        let cost_ns = (byte_count as f64 / self.bytes_per_second * 1e9) as i64;
        let add_cost = |consumed_until_ns: i64| {
            consumed_until_ns
                .max(now_ns - self.burst_window.as_nanos() as i64)
                .saturating_add(cost_ns)
        };
        let previous_consumed_until_ns = self.consumed_until_ns.update(Relaxed, Relaxed, add_cost);
        Duration::from_millis(
            (add_cost(previous_consumed_until_ns).saturating_sub(now_ns) / 1_000_000)
                .clamp(0, i32::MAX.into()) as u64,
        )
    }

    /// Returns the byte limit of one fetch: `bytes_per_second` times `burst_window`, or times 1 s
    /// if that is longer. The limit bounds the throttle time that one fetch can cause.
    pub(crate) fn get_fetch_bytes_max(&self) -> usize {
        (self.bytes_per_second * self.burst_window.as_secs_f64().max(1.0)) as usize
    }

    fn is_fully_refilled(&self) -> bool {
        self.consumed_until_ns.load(Relaxed)
            <= self.get_elapsed_ns() - self.burst_window.as_nanos() as i64
    }
}

/// The key of a shared `RateLimiter`. The `u64` is `bytes_per_second.to_bits()`, so that a changed
/// quota gets a new limiter.
type RateLimiterKey = (QuotaEntity, QuotaType, u64);

#[derive(Default)]
struct RegistryState {
    limiters: HashMap<RateLimiterKey, Arc<RateLimiter>>,
    /// The number of limiters that the last eviction retained.
    retained_limiter_count: usize,
}

#[derive(Default)]
pub(crate) struct RateLimiterRegistry(Mutex<RegistryState>);

impl RateLimiterRegistry {
    pub(crate) fn get_or_create_limiter(
        &self,
        settings: &Settings,
        bytes_per_second: f64,
        entity: QuotaEntity,
        quota_type: QuotaType,
    ) -> Arc<RateLimiter> {
        let RegistryState { limiters, retained_limiter_count } =
            &mut *self.0.lock().expect("the rate limiter registry mutex is not poisoned");
        if limiters.len() >= EVICTION_THRESHOLD_MIN.max(2 * *retained_limiter_count) {
            limiters.retain(|_, limiter| {
                Arc::strong_count(limiter) > 1 || !limiter.is_fully_refilled()
            });
            *retained_limiter_count = limiters.len();
        }
        let window_count = settings.quota_window_count;
        let window_seconds = settings.quota_window_seconds;
        let burst_window = Duration::from_secs(((window_count - 1) * window_seconds).into());
        let create_limiter = || {
            Arc::new(RateLimiter {
                bytes_per_second,
                burst_window,
                creation_time: Instant::now(),
                consumed_until_ns: i64::MIN.into(),
            })
        };
        limiters
            .entry((entity, quota_type, bytes_per_second.to_bits()))
            .or_insert_with(create_limiter)
            .clone()
    }
}
