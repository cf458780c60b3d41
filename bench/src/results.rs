//! The result of one benchmark run, as stored in result.json. Serialized field names must not
//! change.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use uringlog_storage::batch::Codec;

use crate::bottleneck::ThreadCounts;
use crate::meter::ResourceUsage;
use crate::stalls::iter_overlaps_ns;
use crate::stats::WorkerStats;
use crate::{
    Bottleneck, CellConfig, HostStalls, LatencyHistogram, LatencyPercentiles, LoadSpec, Rate,
    ReadMode, RecordCounts, TimeSeries,
};

/// The minimum ratio of achieved to target rate at which a run reports `Bottleneck::Rate`.
const TARGET_RATE_MIN_FRACTION: f64 = 0.97;
/// Host stalls dominate a p99 if they account for more than half of it, and for more than this time.
const P99_STALL_US_MIN: f64 = 1000.0;

/// The window bounds, resource usage and host stalls that `RunCoordinator` measures during a run.
pub(crate) struct RunMeasurements {
    pub(crate) start_time_unix_ms: i64,
    /// The measurement window, relative to the start of the run.
    pub(crate) window_ns: Range<u64>,
    pub(crate) is_window_truncated: bool,
    pub(crate) usage: ResourceUsage,
    pub(crate) thread_counts: ThreadCounts,
    /// The record count and resource usage of the phase in which consumers read a backlog or read
    /// from the log start.
    pub(crate) catch_up_read: Option<(u64, ResourceUsage)>,
    /// The host stalls, or `None` if they were not detected.
    pub(crate) stalls_ns: Option<Vec<Range<u64>>>,
    pub(crate) is_busy_polling: bool,
}

/// The consumer throughput during a catch-up read, which reads from the log start or drains a
/// backlog.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ReadThroughput {
    /// The duration of the consumers' catch-up read, in seconds.
    pub seconds: f64,
    /// Records read per second, summed over all subscriptions.
    pub records_per_s: f64,
    /// Batch bytes read per second, in units of 10^6 bytes.
    pub wire_mb_per_s: f64,
    /// The generator's mean CPU usage, in cores.
    pub generator_cpu: f64,
    /// The mean CPU usage of a locally started broker, in cores.
    pub broker_cpu: Option<f64>,
    /// The bottleneck during the consumers' catch-up read.
    pub limited_by: Bottleneck,
}

