//! The log cleaner, which maps each key to its last offset and copies segments without the
//! superseded records.
//!
//! The cleaner reads `READ_CHUNK_BYTES` at a time, which bounds how long it blocks the event loop.
//! Offsets are preserved. A batch whose records are all removed is merged into the previous batch,
//! so a segment never has an offset gap.
//!
//! The records of an aborted transaction supersede no record, and are all removed. A marker is kept
//! while its transaction has a record, and then for `delete.retention.ms`, like a tombstone.

use std::cell::Cell;
use std::collections::HashSet;
use std::io;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use uringlog_io::{Disk, OpenMode};

use super::Segment;
use super::abort_index::{AbortList, AbortSearch};
use super::decompression::BatchDecompressor;
use super::offset_map::OffsetMap;
use super::scan::{BatchScanner, ScanError, SegmentError, UNREADABLE_RECORDS_REASON};
use super::swap::SegmentWriter;
use crate::batch::{self, BatchHeader, BatchRecord, RecordIter};
use crate::config::LogConfig;
use crate::envelope::StoredFile;
use crate::ids::{Offset, ProducerId};
use crate::layout::SegmentFileKind;

const READ_CHUNK_BYTES: usize = 64 << 10;

/// The compaction progress of a partition. If its file is lost, the next pass treats the whole log
/// as dirty.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct CompactionProgress {
    /// The `LogState::generation` for which the progress is valid. A truncation invalidates the
    /// progress.
    pub(crate) generation: u32,
    /// The offset below which each key has at most one record.
    pub(crate) first_dirty_offset: Offset,
    /// The earliest time at which a tombstone below `first_dirty_offset` may be removed.
    pub(crate) delete_horizon_ms: Option<i64>,
}

impl StoredFile for CompactionProgress {
    const MAGIC: [u8; 4] = *b"ULCP";
}

/// One compaction pass over a partition's closed segments.
pub(crate) struct CompactionPass {
    pub(crate) directory: Arc<Path>,
    pub(crate) config: Arc<LogConfig>,
    pub(crate) now_ms: i64,
    pub(crate) is_cancelled: Arc<AtomicBool>,
    /// The base offset of each producer's last batch, whose header must be preserved.
    pub(crate) last_batch_offsets: HashSet<Offset>,
    /// The compaction progress to store once the pass has completed.
    pub(crate) progress: CompactionProgress,
    /// Whether tombstones and markers are retained past their delete horizon, because a follower
    /// has not yet replicated them.
    pub(crate) retains_tombstones: bool,
    /// The offset after the last tombstone or marker removed from the segment that is being
    /// written.
    expired_tombstone_end: Option<Offset>,
    /// Shared with the helper thread while it processes a batch.
    offset_map: Arc<Mutex<OffsetMap>>,
    decompressor: BatchDecompressor,
    /// The aborted transactions of the current segment.
    aborted_transactions: AbortList,
    /// The producers with a retained transactional record since their last marker.
    ongoing_producers: HashSet<ProducerId>,
}

/// A compacted segment that has not yet replaced its source segments.
pub(crate) struct CompactedSegment {
    pub(crate) segment: Segment,
    pub(crate) replaced_base_offsets: Vec<Offset>,
    /// The offset after the last tombstone or marker that `segment` omits because its delete
    /// horizon passed.
    pub(crate) expired_tombstone_end: Option<Offset>,
}

fn lock_map(offset_map: &Mutex<OffsetMap>) -> MutexGuard<'_, OffsetMap> {
    offset_map.lock().expect("a panic with this lock ends the compaction job")
}

impl CompactionPass {
    pub(crate) fn new(
        directory: Arc<Path>,
        config: Arc<LogConfig>,
        now_ms: i64,
        last_batch_offsets: HashSet<Offset>,
        previous_progress: CompactionProgress,
    ) -> Self {
        let progress = CompactionProgress { delete_horizon_ms: None, ..previous_progress };
        Self {
            directory,
            config,
            now_ms,
            is_cancelled: Arc::default(),
            last_batch_offsets,
            progress,
            retains_tombstones: false,
            expired_tombstone_end: None,
            offset_map: Arc::new(OffsetMap::new().into()),
            decompressor: BatchDecompressor::new(true),
            aborted_transactions: AbortList::default(),
            ongoing_producers: HashSet::new(),
        }
    }

