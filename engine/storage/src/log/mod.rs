//! One partition's log. This module defines the in-memory `LogState`, and the submodules implement
//! the file operations.
//!
//! Both appends and replay add batches only through [`LogState::apply_batch`] and
//! [`LogState::roll_segment`]. The serialized `LogState` is the partition's checkpoint, whose end
//! offset is the recovery point. The order and types of the fields are therefore part of the
//! on-disk format.

pub(crate) mod abort_index;
pub(crate) mod boot_marker;
pub(crate) mod cleaner;
pub(crate) mod corruption;
mod decompression;
mod epochs;
pub(crate) mod files;
pub(crate) mod index;
pub(crate) mod log_start;
pub(crate) mod offset_map;
mod producers;
pub(crate) mod scan;
pub(crate) mod seek;
mod segment;
pub(crate) mod swap;
pub(crate) mod transactions;
pub(crate) mod truncate;
pub(crate) mod truncations;
mod verify;

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

pub(crate) use self::epochs::LeaderEpochCache;
use self::index::IndexWrite;
pub(crate) use self::producers::{ProducerStateMap, SequenceCheck};
pub(crate) use self::segment::Segment;
use self::transactions::TransactionState;
use crate::batch::{BatchHeader, TransactionMarker};
use crate::config::LogConfig;
use crate::envelope::StoredFile;
use crate::ids::{LogOffsetMetadata, Offset, PartitionId};
use crate::layout::SegmentFileKind;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct LogState {
    pub(crate) id: PartitionId,
    /// A counter that each truncation increments. A recreated replica starts above the generation
    /// of every earlier replica of the partition.
    pub(crate) generation: u32,
    /// The log start offset.
    pub(crate) start_offset: Offset,
    /// The log's segments in offset order. There is always at least one.
    pub(crate) segments: VecDeque<Segment>,
    pub(crate) epochs: LeaderEpochCache,
    pub(crate) producers: ProducerStateMap,
    pub(crate) transactions: TransactionState,
    /// In a replica, a boundary up to which the log is known to be durable on every in-sync
    /// replica. No leader truncates below this boundary, so it is the initial high watermark.
    pub(crate) durable_high_watermark: Option<LogOffsetMetadata>,
    /// The offset after the last tombstone or transaction marker that compaction has removed,
    /// locally or on the leader that the log was replicated from. `None` if the offset is unknown.
    pub(crate) expired_tombstone_end: Option<Offset>,
}

impl StoredFile for LogState {
    const MAGIC: [u8; 4] = *b"ULCK";

    fn encode_missing_fields(version: u16) -> Vec<u8> {
        let version_3_field = None::<Offset>;
        match version {
            1 => postcard::to_vec(&(
                TransactionState::default(),
                None::<LogOffsetMetadata>,
                version_3_field,
            )),
            _ => postcard::to_vec(&version_3_field),
        }
        .expect("serializing to a Vec cannot fail")
    }
}

impl LogState {
    pub(crate) fn new(id: PartitionId, start_offset: Offset, config: &LogConfig) -> Self {
        Self {
            id,
            generation: 0,
            start_offset,
            segments: [Segment::new(start_offset, config.index_interval_bytes)].into(),
            epochs: LeaderEpochCache::default(),
            producers: ProducerStateMap::default(),
            transactions: TransactionState::default(),
            durable_high_watermark: None,
            expired_tombstone_end: None,
        }
    }

    pub(crate) fn get_active_segment(&self) -> &Segment {
        &self.segments[self.segments.len() - 1]
    }

    fn get_active_segment_mut(&mut self) -> &mut Segment {
        let last_index = self.segments.len() - 1;
        &mut self.segments[last_index]
    }

    /// Returns whether a deserialized state is consistent: `segments` is non-empty, valid and
    /// ordered, `start_offset` is at most the log end offset, and `generation` can be incremented.
    pub(crate) fn is_valid(&self) -> bool {
        let iter_segments = || self.segments.iter();
        !self.segments.is_empty()
            && iter_segments().all(Segment::is_valid)
            && iter_segments().zip(iter_segments().skip(1)).all(|(segment, next_segment)| {
                segment.size_bytes > 0 && segment.end_offset <= next_segment.base_offset
            })
            && (Offset(0)..=self.get_end_boundary().offset).contains(&self.start_offset)
            && self.generation < u32::MAX
    }

    /// Sets the log start offset to `start_offset`. Removes the closed segments that end at or
    /// before it, and returns their base offsets.
    pub(crate) fn advance_start_offset(&mut self, start_offset: Offset) -> Vec<Offset> {
        self.start_offset = start_offset;
        let removed_segment_count = self
            .segments
            .partition_point(|segment| segment.end_offset <= start_offset)
            .min(self.segments.len() - 1);
        self.transactions
            .advance_start_offset(start_offset, self.segments[removed_segment_count].base_offset);
        self.segments.drain(..removed_segment_count).map(|segment| segment.base_offset).collect()
    }

