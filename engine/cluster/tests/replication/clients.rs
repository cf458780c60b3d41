//! The workload: non-transactional and transactional producers with arbitrary timestamps, and
//! DeleteRecords.

use std::collections::BTreeMap;

use uringlog_storage::batch::{BatchBuilder, CheckedBatch, TransactionMarker};
use uringlog_storage::raw::{PartitionId, ProducerId, ShardRequest};
use uringlog_storage::{Ack, Offset};

use crate::checker::{ABORTED_BIT, KeyValueRecord};
use crate::node::Requester;
use crate::simulation::{ACKS_ALL_TOPIC, COMPACTED_TOPIC, Simulation, get_topic_name};

/// The number of keys that are overwritten throughout a simulation run. Each key at or above
/// `HOT_KEY_COUNT` is written for only 1 s, so only a tombstone can supersede its last value.
const HOT_KEY_COUNT: u8 = 6;
const PRODUCER_COUNT: i64 = 2;
const HOUR_MS: i64 = 60 * 60 * 1000;

/// A producer's open transaction in one partition. `will_commit` is chosen when the transaction
/// begins.
pub(crate) struct Transaction {
    pub(crate) id: u64,
    will_commit: bool,
    /// The number of data batches still to send. At 0, the marker is resent until it is
    /// acknowledged.
    remaining_batch_count: u8,
}

pub(crate) type OpenTransactions = BTreeMap<(PartitionId, ProducerId), Transaction>;

impl Simulation {
    /// Sends one append, transaction marker or DeleteRecords request to a random partition.
    pub(crate) fn send_client_request(&mut self) {
        let partition_id = self.choose_partition();
        let (requester, request) = match self.rng.u8(..100) {
            0 if get_topic_name(partition_id) == ACKS_ALL_TOPIC => {
                return self.send_trim_request(partition_id);
            }
            ..30 => self.build_transactional_request(partition_id),
            _ => self.build_append_request(partition_id),
        };
        self.send_request_to_leader(partition_id, requester, request);
    }

    /// Sends the marker of a random open transaction in `transactions`.
    pub(crate) fn end_transaction(&mut self) {
        let Some(&(partition_id, producer)) = self.rng.choice(self.transactions.keys()) else {
            return;
        };
        let (requester, request) = self.build_marker_request(partition_id, producer);
        self.send_request_to_leader(partition_id, requester, request);
    }

    /// Sends `request` to a random node that considers itself the leader of partition `partition_id`.
    fn send_request_to_leader(
        &mut self,
        partition_id: PartitionId,
        requester: Requester,
        request: ShardRequest,
    ) {
        let processes =
            self.simulated_nodes.iter_mut().flat_map(|simulated_node| &mut simulated_node.process);
        if let Some(process) = self.rng.choice(Vec::from_iter(
            processes.filter(|process| process.replicas.is_leader(partition_id)),
        )) {
            process.shard.handle_request(requester, partition_id, request);
        }
    }

    fn send_trim_request(&mut self, partition_id: PartitionId) {
        let positions = self.get_replica_positions(partition_id);
        let Some(high_watermark) =
            positions.iter().map(|(_, position)| position.high_watermark).max()
        else {
            return;
        };
        let start_offset = Offset(self.rng.i64(0..=high_watermark.0));
        let requested_log_start =
            self.checker.requested_log_starts.entry(partition_id).or_default();
        *requested_log_start = start_offset.max(*requested_log_start);
        self.send_request_to_leader(
            partition_id,
            Requester::Trim(partition_id, start_offset),
            ShardRequest::Trim(Some(start_offset)),
        );
    }

    fn build_append_request(&mut self, partition_id: PartitionId) -> (Requester, ShardRequest) {
        let (record, batch_builder) = self.build_batch(partition_id, true);
        let batch = CheckedBatch::from_builder(batch_builder, &self.config);
        if get_topic_name(partition_id) == COMPACTED_TOPIC && self.rng.bool() {
            (Requester::Ignored, ShardRequest::Append { batch, ack: Ack::Written })
        } else if self.has_synced_acks {
            (
                Requester::Producer(partition_id, record),
                ShardRequest::Append { batch, ack: Ack::Durable },
            )
        } else {
            (Requester::Producer(partition_id, record), ShardRequest::AppendReplicated(batch))
        }
    }

    fn build_transactional_request(
        &mut self,
        partition_id: PartitionId,
    ) -> (Requester, ShardRequest) {
        let producer_id = ProducerId(self.rng.i64(0..PRODUCER_COUNT));
        let transaction =
            self.transactions.entry((partition_id, producer_id)).or_insert_with(|| Transaction {
                id: self.rng.u64(..),
                will_commit: self.rng.bool(),
                remaining_batch_count: self.rng.u8(1..5),
            });
        if transaction.remaining_batch_count == 0 {
            return self.build_marker_request(partition_id, producer_id);
        }
        transaction.remaining_batch_count -= 1;
        let will_commit = transaction.will_commit;
        let (record, batch_builder) = self.build_batch(partition_id, will_commit);
        let batch = CheckedBatch::from_transactional_builder(batch_builder, producer_id, 0);
        let requester = if will_commit {
            Requester::Producer(partition_id, record)
        } else {
            Requester::Ignored
        };
        (requester, ShardRequest::Append { batch, ack: Ack::Durable })
    }

    fn build_marker_request(
        &self,
        partition_id: PartitionId,
        producer: ProducerId,
    ) -> (Requester, ShardRequest) {
        let transaction = &self.transactions[&(partition_id, producer)];
        let marker = TransactionMarker {
            producer_id: producer,
            producer_epoch: 0,
            is_commit: transaction.will_commit,
            coordinator_epoch: 0,
        };
        let request =
            ShardRequest::Append { batch: marker.to_batch(self.now.unix_ms), ack: Ack::Durable };
        (Requester::Marker(transaction.id), request)
    }

    /// Builds a batch of one to three copies of a random record.
    fn build_batch(
        &mut self,
        partition_id: PartitionId,
        is_committed: bool,
    ) -> (KeyValueRecord, BatchBuilder) {
        let elapsed_seconds = self.now.monotonic.as_secs() as u8;
        let value = self.rng.u64(..) & !ABORTED_BIT | if is_committed { 0 } else { ABORTED_BIT };
        let (key, value) = match self.rng.u8(..20) {
            0 | 1 => (HOT_KEY_COUNT + elapsed_seconds, Some(value)),
            2 => (HOT_KEY_COUNT + self.rng.u8(..=elapsed_seconds), None),
            3 => (0, None),
            _ => (self.rng.u8(..HOT_KEY_COUNT), Some(value)),
        };
        if value.is_none() && is_committed {
            self.checker.deleted_keys.insert((partition_id, key));
        }
        let timestamp_ms = match self.rng.u8(..self.timestamp_kind_count) {
            0 => self.now.unix_ms + self.timestamp_skew_ms,
            1 => self.now.unix_ms - self.rng.i64(0..100_000 * HOUR_MS),
            2 => self.now.unix_ms + self.rng.i64(0..HOUR_MS),
            _ => -1,
        };
        let mut batch_builder = BatchBuilder::default();
        let value_bytes = value.map(u64::to_be_bytes);
        for _ in 0..self.rng.u8(1..4) {
            batch_builder.push(
                timestamp_ms,
                Some(&[key]),
                value_bytes.as_ref().map(|bytes| &bytes[..]),
                &[],
            );
        }
        ((key, value), batch_builder)
    }
}