/// The result of one run of a cell.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RunResult {
    /// Whether the run is a probe of a rate search, and so is excluded from the cell's metrics.
    #[serde(rename = "probe")]
    pub is_probe: bool,
    /// The target records per second, or `None` at maximum rate.
    pub target_rate: Option<f64>,
    /// Whether consumers tailed the log, or read from the log start after the measurement window.
    #[serde(rename = "reading")]
    pub read_mode: ReadMode,
    /// The start time of the run's warm-up, in Unix milliseconds.
    pub started_unix_ms: i64,
    /// The start of the measurement window, relative to `started_unix_ms`.
    pub window_start_s: f64,
    /// The duration of the measurement window.
    pub window_s: f64,
    /// Whether disk usage reached `log_bytes_max`, which ended the measurement window early.
    #[serde(rename = "cut_short")]
    pub is_window_truncated: bool,
    /// The throughput of records acknowledged or, at a fixed rate, scheduled within the measurement
    /// window. With acks=0 or fire-and-forget, only records that a consumer receives are counted.
    pub records_per_s: f64,
    /// The lower of `records_per_s` and the rate at which each subscription consumed records within
    /// the measurement window. `None` unless consumers tailed the log or there were no consumers.
    pub sustained_records_per_s: Option<f64>,
    /// The size of the batches before compression, divided by their size after it. `None` without
    /// compression.
    pub compression_ratio: Option<f64>,
    /// The throughput of record values, in MB/s (10^6 bytes per second).
    pub payload_mb_per_s: f64,
    /// The throughput of encoded batches, in MB/s (10^6 bytes per second).
    pub wire_mb_per_s: f64,
    /// The mean number of records per batch, or 0 if unknown.
    pub records_per_batch: f64,
    /// Produce requests per second, or 0 if unknown.
    pub requests_per_s: f64,
    /// Transactions committed per second.
    #[serde(default)]
    pub transactions_per_s: f64,
    /// Fetch requests per second.
    pub fetches_per_s: f64,
    /// Whether, at maximum rate, exhausting `buffer_memory` forced partially filled batches to be
    /// sent.
    pub buffer_was_full: bool,
    /// The throughput of the consumers' catch-up read, or `None` if the consumers only tailed the
    /// log.
    pub read: Option<ReadThroughput>,
    /// The total size of all batches written.
    pub log_bytes: u64,
    /// The generator's mean CPU usage, in cores.
    pub generator_cpu: f64,
    /// The mean CPU usage of a locally started broker, in cores, including `kernel_cpu`.
    pub broker_cpu: Option<f64>,
    /// The mean CPU usage of kernel threads, which perform write-back, in cores.
    pub kernel_cpu: Option<f64>,
    /// The mean CPU usage of a JVM broker's JIT compiler threads, which `broker_cpu` excludes.
    pub jit_cpu: Option<f64>,
    /// Whether the generator busy-polled before it slept. `None` if not recorded.
    pub busy_polling: Option<bool>,
    /// The host stalls of a fixed-rate run.
    pub host_stalls: Option<HostStalls>,
    /// CPU steal time as a fraction of the host's total CPU time.
    #[serde(default, rename = "stolen_share")]
    pub steal_fraction: f64,
    /// The generator's peak resident memory.
    pub generator_peak_bytes: u64,
    /// The peak resident memory of a locally started broker, summed over its nodes.
    pub broker_peak_bytes: Option<u64>,
    /// uringlog's syncs, or Kafka's log flushes, per second.
    pub syncs_per_s: Option<f64>,
    /// The resource or setting that limited the run's throughput.
    pub limited_by: Bottleneck,
    /// The number of batch retries.
    pub retried_batches: u64,
    /// The numbers of sent, received, lost and invalid records, including the warm-up.
    #[serde(flatten)]
    pub counts: RecordCounts,
    /// Latency from the intended send time to the acknowledgement.
    pub ack_latency_us: Option<LatencyPercentiles>,
    /// Latency from the intended send time to receipt by a tailing consumer.
    pub e2e_latency_us: Option<LatencyPercentiles>,
    /// Latency from the actual send time to the acknowledgement.
    pub service_time_us: Option<LatencyPercentiles>,
    /// Delay from the intended send time until the producer accepted the record.
    pub schedule_lag_us: Option<LatencyPercentiles>,
    /// The histograms of ack latency, end-to-end latency, service time and schedule lag, in that
    /// order.
    pub histograms: [LatencyHistogram; 4],
    /// Throughput and latency per interval.
    pub series: TimeSeries,
    /// The fatal errors of producers and consumers.
    pub errors: Vec<String>,
    /// The result of each load, if the run had several.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub concurrent_loads: Vec<RunResult>,
}

/// Summarizes the stalls in the measurement window, and sets `stalled_us` in `stats.time_series`.
fn summarize_stalls(
    stalls_ns: &[Range<u64>],
    window_ns: &Range<u64>,
    stats: &mut WorkerStats,
) -> HostStalls {
    let interval_ns = stats.time_series.interval_ms * 1_000_000;
    for (index, interval) in (0..).zip(&mut stats.time_series.intervals) {
        let range_ns = index * interval_ns..(index + 1) * interval_ns;
        interval.stalled_us = iter_overlaps_ns(stalls_ns, range_ns).sum::<u64>() / 1000;
    }
    let durations_ns = Vec::from_iter(iter_overlaps_ns(stalls_ns, window_ns.clone()));
    HostStalls {
        count: durations_ns.len() as u64,
        total_ms: durations_ns.iter().sum::<u64>() as f64 / 1e6,
        max_ms: durations_ns.iter().max().map_or(0.0, |max_ns| *max_ns as f64 / 1e6),
        adjusted_histograms: std::mem::take(&mut stats.adjusted_latencies),
    }
}

