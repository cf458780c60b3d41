//! The state that producers and consumers access: per load in [`LoadState`], and per thread in
//! [`WorkerContext`].

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use arc_swap::ArcSwap;
use uringlog_io::Io;

use crate::cluster::RoutingTable;
use crate::partitioner::build_key_cdf;
use crate::payload::RecordBuffers;
use crate::sequence_tracker::ArrivalOrder;
use crate::stalls::iter_overlaps_ns;
use crate::stats::WorkerStats;
use crate::subscription::Subscription;
use crate::timeline::RunTimeline;
use crate::{CellConfig, LoadSpec, PayloadGenerator, Rate, ReadMode, TimeSeries, ValueMetadata};

/// The age at which a latency sample is adjusted. By then, the stall detectors have recorded the
/// stalls that delayed the record.
const STALL_REPORT_DELAY_NS: u64 = 50_000_000;

/// The topics created for one load of a run.
pub(crate) struct RunTopics {
    /// The common prefix of `topic_names`.
    pub(crate) name_prefix: String,
    pub(crate) topic_names: Vec<String>,
}

/// The state shared by all threads of one load.
pub(crate) struct LoadState<'a> {
    pub(crate) cell: &'a CellConfig,
    pub(crate) load: LoadSpec,
    pub(crate) topics: &'a RunTopics,
    pub(crate) timeline: &'a RunTimeline,
    pub(crate) key_cdf: Arc<[f64]>,
    pub(crate) payload_generator: &'a PayloadGenerator,
    /// The consumer groups. Empty if `cell` sets no commit interval.
    pub(crate) subscriptions: Vec<Subscription>,
    pub(crate) are_consumers_paused: AtomicBool,
    pub(crate) routes: ArcSwap<RoutingTable>,
    pub(crate) are_routes_stale: AtomicBool,
    /// The reason that a partition leader was unreachable at the last probe.
    pub(crate) leader_failure: Mutex<Option<String>>,
    /// The number of producers that are still fetching metadata or a producer id.
    pub(crate) starting_producer_count: AtomicU64,
    /// The number of threads whose producers have not finished.
    pub(crate) producing_thread_count: AtomicU64,
    /// The number of threads whose consumers have not reached `end_offsets`.
    pub(crate) consuming_thread_count: AtomicU64,
    pub(crate) delivered_record_count: AtomicU64,
    pub(crate) received_record_count: AtomicU64,
    pub(crate) total_batch_bytes: AtomicU64,
    /// The end offset of each partition, set after all producers have finished.
    pub(crate) end_offsets: OnceLock<Vec<i64>>,
}

impl<'a> LoadState<'a> {
    pub(crate) fn new(
        cell: &'a CellConfig,
        load: LoadSpec,
        topics: &'a RunTopics,
        routes: RoutingTable,
        payload_generator: &'a PayloadGenerator,
        timeline: &'a RunTimeline,
    ) -> Self {
        Self {
            cell,
            load,
            topics,
            timeline,
            key_cdf: build_key_cdf(cell),
            payload_generator,
            subscriptions: Subscription::create_groups(cell, &topics.topic_names),
            are_consumers_paused: false.into(),
            routes: ArcSwap::from_pointee(routes),
            are_routes_stale: false.into(),
            leader_failure: Mutex::default(),
            starting_producer_count: 0.into(),
            producing_thread_count: 0.into(),
            consuming_thread_count: 0.into(),
            delivered_record_count: 0.into(),
            received_record_count: 0.into(),
            total_batch_bytes: 0.into(),
            end_offsets: OnceLock::new(),
        }
    }

    /// Returns the index in `routes.leader_indexes` and `end_offsets` of partition 0 of the topic
    /// at `topic_index`.
    pub(crate) fn get_first_partition_index(&self, topic_index: usize) -> usize {
        topic_index * self.cell.partitions as usize
    }

    /// Returns the number of delivered but unread records, summed over all subscriptions.
    pub(crate) fn get_consumer_lag(&self) -> u64 {
        (self.delivered_record_count.load(Ordering::Relaxed) * self.cell.consumer.fan_out as u64)
            .saturating_sub(self.received_record_count.load(Ordering::Relaxed))
    }

    pub(crate) fn is_producing(&self) -> bool {
        self.producing_thread_count.load(Ordering::SeqCst) > 0
    }

    pub(crate) fn is_consuming(&self) -> bool {
        self.consuming_thread_count.load(Ordering::SeqCst) > 0
    }

    pub(crate) fn measures_end_to_end_latency(&self) -> bool {
        self.load.rate != Rate::Max && self.load.read_mode == ReadMode::Tail
    }
}

/// The per-thread state that producers and consumers use. `I` is the thread's I/O driver.
pub(crate) struct WorkerContext<'a, I = Io> {
    pub(crate) shared_state: &'a LoadState<'a>,
    pub(crate) io: I,
    pub(crate) stats: WorkerStats,
    pub(crate) now_ns: u64,
    pub(crate) window_ns: Range<u64>,
    pub(crate) routes: Arc<RoutingTable>,
    pub(crate) record_buffers: RecordBuffers,
    /// The size of the batches closed since the last call to `publish_counters`.
    pub(crate) total_batch_bytes: u64,
    /// The delivered and received record counts of `stats` at the last `publish_counters` call.
    published_delivered_count: u64,
    published_received_count: u64,
    /// The ack and end-to-end latency samples that are not yet in `stats.adjusted_latencies`.
    unadjusted_samples_ns: [VecDeque<Range<u64>>; 2],
}

