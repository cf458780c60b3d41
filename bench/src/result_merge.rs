//! Combines the results of loads that ran concurrently, in one generator or in several.

use crate::{Bottleneck, HostStalls, LatencyHistogram, ReadThroughput, RunResult};

impl RunResult {
    /// Returns the total of `load_results`, which are the loads of one run and share its resource
    /// usage. The total's end-to-end latency excludes the loads that drained a backlog.
    pub(crate) fn combine_loads(mut load_results: Vec<Self>) -> Self {
        if load_results.len() == 1 {
            return load_results.remove(0);
        }
        let live_results = load_results.iter().cloned().map(|mut result| {
            if result.read.is_some() {
                result.histograms[1] = LatencyHistogram::default();
                result.series.intervals.iter_mut().for_each(|interval| interval.e2e.0.reset());
                result
                    .host_stalls
                    .iter_mut()
                    .for_each(|stalls| stalls.adjusted_histograms[1].0.reset());
            }
            result
        });
        let total = live_results.reduce(|mut total, result| {
            total.add_load(&result);
            total.read = total.read.or(result.read);
            total
        });
        Self { concurrent_loads: load_results, ..total.expect("a run has at least one load") }
    }

    /// Merges `other`, a concurrent run by another generator against the same cluster.
    pub fn merge(&mut self, other: &Self) {
        self.add_load(other);
        self.read = self.read.zip(other.read).map(|(read_throughput, other_throughput)| {
            let seconds = read_throughput.seconds.max(other_throughput.seconds);
            let compute_weighted_sum = |get_value: fn(ReadThroughput) -> f64| {
                (get_value(read_throughput) * read_throughput.seconds
                    + get_value(other_throughput) * other_throughput.seconds)
                    / seconds
            };
            let records_per_s =
                compute_weighted_sum(|read_throughput| read_throughput.records_per_s);
            let wire_mb_per_s =
                compute_weighted_sum(|read_throughput| read_throughput.wire_mb_per_s);
            ReadThroughput {
                seconds,
                records_per_s,
                wire_mb_per_s,
                generator_cpu: compute_weighted_sum(|read_throughput| {
                    read_throughput.generator_cpu
                }),
                ..read_throughput
            }
        });
        self.generator_cpu += other.generator_cpu;
        self.steal_fraction = self.steal_fraction.max(other.steal_fraction);
        self.generator_peak_bytes += other.generator_peak_bytes;
        for (load_result, other_result) in
            self.concurrent_loads.iter_mut().zip(&other.concurrent_loads)
        {
            load_result.merge(other_result);
        }
    }

    /// Adds the rates, counts and latencies of `other`.
    fn add_load(&mut self, other: &Self) {
        let compute_uncompressed_bytes =
            |run: &Self| run.log_bytes as f64 * run.compression_ratio.unwrap_or(1.0);
        self.compression_ratio = self.compression_ratio.or(other.compression_ratio).map(|_| {
            (compute_uncompressed_bytes(self) + compute_uncompressed_bytes(other))
                / (self.log_bytes + other.log_bytes).max(1) as f64
        });
        self.sustained_records_per_s = self
            .sustained_records_per_s
            .zip(other.sustained_records_per_s)
            .map(|(rate, other_rate)| rate + other_rate);
        self.host_stalls = self.host_stalls.take().zip(other.host_stalls.as_ref()).map(
            |(mut stalls, other_stalls)| {
                LatencyHistogram::merge_each(
                    &mut stalls.adjusted_histograms,
                    &other_stalls.adjusted_histograms,
                );
                HostStalls {
                    count: stalls.count.max(other_stalls.count),
                    total_ms: stalls.total_ms.max(other_stalls.total_ms),
                    max_ms: stalls.max_ms.max(other_stalls.max_ms),
                    ..stalls
                }
            },
        );
        let compute_batch_rate = |run: &Self| run.records_per_s / run.records_per_batch;
        let records_per_batch = (self.records_per_s + other.records_per_s)
            / (compute_batch_rate(self) + compute_batch_rate(other));
        self.records_per_batch =
            if records_per_batch.is_finite() { records_per_batch } else { 0.0 };
        self.target_rate =
            self.target_rate.zip(other.target_rate).map(|(rate, other_rate)| rate + other_rate);
        self.records_per_s += other.records_per_s;
        self.payload_mb_per_s += other.payload_mb_per_s;
        self.wire_mb_per_s += other.wire_mb_per_s;
        self.requests_per_s += other.requests_per_s;
        self.fetches_per_s += other.fetches_per_s;
        self.transactions_per_s += other.transactions_per_s;
        self.is_window_truncated |= other.is_window_truncated;
        self.buffer_was_full |= other.buffer_was_full;
        self.log_bytes += other.log_bytes;
        if self.limited_by == Bottleneck::Rate || other.limited_by == Bottleneck::Generator {
            self.limited_by = other.limited_by;
        }
        self.retried_batches += other.retried_batches;
        self.counts = self.counts.merge(other.counts);
        LatencyHistogram::merge_each(&mut self.histograms, &other.histograms);
        [self.ack_latency_us, self.e2e_latency_us, self.service_time_us, self.schedule_lag_us] =
            self.histograms.each_ref().map(LatencyHistogram::compute_percentiles);
        self.series.merge(&other.series);
        self.errors.extend(other.errors.iter().cloned());
    }
}
