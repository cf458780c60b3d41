//! Zero-copy decoding of the records in a decompressed batch.

use super::varint;

/// One record decoded from a batch. A null key or value is distinct from an empty one, and header
/// keys may repeat.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BatchRecord<'a> {
    /// The record's offset minus the batch's base offset.
    pub offset_delta: i32,
    /// The record's timestamp minus the batch's base timestamp. See
    /// [`BatchHeader::get_record_timestamp_ms`](super::BatchHeader::get_record_timestamp_ms).
    pub timestamp_delta_ms: i64,
    /// The record's key, or `None` if it is null.
    pub key: Option<&'a [u8]>,
    /// The record's value, or `None` if it is null.
    pub value: Option<&'a [u8]>,
    /// The encoded size of the record, excluding its length prefix.
    pub(super) encoded_size: usize,
    /// The encoded record, starting at its offset delta.
    pub(super) tail_bytes: &'a [u8],
    header_count: usize,
    header_bytes: &'a [u8],
}

impl<'a> BatchRecord<'a> {
    /// Iterates over the headers, as key-value pairs.
    pub fn headers(&self) -> impl Iterator<Item = (&'a [u8], Option<&'a [u8]>)> + Clone + use<'a> {
        let mut bytes = self.header_bytes;
        (0..self.header_count).map_while(move |_| decode_header(&mut bytes))
    }
}

/// The error for a record whose encoded fields do not match its length prefix.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a record's fields do not match its length")]
pub struct MalformedRecord;

/// An iterator over the records of a batch body. It ends after the first error.
#[derive(Clone, Debug)]
pub struct RecordIter<'a>(&'a [u8]);

impl<'a> RecordIter<'a> {
    /// Creates an iterator over `body`: the decompressed bytes after the batch header.
    pub fn new(body: &'a [u8]) -> Self {
        Self(body)
    }

    /// Returns the bytes of the records not yet decoded.
    pub(crate) fn remaining_bytes(&self) -> &'a [u8] {
        self.0
    }
}

impl<'a> Iterator for RecordIter<'a> {
    type Item = Result<BatchRecord<'a>, MalformedRecord>;

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        if self.0.is_empty() {
            return None;
        }
        let record = decode_record(&mut self.0);
        if record.is_none() {
            self.0 = &[];
        }
        Some(record.ok_or(MalformedRecord))
    }
}

#[inline(always)]
fn decode_record<'a>(input: &mut &'a [u8]) -> Option<BatchRecord<'a>> {
    let (_attributes, mut fields) = decode_bytes(input)??.split_first()?;
    let encoded_size = 1 + fields.len();
    let timestamp_delta_ms = varint::decode_i64(&mut fields)?;
    let tail_bytes = fields;
    let offset_delta = varint::decode_i32(&mut fields)?;
    let key = decode_bytes(&mut fields)?;
    let value = decode_bytes(&mut fields)?;
    let header_count = usize::try_from(varint::decode_i32(&mut fields)?).ok()?;
    let header_bytes = fields;
    for _ in 0..header_count {
        decode_header(&mut fields)?;
    }
    let record = BatchRecord {
        offset_delta,
        timestamp_delta_ms,
        key,
        value,
        encoded_size,
        tail_bytes,
        header_count,
        header_bytes,
    };
    fields.is_empty().then_some(record)
}

fn decode_header<'a>(input: &mut &'a [u8]) -> Option<(&'a [u8], Option<&'a [u8]>)> {
    Some((decode_bytes(input)??, decode_bytes(input)?))
}

/// Consumes a varint length and that many bytes. Returns `Some(None)` for a negative length (null),
/// and `None` for malformed input.
#[inline(always)]
fn decode_bytes<'a>(input: &mut &'a [u8]) -> Option<Option<&'a [u8]>> {
    match usize::try_from(varint::decode_i32(input)?) {
        Ok(length) => input.split_off(..length).map(Some),
        Err(_) => Some(None),
    }
}
