//! Decodes stored batches into records for a reader, without I/O. The decoder verifies each batch's
//! checksum. The checksum does not cover the base offset, so that field is compared with
//! `expected_base_offset`.

use bytes::{Buf, Bytes};

use super::Entry;
use super::transaction_filter::TransactionFilter;
use crate::batch::{BatchHeader, Codec, HEADER_BYTES, RecordIter, TransactionMarker};
use crate::error::Error;
use crate::ids::Offset;
use crate::request::SegmentPosition;

#[derive(Default)]
pub(super) struct BatchDecoder {
    /// The offset of the next record to return. Records at lower offsets are skipped.
    pub(super) next_offset: Offset,
    /// The timestamp of a pending seek by time. Records are skipped until one has at least
    /// `min_timestamp_ms`.
    pub(super) min_timestamp_ms: Option<i64>,
    /// The base offset that the next batch must have, if known.
    expected_base_offset: Option<Offset>,
    segment_generation: Option<u32>,
    pub(super) transaction_filter: TransactionFilter,
    /// Whether the records of control batches are returned.
    includes_markers: bool,
    batches: Bytes,
    /// The header of the batch being decoded, and its remaining record bytes.
    current_batch: Option<(BatchHeader, Bytes)>,
    /// The size of the last returned record, which is removed from `current_batch` by the next
    /// `advance_record`.
    consumed_bytes: usize,
}

fn build_corruption_error(offset: Offset, reason: &str) -> Error {
    Error::Corrupt(format!("the batch that contains offset {offset} {reason}").into())
}

impl BatchDecoder {
    pub(super) fn new(next_offset: Offset, min_timestamp_ms: Option<i64>) -> Self {
        Self { next_offset, min_timestamp_ms, ..Self::default() }
    }

    /// Discards the buffered batches, and leaves `next_offset` unchanged.
    pub(super) fn discard_buffered_batches(&mut self) {
        *self = Self::new(self.next_offset, self.min_timestamp_ms);
    }

    /// Buffers `batches`, which were loaded from `start_position`. Compaction moves batch boundaries, so
    /// after a change of segment generation the first batch need only contain `next_offset`.
    pub(super) fn push_batches_at_position(
        &mut self,
        batches: Bytes,
        start_position: Option<SegmentPosition>,
    ) {
        let segment_generation =
            start_position.map(|start_position| start_position.segment_generation);
        if std::mem::replace(&mut self.segment_generation, segment_generation) != segment_generation
        {
            self.expected_base_offset = None;
        }
        self.push_batches(
            batches,
            start_position
                .filter(|start_position| start_position.position == 0)
                .map(|start_position| start_position.segment_base_offset),
        );
    }

    /// Buffers `batches`, which must be complete and follow the previously buffered batches.
    /// `segment_base_offset` is the segment's base offset if `batches` starts a segment.
    pub(super) fn push_batches(&mut self, batches: Bytes, segment_base_offset: Option<Offset>) {
        self.batches = batches;
        self.expected_base_offset = segment_base_offset.or(self.expected_base_offset);
    }

    /// Advances to the next record. Returns false if no buffered record is readable. An error
    /// leaves `next_offset` unchanged.
    #[inline]
    pub(super) fn advance_record(&mut self) -> Result<bool, Error> {
        loop {
            let Some((header, body)) = &mut self.current_batch else {
                if self.batches.is_empty() || !self.decode_next_batch()? {
                    return Ok(false);
                }
                continue;
            };
            body.advance(std::mem::take(&mut self.consumed_bytes));
            let mut records = RecordIter::new(body);
            let Some(record) = records.next() else {
                self.next_offset = self.next_offset.max(header.end_offset());
                self.current_batch = None;
                continue;
            };
            let record = record
                .map_err(|_| build_corruption_error(self.next_offset, "has a malformed record"))?;
            let offset = header.base_offset.plus(record.offset_delta);
            self.consumed_bytes = body.len() - records.remaining_bytes().len();
            if offset >= self.next_offset {
                self.next_offset = offset.plus(1);
                if Some(header.get_record_timestamp_ms(record.timestamp_delta_ms))
                    >= self.min_timestamp_ms
                {
                    self.min_timestamp_ms = None;
                    return Ok(true);
                }
            }
        }
    }

    /// Returns the base offset of the batch at which decoding has stopped because its transaction's
    /// outcome is unknown.
    pub(super) fn get_blocked_offset(&self) -> Option<Offset> {
        BatchHeader::parse(&self.batches).map(|header| header.base_offset)
    }