    /// Replaces the segments that `compacted_segment` spans. All earlier segments must already be
    /// compacted.
    pub(crate) fn replace_segments(&mut self, compacted_segment: Segment) {
        self.transactions.abort_index.remove_entries_before(compacted_segment.end_offset);
        self.segments.retain(|segment| {
            !(compacted_segment.base_offset..compacted_segment.end_offset)
                .contains(&segment.base_offset)
        });
        self.segments.insert(
            self.segments
                .partition_point(|segment| segment.base_offset < compacted_segment.base_offset),
            compacted_segment,
        );
    }

    pub(crate) fn get_size_bytes(&self) -> u64 {
        self.segments.iter().map(|segment| segment.size_bytes).sum()
    }

    /// Returns the log end offset, with its segment and byte position.
    pub(crate) fn get_end_boundary(&self) -> LogOffsetMetadata {
        self.get_active_segment().get_end_boundary()
    }

    pub(crate) fn get_segment(&self, base_offset: Offset) -> Option<&Segment> {
        let index =
            self.segments.binary_search_by_key(&base_offset, |segment| segment.base_offset).ok()?;
        self.segments.get(index)
    }

    pub(crate) fn get_segment_mut(&mut self, base_offset: Offset) -> Option<&mut Segment> {
        let index =
            self.segments.binary_search_by_key(&base_offset, |segment| segment.base_offset).ok()?;
        self.segments.get_mut(index)
    }

    /// Yields the segments that contain `offset` or a later offset.
    pub(crate) fn iter_segments_from(&self, offset: Offset) -> impl Iterator<Item = &Segment> {
        self.segments.range(self.segments.partition_point(|segment| segment.end_offset <= offset)..)
    }

    /// Returns the base offset and size of each segment that contains `offset` or a later offset.
    pub(crate) fn list_segment_sizes_from(&self, offset: Offset) -> Vec<(Offset, u64)> {
        self.iter_segments_from(offset)
            .map(|segment| (segment.base_offset, segment.size_bytes))
            .collect()
    }

    /// Removes the state of each producer that has not appended for `expiration_ms`.
    pub(crate) fn expire_producers(&mut self, now_ms: i64, expiration_ms: i64) {
        self.producers
            .remove_expired_producers(now_ms.saturating_sub(expiration_ms), &self.transactions);
        self.transactions.retain_producers(|id| self.producers.contains(id));
    }

    /// Returns the writes of every segment's unwritten index entries. If `is_for_checkpoint` is true,
    /// includes an empty write for each index file that only needs a sync.
    pub(crate) fn build_index_writes(&self, is_for_checkpoint: bool) -> Vec<IndexWrite> {
        let mut index_writes = Vec::new();
        for Segment { base_offset, offset_index, time_index, .. } in &self.segments {
            index_writes.extend(offset_index.build_write_if_dirty(*base_offset, is_for_checkpoint));
            index_writes.extend(time_index.build_write_if_dirty(*base_offset, is_for_checkpoint));
        }
        index_writes
    }

    /// Removes the entries that `index_writes` have stored from each index's `unwritten_bytes`.
    /// `is_synced` is whether the index files were also synced.
    pub(crate) fn mark_indexes_written(&mut self, index_writes: &[IndexWrite], is_synced: bool) {
        for index_write in index_writes {
            match (self.get_segment_mut(index_write.base_offset), index_write.file_kind) {
                (Some(segment), SegmentFileKind::OffsetIndex) => segment
                    .offset_index
                    .mark_entries_written(index_write.get_end_position(), is_synced),
                (Some(segment), _) => segment
                    .time_index
                    .mark_entries_written(index_write.get_end_position(), is_synced),
                (None, _) => {}
            }
        }
    }

    /// Closes the active segment and starts one at `base_offset`.
    pub(crate) fn roll_segment(&mut self, base_offset: Offset, config: &LogConfig) {
        self.get_active_segment_mut().seal_time_index();
        self.transactions.handle_segment_roll(base_offset);
        self.segments.push_back(Segment::new(base_offset, config.index_interval_bytes));
    }

    /// Updates the state for the batch with `header`, which is appended to the active segment at
    /// `now_ms`. `marker` is the batch's transaction marker, if any.
    pub(crate) fn apply_batch(
        &mut self,
        header: &BatchHeader,
        marker: Option<TransactionMarker>,
        now_ms: i64,
    ) {
        self.transactions.apply_batch(self.get_end_boundary(), header, marker);
        self.get_active_segment_mut().apply_batch(header, now_ms);
        self.epochs.apply_batch(header);
        self.producers.apply_batch(header, now_ms);
    }
}
