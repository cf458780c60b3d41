//! The monotonic and wall clocks. A shard reads no clock: its caller passes in a [`ClockReading`].

use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use nix::sys::time::TimeSpec;
use nix::time::ClockId;

/// One reading of the monotonic clock and the wall clock.
#[derive(Clone, Copy, Debug, Default)]
pub struct ClockReading {
    /// The monotonic time since an arbitrary fixed origin, used for deadlines.
    pub monotonic: Duration,
    /// The Unix time in milliseconds, used for record timestamps.
    pub unix_ms: i64,
}

/// The system's monotonic and wall clocks.
#[derive(Clone, Copy, Debug)]
pub struct Clock(Instant);

impl Default for Clock {
    fn default() -> Self {
        Self(Instant::now())
    }
}

impl Clock {
    /// Reads the monotonic clock and the wall clock.
    pub fn now(&self) -> ClockReading {
        ClockReading { monotonic: self.get_monotonic_time(), unix_ms: get_unix_ms() }
    }

    pub(crate) fn get_monotonic_time(&self) -> Duration {
        self.0.elapsed()
    }
}

#[inline]
pub(crate) fn get_unix_ms() -> i64 {
    let time_since_epoch = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    time_since_epoch.as_secs() as i64 * 1000 + i64::from(time_since_epoch.subsec_millis())
}

/// A cache of the wall-clock time. Reading `CLOCK_REALTIME` costs as much as staging a record, so
/// the cache is refreshed only after a tick of the cheaper `CLOCK_REALTIME_COARSE`.
#[derive(Default)]
pub(crate) struct CachedClock(Option<(TimeSpec, i64)>);

impl CachedClock {
    #[inline]
    pub(crate) fn get_unix_ms(&mut self) -> i64 {
        let coarse_time = ClockId::CLOCK_REALTIME_COARSE.now().expect("Linux has this clock");
        match self.0 {
            Some((cached_coarse_time, unix_ms)) if cached_coarse_time == coarse_time => unix_ms,
            _ => self.0.insert((coarse_time, get_unix_ms())).1,
        }
    }
}