    /// Skips the next buffered batch, if any, and returns its header and transaction marker.
    pub(super) fn skip_batch(
        &mut self,
    ) -> Result<Option<(BatchHeader, Option<TransactionMarker>)>, Error> {
        if self.batches.is_empty() {
            return Ok(None);
        }
        let header = self.peek_header()?;
        let marker = TransactionMarker::from_batch(&header, &self.batches.split_to(header.size()));
        self.expected_base_offset = Some(header.end_offset());
        self.next_offset = self.next_offset.max(header.end_offset());
        Ok(Some((header, marker)))
    }

    fn peek_header(&self) -> Result<BatchHeader, Error> {
        let is_valid_batch = |header: &BatchHeader| {
            let batch = self.batches.get(..header.size());
            header.is_well_formed() && batch.is_some_and(|batch| header.has_valid_checksum(batch))
        };
        let header = BatchHeader::parse(&self.batches).filter(is_valid_batch);
        let header =
            header.ok_or_else(|| build_corruption_error(self.next_offset, "fails its checksum"))?;
        if !self
            .expected_base_offset
            .map_or(header.base_offset <= self.next_offset, |expected_offset| {
                expected_offset == header.base_offset
            })
        {
            return Err(build_corruption_error(
                self.next_offset,
                "does not start at the end offset of the previous batch",
            ));
        }
        Ok(header)
    }

    /// Decodes the next buffered batch into `current_batch`. Returns false if the outcome of the
    /// batch's transaction is unknown.
    fn decode_next_batch(&mut self) -> Result<bool, Error> {
        let header = self.peek_header()?;
        let is_consumed = header.end_offset() <= self.next_offset;
        let Some(is_visible) =
            self.transaction_filter.is_visible(&header).or(is_consumed.then_some(false))
        else {
            return Ok(false);
        };
        let mut body = self.batches.slice(HEADER_BYTES..header.size());
        if !is_visible || is_consumed || (header.is_control() && !self.includes_markers) {
            body.clear();
        } else if header.codec() != Some(Codec::None) {
            let mut decompressed_body = Vec::new();
            // The decompressed size limit is `usize::MAX`, because the batch was validated on
            // append and its checksum is valid.
            let decompress_result = header
                .codec()
                .and_then(|codec| codec.decompress(&body, usize::MAX, &mut decompressed_body).ok());
            decompress_result.ok_or_else(|| {
                build_corruption_error(self.next_offset, "cannot be decompressed")
            })?;
            body = decompressed_body.into();
        }
        self.batches.advance(header.size());
        self.expected_base_offset = Some(header.end_offset());
        self.current_batch = Some((header, body));
        Ok(true)
    }

    /// Returns the record to which [`advance_record`](Self::advance_record) last advanced.
    #[inline]
    pub(super) fn current_entry(&self) -> Entry<'_> {
        let (header, body) = self.current_batch.as_ref().expect("advance_record has returned true");
        let batch_record =
            RecordIter::new(body).flatten().next().expect("advance_record has decoded this record");
        Entry {
            offset: header.base_offset.plus(batch_record.offset_delta),
            timestamp_ms: header.get_record_timestamp_ms(batch_record.timestamp_delta_ms),
            key: batch_record.key,
            value: batch_record.value,
            batch_record,
        }
    }
}

/// A record or a transaction marker at one offset of a log.
#[derive(Debug)]
pub enum LogEntry<'a> {
    /// A producer's record.
    Record(Entry<'a>),
    /// The control record that commits or aborts a transaction.
    Marker(TransactionMarker),
}

/// Verifies `batches`, which were loaded from `start_position`, and calls `visit_entry` with each entry at or
/// after `start_offset` and its batch header. Returns the offset after the last batch.
pub fn read_entries(
    batches: Bytes,
    start_position: Option<SegmentPosition>,
    start_offset: Offset,
    mut visit_entry: impl FnMut(&BatchHeader, LogEntry<'_>),
) -> Result<Offset, Error> {
    let mut decoder =
        BatchDecoder { includes_markers: true, ..BatchDecoder::new(start_offset, None) };
    decoder.push_batches_at_position(batches, start_position);
    while decoder.advance_record()? {
        let entry = decoder.current_entry();
        let (header, _) = decoder.current_batch.as_ref().expect("advance_record has returned true");
        match header.is_control() {
            true => TransactionMarker::from_record(header, &entry.batch_record)
                .into_iter()
                .for_each(|marker| visit_entry(header, LogEntry::Marker(marker))),
            false => visit_entry(header, LogEntry::Record(entry)),
        }
    }
    Ok(decoder.next_offset)
}
