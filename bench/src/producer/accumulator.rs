//! A producer's record buffer, bounded by `buffer_memory`, with one open batch and a queue of
//! closed batches per partition.

use std::collections::VecDeque;

use bytes::Bytes;
use uringlog_storage::batch::{self, BatchBuilder, HEADER_BYTES};

use crate::partitioner::Partitioner;
use crate::payload::RecordBuffers;
use crate::worker_context::{LoadState, WorkerContext};
use crate::{Arrivals, CellConfig, Rate, TrafficShape, VALUE_METADATA_BYTES, ValueMetadata};

/// The maximum framing overhead of a record in a batch.
const RECORD_OVERHEAD_BYTES: usize = 16;
/// The maximum size of the two length fields of a generated header.
const HEADER_LENGTH_FIELD_BYTES: usize = 4;

/// An encoded record batch that accepts no more records, and is queued or in flight.
pub(super) struct ProducerBatch {
    pub(super) partition: u32,
    /// The index of the batch's first record among the producer's records for `partition`. Orders
    /// the batches of a partition.
    first_record_number: u64,
    pub(super) bytes: Bytes,
    pub(super) size_bytes: usize,
    pub(super) record_count: u64,
    /// The intended send time of each record. Empty at maximum rate.
    pub(super) intended_send_times_ns: Vec<u64>,
    pub(super) open_time_ns: u64,
    pub(super) attempt_count: u32,
}

impl ProducerBatch {
    /// Returns `self` with `bytes` emptied, for a batch that will not be resent. The other fields
    /// are kept for `WorkerStats`.
    pub(super) fn without_bytes(self) -> Self {
        Self { bytes: Bytes::new(), ..self }
    }
}

struct OpenBatch {
    builder: BatchBuilder,
    intended_send_times_ns: Vec<u64>,
    open_time_ns: u64,
    /// Whether `linger.ms` has elapsed. The batch accepts records until fewer than `in_flight`
    /// requests are pending.
    is_linger_expired: bool,
}

#[derive(Default)]
struct PartitionQueue {
    open_batch: Option<Box<OpenBatch>>,
    closed_batches: VecDeque<ProducerBatch>,
    next_record_number: u64,
    /// The number of records that were in aborted transactions.
    aborted_record_count: u64,
    /// The number of records sent under earlier producer epochs.
    prior_epoch_record_count: u64,
    /// Whether the partition has records in the current transaction.
    is_in_transaction: bool,
    in_flight_count: u32,
    /// Whether the partition is in a `ready_partitions` list.
    is_marked_ready: bool,
}

pub(super) struct RecordAccumulator {
    producer_index: u16,
    producer_identity: Option<batch::BatchProducer>,
    partitioner: Partitioner,
    first_partition_index: u32,
    partition_queues: Vec<PartitionQueue>,
    /// The open time and partition of each batch whose linger has not expired, oldest first.
    lingering_batches: VecDeque<(u64, u32)>,
    /// The partitions that have a sendable batch and are not yet assigned to a `ProduceChannel`.
    pub(super) ready_partitions: Vec<u32>,
    /// The number of bytes of `buffer_memory` that each record reserves, which is an upper bound on
    /// the mean encoded record size.
    record_bytes: usize,
    /// The free space below which a batch is full.
    min_record_bytes: usize,
    /// The number of undelivered records.
    pub(super) record_count: u64,
    pub(super) closed_batch_count: usize,
    /// The partitions in the current transaction, or `None` if the producer is not transactional.
    pub(super) transaction_partitions: Option<Vec<u32>>,
    /// Whether the current transaction will abort.
    pub(super) will_abort_transaction: bool,
    /// The initial buffer capacity of a new batch, based on the previous batch's size.
    initial_batch_capacity: usize,
}

