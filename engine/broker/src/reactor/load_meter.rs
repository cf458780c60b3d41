//! Measures the fraction of its core's capacity that a reactor uses.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use uringlog_io::Io;

/// The estimated rate at which a kernel worker copies a write into the page cache. The workers run
/// on the reactor's core, but their CPU time is not part of the reactor thread's.
const WORKER_WRITE_BYTES_PER_SECOND: f32 = 1e9;
/// The fraction of the time for which a reactor must be runnable to count as saturated, although
/// other threads take a part of its core.
const SATURATED_RUNNABLE_FRACTION: f32 = 0.9;
/// The CPU usage below which a reactor does not count as saturated.
const SATURATED_CPU_FRACTION_MIN: f32 = 0.3;

/// Returns the CPU time of the calling thread, excluding the time that `io` has busy-polled.
pub(super) fn read_busy_time(io: &Io) -> Duration {
    let cpu_time = nix::time::ClockId::CLOCK_THREAD_CPUTIME_ID.now().map(Duration::from);
    cpu_time.unwrap_or_default().saturating_sub(io.busy_poll_time())
}

#[derive(Clone, Copy, Default)]
struct LoadSample {
    time: Duration,
    busy_time: Duration,
    run_queue_time: Duration,
    worker_write_bytes: u64,
}

pub(super) struct LoadMeter {
    /// The thread's scheduler statistics. `None` if procfs does not provide them.
    schedstat_file: Option<File>,
    last_sample: LoadSample,
}

impl LoadMeter {
    /// Creates a meter for the calling thread.
    pub(super) fn new(io: &Io, now: Duration) -> Self {
        let schedstat_file = File::open("/proc/thread-self/schedstat").ok();
        let mut meter = Self { schedstat_file, last_sample: LoadSample::default() };
        meter.last_sample = meter.take_sample(io, now);
        meter
    }

    pub(super) fn get_sample_time(&self) -> Duration {
        self.last_sample.time
    }

    fn read_run_queue_time(&self) -> Option<Duration> {
        let mut buffer = [0; 64];
        let length = self.schedstat_file.as_ref()?.read_at(&mut buffer, 0).ok()?;
        let time_ns = str::from_utf8(&buffer[..length]).ok()?.split(' ').nth(1)?.parse().ok()?;
        Some(Duration::from_nanos(time_ns))
    }

    fn take_sample(&self, io: &Io, now: Duration) -> LoadSample {
        LoadSample {
            time: now,
            busy_time: read_busy_time(io),
            run_queue_time: self.read_run_queue_time().unwrap_or_default(),
            worker_write_bytes: io.counters().ring_write_bytes,
        }
    }

    /// Returns the load since the previous call, where 1 is a saturated core.
    pub(super) fn measure_load(&mut self, io: &Io, now: Duration) -> f32 {
        let end = self.take_sample(io, now);
        let start = std::mem::replace(&mut self.last_sample, end);
        let elapsed_seconds = (end.time - start.time).as_secs_f32();
        let busy_seconds = end.busy_time.saturating_sub(start.busy_time).as_secs_f32();
        let queued_seconds = end.run_queue_time.saturating_sub(start.run_queue_time).as_secs_f32();
        let worker_seconds = (end.worker_write_bytes - start.worker_write_bytes) as f32
            / WORKER_WRITE_BYTES_PER_SECOND;
        let cpu_fraction = (busy_seconds + worker_seconds) / elapsed_seconds;
        let runnable_fraction = (busy_seconds + queued_seconds) / elapsed_seconds;
        let is_saturated = runnable_fraction >= SATURATED_RUNNABLE_FRACTION
            && cpu_fraction >= SATURATED_CPU_FRACTION_MIN;
        if is_saturated { 1.0 } else { cpu_fraction.min(1.0) }
    }
}