/// Returns the throughput of `cell`'s consumers in the catch-up read of `measurements`, if they
/// participated in it.
fn compute_read_throughput(
    cell: &CellConfig,
    load: LoadSpec,
    stats: &WorkerStats,
    measurements: &RunMeasurements,
) -> Option<ReadThroughput> {
    let is_catching_up = cell.consumer.backlog_bytes > 0 || load.read_mode == ReadMode::FromStart;
    let (record_count, usage) = measurements.catch_up_read.filter(|_| is_catching_up)?;
    let mean_record_bytes = stats.batch_bytes as f64 / stats.sent_record_count.max(1) as f64;
    Some(ReadThroughput {
        seconds: usage.elapsed_s,
        records_per_s: record_count as f64 / usage.elapsed_s,
        wire_mb_per_s: record_count as f64 * mean_record_bytes / usage.elapsed_s / 1e6,
        generator_cpu: usage.generator_cpu_s / usage.elapsed_s,
        broker_cpu: usage.compute_broker_cpu_usage(),
        limited_by: measurements.thread_counts.find_bottleneck(&usage),
    })
}

impl RunResult {
    pub(crate) fn new(
        cell: &CellConfig,
        load: LoadSpec,
        mut stats: WorkerStats,
        measurements: &RunMeasurements,
    ) -> Self {
        let fan_out = cell.consumer.fan_out as u64;
        let RunMeasurements { usage, ref window_ns, .. } = *measurements;
        let window_s = (window_ns.end - window_ns.start) as f64 / 1e9;
        let counts = RecordCounts::from_stats(&stats, fan_out);
        let unconfirmed_record_count =
            if cell.producer.is_ack_observed() { 0 } else { counts.lost.div_ceil(fan_out.max(1)) };
        // If the producers lagged their schedule, `delivery_span_s` exceeds `window_s`.
        let delivery_span_s = stats
            .delivery_span_ns
            .map_or(0.0, |(first_ns, last_ns)| (last_ns - first_ns) as f64 / 1e9);
        let elapsed_s = window_s.max(delivery_span_s - cell.producer.linger_ms as f64 / 1e3);
        let records_per_s =
            stats.window_record_count.saturating_sub(unconfirmed_record_count) as f64 / elapsed_s;
        let target_rate = if let Rate::Fixed(rate) = load.rate { Some(rate) } else { None };
        // `window_record_count` is an integer, so allow a rounding error of one record per
        // `window_s`.
        let is_target_rate_reached = |base_rate: f64| {
            let scheduled_rate = match cell.shape.has_uniform_schedule() {
                true => base_rate,
                false => stats.window_record_count as f64 / window_s,
            };
            records_per_s >= scheduled_rate * TARGET_RATE_MIN_FRACTION - 1.0 / window_s
        };
        let limited_by = match target_rate.is_some_and(is_target_rate_reached) {
            true => Bottleneck::Rate,
            false => measurements.thread_counts.find_bottleneck(&usage),
        };
        // Without consumers, the quotient is NaN, which `min` ignores.
        let consumed_per_s = stats.window_received_count as f64 / fan_out as f64 / window_s;
        let complete_interval_count =
            window_ns.end / 1_000_000 / stats.time_series.interval_ms.max(1);
        stats.time_series.intervals.truncate(complete_interval_count.max(1) as usize);
        Self {
            is_probe: false,
            target_rate,
            read_mode: load.read_mode,
            started_unix_ms: measurements.start_time_unix_ms,
            window_start_s: window_ns.start as f64 / 1e9,
            window_s,
            is_window_truncated: measurements.is_window_truncated,
            records_per_s,
            sustained_records_per_s: (load.read_mode == ReadMode::Tail || fan_out == 0)
                .then_some(records_per_s.min(consumed_per_s)),
            compression_ratio: (cell.producer.compression != Codec::None && stats.batch_bytes > 0)
                .then(|| stats.uncompressed_batch_bytes as f64 / stats.batch_bytes as f64),
            payload_mb_per_s: records_per_s * cell.record_size as f64 / 1e6,
            wire_mb_per_s: stats.window_batch_bytes / elapsed_s / 1e6,
            records_per_batch: if stats.window_batch_count > 0.0 {
                stats.window_record_count as f64 / stats.window_batch_count
            } else {
                0.0
            },
            requests_per_s: stats.window_request_count as f64 / window_s,
            transactions_per_s: stats.window_transaction_count as f64 / window_s,
            fetches_per_s: stats.window_fetch_count as f64 / window_s,
            buffer_was_full: stats.was_buffer_exhausted,
            read: compute_read_throughput(cell, load, &stats, measurements),
            log_bytes: stats.batch_bytes,
            generator_cpu: usage.generator_cpu_s / usage.elapsed_s,
            broker_cpu: usage.compute_broker_cpu_usage(),
            kernel_cpu: usage
                .broker
                .map(|broker_usage| broker_usage.kernel_cpu_s / usage.elapsed_s),
            jit_cpu: usage
                .broker
                .map(|broker| broker.jit_cpu_s / usage.elapsed_s)
                .filter(|jit_cpu| *jit_cpu > 0.0),
            busy_polling: Some(measurements.is_busy_polling),
            host_stalls: measurements
                .stalls_ns
                .as_ref()
                .map(|stalls_ns| summarize_stalls(stalls_ns, window_ns, &mut stats)),
            steal_fraction: usage.steal_fraction,
            generator_peak_bytes: usage.generator_peak_rss_bytes,
            broker_peak_bytes: usage.broker.map(|broker_usage| broker_usage.peak_rss_bytes),
            syncs_per_s: usage
                .broker
                .map(|broker_usage| broker_usage.sync_count as f64 / usage.elapsed_s),
            limited_by,
            retried_batches: stats.retried_batch_count,
            counts,
            ack_latency_us: stats.ack_latency.compute_percentiles(),
            e2e_latency_us: stats.end_to_end_latency.compute_percentiles(),
            service_time_us: stats.service_time.compute_percentiles(),
            schedule_lag_us: stats.schedule_lag.compute_percentiles(),
            histograms: [
                stats.ack_latency,
                stats.end_to_end_latency,
                stats.service_time,
                stats.schedule_lag,
            ],
            series: stats.time_series,
            errors: stats.error_messages,
            concurrent_loads: Vec::new(),
        }
    }

