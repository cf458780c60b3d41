//! Checks replica invariants: on the segment files during a simulation run, and on the records that
//! a consumer reads from each replica after the run.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use uringlog_cluster::controller::LogEnd;
use uringlog_cluster::image::NodeId;
use uringlog_cluster::replicas::{FrameBody, ReplicationFrame};
use uringlog_io::simulated::SimulatedDisk;
use uringlog_storage::Offset;
use uringlog_storage::batch::{BatchHeader, HEADER_BYTES, RecordIter};
use uringlog_storage::raw::{PartitionId, ReplicaPosition};

use crate::simulation::{COMPACTED_TOPIC, get_topic_name};

/// A record's key and value. A tombstone has no value.
pub(crate) type KeyValueRecord = (u8, Option<u64>);
pub(crate) type ReplicaLog = BTreeMap<i64, KeyValueRecord>;

/// The bit that is set in the value of each record of an aborted transaction.
pub(crate) const ABORTED_BIT: u64 = 1;

#[derive(Debug)]
#[allow(dead_code, reason = "the fields are read only by Debug, in failure messages")]
pub(crate) enum InvariantViolation {
    /// The record at (partition id, offset) was acknowledged with acks=all and is missing from the
    /// log.
    LostRecord(PartitionId, i64),
    /// Two different records were observed below a high watermark at (partition id, offset).
    ConflictingRecords(PartitionId, i64),
    /// The replicas of this partition have the same log end offset but different records.
    ReplicaDivergence(PartitionId),
    /// A `read_committed` consumer read an aborted record at (partition id, offset).
    AbortedRead(PartitionId, i64),
    /// A replica's log start offset is below an offset that DeleteRecords has acknowledged.
    LogStartRegression(PartitionId, Offset),
    /// A follower's log was reset, although its end offset was at or above the leader's log start
    /// offset.
    UnnecessaryLogReset(PartitionId),
    /// The cluster did not converge by `CONVERGENCE_DEADLINE`. Contains the partition states.
    NoConvergence(String),
}

#[derive(Default)]
pub(crate) struct ReplicaChecker {
    pub(crate) acknowledged_records: BTreeMap<(PartitionId, i64), KeyValueRecord>,
    observed_records: BTreeMap<(PartitionId, i64), KeyValueRecord>,
    /// The highest offset sent in a DeleteRecords request, by partition.
    pub(crate) requested_log_starts: BTreeMap<PartitionId, Offset>,
    /// The highest offset acknowledged in a DeleteRecords response, by partition.
    pub(crate) acknowledged_log_starts: BTreeMap<PartitionId, Offset>,
    /// The keys for which a tombstone was sent outside an aborted transaction.
    pub(crate) deleted_keys: BTreeSet<(PartitionId, u8)>,
    /// The session id and log end of each follower's last `FrameBody::OpenSession`.
    open_session_requests: BTreeMap<(NodeId, PartitionId), (u32, LogEnd)>,
}

/// Parses the complete batches at the start of `bytes`.
pub(crate) fn parse_batches(mut bytes: &[u8]) -> impl Iterator<Item = (BatchHeader, &[u8])> {
    std::iter::from_fn(move || {
        let header = BatchHeader::parse(bytes).filter(BatchHeader::is_well_formed)?;
        Some((header, bytes.split_off(..header.size())?))
    })
}

pub(crate) fn parse_records(
    header: &BatchHeader,
    batch: &[u8],
) -> impl Iterator<Item = (i64, KeyValueRecord)> {
    RecordIter::new(&batch[HEADER_BYTES..]).map(Result::unwrap).map(|record| {
        let value = record.value.map(|value| u64::from_be_bytes(value.try_into().unwrap()));
        (header.base_offset.plus(record.offset_delta).0, (record.key.unwrap()[0], value))
    })
}

fn read_replica_log(
    disk: &SimulatedDisk,
    partition_id: PartitionId,
    position: &ReplicaPosition,
) -> ReplicaLog {
    let log_directory =
        Path::new("/data").join(format!("{}-{}", get_topic_name(partition_id), partition_id.index));
    let mut log = ReplicaLog::new();
    for path in disk.list_files().iter().filter(|path| {
        path.parent() == Some(&log_directory) && path.extension() == Some("log".as_ref())
    }) {
        for (header, batch) in parse_batches(&disk.read_contents(path).unwrap())
            .take_while(|(header, _)| header.base_offset < position.high_watermark)
            .filter(|(header, _)| !header.is_control())
        {
            log.extend(parse_records(&header, batch));
        }
    }
    log.split_off(&position.leader_offsets.log_start_offset.0)
}

