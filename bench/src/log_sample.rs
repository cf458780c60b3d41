//! Samples the batches that a client library has written, which gives their size and compression
//! ratio without a client-specific metric.

use uringlog_client::{EARLIEST_TIMESTAMP, list_leader_offsets};
use uringlog_storage::batch::HEADER_BYTES;
use uringlog_wire::messages::FetchRequest;
use uringlog_wire::messages::fetch_request::{FetchPartition, FetchTopic};
use uringlog_wire::to_str_bytes;

use crate::record_verifier::{DECOMPRESSED_BYTES_MAX, iter_batches};
use crate::stats::WorkerStats;
use crate::worker_context::LoadState;
use crate::{ClusterAdmin, Error};

const SAMPLED_PARTITIONS_MAX: usize = 32;
const BYTES_PER_PARTITION: i32 = 512 << 10;

#[derive(Default)]
pub(crate) struct LogSample {
    record_count: u64,
    batch_count: u64,
    stored_bytes: u64,
    uncompressed_bytes: u64,
}

impl LogSample {
    /// Reads from the middle of up to `SAMPLED_PARTITIONS_MAX` non-empty partitions of
    /// `shared_state`.
    pub(crate) fn fetch_sample(
        cluster: &ClusterAdmin,
        shared_state: &LoadState<'_>,
    ) -> Result<Self, Error> {
        let routes = shared_state.routes.load();
        let partitions_per_topic = shared_state.cell.partitions as usize;
        let end_offsets = shared_state.end_offsets.get().into_iter().flatten().enumerate();
        let mut sample = Self::default();
        let mut buffer = Vec::new();
        for (index, end_offset) in
            end_offsets.filter(|(_, end_offset)| **end_offset > 0).take(SAMPLED_PARTITIONS_MAX)
        {
            let leader_node = &routes.leader_nodes[routes.leader_indexes[index]];
            let partition = FetchPartition::default()
                .with_partition((index % partitions_per_topic) as i32)
                .with_partition_max_bytes(BYTES_PER_PARTITION);
            let topic_name = &shared_state.topics.topic_names[index / partitions_per_topic];
            let mut client = cluster.connect_to_leader(leader_node)?;
            // Retention may have advanced the log start offset.
            let start_offsets = list_leader_offsets(
                &mut client,
                &[(topic_name, partition.partition)],
                EARLIEST_TIMESTAMP,
                0,
            )?;
            let start_offset = start_offsets.into_values().next().unwrap_or(0);
            let topic =
                FetchTopic::default().with_topic(to_str_bytes(topic_name).into()).with_partitions(
                    vec![partition.with_fetch_offset(start_offset.midpoint(*end_offset))],
                );
            let request = FetchRequest::default().with_topics(vec![topic]);
            let response = client.call_with_version(&request, leader_node.fetch_version)?;
            let partitions = response.responses.iter().flat_map(|topic| &topic.partitions);
            let batches = partitions
                .flat_map(|partition| &partition.records)
                .flat_map(|bytes| iter_batches(bytes));
            for (header, batch) in batches.filter(|(header, _)| !header.is_control()) {
                let Some(Ok(body)) = header.codec().map(|codec| {
                    codec.decompress(&batch[HEADER_BYTES..], DECOMPRESSED_BYTES_MAX, &mut buffer)
                }) else {
                    continue;
                };
                sample.record_count += header.record_count as u64;
                sample.batch_count += 1;
                sample.stored_bytes += batch.len() as u64;
                sample.uncompressed_bytes += (HEADER_BYTES + body.len()) as u64;
            }
        }
        Ok(sample)
    }

    /// Sets the batch counts and sizes of `stats`, in proportion to its record counts.
    pub(crate) fn extrapolate_batch_stats(&self, stats: &mut WorkerStats) {
        let scale_total = |total: u64, record_count: u64| {
            total as f64 * record_count as f64 / self.record_count.max(1) as f64
        };
        stats.window_batch_count = scale_total(self.batch_count, stats.window_record_count);
        stats.window_batch_bytes = scale_total(self.stored_bytes, stats.window_record_count);
        stats.batch_bytes = scale_total(self.stored_bytes, stats.sent_record_count) as u64;
        stats.uncompressed_batch_bytes =
            scale_total(self.uncompressed_bytes, stats.sent_record_count) as u64;
    }
}