    /// Returns whether host stalls, rather than the broker, dominate the p99 of ack latency or end-to-end
    /// latency.
    pub fn is_p99_dominated_by_stalls(&self) -> bool {
        let adjusted_histograms =
            self.host_stalls.iter().flat_map(|stalls| &stalls.adjusted_histograms);
        self.histograms.iter().zip(adjusted_histograms).any(|(histogram, adjusted_histogram)| {
            let [p99_us, adjusted_p99_us] = [histogram, adjusted_histogram]
                .map(|histogram| histogram.get_quantile_us(0.99).unwrap_or(0.0));
            p99_us - adjusted_p99_us > adjusted_p99_us.max(P99_STALL_US_MIN)
        })
    }

    /// Reduces the serialized size: removes the histograms of service time and schedule lag, keeps
    /// two significant digits in the others, and removes the time series unless `keeps_series`.
    pub fn reduce_serialized_size(&mut self, keeps_series: bool) {
        self.histograms[2..].fill(LatencyHistogram::default());
        let adjusted_histograms =
            self.host_stalls.iter_mut().flat_map(|stalls| &mut stalls.adjusted_histograms);
        for histogram in self.histograms.iter_mut().chain(adjusted_histograms) {
            *histogram = histogram.reduce_precision();
        }
        if !keeps_series {
            self.series.intervals.clear();
        }
        self.concurrent_loads
            .iter_mut()
            .for_each(|load_result| load_result.reduce_serialized_size(false));
    }

    /// Returns whether `RecordCounts::is_error_free` holds and `errors` is empty.
    pub fn is_error_free(&self) -> bool {
        self.counts.is_error_free() && self.errors.is_empty()
    }
}
