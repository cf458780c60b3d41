//! Detects host stalls, during which a core runs no thread of this operating system, such as while
//! a hypervisor has paused it.
//!
//! As in jHiccup, a thread on each core sleeps repeatedly and measures how late it wakes. The time
//! that the thread waited in the run queue is subtracted, so that a busy broker is never a stall.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::{PoisonError, RwLock};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use uringlog_io::cores;

use crate::LatencyHistogram;

const SLEEP_NS: u64 = 1_000_000;
/// The shortest delay that counts as a stall. Typical wakeup latency is 50 µs.
const STALL_NS_MIN: u64 = 500_000;
const SCHEDSTAT_PATH: &str = "/proc/thread-self/schedstat";

/// The host stalls in a run's measurement window, and the latencies without them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HostStalls {
    /// The number of stalls.
    pub count: u64,
    /// The total time during which at least one core was stalled.
    pub total_ms: f64,
    /// The duration of the longest stall.
    pub max_ms: f64,
    /// The histograms of ack latency and end-to-end latency, in which each record's latency is
    /// reduced by the stalled time that it spans. No record is omitted.
    pub adjusted_histograms: [LatencyHistogram; 2],
}

/// The sorted and disjoint time ranges in which at least one core was stalled.
#[derive(Default)]
pub(crate) struct StallLog(RwLock<Vec<Range<u64>>>);

impl StallLog {
    fn insert(&self, mut stall_ns: Range<u64>) {
        let mut stalls = self.0.write().unwrap_or_else(PoisonError::into_inner);
        let first_index = stalls.partition_point(|stall| stall.end < stall_ns.start);
        let end_index = stalls.partition_point(|stall| stall.start <= stall_ns.end);
        for stall in &stalls[first_index..end_index] {
            stall_ns = stall_ns.start.min(stall.start)..stall_ns.end.max(stall.end);
        }
        stalls.splice(first_index..end_index, [stall_ns]);
    }

    /// Calls `inspect_stalls` with the stalls that have ended so far.
    pub(crate) fn read_stalls<T>(&self, inspect_stalls: impl FnOnce(&[Range<u64>]) -> T) -> T {
        inspect_stalls(&self.0.read().unwrap_or_else(PoisonError::into_inner))
    }

    /// Returns whether the kernel reports the run queue delay that `detect_stalls` needs.
    pub(crate) fn is_supported() -> bool {
        File::open(SCHEDSTAT_PATH).and_then(|file| read_run_queue_delay_ns(&file)).is_ok()
    }

    /// Pins the calling thread to `core_index`, and records its stalls until `get_time_ns` returns
    /// `None`.
    pub(crate) fn detect_stalls(
        &self,
        core_index: usize,
        get_time_ns: impl Fn() -> Option<u64>,
    ) -> io::Result<()> {
        cores::pin_current_thread(core_index)?;
        let schedstat_file = File::open(SCHEDSTAT_PATH)?;
        let mut previous_delay_ns = read_run_queue_delay_ns(&schedstat_file)?;
        while let Some(start_time_ns) = get_time_ns() {
            std::thread::sleep(Duration::from_nanos(SLEEP_NS));
            let Some(wake_time_ns) = get_time_ns() else { break };
            let delay_ns = read_run_queue_delay_ns(&schedstat_file)?;
            let stall_ns =
                start_time_ns + SLEEP_NS..wake_time_ns.saturating_sub(delay_ns - previous_delay_ns);
            if stall_ns.end >= stall_ns.start + STALL_NS_MIN {
                self.insert(stall_ns);
            }
            previous_delay_ns = delay_ns;
        }
        Ok(())
    }
}

/// Reads the total time that the thread of `schedstat_file` has been runnable but not running.
fn read_run_queue_delay_ns(schedstat_file: &File) -> io::Result<u64> {
    let mut buffer = [0; 80];
    let length = schedstat_file.read_at(&mut buffer, 0)?;
    let text = String::from_utf8_lossy(&buffer[..length]);
    let delay_ns = text.split(' ').nth(1).and_then(|field| field.parse().ok());
    delay_ns.ok_or_else(|| io::Error::other(format!("{SCHEDSTAT_PATH} has no second field")))
}

/// Iterates over the duration of each intersection of `stalls` with `range_ns`.
#[inline]
pub(crate) fn iter_overlaps_ns(
    stalls: &[Range<u64>],
    range_ns: Range<u64>,
) -> impl Iterator<Item = u64> {
    let Range { start: start_ns, end: end_ns } = range_ns;
    stalls[stalls.partition_point(|stall| stall.end <= start_ns)..]
        .iter()
        .take_while(move |stall| stall.start < end_ns)
        .map(move |stall| stall.end.min(end_ns).saturating_sub(stall.start.max(start_ns)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overlap_counts_each_stalled_nanosecond_once() {
        for seed in 0..200 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut generate_range = || {
                let start_ns = rng.u64(..200);
                start_ns..start_ns + rng.u64(1..40)
            };
            let stall_log = StallLog::default();
            let inserted_stalls = Vec::from_iter((0..10).map(|_| generate_range()));
            inserted_stalls.iter().for_each(|stall| stall_log.insert(stall.clone()));
            let range_ns = generate_range();
            let is_stalled =
                |time_ns: &u64| inserted_stalls.iter().any(|stall| stall.contains(time_ns));
            let overlap_ns: u64 =
                stall_log.read_stalls(|stalls| iter_overlaps_ns(stalls, range_ns.clone()).sum());
            assert_eq!(overlap_ns, range_ns.filter(is_stalled).count() as u64, "seed {seed}");
        }
    }
}
