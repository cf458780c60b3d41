//! The staging area for a `Shard`'s appends: a fixed pool of buffers, filled in call order.
//!
//! Consecutive appends to one log form a staged batch, which starts with space for a batch header.
//! Draining completes each batch in place, without a copy. Batches of up to
//! `MERGED_BATCH_BYTES_MAX`, which keyed appends produce, are merged by copying, because each would
//! otherwise need its own header and retain a whole buffer.

use bytes::{Bytes, BytesMut};
use foldhash::HashMap;

use super::record::ValidatedRecords;
use crate::batch::{BatchBuilder, BatchSummary, CheckedBatch, HEADER_BYTES, RecordIter};
use crate::config::LogConfig;
use crate::error::Error;

const BUFFER_BYTES: usize = 128 << 10;
/// The minimum `used_bytes` at which a buffer is drained without a copy. A buffer with fewer bytes
/// is copied, and is reusable immediately.
const ZERO_COPY_BYTES_MIN: usize = BUFFER_BYTES / 4;
const MERGED_BATCH_BYTES_MAX: usize = 1024;
/// The assumed average batch size: the initial capacity of `staged_batches` is
/// `budget_bytes / BYTES_PER_BATCH`.
const BYTES_PER_BATCH: usize = 256;

struct StagedBatch {
    log_index: usize,
    size_bytes: usize,
    summary: BatchSummary,
}

struct StagingBuffer {
    buffer: Vec<u8>,
    /// The total size of the batches staged in `buffer`, which is less than `buffer.len()` after a
    /// panic in a `fill_value` callback.
    used_bytes: usize,
}

pub(super) struct StagingPool {
    /// The buffers that contain staged batches. New records are appended to the last buffer.
    filled_buffers: Vec<StagingBuffer>,
    free_buffers: Vec<Vec<u8>>,
    /// Zero-length handles to the buffers whose batches are being written, kept for
    /// `reclaim_buffers`.
    in_flight_buffers: Vec<BytesMut>,
    staged_batches: Vec<StagedBatch>,
    budget_bytes: usize,
    /// The bytes that are staged, or drained and not yet written.
    pub(super) queued_bytes: usize,
}

impl StagingPool {
    pub(super) fn new(budget_bytes: usize) -> Self {
        let buffer_count = budget_bytes / BUFFER_BYTES;
        // Prefault every page of each buffer, so that no append causes a page fault.
        let allocate_prefaulted_buffer = |_| {
            let mut buffer = std::hint::black_box(vec![1; BUFFER_BYTES]);
            buffer.clear();
            buffer
        };
        Self {
            filled_buffers: Vec::with_capacity(buffer_count + 1),
            free_buffers: (0..buffer_count).map(allocate_prefaulted_buffer).collect(),
            in_flight_buffers: Vec::with_capacity(buffer_count),
            staged_batches: Vec::with_capacity(budget_bytes / BYTES_PER_BATCH),
            budget_bytes,
            queued_bytes: 0,
        }
    }

    /// Adds `records` to one batch of log `log_index`, and returns the record count. If `fill_value`
    /// panics, no record is added.
    #[inline(always)]
    pub(super) fn push(
        &mut self,
        log_index: usize,
        config: &LogConfig,
        records: &ValidatedRecords<'_>,
        fill_value: impl FnMut(&mut [u8]),
    ) -> Result<i32, Error> {
        let batch_size_max = HEADER_BYTES + records.encoded_size_max;
        if self.queued_bytes + batch_size_max > self.budget_bytes && self.queued_bytes > 0 {
            return Err(Error::QueueFull);
        }
        if self.filled_buffers.last().is_none_or(|last_buffer| {
            last_buffer.used_bytes + batch_size_max > last_buffer.buffer.capacity()
        }) {
            self.acquire_buffer(batch_size_max)?;
        }
        let StagingBuffer { buffer, used_bytes } =
            self.filled_buffers.last_mut().expect("a buffer has been acquired");
        let is_batch_list_full = self.staged_batches.len() == self.staged_batches.capacity();
        let can_extend_batch = |batch: &&mut StagedBatch| {
            *used_bytes > 0
                && batch.log_index == log_index
                && batch.size_bytes + records.encoded_size_max <= config.get_batch_size_limit()
        };
        let batch = self.staged_batches.last_mut().filter(can_extend_batch);
        if batch.is_none() && is_batch_list_full {
            return Err(Error::QueueFull);
        }
        let mut summary = batch.as_ref().map_or(BatchSummary::default(), |batch| batch.summary);
        let previous_record_count = summary.record_count;
        buffer.resize(*used_bytes + if batch.is_some() { 0 } else { HEADER_BYTES }, 0);
        records.encode(&mut summary, buffer, fill_value);
        let size = buffer.len() - std::mem::replace(used_bytes, buffer.len());
        match batch {
            Some(batch) => {
                batch.size_bytes += size;
                batch.summary = summary;
            }
            None => self.staged_batches.push(StagedBatch { log_index, size_bytes: size, summary }),
        }
        self.queued_bytes += size;
        Ok(summary.record_count - previous_record_count)
    }