    async fn open_scanner<'a>(
        &self,
        disk: &'a Disk,
        segment: &Segment,
    ) -> io::Result<BatchScanner<'a>> {
        let file = disk
            .open(
                &SegmentFileKind::Log.build_path(&self.directory, segment.base_offset),
                OpenMode::Read,
            )
            .await?;
        Ok(BatchScanner::new(disk, file, segment.base_offset, segment.size_bytes, READ_CHUNK_BYTES))
    }

    async fn read_next_header(
        &self,
        scanner: &mut BatchScanner<'_>,
    ) -> Result<Option<BatchHeader>, ScanError> {
        if self.is_cancelled.load(Ordering::Relaxed) {
            return Err(io::Error::from(io::ErrorKind::Interrupted).into());
        }
        match scanner.read_header().await? {
            Some(header) if header.base_offset != scanner.offset => Err(scanner
                .build_corruption_error("a batch does not start where the one before it ends")),
            header => Ok(header),
        }
    }

    /// Adds the keys of the dirty records to `offset_map`, and stops before a batch that would
    /// exceed `key_count_max`. Sets `progress.first_dirty_offset` to the first unmapped offset.
    pub(crate) async fn build_offset_map(
        &mut self,
        disk: &Disk,
        segments: &[Segment],
        abort_search: &mut AbortSearch,
        key_count_max: usize,
    ) -> Result<(), SegmentError> {
        let end_offset = segments[segments.len() - 1].end_offset;
        let start_offset =
            self.progress.first_dirty_offset.clamp(segments[0].base_offset, end_offset);
        self.progress.first_dirty_offset = end_offset;
        for segment in segments.iter().filter(|segment| segment.end_offset > start_offset) {
            self.aborted_transactions = AbortList::new(
                abort_search
                    .find_aborted_transactions(disk, segment.base_offset..segment.end_offset)
                    .await?,
            );
            let map_result =
                self.map_segment_keys(disk, segment, start_offset, key_count_max).await;
            if let Some(map_end_offset) =
                map_result.map_err(|error| (segment.base_offset, error))?
            {
                self.progress.first_dirty_offset = map_end_offset;
                break;
            }
        }
        Ok(())
    }

    async fn map_segment_keys(
        &mut self,
        disk: &Disk,
        segment: &Segment,
        start_offset: Offset,
        key_count_max: usize,
    ) -> Result<Option<Offset>, ScanError> {
        let mut scanner = self.open_scanner(disk, segment).await?;
        let mut decompressor = BatchDecompressor::new(false);
        while let Some(header) = self.read_next_header(&mut scanner).await? {
            if header.end_offset() > start_offset
                && !header.is_control()
                && !self.aborted_transactions.contains_batch(&header)
            {
                if !lock_map(&self.offset_map).has_capacity(
                    header.record_count as usize,
                    header.end_offset(),
                    key_count_max,
                ) {
                    return Ok(Some(header.base_offset));
                }
                let batch_bytes = scanner.read_batch(&header).await?;
                let offset_map = self.offset_map.clone();
                let insert_keys = move |body: &[u8]| {
                    let mut offset_map = lock_map(&offset_map);
                    RecordIter::new(body).try_for_each(|record| {
                        let BatchRecord { key, offset_delta, .. } = record.ok()?;
                        if let Some(key) = key {
                            offset_map.insert(key, header.base_offset.plus(offset_delta));
                        }
                        Some(())
                    })
                };
                (decompressor.process_batch(disk, &header, batch_bytes, insert_keys).await)
                    .ok_or_else(|| scanner.build_corruption_error(UNREADABLE_RECORDS_REASON))?;
            }
            scanner.skip_batch(&header);
        }
        Ok(None)
    }

    /// Compacts `segments[0]`, and the following contiguous segments that fit in `segment.bytes`,
    /// into one new segment.
    pub(crate) async fn compact_segments(
        &mut self,
        disk: &Disk,
        segments: &[Segment],
        abort_search: &mut AbortSearch,
    ) -> Result<CompactedSegment, SegmentError> {
        let first_segment = &segments[0];
        let directory = self.directory.clone();
        let to_segment_error = |error: io::Error| (first_segment.base_offset, error.into());
        let writer =
            SegmentWriter::new(disk, &directory, first_segment).await.map_err(to_segment_error)?;
        let mut output = CompactionWriter { writer, pending_batch: None, append_time_ms: 0 };
        let mut replaced_base_offsets = Vec::new();
        for (index, segment) in segments.iter().enumerate() {
            let fits_in_segment = index == 0
                || (segment.base_offset == segments[index - 1].end_offset
                    && segment.base_offset < self.progress.first_dirty_offset
                    && segment.end_offset <= first_segment.base_offset.plus(i32::MAX)
                    && output.get_size_bytes() + segment.size_bytes
                        <= self.config.segment_bytes.min(1 << 30));
            if !fits_in_segment {
                break;
            }
            output.append_time_ms = segment.get_largest_timestamp_ms();
            self.aborted_transactions = AbortList::new(
                abort_search
                    .find_aborted_transactions(disk, segment.base_offset..segment.end_offset)
                    .await?,
            );
            self.compact_segment(disk, segment, &mut output)
                .await
                .map_err(|error| (segment.base_offset, error))?;
            replaced_base_offsets.push(segment.base_offset);
        }
        output.flush().await.map_err(to_segment_error)?;
        output.writer.segment.seal_time_index();
        Ok(CompactedSegment {
            segment: output.writer.finish_segment().await.map_err(to_segment_error)?,
            replaced_base_offsets,
            expired_tombstone_end: self.expired_tombstone_end.take(),
        })
    }

    async fn compact_segment(
        &mut self,
        disk: &Disk,
        segment: &Segment,
        output: &mut CompactionWriter<'_>,
    ) -> Result<(), ScanError> {
        let mut scanner = self.open_scanner(disk, segment).await?;
        while let Some(header) = self.read_next_header(&mut scanner).await? {
            let batch_bytes = scanner.read_batch(&header).await?;
            let retained_batch = self
                .filter_batch(disk, &header, batch_bytes)
                .await
                .ok_or_else(|| scanner.build_corruption_error(UNREADABLE_RECORDS_REASON))?;
            let retained_header =
                BatchHeader::parse(&retained_batch).expect("a batch starts with a complete header");
            if !retained_header.is_control() && retained_header.is_transactional() {
                self.ongoing_producers
                    .extend(retained_header.producer().map(|producer| producer.id));
            }
            // Set `preserves_header`, because a merged batch loses its producer id, epoch and
            // sequence number.
            let preserves_header = retained_header.is_transactional()
                || self.last_batch_offsets.contains(&header.base_offset);
            output.push(retained_batch, preserves_header).await?;
            scanner.skip_batch(&header);
        }
        Ok(())
    }

    async fn filter_batch(
        &mut self,
        disk: &Disk,
        header: &BatchHeader,
        batch_bytes: Bytes,
    ) -> Option<Bytes> {
        match header.producer() {
            Some(producer)
                if header.is_control() && !self.ongoing_producers.remove(&producer.id) =>
            {
                let (delete_horizon_ms, is_horizon_expired) = self.get_delete_horizon(header);
                if is_horizon_expired {
                    self.expired_tombstone_end = Some(header.end_offset());
                    return Some(batch::clear_batch(header));
                }
                self.record_delete_horizon(delete_horizon_ms);
                batch::set_delete_horizon(header, &batch_bytes, delete_horizon_ms)
            }
            _ if self.aborted_transactions.contains_batch(header) => {
                Some(batch::clear_batch(header))
            }
            _ if header.is_control() || header.end_offset() > self.progress.first_dirty_offset => {
                Some(batch_bytes)
            }
            _ => self.filter_records(disk, *header, batch_bytes).await,
        }
    }

    /// Returns the delete horizon of the batch with `header`, and whether its tombstones or marker
    /// can be removed at `now_ms`.
    fn get_delete_horizon(&self, header: &BatchHeader) -> (i64, bool) {
        let new_horizon = (self.now_ms.saturating_add(self.config.tombstone_retention_ms), false);
        header.delete_horizon_ms().map_or(new_horizon, |horizon_ms| {
            (horizon_ms, horizon_ms <= self.now_ms && !self.retains_tombstones)
        })
    }

    fn record_delete_horizon(&mut self, delete_horizon_ms: i64) {
        self.progress.delete_horizon_ms = Some(
            self.progress.delete_horizon_ms.map_or(delete_horizon_ms, |earliest_horizon_ms| {
                earliest_horizon_ms.min(delete_horizon_ms)
            }),
        );
    }

    /// Returns the batch in `batch_bytes` without superseded records and expired tombstones.
    /// `delete.retention.ms` starts once the records that a tombstone deletes are removed, so a
    /// lagging consumer cannot read such a record and miss the tombstone.
    async fn filter_records(
        &mut self,
        disk: &Disk,
        header: BatchHeader,
        batch_bytes: Bytes,
    ) -> Option<Bytes> {
        let (delete_horizon_ms, is_horizon_expired) = self.get_delete_horizon(&header);
        let expired_tombstone_end = Cell::new(self.expired_tombstone_end);
        let offset_map = self.offset_map.clone();
        let source_batch = batch_bytes.clone();
        let filter_body = move |body: &[u8]| {
            let offset_map = lock_map(&offset_map);
            let should_retain = |record: &BatchRecord<'_>| {
                let offset = header.base_offset.plus(record.offset_delta);
                let is_latest_record = record.key.is_some_and(|key| {
                    offset_map.get_last_offset(key).is_none_or(|last_offset| last_offset <= offset)
                });
                let is_expired_tombstone =
                    is_latest_record && is_horizon_expired && record.value.is_none();
                if is_expired_tombstone {
                    expired_tombstone_end.set(Some(offset.plus(1)));
                }
                is_latest_record && !is_expired_tombstone
            };
            let (retained_batch, has_tombstones) = batch::retain_records(
                &header,
                source_batch,
                body,
                should_retain,
                delete_horizon_ms,
            )?;
            Some((retained_batch, has_tombstones, expired_tombstone_end.get()))
        };
        let (retained_batch, has_tombstones, expired_tombstone_end) =
            self.decompressor.process_batch(disk, &header, batch_bytes, filter_body).await?;
        self.expired_tombstone_end = expired_tombstone_end;
        if has_tombstones {
            self.record_delete_horizon(delete_horizon_ms);
        }
        Some(retained_batch)
    }
}