impl RecordAccumulator {
    pub(super) fn new(
        shared_state: &LoadState<'_>,
        topic_index: usize,
        producer_index: u16,
        identity: Option<batch::BatchProducer>,
    ) -> Self {
        let cell = shared_state.cell;
        let record_bytes = cell.compute_mean_record_bytes() + RECORD_OVERHEAD_BYTES;
        let has_one_record_size =
            TrafficShape { arrivals: Arrivals::Even, rate_shape: None, ..cell.shape.clone() }
                == TrafficShape::default();
        Self {
            producer_index,
            producer_identity: identity,
            partitioner: Partitioner::new(cell, producer_index, shared_state.key_cdf.clone()),
            first_partition_index: shared_state.get_first_partition_index(topic_index) as u32,
            partition_queues: (0..cell.partitions).map(|_| PartitionQueue::default()).collect(),
            lingering_batches: VecDeque::new(),
            ready_partitions: Vec::new(),
            record_bytes,
            min_record_bytes: if has_one_record_size {
                record_bytes
            } else {
                VALUE_METADATA_BYTES + RECORD_OVERHEAD_BYTES
            },
            record_count: 0,
            closed_batch_count: 0,
            transaction_partitions: cell.producer.transactions.map(|_| Vec::new()),
            will_abort_transaction: false,
            initial_batch_capacity: HEADER_BYTES + record_bytes,
        }
    }

    /// Returns the number of additional records that fit in `buffer_memory`.
    pub(super) fn get_free_record_capacity(&self, cell: &CellConfig) -> u64 {
        ((cell.producer.buffer_memory / self.record_bytes) as u64).saturating_sub(self.record_count)
    }

    #[inline]
    pub(super) fn append(
        &mut self,
        context: &mut WorkerContext<'_>,
        intended_send_time_ns: u64,
        timestamp_ms: i64,
    ) {
        loop {
            let (partition, key_id) = self.partitioner.select_partition_and_key(
                context.shared_state.payload_generator,
                &mut context.record_buffers.key,
            );
            let free_bytes =
                self.try_append(context, partition, key_id, intended_send_time_ns, timestamp_ms);
            if free_bytes.is_none_or(|free_bytes| free_bytes < self.min_record_bytes) {
                self.close_batch(context, partition, true);
                self.mark_partition_ready_if_sendable(partition);
            }
            if free_bytes.is_some() {
                return;
            }
        }
    }

    /// Appends the next record of `partition`, and returns the free space in its batch. Returns
    /// `None` if the record does not fit in the open batch.
    #[inline]
    fn try_append(
        &mut self,
        context: &mut WorkerContext<'_>,
        partition: u32,
        key_id: Option<u64>,
        intended_send_time_ns: u64,
        timestamp_ms: i64,
    ) -> Option<usize> {
        let LoadState { cell, load, payload_generator, .. } = *context.shared_state;
        let queue = &mut self.partition_queues[partition as usize];
        let sequence_number = if self.will_abort_transaction {
            ValueMetadata::ABORTED_BIT | queue.aborted_record_count
        } else {
            queue.next_record_number - queue.aborted_record_count
        };
        let value_metadata = ValueMetadata {
            producer_index: self.producer_index,
            sequence_number,
            intended_send_time_ns,
        };
        let stream_index = self.first_partition_index + partition;
        let RecordBuffers { key, body: body_buffer } = &mut context.record_buffers;
        let key = key_id.map(|_| &key[..]);
        let (metadata_bytes, body) =
            payload_generator.generate_value(value_metadata, stream_index, key_id, body_buffer);
        let mut record_bytes = key.map_or(0, <[u8]>::len) + VALUE_METADATA_BYTES + body.len();
        let mut headers = Vec::new();
        if payload_generator.has_headers() {
            headers.extend(payload_generator.iter_headers(value_metadata, stream_index));
            let header_sizes = headers.iter().map(|(name, value)| {
                name.len() + value.map_or(0, <[u8]>::len) + HEADER_LENGTH_FIELD_BYTES
            });
            record_bytes += header_sizes.sum::<usize>();
        }
        if queue.open_batch.as_ref().is_some_and(|open_batch| {
            open_batch.builder.size() + record_bytes + RECORD_OVERHEAD_BYTES
                > cell.producer.batch_size
        }) {
            return None;
        }
        let open_batch = queue.open_batch.get_or_insert_with(|| {
            self.lingering_batches.push_back((context.now_ns, partition));
            Box::new(OpenBatch {
                builder: BatchBuilder::with_capacity(self.initial_batch_capacity),
                intended_send_times_ns: Vec::new(),
                open_time_ns: context.now_ns,
                is_linger_expired: false,
            })
        });
        if headers.is_empty() {
            open_batch.builder.push_parts(timestamp_ms, key, [&metadata_bytes, body]);
        } else {
            let value = [&metadata_bytes, body].concat();
            open_batch.builder.push(timestamp_ms, key, Some(&value), &headers);
        }
        if load.rate != Rate::Max {
            open_batch.intended_send_times_ns.push(intended_send_time_ns);
        }
        if let Some(transaction_partitions) = &mut self.transaction_partitions {
            transaction_partitions.extend(
                (!std::mem::replace(&mut queue.is_in_transaction, true)).then_some(partition),
            );
            queue.aborted_record_count += u64::from(self.will_abort_transaction);
        }
        queue.next_record_number += 1;
        self.record_count += 1;
        Some(cell.producer.batch_size.saturating_sub(open_batch.builder.size()))
    }

