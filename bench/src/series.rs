//! A run's throughput and latency per time interval.

use std::io::{self, Write};
use std::time::{Duration, UNIX_EPOCH};

use hdrhistogram::serialization::V2DeflateSerializer;
use hdrhistogram::serialization::interval_log::{IntervalLogWriterBuilder, Tag};
use serde::{Deserialize, Serialize};

use crate::LatencyHistogram;

/// The statistics of one interval. The histograms have two significant digits to limit their size.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct IntervalStats {
    /// The number of records delivered in the interval.
    pub delivered: u64,
    /// The number of records read in the interval, summed over all subscriptions.
    pub received: u64,
    /// The time within the interval for which the host was stalled, in microseconds.
    #[serde(default)]
    pub stalled_us: u64,
    /// The latencies of the acknowledgements received in the interval.
    pub ack: LatencyHistogram,
    /// The end-to-end latencies of the records read in the interval.
    pub e2e: LatencyHistogram,
}

/// The throughput and latency of a run per `interval_ms`, starting with the warm-up.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TimeSeries {
    /// The duration of each interval.
    pub interval_ms: u64,
    /// The statistics of each interval, in chronological order.
    pub intervals: Vec<IntervalStats>,
}

impl TimeSeries {
    /// Creates a series whose `interval_ms` is 1% of `run_duration`, rounded up to a multiple of
    /// 250 ms.
    pub(crate) fn with_run_duration(run_duration: Duration) -> Self {
        Self {
            interval_ms: (run_duration.as_millis() as u64 / 100).max(1).next_multiple_of(250),
            intervals: Vec::new(),
        }
    }

    #[inline]
    pub(crate) fn get_interval_mut(&mut self, time_ns: u64) -> &mut IntervalStats {
        let index = (time_ns / (self.interval_ms * 1_000_000)) as usize;
        while self.intervals.len() <= index {
            let ack_latency = LatencyHistogram::with_significant_digits(2);
            let end_to_end_latency = LatencyHistogram::with_significant_digits(2);
            self.intervals.push(IntervalStats {
                delivered: 0,
                received: 0,
                stalled_us: 0,
                ack: ack_latency,
                e2e: end_to_end_latency,
            });
        }
        &mut self.intervals[index]
    }

    /// Merges each interval of `other` into the interval of `self` at the same index.
    pub fn merge(&mut self, other: &Self) {
        self.interval_ms = self.interval_ms.max(other.interval_ms);
        for (interval, other_interval) in self.intervals.iter_mut().zip(&other.intervals) {
            interval.delivered += other_interval.delivered;
            interval.received += other_interval.received;
            interval.stalled_us = interval.stalled_us.max(other_interval.stalled_us);
            interval.ack.merge(&other_interval.ack);
            interval.e2e.merge(&other_interval.e2e);
        }
        self.intervals.extend(other.intervals.iter().skip(self.intervals.len()).cloned());
    }

    /// Writes the `ack` and `e2e` histograms to `output` as an HdrHistogram interval log that
    /// starts at `start_time_unix_ms`. Latencies are in nanoseconds.
    pub fn write_interval_log(
        &self,
        output: &mut impl Write,
        start_time_unix_ms: i64,
    ) -> io::Result<()> {
        let start_time = UNIX_EPOCH + Duration::from_millis(start_time_unix_ms.max(0) as u64);
        let mut serializer = V2DeflateSerializer::new();
        let interval_duration = Duration::from_millis(self.interval_ms);
        let mut builder = IntervalLogWriterBuilder::new();
        builder.with_start_time(start_time).with_base_time(start_time).with_max_value_divisor(1e6);
        let mut log_writer = builder.begin_log_with(output, &mut serializer)?;
        for (index, interval) in (0..).zip(&self.intervals) {
            for (tag, histogram) in [("ack", &interval.ack), ("e2e", &interval.e2e)] {
                log_writer
                    .write_histogram(
                        &histogram.0,
                        interval_duration * index,
                        interval_duration,
                        Tag::new(tag),
                    )
                    .map_err(io::Error::other)?;
            }
        }
        Ok(())
    }
}
