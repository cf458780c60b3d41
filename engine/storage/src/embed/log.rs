//! [`Log`]: a thread-safe handle to one partition.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use super::channel::{REQUEST_OVERHEAD_BYTES, RequestSender, ResponseEnvelope};
use super::record::{ValidatedRecords, adapt_fill_once};
use super::{Pending, Reader, Record, Start};
use crate::batch::{BatchBuilder, CheckedBatch, HEADER_BYTES};
use crate::config::LogConfig;
use crate::error::Error;
use crate::ids::{Offset, PartitionId};
use crate::request::{Ack, OffsetQuery, ShardRequest};
use crate::time::get_unix_ms;
use crate::topic_rules;

/// A cheaply cloneable handle to one partition, usable from any thread or executor.
///
/// Each call either queues its request and returns a [`Pending`] result, or fails immediately.
/// Requests execute in call order, and concurrent durable appends share one sync.
///
/// ```
/// # use uringlog_storage::*;
/// # let directory = tempfile::tempdir().unwrap();
/// let log = Engine::open(directory.path())?.log("orders")?;
/// let first = log.append("one", Ack::Written)?;
/// let second = log.append_batch(&[Record::new("two"), Record::new("three")], Ack::Durable)?;
/// assert_eq!((first.wait()?, second.wait()?), (Offset(0), Offset(1)));
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone)]
pub struct Log {
    pub(super) sender: RequestSender,
    pub(super) partition: PartitionId,
    pub(super) config: Arc<LogConfig>,
    /// A strong reference to the `Engine`, which prevents its shutdown while this `Log` exists.
    pub(super) _engine: Option<Arc<dyn Any + Send + Sync>>,
}

impl Log {
    pub(super) fn new(
        sender: RequestSender,
        partition: PartitionId,
        config: Arc<LogConfig>,
    ) -> Self {
        Self { sender, partition, config, _engine: None }
    }

    /// Appends `record`. The result is the record's offset. The result and the record become
    /// visible once the record has reached the durability level `ack`.
    pub fn append<'a>(
        &self,
        record: impl Into<Record<'a>>,
        ack: Ack,
    ) -> Result<Pending<Offset>, Error> {
        self.append_batch(&[record.into()], ack)
    }

    /// Appends `records` at consecutive offsets, atomically: after a crash, all or none are
    /// present. The result is the offset of the first record.
    pub fn append_batch(&self, records: &[Record<'_>], ack: Ack) -> Result<Pending<Offset>, Error> {
        self.send_batch(
            &ValidatedRecords::new(records, None, &self.config, get_unix_ms())?,
            |_| {},
            ack,
        )
    }

    /// Appends `record` with a value of `value_length` bytes, which `fill_value` writes in place.
    pub fn append_with(
        &self,
        record: Record<'_>,
        value_length: usize,
        fill_value: impl FnOnce(&mut [u8]),
        ack: Ack,
    ) -> Result<Pending<Offset>, Error> {
        self.send_batch(
            &ValidatedRecords::new(&[record], Some(value_length), &self.config, get_unix_ms())?,
            adapt_fill_once(fill_value),
            ack,
        )
    }

    fn send_batch(
        &self,
        records: &ValidatedRecords<'_>,
        fill_value: impl FnMut(&mut [u8]),
        ack: Ack,
    ) -> Result<Pending<Offset>, Error> {
        let mut builder = BatchBuilder::with_capacity(HEADER_BYTES + records.encoded_size_max);
        records.encode(&mut builder.summary, &mut builder.bytes, fill_value);
        let batch = CheckedBatch::from_builder(builder, &self.config);
        let has_keyless_record = records.has_keyless_record();
        let reserved_bytes = REQUEST_OVERHEAD_BYTES + records.encoded_size_max;
        self.sender.send_append(self.partition, batch, ack, has_keyless_record, reserved_bytes)
    }

    /// Makes all earlier appends durable. The result is the offset after the last synced record.
    pub fn sync(&self) -> Result<Pending<Offset>, Error> {
        self.send_request(ShardRequest::Sync, ResponseEnvelope::into_offset)
    }

    /// Durably deletes the records before `offset`, and removes the segments that contain only
    /// deleted records. The result is the new log start offset. Like DeleteRecords, a trim is
    /// rejected for a topic with `cleanup.policy=compact`.
    pub fn trim(&self, offset: Offset) -> Result<Pending<Offset>, Error> {
        topic_rules::check_delete_records(&self.config)?;
        self.send_request(ShardRequest::Trim(Some(offset)), ResponseEnvelope::into_offset)
    }

    /// Truncates the log: durably and atomically deletes the records at and after `offset`, so that
    /// the next append is assigned `offset`. The retained part of the last segment is copied, and
    /// later requests wait for the copy.
    pub fn cut(&self, offset: Offset) -> Result<Pending<()>, Error> {
        topic_rules::check_topic_writable(&self.config)?;
        self.send_request(ShardRequest::Truncate(offset), drop)
    }

    /// Looks up the log start offset.
    pub fn start(&self) -> Result<Pending<Offset>, Error> {
        self.send_request(
            ShardRequest::FindOffset(OffsetQuery::Earliest),
            ResponseEnvelope::into_offset,
        )
    }

    /// Looks up the high watermark. While a transaction is open, only a `read_uncommitted` reader
    /// can read up to the high watermark.
    pub fn end(&self) -> Result<Pending<Offset>, Error> {
        self.send_request(
            ShardRequest::FindOffset(OffsetQuery::Latest),
            ResponseEnvelope::into_offset,
        )
    }

    /// Returns a reader positioned at `start`, with Kafka's `read_committed` isolation: it skips
    /// the records of aborted transactions, and stops at the first record of the earliest open
    /// transaction.
    pub fn reader(&self, start: Start) -> Reader {
        self.committed_reader(start)
    }

    /// An alias of [`reader`](Self::reader), whose name states the `read_committed` isolation
    /// level.
    pub fn committed_reader(&self, start: Start) -> Reader {
        Reader::new(self.clone(), start, true)
    }

    /// Returns a reader positioned at `start`, with Kafka's `read_uncommitted` isolation: it also
    /// returns the records of open and aborted transactions, and does not mark them.
    pub fn uncommitted_reader(&self, start: Start) -> Reader {
        Reader::new(self.clone(), start, false)
    }

    fn send_request<T>(
        &self,
        request: ShardRequest,
        map_response: fn(ResponseEnvelope) -> T,
    ) -> Result<Pending<T>, Error> {
        self.sender.send(self.partition, request, REQUEST_OVERHEAD_BYTES, map_response)
    }
}

impl fmt::Debug for Log {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Log").field("partition", &self.partition).finish_non_exhaustive()
    }
}
