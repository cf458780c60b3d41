//! Encodes records into a batch, one at a time.

use super::header::{HEADER_BYTES, MAGIC, NO_TIMESTAMP, TRANSACTIONAL_BIT};
use super::{BatchHeader, BatchProducer, Codec, varint};
use crate::ids::{LeaderEpoch, Offset};

/// A record header: its key and its nullable value.
type RecordHeader<'a> = (&'a [u8], Option<&'a [u8]>);

/// The batch header fields that are computed from the encoded records.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BatchSummary {
    pub(crate) record_count: i32,
    pub(crate) base_timestamp_ms: i64,
    max_timestamp_ms: i64,
}

impl Default for BatchSummary {
    fn default() -> Self {
        Self { record_count: 0, base_timestamp_ms: NO_TIMESTAMP, max_timestamp_ms: NO_TIMESTAMP }
    }
}

#[inline(always)]
fn get_field_size(field_length: Option<usize>) -> usize {
    field_length.map_or(1, |field_length| varint::encoded_len(field_length as i64) + field_length)
}

#[inline(always)]
fn write_field(output: &mut Vec<u8>, field: Option<&[u8]>) {
    varint::encode(output, field.map_or(-1, |bytes| bytes.len() as i64));
    output.extend_from_slice(field.unwrap_or_default());
}

impl BatchSummary {
    /// Appends one record to `output`. `write_value` must append exactly `value_length` bytes.
    #[inline(always)]
    pub(crate) fn encode_record<'a>(
        &mut self,
        output: &mut Vec<u8>,
        timestamp_ms: i64,
        key: Option<&[u8]>,
        value_length: Option<usize>,
        write_value: impl FnOnce(&mut Vec<u8>),
        headers: impl Iterator<Item = RecordHeader<'a>> + Clone,
    ) {
        if self.record_count == 0 {
            self.base_timestamp_ms = timestamp_ms;
        }
        self.max_timestamp_ms = self.max_timestamp_ms.max(timestamp_ms);
        let timestamp_delta_ms = timestamp_ms.wrapping_sub(self.base_timestamp_ms);
        let offset_delta = i64::from(self.record_count);
        let mut header_count = 0;
        let mut record_size =
            1 + varint::encoded_len(timestamp_delta_ms) + varint::encoded_len(offset_delta);
        for (key, value) in headers.clone() {
            header_count += 1;
            record_size += get_field_size(Some(key.len())) + get_field_size(value.map(<[u8]>::len));
        }
        record_size += get_field_size(key.map(<[u8]>::len))
            + get_field_size(value_length)
            + varint::encoded_len(header_count);
        output.reserve(record_size + varint::encoded_len(record_size as i64));
        varint::encode(output, record_size as i64);
        output.push(0);
        varint::encode(output, timestamp_delta_ms);
        varint::encode(output, offset_delta);
        write_field(output, key);
        varint::encode(output, value_length.map_or(-1, |length| length as i64));
        write_value(output);
        varint::encode(output, header_count);
        for (key, value) in headers {
            write_field(output, Some(key));
            write_field(output, value);
        }
        self.record_count += 1;
    }

    /// Builds the header for `codec` and `producer`, with `base_offset`, `batch_length` and
    /// `checksum` set to 0.
    pub(super) fn build_header(self, codec: Codec, producer: Option<BatchProducer>) -> BatchHeader {
        BatchHeader {
            base_offset: Offset(0),
            batch_length: 0,
            leader_epoch: LeaderEpoch(-1),
            magic: MAGIC,
            checksum: 0,
            attributes: codec as u16,
            last_offset_delta: self.record_count - 1,
            base_timestamp_ms: self.base_timestamp_ms,
            max_timestamp_ms: self.max_timestamp_ms,
            producer: producer.unwrap_or(BatchProducer::NONE),
            record_count: self.record_count,
        }
    }
}

