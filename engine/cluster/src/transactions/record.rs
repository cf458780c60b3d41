//! The records of the transactions topic. Each holds the complete state of one transactional id.
//!
//! The key type is one that Kafka does not use, and the value is encoded with postcard, so the
//! order and types of the fields of `TxnMetadata` are part of the on-disk format.

use std::collections::{BTreeMap, BTreeSet};

use bytes::BufMut;
use serde::{Deserialize, Serialize};
use uringlog_storage::raw::{PartitionId, ProducerId, TopicId};

use super::ProducerIdAndEpoch;
use crate::encoding::{RecordDecodeError, decode_value, encode_value, put_string, take_string};

const TRANSACTION_KEY_TYPE: i16 = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum TxnState {
    Empty,
    Ongoing,
    /// The outcome is decided (true for a commit) and markers are being written.
    Prepare(bool),
    Complete(bool),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct TxnMetadata {
    pub(super) producer: ProducerIdAndEpoch,
    /// The producer epoch before the last increment. A request with `last_epoch` may be a retry
    /// after a lost response.
    pub(super) last_epoch: Option<i16>,
    /// The producer id that was replaced when its epochs were exhausted.
    pub(super) previous_producer_id: Option<ProducerId>,
    pub(super) next_producer_id: Option<ProducerId>,
    pub(super) state: TxnState,
    /// The number of transactions begun with this transactional id.
    pub(super) txn_number: u64,
    pub(super) partitions: BTreeMap<TopicId, BTreeSet<u32>>,
    pub(super) timeout_ms: i32,
    pub(super) started_at_ms: Option<i64>,
    pub(super) updated_at_ms: i64,
}

impl TxnMetadata {
    /// The state of a transactional id that has no producer yet. This value is never stored.
    pub(super) const UNINITIALIZED: Self = Self {
        producer: ProducerIdAndEpoch { id: ProducerId(-1), epoch: -1 },
        last_epoch: None,
        previous_producer_id: None,
        next_producer_id: None,
        state: TxnState::Empty,
        txn_number: 0,
        partitions: BTreeMap::new(),
        timeout_ms: 0,
        started_at_ms: None,
        updated_at_ms: 0,
    };

    pub(super) fn is_initialized(&self) -> bool {
        self.producer.id.0 >= 0
    }

    pub(super) fn contains_partition(&self, partition: PartitionId) -> bool {
        self.partitions
            .get(&partition.topic)
            .is_some_and(|partition_indexes| partition_indexes.contains(&partition.index))
    }

    pub(super) fn iter_partitions(&self) -> impl Iterator<Item = PartitionId> {
        self.partitions.iter().flat_map(|(&topic, partition_indexes)| {
            partition_indexes.iter().map(move |&index| PartitionId { topic, index })
        })
    }
}

/// Returns the key and value of the record for `transactional_id`. If `metadata` is `None`, the
/// record is a tombstone.
pub(super) fn encode_record(
    transactional_id: &str,
    metadata: Option<&TxnMetadata>,
) -> (Vec<u8>, Option<Vec<u8>>) {
    let mut key = Vec::with_capacity(4 + transactional_id.len());
    key.put_i16(TRANSACTION_KEY_TYPE);
    put_string(&mut key, transactional_id);
    (key, metadata.map(encode_value))
}

pub(super) fn decode_record(
    key: &[u8],
    value: Option<&[u8]>,
) -> Result<(String, Option<TxnMetadata>), RecordDecodeError> {
    let transactional_id = key
        .strip_prefix(&TRANSACTION_KEY_TYPE.to_be_bytes())
        .and_then(|mut key| take_string(&mut key));
    transactional_id.zip(decode_value(value)).ok_or(RecordDecodeError)
}
