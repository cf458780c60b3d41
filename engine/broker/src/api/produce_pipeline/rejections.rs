//! Preserves the order of an idempotent producer's pipelined batches when admission control rejects
//! one of them.
//!
//! A partition with no state for a producer accepts any sequence number, so it would store a later
//! batch before the rejected batch. Later batches are therefore also rejected until the rejected
//! batch is retried.

use foldhash::HashMap;
use uringlog_storage::batch::BatchProducer;
use uringlog_storage::raw::{PartitionId, ProducerId};

const REJECTED_BATCH_COUNT_MAX: usize = 100_000;

/// The first rejected batch of each idempotent producer on one connection.
#[derive(Default)]
pub(crate) struct RejectedBatches(HashMap<(PartitionId, ProducerId), BatchProducer>);

impl RejectedBatches {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns whether a batch of `producer` may be appended to `partition`.
    /// `is_partition_rejected` is the result of `AdmissionControl::should_reject_batch(partition)`.
    #[cold]
    pub(crate) fn admit_batch(
        &mut self,
        partition: PartitionId,
        producer: Option<BatchProducer>,
        is_partition_rejected: bool,
    ) -> bool {
        let Some(producer) = producer else { return !is_partition_rejected };
        let key = (partition, producer.id);
        let follows_rejected_batch = self.0.get(&key).is_some_and(|rejected_batch| {
            rejected_batch.epoch == producer.epoch
                && rejected_batch.base_sequence < producer.base_sequence
        });
        if follows_rejected_batch {
            return false;
        }
        if !is_partition_rejected {
            self.0.remove(&key);
        } else if self.0.len() < REJECTED_BATCH_COUNT_MAX {
            self.0.insert(key, producer);
        }
        !is_partition_rejected
    }
}

#[cfg(test)]
mod tests {
    use uringlog_storage::raw::TopicId;

    use super::*;

    #[test]
    fn later_batches_are_rejected_until_the_first_rejected_batch_is_retried() {
        let partition = PartitionId { topic: TopicId(uuid::Uuid::nil()), index: 0 };
        let build_producer =
            |base_sequence| Some(BatchProducer { id: ProducerId(1), epoch: 0, base_sequence });
        let mut rejected_batches = RejectedBatches::default();
        assert!(!rejected_batches.admit_batch(partition, build_producer(0), true));
        assert!(rejected_batches.admit_batch(partition, None, false));
        assert!(!rejected_batches.admit_batch(partition, build_producer(5), false));
        assert!(rejected_batches.admit_batch(partition, build_producer(0), false));
        assert!(rejected_batches.admit_batch(partition, build_producer(5), false));
        assert!(rejected_batches.is_empty());
    }
}