    fn close_batch(&mut self, context: &mut WorkerContext<'_>, partition: u32, is_full: bool) {
        let queue = &mut self.partition_queues[partition as usize];
        let Some(open_batch) = queue.open_batch.take() else { return };
        let OpenBatch { builder, intended_send_times_ns, open_time_ns, .. } = *open_batch;
        let record_count = builder.record_count() as u64;
        let first_record_number = queue.next_record_number - record_count;
        context.stats.uncompressed_batch_bytes += builder.size() as u64;
        self.initial_batch_capacity = builder.size() + self.record_bytes;
        self.partitioner.handle_batch_closed(builder.size(), is_full);
        let first_sequence =
            (first_record_number - queue.prior_epoch_record_count) as i32 & i32::MAX;
        let identity = self
            .producer_identity
            .map(|identity| batch::BatchProducer { base_sequence: first_sequence, ..identity });
        let codec = context.shared_state.cell.producer.compression;
        let bytes = Bytes::from(match identity.filter(|_| self.transaction_partitions.is_some()) {
            Some(producer) => builder.finish_in_transaction(codec, producer),
            None => builder.finish(codec, identity),
        });
        context.total_batch_bytes += bytes.len() as u64;
        context.stats.batch_bytes += bytes.len() as u64;
        queue.closed_batches.push_back(ProducerBatch {
            partition,
            first_record_number,
            size_bytes: bytes.len(),
            bytes,
            record_count,
            intended_send_times_ns,
            open_time_ns,
            attempt_count: 0,
        });
        self.closed_batch_count += 1;
    }

    /// Clears `transaction_partitions`. If `producer` has a new id or epoch, sequence numbers
    /// restart at 0.
    pub(super) fn reset_transaction(&mut self, producer: batch::BatchProducer) {
        let is_new_epoch = self.producer_identity.replace(producer) != Some(producer);
        for partition in self
            .transaction_partitions
            .iter_mut()
            .flat_map(|transaction_partitions| transaction_partitions.drain(..))
        {
            let queue = &mut self.partition_queues[partition as usize];
            queue.is_in_transaction = false;
            if is_new_epoch {
                queue.prior_epoch_record_count = queue.next_record_number;
            }
        }
    }

    /// Returns `open_time_ns` of the oldest open batch whose `linger.ms` has not elapsed.
    pub(super) fn find_oldest_lingering_batch_time_ns(&mut self) -> Option<u64> {
        while let Some(&(open_time_ns, partition)) = self.lingering_batches.front() {
            match &self.partition_queues[partition as usize].open_batch {
                Some(open_batch)
                    if open_batch.open_time_ns == open_time_ns && !open_batch.is_linger_expired =>
                {
                    return Some(open_time_ns);
                }
                _ => self.lingering_batches.pop_front(),
            };
        }
        None
    }

