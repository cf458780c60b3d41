//! The last batches of each idempotent producer in one partition, which identify a duplicate batch.

use std::collections::{BTreeMap, HashSet};

use serde::{Deserialize, Serialize};

use super::TransactionState;
use crate::batch::{BatchHeader, BatchProducer};
use crate::error::Error;
use crate::ids::{Offset, ProducerId};
use crate::request::ProducerState;

/// The number of batches retained per producer for duplicate detection, which equals Kafka's limit
/// on in-flight requests of an idempotent producer.
const RETAINED_BATCH_COUNT: usize = 5;
/// The number of producers in one partition at which the least recently active 10% are evicted.
const PRODUCER_COUNT_MAX: usize = 20_000;

/// The metadata of one appended batch.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct BatchMetadata {
    first_sequence: i32,
    pub(crate) record_count: i32,
    pub(crate) base_offset: Offset,
    pub(crate) max_timestamp_ms: i64,
}

/// The result of comparing a batch's sequence number with its producer's state.
pub(crate) enum SequenceCheck {
    InOrder,
    Duplicate(BatchMetadata),
    /// The sequence number is above 0, but the producer has no state. As in Kafka, the batch is
    /// accepted, because the state may have expired.
    UnknownProducer(BatchProducer),
    OutOfOrder(BatchProducer, Error),
    /// The batch's producer epoch is lower than the producer's current epoch. The field contains
    /// the current epoch.
    StaleEpoch(i16),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct ProducerEntry {
    epoch: i16,
    next_sequence: i32,
    last_append_ms: i64,
    /// The producer's last `RETAINED_BATCH_COUNT` batches, oldest first.
    batches: Vec<BatchMetadata>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct ProducerStateMap(BTreeMap<ProducerId, ProducerEntry>);

impl ProducerStateMap {
    #[inline]
    pub(crate) fn check_sequence(&self, header: &BatchHeader) -> SequenceCheck {
        let Some(producer) = header.producer() else { return SequenceCheck::InOrder };
        let actual_sequence = producer.base_sequence;
        let Some(producer_entry) = self.0.get(&producer.id) else {
            return if actual_sequence > 0 {
                SequenceCheck::UnknownProducer(producer)
            } else {
                SequenceCheck::InOrder
            };
        };
        if producer.epoch < producer_entry.epoch {
            return SequenceCheck::StaleEpoch(producer_entry.epoch);
        }
        let is_same_epoch = producer.epoch == producer_entry.epoch;
        let expected_sequence = if is_same_epoch { producer_entry.next_sequence } else { 0 };
        if actual_sequence < 0 || actual_sequence == expected_sequence {
            return SequenceCheck::InOrder;
        }
        let is_duplicate = |batch: &&BatchMetadata| {
            is_same_epoch
                && batch.first_sequence == actual_sequence
                && batch.record_count == header.record_count
        };
        match producer_entry.batches.iter().find(is_duplicate) {
            Some(batch) => SequenceCheck::Duplicate(*batch),
            None => SequenceCheck::OutOfOrder(
                producer,
                Error::OutOfOrderSequence { expected: expected_sequence, found: actual_sequence },
            ),
        }
    }

    pub(super) fn apply_batch(&mut self, header: &BatchHeader, now_ms: i64) {
        let Some(producer) = header.producer() else { return };
        if self.0.len() >= PRODUCER_COUNT_MAX && !self.0.contains_key(&producer.id) {
            self.evict_lru_producers();
        }
        let producer_entry = self.0.entry(producer.id).or_default();
        if std::mem::replace(&mut producer_entry.epoch, producer.epoch) != producer.epoch {
            producer_entry.batches = Vec::new();
            producer_entry.next_sequence = 0;
        }
        producer_entry.last_append_ms = now_ms;
        // A batch that a coordinator writes for a producer has no sequence number.
        if producer.base_sequence < 0 {
            return;
        }
        if producer_entry.batches.len() >= RETAINED_BATCH_COUNT {
            producer_entry.batches.remove(0);
        }
        producer_entry.next_sequence = producer.compute_next_sequence(header.offset_count());
        producer_entry.batches.reserve_exact(1);
        producer_entry.batches.push(BatchMetadata {
            first_sequence: producer.base_sequence,
            record_count: header.offset_count(),
            base_offset: header.base_offset,
            max_timestamp_ms: header.max_timestamp_ms,
        });
    }

    pub(crate) fn contains(&self, id: ProducerId) -> bool {
        self.0.contains_key(&id)
    }

    /// Returns the offset after the last batch of producer `id`, if known.
    pub(crate) fn get_end_offset(&self, id: ProducerId) -> Option<Offset> {
        self.0.get(&id)?.batches.last().map(|batch| batch.base_offset.plus(batch.record_count))
    }

    /// Returns a `ProducerState` for each producer that has an entry in this map or an open
    /// transaction in `transactions`.
    pub(crate) fn describe_producers(&self, transactions: &TransactionState) -> Vec<ProducerState> {
        let expired_producer_ids =
            transactions.iter_ongoing_producers().filter(|id| !self.contains(*id));
        let describe_producer = |id| {
            let producer_entry = self.0.get(&id);
            let last_batch =
                producer_entry.and_then(|producer_entry| producer_entry.batches.last());
            ProducerState {
                id,
                epoch: producer_entry.map_or(0, |producer_entry| producer_entry.epoch),
                last_sequence: last_batch.map(|batch| {
                    batch.first_sequence.wrapping_add(batch.record_count - 1) & i32::MAX
                }),
                last_append_ms: producer_entry.map(|producer_entry| producer_entry.last_append_ms),
                coordinator_epoch: transactions.get_coordinator_epoch(id),
                transaction_start_offset: transactions.get_start_offset(id),
            }
        };
        self.0.keys().copied().chain(expired_producer_ids).map(describe_producer).collect()
    }

    /// Returns the base offset of each producer's last batch.
    pub(crate) fn collect_last_batch_offsets(&self) -> HashSet<Offset> {
        self.0
            .values()
            .filter_map(|producer_entry| Some(producer_entry.batches.last()?.base_offset))
            .collect()
    }

    /// Removes the batches at or after `end_offset`, and each producer that has no batch left.
    pub(crate) fn truncate(&mut self, end_offset: Offset) {
        self.0.retain(|_, producer_entry| {
            producer_entry.batches.retain(|batch| batch.base_offset < end_offset);
            let Some(last_batch) = producer_entry.batches.last_mut() else { return false };
            last_batch.record_count = i64::from(last_batch.record_count)
                .min(end_offset.0 - last_batch.base_offset.0)
                as i32;
            producer_entry.next_sequence =
                last_batch.first_sequence.wrapping_add(last_batch.record_count) & i32::MAX;
            true
        });
    }

    fn evict_lru_producers(&mut self) {
        let get_eviction_key = |id: &ProducerId, producer_entry: &ProducerEntry| {
            (
                producer_entry.last_append_ms,
                producer_entry.batches.last().map(|batch| batch.base_offset),
                *id,
            )
        };
        let mut eviction_keys: Vec<_> = self
            .0
            .iter()
            .map(|(id, producer_entry)| get_eviction_key(id, producer_entry))
            .collect();
        let (_, &mut threshold_key, _) = eviction_keys.select_nth_unstable(PRODUCER_COUNT_MAX / 10);
        self.0.retain(|id, producer_entry| get_eviction_key(id, producer_entry) >= threshold_key);
    }

    /// Removes the producers whose `last_append_ms` is at or before `cutoff_ms`. As in Kafka, a
    /// producer with an open transaction does not expire.
    pub(super) fn remove_expired_producers(
        &mut self,
        cutoff_ms: i64,
        transactions: &TransactionState,
    ) {
        self.0.retain(|id, producer_entry| {
            producer_entry.last_append_ms > cutoff_ms
                || transactions.get_start_offset(*id).is_some()
        });
    }
}
