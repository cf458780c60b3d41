//! Verifies the checksums, payloads and sequence numbers of fetched batches.

use uringlog_storage::batch::{
    BatchHeader, CHECKSUM_COVERAGE_START, HEADER_BYTES, RecordIter, TransactionMarker,
};
use uringlog_wire::fetch::AbortFilter;

use crate::sequence_tracker::SequenceTracker;
use crate::worker_context::WorkerContext;

pub(crate) const DECOMPRESSED_BYTES_MAX: usize = 256 << 20;

/// Iterates over the complete batches in `bytes`. A fetch response may end with a partial batch.
pub(crate) fn iter_batches(mut bytes: &[u8]) -> impl Iterator<Item = (BatchHeader, &[u8])> {
    std::iter::from_fn(move || {
        let header = BatchHeader::parse(bytes).filter(BatchHeader::is_well_formed)?;
        Some((header, bytes.split_off(..header.size())?))
    })
}

/// The verification state of one partition.
pub(crate) struct RecordVerifier {
    /// The partition's index among the partitions of all topics.
    pub(crate) global_partition_index: usize,
    /// The sequence tracker of each producer, indexed by `ValueMetadata::producer_index`.
    pub(crate) sequence_trackers: Vec<SequenceTracker>,
}

impl RecordVerifier {
    /// Verifies the records in `bytes` from `fetch_offset` onward.
    pub(crate) fn verify_batches(
        &mut self,
        context: &mut WorkerContext<'_>,
        mut fetch_offset: i64,
        mut abort_filter: AbortFilter,
        bytes: &[u8],
        decompression_buffer: &mut Vec<u8>,
    ) {
        for (header, batch) in iter_batches(bytes) {
            if let Some(producer) = header.producer().filter(|_| header.is_transactional()) {
                let is_abort_marker = TransactionMarker::from_batch(&header, batch)
                    .is_some_and(|marker| !marker.is_commit);
                if abort_filter.is_aborted(producer.id.0, header.last_offset().0, is_abort_marker)
                    || header.is_control()
                {
                    continue;
                }
            }
            // Compute the CRC-32C with the `crc32c` crate, independently of the broker's
            // implementation.
            let is_checksum_valid =
                crc32c::crc32c(&batch[CHECKSUM_COVERAGE_START..]) == header.checksum;
            let codec = header.codec().filter(|_| is_checksum_valid);
            match codec.map(|codec| {
                codec.decompress(
                    &batch[HEADER_BYTES..],
                    DECOMPRESSED_BYTES_MAX,
                    decompression_buffer,
                )
            }) {
                Some(Ok(body)) => self.verify_records(context, fetch_offset, &header, body),
                _ => context.stats.corrupt_record_count += header.record_count.max(1) as u64,
            }
            fetch_offset = fetch_offset.max(header.end_offset().0);
        }
    }

    fn verify_records(
        &mut self,
        context: &mut WorkerContext<'_>,
        fetch_offset: i64,
        header: &BatchHeader,
        body: &[u8],
    ) {
        if context.shared_state.measures_end_to_end_latency() {
            context.update_clock();
        }
        for record in RecordIter::new(body) {
            if record
                .is_ok_and(|record| header.base_offset.plus(record.offset_delta).0 < fetch_offset)
            {
                continue;
            }
            let value_metadata = record.ok().and_then(|record| {
                context.shared_state.payload_generator.verify_record(
                    self.global_partition_index as u32,
                    record.key,
                    record.value?,
                    record.headers(),
                    &mut context.record_buffers,
                )
            });
            context.record_consumed_record(value_metadata, |value_metadata| {
                let tracker =
                    self.sequence_trackers.get_mut(usize::from(value_metadata.producer_index))?;
                Some(tracker.record_arrival(value_metadata.sequence_number))
            });
        }
    }
}