impl<'a, I> WorkerContext<'a, I> {
    pub(crate) fn new(shared_state: &'a LoadState<'a>, io: I) -> Self {
        Self {
            shared_state,
            io,
            stats: WorkerStats {
                time_series: TimeSeries::with_run_duration(
                    shared_state.cell.warmup + shared_state.cell.duration,
                ),
                ..WorkerStats::default()
            },
            now_ns: 0,
            window_ns: shared_state.timeline.get_window_ns(),
            published_delivered_count: 0,
            published_received_count: 0,
            routes: shared_state.routes.load_full(),
            record_buffers: RecordBuffers::default(),
            total_batch_bytes: 0,
            unadjusted_samples_ns: Default::default(),
        }
    }

    pub(crate) fn update_clock(&mut self) {
        self.now_ns = self.shared_state.timeline.get_elapsed_ns();
    }

    pub(crate) fn update_clock_and_window(&mut self) {
        self.update_clock();
        self.window_ns = self.shared_state.timeline.get_window_ns();
    }

    /// Records the latency of a record that was acknowledged at `now_ns`.
    #[inline]
    pub(crate) fn record_ack_latency(&mut self, intended_send_time_ns: u64, send_time_ns: u64) {
        let latency_ns = self.now_ns.saturating_sub(intended_send_time_ns);
        self.stats.time_series.get_interval_mut(self.now_ns).ack.record(latency_ns);
        if self.window_ns.contains(&intended_send_time_ns) {
            self.stats.ack_latency.record(latency_ns);
            self.stats.service_time.record(self.now_ns.saturating_sub(send_time_ns));
            self.unadjusted_samples_ns[0].push_back(self.now_ns - latency_ns..self.now_ns);
        }
    }

    /// Counts a record that was consumed at `now_ns`. `value_metadata` is `None` if the record is
    /// corrupt, and `record_arrival` returns `None` if its producer does not exist.
    #[inline]
    pub(crate) fn record_consumed_record(
        &mut self,
        value_metadata: Option<ValueMetadata>,
        record_arrival: impl FnOnce(ValueMetadata) -> Option<ArrivalOrder>,
    ) {
        let stats = &mut self.stats;
        let Some(value_metadata) = value_metadata else {
            stats.corrupt_record_count += 1;
            return;
        };
        if value_metadata.sequence_number & ValueMetadata::ABORTED_BIT != 0 {
            stats.aborted_record_count += 1;
            return;
        }
        match record_arrival(value_metadata) {
            None => stats.corrupt_record_count += 1,
            Some(ArrivalOrder::Duplicate) => stats.duplicate_record_count += 1,
            Some(arrival_order) => {
                stats.reordered_record_count += u64::from(arrival_order == ArrivalOrder::Reordered);
                stats.received_record_count += 1;
                if self.shared_state.measures_end_to_end_latency() {
                    self.record_end_to_end_latency(value_metadata.intended_send_time_ns);
                }
            }
        }
    }

    #[inline]
    fn record_end_to_end_latency(&mut self, intended_send_time_ns: u64) {
        let latency_ns = self.now_ns.saturating_sub(intended_send_time_ns);
        self.stats.time_series.get_interval_mut(self.now_ns).e2e.record(latency_ns);
        if self.window_ns.contains(&intended_send_time_ns) {
            self.stats.end_to_end_latency.record(latency_ns);
            self.unadjusted_samples_ns[1].push_back(self.now_ns - latency_ns..self.now_ns);
        }
    }

    /// Moves the samples that ended before `end_time_ns` to `stats.adjusted_latencies`.
    fn adjust_samples(&mut self, end_time_ns: u64) {
        let is_due = |sample_ns: &Range<u64>| sample_ns.end < end_time_ns;
        for (samples_ns, histogram) in
            self.unadjusted_samples_ns.iter_mut().zip(&mut self.stats.adjusted_latencies)
        {
            if samples_ns.front().is_some_and(is_due) {
                self.shared_state.timeline.stall_log.read_stalls(|stalls| {
                    while let Some(sample_ns) =
                        samples_ns.pop_front_if(|sample_ns| is_due(sample_ns))
                    {
                        let latency_ns = sample_ns.end - sample_ns.start;
                        histogram
                            .record(latency_ns - iter_overlaps_ns(stalls, sample_ns).sum::<u64>());
                    }
                });
            }
        }
    }

    /// Adds the delivered, received and batch byte counts since the previous call to `shared_state`, and
    /// the record counts to `stats.time_series`.
    pub(crate) fn publish_counters(&mut self) {
        let delivered_record_count =
            self.stats.delivered_record_count - self.published_delivered_count;
        let received_record_count =
            self.stats.received_record_count - self.published_received_count;
        self.published_delivered_count = self.stats.delivered_record_count;
        self.published_received_count = self.stats.received_record_count;
        let shared_state = self.shared_state;
        let batch_bytes = std::mem::take(&mut self.total_batch_bytes);
        for (counter, delta) in [
            (&shared_state.delivered_record_count, delivered_record_count),
            (&shared_state.received_record_count, received_record_count),
            (&shared_state.total_batch_bytes, batch_bytes),
        ] {
            if delta > 0 {
                counter.fetch_add(delta, Ordering::Relaxed);
            }
        }
        if self.window_ns.contains(&self.now_ns) {
            self.stats.window_received_count += received_record_count;
        }
        let interval = self.stats.time_series.get_interval_mut(self.now_ns);
        interval.delivered += delivered_record_count;
        interval.received += received_record_count;
        self.adjust_samples(self.now_ns.saturating_sub(STALL_REPORT_DELAY_NS));
    }

    pub(crate) fn into_stats(mut self) -> WorkerStats {
        self.publish_counters();
        self.adjust_samples(u64::MAX);
        self.stats
    }

    pub(crate) fn request_route_refresh(&self) {
        self.shared_state.are_routes_stale.store(true, Ordering::Relaxed);
    }
}