    #[cold]
    fn acquire_buffer(&mut self, required_bytes: usize) -> Result<(), Error> {
        let buffer = match required_bytes > BUFFER_BYTES {
            true => Vec::with_capacity(required_bytes),
            false => self.free_buffers.pop().ok_or(Error::QueueFull)?,
        };
        self.filled_buffers.push(StagingBuffer { buffer, used_bytes: 0 });
        Ok(())
    }

    pub(super) fn is_empty(&self) -> bool {
        self.staged_batches.is_empty()
    }

    /// Passes all staged batches to `emit_batch`, preserving the order within each log. Its
    /// arguments are the log index, the batch, and the batch's share of `queued_bytes`.
    pub(super) fn drain_batches<'a>(
        &mut self,
        get_config: impl Fn(usize) -> &'a LogConfig,
        mut emit_batch: impl FnMut(usize, CheckedBatch, usize),
    ) {
        let mut merged_batches = HashMap::<usize, (BatchBuilder, usize)>::default();
        let has_multiple_batches = self.staged_batches.len() > 1;
        let mut staged_batches = self.staged_batches.drain(..);
        for StagingBuffer { mut buffer, used_bytes } in self.filled_buffers.drain(..) {
            buffer.truncate(used_bytes);
            let is_pooled = buffer.capacity() == BUFFER_BYTES;
            let is_copied = is_pooled && used_bytes < ZERO_COPY_BYTES_MIN;
            let mut bytes = match is_copied {
                true => BytesMut::from(&buffer[..]),
                false => Bytes::from(std::mem::take(&mut buffer)).into(),
            };
            while !bytes.is_empty() {
                let StagedBatch { log_index, size_bytes, summary } =
                    staged_batches.next().expect("a buffer contains only staged batches");
                let batch_bytes = bytes.split_to(size_bytes);
                let config = get_config(log_index);
                let should_merge = has_multiple_batches
                    && size_bytes <= MERGED_BATCH_BYTES_MAX.min(config.get_batch_size_limit() / 8);
                // Re-encoding a record with new offset and timestamp deltas can lengthen it, so
                // `3 * size_bytes` is the upper bound on the re-encoded size.
                let has_capacity = |current_size: usize| {
                    current_size + 3 * size_bytes <= config.get_batch_size_limit().min(BUFFER_BYTES)
                };
                if merged_batches
                    .get(&log_index)
                    .is_some_and(|(builder, _)| !should_merge || !has_capacity(builder.size()))
                    && let Some((builder, reserved_bytes)) = merged_batches.remove(&log_index)
                {
                    emit_batch(
                        log_index,
                        CheckedBatch::from_builder(builder, config),
                        reserved_bytes,
                    );
                }
                if !should_merge {
                    emit_batch(
                        log_index,
                        CheckedBatch::from_records(batch_bytes, summary, config),
                        size_bytes,
                    );
                    continue;
                }
                let (builder, reserved_bytes) = merged_batches.entry(log_index).or_default();
                for record in RecordIter::new(&batch_bytes[HEADER_BYTES..]).flatten() {
                    builder.push_record_copy(
                        summary.base_timestamp_ms.wrapping_add(record.timestamp_delta_ms),
                        &record,
                    );
                }
                *reserved_bytes += size_bytes;
            }
            buffer.clear();
            match is_copied {
                true => self.free_buffers.push(buffer),
                false => self.in_flight_buffers.extend(is_pooled.then_some(bytes)),
            }
        }
        for (log_index, (builder, reserved_bytes)) in merged_batches {
            emit_batch(
                log_index,
                CheckedBatch::from_builder(builder, get_config(log_index)),
                reserved_bytes,
            );
        }
    }

    /// Moves each of `in_flight_buffers` that no batch references to `free_buffers`.
    pub(super) fn reclaim_buffers(&mut self) {
        let released_buffers =
            self.in_flight_buffers.extract_if(.., |buffer| buffer.try_reclaim(BUFFER_BYTES));
        self.free_buffers.extend(released_buffers.map(Vec::from));
    }
}
