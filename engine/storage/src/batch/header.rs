//! The fixed 61-byte header of a record batch.

use bytes::{Buf, BufMut};

use super::Codec;
use crate::ids::{LeaderEpoch, Offset, ProducerId};

/// The size of a batch's header.
pub const HEADER_BYTES: usize = 61;
/// The byte position from which the checksum covers a batch. It excludes the base offset, length,
/// leader epoch and magic.
pub const CHECKSUM_COVERAGE_START: usize = 21;
/// The timestamp value that marks a record as having no timestamp.
pub const NO_TIMESTAMP: i64 = -1;

/// The size of the base offset and length fields, which the length field does not count.
pub(super) const LOG_OVERHEAD_BYTES: usize = 12;
pub(super) const MAGIC_POSITION: usize = 16;
pub(super) const MAGIC: u8 = 2;

pub(super) const CODEC_BITS: u16 = 0b111;
pub(super) const APPEND_TIME_BIT: u16 = 1 << 3;
pub(super) const TRANSACTIONAL_BIT: u16 = 1 << 4;
pub(super) const CONTROL_BIT: u16 = 1 << 5;
pub(super) const DELETE_HORIZON_BIT: u16 = 1 << 6;

/// The producer fields of an idempotent batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BatchProducer {
    /// The producer id.
    pub id: ProducerId,
    /// The producer epoch.
    pub epoch: i16,
    /// The sequence number of the batch's first record.
    pub base_sequence: i32,
}

impl BatchProducer {
    /// The field values of a non-idempotent batch.
    pub(super) const NONE: Self = Self { id: ProducerId(-1), epoch: -1, base_sequence: -1 };

    /// Returns the producer fields, with no sequence number, of a batch that a coordinator writes
    /// for producer `id`.
    pub fn without_sequence(id: ProducerId, epoch: i16) -> Self {
        Self { id, epoch, ..Self::NONE }
    }

    /// Returns `base_sequence + record_count`, wrapping to 0 after `i32::MAX`.
    pub fn compute_next_sequence(self, record_count: i32) -> i32 {
        self.base_sequence.wrapping_add(record_count) & i32::MAX
    }
}

/// A batch header, not necessarily valid: parsing checks only the length of the input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BatchHeader {
    /// The offset of the batch's first record.
    pub base_offset: Offset,
    pub(super) batch_length: i32,
    /// The leader epoch in which the batch was appended.
    pub leader_epoch: LeaderEpoch,
    pub(super) magic: u8,
    /// The CRC-32C of the batch's bytes from [`CHECKSUM_COVERAGE_START`] to its end.
    pub checksum: u32,
    pub(super) attributes: u16,
    pub(super) last_offset_delta: i32,
    pub(super) base_timestamp_ms: i64,
    /// The maximum timestamp of the batch's records.
    pub max_timestamp_ms: i64,
    pub(super) producer: BatchProducer,
    /// The number of records in the batch.
    pub record_count: i32,
}

