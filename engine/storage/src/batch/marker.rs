//! The control batch that ends a transaction in one partition.

use bytes::{Buf, Bytes};

use super::header::{CONTROL_BIT, TRANSACTIONAL_BIT};
use super::{
    BatchBuilder, BatchHeader, BatchProducer, BatchRecord, CheckedBatch, Codec, HEADER_BYTES,
    RecordIter,
};
use crate::ids::ProducerId;

/// A transaction's outcome, as its coordinator writes it to each of its partitions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct TransactionMarker {
    /// The producer whose transaction the marker ends.
    pub producer_id: ProducerId,
    /// The producer's epoch after the transaction.
    pub producer_epoch: i16,
    /// Whether the marker commits the transaction, rather than aborting it.
    pub is_commit: bool,
    /// The epoch of the coordinator that wrote the marker, which fences earlier coordinators.
    pub coordinator_epoch: i32,
}

impl TransactionMarker {
    /// Decodes the marker in `batch`, which starts with `header`. Returns `None` if `batch` is not
    /// a valid control batch.
    #[inline(always)]
    pub fn from_batch(header: &BatchHeader, batch: &[u8]) -> Option<Self> {
        if header.is_control() { Self::from_control_batch(header, batch) } else { None }
    }

    fn from_control_batch(header: &BatchHeader, batch: &[u8]) -> Option<Self> {
        let body = batch.get(HEADER_BYTES..header.size())?;
        Self::from_record(header, &RecordIter::new(body).next()?.ok()?)
    }

    /// Decodes the marker in `record`, which belongs to a control batch.
    pub(crate) fn from_record(header: &BatchHeader, record: &BatchRecord<'_>) -> Option<Self> {
        let BatchProducer { id, epoch, .. } = header.producer()?;
        // The key and the value each start with a 2-byte version.
        let control_type = record.key?.get(2..4)?;
        let mut value = record.value?.get(2..)?;
        let is_commit = match control_type {
            [0, control_type @ (0 | 1)] => *control_type == 1,
            _ => return None,
        };
        Some(Self {
            producer_id: id,
            producer_epoch: epoch,
            is_commit,
            coordinator_epoch: value.try_get_i32().ok()?,
        })
    }

    /// Encodes the marker as a control batch with timestamp `now_ms`.
    pub fn to_batch(self, now_ms: i64) -> CheckedBatch {
        let mut builder = BatchBuilder::with_capacity(HEADER_BYTES + 32);
        let key = [0, 0, 0, self.is_commit.into()];
        builder.push_parts(now_ms, Some(&key), [&[0, 0], &self.coordinator_epoch.to_be_bytes()]);
        let producer = BatchProducer::without_sequence(self.producer_id, self.producer_epoch);
        let bytes = builder.finish_with_attributes(
            Codec::None,
            Some(producer),
            CONTROL_BIT | TRANSACTIONAL_BIT,
        );
        CheckedBatch(Bytes::from(bytes).into())
    }
}
