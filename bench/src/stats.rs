//! Producer and consumer statistics. Each thread has one `WorkerStats`, and all are merged after
//! the run.

use crate::{Error, LatencyHistogram, TimeSeries};

/// The work of one thread of a run.
pub(crate) type ClientTask<'a> = Box<dyn FnOnce() -> Result<WorkerStats, Error> + Send + 'a>;

#[derive(Clone, Debug, Default)]
pub(crate) struct WorkerStats {
    /// The number of records passed to a producer, including the warm-up.
    pub(crate) sent_record_count: u64,
    /// The number of records acknowledged or, with acks=0, written to a socket.
    pub(crate) delivered_record_count: u64,
    /// The sum of the partitions' end offsets, which is set after the threads' statistics are merged.
    pub(crate) stored_record_count: u64,
    pub(crate) retried_batch_count: u64,
    /// The number of records delivered within the measurement window.
    pub(crate) window_record_count: u64,
    /// The number of records consumed within the measurement window, summed over all subscriptions.
    pub(crate) window_received_count: u64,
    /// The total size of all batches, including the warm-up.
    pub(crate) batch_bytes: u64,
    /// The total size of all batches before compression, or 0 if unknown.
    pub(crate) uncompressed_batch_bytes: u64,
    pub(crate) window_request_count: u64,
    pub(crate) window_transaction_count: u64,
    pub(crate) window_fetch_count: u64,
    pub(crate) window_batch_count: f64,
    pub(crate) window_batch_bytes: f64,
    /// The delivery times of the first and last records in `window_record_count`.
    pub(crate) delivery_span_ns: Option<(u64, u64)>,
    /// Whether, at maximum rate, exhausting `buffer_memory` forced partially filled batches to be
    /// sent.
    pub(crate) was_buffer_exhausted: bool,
    /// The number of distinct valid records consumed, summed over all subscriptions.
    pub(crate) received_record_count: u64,
    pub(crate) duplicate_record_count: u64,
    pub(crate) reordered_record_count: u64,
    pub(crate) corrupt_record_count: u64,
    pub(crate) aborted_record_count: u64,
    /// The latency from a record's intended send time to its acknowledgement.
    pub(crate) ack_latency: LatencyHistogram,
    /// The latency from a record's intended send time to its receipt by a consumer.
    pub(crate) end_to_end_latency: LatencyHistogram,
    /// The delay from a record's intended send time until the producer accepts the record.
    pub(crate) schedule_lag: LatencyHistogram,
    /// The latency from sending a Produce request to receiving its response.
    pub(crate) service_time: LatencyHistogram,
    /// `ack_latency` and `end_to_end_latency`, less the host stalls that each sample spans.
    pub(crate) adjusted_latencies: [LatencyHistogram; 2],
    pub(crate) time_series: TimeSeries,
    pub(crate) error_messages: Vec<String>,
}

impl WorkerStats {
    pub(crate) fn record_error(&mut self, error_message: String) {
        if self.error_messages.len() < 5 && !self.error_messages.contains(&error_message) {
            self.error_messages.push(error_message);
        }
    }

    pub(crate) fn extend_delivery_span(
        &mut self,
        first_delivery_time_ns: u64,
        last_delivery_time_ns: u64,
    ) {
        let (span_start_ns, span_end_ns) =
            self.delivery_span_ns.get_or_insert((first_delivery_time_ns, last_delivery_time_ns));
        *span_start_ns = first_delivery_time_ns.min(*span_start_ns);
        *span_end_ns = last_delivery_time_ns.max(*span_end_ns);
    }

    pub(crate) fn merge(&mut self, other: Self) {
        self.sent_record_count += other.sent_record_count;
        self.delivered_record_count += other.delivered_record_count;
        self.retried_batch_count += other.retried_batch_count;
        self.window_record_count += other.window_record_count;
        self.window_received_count += other.window_received_count;
        self.batch_bytes += other.batch_bytes;
        self.uncompressed_batch_bytes += other.uncompressed_batch_bytes;
        self.window_request_count += other.window_request_count;
        self.window_fetch_count += other.window_fetch_count;
        self.time_series.merge(&other.time_series);
        self.window_batch_count += other.window_batch_count;
        self.window_batch_bytes += other.window_batch_bytes;
        if let Some((first_delivery_time_ns, last_delivery_time_ns)) = other.delivery_span_ns {
            self.extend_delivery_span(first_delivery_time_ns, last_delivery_time_ns);
        }
        self.was_buffer_exhausted |= other.was_buffer_exhausted;
        self.received_record_count += other.received_record_count;
        self.duplicate_record_count += other.duplicate_record_count;
        self.reordered_record_count += other.reordered_record_count;
        self.corrupt_record_count += other.corrupt_record_count;
        self.aborted_record_count += other.aborted_record_count;
        self.window_transaction_count += other.window_transaction_count;
        self.ack_latency.merge(&other.ack_latency);
        self.end_to_end_latency.merge(&other.end_to_end_latency);
        self.schedule_lag.merge(&other.schedule_lag);
        self.service_time.merge(&other.service_time);
        LatencyHistogram::merge_each(&mut self.adjusted_latencies, &other.adjusted_latencies);
        other.error_messages.into_iter().for_each(|error| self.record_error(error));
    }
}