impl BatchHeader {
    /// Parses the header at the start of `bytes`. Returns `None` if `bytes` is shorter than
    /// `HEADER_BYTES`.
    #[inline]
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let mut bytes = &bytes.first_chunk::<HEADER_BYTES>()?[..];
        Some(Self {
            base_offset: Offset(bytes.get_i64()),
            batch_length: bytes.get_i32(),
            leader_epoch: LeaderEpoch(bytes.get_i32()),
            magic: bytes.get_u8(),
            checksum: bytes.get_u32(),
            attributes: bytes.get_u16(),
            last_offset_delta: bytes.get_i32(),
            base_timestamp_ms: bytes.get_i64(),
            max_timestamp_ms: bytes.get_i64(),
            producer: BatchProducer {
                id: ProducerId(bytes.get_i64()),
                epoch: bytes.get_i16(),
                base_sequence: bytes.get_i32(),
            },
            record_count: bytes.get_i32(),
        })
    }

    /// Writes the header to the start of `batch`.
    pub(super) fn write(&self, batch: &mut [u8]) {
        let mut bytes = &mut batch[..HEADER_BYTES];
        bytes.put_i64(self.base_offset.0);
        bytes.put_i32(self.batch_length);
        bytes.put_i32(self.leader_epoch.0);
        bytes.put_u8(self.magic);
        bytes.put_u32(self.checksum);
        bytes.put_u16(self.attributes);
        bytes.put_i32(self.last_offset_delta);
        bytes.put_i64(self.base_timestamp_ms);
        bytes.put_i64(self.max_timestamp_ms);
        bytes.put_i64(self.producer.id.0);
        bytes.put_i16(self.producer.epoch);
        bytes.put_i32(self.producer.base_sequence);
        bytes.put_i32(self.record_count);
    }

    /// Recomputes `batch_length` and `checksum` from `batch`, and writes the header to its start.
    pub(super) fn write_with_checksum(&mut self, batch: &mut [u8]) {
        self.batch_length = (batch.len() - LOG_OVERHEAD_BYTES) as i32;
        self.write(batch);
        self.checksum = compute_checksum(batch);
        batch[CHECKSUM_COVERAGE_START - 4..CHECKSUM_COVERAGE_START]
            .copy_from_slice(&self.checksum.to_be_bytes());
    }

    /// Whether `magic` is 2, `batch_length` covers the header, and `base_offset` and
    /// `last_offset_delta` are non-negative.
    pub fn is_well_formed(&self) -> bool {
        self.magic == MAGIC
            && self.batch_length >= (HEADER_BYTES - LOG_OVERHEAD_BYTES) as i32
            && self.base_offset.0 >= 0
            && self.last_offset_delta >= 0
    }

    /// Whether `checksum` matches `batch`, which starts with this header.
    pub fn has_valid_checksum(&self, batch: &[u8]) -> bool {
        self.checksum == compute_checksum(batch)
    }

    /// Returns the size of the batch in bytes, including the header.
    pub fn size(&self) -> usize {
        LOG_OVERHEAD_BYTES + self.batch_length.max(0) as usize
    }

    /// Returns the offset of the last record.
    pub fn last_offset(&self) -> Offset {
        self.base_offset.plus(self.last_offset_delta)
    }

    /// Returns the offset after the last record.
    pub fn end_offset(&self) -> Offset {
        self.last_offset().plus(1)
    }

    /// Returns the compression codec, or `None` if Kafka does not define its id.
    pub fn codec(&self) -> Option<Codec> {
        Codec::ALL.get(usize::from(self.attributes & CODEC_BITS)).copied()
    }

    /// Returns the producer fields, if the batch is idempotent.
    pub fn producer(&self) -> Option<BatchProducer> {
        (self.producer.id.0 >= 0).then_some(self.producer)
    }

    /// Returns the append time, if the batch's timestamp type is `LogAppendTime`.
    pub fn append_time_ms(&self) -> Option<i64> {
        (self.attributes & APPEND_TIME_BIT != 0).then_some(self.max_timestamp_ms)
    }

    /// Returns a record's timestamp: the append time for `LogAppendTime`, or else
    /// `base_timestamp_ms + timestamp_delta_ms`.
    pub fn get_record_timestamp_ms(&self, timestamp_delta_ms: i64) -> i64 {
        self.append_time_ms().unwrap_or(self.base_timestamp_ms.wrapping_add(timestamp_delta_ms))
    }

    /// Whether the batch belongs to a transaction.
    pub fn is_transactional(&self) -> bool {
        self.attributes & TRANSACTIONAL_BIT != 0
    }

    /// Returns the number of offsets that the batch spans, which exceeds `record_count` if
    /// compaction has removed records.
    pub(crate) fn offset_count(&self) -> i32 {
        self.last_offset_delta.saturating_add(1)
    }

    /// Returns the time from which the batch's tombstones may be removed, if compaction has set it.
    pub(crate) fn delete_horizon_ms(&self) -> Option<i64> {
        (self.attributes & DELETE_HORIZON_BIT != 0).then_some(self.base_timestamp_ms)
    }

    /// Whether the batch is a control batch, which contains a transaction marker instead of data
    /// records.
    pub fn is_control(&self) -> bool {
        self.attributes & CONTROL_BIT != 0
    }
}

fn compute_checksum(batch: &[u8]) -> u32 {
    crate::checksum::compute_crc32c(&batch[CHECKSUM_COVERAGE_START..])
}
