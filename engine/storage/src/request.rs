//! The requests that a shard handles, and its responses.

use std::sync::Arc;

use bytes::Bytes;
use uringlog_io::FileSlice;

use crate::batch::CheckedBatch;
use crate::config::LogConfig;
use crate::ids::{LeaderEpoch, Offset, ProducerId, Watermarks};
use crate::topic::PartitionSpec;

/// A request on one partition. Each request gets exactly one response, unless its variant documents
/// otherwise.
#[derive(Debug)]
pub enum ShardRequest {
    /// Appends a batch, and responds with [`ShardResponse::Appended`] once it satisfies `ack`. A
    /// transactional batch is always made durable, because its producer may commit after a power
    /// loss.
    Append {
        /// The validated batch to append.
        batch: CheckedBatch,
        /// The durability level that `batch` must reach before the response.
        ack: Ack,
    },
    /// Appends a batch, and responds once every in-sync replica has written it.
    AppendReplicated(CheckedBatch),
    /// Appends a batch durably, for a producer that starts each transaction at sequence number 0.
    AppendFromZero(CheckedBatch),
    /// Responds with [`ShardResponse::Appended`], as for an empty batch, once every earlier batch
    /// is durable.
    Sync,
    /// Like [`Self::Sync`], but waits only for the batches of the given producer.
    SyncProducer(ProducerId),
    /// Lists the partition's producer states. Responds with [`ShardResponse::Producers`].
    DescribeProducers,
    /// Locates the batches that the `ReadRequest` selects. Responds with [`ShardResponse::Read`].
    Read(ReadRequest),
    /// Reads the `FileSlice` into memory, and responds with [`ShardResponse::SliceLoaded`].
    LoadSlice(FileSlice),
    /// Cancels the delayed read that has the same request id. Neither request gets a response.
    CancelRead,
    /// Looks up the offset that the `OffsetQuery` selects. Responds with
    /// [`ShardResponse::OffsetLookup`].
    FindOffset(OffsetQuery),
    /// Looks up the latest leader epoch at or before the given epoch, and its end offset. Responds
    /// with [`ShardResponse::OffsetLookup`].
    FindEpochEnd(LeaderEpoch),
    /// Starts verifying the batches at the given offset, even if a read would skip their
    /// verification. Responds with [`ShardResponse::Completed`] immediately.
    Verify(Offset),
    /// Gets the total size of the partition's segments. Responds with [`ShardResponse::Size`].
    GetSize,
    /// Advances the log start offset to the given offset, or to the high watermark for `None`.
    /// Responds with [`ShardResponse::OffsetLookup`] once the new log start offset is durable.
    Trim(Option<Offset>),
    /// Removes the records at and after the given offset. Responds with
    /// [`ShardResponse::Completed`] once the truncation is durable.
    Truncate(Offset),
    /// Replaces the partition's `LogConfig`. Responds with [`ShardResponse::Completed`].
    Configure(Arc<LogConfig>),
    /// Durably creates the partition's files, and starts to serve it. Responds with
    /// [`ShardResponse::Completed`].
    Create(Box<PartitionSpec>),
    /// Like [`Self::Create`], but creates a replica whose initial state is the `LogOrigin`.
    CreateReplica(Box<PartitionSpec>, LogOrigin),
    /// Stops serving the partition, and deletes its files. Responds with
    /// [`ShardResponse::Completed`].
    Remove,
}

/// The durability at which an append is acknowledged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ack {
    /// The batch is in the page cache, and survives a process crash.
    Written,
    /// The batch is synced, and survives a power loss.
    Durable,
}

/// The isolation level of a read, which determines its maximum offset.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FetchIsolation {
    /// Reads up to the last stable offset, and lists the aborted transactions.
    LastStable,
    /// Reads up to the high watermark.
    HighWatermark,
    /// Reads from the start of the first segment up to the written end offset. Follower replicas
    /// use this level.
    Written,
}

impl FetchIsolation {
    /// Returns the isolation of a `read_committed` or a `read_uncommitted` consumer.
    pub fn from_read_committed(is_read_committed: bool) -> Self {
        if is_read_committed { Self::LastStable } else { Self::HighWatermark }
    }
}

/// A read of whole batches from one segment.
#[derive(Clone, Copy, Debug)]
pub struct ReadRequest {
    /// The offset to read from. The read starts at the batch that contains `offset`, or at the next
    /// batch if `offset` is in a gap.
    pub offset: Offset,
    /// The position that an earlier read returned for `offset`. A valid position avoids a seek.
    pub start_position: Option<SegmentPosition>,
    /// The maximum total size of the batches. Only a single first batch may exceed it.
    pub max_bytes: usize,
    /// Whether the read may search the disk and verify batches. If false, the read may return
    /// [`ReadRecords::SeekRequired`].
    pub allows_seek: bool,
    /// The isolation level, which determines the maximum offset of the read.
    pub isolation: FetchIsolation,
    /// If set, the read is delayed until the condition holds.
    pub wait_condition: Option<WaitCondition>,
}

/// The state of a partition that a delayed read waits for.
#[derive(Clone, Copy, Debug)]
pub enum WaitCondition {
    /// The [visible end offset](Watermarks::end) exceeds the given offset.
    EndExceeds(Offset),
    /// The watermarks differ from the given watermarks.
    WatermarksChange(Watermarks),
}

impl ReadRequest {
    /// Returns whether `wait_condition` delays the read of a partition with `watermarks`.
    pub(crate) fn must_wait(&self, watermarks: Watermarks) -> bool {
        match self.wait_condition {
            None => false,
            Some(WaitCondition::EndExceeds(offset)) => {
                watermarks.end(self.isolation == FetchIsolation::LastStable) <= offset
            }
            Some(WaitCondition::WatermarksChange(known_watermarks)) => {
                watermarks == known_watermarks
            }
        }
    }
}