struct CompactionWriter<'a> {
    writer: SegmentWriter<'a>,
    /// The last batch and its extended end offset, while later empty batches can be merged into it.
    pending_batch: Option<(BatchHeader, Bytes, Offset)>,
    append_time_ms: i64,
}

impl CompactionWriter<'_> {
    fn get_size_bytes(&self) -> u64 {
        self.writer.segment.size_bytes
            + self.pending_batch.as_ref().map_or(0, |(_, batch_bytes, _)| batch_bytes.len() as u64)
    }

    /// Appends the batch in `batch_bytes`. An empty batch is merged into `pending_batch` of the same
    /// leader epoch, unless `preserves_header` is true.
    async fn push(&mut self, batch_bytes: Bytes, preserves_header: bool) -> io::Result<()> {
        let header =
            BatchHeader::parse(&batch_bytes).expect("a batch starts with a complete header");
        match &mut self.pending_batch {
            Some((pending_header, _, end_offset))
                if header.record_count == 0
                    && !preserves_header
                    && pending_header.leader_epoch == header.leader_epoch =>
            {
                *end_offset = header.end_offset();
                return Ok(());
            }
            _ => self.flush().await?,
        }
        self.pending_batch = Some((header, batch_bytes, header.end_offset()));
        if preserves_header { self.flush().await } else { Ok(()) }
    }

    async fn flush(&mut self) -> io::Result<()> {
        let Some((header, batch_bytes, end_offset)) = self.pending_batch.take() else {
            return Ok(());
        };
        let batch_bytes = if end_offset > header.end_offset() {
            batch::extend_offset_range(&header, &batch_bytes, end_offset).into()
        } else {
            batch_bytes
        };
        self.writer.push(batch_bytes, self.append_time_ms).await
    }
}