/// Returns the offset and value of each key's last record in `log`, omitting deleted keys.
fn get_latest_values(log: &ReplicaLog) -> BTreeMap<u8, (i64, u64)> {
    let latest_values: BTreeMap<_, _> =
        log.iter().map(|(offset, (key, value))| (*key, (*offset, *value))).collect();
    latest_values
        .into_iter()
        .filter_map(|(key, (offset, value))| Some((key, (offset, value?))))
        .collect()
}

impl ReplicaChecker {
    pub(crate) fn record_open_session(&mut self, sender: NodeId, frame: &ReplicationFrame) {
        if let FrameBody::OpenSession(open_request) = &frame.body {
            self.open_session_requests
                .insert((sender, frame.partition), (frame.session_id, open_request.log_end));
        }
    }

    /// Returns whether `frame` makes `receiver` reset a log whose end offset is at or above the
    /// leader's log start offset. Fails with `UnnecessaryLogReset` on such a reset if
    /// `can_tombstones_expire` is false.
    pub(crate) fn check_log_reset(
        &self,
        receiver: NodeId,
        frame: &ReplicationFrame,
        can_tombstones_expire: bool,
    ) -> Result<bool, InvariantViolation> {
        let is_log_reset =
            match (&frame.body, self.open_session_requests.get(&(receiver, frame.partition))) {
                (FrameBody::ResetLog(origin), Some((session_id, (Some(_), end_offset)))) => {
                    *session_id == frame.session_id && *end_offset >= origin.log_start_offset
                }
                _ => false,
            };
        if is_log_reset && !can_tombstones_expire {
            Err(InvariantViolation::UnnecessaryLogReset(frame.partition))
        } else {
            Ok(is_log_reset)
        }
    }

    /// Checks that the records on `disk` below `position.high_watermark` match `observed_records`.
    /// Partition `partition_id` must receive only acks=all appends.
    pub(crate) fn check_replica(
        &mut self,
        disk: &SimulatedDisk,
        partition_id: PartitionId,
        position: &ReplicaPosition,
    ) -> Result<(), InvariantViolation> {
        for (offset, record) in read_replica_log(disk, partition_id, position) {
            if *self.observed_records.entry((partition_id, offset)).or_insert(record) != record {
                return Err(InvariantViolation::ConflictingRecords(partition_id, offset));
            }
        }
        Ok(())
    }

    /// Checks that `logs`, which a `read_committed` consumer read from each replica of partition
    /// `partition_id` from `start_offset`, agree and contain every acknowledged record and no aborted record.
    pub(crate) fn check_final_logs(
        &self,
        partition_id: PartitionId,
        start_offset: Offset,
        logs: &[ReplicaLog],
    ) -> Result<(), InvariantViolation> {
        let is_aborted = |(_, (_, value)): &(&i64, &KeyValueRecord)| {
            value.is_some_and(|value| value & ABORTED_BIT != 0)
        };
        if let Some((offset, _)) = logs.iter().flatten().find(is_aborted) {
            return Err(InvariantViolation::AbortedRead(partition_id, *offset));
        }
        let is_compacted = get_topic_name(partition_id) == COMPACTED_TOPIC;
        let log = &logs[0];
        if logs.iter().any(|other_log| {
            if is_compacted {
                get_latest_values(other_log) != get_latest_values(log)
            } else {
                other_log != log
            }
        }) {
            return Err(InvariantViolation::ReplicaDivergence(partition_id));
        }
        // Compaction may have removed every record of a key that has a tombstone.
        let latest_values = get_latest_values(log);
        let is_replaced = |offset, key| {
            is_compacted
                && latest_values.get(&key).map_or(
                    self.deleted_keys.contains(&(partition_id, key)),
                    |(latest_offset, _)| *latest_offset > offset,
                )
        };
        let mut acknowledged_records = self
            .acknowledged_records
            .range((partition_id, start_offset.0)..(partition_id, i64::MAX));
        match acknowledged_records.find(|((_, offset), record)| {
            log.get(offset) != Some(record) && !is_replaced(*offset, record.0)
        }) {
            Some(((_, offset), _)) => Err(InvariantViolation::LostRecord(partition_id, *offset)),
            None => Ok(()),
        }
    }
}