/// The segment and byte position of an existing batch, or of the next batch to be appended. A
/// position is valid only for the partition that returned it.
#[derive(Clone, Copy, Debug)]
pub struct SegmentPosition {
    /// The base offset of the batch.
    pub(crate) offset: Offset,
    pub(crate) segment_base_offset: Offset,
    pub(crate) position: u64,
    /// The partition's segment generation when the position was created. Replacing segments changes
    /// the generation, and invalidates the position.
    pub(crate) segment_generation: u32,
}

/// An offset to look up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OffsetQuery {
    /// The log start offset.
    Earliest,
    /// The high watermark.
    Latest,
    /// The last stable offset.
    LastStable,
    /// The first record whose timestamp is at least the given number of milliseconds since the Unix
    /// epoch.
    Timestamp(i64),
    /// The first record with the greatest timestamp.
    MaxTimestamp,
}

/// The response to a [`ShardRequest`].
#[derive(Debug)]
pub enum ShardResponse {
    /// The result of an append or a sync.
    Appended(AppendResult),
    /// The result of a read.
    Read(Box<ReadResult>),
    /// The bytes of a file slice.
    SliceLoaded(Bytes),
    /// The result of an offset lookup. `None` if no offset matches.
    OffsetLookup(Option<OffsetLookupResult>),
    /// The total size of a partition's segments, in bytes.
    Size(u64),
    /// The state of each producer that the partition tracks.
    Producers(Vec<ProducerState>),
    /// The request has succeeded, and has no result.
    Completed,
}

/// The result of an append. A duplicate batch gets the result of the original append.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AppendResult {
    /// The offset of the batch's first record.
    pub base_offset: Offset,
    /// The timestamp that the log assigned, if the topic uses `LogAppendTime`.
    pub append_time_ms: Option<i64>,
    /// The log start offset.
    pub log_start_offset: Offset,
}

/// An aborted transaction, whose records a `read_committed` consumer must skip.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct AbortedTransaction {
    /// The transaction's producer.
    pub producer_id: ProducerId,
    /// The offset of the transaction's first record in the partition.
    pub first_offset: Offset,
    /// The offset of the abort marker.
    pub last_offset: Offset,
}

/// The state of one producer in a partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProducerState {
    /// The producer id.
    pub id: ProducerId,
    /// The producer's latest epoch.
    pub epoch: i16,
    /// The sequence number of the producer's last record in `epoch`.
    pub last_sequence: Option<i32>,
    /// The time of the producer's last append, in Unix milliseconds.
    pub last_append_ms: Option<i64>,
    /// The coordinator epoch of the producer's last transaction marker.
    pub coordinator_epoch: Option<i32>,
    /// The first offset of the producer's open transaction, if any.
    pub transaction_start_offset: Option<Offset>,
}

/// The result of a [`ReadRequest`].
#[derive(Debug)]
pub struct ReadResult {
    /// The partition's watermarks when `records` was selected.
    pub watermarks: Watermarks,
    /// The segment position of the first batch in `records`, if known.
    pub start_position: Option<SegmentPosition>,
    /// The file slice of the selected batches, or the reason that no slice was selected.
    pub records: ReadRecords,
    /// For a `read_committed` read, the aborted transactions that overlap the records.
    pub aborted_transactions: Vec<AbortedTransaction>,
    /// With [`ReadRecords::SeekRequired`], the number of readable bytes from the requested offset,
    /// if it is known and the bytes extend to the end of the readable log.
    pub available_bytes: Option<usize>,
    /// With [`ReadRecords::Slice`], the slice's bytes if verification has already read them, which
    /// avoids a [`ShardRequest::LoadSlice`].
    pub verified_bytes: Option<Bytes>,
}

impl ReadResult {
    pub(crate) fn new(
        watermarks: Watermarks,
        start_position: Option<SegmentPosition>,
        records: ReadRecords,
    ) -> Self {
        let aborted_transactions = Vec::new();
        Self {
            watermarks,
            start_position,
            records,
            aborted_transactions,
            available_bytes: None,
            verified_bytes: None,
        }
    }
}

/// The batches that a [`ReadRequest`] found.
#[derive(Debug)]
pub enum ReadRecords {
    /// No batch is readable at the requested offset yet.
    None,
    /// Batches are readable, but locating or verifying them requires a seek.
    SeekRequired,
    /// The batches are in `slice`. The read has verified them, unless they were written in the last
    /// 6 seconds.
    Slice {
        /// The byte range of the batches.
        slice: FileSlice,
        /// The offset after the last batch.
        end_offset: Offset,
        /// Whether readable batches follow the slice.
        has_more: bool,
    },
}

/// The result of an offset lookup by watermark, timestamp or leader epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OffsetLookupResult {
    /// The offset that the lookup found.
    pub offset: Offset,
    /// The timestamp of the record at `offset`, for a lookup by timestamp.
    pub timestamp_ms: Option<i64>,
    /// The leader epoch that contains `offset`, or that ends at `offset`.
    pub leader_epoch: LeaderEpoch,
}

/// The initial state of an empty replica.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct LogOrigin {
    /// The offset of the first batch that the replica copies from its leader.
    pub log_start_offset: Offset,
    /// The leader's [`expired_tombstone_end`](crate::raw::ReplicaPosition::expired_tombstone_end),
    /// which the new replica inherits.
    pub expired_tombstone_end: Offset,
}

/// The caller's identifier for a request, which is returned with the response.
pub trait RequestId: Copy + PartialEq + 'static {}

impl<T: Copy + PartialEq + 'static> RequestId for T {}