    /// Sets `is_linger_expired` on the open batches that were opened at or before `cutoff_time_ns`.
    pub(super) fn expire_lingering_batches(&mut self, cutoff_time_ns: Option<u64>) {
        while self
            .find_oldest_lingering_batch_time_ns()
            .is_some_and(|open_time_ns| Some(open_time_ns) <= cutoff_time_ns)
            && let Some((_, partition)) = self.lingering_batches.pop_front()
        {
            if let Some(open_batch) = &mut self.partition_queues[partition as usize].open_batch {
                open_batch.is_linger_expired = true;
            }
            self.mark_partition_ready_if_sendable(partition);
        }
    }

    fn mark_partition_ready_if_sendable(&mut self, partition: u32) {
        let queue = &mut self.partition_queues[partition as usize];
        let is_sendable = match queue.closed_batches.front() {
            // To preserve order, a batch is retried only when its partition's `in_flight_count` is
            // 0.
            Some(batch) => batch.attempt_count == 0 || queue.in_flight_count == 0,
            None => {
                queue.open_batch.as_ref().is_some_and(|open_batch| open_batch.is_linger_expired)
            }
        };
        if is_sendable && !std::mem::replace(&mut queue.is_marked_ready, true) {
            self.ready_partitions.push(partition);
        }
    }

    /// Returns the size in bytes of the next batch to send for `partition`.
    pub(super) fn peek_batch_size(&self, partition: u32) -> usize {
        let queue = &self.partition_queues[partition as usize];
        let get_open_batch_size =
            || queue.open_batch.as_ref().map_or(0, |open_batch| open_batch.builder.size());
        queue.closed_batches.front().map_or_else(get_open_batch_size, |batch| batch.bytes.len())
    }

    /// Dequeues the next batch to send for `partition`, and increments `in_flight_count`.
    pub(super) fn take_batch(
        &mut self,
        context: &mut WorkerContext<'_>,
        partition: u32,
    ) -> Option<ProducerBatch> {
        if self.partition_queues[partition as usize].closed_batches.is_empty() {
            self.close_batch(context, partition, false);
        }
        let queue = &mut self.partition_queues[partition as usize];
        queue.is_marked_ready = false;
        if queue.closed_batches.front()?.attempt_count > 0 && queue.in_flight_count > 0 {
            return None;
        }
        let mut batch = queue.closed_batches.pop_front()?;
        batch.attempt_count += 1;
        queue.in_flight_count += 1;
        self.closed_batch_count -= 1;
        self.mark_partition_ready_if_sendable(partition);
        Some(batch)
    }

    pub(super) fn complete_batch(&mut self, batch: &ProducerBatch) {
        self.partition_queues[batch.partition as usize].in_flight_count -= 1;
        self.record_count -= batch.record_count;
        self.mark_partition_ready_if_sendable(batch.partition);
    }

    /// Returns whether a batch that precedes `batch` in its partition is queued for retry.
    pub(super) fn has_earlier_retry(&self, batch: &ProducerBatch) -> bool {
        let next_batch = self.partition_queues[batch.partition as usize].closed_batches.front();
        next_batch.is_some_and(|queued_batch| {
            queued_batch.first_record_number < batch.first_record_number
        })
    }

    /// Inserts the failed `batch` into `closed_batches`, ordered by `first_record_number`.
    pub(super) fn requeue_batch(&mut self, batch: ProducerBatch) {
        let partition = batch.partition;
        let queue = &mut self.partition_queues[batch.partition as usize];
        queue.in_flight_count -= 1;
        queue.closed_batches.insert(
            queue.closed_batches.partition_point(|queued_batch| {
                queued_batch.first_record_number < batch.first_record_number
            }),
            batch,
        );
        self.closed_batch_count += 1;
        self.mark_partition_ready_if_sendable(partition);
    }
}
