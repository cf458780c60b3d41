//! Rewrites stored batches for truncation, compaction and recovery. Retained records keep their
//! offsets and timestamps.

use std::ops::Range;

use bytes::Bytes;

use super::builder::{BatchSummary, compress_batch};
use super::header::{CODEC_BITS, CONTROL_BIT, DELETE_HORIZON_BIT, TRANSACTIONAL_BIT};
use super::{
    BatchHeader, BatchProducer, BatchRecord, Codec, HEADER_BYTES, NO_TIMESTAMP, RecordIter, varint,
};
use crate::ids::{LeaderEpoch, Offset};

/// Encodes a batch from `header` and `records`, whose timestamp deltas are relative to
/// `old_header`.
fn build_batch(
    old_header: &BatchHeader,
    mut header: BatchHeader,
    records: &[BatchRecord<'_>],
) -> Option<Vec<u8>> {
    let mut batch_bytes = vec![0; HEADER_BYTES];
    header.record_count = records.len() as i32;
    header.max_timestamp_ms = NO_TIMESTAMP;
    for record in records {
        header.max_timestamp_ms = header
            .max_timestamp_ms
            .max(old_header.get_record_timestamp_ms(record.timestamp_delta_ms));
        let timestamp_delta_ms = old_header
            .base_timestamp_ms
            .wrapping_add(record.timestamp_delta_ms)
            .wrapping_sub(header.base_timestamp_ms);
        varint::encode(
            &mut batch_bytes,
            (1 + varint::encoded_len(timestamp_delta_ms) + record.tail_bytes.len()) as i64,
        );
        batch_bytes.push(0);
        varint::encode(&mut batch_bytes, timestamp_delta_ms);
        batch_bytes.extend_from_slice(record.tail_bytes);
    }
    if records.is_empty() {
        header.attributes &= !(CODEC_BITS | TRANSACTIONAL_BIT);
    }
    let mut bytes = compress_batch(&batch_bytes, header.codec()?).unwrap_or(batch_bytes);
    header.write_with_checksum(&mut bytes);
    Some(bytes)
}

fn decode_records<'a>(
    header: &BatchHeader,
    batch: &'a [u8],
    scratch_buffer: &'a mut Vec<u8>,
) -> Option<Vec<BatchRecord<'a>>> {
    // The decompressed size limit is `usize::MAX`, because the batch was validated on append and
    // its checksum is valid.
    let body =
        header.codec()?.decompress(&batch[HEADER_BYTES..], usize::MAX, scratch_buffer).ok()?;
    parse_records(body)
}

fn parse_records(body: &[u8]) -> Option<Vec<BatchRecord<'_>>> {
    RecordIter::new(body).collect::<Result<_, _>>().ok()
}

fn compute_last_offset_delta(base_offset: Offset, end_offset: Offset) -> i32 {
    (end_offset.0 - base_offset.0 - 1) as i32
}

/// Returns `batch` without the records at or after `end_offset`, or `None` if it cannot be decoded.
pub(crate) fn truncate_batch(
    header: &BatchHeader,
    batch: &[u8],
    end_offset: Offset,
) -> Option<Vec<u8>> {
    let mut scratch_buffer = Vec::new();
    let last_offset_delta = compute_last_offset_delta(header.base_offset, end_offset);
    let mut retained_records = decode_records(header, batch, &mut scratch_buffer)?;
    retained_records.retain(|record| record.offset_delta <= last_offset_delta);
    build_batch(header, BatchHeader { last_offset_delta, ..*header }, &retained_records)
}

/// Returns `batch` with only the records that match `should_retain`, and whether any retained
/// record is a tombstone. With a tombstone, `base_timestamp_ms` is set to `delete_horizon_ms`, as
/// in Kafka.
pub(crate) fn retain_records(
    header: &BatchHeader,
    batch: Bytes,
    decompressed_body: &[u8],
    should_retain: impl Fn(&BatchRecord<'_>) -> bool,
    delete_horizon_ms: i64,
) -> Option<(Bytes, bool)> {
    let mut new_header = *header;
    let mut retained_records = parse_records(decompressed_body)?;
    retained_records.retain(should_retain);
    let has_tombstones = retained_records.iter().any(|record| record.value.is_none());
    if has_tombstones {
        new_header.attributes |= DELETE_HORIZON_BIT;
        new_header.base_timestamp_ms = delete_horizon_ms;
    }
    let is_unchanged =
        new_header == *header && retained_records.len() == header.record_count as usize;
    let new_batch = if is_unchanged {
        batch
    } else {
        build_batch(header, new_header, &retained_records)?.into()
    };
    Some((new_batch, has_tombstones))
}

/// Returns an empty, non-transactional batch with the offset range of `header`.
pub(crate) fn clear_batch(header: &BatchHeader) -> Bytes {
    let attributes = header.attributes & !CONTROL_BIT;
    build_batch(header, BatchHeader { attributes, ..*header }, &[])
        .expect("an empty batch is uncompressed")
        .into()
}

/// Returns the control `batch` with its delete horizon set to `delete_horizon_ms`.
pub(crate) fn set_delete_horizon(
    header: &BatchHeader,
    batch: &[u8],
    delete_horizon_ms: i64,
) -> Option<Bytes> {
    let attributes = header.attributes | DELETE_HORIZON_BIT;
    let mut scratch_buffer = Vec::new();
    let new_header = BatchHeader { attributes, base_timestamp_ms: delete_horizon_ms, ..*header };
    build_batch(header, new_header, &decode_records(header, batch, &mut scratch_buffer)?)
        .map(Bytes::from)
}

/// Returns `batch` with its offset range extended to `end_offset`. The producer fields are cleared,
/// because the implied last sequence number would be wrong.
pub(crate) fn extend_offset_range(
    header: &BatchHeader,
    batch: &[u8],
    end_offset: Offset,
) -> Vec<u8> {
    let mut bytes = batch.to_vec();
    let last_offset_delta = compute_last_offset_delta(header.base_offset, end_offset);
    BatchHeader { last_offset_delta, producer: BatchProducer::NONE, ..*header }
        .write_with_checksum(&mut bytes);
    bytes
}

/// Builds an empty batch that spans `offsets`, so that a segment has no offset gap.
pub(crate) fn build_empty_batch(offsets: Range<Offset>, leader_epoch: LeaderEpoch) -> Vec<u8> {
    let header = BatchHeader {
        base_offset: offsets.start,
        leader_epoch,
        ..BatchSummary::default().build_header(Codec::None, None)
    };
    extend_offset_range(&header, &[0; HEADER_BYTES], offsets.end)
}