/// Compresses the records of `uncompressed_batch` with `codec`. The input and the output both start
/// with `HEADER_BYTES` reserved bytes. Returns `None` for `Codec::None`.
pub(super) fn compress_batch(uncompressed_batch: &[u8], codec: Codec) -> Option<Vec<u8>> {
    (codec != Codec::None).then(|| {
        let mut batch = vec![0; HEADER_BYTES];
        codec.compress(&uncompressed_batch[HEADER_BYTES..], &mut batch);
        batch
    })
}

/// A builder for one record batch.
#[derive(Debug)]
pub struct BatchBuilder {
    pub(crate) bytes: Vec<u8>,
    pub(crate) summary: BatchSummary,
}

impl Default for BatchBuilder {
    fn default() -> Self {
        Self::with_capacity(0)
    }
}

impl BatchBuilder {
    /// Creates an empty batch that can grow to `capacity` bytes without reallocating.
    pub fn with_capacity(capacity: usize) -> Self {
        let mut bytes = Vec::with_capacity(capacity.max(HEADER_BYTES));
        bytes.resize(HEADER_BYTES, 0);
        Self { bytes, summary: BatchSummary::default() }
    }

    /// Returns the current uncompressed size in bytes, including the header.
    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    /// Returns the number of records in the batch.
    pub fn record_count(&self) -> i32 {
        self.summary.record_count
    }

    /// Appends a record with `timestamp_ms`, `key`, `value` and `headers` to the batch.
    pub fn push(
        &mut self,
        timestamp_ms: i64,
        key: Option<&[u8]>,
        value: Option<&[u8]>,
        headers: &[RecordHeader<'_>],
    ) {
        let write_value =
            |output: &mut Vec<u8>| output.extend_from_slice(value.unwrap_or_default());
        let value_length = value.map(<[u8]>::len);
        self.summary.encode_record(
            &mut self.bytes,
            timestamp_ms,
            key,
            value_length,
            write_value,
            headers.iter().copied(),
        );
    }

    /// Adds a copy of `record`, which belongs to another batch, with `timestamp_ms`.
    pub(crate) fn push_record_copy(&mut self, timestamp_ms: i64, record: &super::BatchRecord<'_>) {
        let write_value =
            |output: &mut Vec<u8>| output.extend_from_slice(record.value.unwrap_or_default());
        let value_length = record.value.map(<[u8]>::len);
        self.summary.encode_record(
            &mut self.bytes,
            timestamp_ms,
            record.key,
            value_length,
            write_value,
            record.headers(),
        );
    }

    /// Adds a record with no headers, whose value is the concatenation of `value_parts`.
    #[inline]
    pub fn push_parts<const N: usize>(
        &mut self,
        timestamp_ms: i64,
        key: Option<&[u8]>,
        value_parts: [&[u8]; N],
    ) {
        let value_length = value_parts.iter().map(|part| part.len()).sum();
        let write_value = |output: &mut Vec<u8>| {
            value_parts.iter().for_each(|part| output.extend_from_slice(part))
        };
        self.summary.encode_record(
            &mut self.bytes,
            timestamp_ms,
            key,
            Some(value_length),
            write_value,
            std::iter::empty(),
        );
    }

    /// Returns the batch in Produce request format, compressed with `codec`. The batch is
    /// idempotent if `producer` is `Some`.
    pub fn finish(self, codec: Codec, producer: Option<BatchProducer>) -> Vec<u8> {
        self.finish_with_attributes(codec, producer, 0)
    }

    /// Like [`finish`](Self::finish), but marks the batch as transactional.
    pub fn finish_in_transaction(self, codec: Codec, producer: BatchProducer) -> Vec<u8> {
        self.finish_with_attributes(codec, Some(producer), TRANSACTIONAL_BIT)
    }

    pub(super) fn finish_with_attributes(
        self,
        codec: Codec,
        producer: Option<BatchProducer>,
        attribute_bits: u16,
    ) -> Vec<u8> {
        let mut batch = compress_batch(&self.bytes, codec).unwrap_or(self.bytes);
        let header = self.summary.build_header(codec, producer);
        BatchHeader { attributes: header.attributes | attribute_bits, ..header }
            .write_with_checksum(&mut batch);
        batch
    }
}
