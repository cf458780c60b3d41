//! The metadata of one segment. Its indexes depend only on its batches and `index_interval_bytes`,
//! so a rebuilt index is identical to the original.

use serde::{Deserialize, Serialize};

use super::index::{OffsetEntry, SparseIndex, TimeEntry};
use crate::batch::{BatchHeader, NO_TIMESTAMP};
use crate::config::LogConfig;
use crate::ids::{LogOffsetMetadata, OFFSET_MAX, Offset};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Segment {
    pub(crate) base_offset: Offset,
    /// The offset after the last batch.
    pub(crate) end_offset: Offset,
    pub(crate) size_bytes: u64,
    pub(crate) max_timestamp_ms: i64,
    /// The last offset of the first batch with `max_timestamp_ms`.
    pub(crate) max_timestamp_offset: Offset,
    /// The start of the `segment.ms` period: the first batch's timestamp, or else the time of its
    /// append.
    pub(crate) first_timestamp_ms: i64,
    /// The wall-clock time of the last append, which retention uses if the records have no
    /// timestamps.
    last_append_ms: i64,
    pub(crate) index_interval_bytes: u64,
    /// The position of the last batch in the offset index.
    indexed_position: u64,
    /// The last timestamp in the time index.
    indexed_timestamp_ms: i64,
    pub(crate) offset_index: SparseIndex<OffsetEntry>,
    pub(crate) time_index: SparseIndex<TimeEntry>,
}

fn get_timestamp_or_now(header: &BatchHeader, now_ms: i64) -> i64 {
    if header.max_timestamp_ms < 0 { now_ms } else { header.max_timestamp_ms }
}

impl Segment {
    pub(crate) fn new(base_offset: Offset, index_interval_bytes: u64) -> Self {
        Self {
            base_offset,
            end_offset: base_offset,
            size_bytes: 0,
            max_timestamp_ms: NO_TIMESTAMP,
            max_timestamp_offset: base_offset,
            first_timestamp_ms: NO_TIMESTAMP,
            last_append_ms: 0,
            index_interval_bytes,
            indexed_position: 0,
            indexed_timestamp_ms: NO_TIMESTAMP,
            offset_index: SparseIndex::default(),
            time_index: SparseIndex::default(),
        }
    }

    pub(super) fn is_valid(&self) -> bool {
        (0..=OFFSET_MAX).contains(&self.base_offset.0)
            && (self.base_offset..=self.base_offset.plus(i32::MAX)).contains(&self.end_offset)
            && (self.indexed_position..=i32::MAX as u64).contains(&self.size_bytes)
            && (self.size_bytes == 0) == (self.end_offset == self.base_offset)
            && (self.base_offset..=self.end_offset).contains(&self.max_timestamp_offset)
            && self.offset_index.get_size_bytes().max(self.time_index.get_size_bytes())
                <= self.size_bytes
    }

    /// Returns `max_timestamp_ms`, or `last_append_ms` if the records have no timestamps.
    pub(crate) fn get_largest_timestamp_ms(&self) -> i64 {
        if self.max_timestamp_ms < 0 { self.last_append_ms } else { self.max_timestamp_ms }
    }

    pub(crate) fn get_end_boundary(&self) -> LogOffsetMetadata {
        LogOffsetMetadata {
            offset: self.end_offset,
            segment: self.base_offset,
            position: self.size_bytes,
        }
    }

    /// Returns whether the position and the relative offset of the next batch, with `header`, fit
    /// in the 32-bit fields of an index entry.
    fn can_index_batch(&self, header: &BatchHeader) -> bool {
        header.end_offset() <= self.base_offset.plus(i32::MAX)
            && self.size_bytes + header.size() as u64 <= i32::MAX as u64
    }

    /// Returns whether the batch with `header` must start a new segment, because of
    /// `segment_bytes`, `segment_ms` or `max_index_bytes` in `config`, or because `can_index_batch`
    /// is false.
    pub(crate) fn should_roll(
        &self,
        header: &BatchHeader,
        config: &LogConfig,
        now_ms: i64,
    ) -> bool {
        let age_ms = get_timestamp_or_now(header, now_ms).saturating_sub(self.first_timestamp_ms);
        self.size_bytes > 0
            && (self.size_bytes + header.size() as u64 > config.segment_bytes
                || age_ms > config.segment_ms
                || self.offset_index.get_size_bytes().max(self.time_index.get_size_bytes())
                    >= config.max_index_bytes
                || !self.can_index_batch(header))
    }

    pub(crate) fn apply_batch(&mut self, header: &BatchHeader, now_ms: i64) {
        if self.size_bytes == 0 {
            self.first_timestamp_ms = get_timestamp_or_now(header, now_ms);
        }
        if header.max_timestamp_ms > self.max_timestamp_ms {
            self.max_timestamp_ms = header.max_timestamp_ms;
            self.max_timestamp_offset = header.last_offset();
        }
        if self.size_bytes - self.indexed_position > self.index_interval_bytes {
            let offset_entry =
                OffsetEntry { last_offset: header.last_offset(), position: self.size_bytes };
            self.offset_index.push(self.base_offset, offset_entry);
            self.indexed_position = self.size_bytes;
            self.index_max_timestamp();
        }
        self.size_bytes += header.size() as u64;
        self.end_offset = header.end_offset();
        self.last_append_ms = now_ms;
    }

    /// Appends `max_timestamp_ms` to the time index if it is missing. As in Kafka, a closed
    /// segment's time index ends with its maximum timestamp.
    pub(crate) fn seal_time_index(&mut self) {
        self.index_max_timestamp();
    }

    fn index_max_timestamp(&mut self) {
        if self.max_timestamp_ms > self.indexed_timestamp_ms {
            let timestamp_ms = self.max_timestamp_ms;
            let last_offset = self.max_timestamp_offset;
            self.time_index.push(self.base_offset, TimeEntry { timestamp_ms, last_offset });
            self.indexed_timestamp_ms = timestamp_ms;
        }
    }
}
